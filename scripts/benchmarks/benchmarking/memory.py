"""The memory of this process. Only Linux tells it all; elsewhere the figures are NaN."""

import ctypes
import gc
import math
import sys
from pathlib import Path


def resident() -> float:
    """The bytes that this process holds in RAM now."""
    return _status("VmRSS")


def anonymous() -> float:
    """Those of them that it allocated itself, and did not map from a file."""
    return _status("RssAnon")


def peak() -> float:
    """The most bytes that it has held since it started, or since `reset_peak`."""
    # getrusage would not do: its peak cannot be reset, and starts from the parent's.
    return _status("VmHWM")


def reset_peak() -> None:
    """Hand freed memory back to the system, and start a new peak from what is left."""
    gc.collect()
    if sys.platform == "linux":
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _status(field: str) -> float:
    if sys.platform != "linux":
        return math.nan
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024.0 * int(fields[field].removesuffix("kB"))
