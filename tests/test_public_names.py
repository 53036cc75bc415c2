"""The API page's tables are the list of public names, and the package exports exactly those."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import nplayers as nl

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (.+?) \| (.+?) \|", PAGE.partition("\n## ")[0], re.MULTILINE)


def names_in(cell):
    """`Conv1d/2d/3d` stands for three, and a call's arguments for none."""
    found = re.findall(r"`(\w+?)(1d/2d/3d)?[`(]", cell)
    return {name + end for name, ranks in found for end in ranks.split("/")}


TOP = {name for area, cell in ROWS if area[0] != "`" for name in names_in(cell)}
MODULES = {area.strip("`"): names_in(cell) for area, cell in ROWS if area[0] == "`"}


def test_the_top_level():
    exported = {name for name in nl.__all__ if not inspect.ismodule(getattr(nl, name))}
    assert exported == TOP | {"__version__"}
    assert set(nl.__all__) - exported <= MODULES.keys()


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    if name == "estimators":
        pytest.importorskip("sklearn")
    module = importlib.import_module(f"nplayers.{name}")
    own = {each for each in module.__all__ if getattr(module, each) is not vars(nl).get(each)}
    assert own == MODULES[name]
    assert getattr(nl, name) is module
