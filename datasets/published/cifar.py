"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), in their python and binary forms."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import Dataset
from ..images.preprocessing import describe_preprocessing
from ..paths import Root, read_lines
from ..splits import check_split
from .download import PublishedSet, Remote, locate

_SHAPE = (3, 32, 32)
_PIXELS = 3072
_MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")


def _archive(name: str, sha256: str) -> Remote:
    return Remote(name, _MIRRORS, f"sha256:{sha256}", max_bytes=200_000_000)


# The binary forms come first, and so are the ones downloaded, because they hold no pickles.
CIFAR10 = PublishedSet(
    "cifar10",
    folders=("cifar-10-batches-bin", "cifar-10-batches-py"),
    markers=("data_batch_1", "data_batch_1.bin", "test_batch", "test_batch.bin"),
    archives=(
        _archive(
            "cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
        _archive(
            "cifar-10-python.tar.gz",
            "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        ),
    ),
)
CIFAR100 = PublishedSet(
    "cifar100",
    folders=("cifar-100-binary", "cifar-100-python"),
    markers=("meta", "train.bin", "test.bin"),
    archives=(
        _archive(
            "cifar-100-binary.tar.gz",
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
        _archive(
            "cifar-100-python.tar.gz",
            "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        ),
    ),
)
CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip


def read_cifar10(root: Root, split: str) -> Dataset:
    """50,000 training or 10,000 test images of 3×32×32, in ten classes."""
    check_split(CIFAR10.name, split, "train", "test")
    folder = locate(CIFAR10, root)
    names = [f"data_batch_{i}" for i in range(1, 6)] if split == "train" else ["test_batch"]
    if any(folder.glob("*_batch*.bin")):
        parts = [_read_binary(folder / f"{name}.bin", label_bytes=1, label=0) for name in names]
    else:
        parts = [_read_python(folder / name, "labels") for name in names]
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Dataset(images, labels, CIFAR10_CLASSES, "cifar10", describe_preprocessing(_SHAPE))


def read_cifar100(root: Root, split: str, *, labels: str = "fine") -> Dataset:
    """50,000 training or 10,000 test images of 3×32×32, in 100 fine or 20 coarse classes."""
    check_split(CIFAR100.name, split, "train", "test")
    counts = {"fine": 100, "coarse": 20}
    if labels not in counts:
        raise ValueError(f"labels must be fine or coarse, not {labels!r}")
    folder = locate(CIFAR100, root)
    if (folder / "meta").exists():
        images, numbers = _read_python(folder / split, f"{labels}_labels")
        (classes,) = _unpickle(folder / "meta", f"{labels}_label_names")
    else:
        path = folder / f"{split}.bin"
        images, numbers = _read_binary(path, label_bytes=2, label=int(labels == "fine"))
        classes = read_lines(folder / f"{labels}_label_names.txt")
    if len(classes) != counts[labels]:
        raise ValueError(f"{folder} has {len(classes)} {labels} class names, not {counts[labels]}")
    return Dataset(images, numbers, classes, "cifar100", describe_preprocessing(_SHAPE))


def _read_binary(path: Path, label_bytes: int, label: int) -> tuple[NDArray[Any], NDArray[Any]]:
    record, size = label_bytes + _PIXELS, path.stat().st_size
    if size == 0 or size % record:
        raise ValueError(f"{path} is damaged: {size:,} bytes are not whole records of {record}")
    records = np.fromfile(path, np.uint8).reshape(-1, record)
    return records[:, label_bytes:].reshape(-1, *_SHAPE), records[:, label]


def _read_python(path: Path, key: str) -> tuple[NDArray[Any], NDArray[Any]]:
    pixels, labels = (np.asarray(value) for value in _unpickle(path, "data", key))
    if pixels.dtype != np.uint8 or labels.ndim != 1 or pixels.shape != (len(labels), _PIXELS):
        raise ValueError(f"{path} does not hold a label and {_PIXELS} bytes for each image")
    return pixels.reshape(-1, *_SHAPE), labels


def _unpickle(path: Path, *keys: str) -> list[Any]:
    """The values of `keys` in a pickled dictionary."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*align")  # NumPy 2.4 on the way Python 2 wrote dtypes
        try:
            content = _ArrayUnpickler(file, encoding="latin1").load()
            content = {_text(key): value for key, value in content.items()}
            return [content[key] for key in keys]
        except Exception as error:  # a damaged pickle can raise anything
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is refused as a CIFAR file: {reason}") from error


def _text(key: str | bytes) -> str:
    return key.decode() if isinstance(key, bytes) else key


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain data, and can run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if name == "_reconstruct" and module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return super().find_class("numpy._core.multiarray", name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, and could run code")
