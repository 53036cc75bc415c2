"""Which engine runs the kernels on the CPU: C, which is built on first use, or NumPy."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from nplayers.autograd.backend import Array, notify
from nplayers.native import BuildError, building

ENGINES = ("auto", "c", "numpy")

_chosen: str | None = None
# False once `NPLAYERS_ENGINE` was found not to be "c". Every kernel asks for the library, and
# reading the environment each time would cost inference on NumPy several percent.
_may_ask_for_c = True
_required: ctypes.CDLL | None = None
# What "auto" uses: within `training` and `not_training` their offer, and elsewhere what the first
# backward pass has loaded.
_offered: ContextVar[ctypes.CDLL | None] = ContextVar("offered")
_loaded: ctypes.CDLL | None = None
_has_seen_backward = False


def set_engine(name: str) -> None:
    """Choose "numpy", "c" or "auto", in place of `NPLAYERS_ENGINE`.

    "numpy" never uses C. "c" uses it wherever there is a kernel, and raises BuildError now if it
    cannot be built. "auto", the default, uses it if it can be built: in `fit`, and from the first
    backward pass on, for all but folded programs.
    """
    global _chosen, _required
    if _checked(name, "the engine") == "c":
        _required = _load()
    _chosen = name


def get_engine() -> str:
    """The choice of `set_engine`, or else of `NPLAYERS_ENGINE`, or else "auto"."""
    global _may_ask_for_c
    if _chosen:
        return _chosen
    name = _checked(os.environ.get("NPLAYERS_ENGINE") or "auto", "NPLAYERS_ENGINE")
    _may_ask_for_c = name == "c"
    return name


def library() -> ctypes.CDLL | None:
    """The C kernels, if they are to be used here."""
    global _required
    if _chosen == "c" and _required:
        return _required
    if _chosen != "numpy" and (offered := _offered.get(_loaded)):
        return offered
    if not _may_ask_for_c or get_engine() != "c":
        return None
    _required = _required or _load()
    return _required


@contextlib.contextmanager
def training(has_kernels: bool = True, quiet: bool = False) -> Iterator[str]:
    """Let "auto" use C while the block runs, and give the name of the engine that does.

    Without `has_kernels`, as for float64 or a GPU, nothing is built. `quiet` is for all processes
    of a group but one.
    """
    found = _for_training(quiet) if has_kernels else None
    with _offering(found):
        yield "numpy" if found is None else "c"


def follows_backward() -> bool:
    """Whether "auto" uses C here only because a backward pass has run earlier."""
    return _loaded is not None and _offered.get(False) is False


@contextlib.contextmanager
def not_training() -> Iterator[None]:
    """Hold "auto" to NumPy while the block runs, whatever backward passes there have been."""
    with _offering(None):
        yield


@contextlib.contextmanager
def _offering(found: ctypes.CDLL | None) -> Iterator[None]:
    token = _offered.set(found)
    try:
        yield
    finally:
        _offered.reset(token)


def _for_training(quiet: bool = False) -> ctypes.CDLL | None:
    if get_engine() == "numpy":
        return None
    try:
        return _load(quiet)
    except BuildError as error:
        if get_engine() == "c":
            raise
        if not quiet:
            notify(f"training on NumPy, which is slower, since {str(error).splitlines()[0]}")
        return None


def load_for_backward(gradient: Array) -> None:
    """A backward pass outside `fit` is the sign of a training loop."""
    global _loaded, _has_seen_backward
    if _has_seen_backward or _offered.get(False) is not False or get_engine() != "auto":
        return
    if type(gradient) is np.ndarray and gradient.dtype == np.float32:
        _loaded, _has_seen_backward = _for_training(), True


_built: dict[object, ctypes.CDLL] = {}


def _load(quiet: bool = False) -> ctypes.CDLL:
    key = building.settings()
    if key not in _built:
        text = building.training_source()

        def source() -> list[str]:
            if not quiet:
                notify("building the C kernels for this machine, once; this takes a few seconds")
            return [text]

        _built[key] = building.load("training", text, source)
    return _built[key]


def _checked(name: str, what: str) -> str:
    if name not in ENGINES:
        raise ValueError(f'{what} must be "auto", "c" or "numpy", not {name!r}')
    return name
