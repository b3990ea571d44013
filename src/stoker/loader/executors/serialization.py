"""Serializes a batch builder for a worker in another process, and the worker's results."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from stoker.columns import is_tensor
from stoker.errors import OptionError, StokerError
from stoker.features.base import Feature
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors.base import TaskResult, run_task
from stoker.loader.profiler import Profiler
from stoker.runtime import Runtime, Stage

# A task fails once this many workers have died while running it.
MAX_ATTEMPTS = 4
# Larger arrays share one block of memory outside the pickle. Smaller ones are copied, so that a
# user who keeps only the labels does not keep the memory of the images alive too.
_OUT_OF_BAND_BYTES = 256 << 10


@dataclass
class SerializedResult:
    """A task's result: a pickle, and the large arrays that were left out of it."""

    pickled: bytes
    buffers: Sequence[Any]


class SerializedBuilder:
    """A pickled builder, in the loader's process. A worker can build any batch from `payload`."""

    def __init__(self, builder: BatchBuilder, profiler: Profiler) -> None:
        file = io.BytesIO()
        pickler = _BuilderPickler(file)
        try:
            pickler.dump((builder, _LazyList(pickler.features)))
        except Exception as error:
            raise OptionError(
                f"The dataset cannot be sent to a worker: {error}. A function given to map or "
                "decode must not hold an object such as a lock or an open file. Create it in the "
                'function, or use executor="threads".'
            ) from error
        self.payload, self._features, self._profiler = file.getvalue(), pickler.features, profiler

    def load_result(self, serialized: SerializedResult) -> TaskResult:
        unpickler = _ResultUnpickler(io.BytesIO(serialized.pickled), buffers=serialized.buffers)
        unpickler.features = self._features
        result, seconds = unpickler.load()
        self._profiler.add(seconds)
        return result


class TaskRunner(Runtime):
    """Runs tasks in a worker, and serializes their results. It unpickles the builder once."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._builder: BatchBuilder | None = None
        self._feature_indexes: dict[int, int] = {}

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        return self._profiler.timed(stage)

    def run(self, task: Task) -> SerializedResult:
        self._profiler = Profiler()
        try:
            if self._builder is None:
                self._builder, self._features = pickle.loads(self._payload)
                self._feature_indexes = {
                    id(feature): index for index, feature in enumerate(self._features)
                }
                self._payload = b""
            return self._serialize(run_task(self._builder, task, self))
        except Exception as error:
            return self._serialize(TaskResult([error], 0.0, 0))

    def _serialize(self, result: TaskResult) -> SerializedResult:
        result.batches = [
            _picklable_error(batch) if isinstance(batch, Exception) else batch
            for batch in result.batches
        ]
        file, buffers = io.BytesIO(), []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _OUT_OF_BAND_BYTES:
                buffers.append(buffer.raw())
            return not is_large

        pickler = _ResultPickler(file, 5, keep_in_band)
        pickler.feature_indexes = self._feature_indexes
        pickler.dump((result, self._profiler.seconds))
        return SerializedResult(file.getvalue(), buffers)


def _picklable_error(error: Exception) -> Exception:
    """Adds the traceback as a note. An error that cannot be pickled becomes a `StokerError`."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = StokerError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker:\n{trace}")
    return error


# Every batch refers to its features, and a feature can hold thousands of class names or a user's
# function with its tokenizer. To keep results small, both sides hold the same list of the builder's
# features, and a result refers to them by index.


def _feature_by_index(index: int) -> Feature:
    raise NotImplementedError  # `_ResultUnpickler` replaces this function with a lookup.


@dataclass
class _LazyList:
    """Pickles as a list of whatever `items` holds when the pickler reaches this object."""

    items: list[Feature]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self.items),)


class _BuilderPickler(cloudpickle.Pickler):
    """Collects every feature that it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.features: list[Feature] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Feature):
            self.features.append(value)
        return super().reducer_override(value)


class _ResultPickler(cloudpickle.Pickler):
    """Pickles the builder's features as indexes, and torch tensors as NumPy arrays."""

    feature_indexes: dict[int, int]  # The key is the feature's `id`.

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.feature_indexes:
            return _feature_by_index, (self.feature_indexes[id(value)],)
        if is_tensor(value):
            import torch

            # torch would copy the tensor's entire storage, whereas an array needs no copy.
            if type(value) is torch.Tensor:
                with suppress(TypeError, RuntimeError):
                    return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


class _ResultUnpickler(pickle.Unpickler):
    """Turns the indexes of features back into the loader's own feature objects."""

    features: list[Feature]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _feature_by_index.__name__):
            return self.features.__getitem__
        return super().find_class(module, name)
