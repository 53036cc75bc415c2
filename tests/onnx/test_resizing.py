"""`Resize` and `Upsample`, against ONNX Runtime."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.onnx import from_onnx
from tests.support.onnx_files import assert_imports, onnx, write

SHAPE = "N, 2, 6, 5"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
MODES = ['mode="linear"', *(f'nearest_mode="{name}"' for name in ROUNDINGS)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"],
)
def test_modes(mode, transformation, tmp_path):
    node = f'y = Resize <{mode}, coordinate_transformation_mode="{transformation}">'
    for sizes in ((12, 10), (3, 15), (1, 7), (9, 5), (14, 2)):
        given = np.array((1, 2, *sizes))
        assert_imports(write(tmp_path, "1, 2, 6, 5", f"{node} (x, , , s)", 19, s=given))
    factors = (2, 3) if transformation == "align_corners" else (1.7, 0.75)
    assert_imports(write(tmp_path, SHAPE, f"{node} (x, , s)", 19, s=np.float32([1, 1, *factors])))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
def test_nearest_breaks_ties_as_the_reference_does(rounding, transformation, tmp_path):
    from onnx.reference import ReferenceEvaluator

    node = f'Resize <nearest_mode="{rounding}", coordinate_transformation_mode="{transformation}">'
    for old, new in [(14, 19), (14, 9), (14, 18), (14, 23), (6, 11), (22, 26), (20, 22), (2, 7)]:
        path = write(tmp_path, f"1, {old}", f"y = {node} (x, , , s)", 19, s=np.array([1, new]))
        x = np.arange(old, dtype=np.float32)[None]
        (expected,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})
        np.testing.assert_array_equal(from_onnx(path)(x).numpy(), expected)
        assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0
        np.testing.assert_array_equal(nl.load(tmp_path / "model.h5")(x), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "Upsample <{}, scales=[1.0, 1.0, 2.0, 1.5]> (x)"),
        (9, "Upsample <{}> (x, s)"),
        (10, "Resize <{}> (x, s)"),
    ],
)
def test_older_opsets(opset, node, mode, tmp_path):
    body = "y = " + node.format(f'mode="{mode}"')
    assert_imports(write(tmp_path, SHAPE, body, opset, s=np.float32([1, 1, 2, 1.5])))


@pytest.mark.parametrize(
    ("attributes", "scales", "cause"),
    [
        ('mode="cubic"', [1, 1, 2, 2], "cubic"),
        ('mode="linear", antialias=1', [1, 1, 0.5, 1], "antialias"),
        ('coordinate_transformation_mode="tf_crop_and_resize"', [1, 1, 1, 1], "tf_crop"),
        ('mode="linear"', [2, 1, 1, 1], "mixes samples"),
        ('mode="linear"', [1, 1, 1e12, 1], "limit"),
    ],
)
def test_refusals(attributes, scales, cause, tmp_path):
    path = write(tmp_path, SHAPE, f"y = Resize <{attributes}> (x, , s)", 19, s=np.float32(scales))
    with pytest.raises(ValueError, match=f"Resize.*{cause}"):
        from_onnx(path)
