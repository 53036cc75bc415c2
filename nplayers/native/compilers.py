"""Which C compiler to use, and how to run it."""

import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nplayers.extras import how_to_install
from nplayers.files import cache_folder

# LLVM's own Clang for Windows targets MSVC, which has no pthread.h.
_SYSTEM_COMPILERS = {
    "win32": "install MinGW-w64's GCC",
    "darwin": "install Apple's Clang with xcode-select --install",
}


class BuildError(RuntimeError):
    """C could not be built or loaded. The first line has the cause and the fix."""


def compiler() -> list[str]:
    """The command that `CC` gives; or else the system's compiler; or else that of the extra."""
    whole = os.environ.get("CC", "")
    # A path such as C:\Program Files\... is rarely quoted.
    if chosen := [whole] if whole and shutil.which(whole) else words_of("CC"):
        if path := shutil.which(chosen[0]):
            return [os.path.abspath(path), *chosen[1:]]  # noqa: PTH100 (a link's name matters)
        raise BuildError(f"CC names {chosen[0]!r}, which was not found: {_fix()}")
    for name in ("cc", "gcc", "clang"):
        if path := installed(name):
            return [path]
    if command := extra_compiler():
        return command
    raise BuildError(f"no C compiler was found: {_fix()}")


def installed(name: str) -> str | None:
    """The path of the system's compiler `name`, if it has that one."""
    path = shutil.which(name)
    # Without its developer tools, a Mac has only placeholders, which open a dialog when run.
    if path and sys.platform == "darwin" and path.startswith("/usr/bin/"):
        tools = subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, text=True)
        if tools.returncode or not Path(tools.stdout.strip()).is_dir():
            return None
    return path


def extra_compiler() -> list[str] | None:
    """The command for the Clang inside `ziglang`, which is the extra `compiler`."""
    package = importlib.util.find_spec("ziglang")
    folders = package.submodule_search_locations or () if package else ()
    path = shutil.which("zig", path=os.pathsep.join(folders))
    return [path, "cc"] if path else None


def identity(command: Sequence[str]) -> list[object]:
    """What changes when the compiler that `command` runs is replaced by another version."""
    program = Path(command[0]).stat()
    # In "python -m ziglang cc", the first word stays the same when the package is upgraded.
    packages = importlib.metadata.distributions(name="ziglang") if "ziglang" in command else ()
    return [*command, program.st_size, program.st_mtime_ns, *(each.version for each in packages)]


def run_compiler(command: Sequence[str], output: Path) -> None:
    """Run `command`, in the folder of the file `output` that it is to write."""
    # Zig keeps what it compiles. Its own libraries are worth that, but not each model's weights.
    caches = {
        "ZIG_GLOBAL_CACHE_DIR": str(cache_folder().absolute() / "zig"),
        "ZIG_LOCAL_CACHE_DIR": str(output.parent.absolute() / "zig"),
    }
    try:
        run = subprocess.run(
            [*command, "-o", output.name],
            cwd=output.parent,
            env=caches | dict(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run ({error.strerror}): {_fix()}") from error
    if run.returncode or not output.is_file():
        raise BuildError(f"the compiler {command[0]} failed: {_fix()}\n{run.stdout}".rstrip())


def words_of(variable: str) -> list[str]:
    """An environment variable as a command line."""
    try:
        words = shlex.split(os.environ.get(variable, ""), posix=sys.platform != "win32")
    except ValueError as error:
        raise BuildError(f"{variable} cannot be read as a command line: {error}") from None
    # Only POSIX rules remove quotes, and those would remove Windows' backslashes too.
    return [word.strip('"') for word in words] if sys.platform == "win32" else words


def _fix() -> str:
    system = _SYSTEM_COMPILERS.get(sys.platform, "install GCC or Clang (apt install gcc)")
    if os.environ.get("CC"):
        return f"set CC to GCC or Clang, or unset it and {system}"
    return f"{how_to_install('compiler')}; or {system}, or set CC to one"
