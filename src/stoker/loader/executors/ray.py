"""The "ray" executor, which runs each task as a Ray task. Ray schedules and retries them."""

from __future__ import annotations

import uuid
from concurrent.futures import CancelledError, Future
from functools import cache
from typing import Any

import numpy as np
from cachetools import LRUCache

from stoker.columns import Bytes
from stoker.errors import OptionError, StokerError, require
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors.base import Session, TaskResult, transfer_result
from stoker.loader.executors.serialization import (
    MAX_ATTEMPTS,
    SerializedBuilder,
    SerializedResult,
    TaskRunner,
)
from stoker.loader.executors.thread_pool import ThreadPool
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer

# These threads fetch finished batches from Ray's object store.
_MAX_FETCH_THREADS = 4
_POLL_SECONDS = 0.1

# A Ray worker keeps the datasets of the last few loaders open, with their indexes and caches.
_runners: LRUCache[str, TaskRunner] = LRUCache(maxsize=4)


def _run_task(builder_id: str, payload: Bytes, task: Task) -> SerializedResult:
    """Runs in a Ray worker. The payload is an array, because Ray passes those without a copy."""
    if builder_id not in _runners:
        _runners[builder_id] = TaskRunner(payload.tobytes())
    result = _runners[builder_id].run(task)
    return SerializedResult(
        result.pickled, [np.frombuffer(buffer, np.uint8) for buffer in result.buffers]
    )


@cache
def _remote_function() -> Any:
    import ray

    # Without SPREAD, most tasks would run on the trainer's own node and in its placement group.
    options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_retries": MAX_ATTEMPTS - 1}
    return ray.remote(**options)(_run_task)


class RayExecutor:
    """Serializes the builder once, so that Ray's workers can reuse it from epoch to epoch."""

    def __init__(
        self, builder: BatchBuilder, transfer: DeviceTransfer, num_workers: int, profiler: Profiler
    ) -> None:
        self.ray = require("ray", "ray")
        self.builder, self.transfer = builder, transfer
        self.num_workers, self.profiler = num_workers, profiler
        self._serialized: tuple[str, SerializedBuilder] | None = None  # (ID, builder)

    def start(self) -> Session:
        if not self.ray.is_initialized():
            raise OptionError('executor="ray" needs a cluster. Call ray.init() before the loop.')
        if self._serialized is None:
            self._serialized = uuid.uuid4().hex, SerializedBuilder(self.builder, self.profiler)
        return _RaySession(self, *self._serialized)

    def close(self) -> None:
        self._serialized = None


class _RaySession:
    # The workers may be on other machines, so read-ahead on this one would not help them.
    remote_workers = True

    def __init__(self, executor: RayExecutor, builder_id: str, builder: SerializedBuilder) -> None:
        self._ray, self._builder_id, self._builder = executor.ray, builder_id, builder
        self._transfer, self._profiler = executor.transfer, executor.profiler
        self._payload = self._ray.put(np.frombuffer(builder.payload, np.uint8))
        threads = min(executor.num_workers, _MAX_FETCH_THREADS)
        self._pool = ThreadPool(threads, self._profiler, self._transfer)
        self._closed = False

    def submit(self, task: Task) -> Future[TaskResult]:
        reference = _remote_function().remote(self._builder_id, self._payload, task)
        return self._pool.submit(lambda: self._fetch(reference, task))

    def _fetch(self, reference: Any, task: Task) -> TaskResult:
        ray = self._ray
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            if self._closed:
                raise CancelledError
        try:
            result = ray.get(reference)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as error:
            raise StokerError(
                f"{MAX_ATTEMPTS} Ray workers died on the step at position {task.start:,} of epoch "
                f'{task.epoch}. See Ray\'s logs, or find the crash with executor="threads".'
            ) from error
        # Copy the arrays out of the object store. They are read-only there, and batches that the
        # user keeps would fill it.
        result.buffers = [buffer.copy() for buffer in result.buffers]
        return transfer_result(self._builder.load_result(result), self._transfer, self._profiler)

    def close(self) -> None:
        # The few submitted tasks are left to finish. Calling `ray.cancel` on a task that is about
        # to end can abort this process, as seen with Ray 2.61.
        self._closed = True
        self._pool.close()
