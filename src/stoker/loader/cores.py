"""Works out this process's share of the machine's cores, which is the default number of threads."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from stoker.loader.ranks import dataloader_worker, env_int, find_job

_PROC_CGROUP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC = Path("/proc")
_RANK_VARIABLE = re.compile(rb"(RANK|LOCAL_RANK|OMPI_COMM_WORLD_RANK|PMI_RANK|SLURM_PROCID)=")


def default_threads() -> int:
    """Divides the usable cores among the ranks on this machine and their `DataLoader` workers."""
    own_cores = _affinity(0)
    # The launcher may have pinned this rank to its share of the cores. The total is therefore taken
    # from the launcher, so that the share is not divided a second time.
    machine_cores = min(
        [_slurm_step_cores() or len(own_cores | _affinity(_launcher_pid())), *_cgroup_quotas()]
    )
    worker = dataloader_worker()
    return max(
        1,
        min(len(own_cores), machine_cores // local_ranks()) // (worker.world_size if worker else 1),
    )


def _slurm_step_cores() -> int:
    """Counts the cores of all ranks that `srun` started on this machine, or 0 if unknown."""
    job = find_job()
    if job is None or env_int("SLURM_STEP_NUM_TASKS") != job.world_size:
        return 0
    if "mask_cpu" not in os.environ.get("SLURM_CPU_BIND_TYPE", ""):
        return 0
    # There is a mask for each task, or one that all of them share.
    cores = 0
    for mask in re.findall(r"0x[0-9a-f]+", os.environ.get("SLURM_CPU_BIND_LIST", "").lower()):
        cores |= int(mask, 16)
    return cores.bit_count()


def _launcher_pid() -> int:
    """Returns the nearest ancestor process whose rank variables differ from this one's.

    This skips a wrapper script or `uv run`, which is pinned to the same cores as the rank itself.
    """
    pid = os.getppid()
    with suppress(OSError):
        own_variables = _rank_variables("self")
        while own_variables and pid > 1 and _rank_variables(pid) == own_variables:
            # In `stat`, the parent's ID is the second field after the name in parentheses.
            pid = int((_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def _rank_variables(pid: int | str) -> set[bytes]:
    entries = (_PROC / f"{pid}/environ").read_bytes().split(b"\0")
    return set(filter(_RANK_VARIABLE.match, entries))


def _affinity(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()


def _cgroup_quotas() -> Iterator[int]:
    """Yields the CPU limits, in cores, of this process's control groups and their ancestors."""
    for line in _PROC_CGROUP.read_text().splitlines() if _PROC_CGROUP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (
            _CGROUP_ROOT / controllers / ancestor for ancestor in (group, *group.parents)
        ):
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))


def local_ranks() -> int:
    """Returns the number of ranks that share this machine."""
    job = find_job()
    if count := env_int("LOCAL_WORLD_SIZE"):
        return count
    if job is None:
        return 1
    if count := env_int("OMPI_COMM_WORLD_LOCAL_SIZE") or env_int("MPI_LOCALNRANKS"):
        return count
    if env_int("SLURM_STEP_NUM_TASKS") == job.world_size:
        # "4(x2),3" means four tasks on each of two nodes and three on the next.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        if (node := env_int("SLURM_NODEID") or 0) < len(counts):
            return counts[node]
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return job.world_size
    torch = sys.modules.get("torch")
    return min(job.world_size, torch.cuda.device_count() or 1) if torch else 1
