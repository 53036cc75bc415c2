"""The measurements of `gpu_report.py`. Each runs in a process of its own, so a crash ends only it.

As a program this takes a job's name and its keywords in JSON, and prints its result in JSON.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nplayers.autograd.backend import resolve_device
from nplayers.folding import fold
from nplayers.kernels.cuda import checking
from nplayers.kernels.cuda.launching import REALS
from nplayers.training import Settings, run_experiment

from .gpu_steps import time_fit
from .presets import build_preset, random_images
from .steps import PEER, step_workloads
from .workloads import ArtifactInference, TorchInference, Workload

_LEAST_CALLS = 3


def kernels() -> dict[str, Any]:
    """The first-use check, whatever the cache says: each kernel that fails it, and its seconds."""
    resolve_device("cuda")
    start = time.perf_counter()
    faults = {
        f"{name} in {dtype}": why for dtype in REALS for name, why in checking.faults(dtype).items()
    }
    return {"faults": faults, "seconds": time.perf_counter() - start}


def replay(model: str, batch_size: int, steps: int) -> dict[str, Any]:
    """A step of `fit` both ways. A replay that fails its checks raises."""
    return {
        way: time_fit(model, batch_size, steps, replay=way == "replay")
        for way in ("replay", "tape")
    }


def step(model: str, batch_size: int, seconds: float, peer: bool) -> dict[str, Any]:
    """A training step's milliseconds, and its first loss."""
    sides = step_workloads(model, ["numpy"], batch_size, "cuda")
    return _timed(sides[PEER if peer else "numpy"], seconds)


def inference(model: str, batch_size: int, seconds: float, peer: bool) -> dict[str, Any]:
    """A batch's milliseconds, folded or else layer by layer in PyTorch, and the first logit."""
    network, shape = build_preset(model)
    batch: dict[str, Any] = {"inputs": random_images(batch_size, shape), "device": "cuda"}
    if peer:
        state = network.state_dict()
        return _timed(TorchInference(config=network.config(), state=state, **batch), seconds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.h5")
        fold(network.to("cuda"), shape).save(path)
        return _timed(ArtifactInference(path=path, **batch), seconds)


def training(model: str, data: str) -> dict[str, Any]:
    """The metrics of a whole run of the preset's recipe on CIFAR-10."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings.from_recipe(model, dataset="cifar10", data=data)
        return run_experiment(settings, Path(folder, "run"), device="cuda", progress=False)


def install_mock() -> None:
    """Let the tests' mock be CuPy."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
    from tests.support import mock_cupy

    sys.modules.update(mock_cupy.MODULES)


def _timed(workload: Workload, seconds: float) -> dict[str, Any]:
    workload.import_library()
    call = workload.prepare()
    first = float(workload.to_host(call()).flat[0])  # It compiles the kernels, too.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return {"ms": 1e3 * statistics.median(times), "first": first}


def _main(arguments: Sequence[str]) -> None:
    name, keywords, *flags = arguments
    if "--mock" in flags:
        install_mock()
    jobs: dict[str, Any] = {
        job.__name__: job for job in (kernels, replay, step, inference, training)
    }
    print(json.dumps(jobs[name](**json.loads(keywords))))


if __name__ == "__main__":
    _main(sys.argv[1:])
