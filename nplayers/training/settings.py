"""The settings of a whole run: a preset's recipe, and the model and data that it is applied to."""

import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from nplayers import datasets, models
from nplayers.autograd.backend import Shape
from nplayers.datasets.images.folder import in_proportion
from nplayers.models import PRESETS, Recipe

from .checkpoint import StrPath, read_checkpoint, refusing_inconsistent
from .fingerprints import differences

DEFAULT_MODEL = "lenet-cl"
PRETRAINED_MODEL = "resnet18"
PHOTOGRAPHS = ("cifar10", "cifar100", "tiny-imagenet")
"""The sets in which a mirror image is known to keep its class."""

_OWN = ("folder", "npz", "table")
# Convolutions, pools and random crops need a side of this many pixels or steps.
_MIN_SIDE = 4

_MUON_LR = 0.1
_MODEL = ("model", "options", "normalize", "pretrained", "unfreeze")
_DATA = ("dataset", "data", "data_options", "validation")
_PATHS = ("data", "model", "pretrained")
_CONFIRMING = (("white", 65535), ("labels", "folders"))
_LOSS = ("loss", "label_smoothing", "class_weights")


def choose_dataset(model: str | None, data: str | None, pretrained: bool) -> str:
    """The reader for the path `data`, or without one, the model's usual set."""
    preset = PRESETS.get(model or (PRETRAINED_MODEL if pretrained else DEFAULT_MODEL))
    if data is None:
        if preset is None:
            raise ValueError(f"say which dataset to train {model} on, with --data or --dataset")
        return preset.dataset
    if model is None and not Path(data).expanduser().exists():
        raise FileNotFoundError(
            f"{data} does not exist. To download a published set, name it with --dataset"
        )
    return datasets.detect(data, None if preset is None else preset.dataset)


def was_downloaded(dataset: str, data: str | None) -> bool:
    """Whether a saved run took a published set from the cache, since `data` does not hold it."""
    if data is None or dataset in _OWN:
        return False
    try:
        return datasets.detect(data, dataset) != dataset
    except ValueError:
        return True


def choose_model(dataset: str, data: str | None, options: Mapping[str, Any]) -> str:
    """The preset for the samples: rows, signals or images."""
    if dataset not in _OWN:
        return DEFAULT_MODEL
    channels, *sides = _sample_shape(dataset, data, options)
    if dataset == "npz" and sides and channels > max(sides[-1], _MIN_SIDE):
        raise ValueError(
            f"the samples of {data} have {channels} channels on their first axis, and a last axis "
            f"of {sides[-1]}. If that holds the channels, save np.moveaxis(x, -1, 1); if not, "
            "name a --model"
        )
    if min(sides, default=0) < _MIN_SIDE:
        return "mlp"
    return {1: "cnn-1d", 2: "cnn-fast"}.get(len(sides), "mlp")


def pretrained_size(
    side: int, dataset: str, data: str | None, options: Mapping[str, Any]
) -> int | list[int]:
    """The size of images for weights that expect `side`, in the proportions that all share."""
    if dataset not in ("folder", "npz") or data is None:
        return side
    size = _sample_shape(dataset, data, options)[1:]
    if len(size) != 2 or size[0] == size[1]:
        return side
    return list(in_proportion(size, side, 2 * side))


def _sample_shape(dataset: str, data: str | None, options: Mapping[str, Any]) -> Shape:
    with warnings.catch_warnings(action="ignore"):  # The run reads the data again, and warns then.
        return datasets.load(dataset, data, "train", **options).sample_shape


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    """All that decides a run's result: the fields of `Recipe` and these. See `from_recipe`.

    `model` is a preset's name or "file.py:function", and is built with `options`. `dataset`, `data`
    and `data_options` go to `datasets.load`. `validation` is a count or a fraction of the training
    set to hold out (0 for none); "auto" takes the data's own validation split or else a fifth;
    "test" watches the test set, whose accuracy is then no longer an unbiased estimate.
    `pretrained` is True or a file of weights to start from, and `unfreeze` trains them all, not
    only a new head. `loss` is a name, by default the task's usual one, and `class_weights` is
    "balanced" or numbers with commas between them. `chosen` names the fields that `from_recipe`
    took from the data, and is not stored. The other fields are `fit`'s.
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
    chosen: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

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
    def from_recipe(cls, model: str | None = None, **changes: Any) -> Self:
        """A preset's own recipe, with `changes` to any fields.

        Without `dataset`, the content of the path `data` picks the reader, and without either the
        preset takes its usual set. Without `model`, the samples pick the preset. A recipe flips
        only published sets of photographs.
        """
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
            model = PRETRAINED_MODEL if pretrained else choose_model(dataset, data, options)
            chosen |= {"model", *(each.name for each in fields(Recipe))}
        if pretrained:
            weights = models.pretrained_weights(model)
            recipe = weights.unfrozen_recipe if changes.get("unfreeze") else weights.recipe
            expected = dict(weights.data_options)
            if "image_size" not in options:
                side = expected["image_size"]
                expected["image_size"] = pretrained_size(side, dataset, data, options)
                chosen.add("image_size")
            changes["data_options"] = expected | options
        else:
            # Unless asked, add no layer: the checkpoint then loads into what the function returns.
            recipe = PRESETS[model].recipe if model in PRESETS else Recipe(normalize=False)
        defaults = asdict(replace(recipe, flip=recipe.flip and dataset in PHOTOGRAPHS))
        usual = cls(model=model, dataset=dataset, chosen=frozenset(chosen), **defaults)
        return usual.changed(**changes)

    def continuing(self, saved: Mapping[str, Any]) -> Self:
        """A copy for going on with a run or a sweep, which keeps what was `chosen` at its start."""
        keys = (self.chosen & saved.keys()) - {"dataset"}
        # A file that could choose the code to run would be as unsafe as a pickle.
        if saved.get("model") not in PRESETS:
            keys &= {"flip"}
        kept = {key: saved[key] for key in keys}
        if "image_size" in self.chosen and (size := saved["data_options"].get("image_size")):
            kept["data_options"] = self.data_options | {"image_size": size}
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
    def from_checkpoint(cls, path: StrPath, **changes: Any) -> Self:
        """The settings that a run was saved with, less `max_steps`, with `changes`."""
        stored = read_checkpoint(path).settings
        if "model" not in stored:
            raise ValueError(f"{path} was written by fit, so only fit can resume it")
        with refusing_inconsistent(path):
            known = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
            saved = replace(cls(**known), max_steps=None, chosen=frozenset())
            run = Path(path).resolve().parent
            if place := stored.get("data_path"):
                saved = replace(saved, data=_found_again(saved.data, run, place))
            if was_downloaded(saved.dataset, saved.data):
                saved = replace(saved, data=None)
        # A file that could choose the code to run would be as unsafe as a pickle.
        if saved.model not in PRESETS and "model" not in changes:
            file, colon, function = saved.model.rpartition(":")
            name = f"{_found_again(file, run, file)}{colon}{function}"
            raise ValueError(f"to resume a model of your own, name it again: --model {name}")
        changes["data_options"] = saved.data_options | changes.get("data_options", {})
        return saved._updated(changes)

    def changes_from(self, saved: Mapping[str, Any], free: Collection[str]) -> str:
        """How these differ from `saved` settings, but for the `free` ones, in words."""
        defaults = {f.name: f.default for f in fields(self) if f.default is not MISSING}
        old, new = (_without_paths(each) for each in (defaults | dict(saved), self.to_json()))
        return differences(old, {key: value for key, value in new.items() if key not in free})

    def fit_arguments(self) -> dict[str, Any]:
        """The fields that `fit` takes under the same names."""
        others = (*_MODEL, *_DATA, *_LOSS, "chosen")
        return {key: value for key, value in vars(self).items() if key not in others}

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
    """Files may move or be named from another folder. Fingerprints tell if they are the same.

    They also tell if a run that was begun without the flags that confirm a reading read alike.
    """
    model = Path(str(settings.get("model"))).name
    options = dict(settings.get("data_options") or {})
    options = {key: value for key, value in options.items() if (key, value) not in _CONFIRMING}
    simpler = {"model": model, "pretrained": bool(settings["pretrained"]), "data_options": options}
    return {**settings, **simpler}
