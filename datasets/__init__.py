"""Data sets: readers, downloads, batching, augmentation and corruptions.

`catalogue.load` picks a reader. That finds its files (`paths`), makes a `Dataset` of them, and
takes one split (`splits`), which `batching` then serves. `unlabeled` reads files for a trained
model, by the same `images` and `tables`.
"""

from .batching import Batch, batches, count_batches
from .catalogue import detect, load
from .corruptions import CORRUPTIONS, corrupt
from .dataset import Data, Dataset, MissingSplit, pad_signals
from .images.preprocessing import UnreadableImage, read_image
from .published.cifar10c import CIFAR10C
from .splits import balanced_split
from .statistics import channel_statistics, check_classes, check_splits, describe

__all__ = [
    "CIFAR10C",
    "CORRUPTIONS",
    "Batch",
    "Data",
    "Dataset",
    "MissingSplit",
    "UnreadableImage",
    "balanced_split",
    "batches",
    "channel_statistics",
    "check_classes",
    "check_splits",
    "corrupt",
    "count_batches",
    "describe",
    "detect",
    "load",
    "pad_signals",
    "read_image",
]
