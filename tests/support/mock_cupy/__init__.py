"""A strict mock of CuPy, so that the GPU's code runs in tests on a machine without one.

It computes with NumPy, but refuses host arrays and whatever `allowed.py` does not list, lays out
results as CuPy does, and counts transfers, waits and launches. `tests/test_cupy.py` holds it to the
real one.
"""

from tests.support.mock_cupy.array import traffic
from tests.support.mock_cupy.modules import MODULES

__all__ = ["MODULES", "traffic"]
