"""Finds this process's rank and world size in a distributed job."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.errors import OptionError, check_count

# Slurm gives its batch, extern and interactive steps IDs of at least this value.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


class RankInfo(NamedTuple):
    rank: int
    world_size: int


# A trainer sets this when several of its ranks need the same batches, as in tensor parallelism.
_data_parallel_override: RankInfo | None = None


def set_data_parallel_rank(rank_info: RankInfo | None) -> None:
    """Overrides the detected data-parallel rank of this process. None removes the override."""
    global _data_parallel_override
    _data_parallel_override = rank_info


def dataloader_worker() -> RankInfo | None:
    """Returns the worker number and count if this is a torch `DataLoader` worker, or else None."""
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data and torch_data.get_worker_info()
    return RankInfo(worker.id, worker.num_workers) if worker else None


@dataclass(frozen=True)
class RankResolver:
    """Combines a loader's `rank` and `world_size` arguments with the detected job.

    A loader is often created before the process group exists, so it calls `refreshed` at each use.
    """

    rank: int | None
    world_size: int | None
    job: RankInfo | None = None  # The detected data-parallel rank and world size.
    process_rank: int = 0  # The rank among all the processes of the job.
    created_in_worker: bool = field(default_factory=lambda: dataloader_worker() is not None)

    @classmethod
    def from_arguments(
        cls, rank: int | None, world_size: int | None, process_group: Any
    ) -> RankResolver:
        if process_group is not None:
            if rank is not None or world_size is not None:
                raise OptionError("Pass process_group, or rank and world_size, but not both.")
            return cls(*_rank_in_group(process_group), created_in_worker=False)
        return cls(0 if world_size == 1 and rank is None else rank, world_size)

    def refreshed(self) -> RankResolver:
        """Detects the job again."""
        explicit = self.rank is not None and self.world_size is not None
        # A spawned `DataLoader` worker has no process group, so it keeps what its parent found.
        if (self.job or explicit) and dataloader_worker() and not _torch_job():
            return self
        job = find_job()
        return replace(self, job=_data_parallel_rank(job), process_rank=job.rank) if job else self

    @property
    def rank_info(self) -> RankInfo:
        """The rank and world size by which the loader divides the data."""
        rank, world_size = self.rank, self.world_size
        explicit = rank is not None and world_size is not None
        if not explicit and self.job is None and (rank or world_size is not None):
            raise OptionError("No distributed job was found, so pass both rank and world_size.")
        job = self.job or RankInfo(0, 1)
        rank = check_count("rank", job.rank if rank is None else rank, 0)
        world_size = check_count("world_size", job.world_size if world_size is None else world_size)
        if rank >= world_size:
            raise OptionError(f"rank must be below world_size={world_size}, not {rank}.")
        worker = dataloader_worker()
        if worker is None or (explicit and self.created_in_worker):
            return RankInfo(rank, world_size)
        # Each `DataLoader` worker counts as a rank. Otherwise all would yield the same batches.
        return RankInfo(rank + worker.rank * world_size, world_size * worker.world_size)


def _rank_in_group(group: Any) -> RankInfo:
    if hasattr(group, "get_group") and group.ndim == 1:
        group = group.get_group()
    if not (hasattr(group, "rank") and hasattr(group, "size")):
        raise OptionError(
            "process_group must be a torch process group or a one-dimensional device mesh that "
            f"holds this process and the others that need different data, not {group!r}."
        )
    return RankInfo(group.rank(), group.size())


def _data_parallel_rank(job: RankInfo) -> RankInfo:
    """Counts ranks that split one model by tensor or context parallelism as a single rank."""
    if _data_parallel_override:
        return _data_parallel_override
    state_class = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    state = getattr(state_class, "_shared_state", {})
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    if mesh is None:
        return job
    # Accelerate makes these the innermost dimensions, so such ranks are neighbours.
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    group_size = sizes.get("tp", 1) * sizes.get("cp", 1)
    return RankInfo(job.rank // group_size, job.world_size // group_size)


def find_job() -> RankInfo | None:
    """Returns this process's global rank, without importing a framework or contacting a peer."""
    if job := _torch_job():
        return job
    if jax := distributed_jax():
        return RankInfo(jax.process_index(), jax.process_count())
    # The launcher nearest to the process comes first: torchrun may itself run under srun.
    return (
        _from_env("RANK", "WORLD_SIZE")
        or _from_lightning_env()
        or _from_env("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _from_env("PMI_RANK", "PMI_SIZE")
        or _from_slurm_env()
    )


def _torch_job() -> RankInfo | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return RankInfo(distributed.get_rank(), distributed.get_world_size())
    return None


def distributed_jax() -> Any:
    """Returns the `jax` module if `jax.distributed.initialize` has been called."""
    jax = sys.modules.get("jax")
    if is_initialized := getattr(getattr(jax, "distributed", None), "is_initialized", None):
        return jax if is_initialized() else None
    # An old JAX, such as 0.4.35, has no public way to ask.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return None if getattr(state, "client", None) is None else jax


def env_int(name: str) -> int | None:
    """Returns the integer in an environment variable, or None if it is unset or empty."""
    text = os.environ.get(name, "")
    try:
        return int(text) if text else None
    except ValueError:
        raise OptionError(f"The variable {name} must be a whole number, not {text!r}.") from None


def _from_env(rank_name: str, size_name: str) -> RankInfo | None:
    if size_name not in os.environ:
        return None
    rank, size = env_int(rank_name), env_int(size_name)
    return None if rank is None or rank < 0 or not size else RankInfo(rank, size)


def _from_lightning_env() -> RankInfo | None:
    """Reads the rank under Lightning's launcher, which sets no RANK.

    This works only on the first node, where LOCAL_RANK is the global rank.
    """
    rank_info = _from_env("LOCAL_RANK", "WORLD_SIZE")
    node_rank = rank_info and env_int("NODE_RANK")
    if node_rank and dataloader_worker():
        raise OptionError(
            "This DataLoader worker cannot detect its rank. Create the loader outside the worker."
        )
    return rank_info if node_rank == 0 else None


def _from_slurm_env() -> RankInfo | None:
    """Reads the rank under `srun`, but not in a batch script or a shell, which has no peers."""
    if "SLURM_PTY_PORT" in os.environ or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return None
    if not 0 <= (env_int("SLURM_STEP_ID") or 0) < _FIRST_SPECIAL_SLURM_STEP:
        return None
    return _from_env("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
