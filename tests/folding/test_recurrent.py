"""Models with a GRU or an LSTM fold, and give their outputs from a file, in ONNX, C and int8."""

import dataclasses
import itertools

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.autograd.backend import to_device
from tests.support import c_programs, primitives
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.sequences import FEATURES, STYLES, Outputs, sequence_model

KINDS, SHAPE = ("GRU", "LSTM"), (15, FEATURES)


def samples(count=3, shape=SHAPE):
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)


def recurrences(program):
    places = program.graph.walk(program.input_shape)
    return [(stage, shape) for stage, shape in places if isinstance(stage, rt.Recurrent)]


def every_option():
    """One program with each cell, and each of its options, at widths that fill no vector."""
    rng, chains = np.random.default_rng(0), []
    cells = itertools.product(["gru", "gru_reset_first", "lstm"], [1, 7, 21, 45])
    for number, (cell, hidden) in enumerate(cells):
        rows, states = hidden * (3 + (cell == "lstm")), 1 + (cell == "lstm")
        shapes = [(rows, FEATURES), (rows, hidden), (rows,), (rows,), (3, hidden)]
        shapes = shapes[: 2 if hidden == 1 else 5 if cell == "lstm" and number % 2 else 4]
        flags = dict(zip(["reverse", "sequence"], map(bool, rng.integers(2, size=2)), strict=True))
        arrays = (rng.standard_normal(shape) / (2 + hidden) ** 0.5 for shape in shapes)
        layer = rt.Recurrent(cell, *arrays, activation="relu" if hidden == 7 else "tanh", **flags)
        if hidden in (7, 21):
            places = tuple(place % 45 for place in range(45 + states * hidden))
            layer = dataclasses.replace(layer, reads_state=True)
            chains.append([rt.Reshape((45,)), rt.Take(0, places), layer])
        else:
            chains.append([rt.Reshape(SHAPE[::-1]), rt.Transpose((1, 0)), layer])
    return primitives.side_by_side(SHAPE, chains)


def with_int8_weights(program):
    return nl.Program([nl.quantization.calibration.with_int8_weights(program.graph)], SHAPE)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_pytorchs_also_folded_saved_and_in_onnx(kind, style, tmp_path):
    torch = pytest.importorskip("torch")
    model, theirs, x = sequence_model(kind, style), sequence_model(kind, style, torch), samples()
    model.load_state_dict({k: v.numpy() for k, v in theirs.state_dict().items()})
    expected = theirs.eval()(torch.tensor(x)).detach().numpy()
    nl.fold(model, SHAPE).save(tmp_path / "model.h5")
    program = nl.load(tmp_path / "model.h5")
    assert program.report["strategy"] == "auto"
    for found in model.eval()(x).numpy(), program(x), in_onnx_runtime(program, x, tmp_path):
        assert_close(found, expected, 1e-5)


def test_every_style_in_c(compiler):
    models = [sequence_model(kind, style) for kind in KINDS for style in STYLES]
    program = primitives.side_by_side(
        SHAPE, [[nl.fold(m, SHAPE, check=False).graph] for m in models]
    )
    expected = program(samples())
    assert_close(program.compile()(samples()), expected, 1e-5)


def test_every_option_in_onnx_and_c(tmp_path):
    floats, x = every_option(), samples()
    cases = [(floats, x), (with_int8_weights(floats), x)]
    for program, _ in cases:
        assert_close(in_onnx_runtime(program, x, tmp_path), program(x), 1e-5)
    files = c_programs.write(tmp_path, cases, compact=True)
    c_programs.check(c_programs.on_this_machine(tmp_path, files, "-O1"), cases, 1e-5)


@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("run", "flags"),
    [
        (c_programs.on_cortex_m, []),
        (c_programs.on_64_bit_arm, []),
        (c_programs.on_webassembly, ["-msimd128"]),
        (c_programs.on_this_machine, [*c_programs.SANITIZED, "-DLANES=16", "-Wno-psabi"]),
    ],
)
def test_every_option_on_other_processors(run, flags, tmp_path):
    cases = [(every_option(), samples()), (with_int8_weights(every_option()), samples())]
    files = c_programs.write(tmp_path, cases, compact=True)
    c_programs.check(run(tmp_path, files, *flags), cases, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_program_runs_on_each_device(kind, device):
    model = sequence_model(kind, "learnt state").eval()
    expected = model(samples()).numpy()
    assert_close(nl.fold(model.to(device), SHAPE)(to_device(samples(), device)), expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("style", "stored"),
    [
        ("last step", [False]),
        ("last layer", [True, False]),
        ("zero state", [True, False]),
        ("learnt state", [False]),
        ("both directions", [True, True, False, False]),
        ("last step of both directions", [True, True, False, False]),
    ],
)
def test_steps_that_nothing_reads_are_not_stored(kind, style, stored):
    layers = [layer for layer, _ in recurrences(nl.fold(sequence_model(kind, style), SHAPE))]
    assert [layer.sequence for layer in layers] == stored
    assert any(layer.reads_state for layer in layers) == (style == "learnt state")


@pytest.mark.parametrize("seed", range(30))
def test_moved_slices_pick_the_same_numbers(seed):
    rng = np.random.default_rng(seed)

    def some(size):
        start = int(rng.integers(size))
        return slice(start, int(rng.integers(start, size)) + 1, int(rng.integers(1, 4)))

    layer = Outputs(nl.LSTM(FEATURES, 2, batch_first=True, bidirectional=True))
    first, steps = some(11), some(15) if seed % 2 else slice(seed // 2, seed // 2 + 1)
    second = some(len(range(11)[first]))

    class Net(nl.Module):
        def __init__(self):
            self.layer = layer

        def forward(self, x):
            joined = nl.cat([x, self.layer(x), x.tanh(), x[..., :1]], 2)
            return joined[..., first].unsqueeze(1)[:, :, steps, second]

    assert_close(nl.fold(Net(), SHAPE, check=False)(samples()), Net()(samples()).numpy(), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_grows_with_the_number_of_steps(kind, tmp_path):
    model, found = sequence_model(kind, "last step"), []
    for steps in 100, 10_000:
        program = nl.fold(model, (steps, FEATURES), check=False)
        program.save(tmp_path / "model.h5")
        nl.export.to_c(program, tmp_path / "model.c")
        sizes = [(tmp_path / name).stat().st_size for name in ("model.h5", "model.c")]
        workspace = nl.codegen.generate(program.graph, program.input_shape).workspace_bytes
        found.append([*sizes, workspace, len(program.graph.nodes)])
    np.testing.assert_allclose(*found, rtol=0.002)


@pytest.mark.parametrize("style", ["after a convolution", "learnt state", "both directions"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_layer_keeps_int8_weights(kind, style, tmp_path):
    program, x = nl.fold(sequence_model(kind, style), SHAPE), samples(60)
    nl.quantize(program, x).save(tmp_path / "small.h5")
    small = nl.load(tmp_path / "small.h5")
    stored = [s.layer.kind for s, _ in small.graph.walk(SHAPE) if isinstance(s, rt.Int8Weights)]
    assert stored.count("recurrent") == len(recurrences(program))
    assert_close(small(x), program(x), 0.05)
    assert_close(in_onnx_runtime(small, x, tmp_path), small(x), 0.02)
    before, after = (
        nl.codegen.generate(p.graph, SHAPE, True).weight_bytes for p in (program, small)
    )
    assert after < before / 2


@pytest.mark.parametrize("style", ["last step", "time first", "learnt state"])
def test_a_summary_has_a_row_for_the_layer(style):
    row = sequence_model("GRU", style).summary(SHAPE).splitlines()[2]
    assert row.startswith("GRU(3, 20")
    assert row.split()[-4:] == ["(15,", "20)", "1,500", "20,700"]


def test_a_layer_that_runs_along_the_batch_is_refused():
    class Net(nl.Module):
        def __init__(self):
            self.gru = nl.GRU(FEATURES, 2)

        def forward(self, x):
            return self.gru(x)[0]

    for shape in SHAPE, SHAPE[1:]:
        with pytest.raises(nl.TraceError, match="check batch_first"):
            nl.fold(Net(), shape)


@pytest.mark.parametrize(
    "change",
    [
        {"cell": "lstm"},
        {"cell": "GRU; exit(1)"},
        {"activation": ["relu"]},
        {"reverse": 2},
        {"weight_ih": np.ones((5, 3))},
        {"bias_ih": np.ones(6)},
        {"peephole": np.ones((3, 2))},
    ],
)
def test_the_primitive_checks_its_fields(change):
    with pytest.raises(ValueError):
        dataclasses.replace(rt.Recurrent("gru", np.ones((6, 3)), np.ones((6, 2))), **change)


class Gestures(nl.Module):
    def __init__(self):
        self.norm = nl.BatchNorm1d(6)
        self.gru = nl.GRU(6, 32, batch_first=True)
        self.head = nl.Linear(32, 4)

    def forward(self, x):
        return self.head(self.gru(self.norm(x).transpose(1, 2))[0][:, -1])


@pytest.mark.toolchains
def test_a_gru_for_gestures_gives_its_artifacts_answers_on_a_cortex_m4(test_data, tmp_path):
    train = nl.datasets.load("table", test_data / "gestures")
    test = nl.datasets.load("table", test_data / "gestures", "test")
    nl.manual_seed(0)
    model = Gestures()
    nl.fit(model, train, 0.2, epochs=30, batch_size=32, lr=0.01, seed=0, progress=False)
    program = nl.fold(model, train.images.shape[1:])
    program.save(tmp_path / "float.h5")
    nl.quantize(program, train).save(tmp_path / "int8.h5")
    cases = [(nl.load(tmp_path / f"{name}.h5"), test.images) for name in ("float", "int8")]
    printed = c_programs.on_cortex_m(tmp_path, c_programs.write(tmp_path, cases, compact=True))
    on_board = np.array(printed.split(), float).reshape(2, len(test.images), -1)
    # The int8 head may round a state the other way.
    for (artifact, x), found, tolerance in zip(cases, on_board, (1e-4, 0.02), strict=True):
        assert_close(found, artifact(x), tolerance)
        np.testing.assert_array_equal(found.argmax(1), artifact(x).argmax(1))
        assert (found.argmax(1) == test.labels).mean() > 0.8
