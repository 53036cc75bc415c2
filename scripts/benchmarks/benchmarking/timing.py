"""Time workloads against each other: each side in its own process, taking turns.

Timings wander over seconds, so the sides alternate in short rounds. Idle thread pools spin for a
while after their work, so a side's turn starts only when the last one's threads are asleep.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from nplayers.autograd.backend import Array

from . import memory
from .energy import EnergyMeter
from .workloads import Call, Workload

MEMORY_NOTE = (
    "Memory on a CPU is the process's peak, less what it held once its library was imported. "
    "On a GPU it is the peak of the library's memory pool."
)


@dataclass
class Measurement:
    """What one side did. The lists have an entry for each round."""

    result: Array
    """What the first call returned."""
    seconds: list[float] = field(default_factory=list)
    """The time of a round's median call."""
    joules: list[float] = field(default_factory=list)
    """Energy for each call, where there is a meter."""
    co2_grams: list[float] = field(default_factory=list)
    peak_bytes: float = 0
    """As `MEMORY_NOTE` defines it."""

    @property
    def ms(self) -> float:
        """The median over the rounds, in milliseconds."""
        return 1e3 * statistics.median(self.seconds)

    @property
    def mb(self) -> float:
        """Peak memory in megabytes."""
        return self.peak_bytes / 1e6


def add_timing_arguments(parser: argparse.ArgumentParser, rounds: int, seconds: float) -> None:
    """Add --rounds and --seconds, with these defaults."""
    parser.add_argument("--rounds", type=_rounds, default=rounds, help="turns that each side gets")
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="length of a turn (at least one call)"
    )


def _rounds(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("alternating takes at least 2 rounds")
    return int(text)


def new_process() -> ProcessPoolExecutor:
    """A fresh interpreter that runs what it is given, one function at a time."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Sides:
    """A process for each side's name, kept between comparisons so that it imports only once."""

    def __init__(self, rounds: int, seconds: float, meter: EnergyMeter | None = None) -> None:
        self.rounds, self.seconds, self.meter = rounds, seconds, meter
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            process.shutdown()

    def compare(self, workloads: Mapping[str, Workload]) -> dict[str, Measurement]:
        """Warm each workload up with one call, then time them in alternating rounds."""
        for name in workloads.keys() - self._processes.keys():
            self._processes[name] = new_process()
        _wait_until_idle()
        measurements = {
            name: Measurement(self._run(name, _begin, workload))
            for name, workload in workloads.items()
        }
        for _ in range(self.rounds):
            for name, measurement in measurements.items():
                self._take_turn(name, measurement)
        for name, measurement in measurements.items():
            measurement.peak_bytes = self._run(name, _end)
        return measurements

    def _take_turn(self, name: str, measurement: Measurement) -> None:
        if self.meter:
            self.meter.start()
        times = self._run(name, _time_calls, self.seconds)
        if self.meter:
            joules, co2_grams = self.meter.stop()
            measurement.joules.append(joules / len(times))
            measurement.co2_grams.append(co2_grams / len(times))
        measurement.seconds.append(statistics.median(times))
        self._run(name, _wait_until_idle)

    def _run(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._processes[name].submit(function, *arguments).result()


class _Side:
    """What a side's process keeps between the functions below, which run there."""

    library_bytes: float | None = None
    workload: Workload
    call: Call


_side = _Side()


def _begin(workload: Workload) -> Array:
    if _side.library_bytes is None:
        workload.import_library()
        _side.library_bytes = memory.resident() - workload.inputs.nbytes
    _side.workload, _side.call = workload, workload.prepare()
    result = workload.to_host(_side.call())
    # Loading, compiling and trying algorithms out are not part of the steady peak.
    if workload.device == "cuda":
        workload.release()
    memory.reset_peak()
    _wait_until_idle()
    return result


def _time_calls(seconds: float) -> list[float]:
    return _side.workload.time(_side.call, seconds)


def _end() -> float:
    workload = _side.workload
    on_gpu = workload.device == "cuda"
    peak = workload.gpu_peak() if on_gpu else memory.peak() - (_side.library_bytes or 0)
    del _side.call, _side.workload
    workload.release()
    return peak


def _wait_until_idle(interval: float = 0.01, patience: float = 2.0) -> None:
    """Sleep until the other threads of this process use under a tenth of a core."""
    for _ in range(round(patience / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return
