"""Which compiler is chosen, on each system."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nplayers.native import BuildError, building, compilers
from nplayers.web import wasm

pytestmark = pytest.mark.skipif(os.name != "posix", reason="its compilers are shell scripts")


def program(path, body="exit 1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def zig(no_compiler, tmp_path, monkeypatch):
    """A mock of the extra, on a machine with no other compiler."""
    path = program(tmp_path / "packages" / "ziglang" / "zig")
    (tmp_path / "packages" / "ziglang" / "__init__.py").touch()
    monkeypatch.delitem(sys.modules, "ziglang")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    return path


def test_the_order_is_cc_then_the_system_then_the_extra(zig, tmp_path, monkeypatch):
    assert compilers.compiler() == [zig, "cc"]
    gcc = program(tmp_path / "no programs" / "gcc")
    assert compilers.compiler() == [gcc]
    monkeypatch.setenv("CC", f"{program(tmp_path / 'own')} -pipe")
    assert compilers.compiler() == [str(tmp_path / "own"), "-pipe"]
    monkeypatch.setenv("CC", "absent")
    with pytest.raises(BuildError, match="CC names 'absent'"):
        compilers.compiler()


def test_webassembly_takes_the_first_compiler_that_has_that_target(zig, tmp_path, monkeypatch):
    builds = r"printf '\0asm' > model.wasm"
    monkeypatch.setenv("CC", own := program(tmp_path / "gcc"))
    clang = program(tmp_path / "no programs" / "clang")
    assert wasm.compiler() == [zig, "cc"]
    program(Path(clang), builds)
    assert wasm.compiler() == [clang]
    program(Path(own), "echo native > model.wasm")
    assert wasm.compiler() == [clang]
    program(Path(own), builds)
    assert wasm.compiler() == [own]


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_cc_may_be_a_path_with_spaces(platform, tmp_path, monkeypatch):
    path = program(tmp_path / "Program Files" / "gcc")
    monkeypatch.setattr(compilers, "sys", SimpleNamespace(platform=platform))
    for value, command in [(path, [path]), (f'"{path}" -pipe', [path, "-pipe"])]:
        monkeypatch.setenv("CC", value)
        assert compilers.compiler() == command


def test_cc_may_be_relative(tmp_path, monkeypatch):
    path = program(tmp_path / "bin" / "gcc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "bin/gcc")
    assert compilers.compiler() == [path]


@pytest.mark.parametrize("has_tools", [False, True])
def test_a_macs_placeholder_is_never_run(has_tools, zig, tmp_path, monkeypatch):
    which, ran = shutil.which, []
    answer = SimpleNamespace(returncode=0 if has_tools else 2, stdout=f"{tmp_path}\n" * has_tools)
    monkeypatch.setattr(compilers, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(
        shutil, "which", lambda n, path=None: which(n, path=path) or f"/usr/bin/{n}"
    )
    monkeypatch.setattr(subprocess, "run", lambda command, **_: ran.append(command[0]) or answer)
    assert compilers.compiler() == (["/usr/bin/cc"] if has_tools else [zig, "cc"])
    assert set(ran) == {"/usr/bin/xcode-select"}


@pytest.mark.parametrize(
    ("platform", "named"), [("linux", "apt"), ("darwin", "xcode-select"), ("win32", "MinGW")]
)
def test_the_fix_suits_the_system(platform, named, no_compiler, monkeypatch):
    monkeypatch.setattr(compilers, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(BuildError, match=rf"\[compiler\].*{named}"):
        compilers.compiler()


def test_another_version_of_the_extra_is_another_compiler(zig, tmp_path):
    (metadata := tmp_path / "packages" / "ziglang-0.dist-info" / "METADATA").parent.mkdir()
    found = []
    for version in ("0.15.1", "0.16.0"):
        metadata.write_text(f"Name: ziglang\nVersion: {version}\n")
        found.append(compilers.identity([sys.executable, "-m", "ziglang", "cc"]))
    assert found[0] != found[1]


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_only_windows_links_its_threads_in(platform, monkeypatch):
    monkeypatch.setattr(building, "sys", SimpleNamespace(platform=platform))
    assert ("-static" in building._flags()) == (platform == "win32")


def test_a_library_that_does_not_load_is_not_blamed_on_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", program(tmp_path / "cc", "echo nonsense > library.so"))
    with pytest.raises(BuildError, match="built cannot be loaded"):
        building.load("test", "", lambda: [""])
