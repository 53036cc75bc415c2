"""A weight is stored once, however often it is used: in memory, in files and in C."""

import h5py
import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.codegen.source import generate
from nplayers.layers.module import graph_of
from nplayers.runtime.sharing import Pool, distinct_arrays
from tests.support.c_programs import SANITIZED, check, need, on_this_machine, write
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.sharing import STEPS, WIDTH, Pyramid, TiedWords, Unrolled


def copies(sizes, weight):
    """How many of some arrays are as large as a weight."""
    return sum(size >= weight.size for size in sizes)


def assert_stored_once(program, weight, x, folder):
    onnx = pytest.importorskip("onnx")
    program.save(folder / "model.h5")
    with h5py.File(folder / "model.h5") as file:
        assert file.attrs["format_version"] == 3
        assert copies((each.size for each in file["arrays"].values()), weight) == 1
    loaded = nl.load(folder / "model.h5")
    np.testing.assert_array_equal(loaded(x), program(x))
    for each in program, loaded:
        assert copies((a.size for a in distinct_arrays(each.graph)), weight) == 1
    quantized = "quantization" in program.report
    assert_close(in_onnx_runtime(program, x, folder), program(x), 0.05 if quantized else 1e-4)
    stored = onnx.load(folder / "model.onnx").graph.initializer
    assert copies((np.prod(each.dims) for each in stored), weight) == 1
    for compact in False, True:
        arrays = generate(program.graph, program.input_shape, compact)._arrays.values()
        assert copies((buffer.bytes for _, buffer in arrays if buffer.size > 256), weight) == 1


@pytest.mark.parametrize("step", STEPS)
def test_one_layer_at_each_step(step, rng, tmp_path):
    model, x = Unrolled(STEPS[step]).eval(), rng.standard_normal((3, 12, WIDTH), np.float32)
    weight, shape = model.cell.weight, x.shape[1:]
    assert copies((a.size for a in distinct_arrays(graph_of(model, shape))), weight) == 1
    program = nl.fold(model, shape)
    assert program.report["strategy"] == "auto"
    assert_close(program(x), model(x).data, 1e-4)
    assert_stored_once(program, weight, x, tmp_path)


def test_what_follows_every_use_alike_is_still_merged():
    program = nl.fold(Unrolled(STEPS["normalized"]), (12, WIDTH))
    assert not any(isinstance(step, rt.ScaleShift) for step, _ in program.graph.nodes)


def samples_for(kind, rng):
    if kind is TiedWords:
        return TiedWords(), rng.integers(100, size=(30, 7))
    if kind is Pyramid:
        return Pyramid(), rng.standard_normal((30, 16, 16, 16), np.float32)
    return Unrolled(STEPS["scaled after"]), rng.standard_normal((30, 12, WIDTH), np.float32)


@pytest.mark.parametrize("kind", [Unrolled, Pyramid, TiedWords])
@pytest.mark.parametrize("int8", [False, True])
def test_in_float_and_in_int8(kind, int8, rng, tmp_path, compiler):
    model, x = samples_for(kind, rng)
    program, expected = nl.fold(model, x.shape[1:]), model.eval()(x).data
    if int8:
        program = nl.quantize(program, x)
        layers = program.report["quantization"]["layers"]
        assert layers["float"] == 0 and (layers["int8"] == 3) == (kind is Pyramid)
    assert_close(program(x), expected, 0.06 if int8 else 1e-4)
    assert_stored_once(program, model.parameters()[0], x, tmp_path)
    assert_close(program.compile()(x), program(x), 1e-4)


def test_compact_c_reads_shared_weights_with_each_uses_own_scales(rng, tmp_path):
    class Twice(nl.Module):
        def __init__(self):
            self.conv, self.dense = nl.Conv1d(6, 6, 3, padding=1, groups=2), nl.Linear(5, 5)

        def forward(self, x):
            y = self.dense(self.conv(self.conv(x).clip(0)) + x).clip(0)
            return self.dense(y[:, 2])

    need("cc")
    pairs = (Twice(), rng.standard_normal((40, 6, 5), np.float32)), samples_for(TiedWords, rng)
    cases = [(nl.quantize(nl.fold(m, x.shape[1:]), x), np.float32(x[:4])) for m, x in pairs]
    assert cases[0][0].report["quantization"]["layers"]["int8"] == 4
    check(on_this_machine(tmp_path, write(tmp_path, cases, compact=True), *SANITIZED), cases, 0.02)


def test_an_imported_weight_is_one_parameter(rng, tmp_path):
    model, x = Unrolled(STEPS["plain"]), rng.standard_normal((3, 12, WIDTH), np.float32)
    expected = in_onnx_runtime(nl.fold(model, x.shape[1:]), x, tmp_path)
    imported = nl.from_onnx(tmp_path / "model.onnx")
    assert [each.size for each in imported.parameters()] == [WIDTH * WIDTH, WIDTH]
    assert_close(imported(x).data, expected, 1e-4)


def test_arrays_that_are_equal_by_chance_need_no_new_version(tmp_path):
    norms = [rt.ScaleShift(np.full(4, 2.0)), rt.Rectifier()] * 2
    nl.Program(norms, (4,)).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5") as file:
        assert (file.attrs["format_version"], len(file["arrays"])) == (1, 2)


def test_a_pool_tells_apart_arrays_that_differ_in_one_number():
    pool, arrays = Pool(), list(np.eye(500)[[1, 2, 3, 2, 1, 3]])
    assert [id(pool.array(each)) for each in arrays] == [id(arrays[n]) for n in (0, 1, 2, 1, 0, 2)]
    assert np.signbit(pool.array(-pool.array(np.zeros(3)))).all()
