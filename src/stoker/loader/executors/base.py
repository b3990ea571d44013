"""The interface of an executor, and the steps that all executors share."""

from __future__ import annotations

import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stoker.columns import nbytes
from stoker.loader.builder import BatchBuilder, RawBatch, Task
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer
from stoker.runtime import Runtime

_WAIT_WEIGHT = 0.1


@dataclass
class TaskResult:
    """The batches of one task, and their cost, from which the prefetcher sizes later tasks."""

    batches: list[RawBatch | Exception]
    seconds: float  # The CPU time of the task's thread, or more if the task mostly waited.
    nbytes: int  # An estimate for all the batches together.


class Session(Protocol):
    """Runs the tasks of one loop over a loader."""

    def submit(self, task: Task) -> Future[TaskResult]: ...

    def close(self) -> None:
        """Abandons the tasks that have not finished."""


class Executor(Protocol):
    """Owns a loader's workers, and starts a session for each loop."""

    def __init__(
        self, builder: BatchBuilder, transfer: DeviceTransfer, num_workers: int, profiler: Profiler
    ) -> None:
        """Stores the settings. It must not start any thread or process."""

    def start(self) -> Session: ...

    def close(self) -> None:
        """Releases what is kept between sessions. `start` may be called again afterwards."""


def run_task(builder: BatchBuilder, task: Task, runtime: Runtime) -> TaskResult:
    """Builds a task's batches. This runs in the worker."""
    start, cpu_start = time.perf_counter(), time.thread_time()
    batches = builder.build(task, runtime)
    # Waiting for the GIL counts only a little. Otherwise tasks would shrink, and need it more.
    seconds = max(time.thread_time() - cpu_start, (time.perf_counter() - start) * _WAIT_WEIGHT)
    size = nbytes(batches[0].values) * len(batches) if isinstance(batches[0], RawBatch) else 0
    return TaskResult(batches, seconds, size)


def transfer_result(result: TaskResult, transfer: DeviceTransfer, profiler: Profiler) -> TaskResult:
    """Converts the batches to tensors on the device. This runs in the loader's own process."""
    with profiler.timed("transfer"):
        transfer.convert(result.batches)
    return result
