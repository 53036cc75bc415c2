"""The settings of a run: its options, each declared once, and the choice of those not given."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Self

from nplayers import datasets, models
from nplayers.datasets.catalogue import NAMES, OWN_DATA
from nplayers.models import PRESETS, Recipe
from nplayers.options import DATA_OPTIONS, Option, options_of

from .defaults import (
    DEFAULT_MODEL,
    FRAMING,
    PRETRAINED_MODEL,
    choose_dataset,
    choose_model,
    image_options,
    pretrained_model,
)

StrPath = str | os.PathLike[str]

DETECTOR = "mixture"
"""The model of the task anomaly, which has no other."""
PHOTOGRAPHS = ("cifar10", "cifar100", "tiny-imagenet")
"""The sets in which a horizontal flip is known to keep an image's class."""


_MUON_LR = 0.1
_PATHS = ("data", "model", "pretrained")
# These only confirm how the data is read. Fingerprints tell if a run without them read it alike.
_CONFIRMING = (("white", 65535), ("labels", "folders"))


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    """All that decides a run's result: the fields of `Recipe` and these. See `from_recipe`.

    `model` is a preset's name or "file.py:function", and is built with `options`. `dataset`, `data`
    and `data_options` go to `datasets.load`. `chosen` names the fields that `from_recipe` took from
    the data, and is not stored. `plain_mlp` marks an `mlp` run that an earlier release began.
    """

    model: Annotated[
        str,
        Option(
            "text",
            f"{', '.join(PRESETS)}; or your own, as file.py:function (default: mlp for rows, "
            "cnn-1d for signals, cnn-audio for sound, cnn-fast for your images, "
            f"{PRETRAINED_MODEL} with --pretrained, {DEFAULT_MODEL} for a published set)",
            "NAME",
            group="common",
            for_fit=False,
        ),
    ]
    dataset: Annotated[
        str,
        Option(
            "text",
            f"{', '.join(NAMES)} (default: what --data holds); shapes is generated",
            "NAME",
            choices=tuple(NAMES),
            group="common",
            for_fit=False,
        ),
    ]
    options: Annotated[
        dict[str, Any],
        Option(
            "pairs",
            "an argument of the preset or the function, such as depth=8; may be repeated",
            flag="--option",
            group="model",
            for_fit=False,
        ),
    ] = field(default_factory=dict)
    data: Annotated[
        str | None,
        Option(
            "text",
            "the data's file, folder or archive (default: a published set is downloaded)",
            "PATH",
            group="common",
            for_fit=False,
            free=True,
        ),
    ] = None
    data_options: dict[str, Any] = field(default_factory=dict)
    validation: Annotated[
        float | str,
        Option(
            "validation",
            "a count or a fraction of the training set to hold out, 0 for none; auto (default): "
            "the data's own validation split, or else a fifth; test: train on everything and watch "
            "the test set, which makes the test accuracy optimistic",
            "SIZE",
            for_fit=False,
            group="validation",
        ),
    ] = "auto"
    cv: Annotated[
        int | None,
        Option(
            "count",
            "also cross-validate: train K more models, each without one fold, and score each on it",
            "K",
            for_fit=False,
            free=True,
            in_sweep=False,
            group="validation",
        ),
    ] = None
    false_alarms: Annotated[
        float | None,
        Option(
            "float",
            "for --task anomaly, the fraction of normal samples to be flagged (default: 0.05)",
            "RATE",
            group="anomalies",
            for_fit=False,
            free=True,
            in_sweep=False,
        ),
    ] = None
    pretrained: Annotated[
        bool | str | None,
        Option(
            "file",
            "train a new head on published weights, or on those of this .safetensors file",
            group="common",
            for_fit=False,
        ),
    ] = None
    unfreeze: Annotated[
        bool, Option("switch", "with --pretrained, train every layer", group="model", for_fit=False)
    ] = False
    loss: Annotated[
        str | None, Option("text", "(default: the task's usual one)", for_fit=False)
    ] = None
    class_weights: Annotated[
        str | None,
        Option(
            "text",
            "balanced, so that rare classes count as much as common ones; or such as 1,2.5,1",
            "WEIGHTS",
            for_fit=False,
        ),
    ] = None
    momentum: Annotated[
        float | None,
        Option("float", "for sgd (default: 0.9), rmsprop (0) or muon (0.6)", in_sweep=False),
    ] = None
    patience: Annotated[
        int | None,
        Option(
            "count",
            "stop after N epochs without a new lowest validation loss, and keep the best weights",
            "N",
            free=True,
            group="validation",
        ),
    ] = None
    max_steps: Annotated[
        int | None,
        Option(
            "count",
            "stop at this step, and print the loss by step; --resume continues exactly",
            "N",
            free=True,
            in_sweep=False,
            group="validation",
        ),
    ] = None
    replay: Annotated[
        bool | None,
        Option(
            "switch",
            "record a step once and replay it in C, which gives the same numbers sooner (default: "
            "if all its code is the library's)",
            free=True,
            group="hardware",
        ),
    ] = None
    seed: Annotated[int, Option("int", "(default: 0)", "N")] = 0
    plain_mlp: bool = False
    chosen: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.validation, str) and self.validation not in ("auto", "test"):
            raise ValueError(f"validation is a number, auto or test, not {self.validation!r}")
        if self.seed < 0:
            raise ValueError(f"the seed must be 0 or more; got {self.seed}")
        if self.is_detector and (self.model != DETECTOR or self.pretrained or self.options):
            raise ValueError(
                "--task anomaly has one method, a Gaussian mixture over fixed features: leave out "
                "--model, --option and --pretrained"
            )
        if not self.is_detector and (
            self.false_alarms is not None or "normal" in self.data_options
        ):
            raise ValueError("--normal and --false-alarms are for a detector: add --task anomaly")
        if self.unfreeze and not self.pretrained:
            raise ValueError("unfreeze is for a pretrained network: add --pretrained")
        if self.pretrained and (self.options or not self.normalize):
            raise ValueError("pretrained weights fix the network's options and its normalization")
        if self.pretrained and self.dataset in ("table", "audio"):
            raise ValueError(
                "a pretrained network takes images: for a table, use mlp or cnn-1d, and for sound, "
                "cnn-audio"
            )

    @property
    def is_detector(self) -> bool:
        """Whether the task is anomaly."""
        return self.data_options.get("task") == "anomaly"

    @classmethod
    def from_recipe(cls, model: str | None = None, **changes: Any) -> Self:
        """A preset's own recipe, with `changes` to any fields.

        Without `dataset`, the content of the path `data` picks the reader, and without either the
        preset takes its usual set. Without `model`, the samples pick the preset. A recipe flips
        only published sets of photographs.
        """
        if changes.get("data_options", {}).get("task") == "anomaly":
            return cls._for_detector(model, **changes)
        if model is not None and model not in PRESETS and ":" not in model:
            raise ValueError(
                f"unknown model {model!r}: choose from {', '.join(PRESETS)}, or give "
                "file.py:function"
            )
        data, options = changes.get("data"), changes.get("data_options", {})
        pretrained, chosen = bool(changes.get("pretrained")), {"flip"}
        dataset = changes.pop("dataset", None)
        if dataset is None:
            dataset = choose_dataset(model, data, pretrained)
            chosen |= {"dataset"} if data is not None else set()
        if model is None:
            model = (
                pretrained_model(changes["pretrained"])
                if pretrained
                else choose_model(dataset, data, options)
            )
            chosen |= {"model", *(each.name for each in fields(Recipe))}
        if pretrained:
            weights = models.pretrained_weights(model)
            recipe = weights.unfrozen_recipe if changes.get("unfreeze") else weights.recipe
            changes["data_options"] = image_options(weights, dataset, data, options) | options
            chosen |= set(FRAMING) - set(options)
        else:
            # Unless asked, add no layer: the checkpoint then loads into what the function returns.
            recipe = PRESETS[model].recipe if model in PRESETS else Recipe(normalize=False)
        defaults = asdict(replace(recipe, flip=recipe.flip and dataset in PHOTOGRAPHS))
        usual = cls(model=model, dataset=dataset, chosen=frozenset(chosen), **defaults)
        return usual.changed(**changes)

    @classmethod
    def _for_detector(cls, model: str | None, dataset: str | None = None, **changes: Any) -> Self:
        if dataset is None and changes.get("data") is None:
            raise ValueError("say which data has the normal samples, with --data PATH")
        chosen = frozenset(() if dataset else ["dataset"])
        dataset = dataset or datasets.detect(changes["data"])
        return cls(model=model or DETECTOR, dataset=dataset, chosen=chosen, **changes)

    def continuing(self, saved: Mapping[str, Any]) -> Self:
        """A copy for going on with a run or a sweep, which keeps what was `chosen` at its start."""
        keys = (self.chosen & saved.keys()) - {"dataset"}
        # A file that could choose the code to run would be as unsafe as a pickle.
        if saved.get("model") not in PRESETS:
            keys &= {"flip"}
        elif saved["plain_mlp"] and self.model == "mlp":
            # What is left to the recipe is left to the one that the run began with.
            usual = asdict(PRESETS["mlp"].recipe)
            keys |= {"plain_mlp", *(key for key in usual if getattr(self, key) == usual[key])}
        kept = {key: saved[key] for key in keys}
        if framing := self.chosen & set(FRAMING):
            now = {key: value for key, value in self.data_options.items() if key not in framing}
            then = {key: value for key, value in saved["data_options"].items() if key in framing}
            kept["data_options"] = now | then
        return replace(self, **kept)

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
        return replace(self, **changes, chosen=self.chosen - changes.keys())

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], run: Path) -> Self:
        """The settings that the checkpoint in the folder `run` holds, less `max_steps`."""
        saved = cls(**{key: stored[key] for key in (*OPTIONS, "data_options", "plain_mlp")})
        data = saved.data
        if place := stored["data_path"]:
            data = _found_again(data, run, place)
        return replace(
            saved, data=None if _was_downloaded(saved.dataset, data) else data, max_steps=None
        )

    def resumed(self, run: Path, **changes: Any) -> Self:
        """These stored settings of the folder `run`, with the `changes` of whoever resumes it."""
        # A file that could choose the code to run would be as unsafe as a pickle.
        if self.model not in (*PRESETS, DETECTOR) and "model" not in changes:
            file, colon, function = self.model.rpartition(":")
            name = f"{_found_again(file, run, file)}{colon}{function}"
            raise ValueError(f"to resume a model of your own, name it again: --model {name}")
        changes["data_options"] = self.data_options | changes.get("data_options", {})
        return self._updated(changes)

    def changes_from(self, saved: Mapping[str, Any], free: Collection[str]) -> str:
        """How these differ from `saved` settings, but for the `free` ones, in words."""
        old, new = _without_paths(saved), _without_paths(self.to_json())
        return differences(old, {key: value for key, value in new.items() if key not in free})

    def fit_arguments(self) -> dict[str, Any]:
        """The fields that `fit` takes under the same names."""
        return {name: getattr(self, name) for name in FIT_OPTIONS}

    def flags(self) -> list[str]:
        """The flags of `nplayers train` that give these settings."""
        values, options = self.to_json(), OPTIONS | DATA_OPTIONS
        values |= values.pop("data_options")
        del values["plain_mlp"]
        if missing := sorted(values.keys() - options.keys()):
            raise ValueError(f"the reader's option {missing[0]} has no flag")
        return [word for name, value in values.items() for word in options[name].words(name, value)]

    def to_json(self, folder: StrPath | None = None) -> dict[str, Any]:
        """The fields as JSON would give them back. Absolute paths become relative to `folder`."""
        values = {key: value for key, value in asdict(self).items() if key != "chosen"}
        for key in _PATHS:
            path = values[key]
            if folder is not None and isinstance(path, str) and Path(path).is_absolute():
                values[key] = _relative(path, folder)
        try:
            return dict(json.loads(json.dumps(values)))
        except TypeError as error:
            raise ValueError(f"settings must be numbers, text or lists of them: {error}") from None

    def paths_from(self, run: StrPath) -> dict[str, Any]:
        """The paths as the checkpoint in the folder `run` keeps them: none is absolute.

        `data_path` leads from that folder to the data, so that the run resumes from any other.
        """
        stored = self.to_json(run)
        place = None if self.data is None else _relative(self.data, run)
        return {key: stored[key] for key in _PATHS} | {"data_path": place}


OPTIONS = options_of(Settings)
FIT_OPTIONS = [name for name, option in OPTIONS.items() if option.for_fit]
FREE_ON_RESUME = [name for name, option in OPTIONS.items() if option.free]
DEFAULTS = {
    each.name: each.default
    for each in fields(Settings)
    if each.name in OPTIONS and each.default is not MISSING
}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or a sweep's stored settings, with those that its release did not have."""
    return DEFAULTS | {"plain_mlp": stored.get("model") == "mlp"} | dict(stored)


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Each setting in `given` that was saved otherwise, in words; empty if there is none."""
    changed = [key for key in given if saved.get(key) != given[key]]
    return "; ".join(f"{key} was {saved.get(key)}, not {given[key]}" for key in changed)


def _was_downloaded(dataset: str, data: str | None) -> bool:
    """Whether a saved run took a published set from the cache, since `data` does not hold it."""
    if data is None or dataset in OWN_DATA:
        return False
    try:
        return datasets.detect(data, dataset) != dataset
    except ValueError:
        return True


def _relative(path: str, folder: StrPath) -> str:
    """The way from `folder` to `path`. A link keeps its own name, which readers look at."""
    given = Path(path).expanduser()
    try:
        way = os.path.relpath(given.parent.resolve() / given.name, Path(folder).resolve())
    except ValueError:  # No way leads to another of Windows' drives.
        return given.name
    return Path(way).as_posix()


def _found_again(given: str | None, run: Path, way: str) -> str | None:
    """Where `way` leads from `run`, if that is still there and `given` no longer leads to it."""
    place = Path(os.path.normpath(run / way))
    is_same = Path(given or "").expanduser().resolve() == place.resolve()
    return str(place) if place.exists() and not is_same else given


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Files may move or be named from another folder. Fingerprints tell if they are the same."""
    model = PureWindowsPath(str(settings.get("model"))).name  # After either slash.
    options = dict(settings.get("data_options") or {})
    options = {key: value for key, value in options.items() if (key, value) not in _CONFIRMING}
    simpler = {"model": model, "pretrained": bool(settings["pretrained"]), "data_options": options}
    return {**settings, **simpler}
