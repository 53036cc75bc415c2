"""Files written by earlier releases still open, and mean what docs/format.md says."""

import dataclasses
import re
import shutil

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import hdf5
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.runtime import KINDS
from tests.support.primitives import EXAMPLES
from tests.support.tampering import FIXTURES, description, places

SPECIFICATION = (FIXTURES.parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
# A version gets its fixtures when it is released. Until then it may gain more kinds.
RELEASED = len(list(FIXTURES.parent.glob("v*")))


@pytest.fixture(params=range(1, RELEASED + 1))
def folder(request):
    return FIXTURES.with_name(f"v{request.param}")


@pytest.fixture
def expected(folder):
    with np.load(folder / "expected.npz") as arrays:
        return dict(arrays)


def test_the_artifact_gives_its_outputs(folder, expected, device):
    program = nl.load(folder / "model.h5", device=device)
    np.testing.assert_allclose(program(expected["inputs"]), expected["artifact"], 1e-4, 1e-5)
    assert program.classes == ["ant", "bee", "cicada"]


def test_a_targets_form_is_read():
    folder = FIXTURES.with_name("v3")
    program, expected = nl.load(folder / "model.h5"), dict(np.load(folder / "expected.npz"))
    form = program.tuned_for("microcontroller")
    assert len(form.graph.nodes) == len(program.graph.nodes) + 2
    np.testing.assert_allclose(form(expected["inputs"]), expected["artifact"], 1e-4, 1e-5)


def test_the_checkpoint_gives_its_outputs(folder, expected):
    output = nl.load_checkpoint(folder / "checkpoint.h5")(expected["inputs"]).numpy()
    np.testing.assert_allclose(output, expected["checkpoint"], 1e-4, 1e-5)


def test_the_checkpoint_resumes(folder, expected, tmp_path):
    path = shutil.copyfile(folder / "checkpoint.h5", tmp_path / "checkpoint.h5")
    data = nl.datasets.Dataset(expected["inputs"], expected["labels"], ["ant", "bee", "cicada"])
    model, trained = nl.load_checkpoint(path), []
    options = {"epochs": 3, "batch_size": 3, "progress": False, "on_epoch": trained.append}
    history = nl.fit(model, data, checkpoint=path, resume=True, **options)
    assert (len(history.epochs), len(trained)) == (3, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_specification_names_every_field(kind):
    (fields,) = re.findall(rf"^\| `{kind}` \|(.*?)\|", SPECIFICATION, re.MULTILINE)
    named = set(re.findall(r"`(\w+)`", fields))
    assert named == {field.name for field in dataclasses.fields(KINDS[kind]) if field.init}


def test_the_fixtures_hold_every_kind():
    trees = [description(path) for path in FIXTURES.parent.glob("v*/model.h5")]
    kinds = {node[key] for tree in trees for node, key in places(tree) if key == "kind"}
    assert kinds == {name for name, kind in KINDS.items() if kind.version <= RELEASED}
    assert kinds | set(EXAMPLES) == set(KINDS)
    assert hdf5.FORMAT_VERSION - RELEASED in (0, 1)


def test_the_specification_names_every_function():
    assert [name for name in FUNCTIONS if f"`{name}`" not in SPECIFICATION] == []


def test_the_specifications_reader_runs_the_fixtures_collapsed_stage(rng):
    manual = {}
    for block in re.findall(r"```python\n(.*?)```", SPECIFICATION, re.DOTALL)[:2]:
        exec(block, manual)
    path = FIXTURES / "model.h5"
    (described,) = (s for s in manual["read"](path)["stages"] if s["kind"] == "collapsed")
    (stage,) = (s for s in nl.load(path).stages if s.kind == "collapsed")
    x = rng.standard_normal((1, 2, 4, 5, 2), np.float32)
    np.testing.assert_allclose(manual["run"]([described], x[0]), stage.run(x)[0], 1e-4, 1e-5)


def test_a_file_without_a_record_says_in_its_report_what_its_outputs_are(tmp_path):
    tree = hdf5.read(FIXTURES / "model.h5", "artifact", hdf5.Limits())
    assert nl.load(FIXTURES / "model.h5").trained_on.outputs == "logits"
    hdf5.write(tmp_path / "model.h5", "artifact", tree | {"report": {"outputs": "probabilities"}})
    assert nl.load(tmp_path / "model.h5").trained_on.outputs == "probabilities"
