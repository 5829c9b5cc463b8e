"""How many threads to run."""

import os
from functools import cache

import psutil
from loky import cpu_count

from senet_gluon.environment.launcher import RANK_VARIABLES, count_local_slurm_tasks, get_distributed_info


def count_usable_cores() -> int:
    """The cores available to this process, given its affinity, its CPU quota and the other local ranks."""
    cores, local_size = (
        int(cpu_count()),
        get_distributed_info().local_size,
    )  # loky reads the affinity and both kinds of cgroup
    if local_size == 1:
        return cores
    # Ranks that mpiexec starts inside one Slurm task inherit that task's value, and must share it.
    if (per_task := os.environ.get("SLURM_CPUS_PER_TASK")) and count_local_slurm_tasks() == local_size:
        return min(cores, int(per_task))
    own = _get_affinity(psutil.Process())
    is_bound, has_quota = own < _get_launcher_affinity(), cores < len(own)
    # A launcher that binds ranks to cores has divided them already. A quota is shared in any case.
    return cores if is_bound and not has_quota else max(1, cores // local_size)


def _get_affinity(process: psutil.Process) -> set[int]:
    return set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count()))


@cache
def _get_launcher_affinity() -> set[int]:
    """The affinity of the nearest ancestor process that isn't this rank's wrapper script."""
    mine = [os.environ.get(name) for name in RANK_VARIABLES]
    for parent in psutil.Process().parents():
        try:
            if [parent.environ().get(name) for name in RANK_VARIABLES] != mine:
                return _get_affinity(parent)
        except psutil.AccessDenied:  # a cluster's daemon
            return _get_affinity(parent)
    return set()


def get_thread_count() -> int:
    """The user's OMP_NUM_THREADS, else every usable core."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(chosen)) if chosen.isdigit() else count_usable_cores()
