"""The integer primitives against their definitions, through a file, and with bad fields."""

import pickle

import h5py
import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.runtime.quantized import IntegerPrimitive
from tests.support.checks import assert_close
from tests.support.quantized import by_definition, random_inputs, random_program


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_follow_the_definition(seed):
    program = random_program(seed)
    values = [random_inputs(program.input_shape, seed)]
    for primitive, inputs in program.graph.nodes:
        given = [values[value] for value in inputs]
        values.append(primitive.run(*given))
        if isinstance(primitive, IntegerPrimitive) and not isinstance(primitive, rt.Lookup):
            np.testing.assert_array_equal(values[-1], by_definition(primitive, *given), strict=True)
    np.testing.assert_array_equal(program(values[0]), values[-1])
    np.testing.assert_array_equal(program(values[0][3:4]), values[-1][3:4])


@pytest.mark.parametrize("seed", range(12))
def test_a_file_and_a_pickle_keep_the_integers(seed, tmp_path):
    program = random_program(seed)
    program.save(tmp_path / "model.h5")
    x = random_inputs(program.input_shape)
    for copy in nl.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(program)):
        np.testing.assert_array_equal(copy(x), program(x))
        assert copy.summary() == program.summary()
    with h5py.File(tmp_path / "model.h5") as file:
        assert file.attrs["format_version"] == 3


def test_sums_past_the_mantissa_of_float32_are_exact():
    weight = np.full((1, 4001), 127, np.int8)
    total = 127 * 255 * 4001
    layer = rt.IntegerDense(weight, np.int32([1 << 24]), np.int32([256 * 100 - total]))
    lower = rt.IntegerDense(weight, layer.multiplier, layer.offset - 1)
    x = np.full((1, 4001), 255, np.uint8)
    assert (layer.run(x).item(), lower.run(x).item()) == (100, 99)


def test_quantizing_rounds_to_even_and_saturates():
    x = np.float32([[0.25, 0.75, -0.25, 1e38, -np.inf, np.nan]])
    assert rt.Quantize(0.5, 3).run(x).tolist() == [[3, 5, 3, 255, 0, 0]]


def test_a_float_layer_stores_int8_weights(rng, tmp_path):
    weight = rng.standard_normal((64, 256)).astype(np.float32)
    scale = np.abs(weight).max(1) / 127
    program = nl.Program([rt.Int8Weights(rt.Dense(weight), [scale])], (256,))
    program.save(tmp_path / "model.h5")
    assert (tmp_path / "model.h5").stat().st_size < 1.5 * weight.size
    x = rng.standard_normal((2, 256)).astype(np.float32)
    np.testing.assert_array_equal(nl.load(tmp_path / "model.h5")(x), program(x))
    rounded = np.rint(weight / scale[:, None]) * scale[:, None]
    np.testing.assert_allclose(program(x), x @ rounded.T, atol=1e-4)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_gpu_gives_the_same_bytes(device, tmp_path):
    for seed in range(40):
        (program := random_program(seed)).save(tmp_path / "model.h5")
        x, there = random_inputs(program.input_shape, seed), nl.load(tmp_path / "model.h5", device)
        assert there.device == nl.load(tmp_path / "model.h5", device="auto").device == "cuda"
        np.testing.assert_array_equal(there(x), program(x))
    np.testing.assert_array_equal(there.to("cpu")(x), program(x))


def test_a_mixed_network_on_each_device(device, rng, tmp_path):
    x = rng.random((16, 3, 32, 32), np.float32)
    nl.manual_seed(0)
    integers = nl.quantize(nl.fold(nl.models.build("lenet").eval(), x.shape[1:]), x)
    weight = rng.standard_normal((4, 10)).astype(np.float32)
    head = rt.Int8Weights(rt.Dense(weight), [np.abs(weight).max(1) / 127])
    program = nl.Program([*integers.stages, head], x.shape[1:])
    program.to(device).save(tmp_path / "model.h5")
    np.testing.assert_array_equal(nl.load(tmp_path / "model.h5")(x), program(x))
    assert_close(nl.load(tmp_path / "model.h5", device)(x), program(x), 1e-5)


def _dense(weight, multiplier=1, offset=0):
    return rt.IntegerDense(np.int8([weight]), np.int32([multiplier]), np.int32([offset]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _dense([127] * 70_000), "overflow"),
        (lambda: _dense([127] * 1000, 2**31 - 1), "overflow"),
        (lambda: _dense([1], 2**24, 2**31 - 9), "overflow"),
        (lambda: _dense([-128]), "-127 to 127"),
        (lambda: rt.IntegerAveragePool((4000, 4000), 1, 0), "overflow"),
        (lambda: rt.IntegerAdd((2**30, 2**30), 2**31 - 9), "overflow"),
        (lambda: rt.IntegerAdd((1, 1), 0, low=9, high=8), "high must be"),
        (lambda: rt.Lookup(np.zeros(255, np.uint8)), "shape"),
        (lambda: rt.Quantize(0.0), "scale"),
        (lambda: rt.Quantize(1.0, 256), "zero"),
        (lambda: nl.Program([_dense([1])], (1,)), "must be given uint8"),
        (lambda: nl.Program([rt.Quantize(1.0), rt.Rectifier()], (1,)), "must be given floats"),
        (lambda: nl.Program([rt.Quantize(1.0)], (1,)), "must give floats"),
        (lambda: nl.Program([rt.Quantize(1.0), rt.Pad((1,), (1,), 0.5)], (1,)), "cannot pad"),
        (lambda: nl.Program([rt.Quantize(1.0), rt.Dequantize(1.0)], (1,), float), "float32"),
    ],
)
def test_what_could_overflow_or_misread_is_refused(make, message):
    with pytest.raises((ValueError, OverflowError), match=message):
        make()
