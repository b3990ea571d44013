"""The "processes" executor, which builds batches in worker processes on this machine."""

from __future__ import annotations

import weakref
from concurrent.futures import Future
from dataclasses import dataclass

from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors.base import Session, TaskResult
from stoker.loader.executors.serialization import SerializedBuilder
from stoker.loader.executors.worker_pool import WorkerPool
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer


class ProcessExecutor:
    """Reuses its workers after a complete epoch, and stops them if a loop ends early.

    Loops that are open at the same time each get a pool of their own.
    """

    def __init__(
        self, builder: BatchBuilder, transfer: DeviceTransfer, num_workers: int, profiler: Profiler
    ) -> None:
        self._builder, self._transfer = builder, transfer
        self._num_workers, self._profiler = num_workers, profiler
        self._pools: list[WorkerPool] = []
        weakref.finalize(self, _shutdown_all, self._pools)

    def start(self) -> Session:
        self._pools[:] = [pool for pool in self._pools if pool.alive]
        pool = next((pool for pool in self._pools if not pool.in_use), None)
        if pool is None:
            serialized = SerializedBuilder(self._builder, self._profiler)
            pool = WorkerPool(serialized, self._transfer, self._num_workers, self._profiler)
            self._pools.append(pool)
        pool.in_use = True
        return _ProcessSession(pool, self._builder)

    def close(self) -> None:
        _shutdown_all(self._pools)


def _shutdown_all(pools: list[WorkerPool]) -> None:
    while pools:
        pools.pop().shutdown()


@dataclass
class _ProcessSession:
    pool: WorkerPool
    builder: BatchBuilder
    reached_end: bool = False  # Whether the last task of the epoch has been submitted.

    def submit(self, task: Task) -> Future[TaskResult]:
        sampler = self.builder.sampler
        self.reached_end = sampler.count(task.cursor, task.count + 1) == task.count
        return self.pool.submit(task)

    def close(self) -> None:
        if self.reached_end and self.pool.idle:
            self.pool.in_use = False
        else:
            self.pool.shutdown()
