"""One network's training step on each side. To profile one, with `scripts/benchmarks` on the path:

step = step_workloads("pooled-cnn:width=2")["c"].prepare()
"""

import contextlib
import importlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from nplayers import kernels
from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.training import fit
from nplayers.training.report import Progress

from .presets import build_preset, random_images
from .workloads import Call, NplayersStep, TorchStep, Workload

ENGINES = ("c", "numpy")
FIT = "fit"
"""Our side that is `fit` itself, and so replays. The engines' sides are loops on the tape."""
PEER, JAX = "PyTorch", "JAX"

# Short steps are timed in runs of about this long, so that work which comes only now and then
# counts, and so that JAX may start a step while the last is running.
_RUN_SECONDS = 0.01
_STEPS_PER_EPOCH = 2000


class _TimeIsUp(Exception):
    pass


@dataclass(kw_only=True)
class FitStep(NplayersStep):
    """A whole step of `fit`, with the gathering of its batch. Each turn is a new call of `fit`."""

    def prepare(self) -> Call:
        kernels.set_engine("c")
        kernels.set_num_threads(self.threads or kernels.get_num_threads())
        model, size = self.model(), len(self.labels)
        once = Dataset(self.inputs, self.labels)
        many = once.subset(np.arange(size * _STEPS_PER_EPOCH) % size)

        # Neither run reaches its last epoch, where `fit` would refuse a deep, untrained network.
        def train(data: Dataset = once, max_steps: int | None = 1) -> Array:
            options: dict[str, Any] = {"batch_size": size, "progress": False, "replay": True}
            history = fit(model, data, epochs=1_000_000, max_steps=max_steps, **options)
            return np.array(history.step_losses[0])

        self._train_long = lambda: train(many, None)
        return train

    def time(self, call: Call, seconds: float) -> list[float]:
        """The first step, which records, is left out."""
        ends: list[float] = []

        def advance(progress: Progress) -> None:
            ends.append(time.perf_counter())
            if ends[-1] - ends[0] > seconds:
                raise _TimeIsUp

        with mock.patch.object(Progress, "advance", advance), contextlib.suppress(_TimeIsUp):
            self._train_long()
        run = min(len(ends) - 1, max(1, round(_RUN_SECONDS / np.median(np.diff(ends)))))
        return [(last - first) / run for first, last in itertools.pairwise(ends[::run])]


@dataclass(kw_only=True)
class JaxStep(Workload):
    """Forward, cross-entropy, backward and Adam under `jax.jit`, on a batch that is in place."""

    config: dict[str, Any]
    state: dict[str, Array]
    labels: Array

    def import_library(self) -> None:
        importlib.import_module("jax")

    def prepare(self) -> Call:
        from . import jax_peer

        return jax_peer.training_step(self.config, self.state, self.inputs, self.labels)

    def time(self, call: Call, seconds: float) -> list[float]:
        (once,) = super().time(lambda: call().block_until_ready(), 0)
        run = max(1, round(_RUN_SECONDS / once))
        times = super().time(lambda: [call() for _ in range(run)][-1].block_until_ready(), seconds)
        return [each / run for each in times]

    def release(self) -> None:
        """Nothing to do: JAX's arrays go with the step."""


def step_workloads(
    spec: str,
    engines: Sequence[str] = ENGINES,
    batch_size: int = 64,
    device: str = "cpu",
    threads: int | None = None,
    peer: str = PEER,
) -> dict[str, Workload]:
    """The step on each of our `engines` or in `FIT`, and in the peer, from the same weights."""
    model, shape = build_preset(spec)
    (classes,) = model.output_shape(shape)
    step: dict[str, Any] = {
        "config": model.config(),
        "state": model.state_dict(),
        "inputs": random_images(batch_size, shape),
        "labels": np.arange(batch_size) % classes,
        "device": device,
        "threads": threads,
    }
    ours = {
        name: (FitStep if name == FIT else NplayersStep)(engine=name, **step) for name in engines
    }
    return {**ours, peer: (JaxStep if peer == JAX else TorchStep)(**step)}
