"""The rank and world size, from the variables of an MPI launcher or Slurm."""

import os
import re
from dataclasses import dataclass

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"


@dataclass(frozen=True)
class DistributedInfo:
    """This process's rank among the processes of one launch."""

    rank: int = 0
    size: int | None = 1  # PMIx alone doesn't say, and MPI must be asked
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_single_process(self) -> bool:
        return self.size == 1


def get_distributed_info() -> DistributedInfo:
    """Read the variables of torchrun, Open MPI, MPICH, Intel MPI, PMIx and Slurm, the most specific first."""
    if TORCHRUN_VARIABLE in os.environ:
        return DistributedInfo(
            *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )
    size = _read_integer("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    if size is None:
        # Tasks that Slurm started with no MPI plugin can't find each other, and are jobs of their own.
        size = _read_integer("SLURM_STEP_NUM_TASKS") if "PMIX_RANK" in os.environ else 1
    return DistributedInfo(
        rank=0 if size == 1 else _read_integer(*RANK_VARIABLES) or 0,
        size=size,
        local_rank=_read_integer("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID") or 0,
        local_size=_read_integer("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
        or count_local_slurm_tasks(),
    )


def _read_integer(*variables: str) -> int | None:
    return next((int(os.environ[name]) for name in variables if name in os.environ), None)


def count_local_slurm_tasks() -> int:
    """Slurm writes the counts of three nodes as "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    return counts[min(_read_integer("SLURM_NODEID") or 0, len(counts) - 1)] if counts else 1


def choose_mpi_library() -> None:
    """mpi4py prefers the `mpich` wheel, which Open MPI's launcher can't talk to."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")
