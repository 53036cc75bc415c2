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
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.files import cache_folder, clear_drafts, draft

# No flag here changes what a value means: NaN, infinity and the order of sums are kept.
_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC", "-pthread"),
)
# A compiled model holds its weights, so without a limit the cache would grow with each one.
_CACHE_BYTES = 1 << 30
_CURE = "install GCC or Clang (for example, apt install gcc), or set CC to one"

FOLDER = Path(__file__).resolve().parent

FUNCTION_KERNELS = {row: f"function_{name}" for name, row in FUNCTIONS.items() if row.c_slope}
"""The rows of the element-wise table that the training engine has, and their kernels."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class BuildError(RuntimeError):
    """C could not be built or loaded. The first line has the cause and the fix."""


def settings() -> tuple[str | None, ...]:
    """The variables of the environment that decide what `load` gives."""
    names = ("CC", "PATH", "NPLAYERS_CFLAGS", "NPLAYERS_CACHE", "XDG_CACHE_HOME")
    return tuple(map(os.environ.get, names))


def compiler() -> list[str]:
    """The command that `CC` gives, or else the system's compiler."""
    chosen = _words("CC")
    for name in chosen[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path, *chosen[1:]]
    if chosen:
        raise BuildError(f"CC names {chosen[0]!r}, which was not found: {_CURE}")
    raise BuildError(f"no C compiler was found: {_CURE}")


def load(name: str, identity: str, source: Callable[[], Iterable[str]]) -> ctypes.CDLL:
    """A library for this machine. `identity` stands for its source, which only a build asks for."""
    command = [*compiler(), *_flags()]
    program = Path(command[0]).stat()
    recipe = repr([identity, command, program.st_size, program.st_mtime_ns, _processor()])
    stem = cache_folder() / "native" / f"{name}-{_digest(recipe.encode())}"
    try:
        clear_drafts(stem.parent, "draft-*")
        path = _find(stem) or _build(source, command, stem)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"the cache {cache_folder()} cannot hold a library ({error.strerror or error}): "
            "set NPLAYERS_CACHE to a folder that can be written, and whose files may be run"
        ) from error


def amalgamate(names: Iterable[str]) -> str:
    """These files, each after the ones that it includes, and every file once."""
    texts: dict[Path, str] = {}

    def add(path: Path) -> None:
        if path not in texts:
            text = path.read_text(encoding="utf-8")
            for name in _INCLUDE.findall(text):
                add((path.parent / name).resolve())
            texts[path] = _INCLUDE.sub("", text).replace("\n\n\n", "\n\n")

    for name in names:
        add(FOLDER / name)
    return "\n".join(texts.values())


def vectorisable(expression: str) -> str:
    """A C expression with the functions of exponential.h in place of libm's."""
    return re.sub(r"\b(exp|tanh|erfc)f\(", r"inline_\1(", expression)


def training_source() -> str:
    """The library of the training engine."""
    files = amalgamate(sorted(f"training/{path.name}" for path in FOLDER.glob("training/*.c")))
    files = f"#define NEEDS_VECTORS /* If only in software. */\n{files}"
    rows = (
        f"FUNCTION({kernel}, {vectorisable(row.c)}, {vectorisable(row.c_slope or '')})\n"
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
        try:
            run = subprocess.run(
                [*command, "library.c", "-o", built.name, "-lm"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"{command[0]} cannot be run ({error.strerror}): {_CURE}") from error
        if run.returncode or not built.is_file():
            raise BuildError(f"the compiler {command[0]} failed: {_CURE}\n{run.stdout}".rstrip())
        _make_room(stem.parent)
        return built.replace(_named(stem, built.read_bytes()))


def _make_room(folder: Path) -> None:
    """Delete the oldest libraries beyond the cache's size. A process that has one keeps it."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        held = 0
        for path in sorted(folder.glob("*.so"), key=lambda path: -path.stat().st_mtime):
            held += path.stat().st_size
            if held > _CACHE_BYTES:
                path.unlink()


def _flags() -> list[str]:
    extra = _words("NPLAYERS_CFLAGS")
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in extra):
        return [*_FLAGS, *extra]
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [*_FLAGS, "-march=native" if on_x86 else "-mcpu=native", *extra]


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""), posix=sys.platform != "win32")
    except ValueError as error:
        raise BuildError(f"{variable} cannot be read as a command line: {error}") from None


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
