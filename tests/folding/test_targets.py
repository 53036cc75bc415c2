"""Each target gets its own form of a program, and a program says what became of its blocks."""

import json
import pickle

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact.program import TARGETS
from nplayers.export import c_memory
from nplayers.folding import respro_blocks
from tests.support.c_programs import STRICT, check, need, shell, write
from tests.support.checks import assert_close
from tests.support.tampering import description, rewrite_description

SHAPE = (3, 24, 22)


def network(channels, outputs, depth=3, **window):
    nl.manual_seed(0)
    layers = [nl.Conv2d(3, channels, 3, padding=1, bias=False, **window), nl.ReSPro()]
    for _ in range(depth - 1):
        layers += [nl.Conv2d(channels, channels, 3, padding=1, bias=False), nl.ReSPro()]
    body = nl.Sequential(*layers, nl.Rescale(), nl.Flatten())
    body(samples())
    return nl.Sequential(body, nl.Linear(body.output_shape(SHAPE)[0], outputs)).eval()


def samples(count=4):
    return np.random.default_rng(0).random((count, *SHAPE), np.float32)


@pytest.fixture(scope="module")
def model():
    return network(32, 4)


@pytest.fixture(scope="module")
def program(model):
    return nl.fold(model, SHAPE)


def test_a_file_keeps_every_form_and_holds_m_once(model, program, device, tmp_path):
    program.save(tmp_path / "model.h5")
    loaded, x = nl.load(tmp_path / "model.h5", device), samples()
    for each in (loaded.to("cpu"), pickle.loads(pickle.dumps(program))):
        stages = [each.tuned_for(target).stages[0] for target in TARGETS]
        assert len({id(stage.numerator) for stage in stages}) == 1
        assert stages[0].form.size > stages[1].form.size > stages[2].form.size
    for target in TARGETS:
        assert_close(loaded.tuned_for(target)(x), model(x).data, 1e-4)


@pytest.mark.parametrize(("tolerance", "stride"), [(0, 1), (1e-4, 1), (1e-2, 1), (1e-2, 2)])
def test_shared_blocks_keep_q_within_the_tolerance(tolerance, stride):
    model = network(4, 2, 4 - stride, stride=stride).to(dtype=np.float64)
    exact = respro_blocks(model, SHAPE)[0].Q
    small = nl.fold(model, SHAPE, strategy="collapse", tolerance=tolerance)
    for target in ("c", "microcontroller"):
        tuned = small.tuned_for(target)
        lost = abs(exact - respro_blocks(tuned)[0].Q).sum(axis=1).max()
        assert lost / abs(exact).sum(axis=1).max() <= tuned.stages[0].dropped + 1e-12
        assert tuned.stages[0].dropped <= tolerance
    assert tuned.stages[0].kind == "stencil"


def test_a_microcontroller_gets_the_smaller_of_the_two(model, program):
    def size(each):
        flash, ram = c_memory(each)
        return flash + 4 * ram

    assert size(program) < size(nl.fold(model, SHAPE, strategy="layers")) / 1.2
    # Collapsed, a deep and narrow block is quicker, but M and Q outweigh its few weights.
    narrow = network(2, 4, depth=8)
    chosen = nl.fold(narrow, SHAPE, batch_size=1)
    assert [stage.kind for stage in chosen.stages] == ["collapsed"]
    assert chosen.block_notes()[0].endswith("in compact C it runs layer by layer")
    assert size(chosen) < size(nl.fold(narrow, SHAPE, strategy="collapse")) / 1.2


def test_c_and_int8_take_their_own_forms(program, tmp_path):
    need("gcc")
    x, small = samples(), nl.quantize(program, samples(32))
    assert_close(program.compile()(x), program(x), 1e-4)
    assert small.stages[0].layer.tile == program.tuned_for("microcontroller").stages[0].tile
    assert c_memory(small)[0] < c_memory(program)[0] / 3 < c_memory(program, False)[0] / 3
    cases = [(program, x[:2]), (small, x[:2])]
    files = write(tmp_path, cases, compact=True)
    shell(tmp_path, "gcc", "-O1", *STRICT, *files, "-o", "all", "-lm")
    check(shell(tmp_path, "./all"), cases)


def test_a_network_without_blocks_has_one_form():
    program = nl.fold(nl.Linear(3, 2), (3,))
    assert program.tuned_for("c") is program and program.block_notes() == []
    with pytest.raises(ValueError, match="unknown target 'phone'"):
        program.tuned_for("phone")


def test_a_form_that_does_not_fit_is_refused(program, tmp_path):
    program.save(path := tmp_path / "model.h5")
    tree = description(path)
    tree["forms"]["c"][0]["shape"] = [2, 2]
    rewrite_description(path, json.dumps(tree))
    with pytest.raises(nl.ArtifactError, match="form for c"):
        nl.load(path)


def test_a_line_says_what_became_of_each_block(model, program):
    (line,) = program.block_notes()
    assert line in program.summary()
    assert line.startswith("block 1 collapsed from 3 ReSPros and 4 linear layers")
    assert f"{program.multiply_adds:,} multiply-adds" in line and "times the speed in NumPy" in line
    kept = {
        "times as long in NumPy": nl.fold(nl.models.build("lenet-cl"), (3, 32, 32)),
        'the strategy is "layers"': nl.fold(model, SHAPE, strategy="layers"),
        "max_memory is 1.0 kB": nl.fold(model, SHAPE, max_memory=1000),
    }
    for reason, each in kept.items():
        (line,) = each.block_notes()
        assert "did not collapse" in line and reason in line and "--strategy collapse" in line
