"""The settings of a whole run: a preset's recipe, and the model and data that it is applied to."""

import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from nplayers import models
from nplayers.models import PRESETS, Recipe

from .checkpoints import StrPath, read_checkpoint, refusing_inconsistent
from .plans import differences

DEFAULT_MODEL = "lenet-cl"
_MUON_LR = 0.1
_MODEL = ("model", "options", "normalize", "pretrained", "unfreeze")
_DATA = ("dataset", "data", "data_options", "validation")
_LOSS = ("loss", "label_smoothing", "class_weights")


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    """All that decides a run's result: the fields of `Recipe` and these. See `from_recipe`.

    `model` is a preset's name or "file.py:function", and is built with `options`. `dataset`, `data`
    and `data_options` go to `datasets.load`. `validation` is a count or a fraction of the training
    set to hold out (0 for none); "auto" takes the data's own validation split or else a fifth;
    "test" watches the test set, whose accuracy is then no longer an unbiased estimate.
    `pretrained` is True or a file of weights to start from, and `unfreeze` trains them all, not
    only a new head. `loss` is a name, by default the task's usual one, and `class_weights` is
    "balanced" or numbers with commas between them. The other fields are `fit`'s.
    """

    model: str
    dataset: str
    options: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    data_options: dict[str, Any] = field(default_factory=dict)
    validation: float | str = "auto"
    pretrained: bool | str | None = None
    unfreeze: bool = False
    loss: str | None = None
    class_weights: str | None = None
    momentum: float | None = None
    patience: int | None = None
    max_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.validation, str) and self.validation not in ("auto", "test"):
            raise ValueError(f"validation is a number, auto or test, not {self.validation!r}")
        if self.seed < 0:
            raise ValueError(f"the seed must be 0 or more; got {self.seed}")
        if self.unfreeze and not self.pretrained:
            raise ValueError("unfreeze is for a pretrained network: add --pretrained")
        if self.pretrained and (self.options or not self.normalize):
            raise ValueError("pretrained weights fix the network's options and its normalisation")
        if self.pretrained and self.dataset == "table":
            raise ValueError("a pretrained network takes pictures: for a table, use mlp or cnn-1d")

    @classmethod
    def from_recipe(cls, model: str = DEFAULT_MODEL, **changes: Any) -> Self:
        """A preset's own recipe on its usual data set, with `changes` to any fields."""
        defaults: dict[str, Any]
        if changes.get("pretrained"):
            weights = models.pretrained_weights(model)
            recipe = weights.unfrozen_recipe if changes.get("unfreeze") else weights.recipe
            defaults = asdict(recipe) | {"dataset": "folder", "normalize": True}
            changes["data_options"] = {**weights.data_options, **changes.get("data_options", {})}
        elif model in PRESETS:
            defaults = asdict(PRESETS[model].recipe) | {"dataset": PRESETS[model].dataset}
        elif ":" not in model:
            raise ValueError(
                f"unknown model {model!r}: choose from {', '.join(PRESETS)}, or give "
                "file.py:function"
            )
        elif "dataset" not in changes:
            raise ValueError(f"say which dataset to train {model} on")
        else:
            # Unless asked, add no layer: the checkpoint then loads into what the function returns.
            defaults = {"normalize": False, "dataset": changes["dataset"]}
        return cls(model=model, **defaults).changed(**changes)

    def changed(self, **changes: Any) -> Self:
        """A copy with `changes`. Leaving AdamW drops its weight decay, unless a new one is given.

        The others add decay to the gradient, where AdamW's usual 0.1 would swamp it. Nor does
        a learning rate carry over to or from Muon. Epochs that are asked for are not raised to a
        recipe's `min_steps`.
        """
        if self.optimizer == "adamw" != changes.get("optimizer", "adamw"):
            changes.setdefault("weight_decay", 0.0)
        if changes.get("optimizer", self.optimizer) != self.optimizer:
            if self.optimizer == "muon":
                changes.setdefault("weight_decay", 0.0)
            if "muon" in (self.optimizer, changes["optimizer"]):
                changes.setdefault("lr", _MUON_LR if changes["optimizer"] == "muon" else Recipe.lr)
            return replace(self, optimizer_options=None)._updated(changes)
        return self._updated(changes)

    def _updated(self, changes: dict[str, Any]) -> Self:
        if options := changes.get("optimizer_options"):
            changes["optimizer_options"] = (self.optimizer_options or {}) | options
        if "epochs" in changes:
            changes.setdefault("min_steps", 0)
        return replace(self, **changes)

    @classmethod
    def from_checkpoint(cls, path: StrPath, **changes: Any) -> Self:
        """The settings that a run was saved with, less `max_steps`, with `changes`."""
        stored = read_checkpoint(path).settings
        if "model" not in stored:
            raise ValueError(f"{path} was written by fit, so only fit can resume it")
        with refusing_inconsistent(path):
            known = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
            saved = replace(cls(**known), max_steps=None)
            if (place := stored.get("data_path")) and _has_moved(saved.data, place):
                saved = replace(saved, data=place)
        # A file that could choose the code to run would be as unsafe as a pickle.
        if saved.model not in PRESETS and "model" not in changes:
            raise ValueError(f"to resume a model of your own, name it again: --model {saved.model}")
        changes["data_options"] = saved.data_options | changes.get("data_options", {})
        return saved._updated(changes)

    def changes_from(self, saved: Mapping[str, Any], free: Collection[str]) -> str:
        """How these differ from `saved` settings, but for the `free` ones, in words."""
        defaults = {f.name: f.default for f in fields(self) if f.default is not MISSING}
        old, new = (_without_paths(each) for each in (defaults | dict(saved), self.to_json()))
        return differences(old, {key: value for key, value in new.items() if key not in free})

    def fit_arguments(self) -> dict[str, Any]:
        """The fields that `fit` takes under the same names."""
        return {k: v for k, v in vars(self).items() if k not in (*_MODEL, *_DATA, *_LOSS)}

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON would give them back."""
        try:
            return dict(json.loads(json.dumps(asdict(self))))
        except TypeError as error:
            raise ValueError(f"settings must be numbers, text or lists of them: {error}") from None


def _has_moved(given: str | None, place: str) -> bool:
    """Whether a relative path no longer leads to `place`, which is still there."""
    return Path(place).exists() and Path(given or "").absolute() != Path(place)


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Files may move or be named from another folder. Fingerprints tell if they are the same."""
    model = Path(str(settings.get("model"))).name
    return {**settings, "model": model, "pretrained": bool(settings["pretrained"])}
