"""The "ray" executor. Each task is a Ray task, which Ray places and runs again if need be."""

from __future__ import annotations

import uuid
from concurrent.futures import CancelledError, Future
from functools import cache
from typing import Any

import numpy as np

from stoker.columns import Bytes
from stoker.errors import OptionError, StokerError, require
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors.base import Result, Run, finished
from stoker.loader.executors.serialization import (
    MOST_ATTEMPTS,
    SerializedBuilder,
    SerializedResult,
    TaskRunner,
)
from stoker.loader.executors.threads import Pool
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer

# Threads that fetch finished batches from the object store.
_MOST_FETCHERS = 4
_POLL_SECONDS = 0.1
# A Ray worker keeps this many loaders' datasets open, with their indexes and caches.
_MOST_WORKSHOPS = 4

_workshops: dict[str, TaskRunner] = {}


def _make(token: str, payload: Bytes, task: Task) -> SerializedResult:
    """Runs in a Ray worker. The payload is an array, which Ray passes without a copy."""
    workshop = _workshops.pop(token, None) or TaskRunner(payload.tobytes())
    _workshops[token] = workshop
    if len(_workshops) > _MOST_WORKSHOPS:
        del _workshops[next(iter(_workshops))]
    parcel = workshop.make(task)
    return SerializedResult(
        parcel.pickled, [np.frombuffer(buffer, np.uint8) for buffer in parcel.buffers]
    )


@cache
def _remote_make() -> Any:
    import ray

    # By default tasks would crowd onto the trainer's own node, and into its placement group.
    options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_retries": MOST_ATTEMPTS - 1}
    return ray.remote(**options)(_make)


class Ray:
    def __init__(
        self, builder: BatchBuilder, delivery: DeviceTransfer, workers: int, clock: Profiler
    ) -> None:
        self.ray = require("ray", "ray")
        self.builder, self.delivery, self.workers, self.clock = builder, delivery, workers, clock
        self._shipped: tuple[str, SerializedBuilder] | None = None

    def start(self) -> Run:
        if not self.ray.is_initialized():
            raise OptionError('executor="ray" needs a cluster. Call ray.init() before the loop.')
        self._shipped = self._shipped or (
            uuid.uuid4().hex,
            SerializedBuilder(self.builder, self.clock),
        )
        return _RayRun(self, *self._shipped)

    def close(self) -> None:
        self._shipped = None


class _RayRun:
    elsewhere = True  # Downloading ahead on this machine would not help the workers.

    def __init__(self, owner: Ray, token: str, shipment: SerializedBuilder) -> None:
        self._owner, self._ray, self._token, self._shipment = owner, owner.ray, token, shipment
        self._payload = self._ray.put(np.frombuffer(shipment.payload, np.uint8))
        self._pool = Pool(min(owner.workers, _MOST_FETCHERS), owner.clock, owner.delivery)
        self._closed = False

    def submit(self, task: Task) -> Future[Result]:
        reference = _remote_make().remote(self._token, self._payload, task)
        return self._pool.submit(lambda: self._fetch(reference, task))

    def _fetch(self, reference: Any, task: Task) -> Result:
        ray = self._ray
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            if self._closed:
                raise CancelledError
        try:
            parcel = ray.get(reference)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as error:
            raise StokerError(
                f"{MOST_ATTEMPTS} Ray workers died on the step at position {task.start:,} of epoch "
                f'{task.epoch}. See Ray\'s logs, or find the crash with executor="threads".'
            ) from error
        # Arrays in the object store are read-only, and batches that are kept would fill it.
        parcel.buffers = [buffer.copy() for buffer in parcel.buffers]
        return finished(self._shipment.receive(parcel), self._owner.delivery, self._owner.clock)

    def close(self) -> None:
        """The few tasks in flight run out: `ray.cancel` on a task that is just ending can abort
        this process (seen with Ray 2.61)."""
        self._closed = True
        self._pool.close()
