"""Data sets: readers, downloads, batching, augmentation and corruptions."""

from .batching import Batch, batches, count_batches
from .catalogue import NAMES, load
from .cifar10c import CIFAR10C
from .corruptions import CORRUPTIONS, SEVERITIES, corrupt
from .dataset import Data, Dataset, MissingSplit, as_dataset, pad_signals
from .images import UnreadableImage, read_image
from .review import check_classes, check_splits, describe
from .splits import balanced_split
from .statistics import channel_statistics, target_statistics
from .targets import TASKS

__all__ = [
    "CIFAR10C",
    "CORRUPTIONS",
    "NAMES",
    "SEVERITIES",
    "TASKS",
    "Batch",
    "Data",
    "Dataset",
    "MissingSplit",
    "UnreadableImage",
    "as_dataset",
    "balanced_split",
    "batches",
    "channel_statistics",
    "check_classes",
    "check_splits",
    "corrupt",
    "count_batches",
    "describe",
    "load",
    "pad_signals",
    "read_image",
    "target_statistics",
]
