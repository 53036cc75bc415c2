"""One .npy file of samples: read, checked, and arranged as models take it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Numbers checked at a time.
_CHUNK = 1 << 20


def read_npy(path: Path) -> NDArray[Any]:
    """An .npy file, memory-mapped. Nothing is unpickled."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(
            f"{path.name} is not a whole .npy file of numbers or text ({error})"
        ) from error


def channels_first(samples: NDArray[Any]) -> NDArray[Any]:
    """uint8 pictures as other libraries store them, (N, S, S) or (N, H, W, C), as (N, C, H, W)."""
    if samples.dtype != np.uint8:
        return samples
    if samples.ndim == 3 and samples.shape[1] == samples.shape[2]:
        return samples[:, None]
    if samples.ndim == 4 and samples.shape[3] in (1, 3) and samples.shape[1] not in (1, 3):
        return np.moveaxis(samples, 3, 1)
    return samples


def check_finite(samples: NDArray[Any], name: str) -> None:
    """Refuse NaN and infinity, which would spread to every weight and output."""
    if samples.dtype.kind != "f":
        return
    step = max(1, _CHUNK // max(1, math.prod(samples.shape[1:])))
    for start in range(0, len(samples), step):
        finite = np.isfinite(samples[start : start + step]).all(tuple(range(1, samples.ndim)))
        if not finite.all():
            raise ValueError(f"sample {start + finite.argmin()} of {name} holds NaN or infinity")
