"""Data sets: readers, downloads, batching, augmentation and corruptions."""

from .batching import Batch, batches, count_batches
from .catalogue import NAMES, load
from .cifar10c import CIFAR10C
from .corruptions import CORRUPTIONS, SEVERITIES, corrupt
from .dataset import Data, Dataset, MissingSplit, as_dataset
from .images import UnreadableImage, read_image
from .splits import balanced_split
from .statistics import channel_statistics

__all__ = [
    "CIFAR10C",
    "CORRUPTIONS",
    "NAMES",
    "SEVERITIES",
    "Batch",
    "Data",
    "Dataset",
    "MissingSplit",
    "UnreadableImage",
    "as_dataset",
    "balanced_split",
    "batches",
    "channel_statistics",
    "corrupt",
    "count_batches",
    "load",
    "read_image",
]
