"""A chain of primitives that runs, saves and loads: the artifact."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nplayers import storage
from nplayers.autograd.backend import (
    Array,
    array_module,
    device_of,
    resolve_device,
    to_device,
    to_host,
)
from nplayers.kernels import engine
from nplayers.kernels.threads import TILE_BYTES, map_tiles, serial_blas, tiles

from . import chains, codegen, planning, predicting
from .caching import cached
from .chains import as_stages
from .checks import as_shape
from .compiled import Compiled
from .encoding import check_size, decode, encode, format_version
from .graph import Graph
from .info import ModelInfo
from .inputs import as_floats, warn_of_scale
from .primitive import Stages
from .summary import stage_table

# A batch with this many samples and multiply-adds runs as two chunks even if it fits in one:
# threads that each take a whole pass wait for each other less than ones that share every kernel.
_SHARED_SAMPLES, _SHARED_WORK = 64, 1 << 24


class Program:
    """A folded model, from `fold` or `load`. Call it on a batch; several threads may at once.

    Attributes:
        stages: The primitives, in order. Branches are inside a `Skip` or a `Graph`.
        input_shape, output_shape: The shapes of one sample.
        dtype: The type of the arrays and of the output, float32 or float64.
        device: "cpu" or "cuda".
        classes: The class names, or None.
        preprocessing: How an image file becomes a sample, or None.
        report: What `fold` was asked for, and the multiply-adds before folding.
        trained_on: The record of the training data, or None.
    """

    _compiled: Compiled | None = None

    def __init__(
        self,
        stages: Stages,
        input_shape: Sequence[int],
        dtype: Any = np.float32,
        classes: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
        report: dict[str, Any] | None = None,
        device: str = "cpu",
    ) -> None:
        self.dtype, self.device = np.dtype(dtype), resolve_device(device)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"a program computes in float32 or float64, not {self.dtype}")
        self.stages = tuple(stage.map_arrays(self._adopt) for stage in as_stages(stages))
        self.input_shape = as_shape(input_shape, "input_shape")
        self.output_shape = chains.shapes(self.stages, self.input_shape)[-1]
        self.classes = None if classes is None else [str(name) for name in classes]
        if self.classes is not None and (len(self.classes),) != self.output_shape:
            raise ValueError(
                f"{len(self.classes)} class names do not fit outputs of shape {self.output_shape}"
            )
        self.preprocessing = None if preprocessing is None else dict(preprocessing)
        self.report = dict(report or {})
        self.trained_on = ModelInfo.from_report(self.report)

        places = list(chains.walk(self.stages, self.input_shape))
        live = max(math.prod(self.input_shape), chains.live(self.stages, self.input_shape))
        self._sample_bytes = self.dtype.itemsize * live
        # A chunk stays in the cache from stage to stage, but must be worth reading the weights.
        weights = (array.nbytes for stage, _ in places for array in stage.arrays())
        self._chunk_bytes = max(TILE_BYTES, 2 * max(weights, default=0))

    def __call__(self, inputs: Any) -> Array:
        """The outputs for a batch of uint8 pixels or other numbers, on the batch's own device."""
        as_it_is = type(inputs) is np.ndarray or array_module(inputs) is not np
        batch = inputs if as_it_is else np.asarray(inputs)
        if batch.shape[1:] != self.input_shape or not batch.ndim:
            wanted = ", ".join(map(str, ("N", *self.input_shape)))
            raise ValueError(f"the model got shape {batch.shape}, but expects ({wanted})")
        warn_of_scale(batch, self.trained_on, self.preprocessing)
        if self._compiled is not None and type(batch) is np.ndarray:
            return self._compiled(batch)
        home = device_of(batch)
        if self._compiled is not None:
            return to_device(self._compiled(to_host(batch)), home)
        if len(batch) == 1 and home == self.device == "cpu" and engine.library() is None:
            with serial_blas:
                return self._plan(as_floats(batch, self.dtype)).copy()
        out = array_module(batch).empty((len(batch), *self.output_shape), self.dtype)
        like = out if home == self.device else to_device(out[:0], self.device)

        def work(chunk: slice) -> None:
            x = as_floats(to_device(batch[chunk], self.device), self.dtype)
            out[chunk] = to_device(chains.run(self.stages, x), home)

        map_tiles(work, self._chunks(len(batch), like), like)
        return out

    def compile(self) -> Program:
        """The same program, run on the CPU by the C that `export.to_c` writes, in float32.

        That is built for this machine once, and then loaded from the cache. Without GCC or Clang,
        BuildError says what to install.
        """
        codegen.warn_if_rounded(self.dtype)
        compiled = Compiled(self.stages, self.input_shape)
        settings: dict[str, Any] = self._settings() | {"dtype": "float32"}
        program = Program(self.stages, **settings)
        program._compiled = compiled
        return program

    def predict(self, inputs: Any) -> list[Any]:
        """For each sample a `Prediction`, of names and probabilities; or a regression's value.

        `inputs` is a file or a folder, a PIL image, a picture's bytes, an array of one sample or
        of several, or a list of these. Pictures and tables are prepared as they were in training.
        """
        return predicting.predict(self, inputs)

    def to(self, device: str) -> Program:
        """The same program on another device."""
        return Program(self.stages, **self._settings(), device=device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact, atomically."""
        stages = encode([stage.map_arrays(to_host) for stage in self.stages])
        storage.write(
            path, "artifact", {**self._settings(), "stages": stages}, format_version(stages)
        )

    @cached
    def graph(self) -> Graph:
        """The stages as one flat graph."""
        return Graph.of(self.stages)

    @cached
    def multiply_adds(self) -> int:
        """The arithmetic for one sample."""
        return chains.multiply_adds(self.stages, self.input_shape)

    def summary(self) -> str:
        """A table of the stages, with their sizes and cost, and what folding dropped."""
        table = stage_table(self.stages, self.input_shape)
        lines = [f"input {self.input_shape}, {self.dtype}", table]
        before = self.report.get("multiply_adds")
        unfolded = f", {before:,} before folding" if isinstance(before, int) else ""
        lines.append(f"multiply-adds a sample: {self.multiply_adds:,}{unfolded}")
        for stage, _ in chains.walk(self.stages, self.input_shape):
            if remark := stage.remark():
                lines.append(remark)
        if self.classes is not None:
            lines.append(f"{len(self.classes)} classes: {', '.join(self.classes)}")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        # For worker processes. Fresh stages hold none of the closures that running prepares.
        build: Any = functools.partial(Program, **self._settings(), device=self.device)
        stages = [stage.map_arrays(to_host) for stage in self.stages]
        return (build, (stages,)) if self._compiled is None else (Program.compile, (build(stages),))

    def __repr__(self) -> str:
        kinds = ", ".join(stage.kind for stage in self.stages)
        return f"Program({self.input_shape} -> {self.output_shape}: {kinds})"

    @cached
    def _plan(self) -> Callable[[Array], Array]:
        return planning.plan(self.graph, self.input_shape)

    @cached
    def _peak_bytes(self) -> int:
        """A sample's share of a GPU's memory, where kernels take a whole chunk at once.

        That is its input, a stage's input, that stage's result and a reordered copy, and windows.
        """
        places = chains.walk(self.stages, self.input_shape)
        windows = max((stage.workspace(before) for stage, before in places), default=0)
        return int(4 * self._sample_bytes + self.dtype.itemsize * windows)

    def _chunks(self, count: int, like: Array) -> list[slice]:
        if array_module(like) is not np:
            return tiles(count, self._peak_bytes, like)
        size = self._chunk_bytes
        if count >= _SHARED_SAMPLES and count * self.multiply_adds >= _SHARED_WORK:
            size = min(size, -(-count // 2) * self._sample_bytes)
        return tiles(count, self._sample_bytes, like, size)

    def _settings(self) -> dict[str, Any]:
        names = ("input_shape", "classes", "preprocessing", "report")
        return {"dtype": self.dtype.name, **{name: getattr(self, name) for name in names}}

    def _adopt(self, array: Array) -> Array:
        """An array in this program's type and place, without denormals, which are slow."""
        array = np.ascontiguousarray(to_host(array), self.dtype)
        denormal = (np.abs(array) < np.finfo(self.dtype).tiny) & (array != 0)
        return to_device(array * ~denormal if denormal.any() else array, self.device)


def load(
    path: str | os.PathLike[str], device: str = "cpu", limits: storage.Limits | None = None
) -> Program:
    """Read an artifact. One that is damaged, foreign or over `limits` raises ArtifactError."""
    device, limits = resolve_device(device), limits or storage.Limits()
    tree = storage.read(path, "artifact", limits)
    try:
        if "stages" not in tree:
            raise ValueError("it lacks 'stages'")
        check_size(tree["stages"], limits)
        program = Program(decode(tree.pop("stages")), **tree, device=device)
        places = chains.walk(program.stages, program.input_shape)
        largest = max((stage.workspace(before) for stage, before in places), default=0)
    except storage.ArtifactError as error:
        raise storage.ArtifactError(f"{path} {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise storage.ArtifactError(f"{path} does not describe a valid model: {error}") from error
    needed = max(largest * program.dtype.itemsize, program._sample_bytes)
    if needed > limits.max_bytes:
        raise storage.ArtifactError(
            f"{path} needs {needed:,} bytes to run one sample, over the limit of "
            f"{limits.max_bytes:,}: if you trust it, raise max_bytes in Limits"
        )
    return program
