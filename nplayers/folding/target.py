"""The type, device, batch and limits that a fold is planned for."""

import os
from typing import Any, NamedTuple


class Target(NamedTuple):
    """What a fold is for."""

    dtype: Any
    device: str
    batch_size: int
    tolerance: float
    max_memory: int


def default_memory() -> int:
    """Half of the machine's, in bytes."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    except (AttributeError, ValueError):  # Windows has no sysconf.
        return 4 << 30
