"""The processes of one training run: a single process, or the ranks of a launcher."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from senet_gluon.data.loaders import Shard
from senet_gluon.environment import get_distributed_info, import_extra, log
from senet_gluon.environment.launcher import TORCHRUN_VARIABLE, choose_mpi_library
from senet_gluon.errors import Interrupted, SenetError


class ProcessGroup:
    """A single process, for which every collective operation is the identity."""

    shard = Shard()

    @property
    def is_main_process(self) -> bool:
        return self.shard.rank == 0

    def sum(self, values: np.ndarray) -> np.ndarray:
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(np.array([float(flag)]))[0])

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Every rank's rows, joined in rank order."""
        return values

    def run_and_broadcast[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its result."""
        return work()

    def wait_for_main_process(self) -> None:
        self.run_and_broadcast(lambda: None)


class _MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        choose_mpi_library()
        self._comm = import_extra("mpi4py.MPI", "mpi").COMM_WORLD
        self.shard = Shard(self._comm.rank, self._comm.size)
        if (
            get_distributed_info().size not in (None, self._comm.size)
            or self._comm.rank != get_distributed_info().rank
        ):
            raise SenetError(
                f"The launcher started {get_distributed_info().size or 'several'} ranks, but mpi4py sees "
                f"{self._comm.size}. Set MPI4PY_LIBMPI to the libmpi that belongs to the launcher."
            )

    def sum(self, values: np.ndarray) -> np.ndarray:
        # Allreduce may round differently on each rank, which would let the weights drift apart.
        total = np.empty_like(values)
        self._comm.Reduce(values, total)
        self._comm.Bcast(total)
        return total

    def gather(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(self._comm.allgather(values))

    def run_and_broadcast[T](self, work: Callable[[], T]) -> T:
        return self._comm.bcast(work() if self.is_main_process else None)


class _TorchProcessGroup(ProcessGroup):
    """The ranks of torchrun. Host arrays go through gloo, and gradients on a GPU through NCCL."""

    def __init__(self) -> None:
        torch = import_extra("torch", "gpu")
        self._distributed = torch.distributed
        if not self._distributed.is_initialized():
            self._distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            )
            atexit.register(self._distributed.destroy_process_group)
        self.shard = Shard(self._distributed.get_rank(), self._distributed.get_world_size())

    def _all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.shard.size
        self._distributed.all_gather_object(values, value)
        return values

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.sum(self._all_gather(values), axis=0)

    def gather(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(self._all_gather(values))

    def run_and_broadcast[T](self, work: Callable[[], T]) -> T:
        return self._all_gather([work()] if self.is_main_process else [])[0][0]


@contextmanager
def initialize_process_group() -> Iterator[ProcessGroup]:
    if get_distributed_info().is_single_process:
        if get_distributed_info().local_size > 1:
            log.warning("This task trains alone. For Slurm's tasks to train together, use srun --mpi=pmi2.")
        yield ProcessGroup()
        return
    if TORCHRUN_VARIABLE in os.environ:
        yield _TorchProcessGroup()
        return
    group = _MpiProcessGroup()
    try:
        yield group
    except (Exception, KeyboardInterrupt) as error:
        # A normal exit would wait for the other ranks, which are waiting for this one.
        import_extra("mpi4py.run", "mpi").set_abort_status(
            128 + error.signal_number if isinstance(error, Interrupted) else 1
        )
        raise
