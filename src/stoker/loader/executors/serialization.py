"""How a loader's work travels to another process, and how its batches come back."""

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
from stoker.loader.executors.base import Result, perform
from stoker.loader.profiler import Profiler
from stoker.runtime import Runtime, Stage

# A task is given up when this many workers have died on it.
MOST_ATTEMPTS = 4
# Smaller arrays travel inside the pickle, so that keeping labels does not keep the pictures.
_LARGE_BYTES = 256 << 10


@dataclass
class SerializedResult:
    """A task's result: a pickle, and the large arrays that were left out of it."""

    pickled: bytes
    buffers: Sequence[Any]


class SerializedBuilder:
    """The loader's side. `payload` is all that a worker needs in order to make any batch."""

    def __init__(self, builder: BatchBuilder, clock: Profiler) -> None:
        file = io.BytesIO()
        pickler = _MakerPickler(file)
        try:
            pickler.dump((builder, _Afterwards(pickler.features)))
        except Exception as error:
            raise OptionError(
                f"The dataset cannot be sent to a worker: {error}. A function given to map or "
                "decode must not hold a lock, an open file or the like; make that inside the "
                'function, or use executor="threads".'
            ) from error
        self.payload, self._features, self._clock = file.getvalue(), pickler.features, clock

    def receive(self, parcel: SerializedResult) -> Result:
        unpickler = _ResultUnpickler(io.BytesIO(parcel.pickled), buffers=parcel.buffers)
        unpickler.features = self._features
        result, seconds = unpickler.load()
        self._clock.add(seconds)
        return result


class TaskRunner(Runtime):
    """The worker's side."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._builder: BatchBuilder | None = None
        self._numbers: dict[int, int] = {}

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        return self._clock.timed(stage)

    def make(self, task: Task) -> SerializedResult:
        self._clock = Profiler()
        try:
            if self._builder is None:
                self._builder, self._features = pickle.loads(self._payload)
                self._numbers = {id(one): number for number, one in enumerate(self._features)}
                self._payload = b""
            return self._pack(perform(self._builder, task, self))
        except Exception as error:
            return self._pack(Result([error], 0.0, 0))

    def _pack(self, result: Result) -> SerializedResult:
        result.made = [_portable(m) if isinstance(m, Exception) else m for m in result.made]
        file, buffers = io.BytesIO(), []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= _LARGE_BYTES:
                buffers.append(buffer.raw())
            return not large

        pickler = _ResultPickler(file, 5, stays_inside)
        pickler.numbers = self._numbers
        pickler.dump((result, self._clock.seconds))
        return SerializedResult(file.getvalue(), buffers)


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note; a stand-in if a pickle would not bring it back."""
    story = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = StokerError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker:\n{story}")
    return error


# Every batch names its features, and a feature can hold thousands of class names or a user's
# function with its tokenizer. So those that came with the maker go back as mere numbers.


def _feature(number: int) -> Feature:
    raise NotImplementedError  # `_ResultUnpickler` looks the number up in its place.


@dataclass
class _Afterwards:
    """Pickles as a copy of the list as it is by then."""

    items: list[Feature]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self.items),)


class _MakerPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.features: list[Feature] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Feature):
            self.features.append(value)
        return super().reducer_override(value)


class _ResultPickler(cloudpickle.Pickler):
    numbers: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.numbers:
            return _feature, (self.numbers[id(value)],)
        if is_tensor(value):
            import torch

            # torch pickles a copy of a tensor's whole storage; an array can be shared as it is.
            if type(value) is torch.Tensor:
                with suppress(TypeError, RuntimeError):
                    return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


class _ResultUnpickler(pickle.Unpickler):
    features: list[Feature]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _feature.__name__):
            return self.features.__getitem__
        return super().find_class(module, name)
