"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), as IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import archives
from ..dataset import Dataset
from ..images.preprocessing import describe_preprocessing
from ..paths import Root
from ..splits import check_split
from .download import PublishedSet, Remote, locate

_PREFIXES = {"train": "train", "test": "t10k"}
_FILES = [
    f"{prefix}-{content}-ubyte.gz"
    for prefix in _PREFIXES.values()
    for content in ("images-idx3", "labels-idx1")
]


def _source(
    name: str, folders: tuple[str, ...], mirrors: tuple[str, ...], *sums: str
) -> PublishedSet:
    files = zip(_FILES, sums, strict=True)
    remotes = tuple(Remote(file, mirrors, f"sha256:{sha}", 30_000_000) for file, sha in files)
    return PublishedSet(name, folders, markers=("t*-images?idx3-ubyte*",), files=remotes)


MNIST = _source(
    "mnist",
    ("mnist", "MNIST", "MNIST/raw", "raw"),
    (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
FASHION_MNIST = _source(
    "fashion-mnist",
    ("fashion-mnist", "fashion", "FashionMNIST/raw", "raw"),
    (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    ),
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
# The two sets have the same file names, and would pass for each other but for their labels' CRCs.
_KNOWN_LABELS = {
    0xBA07E8EF: "mnist",
    0xEE8604D9: "mnist",
    0x2ED6E46A: "fashion-mnist",
    0x242BC73F: "fashion-mnist",
}
_GARMENTS = [
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
]  # fmt: skip


def read_mnist(root: Root, split: str) -> Dataset:
    """60,000 training or 10,000 test digits of 1×28×28, light on black."""
    return _read(MNIST, list("0123456789"), root, split)


def read_fashion_mnist(root: Root, split: str) -> Dataset:
    """60,000 training or 10,000 test garments of 1×28×28, light on black."""
    return _read(FASHION_MNIST, _GARMENTS, root, split)


def name_of_set(folder: Path) -> str | None:
    """Which of the two sets the IDX files in `folder` are, if their labels are published ones."""
    labels = _read_idx(_find(folder, "t*-labels?idx1-ubyte"), rank=1)
    return _KNOWN_LABELS.get(zlib.crc32(labels.data))


def _read(source: PublishedSet, classes: list[str], root: Root, split: str) -> Dataset:
    check_split(source.name, split, *_PREFIXES)
    folder = locate(source, root)
    labels = _read_idx(_find(folder, f"{_PREFIXES[split]}-labels?idx1-ubyte"), rank=1)
    if (found := _KNOWN_LABELS.get(zlib.crc32(labels.data), source.name)) != source.name:
        raise ValueError(f"{folder} holds {found}, not {source.name}")
    images = _read_idx(_find(folder, f"{_PREFIXES[split]}-images?idx3-ubyte"), rank=3)[:, None]
    return Dataset(images, labels, classes, source.name, describe_preprocessing(images.shape[1:]))


def _find(folder: Path, pattern: str) -> Path:
    """Some tools unpack "images-idx3" as "images.idx3", which the "?" allows for."""
    for path in (*folder.glob(pattern), *folder.glob(f"{pattern}.gz")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} has no {pattern.replace('?', '-')}, plain or gzipped")


def _read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            if magic != 0x800 + rank:
                raise ValueError(f"{path} is not an IDX file of bytes with {rank} axes")
            if math.prod(shape) > archives.MAX_BYTES:
                raise ValueError(f"{path} declares more than {archives.MAX_BYTES >> 30} GiB")
            array = np.empty(shape, np.uint8)
            if file.readinto(array.data) != array.size or file.read(1):
                raise ValueError(f"{path} is damaged: its size does not fit its shape {shape}")
    except (gzip.BadGzipFile, zlib.error, struct.error, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is not an IDX file: {error}") from error
    return array
