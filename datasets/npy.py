"""Reading an .npy file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read_npy(path: Path) -> NDArray[Any]:
    """An .npy file, memory-mapped. Nothing is unpickled."""
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except OSError:
        raise
    except Exception as error:  # the header is parsed as Python, which raises all kinds
        raise ValueError(
            f"{path.name} is not a whole .npy file of numbers or text ({error})"
        ) from error
    return array
