"""The first calls of `NAME_run_raw`, which read an image's bytes or a sound's int16 samples."""

import dataclasses
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Shape, to_host
from nplayers.runtime.affine import Affine, ScaleShift
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Primitive, as_floats
from nplayers.runtime.quantized import (
    Quantize,
)
from nplayers.runtime.shaping import Pad, Reshape, Selection, Transpose
from nplayers.runtime.spectra import Spectrogram

from .integer import on_bytes
from .primitives import emit
from .schedule import Buffer, Schedule, View

_FULL_SCALE = 32768


class Image(NamedTuple):
    """A program that takes pixels, split where they have become integers.

    Attributes:
        shape, order: The input's, and its axes as a camera has them: rows, columns, channels.
        moves: The steps before `quantize` that only pick or pad, as they apply to bytes.
        normalization: What is done to each channel before that, if anything.
    """

    shape: Shape
    order: Shape
    moves: list[Primitive]
    normalization: Affine | None
    quantize: Quantize | None
    rest: Graph

    @classmethod
    def of(cls, graph: Graph, shape: Shape) -> "Image":
        """With no `quantize`, and all of `graph` as the rest, if other float steps come first."""
        channels_first = len(shape) == 3 and (shape[0] <= 4 or shape[-1] > 4)
        order = (1, 2, 0) if channels_first else tuple(range(len(shape)))
        x, channels = View.of(Buffer(0), shape, order), shape[order[-1]] if len(shape) == 3 else 1
        moves, normalization = list[Primitive](), None
        is_whole = True  # Whether `x` is still the pixels themselves.
        for place, (stage, _) in enumerate(graph.nodes):
            if tuple(graph.last_uses[place]) != (place,):
                break
            if isinstance(stage, Quantize):
                moves = [_quantized(each, stage) for each in moves]
                return cls(shape, order, moves, normalization, stage, graph.after(place))
            if isinstance(stage, Selection | Pad):
                moves.append(stage)
                is_whole &= isinstance(stage, Transpose | Reshape) and x.reshaped_to is None
                x = emit(stage, Schedule(True), x) if is_whole else x
            elif is_whole and not normalization and (found := _by_channel(stage, x, channels)):
                normalization = found
            else:
                break
        return cls(shape, order, [], None, None, graph)

    def pixels(self, schedule: Schedule) -> View:
        """Room for the bytes."""
        return schedule.new(self.shape, self.order, np.uint8)

    def from_pixels(self, schedule: Schedule, pixels: View) -> View:
        """The input of `rest`. A table for each channel does all that comes before it."""
        if not self.quantize:
            return on_bytes(schedule, "pixels_to_floats", [pixels], np.float32)
        levels = np.arange(256, dtype=np.uint8)[:, None]
        floats = as_floats(levels, np.float32)
        tables = self.quantize.run(self.normalization.run(floats) if self.normalization else floats)
        if (tables != levels).any():
            for table, plane in zip(tables.T, self._planes(pixels, len(tables.T)), strict=True):
                schedule.each("look_up", [plane], plane, schedule.weights(table, np.uint8))
        return self._moved(schedule, pixels)

    def from_floats(self, schedule: Schedule, x: View) -> View:
        """The same from `NAME_run`'s input, with no image of floats in the workspace."""
        if not self.quantize:
            return x
        pixels, (scale, zero) = self.pixels(schedule), (self.quantize.scale, self.quantize.zero)
        if not (affine := self.normalization):
            schedule.each("quantize", [x], pixels, scale, zero)
            return self._moved(schedule, pixels)
        pairs = np.broadcast(affine.scale, 0.0 if affine.bias is None else affine.bias)
        planes = (self._planes(each, pairs.size) for each in (x, pixels))
        for pair, source, target in zip(pairs, *planes, strict=True):
            schedule.each(
                "normalize_and_quantize", [source], target, *map(float, pair), scale, zero
            )
        return self._moved(schedule, pixels)

    def _planes(self, x: View, count: int) -> list[View]:
        x, whole = x.transposed(self.order), slice(None)
        if count == 1:
            return [x]
        return [x.sliced([whole, whole, slice(c, c + 1)]) for c in range(count)]

    def _moved(self, schedule: Schedule, x: View) -> View:
        for stage in self.moves:
            x = emit(stage, schedule, x)
        return x


def _quantized(move: Primitive, quantize: Quantize) -> Primitive:
    if not isinstance(move, Pad):
        return move
    return dataclasses.replace(
        move, value=float(quantize.run(np.full(1, move.value, np.float32))[0])
    )


def _by_channel(stage: object, x: View, channels: int) -> Affine | None:
    """`stage` as a map of one pixel, if it is the same for every pixel of `x`."""
    if not isinstance(stage, ScaleShift | Affine) or x.reshaped_to is not None:
        return None
    arrays = [None if each is None else to_host(each) for each in (stage.scale, stage.bias)]
    for array in arrays:
        for axis, size in enumerate(() if array is None else array.shape):
            if size > 1 and (size, x.sizes[axis], x.steps[axis]) != (channels, channels, 1):
                return None
    scale, bias = (None if each is None else each.astype(np.float32).ravel() for each in arrays)
    return Affine(scale, bias)


def read_sound(graph: Graph, schedule: Schedule, samples: View) -> tuple[Graph, View]:
    """Add the calls that read int16 or float samples. Gives the rest of `graph`, and its input.

    A spectrogram or a `Quantize` reads them as they are, also after reshapes and a normalization.
    Any other first step needs a copy in floats.
    """
    are_int16 = samples.dtype == np.int16
    x, gain, bias = samples, 1 / _FULL_SCALE if are_int16 else 1.0, 0.0
    for place, (stage, _) in enumerate(graph.nodes):
        if tuple(graph.last_uses[place]) != (place,):
            break
        if isinstance(stage, Reshape):
            x = x.reshaped(stage.shape)
        elif isinstance(stage, ScaleShift | Affine) and stage.scale.size == 1:
            scale, shift = (
                to_host(0 if a is None else a).item() for a in (stage.scale, stage.bias)
            )
            gain, bias = gain * scale, bias * scale + shift
        elif isinstance(stage, Spectrogram):
            return graph.after(place), emit(stage, schedule, x, gain, bias)
        elif isinstance(stage, Quantize):
            y = schedule.new(x.shape, dtype=np.uint8)
            kernel = "quantize_int16" if are_int16 else "normalize_and_quantize"
            schedule.each(kernel, [x], y, gain, bias, stage.scale, stage.zero)
            return graph.after(place), y
        else:
            break
    if not are_int16:
        return graph, samples
    floats = schedule.new(samples.shape)
    schedule.each("int16_to_floats", [samples], floats)
    return graph, floats
