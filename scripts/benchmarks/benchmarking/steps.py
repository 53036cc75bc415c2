"""One network's training step on each side. To profile one, with `scripts/benchmarks` on the path:

step = step_workloads("pooled-cnn:width=2")["c"].prepare()
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .presets import build_preset, random_images
from .workloads import NplayersStep, TorchStep, Workload

ENGINES = ("c", "numpy")
PEER = "PyTorch"


def step_workloads(
    spec: str,
    engines: Sequence[str] = ENGINES,
    batch_size: int = 64,
    device: str = "cpu",
    threads: int | None = None,
) -> dict[str, Workload]:
    """The step on each of our `engines` and in the `PEER`, from the same weights and batch."""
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
    ours = {engine: NplayersStep(engine=engine, **step) for engine in engines}
    return {**ours, PEER: TorchStep(**step)}
