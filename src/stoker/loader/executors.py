"""Where batches are made. Every executor gives the same bytes."""

from __future__ import annotations

import pkgutil
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stoker.columns import nbytes
from stoker.errors import check_choice
from stoker.loader.clock import Clock
from stoker.loader.delivery import Delivery
from stoker.loader.maker import Made, Maker, Task
from stoker.loader.threads import Pool
from stoker.runtime import Runtime


@dataclass
class Result:
    made: list[Made | Exception]
    seconds: float
    nbytes: int  # Of all the batches.


class Run(Protocol):
    """The work of one loop over a loader."""

    def submit(self, task: Task) -> Future[Result]: ...

    def close(self) -> None:
        """Gives up on the tasks in flight."""


class Executor(Protocol):
    def __init__(self, maker: Maker, delivery: Delivery, workers: int, clock: Clock) -> None:
        """Starts nothing yet."""

    def start(self) -> Run: ...

    def close(self) -> None:
        """Ends whatever outlives a run. The executor may be started again."""


def perform(maker: Maker, task: Task, runtime: Runtime) -> Result:
    start = time.perf_counter()
    made = maker.make(task, runtime)
    size = nbytes(made[0].values) * len(made) if isinstance(made[0], Made) else 0
    return Result(made, time.perf_counter() - start, size)


def finished(result: Result, delivery: Delivery, clock: Clock) -> Result:
    """Runs in the loader's own process."""
    with clock.timed("transfer"):
        delivery.finish(result.made)
    return result


@dataclass
class Threads:
    """Threads that live for one loop, so none is left over after `break` or across `fork`."""

    maker: Maker
    delivery: Delivery
    workers: int
    clock: Clock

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
            lambda: finished(perform(owner.maker, task, pool), owner.delivery, owner.clock)
        )

    def close(self) -> None:
        self.pool.close()


_EXECUTORS = {
    "threads": "stoker.loader.executors:Threads",
    "processes": "stoker.loader.processes:Processes",
    "ray": "stoker.loader.ray:Ray",
}


def executor_class(name: str) -> type[Executor]:
    check_choice("executor", name, _EXECUTORS)
    return pkgutil.resolve_name(_EXECUTORS[name])
