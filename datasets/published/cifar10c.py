"""The official CIFAR-10-C files (Hendrycks and Dietterich), or their first images."""

from pathlib import Path

import numpy as np

from ..corruptions import CORRUPTIONS, SEVERITIES, check_corruption
from ..dataset import Dataset
from ..images.preprocessing import describe_preprocessing
from ..paths import Root, read_npy
from .cifar import CIFAR10_CLASSES
from .download import PublishedSet, Remote, locate

SOURCE = PublishedSet(
    "cifar10-c",
    folders=("CIFAR-10-C",),
    markers=("labels.npy",),
    archives=(
        Remote(
            "CIFAR-10-C.tar",
            ("https://zenodo.org/records/2535967/files/",),
            "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
            max_bytes=2_918_471_680,
        ),
    ),
)


class CIFAR10C:
    """A folder of CIFAR-10-C: `labels.npy`, and a file for each corruption that it holds.

    A file has five equal parts, one for each severity, of CIFAR-10's test images in their order.
    A subset may lack corruptions, and may hold only the first images of each part.

    Args:
        root: The folder, its parent or its archive. By default 2.9 GB are downloaded to a cache.

    Attributes:
        corruptions: The names of the corruptions that are present.
        labels: The labels of one part.
    """

    def __init__(self, root: Root = None) -> None:
        if root is not None and not Path(root).expanduser().exists():
            raise FileNotFoundError(f"there is no folder or archive {root}")
        self.folder = locate(SOURCE, root)
        self.corruptions = tuple(c for c in CORRUPTIONS if (self.folder / f"{c}.npy").is_file())
        labels = read_npy(self.folder / "labels.npy")
        self.labels = np.array(labels.ravel()[: labels.size // 5], np.int64)
        if not labels.size or not np.array_equal(labels, np.tile(self.labels, 5)):
            raise ValueError(f"{self.folder / 'labels.npy'} is not the same labels five times over")

    def load(self, corruption: str, severity: int) -> Dataset:
        """One corruption at one severity, memory-mapped, as N×3×32×32."""
        check_corruption(corruption, severity)
        if corruption not in self.corruptions:
            present = ", ".join(self.corruptions) or "no corruption"
            raise ValueError(f"{self.folder} has no {corruption}.npy: it holds {present}")
        path = self.folder / f"{corruption}.npy"
        rows, expected = read_npy(path), (5 * len(self.labels), 32, 32, 3)
        if rows.dtype != np.uint8 or rows.shape != expected:
            raise ValueError(
                f"{path} holds {rows.dtype} of shape {rows.shape}, not uint8 of shape {expected}"
            )
        images = np.split(rows, 5)[SEVERITIES.index(severity)].transpose(0, 3, 1, 2)
        name = f"cifar10-c {corruption} {severity}"
        return Dataset(
            images, self.labels, CIFAR10_CLASSES, name, describe_preprocessing((3, 32, 32))
        )
