"""A program's C, built for this machine and loaded."""

import _ctypes
import ctypes
import math
import sys
import threading
import weakref

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.kernels.buffers import aligned
from nplayers.kernels.embedding import checked_indices
from nplayers.kernels.threads import free_threads, map_threads
from nplayers.native import building
from nplayers.native.geometry import parts, round_up
from nplayers.native.pointers import ALIGNED_IN_C_ORDER, pointer_to
from nplayers.runtime import Graph
from nplayers.runtime.embedding import lookups
from nplayers.runtime.primitive import as_floats

from .source import fingerprint, generate

# The multiply-adds in one call of C: enough to be worth waking a thread, and few enough that the
# threads finish together and Ctrl-C is soon seen.
_CALL_WORK = 1 << 24
# Less work than this is done before a second thread has woken.
_SHARED_WORK = 1 << 23
_FLOAT = np.dtype(np.float32)

if sys.platform == "win32":
    _unload = _ctypes.FreeLibrary
else:
    _unload = _ctypes.dlclose


class Compiled:
    """Runs batches through the calls that `export.to_c` writes. Any thread may call."""

    def __init__(self, graph: Graph, input_shape: Shape, takes_pixels: bool = False) -> None:
        self._input_shape, self._output_shape = input_shape, graph.output_shape(input_shape)
        library = building.load(
            "model",
            fingerprint(graph, input_shape, takes_pixels),
            lambda: generate(graph, input_shape, takes_pixels=takes_pixels).batch_text(),
        )
        # The library holds the weights, so it should go with the program.
        weakref.finalize(self, _unload, library._handle).atexit = False
        self._workspace_bytes = ctypes.c_ssize_t.in_dll(library, "workspace_bytes").value
        self._run = library.run_batch
        self._run.restype = None
        work = graph.total_multiply_adds(input_shape) + math.prod(input_shape)
        group = ctypes.c_ssize_t.in_dll(library, "group_samples").value
        self._group, self._at_once = group, round_up(parts(_CALL_WORK, work), group)
        self._least_shared = max(_SHARED_WORK // work, 2)
        self._local = threading.local()
        # C gives NaN for an index out of range. In Python that is an error.
        self._lookups = [
            (Graph.pruned(graph.nodes, value).map_arrays(to_host), rows)
            for value, rows in lookups(graph)
        ]

    def __call__(self, batch: Array) -> Array:
        """The outputs for a batch on the host, of uint8 pixels or other numbers."""
        count = len(batch)
        if count >= self._least_shared and (step := self._step(count)) < count:
            chunks = [batch[first : first + step] for first in range(0, count, step)]
            return np.concatenate(map_threads(self._call, chunks))
        return self._call(batch)

    def _step(self, count: int) -> int:
        """The samples in one call, such that each thread gets as many calls as the others."""
        calls = round_up(parts(count, self._at_once), free_threads())
        return round_up(parts(count, calls), self._group)

    def _call(self, batch: Array) -> Array:
        # One sample may take 20 µs, so what follows makes as few calls as it can.
        if batch.shape[1:] != self._input_shape:
            raise ValueError(f"expected samples of {self._input_shape}, not {batch.shape[1:]}")
        x = batch if batch.dtype is _FLOAT else as_floats(batch, _FLOAT)
        for indices, rows in self._lookups:
            checked_indices(indices.run(x), rows)
        if x.flags.num & ALIGNED_IN_C_ORDER != ALIGNED_IN_C_ORDER:
            x = x.copy()
        out, own = np.empty((len(x), *self._output_shape), _FLOAT), self._local.__dict__
        if not own:
            own["workspace"] = pointer_to(aligned(self._workspace_bytes))
        self._run(len(x), pointer_to(x), pointer_to(out), own["workspace"])
        return out
