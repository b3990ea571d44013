"""Runs the passes over data that `stoker index` makes as tasks on a Ray cluster."""

from __future__ import annotations

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from stoker.columns import Bytes
from stoker.errors import OptionError, StokerError, require
from stoker.storage.parallel import result_of

T = TypeVar("T")

_MAX_ATTEMPTS = 4
# The number of tasks that are kept running lies within these limits. The lower one gives a cluster
# that scales with demand a reason to grow.
_MIN_SLOTS, _MAX_SLOTS = 4, 512

_current: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
# A worker keeps the datasets of the last few passes open.
_shared_values: LRUCache[str, Any] = LRUCache(maxsize=2)


def current_cluster() -> Cluster | None:
    return _current.get()


@contextmanager
def on_ray() -> Iterator[Cluster]:
    """Spreads the indexing that this thread starts over a running Ray cluster."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError:
            raise OptionError(
                "--executor ray found no Ray cluster. Run the command on one of its nodes, or "
                "set RAY_ADDRESS."
            ) from None
    token = _current.set(cluster := Cluster(ray))
    try:
        yield cluster
    finally:
        _current.reset(token)


class Cluster:
    """Runs functions in Ray's workers. A task whose worker dies is run again in another."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_retries": _MAX_ATTEMPTS - 1}
        self._run = ray.remote(**options)(_run)
        self.nodes = sum(node["Alive"] for node in ray.nodes())
        self.slots = min(max(int(ray.cluster_resources().get("CPU", 0)), _MIN_SLOTS), _MAX_SLOTS)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Returns `function(*arguments)`, or raises its error."""
        result: T = self._result(self._run.remote(_dumps((function, arguments))).future())
        return result

    def map(
        self, function: Callable[[Any, Any], T], shared: Any, items: Iterable[Any]
    ) -> Iterator[T]:
        """Yields `function(shared, item)` for each item. A worker unpickles `shared` only once."""
        name, payload = uuid.uuid4().hex, self._ray.put(_dumps(shared))
        running: deque[Future[Any]] = deque()
        for item in items:
            running.append(self._run.remote(_dumps((function, (item,))), name, payload).future())
            if len(running) >= 2 * self.slots:
                yield self._result(running.popleft())
        while running:
            yield self._result(running.popleft())

    def _result(self, future: Future[Any]) -> Any:
        errors = self._ray.exceptions
        try:
            value, error = pickle.loads(result_of(future))
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError) as crash:
            raise StokerError(
                f"{_MAX_ATTEMPTS} Ray workers died on the same task. See Ray's logs, or find the "
                "cause without --executor ray."
            ) from crash
        if error is not None:
            error.add_note("This happened in a Ray worker, which must see the same files.")
            raise error
        return value


def _dumps(value: Any) -> Bytes:
    """Pickles a value as an array, which Ray passes without a copy."""
    import cloudpickle

    try:
        return np.frombuffer(cloudpickle.dumps(value), np.uint8)
    except (pickle.PicklingError, TypeError) as error:
        raise OptionError(
            f"The dataset cannot be sent to a worker: {error}. A function given to map must not "
            "hold an object such as a lock or an open file."
        ) from error


def _run(call: Bytes, shared_name: str | None = None, shared: Bytes | None = None) -> Bytes:
    """Runs in a worker, and returns the result and the error. Ray would change an error's class."""
    try:
        function, arguments = pickle.loads(call.data)
        if shared_name is not None and shared is not None:
            if shared_name not in _shared_values:
                _shared_values[shared_name] = pickle.loads(shared.data)
            arguments = _shared_values[shared_name], *arguments
        return _dumps((function(*arguments), None))
    except StokerError as error:
        return _dumps((None, error))
