"""A graph of primitives that runs, saves and loads: the artifact."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from nplayers.datasets.dataset import check_single
from nplayers.datasets.tables.frames import frame_rows, is_frame
from nplayers.files import printable
from nplayers.kernels import engine
from nplayers.kernels.threads import TILE_BYTES, map_tiles, serial_blas, tiles
from nplayers.reports import plain_table
from nplayers.runtime.graph import Graph, Skip, as_stages, as_stored, chain, cut
from nplayers.runtime.primitive import Join, Place, Stages, as_floats, as_shape, cached, check_batch
from nplayers.runtime.quantized import Int8Weights, integer_values, is_quantized, keeping_nan
from nplayers.runtime.respro import Block, Collapsed, SplitBlock
from nplayers.runtime.sharing import Pool

from . import hdf5, latency, predicting
from .encoding import check_size, decode, encode, format_version, upgrade
from .info import LOGITS, ModelInfo, kind_of_outputs
from .inputs import check_scale
from .precision import float32_problem

TARGETS = ("numpy", "c", "microcontroller", "gpu")
"""Where a program may run. It can have a form for each."""

# A batch with this many samples and multiply-adds runs as two chunks even if it fits in one:
# threads that each take a whole pass wait for each other less than ones that share every kernel.
_SHARED_SAMPLES, _SHARED_WORK = 64, 1 << 24


class Program:
    """A folded model, from `fold` or `load`. Call it on a batch; several threads may at once.

    Attributes:
        graph: The primitives that run on its device, as one flat `Graph`.
        stages: The same as a chain, whose branches are inside a `Skip` or a `Graph`.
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
        stages: Graph | Stages,
        input_shape: Sequence[int],
        dtype: Any = np.float32,
        classes: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
        report: dict[str, Any] | None = None,
        device: str = "cpu",
        forms: Mapping[str, Graph | Stages] | None = None,
    ) -> None:
        self.dtype, self.device = np.dtype(dtype), resolve_device(device)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"a program computes in float32 or float64, not {self.dtype}")
        given = _as_graph(stages)
        self.input_shape = as_shape(input_shape, "input_shape")
        self.output_shape = given.output_shape(self.input_shape)
        flat = Graph.of([given])
        integer_values(flat)
        if self.dtype != np.float32 and is_quantized(flat, self.input_shape):
            raise ValueError("a quantized program takes and gives float32, not float64")
        pool, forms = Pool(), {"numpy": flat} | self._checked(forms or {}, flat)
        # Each form on the host, by its targets. Those that are not here take NumPy's.
        self._forms = {
            name: as_stored(_adopted(form, self.dtype, pool), self.input_shape)
            for name, form in forms.items()
        }
        self.graph = self._form("numpy" if self.device == "cpu" else "gpu")
        if self.device != "cpu":
            self.graph = self.graph.map_arrays(
                lambda a: to_device(a, self.device) if a.dtype.kind == "f" else a
            )
        report = dict(report or {})
        self._recorded = _record(report, classes, preprocessing, self.output_shape)
        self.report = _report_with(report, self._recorded, self.output_shape)

    @cached
    def stages(self) -> Stages:
        return tuple(cut(self.graph, self.input_shape))

    @property
    def classes(self) -> list[str] | None:
        return self._recorded.classes or None

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        return self._recorded.preprocessing

    @cached
    def trained_on(self) -> ModelInfo:
        if self._recorded.outputs is not None or self._recorded.task == "regression":
            return self._recorded
        kind = kind_of_outputs(self.graph, self.input_shape)
        return dataclasses.replace(self._recorded, outputs=kind)

    @cached
    def multiply_adds(self) -> int:
        """The arithmetic for one sample."""
        return self.graph.total_multiply_adds(self.input_shape)

    def __call__(self, inputs: Any) -> Array:
        """The outputs for a batch of uint8 pixels or other numbers, on the batch's own device."""
        if engine.follows_backward():  # A program's numbers do not depend on what ran before it.
            with engine.not_training():
                return self(inputs)
        batch = inputs
        if type(batch) is not np.ndarray and array_module(batch) is np:
            if not isinstance(batch, tuple) or {*map(np.shape, batch)} != {self.input_shape}:
                check_single(batch, "the model was given")
            by_name = is_frame(batch) and self._recorded.columns
            batch = np.asarray(frame_rows(batch, self.preprocessing) if by_name else batch)
        check_batch(batch, self.input_shape)
        check_scale(batch, self._recorded)
        if self._compiled is not None and type(batch) is np.ndarray:
            return self._compiled(batch)
        home = device_of(batch)
        if self._compiled is not None:
            return to_device(self._compiled(to_host(batch)), home)
        if len(batch) == 1 and home == self.device == "cpu" and engine.library() is None:
            with serial_blas:
                return self._run_one(as_floats(batch, self.dtype)).copy()
        out = array_module(batch).empty((len(batch), *self.output_shape), self.dtype)
        like = out if home == self.device else to_device(out[:0], self.device)
        on_numpy = self.device == "cpu" and engine.library() is None

        def work(chunk: slice) -> None:
            x = as_floats(to_device(batch[chunk], self.device), self.dtype)
            run = self._run_few if on_numpy and len(x) <= latency.FEW_SAMPLES else self._running.run
            out[chunk] = to_device(run(x), home)

        map_tiles(work, self._chunks(len(batch), like), like)
        return out

    def tuned_for(self, target: str) -> Program:
        """The form that `fold` chose for "numpy", "c", "microcontroller" or "gpu", by itself.

        Forms differ in which ReSPro blocks are collapsed, and in how Q is laid out. `compile`,
        `to`, `quantize` and the exports each take theirs, so this is for viewing or saving one.
        """
        if target not in TARGETS:
            raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
        return self._like(self._form(target), forms=None) if len(self._forms) > 1 else self

    def compile(self) -> Program:
        """The same program, run on the CPU by the C that `export.to_c` writes, in float32.

        That is built for this machine once, and then loaded from the cache. Without GCC or Clang,
        BuildError says what to install.
        """
        check_float32(self, "c")
        compiled = Compiled(self._form("c"), self.input_shape, self._recorded.takes_pixels)
        if self.dtype == np.float32 and self.device == "cpu":  # Its arrays serve as they are.
            program = object.__new__(Program)
            vars(program).update(vars(self), report=dict(self.report))
        else:
            program = self._like(self._form("numpy"), dtype=np.float32, device="cpu")
        program._compiled = compiled
        return program

    def predict(self, inputs: Any) -> list[Any]:
        """For each sample a `Prediction`, of names and probabilities; or a regression's value.

        `inputs` is a file or a folder, a PIL image, an image's bytes, a data frame, an array of one
        sample or of several, or a list of these. Images, tables and sounds are prepared as they
        were in training. A model of windows answers for each one in a long recording.
        """
        return predicting.predict(self, inputs)

    def to(self, device: str) -> Program:
        """The same program on another device."""
        return self._like(self._form("numpy"), device=device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact, atomically. It holds only what inference needs."""
        info = self._recorded.shipped()
        pool = Pool()
        forms = {n: encode(cut(form, self.input_shape), pool) for n, form in self._forms.items()}
        stages = forms.pop("numpy")
        tree = {
            "dtype": self.dtype.name,
            "input_shape": self.input_shape,
            "classes": info.classes if (len(info.classes),) == self.output_shape else None,
            "preprocessing": info.preprocessing,
            "report": _report_with(self.report, info, self.output_shape),
            "stages": stages,
        }
        tree |= {"forms": forms} if forms else {}
        hdf5.write(path, "artifact", tree, format_version(stages, forms))

    def summary(self) -> str:
        """A table of the stages, with their sizes and cost, and what folding dropped."""
        rows = _rows(chain(self.stages).placed_inner(self.input_shape))
        table = plain_table([("stage", "output", "bytes", "multiply-adds"), *rows])
        lines = [f"input {self.input_shape}, {self.dtype}", table]
        before = self.report.get("multiply_adds")
        unfolded = f", {before:,} before folding" if isinstance(before, int) else ""
        lines.append(f"multiply-adds per sample: {self.multiply_adds:,}{unfolded}")
        lines += self.block_notes()
        for stage, _ in self.graph.walk(self.input_shape):
            if remark := stage.remark():
                lines.append(remark)
        if self.classes is not None:
            lines.append(f"{len(self.classes)} classes: {', '.join(self.classes)}")
        if "fallback" in self.report:
            lines.append(str(self.report["fallback"]))
        return "\n".join(line if line is table else printable(line) for line in lines)

    def block_notes(self) -> list[str]:
        """A line for each ReSPro block: whether it collapsed and with what gain, or why not."""
        records = self.report.get("blocks")
        if isinstance(records, list) and "quantization" not in self.report:
            return [str(each.get("note")) for each in records if isinstance(each, dict)]
        # A quantized program is another form than the notes are of, and older files have none.
        steps = (getattr(node.primitive, "layer", node.primitive) for node in self.graph.nodes)
        blocks = (each for each in steps if isinstance(each, Block | Collapsed | SplitBlock))
        kept = "did not collapse; nplayers fold --strategy collapse forces it"
        return [
            f"block {number} {kept if isinstance(block, Block) else 'collapsed into M and Q'}"
            for number, block in enumerate(blocks, 1)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        # For worker processes. A fresh graph holds none of the closures that running prepares.
        forms = {name: form.map_arrays(to_host) for name, form in self._forms.items()}
        graph, build = forms.pop("numpy"), functools.partial(self._like, forms=forms)
        return (build, (graph,)) if self._compiled is None else (Program.compile, (build(graph),))

    def __repr__(self) -> str:
        kinds = ", ".join(stage.kind for stage in self.stages)
        return f"Program({self.input_shape} -> {self.output_shape}: {kinds})"

    @property
    def _like(self) -> Callable[..., Program]:
        """The constructor, with all but the graph filled in as they are here."""
        names = "input_shape", "dtype", "classes", "preprocessing", "report", "device"
        forms = {name: form for name, form in self._forms.items() if name != "numpy"}
        return functools.partial(Program, forms=forms, **{n: getattr(self, n) for n in names})

    def _form(self, target: str) -> Graph:
        return self._forms.get(target, self._forms["numpy"])

    def _checked(self, forms: Mapping[str, Graph | Stages], own: Graph) -> dict[str, Graph]:
        """Other targets' forms as flat graphs."""
        found = {name: Graph.of([_as_graph(form)]) for name, form in forms.items()}
        for name, form in found.items():
            if name not in TARGETS[1:]:
                raise ValueError(f"a form is for {', '.join(TARGETS[1:])}, not for {name!r}")
            if form.output_shape(self.input_shape) != self.output_shape:
                raise ValueError(f"the form for {name} does not give shape {self.output_shape}")
            integer_values(form)
            if is_quantized(form, self.input_shape) != is_quantized(own, self.input_shape):
                raise ValueError(f"only one of the program and its form for {name} is quantized")
        return found

    @cached
    def _running(self) -> Graph:
        return keeping_nan(self.graph)

    @cached
    def _run_one(self) -> Callable[[Array], Array]:
        return latency.for_one_sample(self._running, self.input_shape)

    @cached
    def _run_few(self) -> Callable[[Array], Array]:
        return latency.for_few_samples(self._running, self.input_shape)

    @cached
    def _sample_bytes(self) -> int:
        """The most that one sample's values take within a stage."""
        return int(self.dtype.itemsize * _live_numbers(self.stages, self.input_shape))

    @cached
    def _workspace_bytes(self) -> int:
        """The largest array that a kernel makes for one sample."""
        return int(self.dtype.itemsize * _workspace_numbers(self.graph, self.input_shape))

    @cached
    def _chunk_bytes(self) -> int:
        """A chunk stays in the cache from node to node, but must be worth reading the weights."""
        weights = (
            a.nbytes for stage, _ in self.graph.walk(self.input_shape) for a in stage.arrays()
        )
        return max(TILE_BYTES, 2 * max(weights, default=0))

    def _chunks(self, count: int, like: Array) -> list[slice]:
        if array_module(like) is not np:
            # A GPU's kernels take a whole chunk at once. So it holds the input, a stage's input,
            # that stage's result and a reordered copy, and windows.
            return tiles(count, 4 * self._sample_bytes + self._workspace_bytes, like)
        size = self._chunk_bytes
        if count >= _SHARED_SAMPLES and count * self.multiply_adds >= _SHARED_WORK:
            size = min(size, -(-count // 2) * self._sample_bytes)
        return tiles(count, self._sample_bytes, like, size)


def load(
    path: str | os.PathLike[str], device: str = "cpu", limits: hdf5.Limits | None = None
) -> Program:
    """Read an artifact. One that is damaged, foreign or over `limits` raises ArtifactError."""
    resolve_device(device)  # A missing GPU is no fault of the file.
    limits = limits or hdf5.Limits()
    tree = hdf5.read(path, "artifact", limits)
    try:
        if "stages" not in tree:
            raise ValueError("it lacks 'stages'")
        tree, pool = upgrade(tree), Pool()
        forms = dict(tree.pop("forms", {}))
        check_size([tree["stages"], *forms.values()], limits)
        forms = {name: decode(form, pool) for name, form in forms.items()}
        program = Program(decode(tree.pop("stages"), pool), **tree, device=device, forms=forms)
        others = [each for each in program._forms.values() if each is not program.graph]
        own = program._sample_bytes, program._workspace_bytes  # Kept for the first call.
        needed = max(*own, *(_largest_bytes(each, program) for each in others))
    except hdf5.ArtifactError as error:
        raise hdf5.ArtifactError(f"{path} {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise hdf5.ArtifactError(f"{path} does not describe a valid model: {error}") from error
    if needed > limits.max_bytes:
        raise hdf5.ArtifactError(
            f"{path} needs {needed:,} bytes to run one sample, over the limit of "
            f"{limits.max_bytes:,}: if you trust it, raise max_bytes in Limits"
        )
    return program


def _largest_bytes(form: Graph, program: Program) -> int:
    """What one sample needs at once, in a form of `program`."""
    shape = program.input_shape
    numbers = max(_live_numbers(cut(form, shape), shape), _workspace_numbers(form, shape))
    return int(program.dtype.itemsize * numbers)


def _live_numbers(stages: Stages, shape: Shape) -> int:
    places = chain(stages).placed_inner(shape)
    return max([math.prod(shape), *(stage.live(before) for stage, before in places)])


def _workspace_numbers(graph: Graph, shape: Shape) -> int:
    return max((stage.workspace(before) for stage, before in graph.walk(shape)), default=0)


def _as_graph(stages: Graph | Stages) -> Graph:
    return stages if isinstance(stages, Graph) else chain(as_stages(stages))


def check_program(program: object) -> None:
    """Refuse a model that has not been folded."""
    if not isinstance(program, Program):
        raise TypeError(f"expected a program, not {type(program).__name__}: call fold on it first")


def check_float32(program: Program, target: str = "numpy") -> None:
    """Refuse a float64 program, unless samples show that float32 gives its results on a target."""
    if program.dtype == np.float32:
        return
    if (verdict := program.report.get("float32_agrees")) is not None:  # From `fold`'s real samples.
        problem = None if verdict else "float32 gives other outputs on its samples"
    else:
        problem = float32_problem(program._form(target), program.input_shape, program.trained_on)
    if problem:
        raise ValueError(
            f"C and ONNX compute in float32, but this program is float64, and {problem}. Subtract "
            "any large offset from the inputs beforehand, and fold model.to(dtype='float32'). "
            "Program(program.stages, program.input_shape) rounds this one as it is"
        )


def _adopted(graph: Graph, dtype: np.dtype[Any], pool: Pool) -> Graph:
    """`graph` in a type and on the host, without denormals, which are slow.

    Equal weights become one array, and equal layers one primitive.
    """

    def adopt(array: Array) -> Array:
        if array.dtype.kind != "f":
            return pool.array(np.ascontiguousarray(array))
        array = np.ascontiguousarray(to_host(array), dtype)
        denormal = (np.abs(array) < np.finfo(dtype).tiny) & (array != 0)
        return pool.array(array * ~denormal if denormal.any() else array)

    return pool.primitive(graph.map_arrays(adopt))


def _record(
    report: dict[str, Any],
    classes: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
    output_shape: Shape,
) -> ModelInfo:
    """The record in a report, with the classes and the preprocessing that were given beside it."""
    stored = ModelInfo.from_json(report.get("trained_on"))
    # Numbers are no names, but two of them say that a single output scores a class.
    is_binary = len(stored.classes) == 2 and math.prod(output_shape) == 1
    known = stored.classes if stored.names or is_binary else []
    info = dataclasses.replace(
        stored,
        classes=known if classes is None else [str(name) for name in classes],
        preprocessing=stored.preprocessing if preprocessing is None else dict(preprocessing),
    )
    info.check_names(output_shape)
    return info


def _report_with(report: dict[str, Any], info: ModelInfo, output_shape: Shape) -> dict[str, Any]:
    """`report` with the record in it, unless a file's other keys say it all."""
    is_plain = not info.classes or (len(info.classes),) == output_shape
    if is_plain and "trained_on" not in report:
        return report
    outputs = {} if info.outputs in (None, LOGITS) else {"outputs": info.outputs}
    return report | {"trained_on": info.to_json()} | outputs


def _rows(places: Sequence[Place], indent: str = "") -> Iterator[tuple[str, ...]]:
    """Each primitive's output, size and arithmetic. Those inside another are indented."""
    for stage, before in places:
        size = sum(array.nbytes for array in stage.arrays())
        if isinstance(stage, Int8Weights):
            ((kind, output, _, work),) = _rows([(stage.layer, before)], indent)
            size = sum(array.nbytes for array in (*stage.layer.arrays(), *stage.scales))
            size -= 3 * sum(array.size for array in stage.integers.values())
            yield f"{kind}, int8 weights", output, f"{size:,}", work
            continue
        cost = stage.multiply_adds(before)
        yield indent + stage.kind, str(stage.output_shape(before)), f"{size:,}", f"{cost:,}"
        if isinstance(stage, Graph) and not isinstance(stage, Skip):
            yield from _node_rows(stage, before, indent + "  ")
        else:
            yield from _rows(stage.placed_inner(before), indent + "  ")


def _node_rows(graph: Graph, shape: Shape, indent: str) -> Iterator[tuple[str, ...]]:
    """Each node as `value = kind(inputs)`. The joins' cost stands in the graph's own row."""
    shapes = graph.shapes(shape)
    for value, (primitive, inputs) in enumerate(graph.nodes, 1):
        size = sum(array.nbytes for array in primitive.arrays())
        rows: list[tuple[str, ...]] = [("", str(shapes[value]), f"{size:,}" if size else "", "")]
        if not isinstance(primitive, Join):
            rows = list(_rows([(primitive, shapes[inputs[0]])], indent))
        yield f"{indent}{value} = {primitive.kind}({', '.join(map(str, inputs))})", *rows[0][1:]
        yield from rows[1:]
