"""Every way of installing gives the same package, which runs with numpy and h5py alone."""

import base64
import configparser
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from nplayers.cli.errors import exit_status
from nplayers.extras import PACKAGES, REQUIRED, require

pytest.importorskip("build")
pytest.importorskip("setuptools", minversion="70.1")

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures" / "v1"

USE = """
import importlib.metadata, importlib.util, json, sys
import numpy as np
import nplayers, nplayers.autograd, nplayers.datasets

names = ["autograd", "datasets", "scripts", "tests", "scipy", "PIL", "tqdm", "threadpoolctl"]
print(json.dumps({
    "output": nplayers.load(sys.argv[1])(np.load(sys.argv[2])["inputs"]).tolist(),
    "files": [module.__file__ for module in (nplayers, nplayers.autograd, nplayers.datasets)],
    "importable": [name for name in names if importlib.util.find_spec(name)],
    "imported": [name for name in names if name in sys.modules],
    "command": importlib.metadata.distribution("nplayers").entry_points["nplayers"].value,
}))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the source, so that building leaves nothing in the real one."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in ("nplayers", "autograd", "datasets", "scripts", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the sdist, which so has to be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout)
    return next(folder.glob("*.whl"))


@pytest.fixture(params=["wheel", "editable", "git"])
def requirement(request, checkout):
    """What follows `pip install`."""
    if request.param == "wheel":
        return [request.getfixturevalue("wheel")]
    if request.param == "editable":
        return ["--editable", checkout]
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        run(*git, *arguments, cwd=checkout)
    return [f"git+{checkout.as_uri()}"]


def bare_environment(folder, *others):
    """Make a virtual environment of only numpy, h5py and `others`, and return its Python."""
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    for name in ("numpy", "h5py", *others):
        distribution = importlib.metadata.distribution(name)
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            Path(paths["purelib"], entry).symlink_to(distribution.locate_file(entry))
    return Path(paths["scripts"], "python")


def test_an_artifact_runs_however_the_package_is_installed(requirement, checkout, tmp_path):
    environment = tmp_path / "environment"
    python = bare_environment(environment)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    # --ignore-installed keeps pip from removing the copy that is running these tests.
    place = ["--ignore-installed", "--prefix", environment]
    run(sys.executable, "-m", "pip", "install", *offline, *place, *requirement)

    command = [python, "-E", "-c", USE, FIXTURES / "model.h5", FIXTURES / "expected.npz"]
    outside, inside = (json.loads(run(*command, cwd=cwd)) for cwd in (tmp_path, checkout))

    home = checkout if "--editable" in requirement else environment
    assert all(Path(file).is_relative_to(home) for file in outside["files"])
    assert all(Path(file).is_relative_to(checkout) for file in inside["files"])
    assert outside["importable"] == []
    assert outside["command"] == "nplayers.cli:main"
    expected = np.load(FIXTURES / "expected.npz")["artifact"]
    for found in (outside, inside):
        assert found["imported"] == []
        np.testing.assert_allclose(found["output"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.toolchains
def test_the_extra_is_all_the_compiler_that_a_new_machine_needs(wheel, tmp_path):
    pytest.importorskip("ziglang")
    python = bare_environment(tmp_path / "environment", *REQUIRED.values(), "ziglang")
    place = ["--ignore-installed", "--prefix", tmp_path / "environment"]
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", *place, wheel)
    variables = {"PATH": str(python.parent), "NPLAYERS_CACHE": str(tmp_path / "cache")}

    def command(line):
        return run(python, "-m", "nplayers", *line.split(), cwd=tmp_path, env=variables)

    command("train --model lenet --dataset shapes --max-steps 3")
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["engine"] == "c"
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8))
    assert command("predict run/model.h5 x.npy --engine c") == command("predict run/model.h5 x.npy")
    command("export run/model.h5 shapes.html")
    page = (tmp_path / "shapes.html").read_text("utf-8")
    packed = max(re.findall(r"[\w+/=]+", page), key=len)
    assert zlib.decompress(base64.b64decode(packed)).startswith(b"\0asm")


def test_the_wheel_holds_the_whole_source_under_one_name(wheel, checkout):
    expected = {"nplayers/py.typed"}
    for suffix in ("py", "c", "h", "cu", "js", "mts", "css", "html"):
        sources = checkout.glob(f"nplayers/**/*.{suffix}")
        expected |= {file.relative_to(checkout).as_posix() for file in sources}
    for folder in ("autograd", "datasets"):
        sources = checkout.glob(f"{folder}/**/*.py")
        expected |= {f"nplayers/{file.relative_to(checkout).as_posix()}" for file in sources}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def read_setup():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup


def test_pytorch_is_never_required():
    setup = read_setup()
    extras = setup["options.extras_require"]
    assert "torch" not in setup["options"]["install_requires"]
    assert [extra for extra in extras if "torch" in extras[extra]] == ["bench"]


@pytest.mark.parametrize("extra", PACKAGES)
def test_a_missing_extra_names_a_cure_that_needs_no_clone(extra):
    packages = re.findall(r"([\w-]+)>=", read_setup()["options.extras_require"][extra])
    with pytest.raises(ModuleNotFoundError, match=f"run pip install {' '.join(packages)}, or in"):
        require("no_such_module", extra)


def test_a_command_names_the_package_that_a_bare_install_lacks(capsys):
    required = re.findall(r"([\w-]+)>=", read_setup()["options"]["install_requires"])
    assert {"numpy", "h5py", *REQUIRED.values()} == set(required)

    def work():
        raise ModuleNotFoundError("No module named 'PIL'", name="PIL")

    assert exit_status(work) == 1
    assert "run pip install pillow" in capsys.readouterr().err
