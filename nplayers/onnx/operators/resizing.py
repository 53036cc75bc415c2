"""`Resize`, and `Upsample`, its name up to opset 9."""

from collections.abc import Callable, Sequence

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.layers.interpolation import sample_at

from ..builder import Builder, Value

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def upsample(b: Builder, x: Value, /, scales: Array, *, mode: str = "nearest") -> Value:
    """A resize of opset 10, whose scales are an attribute up to opset 8."""
    return resize(b, x, np.array(scales, np.float32), mode=mode)


def resize(
    b: Builder,
    x: Value,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """x at other sizes. `roi` and the attributes that go unused concern only the refused modes."""
    if b.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
        if mode == "nearest" and (scales < 1).any():
            raise ValueError("its opset does not say which neighbours a scale below 1 takes")
    for name, value, honoured in (
        ("mode", mode, ("nearest", "linear")),
        ("nearest_mode", nearest_mode, _ROUNDINGS),
        ("antialias", antialias, (0,)),
        ("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch",)),
    ):
        if value not in honoured:
            raise ValueError(f"its {name} {value!r} is not supported")
    axes = b.axes(range(x.ndim) if axes is None else axes, x.ndim)
    before = np.array(b.file_shape(x), np.float32)[axes]
    if sizes is not None and sizes.size:
        scales = sizes / before.astype(np.float64)
    elif scales is not None and scales.size:
        sizes = np.floor(before * scales)
    else:
        raise ValueError("it has neither scales nor sizes")
    for axis, old, new, scale in zip(axes, before, map(int, sizes), scales, strict=True):
        if scale == 1 and coordinate_transformation_mode != "tf_crop_and_resize":
            continue
        b.budget.check_sample([*x.shape[:axis], new, *x.shape[axis + 1 :]])
        places = _places(coordinate_transformation_mode, old, new, scale)
        x, (place,) = b.along(x, [axis])
        places = _ROUNDINGS[nearest_mode](places) if mode == "nearest" else places
        x = b.apply(sample_at, x, places, place)
    return x


def _places(transformation: str, old: Array, new: int, scale: Array) -> Array:
    """Where each output lies among the inputs.

    The type of `scale` breaks the ties: a file's own is float32, as ONNX Runtime computes, and one
    that follows from sizes is float64, as in ONNX's reference.
    """
    outputs, old = np.arange(new, dtype=scale.dtype), old.astype(scale.dtype)
    centres = (outputs + 0.5) / scale - 0.5
    match transformation:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (outputs + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return centres if new > 1 else outputs
        case "asymmetric":
            return outputs / scale
        case "align_corners":
            if not np.isclose(scale * old, new):
                raise ValueError("ONNX's runtimes disagree on align_corners at a fractional size")
            return outputs * (old - 1) / max(new - 1, 1)
    raise ValueError(f"its coordinate_transformation_mode {transformation!r} is not supported")
