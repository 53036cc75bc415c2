"""A program's C, built for this machine and loaded."""

import ctypes
import threading
from collections.abc import Iterator

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.buffers import aligned
from nplayers.kernels.threads import map_threads
from nplayers.native import building

from . import chains, codegen
from .inputs import as_floats
from .primitive import Stages

# The multiply-adds in one call of C: enough to be worth waking a thread, and few enough that the
# threads finish together and Ctrl-C is soon seen.
_CALL_WORK = 1 << 24

_BATCH = """
const isize workspace_bytes = {workspace};

void run_batch(isize count, const float *input, float *output, void *workspace)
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
        self._workspace_bytes = ctypes.c_ssize_t.in_dll(library, "workspace_bytes").value
        self._run = library.run_batch
        self._run.argtypes = ctypes.c_ssize_t, *[ctypes.c_void_p] * 3
        self._run.restype = None
        self._at_once = max(_CALL_WORK // (chains.multiply_adds(stages, input_shape) + inputs), 1)
        self._local = threading.local()

    def __call__(self, batch: Array) -> Array:
        """The outputs for a batch on the host, of uint8 pixels or other numbers."""
        if batch.shape[1:] != self._input_shape:
            raise ValueError(f"expected samples of {self._input_shape}, not {batch.shape[1:]}")
        out, step = np.empty((len(batch), *self._output_shape), np.float32), self._at_once
        if len(batch) <= step:
            self._run_part(batch, out)
        else:
            parts = [slice(first, first + step) for first in range(0, len(batch), step)]
            map_threads(lambda part: self._run_part(batch[part], out[part]), parts)
        return out

    def _run_part(self, batch: Array, out: Array) -> None:
        x = as_floats(batch, np.float32)
        if not (x.flags.c_contiguous and x.flags.aligned):
            x = x.copy()
        self._run(len(x), x.ctypes.data, out.ctypes.data, self._workspace())

    def _workspace(self) -> int:
        """The address of this thread's own."""
        local = self._local
        if not hasattr(local, "address"):
            local.memory = aligned(self._workspace_bytes)
            local.address = local.memory.ctypes.data
        return int(local.address)
