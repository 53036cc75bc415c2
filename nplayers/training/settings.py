"""The settings of a whole run: a preset's recipe, and the model and data that it is applied to."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from nplayers.models import PRESETS, Recipe

from .checkpoints import StrPath, blaming, read_checkpoint

DEFAULT_MODEL = "lenet-cl"
_MODEL_AND_DATA = ("model", "options", "normalize", "dataset", "data", "data_options", "validation")


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    """All that decides a run's result: the fields of `Recipe` and these. See `from_recipe`.

    `model` is a preset's name or "file.py:function", and is built with `options`. `dataset`, `data`
    and `data_options` go to `datasets.load`. `validation` is a count or a fraction of the training
    set to hold out (0 for none); "auto" takes the data's own validation split or else a fifth;
    "test" watches the test set, whose accuracy is then no longer an unbiased estimate.
    The other fields are `fit`'s.
    """

    model: str
    dataset: str
    options: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    data_options: dict[str, Any] = field(default_factory=dict)
    validation: float | str = "auto"
    momentum: float | None = None
    patience: int | None = None
    max_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.validation, str) and self.validation not in ("auto", "test"):
            raise ValueError(f"validation is a number, auto or test, not {self.validation!r}")
        if self.seed < 0:
            raise ValueError(f"the seed must be 0 or more; got {self.seed}")

    @classmethod
    def from_recipe(cls, model: str = DEFAULT_MODEL, **changes: Any) -> Self:
        """A preset's own recipe on its usual data set, with `changes` to any fields."""
        defaults: dict[str, Any]
        if model in PRESETS:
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

        The others add decay to the gradient, where AdamW's usual 0.1 would swamp it.
        """
        if self.optimizer == "adamw" != changes.get("optimizer", "adamw"):
            changes.setdefault("weight_decay", 0.0)
        return replace(self, **changes)

    @classmethod
    def from_checkpoint(cls, path: StrPath, **changes: Any) -> Self:
        """The settings that a run was saved with, less `max_steps`, with `changes`."""
        stored = read_checkpoint(path).settings
        if "model" not in stored:
            raise ValueError(f"{path} was written by fit, so only fit can resume it")
        with blaming(path):
            saved = cls(**{f.name: stored[f.name] for f in fields(cls) if f.name != "max_steps"})
        # A file that could choose the code to run would be as unsafe as a pickle.
        if saved.model not in PRESETS and "model" not in changes:
            raise ValueError(f"to resume a model of your own, name it again: --model {saved.model}")
        return replace(saved, **changes)

    def fit_arguments(self) -> dict[str, Any]:
        """The fields that `fit` takes under the same names."""
        return {key: value for key, value in vars(self).items() if key not in _MODEL_AND_DATA}

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON would give them back."""
        try:
            return dict(json.loads(json.dumps(asdict(self))))
        except TypeError as error:
            raise ValueError(f"settings must be numbers, text or lists of them: {error}") from None


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Each setting in `given` that was saved otherwise, in words; empty if there is none."""
    changed = [key for key in given if saved.get(key) != given[key]]
    return "; ".join(f"{key} was {saved.get(key)}, not {given[key]}" for key in changed)
