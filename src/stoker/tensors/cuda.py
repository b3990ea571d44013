"""Copies tensors to a CUDA device on a separate stream, so that copying overlaps with training."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.columns import is_tensor
from stoker.errors import OptionError

_current_stream: ContextVar[SideStream | None] = ContextVar("side_stream", default=None)


def to_device(tensor: Any, device: Any) -> Any:
    """Like `tensor.to(device)`, but asynchronous while a loader's `SideStream` is current."""
    stream = _current_stream.get()
    return tensor.to(device) if stream is None else stream.copy(tensor, device)


@contextmanager
def use_gpu(index: int) -> Iterator[None]:
    """Makes a GPU current on this thread, and leaves it current on exit.

    A new thread starts on GPU 0, so restoring its device would create a CUDA context there.
    """
    import torch

    torch.cuda.set_device(index)
    yield


class SideStream:
    """A loader's own CUDA stream, on which its threads copy and compute.

    Each thread calls `wait` before it finishes a task. Host memory is therefore released only after
    its copy, and a batch is complete when the trainer receives it, on any stream.
    """

    def __init__(self, device: Any) -> None:
        import torch

        if not torch.cuda.is_available():
            raise OptionError(f"device={str(device)!r} was asked for, but torch finds no GPU.")
        self._torch = torch
        # A high priority keeps small kernels from queueing behind the trainer's.
        self.stream = torch.cuda.Stream(device, priority=-1)
        # The host tensors of copies that may still be under way.
        self._sources: list[Any] = []
        self._lock = threading.Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _current_stream.set(self)
        try:
            with use_gpu(self.stream.device.index), self._torch.cuda.stream(self.stream):
                yield
        finally:
            _current_stream.reset(token)

    def copy(self, tensor: Any, device: Any) -> Any:
        """Starts an asynchronous copy. A blocking one would busy-wait for the whole stream."""
        torch, target = self._torch, self._torch.device(device)
        on_this_gpu = target.type == "cuda" and target.index in (None, self.stream.device.index)
        if not (on_this_gpu and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(device)
        source = tensor.pin_memory()  # This does not copy a tensor that is already pinned.
        copied = source.to(device, non_blocking=True)
        # Keep the source until `wait`. Torch does not track memory that passed through NumPy.
        with self._lock:
            self._sources.append(source)
        return copied

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates an array in pinned memory from torch's pool."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return memory.numpy().view(dtype).reshape(shape)

    def wait(self) -> None:
        """Waits for all work that is queued on the stream, and releases the copies' sources."""
        with self._lock:
            sources, self._sources = self._sources, []
        event = self._torch.cuda.Event(blocking=True)  # The default would busy-wait.
        event.record(self.stream)
        event.synchronize()
        sources.clear()

    def record_stream(self, value: Any) -> None:
        """Stops torch from reusing a batch's memory until the trainer's stream is done with it."""
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self.record_stream(item)
        elif is_tensor(value) and value.is_sparse:
            self.record_stream([value._indices(), value._values()])
        elif is_tensor(value) and value.is_sparse_csr:
            self.record_stream([value.crow_indices(), value.col_indices(), value.values()])
        elif is_tensor(value) and value.is_cuda:
            value.record_stream(self._torch.cuda.current_stream(value.device))
