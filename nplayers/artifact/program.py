"""A chain of primitives that runs, saves and loads: the artifact."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    device_of,
    resolve_device,
    to_device,
    to_host,
)
from nplayers.codegen.compiled import Compiled
from nplayers.files import printable
from nplayers.kernels import engine
from nplayers.kernels.threads import TILE_BYTES, map_tiles, serial_blas, tiles
from nplayers.reports import plain_table
from nplayers.runtime import chains
from nplayers.runtime.chains import as_stages
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Join, Place, Stages, as_floats, as_shape, cached

from . import hdf5, latency, predicting
from .encoding import check_size, decode, encode, format_version
from .info import LOGITS, ModelInfo, kind_of_outputs
from .precision import check_float32
from .predicting import check_scale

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
        trained_on: What it takes and gives: see `ModelInfo`.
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
        self.report = dict(report or {})
        self._info = self._described(classes, preprocessing)
        self.report = self._report(self._info)

        places = list(chains.walk(self.stages, self.input_shape))
        live = max(math.prod(self.input_shape), chains.live(self.stages, self.input_shape))
        self._sample_bytes = self.dtype.itemsize * live
        # A chunk stays in the cache from stage to stage, but must be worth reading the weights.
        weights = (array.nbytes for stage, _ in places for array in stage.arrays())
        self._chunk_bytes = max(TILE_BYTES, 2 * max(weights, default=0))

    @property
    def classes(self) -> list[str] | None:
        return self._info.classes or None

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        return self._info.preprocessing

    @cached
    def trained_on(self) -> ModelInfo:
        if self._info.outputs is not None or self._info.task == "regression":
            return self._info
        kind = kind_of_outputs(self.graph, self.input_shape)
        return dataclasses.replace(self._info, outputs=kind)

    def __call__(self, inputs: Any) -> Array:
        """The outputs for a batch of uint8 pixels or other numbers, on the batch's own device."""
        as_it_is = type(inputs) is np.ndarray or array_module(inputs) is not np
        batch = inputs if as_it_is else np.asarray(inputs)
        if batch.shape[1:] != self.input_shape or not batch.ndim:
            wanted = ", ".join(map(str, ("N", *self.input_shape)))
            raise ValueError(f"the model got shape {batch.shape}, but expects ({wanted})")
        check_scale(batch, self._info)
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
        check_float32(self)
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
        """Write the artifact, atomically. It holds only what inference needs."""
        stages = encode([stage.map_arrays(to_host) for stage in self.stages])
        tree = self._settings(self._info.shipped()) | {"stages": stages}
        hdf5.write(path, "artifact", tree, format_version(stages))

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
        if "fallback" in self.report:
            lines.append(str(self.report["fallback"]))
        return "\n".join(line if line is table else printable(line) for line in lines)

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
        return latency.plan(self.graph, self.input_shape)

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

    def _described(
        self, classes: Sequence[str] | None, preprocessing: dict[str, Any] | None
    ) -> ModelInfo:
        """The record in the report, completed by the other arguments."""
        stored = ModelInfo.from_json(self.report.get("trained_on"))
        # Numbers are no names, but two of them say that a single output scores a class.
        is_binary = len(stored.classes) == 2 and math.prod(self.output_shape) == 1
        known = stored.classes if stored.names or is_binary else []
        info = dataclasses.replace(
            stored,
            classes=known if classes is None else [str(name) for name in classes],
            preprocessing=stored.preprocessing if preprocessing is None else dict(preprocessing),
            outputs=stored.outputs or self.report.get("outputs"),
        )
        if info.classes and not info.names_fit(self.output_shape):
            raise ValueError(
                f"{len(info.classes)} class names do not fit outputs of shape {self.output_shape}"
            )
        return info

    def _report(self, info: ModelInfo) -> dict[str, Any]:
        """The report with `info` in it, unless the file's other keys say it all."""
        is_plain = not info.classes or (len(info.classes),) == self.output_shape
        if is_plain and "trained_on" not in self.report:
            return self.report
        outputs = {} if info.outputs in (None, LOGITS) else {"outputs": info.outputs}
        return self.report | {"trained_on": info.to_json()} | outputs

    def _settings(self, info: ModelInfo | None = None) -> dict[str, Any]:
        """The arguments but the stages and the device, as a file holds them."""
        info = info or self._info
        return {
            "dtype": self.dtype.name,
            "input_shape": self.input_shape,
            "classes": info.classes if (len(info.classes),) == self.output_shape else None,
            "preprocessing": info.preprocessing,
            "report": self._report(info),
        }

    def _adopt(self, array: Array) -> Array:
        """An array in this program's type and place, without denormals, which are slow."""
        array = np.ascontiguousarray(to_host(array), self.dtype)
        denormal = (np.abs(array) < np.finfo(self.dtype).tiny) & (array != 0)
        return to_device(array * ~denormal if denormal.any() else array, self.device)


def load(
    path: str | os.PathLike[str], device: str = "cpu", limits: hdf5.Limits | None = None
) -> Program:
    """Read an artifact. One that is damaged, foreign or over `limits` raises ArtifactError."""
    device, limits = resolve_device(device), limits or hdf5.Limits()
    tree = hdf5.read(path, "artifact", limits)
    try:
        if "stages" not in tree:
            raise ValueError("it lacks 'stages'")
        check_size(tree["stages"], limits)
        program = Program(decode(tree.pop("stages")), **tree, device=device)
        places = chains.walk(program.stages, program.input_shape)
        largest = max((stage.workspace(before) for stage, before in places), default=0)
    except hdf5.ArtifactError as error:
        raise hdf5.ArtifactError(f"{path} {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise hdf5.ArtifactError(f"{path} does not describe a valid model: {error}") from error
    needed = max(largest * program.dtype.itemsize, program._sample_bytes)
    if needed > limits.max_bytes:
        raise hdf5.ArtifactError(
            f"{path} needs {needed:,} bytes to run one sample, over the limit of "
            f"{limits.max_bytes:,}: if you trust it, raise max_bytes in Limits"
        )
    return program


def stage_table(stages: Stages, shape: Shape) -> str:
    """Each primitive's output, size and arithmetic. Those inside another are indented."""
    heading = "stage", "output", "bytes", "multiply-adds"
    return plain_table([heading, *_rows(chains.placed(stages, shape))])


def _rows(places: Sequence[Place], indent: str = "") -> Iterator[tuple[str, ...]]:
    for stage, before in places:
        size = sum(array.nbytes for array in stage.arrays())
        cost = stage.multiply_adds(before)
        yield indent + stage.kind, str(stage.output_shape(before)), f"{size:,}", f"{cost:,}"
        if isinstance(stage, Graph):
            yield from _node_rows(stage, before, indent + "  ")
        else:
            yield from _rows(stage.placed_inner(before), indent + "  ")


def _node_rows(graph: Graph, shape: Shape, indent: str) -> Iterator[tuple[str, ...]]:
    """Each node as `value = kind(inputs)`. The joins' cost stands in the graph's own row."""
    shapes = graph.shapes(shape)
    for value, (primitive, inputs) in enumerate(graph.nodes, 1):
        rows: list[tuple[str, ...]] = [("", str(shapes[value]), "", "")]
        if not isinstance(primitive, Join):
            rows = list(_rows([(primitive, shapes[inputs[0]])], indent))
        yield f"{indent}{value} = {primitive.kind}({', '.join(map(str, inputs))})", *rows[0][1:]
        yield from rows[1:]
