"""ONNX's GRU and LSTM, and the time-first values around them, against ONNX Runtime.

tf2onnx 1.16 wrote the files in keras/, from these layers of Keras 2.15 on inputs of (5, 3):

- classifier: LSTM, Dense with a softmax;
- bidirectional: Bidirectional(LSTM) with sequences, Bidirectional(GRU), Dense;
- stacked: LSTM, BatchNormalization, Dropout, LSTM, GlobalAveragePooling1D, Dense;
- autoencoder: LSTM with ReLU, RepeatVector, LSTM that goes backwards, TimeDistributed(Dense).
"""

from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.onnx.converting import convert_onnx
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, run_in_runtime, write
from tests.support.sequences import FEATURES, STYLES, sequence_model

KINDS, SHAPE = ("GRU", "LSTM"), (7, FEATURES)
TIME_FIRST = "t = Transpose<perm=[1, 0, 2]>(x) "
BATCH_FIRST = " y = Transpose<perm=[2, 0, 1, 3]>(all)"


def weights(operator, directions=1, batch=1):
    rows = 2 * (4 if operator == "LSTM" else 3)
    shapes = {"W": (rows, 3), "R": (rows, 2), "B": (2 * rows,), "P": (6,), "H": (batch, 2)}
    return {name: (directions, *shape) for name, shape in shapes.items()}


def exported(kind, style, folder, dynamo=False, free=True):
    torch = pytest.importorskip("torch")
    from tests.support.torch_export import export

    return export(sequence_model(kind, style, torch), SHAPE, folder / "model.onnx", dynamo, free)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_models(kind, style, tmp_path):
    is_free = (list(STYLES).index(style) + KINDS.index(kind)) % 2 == 0
    assert_imports(exported(kind, style, tmp_path, free=is_free))


@pytest.mark.parametrize(("kind", "style"), [("GRU", "learnt state"), ("LSTM", "both directions")])
def test_pytorchs_newer_exporter(kind, style, tmp_path):
    assert_imports(exported(kind, style, tmp_path, dynamo=True))


@pytest.mark.parametrize("name", ["classifier", "bidirectional", "stacked", "autoencoder"])
def test_keras_models(name):
    assert_imports(Path(__file__).parent / "keras" / f"{name}.onnx")


def test_a_published_lstm(test_data, tmp_path):
    path = test_data / "more-models" / "lstm-pytorch.onnx"
    assert_imports(path)
    kinds = [stage.kind for stage in convert_onnx(path, tmp_path / "model.h5").stages]
    assert [kind for kind in kinds if kind not in ("reshape", "slice")] == ["recurrent", "dense"]


@pytest.mark.parametrize("style", ["both directions", "encoder and decoder"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_comes_back_with_as_few_steps_stored(kind, style, tmp_path):
    def stored(program):
        return [step.sequence for step, _ in program.graph.nodes if step.kind == "recurrent"]

    nl.export.to_onnx(program := nl.fold(sequence_model(kind, style), SHAPE), tmp_path / "m.onnx")
    assert stored(nl.fold(assert_imports(tmp_path / "m.onnx"), SHAPE)) == stored(program)


@pytest.mark.parametrize("batch", ["N", 1, 3])
@pytest.mark.parametrize(
    ("operator", "options", "inputs"),
    [
        ("GRU", "", "W, R"),
        ("GRU", 'direction="reverse", activations=["Sigmoid", "Relu"],', "W, R, B"),
        ("GRU", 'direction="bidirectional", linear_before_reset=1,', "W, R, B, , first"),
        ("LSTM", 'direction="bidirectional",', "W, R, B, , , first, P"),
    ],
)
def test_options(operator, options, inputs, batch, tmp_path):
    body = (
        f"{TIME_FIRST} n = Shape<start=1, end=2>(t) size = Concat<axis=0>(one, n, one) "
        f"first = Expand(H, size) all = {operator}<{options} hidden_size=2>(t, {inputs})"
    )
    arrays = weights(operator, 1 + ("bidirectional" in options)) | {"one": np.array([1])}
    assert_imports(write(tmp_path, f"{batch}, 5, 3", body + BATCH_FIRST, **arrays))


def test_an_imported_layer_learns(tmp_path, rng):
    body = f"{TIME_FIRST} all, h = GRU<hidden_size=2>(t, W, R, B) y = Squeeze(h, zero)"
    model = nl.from_onnx(write(tmp_path, "N, 5, 3", body, zero=np.array([0]), **weights("GRU")))
    x = rng.standard_normal((64, 5, 3), np.float32)
    labels = (x[:, -1, 0] > 0).astype(int)
    history = nl.fit(model, (x, labels), epochs=15, batch_size=16, lr=0.1, seed=0, progress=False)
    assert history.step_losses[-1] < history.step_losses[0] / 2


def test_a_file_with_time_first_is_taken_whole(tmp_path, rng):
    body = "all = LSTM<hidden_size=2>(x, W, R, B) y = Identity(all)"
    for shape in "5, 1, 3", "T, N, 3":
        path = write(tmp_path, shape, body, **weights("LSTM"))
        with pytest.raises(ValueError, match="give all the input's sizes"):
            nl.from_onnx(path, (1, 3))
        x = rng.standard_normal((5, 1, 3), np.float32)
        found = nl.from_onnx(path, (5, 1, 3))(x[None]).numpy()
        assert_close(found.ravel(), run_in_runtime(path, x).ravel(), 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "u = Softmax<axis=0>(t) y = Transpose<perm=[1, 0, 2]>(u)",
        "u = Mul(t, t) y = ReduceMax<axes=[0], keepdims=0>(u)",
        "m = ReduceMean<axes=[0], keepdims=0>(t) u = Sub(t, m) y = Transpose<perm=[1, 2, 0]>(u)",
        "u = MatMul(t, M) v = Unsqueeze(u, zero) y = Transpose<perm=[2, 0, 3, 1]>(v)",
        "u = Gather<axis=0>(t, pairs) y = Transpose<perm=[2, 0, 1, 3]>(u)",
        "u = Gather<axis=2>(t, pairs) y = Transpose<perm=[1, 0, 2, 3]>(u)",
        "u = Concat<axis=0>(t, t) v = Reshape(u, sizes) y = Transpose<perm=[2, 0, 1, 3]>(v)",
        "u = LayerNormalization(t, S) y = Transpose<perm=[1, 0, 2]>(u)",
        "u = ReduceSum(t, zero) y = Identity(u)",
    ],
)
def test_operators_on_values_whose_batch_is_not_first(body, tmp_path):
    numbers = {"zero": [0], "pairs": [[2, 0], [1, 1]], "sizes": [2, 5, -1, 3]}
    arrays = {name: np.array(each) for name, each in numbers.items()} | {"M": (3, 4), "S": (3,)}
    for batch in "N", 3:
        assert_imports(write(tmp_path, f"{batch}, 5, 3", TIME_FIRST + body, **arrays))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("u = Softmax<axis=1>(t) y = Transpose<perm=[1, 0, 2]>(u)", "Softmax.*mixes samples"),
        ("y = ReduceMean<axes=[1]>(t)", "ReduceMean.*mixes samples"),
        ("y = Reshape(t, sizes)", "Reshape.*mixes samples"),
        ("y = Add(t, x)", "Add.*mixes samples"),
        ("y = Concat<axis=2>(t, x)", "Concat.*mixes samples"),
        ("y = MatMul(t, x)", "MatMul.*batch axis"),
        ("y = MaxPool<kernel_shape=[2]>(t)", "MaxPool.*batch axis"),
        ("y = Identity(t)", "batch axis"),
        ("all = GRU<hidden_size=2>(x, W, R)" + BATCH_FIRST, "GRU.*first axis"),
        ("all = GRU<hidden_size=2, clip=1.0>(t, W, R)" + BATCH_FIRST, "attribute clip"),
        ("all = GRU<hidden_size=3>(t, W, R)" + BATCH_FIRST, "its W has the shape"),
        ('all = GRU<activations=["HardSigmoid", "Tanh"]>(t, W, R)' + BATCH_FIRST, "HardSigmoid"),
        ("all = GRU<hidden_size=2>(t, W, R, B, lengths)" + BATCH_FIRST, "sequence_lens"),
        ("all = GRU<hidden_size=2>(t, W, R, B, , H)" + BATCH_FIRST, "differs along"),
        ("all = LSTM<hidden_size=2, input_forget=1>(t, W, R)" + BATCH_FIRST, "input_forget"),
    ],
)
def test_refusals(body, message, tmp_path):
    arrays = {"sizes": np.array([3, -1]), "lengths": np.int32([3, 2, 3])} | weights("GRU", batch=3)
    with pytest.raises(ValueError, match=message):
        nl.from_onnx(write(tmp_path, "3, 3, 3", TIME_FIRST + body, **arrays))
