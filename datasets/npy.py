"""One .npy file of samples: read, checked, and arranged as models take it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Numbers checked at a time.
_CHUNK = 1 << 20
# Floats with a shorter side than this are not taken for pictures.
_MIN_SIDE = 8


def read_npy(path: Path) -> NDArray[Any]:
    """An .npy file, memory-mapped. Nothing is unpickled."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError:
        raise
    except Exception as error:  # the header is parsed as Python, which raises all kinds
        raise ValueError(
            f"{path.name} is not a whole .npy file of numbers or text ({error})"
        ) from error


def channels_first(samples: NDArray[Any]) -> NDArray[Any]:
    """Pictures and volumes as other libraries store them, with their channels on axis 1.

    They are (N, H, W, C) or (N, D, H, W, C), and if uint8 also (N, S, S).
    """
    shape, is_uint8 = samples.shape, samples.dtype == np.uint8
    if is_uint8 and samples.ndim == 3 and shape[1] == shape[2]:
        return samples[:, None]
    ends_in_colours = samples.ndim in (4, 5) and shape[-1] in (1, 3) and shape[1] not in (1, 3)
    if ends_in_colours and (is_uint8 or min(shape[1:-1]) >= _MIN_SIDE):
        return np.moveaxis(samples, -1, 1)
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
