"""Convolutions, pools and resizing."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nplayers import layers
from nplayers.autograd.backend import Array, Shape
from nplayers.layers.interpolation import sample_at

from ..builder import Builder, Computed
from .shaping import pad_axes

Sizes = Sequence[int] | None

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Geometry(NamedTuple):
    """A window over the spatial axes of one input. Each field has an entry for each axis."""

    size: Array
    kernel: Array
    stride: Array
    dilation: Array
    before: Array
    after: Array

    @classmethod
    def of(
        cls,
        b: Builder,
        x: Computed,
        kernel: Sequence[int],
        strides: Sizes,
        dilations: Sizes,
        pads: Sizes,
    ) -> "_Geometry":
        rank = x.ndim - 2
        if not 1 <= rank <= 3:
            raise ValueError(f"it takes 1 to 3 spatial axes, but its input has {rank}")
        steps = [kernel, strides or [1] * rank, dilations or [1] * rank]
        pads = pads or [0] * 2 * rank
        if any(len(each) != rank or min(each) < 1 for each in steps):
            raise ValueError(f"its kernel, strides and dilations {steps} do not fit {rank} axes")
        if len(pads) != 2 * rank or min(pads) < 0:
            raise ValueError(f"its pads {pads} do not fit {rank} axes")
        reaches = zip(x.shape[2:], kernel, steps[2], pads[:rank], pads[rank:], strict=True)
        b.budget.check_sample([max(n + p + q, k * d) for n, k, d, p, q in reaches])
        return cls(*map(np.array, (x.shape[2:], *steps, pads[:rank], pads[rank:])))

    @property
    def span(self) -> Array:
        return (self.kernel - 1) * self.dilation + 1

    def padded_by(self, auto_pad: str) -> "_Geometry":
        """With the padding that `auto_pad` stands for."""
        if auto_pad in ("NOTSET", ""):
            return self
        counts = -(-self.size // self.stride)
        total = np.maximum(0, (counts - 1) * self.stride + self.span - self.size)
        return self.sharing(total * (auto_pad != "VALID"), auto_pad)

    def sharing(self, total: Array, auto_pad: str) -> "_Geometry":
        """With a `total` of padding shared between the two ends."""
        if auto_pad not in ("SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET", ""):
            raise ValueError(f"its auto_pad {auto_pad!r} is not supported")
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        given, found = np.r_[self.before, self.after], np.r_[before, total - before]
        if auto_pad not in ("NOTSET", "") and given.any() and (given != found).any():
            raise ValueError(f"its pads {given.tolist()} contradict its auto_pad {auto_pad}")
        return self._replace(before=before, after=total - before)

    def counts(self, ceil_mode: int) -> Array:
        """The windows along each axis. None starts past the input's end, as in PyTorch."""
        room = self.size + self.before + self.after - self.span
        if (room < (1 - self.stride if ceil_mode else 0)).any():
            raise ValueError(f"its kernel is larger than its input, {_ints(self.size)}")
        if not ceil_mode:
            return room // self.stride + 1
        counts = -(-room // self.stride) + 1
        return counts - ((counts - 1) * self.stride >= self.size + self.before)


def convolution(
    b: Builder,
    x: Computed,
    weight: Array,
    bias: Array = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Computed:
    """A `Conv1d`, `Conv2d` or `Conv3d`."""
    at = _Geometry.of(b, x, _kernel(weight, kernel_shape), strides, dilations, pads)
    at = at.padded_by(auto_pad)
    even = np.minimum(at.before, at.after)
    window = map(_ints, (at.kernel, at.stride, even, at.dilation))
    layer = _kind("Conv", x)(weight.shape[1] * group, len(weight), *window, group, bias is not None)
    x = _pad(b, x, at.before - even, at.after - even)
    return b.apply(b.layer(layer, weight=weight, bias=bias), b.samples(x))


def transposed_convolution(
    b: Builder,
    x: Computed,
    weight: Array,
    bias: Array = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Computed:
    """A transposed convolution, whose padding is what is cut from its output."""
    at = _Geometry.of(b, x, _kernel(weight, kernel_shape), strides, dilations, pads)
    whole = (at.size - 1) * at.stride + at.span
    extra = np.array(output_padding or 0)
    if output_shape or auto_pad not in ("NOTSET", ""):
        wanted = whole + extra if auto_pad == "VALID" else at.size * at.stride
        wanted = np.array(output_shape[-len(whole) :]) if output_shape else wanted
        at = at.sharing(whole + extra - wanted, auto_pad)
    if (at.before < 0).any():
        raise ValueError("its output_shape or auto_pad asks for more than its kernel reaches")
    after = at.after - extra
    even = np.clip(after, 0, at.before)
    layer = _kind("ConvTranspose", x)(
        len(weight),
        weight.shape[1] * group,
        *map(_ints, (at.kernel, at.stride, even, np.maximum(0, -after))),
        group,
        bias is not None,
        _ints(at.dilation),
    )
    y = b.apply(b.layer(layer, weight=weight, bias=bias), b.samples(x))
    return _pad(b, y, even - at.before, even - np.maximum(0, after))


def max_pool(
    b: Builder,
    x: Computed,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Computed:
    """A max pool. `storage_order` concerns only the indices, an output that is refused."""
    at = _Geometry.of(b, x, kernel_shape, strides, dilations, pads).padded_by(auto_pad)
    counts, kind = _pool_counts(at, ceil_mode, auto_pad), _kind("MaxPool", x)
    kernel, stride, dilation = map(_ints, (at.kernel, at.stride, at.dilation))
    if (rounding := _rounding(at, counts)) is not None:
        return b.apply(
            kind(kernel, stride, _ints(at.before), dilation, ceil_mode=rounding), b.samples(x)
        )
    x = _pad(b, x, at.before, _overhang(at, counts), float(np.finfo(np.float32).min))
    return b.apply(kind(kernel, stride, 0, dilation), b.samples(x))


def average_pool(
    b: Builder,
    x: Computed,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Computed:
    """An average pool."""
    at = _Geometry.of(b, x, kernel_shape, strides, dilations, pads).padded_by(auto_pad)
    if (at.dilation != 1).any():
        raise ValueError(f"its dilations {dilations} are not supported")
    counts, kind = _pool_counts(at, ceil_mode, auto_pad), _kind("AvgPool", x)
    kernel, stride = _ints(at.kernel), _ints(at.stride)
    rounding = _rounding(at, counts)
    if rounding is not None and not (count_include_pad and (at.before != at.after).any()):
        layer = kind(kernel, stride, _ints(at.before), rounding, bool(count_include_pad))
        return b.apply(layer, b.samples(x))

    # Average over zeros too, then correct each window for the places that should not count.
    x = _pad(b, x, at.before, _overhang(at, counts))
    y, factors = b.apply(kind(kernel, stride), b.samples(x)), np.ones(())
    for (size, taps, step, _, before, after), count in zip(
        zip(*at, strict=True), counts, strict=True
    ):
        low, high = (-before, size + after) if count_include_pad else (0, size)
        starts = np.arange(count) * step - before
        counted = np.minimum(starts + taps, high) - np.maximum(starts, low)
        if counted.min() < 1:
            raise ValueError("its pads leave a window with nothing to average")
        factors = np.multiply.outer(factors, taps / counted)
    if (factors == 1).all():
        return y
    return b.apply(operator.mul, y, layers.Buffer(b.floats(factors)))


def _pool_counts(at: _Geometry, ceil_mode: int, auto_pad: str) -> Array:
    if auto_pad == "VALID" and (at.counts(ceil_mode) != at.counts(0)).any():
        raise ValueError("ONNX's runtimes disagree on ceil_mode together with auto_pad VALID")
    return at.counts(ceil_mode and not auto_pad.startswith("SAME"))


def _rounding(at: _Geometry, counts: Array) -> bool | None:
    """The `ceil_mode` with which PyTorch's pool has the same windows, if there is one."""
    even = at._replace(after=at.before)
    if (2 * at.before > at.kernel).any() or (at.size + 2 * at.before < at.span).any():
        return None
    return next((mode for mode in (False, True) if (even.counts(mode) == counts).all()), None)


def _overhang(at: _Geometry, counts: Array) -> Array:
    """How far the last window reaches past the input; negative if it ends before."""
    return (counts - 1) * at.stride + at.span - at.size - at.before


def _pad(b: Builder, x: Computed, before: Array, after: Array, value: float = 0.0) -> Computed:
    ends = zip(_ints(before), _ints(after), strict=True)
    return pad_axes(b, x, dict(enumerate(ends, 2)), "constant", value)


def _kernel(weight: Array, kernel_shape: Sizes) -> Shape:
    if not math.prod(weight.shape) or (kernel_shape and tuple(kernel_shape) != weight.shape[2:]):
        raise ValueError(f"its weight of shape {weight.shape} is no kernel of {kernel_shape}")
    return tuple(weight.shape[2:])


def _kind(name: str, x: Computed) -> Any:
    return getattr(layers, f"{name}{x.ndim - 2}d")


def _ints(array: Array) -> Shape:
    return tuple(map(int, array))


def upsample(b: Builder, x: Computed, /, scales: Array, *, mode: str = "nearest") -> Computed:
    """A resize of opset 10, whose scales are an attribute up to opset 8."""
    return resize(b, x, np.array(scales, np.float32), mode=mode)


def resize(
    b: Builder,
    x: Computed,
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
) -> Computed:
    """x at other sizes. `roi` and the attributes that go unused concern only the refused modes."""
    if b.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
        if mode == "nearest" and (scales < 1).any():
            raise ValueError("its opset does not say which neighbors a scale below 1 takes")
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
    centers = (outputs + 0.5) / scale - 0.5
    match transformation:
        case "half_pixel":
            return centers
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (outputs + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return centers if new > 1 else outputs
        case "asymmetric":
            return outputs / scale
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        case "align_corners":
            if not np.isclose(scale * old, new):
                raise ValueError("ONNX's runtimes disagree on align_corners at a fractional size")
            return outputs * (old - 1) / max(new - 1, 1)
    raise ValueError(f"its coordinate_transformation_mode {transformation!r} is not supported")
