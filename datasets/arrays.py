"""Arrays of any rank in an .npz file, or in a folder of .npy files."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .archives import unpack
from .classes import NORMAL
from .dataset import Dataset, MissingSplit, Trained, as_samples, channels_first, check_finite
from .images.preprocessing import describe_preprocessing, is_image_shape
from .paths import SPLIT_NAMES, SPLITS, Root, existing, find_files, read_npy
from .splits import BY_POSITION, balanced_split, plan_split
from .targets import number_labels

_ROLES = dict.fromkeys(("x", "images", "inputs", "data"), "inputs")
_ROLES |= dict.fromkeys(("y", "labels", "targets"), "labels")
# Samples with so many channels may be volumes.
_MIN_VOLUME_DEPTH = 8


def read_npz(
    root: Root,
    split: str,
    *,
    like: Trained | None = None,
    task: str = "classification",
    test_size: float = 0.2,
    split_by: str | None = None,
) -> Dataset:
    """A split of arrays named like `x` and `y`, or `x_train`, `y_train`, `x_test` and so on."""
    if split_by not in (None, "random", BY_POSITION):
        raise ValueError(f"arrays have no column {split_by!r} to split by: use Dataset(groups=)")
    given = existing(root, "an .npz file")
    is_lone = task == "anomaly" and given.suffix.lower() == ".npy"
    folder = given.parent if is_lone else _folder_of_arrays(given)
    files = (
        {"train": {"inputs": given}}
        if is_lone
        else _files(given, folder, needs_labels=task != "anomaly")
    )
    task = "classification" if task == "anomaly" else task
    plan = plan_split(given, files, split, test_size)

    # All labels are numbered together, so that a class has one number in every split.
    labels = {part: _labels(roles) for part, roles in files.items()}
    names = folder / "classes.npy"
    classes = read_npy(names).astype(str).tolist() if names.exists() and not is_lone else None
    try:
        if task == "classification":
            _, classes = number_labels(np.concatenate(list(labels.values())), classes)
        parts = [
            Dataset(_inputs(files[part]["inputs"], like), labels[part], classes, task=task)
            for part in plan.parts
        ]
    except ValueError as error:
        raise ValueError(f"{given}: {error}") from error
    if len({part.dtype == np.uint8 for part in parts}) > 1:
        raise ValueError(f"{given} has splits of uint8 and of floats, whose scales differ")
    inputs = parts[0].images if len(parts) == 1 else np.concatenate([p.images for p in parts])
    targets = np.concatenate([part.labels for part in parts])
    dataset = Dataset(inputs, targets, classes, plan.name, _preprocessing(inputs), task=task)
    dataset.split_by = split_by
    if plan.is_divided:
        dataset = balanced_split(dataset, test_size)[split == "test"]
    if not len(dataset):
        raise MissingSplit(f"{given} has no samples in its {split} split")
    return dataset


def _folder_of_arrays(given: Path) -> Path:
    """The .npy files: those in `given`, or in the only .npz file that it holds."""
    folder = unpack(given) if given.is_file() else given
    packed = list(find_files(folder, (".npz",), recursive=False))
    return unpack(Path(packed[0])) if len(packed) == 1 and not any(folder.glob("*.npy")) else folder


def _labels(roles: dict[str, Path]) -> NDArray[Any]:
    """A split's labels. Without any, all its samples are normal."""
    if "labels" in roles:
        return read_npy(roles["labels"])
    return np.full(read_npy(roles["inputs"]).shape[:1], NORMAL)


def _inputs(path: Path, like: Trained | None) -> NDArray[Any]:
    stored = as_samples(read_npy(path))
    check_finite(stored, path.stem)
    if like is not None and tuple(like.input_shape) == stored.shape[1:]:
        return stored
    samples = channels_first(stored)
    if samples.shape != stored.shape and samples.dtype != np.uint8:
        warnings.warn(
            f"{path.stem} has its channels last, {stored.shape[1:]}: it is read channels-first, "
            f"{samples.shape[1:]}, which is the axis order that the model will take",
            stacklevel=2,
        )
    elif samples.ndim == 4 and min(samples.shape[1:]) >= _MIN_VOLUME_DEPTH:
        warnings.warn(
            f"the samples of {path.stem}, {samples.shape[1:]}, are read as {samples.shape[1]} "
            "channels. If they are volumes, give them an axis for one channel: x[:, None]",
            stacklevel=2,
        )
    return samples


def _preprocessing(samples: NDArray[Any]) -> dict[str, Any] | None:
    """How image files become such samples: images that are not uint8 have their own scale."""
    if not (is_image_shape(samples.shape[1:]) and samples.size):
        return None
    if samples.dtype == np.uint8:
        return describe_preprocessing(samples.shape[1:])
    return {"range": [float(samples.min()), float(samples.max())]}


def _files(given: Path, folder: Path, needs_labels: bool) -> dict[str, dict[str, Path]]:
    """For each split, the files of its inputs and its labels."""
    paths = sorted(folder.glob("*.npy"))
    files: dict[str, dict[str, Path]] = {}
    for path in paths:
        words = path.stem.lower().split("_")
        splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
        rest = "_".join(word for word in words if word not in SPLIT_NAMES)
        if rest in _ROLES:
            other = files.setdefault(splits[0] if splits else "train", {}).setdefault(
                _ROLES[rest], path
            )
            if other != path:
                raise ValueError(f"{given}: both {other.stem} and {path.stem} are {_ROLES[rest]}")
    needed = {"inputs", "labels"} if needs_labels else {"inputs"}
    if not files or not all(map(needed.issubset, files.values())):
        raise ValueError(
            f"{given} must hold arrays named x and y, or x_train, y_train, x_test and y_test; "
            f"it holds {', '.join(path.stem for path in paths) or 'none'}"
        )
    return {split: files[split] for split in SPLITS if split in files}
