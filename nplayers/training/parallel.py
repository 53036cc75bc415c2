"""Data-parallel training: the processes that share each batch, and what passes between them."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, array_module, device_of, to_device, to_host
from nplayers.extras import require
from nplayers.kernels import get_num_threads

_Value = TypeVar("_Value")

# Set by the launchers of MPICH and its relatives, of Open MPI, and by Slurm's srun.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Set by the mpiexec of MPICH and its relatives and of Open MPI, and not by srun.
_MPIEXEC_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE")
# A mistake on the command line stops every rank. The others give rank 0 this long to report it
# and end the job, so that it is printed once; a failure of their own is reported this much later.
_GRACE_SECONDS = 2.0


class Group:
    """The processes of an mpi4py communicator, or without one, this process alone.

    `rank` counts from 0 to `size` − 1, and `local_rank` likewise among the ranks on this machine.
    `threads` is this rank's share of the machine's cores. Every rank must make the same calls.
    """

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.rank, self.size, self.local_rank, self.threads = 0, 1, 0, get_num_threads()
        if communicator is not None:
            self.rank, self.size = communicator.rank, communicator.size
            machine = communicator.Split_type(require("mpi4py.MPI", "mpi").COMM_TYPE_SHARED)
            cores = set().union(*machine.allgather(_cores()))
            self.local_rank = machine.rank
            self.threads = max(1, min(self.threads, len(cores) // machine.size))
            machine.Free()

    def broadcast(self, value: _Value) -> _Value:
        """Rank 0's `value`, on every rank."""
        if self.size > 1:
            value = self._communicator.bcast(value)
        return value

    def ranks_unlike_first(self, value: object) -> list[int]:
        """The ranks whose `value` is not rank 0's."""
        values = self._communicator.allgather(value) if self.size > 1 else [value]
        return [rank for rank, each in enumerate(values) if each != values[0]]

    def sum(self, array: Array) -> Array:
        """The sum of every rank's `array`, on the array's device."""
        if self.size == 1:
            return array
        # Through the host, since few builds of MPI can read a GPU's memory.
        own = np.asarray(to_host(array), order="C")
        total = np.empty_like(own)
        self._communicator.Allreduce(own, total)
        return to_device(total, device_of(array))

    def sum_each(self, arrays: Sequence[Array]) -> list[Array]:
        """The `sum` of each array, all sent in one flat buffer of the first one's dtype."""
        xp, dtype = array_module(arrays[0]), arrays[0].dtype
        flat = self.sum(xp.concatenate([a.astype(dtype, copy=False).ravel() for a in arrays]))
        ends = np.cumsum([array.size for array in arrays]).tolist()
        return [
            flat[end - a.size : end].reshape(a.shape) for a, end in zip(arrays, ends, strict=True)
        ]

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Let rank 0 run the block before the others do, so that only it downloads and decodes."""
        if self.rank > 0:
            self._communicator.Barrier()
        yield
        if self.rank == 0 and self.size > 1:
            self._communicator.Barrier()

    def select_gpu(self) -> None:
        """Make this rank's GPU the current one: a machine's ranks take its GPUs in turn."""
        if self.size > 1:
            runtime = require("cupy", "cuda12").cuda.runtime
            runtime.setDevice(self.local_rank % runtime.getDeviceCount())


@contextmanager
def mpi_group() -> Iterator[Group]:
    """The processes that mpiexec started with this one; without mpiexec, this one alone.

    If an exception leaves the block on any rank, the whole job is aborted when that process exits.
    The other ranks would otherwise wait for it for ever.
    """
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)
    if launched == 1 or _is_typed_into_slurms_shell():
        yield Group()
        return
    try:
        world = require("mpi4py.MPI", "mpi").COMM_WORLD
    except RuntimeError as error:
        raise ImportError("mpi4py found no MPI library: install one (pip install mpich)") from error
    if world.size != launched:
        raise ValueError(
            f"{launched} processes were started, but MPI sees {world.size}: use the mpiexec of "
            "the MPI library that mpi4py loads"
        )
    try:
        yield Group(world)
    except BaseException as error:
        require("mpi4py.run", "mpi").set_abort_status(error)
        if world.rank > 0:
            time.sleep(_GRACE_SECONDS)
        raise


def _is_typed_into_slurms_shell() -> bool:
    """`srun -n 4 --pty bash` sets the variables of four tasks, but its commands run only once."""
    if "SLURM_PTY_PORT" not in os.environ or any(map(os.environ.get, _MPIEXEC_VARIABLES)):
        return False
    try:
        # The tasks of a second srun, from that shell, inherit its variables but not its terminal.
        Path("/dev/tty").open("rb").close()
    except OSError:
        return False
    return os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
