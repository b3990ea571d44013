"""This process's share of its machine's cores."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from stoker.loader.ranks import data_worker, find_job, variable

_GROUPS = Path("/proc/self/cgroup")
_LIMITS = Path("/sys/fs/cgroup")
_PROCESSES = Path("/proc")
_RANK_VARIABLE = re.compile(rb"(RANK|LOCAL_RANK|OMPI_COMM_WORLD_RANK|PMI_RANK|SLURM_PROCID)=")


def default_threads() -> int:
    own = _allowed(0)
    # A rank that its launcher pinned to some cores already has its share of the launcher's.
    machine = min([_step_cores() or len(own | _allowed(_launcher())), *_quotas()])
    worker = data_worker()
    return max(1, min(len(own), machine // local_ranks()) // (worker.world_size if worker else 1))


def _step_cores() -> int:
    """The cores of all the ranks that `srun` started on this machine, or 0 if it does not say."""
    job = find_job()
    if job is None or variable("SLURM_STEP_NUM_TASKS") != job.world_size:
        return 0
    if "mask_cpu" not in os.environ.get("SLURM_CPU_BIND_TYPE", ""):
        return 0
    # There is a mask for each task, or one that all of them share.
    cores = 0
    for mask in re.findall(r"0x[0-9a-f]+", os.environ.get("SLURM_CPU_BIND_LIST", "").lower()):
        cores |= int(mask, 16)
    return cores.bit_count()


def _launcher() -> int:
    """The nearest ancestor that was not started as this rank.

    A wrapper script or `uv run` in between is pinned to the same cores as the rank itself.
    """
    pid = os.getppid()
    with suppress(OSError):
        own = _rank_variables("self")
        while own and pid > 1 and _rank_variables(pid) == own:
            pid = int((_PROCESSES / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def _rank_variables(pid: int | str) -> set[bytes]:
    entries = (_PROCESSES / f"{pid}/environ").read_bytes().split(b"\0")
    return set(filter(_RANK_VARIABLE.match, entries))


def _allowed(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()


def _quotas() -> Iterator[int]:
    """The CPU limits, in cores, of this process's control groups and those above them."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (_LIMITS / controllers / above for above in (group, *group.parents)):
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))


def local_ranks() -> int:
    """How many ranks share this machine."""
    job = find_job()
    if count := variable("LOCAL_WORLD_SIZE"):
        return count
    if job is None:
        return 1
    if count := variable("OMPI_COMM_WORLD_LOCAL_SIZE") or variable("MPI_LOCALNRANKS"):
        return count
    if variable("SLURM_STEP_NUM_TASKS") == job.world_size:
        # "4(x2),3" is four tasks on each of two nodes and three on the next.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        if (node := variable("SLURM_NODEID") or 0) < len(counts):
            return counts[node]
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return job.world_size
    torch = sys.modules.get("torch")
    return min(job.world_size, torch.cuda.device_count() or 1) if torch else 1
