"""From the C files to one text, and from that to a loaded library, through a cache.

A library's file is named for all that decides its code, and then for its own checksum. So it
appears whole or not at all, processes may build it at once, and a damaged one is never loaded.
"""

import contextlib
import ctypes
import hashlib
import itertools
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.files import cache_folder, clear_drafts, draft

from . import compilers
from .compilers import BuildError, compiler, run_compiler, words_of

# No flag here changes what a value means: NaN, infinity and the order of sums are kept.
_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC", "-pthread"),
)
# A compiled model holds its weights, so without a limit the cache would grow with each one.
_CACHE_BYTES = 1 << 30

FOLDER = Path(__file__).resolve().parent

FUNCTION_KERNELS = {row: f"function_{name}" for name, row in FUNCTIONS.items() if row.c_slope}
"""The rows of the element-wise table that the training engine has, and their kernels."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def settings() -> tuple[str | None, ...]:
    """The variables of the environment that decide what `load` gives."""
    names = ("CC", "PATH", "NPLAYERS_CFLAGS", "NPLAYERS_CACHE", "XDG_CACHE_HOME")
    return tuple(map(os.environ.get, names))


def load(name: str, identity: str, source: Callable[[], Iterable[str]]) -> ctypes.CDLL:
    """A library for this machine. `identity` stands for its source, which only a build asks for."""
    command = [*compiler(), *_flags()]
    recipe = repr([identity, compilers.identity(command), _processor()])
    stem = cache_folder() / "native" / f"{name}-{_digest(recipe.encode())}"
    try:
        clear_drafts(stem.parent, "draft-*")
        path = _find(stem) or _build(source, command, stem)
    except OSError as error:
        raise BuildError(
            f"the cache {cache_folder()} cannot hold a library ({error.strerror or error}): "
            "set NPLAYERS_CACHE to a folder that can be written"
        ) from error
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"the library that {command[0]} built cannot be loaded ({error}): set CC to a compiler "
            "for this machine and this Python, or NPLAYERS_CACHE to a folder whose files may be run"
        ) from error


def amalgamate(
    names: Iterable[str], folder: Path = FOLDER, include: re.Pattern[str] = _INCLUDE
) -> str:
    """These files, each after the ones that it includes, and every file once."""
    texts: dict[Path, str] = {}

    def add(path: Path) -> None:
        if path not in texts:
            text = path.read_text(encoding="utf-8")
            for name in include.findall(text):
                add((path.parent / name).resolve())
            texts[path] = include.sub("", text).replace("\n\n\n", "\n\n")

    for name in names:
        add(folder / name)
    return "\n".join(texts.values())


def vectorizable(expression: str) -> str:
    """A C expression with the functions of exponential.h in place of libm's."""
    return re.sub(r"\b(exp|tanh|erfc)f\(", r"inline_\1(", expression)


def training_source() -> str:
    """The library of the training engine."""
    files = amalgamate(sorted(f"training/{path.name}" for path in FOLDER.glob("training/*.c")))
    files = f"#define NEEDS_VECTORS /* If only in software. */\n{files}"
    rows = (
        f"FUNCTION({kernel}, {vectorizable(row.c)}, {vectorizable(row.c_slope or '')})\n"
        for row, kernel in FUNCTION_KERNELS.items()
    )
    return "".join([files, *rows])


def _find(stem: Path) -> Path | None:
    for path in stem.parent.glob(f"{stem.name}-*.so"):
        if path.is_file() and path == _named(stem, path.read_bytes()):
            return path
    return None


def _build(source: Callable[[], Iterable[str]], command: Sequence[str], stem: Path) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    with draft(stem.parent, "draft-") as folder:
        with Path(folder, "library.c").open("w", encoding="utf-8") as file:
            file.writelines(source())
        built = Path(folder, "library.so")
        run_compiler([*command, "library.c", "-lm"], built)
        _make_room(stem.parent)
        # Windows cannot replace a library that another process has built meanwhile, and loaded.
        return _find(stem) or built.replace(_named(stem, built.read_bytes()))


def _make_room(folder: Path) -> None:
    """Delete the oldest libraries beyond the cache's size. A process that has one keeps it."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        held = 0
        for path in sorted(folder.glob("*.so"), key=lambda path: -path.stat().st_mtime):
            held += path.stat().st_size
            if held > _CACHE_BYTES:
                path.unlink()


def _flags() -> list[str]:
    # MinGW's threads are in a library of their own, and ctypes does not look for it on PATH.
    extra = ["-static"] * (sys.platform == "win32") + words_of("NPLAYERS_CFLAGS")
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in extra):
        return [*_FLAGS, *extra]
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [*_FLAGS, "-march=native" if on_x86 else "-mcpu=native", *extra]


def _processor() -> list[str]:
    """What "native" means here. Home folders, and so caches, are shared between machines."""
    features = [platform.machine(), *(name for name, has in __cpu_features__.items() if has)]
    if sys.platform == "linux" and Path("/proc/cpuinfo").exists():  # It lists more than NumPy.
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            first = itertools.takewhile(str.strip, lines)
            features += [line for line in first if line.startswith(("flags", "Features"))]
    return features


def _named(stem: Path, content: bytes) -> Path:
    return stem.with_name(f"{stem.name}-{_digest(content)}.so")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
