"""Where batches are made. Every executor gives the same bytes."""

from __future__ import annotations

import pkgutil
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stoker.columns import nbytes
from stoker.errors import check_choice
from stoker.loader.builder import BatchBuilder, RawBatch, Task
from stoker.loader.executors.threads import Pool
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer
from stoker.runtime import Runtime


@dataclass
class Result:
    made: list[RawBatch | Exception]
    seconds: float
    nbytes: int  # Of all the batches.


class Run(Protocol):
    """The work of one loop over a loader."""

    def submit(self, task: Task) -> Future[Result]: ...

    def close(self) -> None:
        """Gives up on the tasks in flight."""


class Executor(Protocol):
    def __init__(
        self, builder: BatchBuilder, delivery: DeviceTransfer, workers: int, clock: Profiler
    ) -> None:
        """Starts nothing yet."""

    def start(self) -> Run: ...

    def close(self) -> None:
        """Ends whatever outlives a run. The executor may be started again."""


def perform(builder: BatchBuilder, task: Task, runtime: Runtime) -> Result:
    start = time.perf_counter()
    made = builder.make(task, runtime)
    size = nbytes(made[0].values) * len(made) if isinstance(made[0], RawBatch) else 0
    return Result(made, time.perf_counter() - start, size)


def finished(result: Result, delivery: DeviceTransfer, clock: Profiler) -> Result:
    """Runs in the loader's own process."""
    with clock.timed("transfer"):
        delivery.finish(result.made)
    return result


@dataclass
class Threads:
    """Threads that live for one loop, so none is left over after `break` or across `fork`."""

    builder: BatchBuilder
    delivery: DeviceTransfer
    workers: int
    clock: Profiler

    def start(self) -> Run:
        return _ThreadRun(self, Pool(self.workers, self.clock, self.delivery))

    def close(self) -> None:
        pass


@dataclass
class _ThreadRun:
    owner: Threads
    pool: Pool

    def submit(self, task: Task) -> Future[Result]:
        owner, pool = self.owner, self.pool
        return pool.submit(
            lambda: finished(perform(owner.builder, task, pool), owner.delivery, owner.clock)
        )

    def close(self) -> None:
        self.pool.close()


_EXECUTORS = {
    "threads": "stoker.loader.executors.base:Threads",
    "processes": "stoker.loader.executors.processes:Processes",
    "ray": "stoker.loader.executors.ray:Ray",
}


def executor_class(name: str) -> type[Executor]:
    check_choice("executor", name, _EXECUTORS)
    return pkgutil.resolve_name(_EXECUTORS[name])
