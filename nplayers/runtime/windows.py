"""A sliding window over a sample: what convolutions and poolings share."""

import math
from collections.abc import Callable
from fractions import Fraction

from nplayers.autograd.backend import Shape
from nplayers.kernels.window import Axes, Axis

from .checks import ShapeError, check_image
from .primitive import Field


def image_axes(
    who: str, shape: Shape, rank: int, depth: int | None, place: Callable[[Shape], Axes]
) -> Axes:
    """A window `place`d over an image of `depth` channels, or a ShapeError."""
    check_image(who, shape, rank, depth)
    try:
        return place(shape[1:])
    except ValueError as error:
        raise ShapeError(who, shape, str(error)) from None


def window_field(axis: Axis) -> Field:
    """The receptive field of a sliding window."""
    end = axis.start + (axis.taps - 1) * axis.dilation
    return Field(Fraction(axis.stride), Fraction(axis.start), Fraction(end))


def window_workspace(axes: Axes, depth: int) -> int:
    """The numbers in a padded image or in all of its windows, whichever is more."""
    padded = math.prod(max(axis.extent, axis.size) for axis in axes)
    return depth * max(padded, math.prod(axis.count * axis.taps for axis in axes))
