"""The C engine's replacements for the NumPy kernels. Importing them builds nothing."""

from . import channels, convolution, dense, pointwise, pooling, recurrent, spectra

__all__ = ["channels", "convolution", "dense", "pointwise", "pooling", "recurrent", "spectra"]
