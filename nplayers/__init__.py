"""Train small classifiers with NumPy or CuPy, and fold them into fast HDF5 artifacts."""

from pathlib import Path as _Path

# In a checkout, autograd/ and datasets/ lie beside this package instead of inside it.
_root = _Path(__file__).resolve().parent.parent
if (_root / "setup.cfg").is_file() and (_root / "autograd").is_dir():
    __path__.append(str(_root))
