"""The "threads" executor, which builds batches on threads of the loader's own process."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, replace

from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors.base import Session, TaskResult, run_task, transfer_result
from stoker.loader.executors.thread_pool import ThreadPool
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer


@dataclass
class ThreadExecutor:
    """Starts new threads for each loop, so that none remains after a `break` or at a `fork`."""

    builder: BatchBuilder
    transfer: DeviceTransfer
    num_workers: int
    profiler: Profiler

    def __post_init__(self) -> None:
        self.builder = replace(self.builder, defers_text=True)

    def start(self) -> Session:
        return _ThreadSession(self, ThreadPool(self.num_workers, self.profiler, self.transfer))

    def close(self) -> None:
        pass


@dataclass
class _ThreadSession:
    executor: ThreadExecutor
    pool: ThreadPool

    def submit(self, task: Task) -> Future[TaskResult]:
        return self.pool.submit(lambda: self._run(task))

    def _run(self, task: Task) -> TaskResult:
        result = run_task(self.executor.builder, task, self.pool)
        return transfer_result(result, self.executor.transfer, self.executor.profiler)

    def close(self) -> None:
        self.pool.close()
