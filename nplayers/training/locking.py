"""The lock by which one run owns its files."""

from nplayers.files import owning

__all__ = ["owning"]
