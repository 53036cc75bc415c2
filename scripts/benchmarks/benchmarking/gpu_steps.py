"""The steps of `fit` on a GPU, or on the null device, where only the host's work is left.

As a program this takes the keywords of `on_null_device` in JSON, and prints its result in JSON. It
imports nothing else of the benchmarks, so that it also runs on an earlier release of nplayers.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import nplayers as nl
from nplayers.training import loop

# They compile, record and check.
_FIRST_STEPS = 5


def time_fit(
    model: str,
    batch_size: int,
    steps: int,
    each_step: Callable[[], None] = lambda: None,
    **options: Any,
) -> dict[str, Any]:
    """A step's median CPU time on the host and its mean wall time in ms, with Adam.

    `fit` waits for the device only once in 25 steps, so the wall time needs many more than that.
    """
    nl.manual_seed(0)
    network, preset = nl.models.build(model).to("cuda"), nl.models.PRESETS[model]
    pixels = np.random.default_rng(0).integers(256, size=(batch_size, *preset.input_shape))
    once = nl.datasets.Dataset(pixels.astype(np.uint8), np.arange(batch_size) % preset.num_classes)
    data = once.subset(np.arange(batch_size * (_FIRST_STEPS + steps + 1)) % batch_size)
    clocks: list[tuple[float, float]] = []

    def advance(progress: object) -> None:
        clocks.append((time.process_time(), time.perf_counter()))
        each_step()

    # It pauses, since a finished run's outputs are examined, and the null device's are all zeros.
    options |= {"epochs": 2, "max_steps": len(data) // batch_size}
    with mock.patch.object(loop.Progress, "advance", advance):
        history = nl.fit(network, data, batch_size=batch_size, progress=False, **options)
    host, wall = 1e3 * np.diff(clocks[_FIRST_STEPS:], axis=0).T
    found = {"host_ms": statistics.median(host), "ms": statistics.fmean(wall)}
    return found | {
        "replayed": getattr(history, "replayed_steps", 0),
        "loss": history.step_losses[-1],
    }


def on_null_device(**keywords: Any) -> dict[str, Any]:
    """As `time_fit`, with the usual number of calls to the device in a step."""
    sys.path.append(str(Path(__file__).resolve().parents[3]))
    from tests.support import null_device

    null_device.install(compiles=False)
    counts: list[int] = []

    def count() -> None:
        counts.append(len(null_device.device.calls))
        null_device.device.reset()

    with mock.patch("nplayers.autograd.backend._try_kernels"):  # Earlier releases always try some.
        return time_fit(each_step=count, **keywords) | {"calls": statistics.mode(counts)}


if __name__ == "__main__":
    print(json.dumps(on_null_device(**json.loads(sys.argv[1]))))
