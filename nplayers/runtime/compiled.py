"""A program's C, built for this machine and loaded."""

import _ctypes
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.buffers import aligned
from nplayers.kernels.threads import map_threads
from nplayers.native import building
from nplayers.native.pointers import ALIGNED_IN_C_ORDER, pointer_to

from . import chains, codegen
from .inputs import as_floats
from .primitive import Stages

# The multiply-adds in one call of C: enough to be worth waking a thread, and few enough that the
# threads finish together and Ctrl-C is soon seen.
_CALL_WORK = 1 << 24
_FLOAT = np.dtype(np.float32)

_BATCH = """
const isize workspace_bytes = {workspace};

void run_batch(int count, const float *input, float *output, void *workspace)
{{
    for (isize n = 0; n < count; n++)
        run_sample(input + n * {inputs}, output + n * {outputs}, workspace);
}}
"""


class Compiled:
    """Runs batches through the source that `export.to_c` writes. Any thread may call."""

    def __init__(self, stages: Stages, input_shape: Shape) -> None:
        self._input_shape, self._output_shape = input_shape, chains.shapes(stages, input_shape)[-1]
        inputs, outputs = (int(np.prod(each)) for each in (input_shape, self._output_shape))

        def source() -> Iterator[str]:
            planned = codegen.generate(stages, input_shape)
            yield from planned.text("run_sample")
            yield _BATCH.format(workspace=planned.workspace_bytes, inputs=inputs, outputs=outputs)

        identity = codegen.fingerprint(stages, input_shape) + _BATCH
        library = building.load("model", identity, source)
        if os.name == "posix":  # The library holds the weights, so it should go with the program.
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self._workspace_bytes = ctypes.c_ssize_t.in_dll(library, "workspace_bytes").value
        self._run = library.run_batch
        self._run.restype = None
        self._at_once = max(_CALL_WORK // (chains.multiply_adds(stages, input_shape) + inputs), 1)
        self._local = threading.local()

    def __call__(self, batch: Array) -> Array:
        """The outputs for a batch on the host, of uint8 pixels or other numbers."""
        count, step = len(batch), self._at_once
        if count > step:
            parts = [batch[first : first + step] for first in range(0, count, step)]
            return np.concatenate(map_threads(self, parts))
        # One sample may take 20 µs, so what follows makes as few calls as it can.
        if batch.shape[1:] != self._input_shape:
            raise ValueError(f"expected samples of {self._input_shape}, not {batch.shape[1:]}")
        x = batch if batch.dtype is _FLOAT else as_floats(batch, _FLOAT)
        if x.flags.num & ALIGNED_IN_C_ORDER != ALIGNED_IN_C_ORDER:
            x = x.copy()
        out, own = np.empty((count, *self._output_shape), _FLOAT), self._local.__dict__
        if not own:
            own["workspace"] = pointer_to(aligned(self._workspace_bytes))
        self._run(count, pointer_to(x), pointer_to(out), own["workspace"])
        return out
