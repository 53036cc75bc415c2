"""Files whose input is flat, has no batch axis or holds tokens, and their rarer operators."""

import numpy as np
import PIL.Image
import pytest

import nplayers as nl
from nplayers.cli import main
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, runtime, write


def fold(path, *flags):
    assert main(["fold", str(path), str(path.with_suffix(".h5")), *flags]) == 0
    return nl.load(path.with_suffix(".h5"))


@pytest.mark.parametrize(
    ("shape", "body", "flags"),
    [
        ((4,), "m = MatMul(x, w)  y = Softmax<axis=0>(m)", []),
        ((2, 3, 4), "m = MatMul(x, w)  y = Softmax<axis=0>(m)", ["--input-shape", "2", "3", "4"]),
    ],
)
def test_an_input_with_no_batch_axis(shape, body, flags, rng, tmp_path, capsys):
    path = write(tmp_path, ",".join(map(str, shape)), body, w=(4, 3))
    x, session = rng.standard_normal((5, *shape), np.float32), runtime.InferenceSession(path)
    expected = np.stack([session.run(None, {"x": each})[0] for each in x])
    assert_close(fold(path, *flags)(x), expected, 1e-5)
    assert "largest difference from ONNX Runtime" in capsys.readouterr().out


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_file_that_takes_rows_takes_images(batch, rng, tmp_path):
    weight, pixels = rng.standard_normal((784, 3), np.float32), rng.integers(256, size=(2, 28, 28))
    path = write(tmp_path, f"{batch},784", "y = MatMul(x, w)", w=weight)
    x = np.float32(pixels / 255)
    expected = x.reshape(2, -1) @ weight
    assert_close(nl.from_onnx(path)(x).data, expected, 1e-5)
    assert_close(fold(path, "--input-shape", "1", "28", "28")(x[:, None]), expected, 1e-5)
    PIL.Image.fromarray(np.uint8(pixels[1])).save(tmp_path / "digit.png")
    (answer,) = fold(path, "--pixels", "0", "1").predict(tmp_path / "digit.png")
    assert answer.label == str(expected[1].argmax())
    for program, given in (fold(path), x), (fold(path, "--pixels", "0", "1"), x.reshape(2, -1)):
        assert [each.label for each in program.predict(given)] == list(map(str, expected.argmax(1)))


@pytest.mark.parametrize(
    "body",
    [
        "s = Sin(w)  c = Tan(s)  t = Trilu(c)  y = Add(x, t)",
        "s = Sin(x)  c = Cos(x)  y = Mul(s, c)",
        "y = LayerNormalization(x, w)",
        "y = LayerNormalization(x, row, column)",
        "y = LayerNormalization<axis=1>(x, column, row)",
        'y = Einsum<equation="bij,kj->bik">(x, w)',
        'y = Einsum<equation="...ij, ...kj -> ...ik">(x, x)',
    ],
)
def test_operators_on_constants_and_with_broadcasting(body, tmp_path):
    assert_imports(write(tmp_path, "N,3,4", body, w=(3, 4), row=(4,), column=(3, 1)))


@pytest.mark.parametrize("scale", [0.6, 1.5, 2, 3.3])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_ceil"])
def test_tensorflows_nearest_neighbors(scale, rounding, tmp_path):
    how = f'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}"'
    constants = {"roi": np.float32([]), "scales": np.float32([1, 1, scale, 2])}
    assert_imports(
        write(tmp_path, "N,2,7,5", f"y = Resize<{how}>(x, roi, scales)", 11, **constants)
    )


def test_several_outputs_are_refused_by_name(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(path := write(tmp_path, "N,3", "y = Relu(x)  z = Tanh(x)"))
    model.graph.output.add().name = "z"
    onnx.save(model, path)
    with pytest.raises(ValueError, match=r"one input and one output.*'z' from Tanh.*--output"):
        nl.from_onnx(path)


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_transformer_over_tokens(dynamo, rng, tmp_path, capsys):
    torch = pytest.importorskip("torch")
    from tests.support.torch_export import export

    class Text(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = torch.nn.Embedding(30, 8), torch.nn.Embedding(6, 8)
            self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.head = torch.nn.Linear(8, 30)
            self.head.weight = self.words.weight

        def forward(self, x):
            h, counted = self.block(self.words(x) + self.places(torch.arange(6))), x != 0
            return self.head((h * counted[..., None]).sum(1) / (counted.sum(1, keepdim=True) + 1))

    torch.manual_seed(0)
    path = export(Text(), (6,), tmp_path / "text.onnx", dynamo, free=False, dtype=torch.int64)
    model = assert_imports(path, rng.integers(30, size=(5, 6)))
    assert sum(each.shape == (30, 8) for each in model.parameters()) == 1
    assert "matmul" in fold(path).summary()
    assert "largest difference from ONNX Runtime" in capsys.readouterr().out
