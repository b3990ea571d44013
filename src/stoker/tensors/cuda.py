"""Copies to a CUDA device that overlap with training."""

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

_current: ContextVar[SideStream | None] = ContextVar("side_stream", default=None)


def to_device(tensor: Any, device: Any) -> Any:
    """`tensor.to(device)`, which does not wait for the copy on a loader's own stream."""
    side = _current.get()
    return tensor.to(device) if side is None else side.copy(tensor, device)


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Makes a GPU current for good. To restore a new thread's would start a context on GPU 0."""
    import torch

    torch.cuda.set_device(index)
    yield


class SideStream:
    """A stream of the loader's own, on which its threads copy and compute.

    Those threads wait for their own work. So host memory is free only once its copy is done, and
    a batch is complete when the trainer gets it, whatever stream the trainer is on.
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
        token = _current.set(self)
        try:
            with on_gpu(self.stream.device.index), self._torch.cuda.stream(self.stream):
                yield
        finally:
            _current.reset(token)

    def copy(self, tensor: Any, device: Any) -> Any:
        """Starts a copy that `wait` ends. A blocking one would spin until the stream is empty."""
        torch, target = self._torch, self._torch.device(device)
        here = target.type == "cuda" and target.index in (None, self.stream.device.index)
        if not (here and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(device)
        source = tensor.pin_memory()  # The tensor itself, if it is pinned already.
        copied = source.to(device, non_blocking=True)
        # Torch cannot keep pinned memory from reuse once it has passed through NumPy.
        with self._lock:
            self._sources.append(source)
        return copied

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Page-locked memory from torch's pool, to which it returns when the array is dropped."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return memory.numpy().view(dtype).reshape(shape)

    def wait(self) -> None:
        with self._lock:
            sources, self._sources = self._sources, []
        event = self._torch.cuda.Event(blocking=True)  # Sleeps, where the default would spin.
        event.record(self.stream)
        event.synchronize()
        sources.clear()

    def hand_over(self, value: Any) -> None:
        """Keeps a batch's memory from the next copy until the trainer's stream is done with it."""
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self.hand_over(item)
        elif is_tensor(value) and value.is_sparse:
            self.hand_over([value._indices(), value._values()])
        elif is_tensor(value) and value.is_sparse_csr:
            self.hand_over([value.crow_indices(), value.col_indices(), value.values()])
        elif is_tensor(value) and value.is_cuda:
            value.record_stream(self._torch.cuda.current_stream(value.device))
