"""Who this process is in a distributed job."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.errors import OptionError, check_count

# SLURM numbers its batch, extern and interactive steps from here.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


class RankInfo(NamedTuple):
    rank: int
    world_size: int


# What a trainer has said of this process, when several of its ranks need the same batches.
_declared: RankInfo | None = None


def declare(place: RankInfo | None) -> None:
    """Sets this process's place among those that need different data, or withdraws it."""
    global _declared
    _declared = place


def data_worker() -> RankInfo | None:
    """This process among the workers of a torch `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return RankInfo(worker.id, worker.num_workers) if worker else None


@dataclass(frozen=True)
class RankResolver:
    """What the caller said of a loader's rank, and the job that was last seen.

    A loader is often made before its job has a process group, so it keeps asking.
    """

    rank: int | None
    world_size: int | None
    job: RankInfo | None = None  # Among the processes that need different data.
    process_rank: int = 0  # Among all the processes of the job.
    made_in_worker: bool = field(default_factory=lambda: data_worker() is not None)

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, process_group: Any) -> RankResolver:
        if process_group is not None:
            if rank is not None or world_size is not None:
                raise OptionError("Pass process_group, or rank and world_size, but not both.")
            return cls(*_place_in(process_group), made_in_worker=False)
        return cls(0 if world_size == 1 and rank is None else rank, world_size)

    def refreshed(self) -> RankResolver:
        spelled_out = self.rank is not None and self.world_size is not None
        # A spawned worker has no process group, and knows less than the process that it serves.
        if (self.job or spelled_out) and data_worker() and not _torch_job():
            return self
        job = find_job()
        return replace(self, job=_data_parallel(job), process_rank=job.rank) if job else self

    @property
    def place(self) -> RankInfo:
        rank, world_size = self.rank, self.world_size
        spelled_out = rank is not None and world_size is not None
        if not spelled_out and self.job is None and (rank or world_size is not None):
            raise OptionError("No distributed job was found, so pass both rank and world_size.")
        job = self.job or RankInfo(0, 1)
        rank = check_count("rank", job.rank if rank is None else rank, 0)
        world_size = check_count("world_size", job.world_size if world_size is None else world_size)
        if rank >= world_size:
            raise OptionError(f"rank must be below world_size={world_size}, not {rank}.")
        worker = data_worker()
        if worker is None or (spelled_out and self.made_in_worker):
            return RankInfo(rank, world_size)
        # Every worker has a copy of the loader, and they would all give the same batches.
        return RankInfo(rank + worker.rank * world_size, world_size * worker.world_size)


def _place_in(group: Any) -> RankInfo:
    if hasattr(group, "get_group") and group.ndim == 1:
        group = group.get_group()
    if not (hasattr(group, "rank") and hasattr(group, "size")):
        raise OptionError(
            "process_group must be a torch process group or a one-dimensional device mesh that "
            f"holds this process and the others that need different data, not {group!r}."
        )
    return RankInfo(group.rank(), group.size())


def _data_parallel(job: RankInfo) -> RankInfo:
    """Ranks that split one model by tensor or context parallelism count as one."""
    if _declared:
        return _declared
    accelerate = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    state = getattr(accelerate, "_shared_state", {})
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    if mesh is None:
        return job
    # Accelerate makes these the innermost dimensions, so such ranks are neighbours.
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    alike = sizes.get("tp", 1) * sizes.get("cp", 1)
    return RankInfo(job.rank // alike, job.world_size // alike)


def find_job() -> RankInfo | None:
    """This process among all those of its job. It starts no framework and talks to no one."""
    if job := _torch_job():
        return job
    if jax := distributed_jax():
        return RankInfo(jax.process_index(), jax.process_count())
    # The launcher nearest to the process comes first: torchrun may itself run under srun.
    return (
        _launched("RANK", "WORLD_SIZE")
        or _by_lightning()
        or _launched("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _launched("PMI_RANK", "PMI_SIZE")
        or _by_srun()
    )


def _torch_job() -> RankInfo | None:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return RankInfo(torch.get_rank(), torch.get_world_size())
    return None


def distributed_jax() -> Any:
    """The `jax` module, if `jax.distributed.initialize` has been called."""
    jax = sys.modules.get("jax")
    if is_initialized := getattr(getattr(jax, "distributed", None), "is_initialized", None):
        return jax if is_initialized() else None
    # An old JAX, such as 0.4.35, has no public way to ask.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return None if getattr(state, "client", None) is None else jax


def variable(name: str) -> int | None:
    """The number in one of a launcher's variables."""
    text = os.environ.get(name, "")
    try:
        return int(text) if text else None
    except ValueError:
        raise OptionError(f"The variable {name} must be a whole number, not {text!r}.") from None


def _launched(rank_name: str, size_name: str) -> RankInfo | None:
    if size_name not in os.environ:
        return None
    rank, size = variable(rank_name), variable(size_name)
    return None if rank is None or rank < 0 or not size else RankInfo(rank, size)


def _by_lightning() -> RankInfo | None:
    """Lightning's own launcher sets no RANK, so only its first machine can tell by variables."""
    place = _launched("LOCAL_RANK", "WORLD_SIZE")
    node = place and variable("NODE_RANK")
    if node and data_worker():
        raise OptionError(
            "This DataLoader worker cannot tell its rank. Make the loader outside it."
        )
    return place if node == 0 else None


def _by_srun() -> RankInfo | None:
    """A batch script or an interactive shell has an allocation's variables, but is one process."""
    if "SLURM_PTY_PORT" in os.environ or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return None
    if not 0 <= (variable("SLURM_STEP_ID") or 0) < _SLURM_SPECIAL_STEPS:
        return None
    return _launched("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
