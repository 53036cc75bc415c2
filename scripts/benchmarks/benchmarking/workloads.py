"""What each side of a comparison runs.

A workload is plain data, made in the script and sent to the process that runs it. It imports its
library only there, so that no process holds another side's threads or memory.
"""

import importlib
import itertools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nplayers import kernels
from nplayers.artifact import load
from nplayers.autograd.backend import Array, resolve_device, to_device, to_host
from nplayers.autograd.optim import Adam
from nplayers.layers import Module, cross_entropy, from_config, training_step

Call = Callable[[], Any]


@dataclass(kw_only=True)
class Workload(ABC):
    """One call to be timed, on a float32 batch that is already on the device."""

    inputs: Array
    device: str = "cpu"
    threads: int | None = None

    @abstractmethod
    def import_library(self) -> None:
        """Import and set up the library, whose own memory is not the workload's."""

    @abstractmethod
    def prepare(self) -> Call:
        """Build the model. The call returns its logits or its loss, when the device is done."""

    def time(self, call: Call, seconds: float) -> list[float]:
        """The time of each call, for about `seconds`."""
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline or not times:
            call()
            times.append(time.perf_counter() - start)
        return times

    def to_host(self, result: Any) -> Array:
        """The call's result as a NumPy array."""
        return to_host(result)

    @abstractmethod
    def release(self) -> None:
        """Hand back the memory that the library has cached."""

    def gpu_peak(self) -> int:
        """The most bytes taken from the GPU since `release`."""
        raise NotImplementedError(f"{type(self).__name__} does not run on a GPU")


@dataclass(kw_only=True)
class _Nplayers(Workload):
    def import_library(self) -> None:
        os.environ["CUPY_TF32"] = "0"
        resolve_device(self.device)

    def release(self) -> None:
        kernels.release_buffers()
        if self.device == "cuda":
            self._cupy().get_default_memory_pool().free_all_blocks()

    def gpu_peak(self) -> int:
        return int(self._cupy().get_default_memory_pool().total_bytes())

    def _finished(self, result: Array) -> Array:
        if self.device == "cuda":
            self._cupy().cuda.runtime.deviceSynchronize()
        return result

    def _cupy(self) -> Any:
        return importlib.import_module("cupy")


@dataclass(kw_only=True)
class ArtifactInference(_Nplayers):
    """A folded model, run from its file."""

    path: Path
    compiled: bool = False

    def prepare(self) -> Call:
        kernels.set_num_threads(self.threads or kernels.get_num_threads())
        program = load(self.path, device=self.device)
        program = program.compile() if self.compiled else program
        inputs = to_device(self.inputs, self.device)
        return lambda: self._finished(program(inputs))


@dataclass(kw_only=True)
class NplayersStep(_Nplayers):
    """Forward, cross-entropy, backward and an Adam step, in a loop of one's own."""

    config: dict[str, Any]
    state: dict[str, Array]
    labels: Array
    engine: str = "numpy"

    def model(self) -> Module:
        """The network, with its weights."""
        model = from_config(self.config)
        model.load_state_dict(self.state)
        return model

    def prepare(self) -> Call:
        kernels.set_engine(self.engine)
        kernels.set_num_threads(self.threads or kernels.get_num_threads())
        model = self.model()
        optimizer = Adam(model.to(self.device).train().parameters())
        inputs, steps = to_device(self.inputs, self.device), itertools.count()

        def step() -> Array:
            optimizer.zero_grad()
            with training_step(0, next(steps)):
                loss = cross_entropy(model(inputs), self.labels)
                loss.backward()
            optimizer.step()
            return self._finished(loss.data)

        return step


@dataclass(kw_only=True)
class _Torch(Workload):
    config: dict[str, Any]
    state: dict[str, Array]

    def import_library(self) -> None:
        import torch

        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    def to_host(self, result: Any) -> Array:
        return result.detach().cpu().numpy()

    def release(self) -> None:
        import torch

        if self.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def gpu_peak(self) -> int:
        import torch

        return torch.cuda.max_memory_reserved()

    def _finished(self, result: Any) -> Any:
        if self.device == "cuda":
            importlib.import_module("torch").cuda.synchronize()
        return result

    def _model_and_inputs(self) -> tuple[Any, Any]:
        import torch

        from . import torch_peer

        inputs = torch.tensor(self.inputs, device=self.device)
        model = torch_peer.build(self.config, self.state).to(self.device)
        return model, inputs.contiguous(memory_format=torch.channels_last)


@dataclass(kw_only=True)
class TorchInference(_Torch):
    """A model run layer by layer in PyTorch."""

    def prepare(self) -> Call:
        import torch

        model, inputs = self._model_and_inputs()
        model.eval()
        return torch.inference_mode()(lambda: self._finished(model(inputs)))


@dataclass(kw_only=True)
class TorchStep(_Torch):
    """Forward, cross-entropy, backward and a fused Adam step, in PyTorch."""

    labels: Array

    def import_library(self) -> None:
        super().import_library()
        # The first optimiser would import it, and its memory would count against the model.
        importlib.import_module("torch._dynamo")

    def prepare(self) -> Call:
        import torch

        torch.set_num_threads(self.threads or kernels.get_num_threads())
        model, inputs = self._model_and_inputs()
        labels = torch.tensor(self.labels, device=self.device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def step() -> Any:
            optimizer.zero_grad()
            loss: Any = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            return self._finished(loss)

        return step


@dataclass(kw_only=True)
class OnnxInference(Workload):
    """A network in ONNX Runtime on the CPU, with all its graph optimisations."""

    graph: bytes = field(repr=False)

    def import_library(self) -> None:
        importlib.import_module("onnxruntime").disable_telemetry_events()

    def prepare(self) -> Call:
        onnxruntime = importlib.import_module("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = self.threads or 0
        session = onnxruntime.InferenceSession(self.graph, options, ["CPUExecutionProvider"])
        feed = {session.get_inputs()[0].name: self.inputs}
        return lambda: session.run(None, feed)[0]

    def release(self) -> None:
        """Nothing to do: a session's arena goes with the session."""
