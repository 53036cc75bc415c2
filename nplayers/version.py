"""The release number, which setup.cfg reads too."""

__version__ = "0.2.0"
