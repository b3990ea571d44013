"""Copies to a CUDA device that overlap with training."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.columns import is_tensor
from stoker.errors import OptionError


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

    @contextmanager
    def current(self) -> Iterator[None]:
        with on_gpu(self.stream.device.index), self._torch.cuda.stream(self.stream):
            yield

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Page-locked memory from torch's pool, to which it returns when the array is dropped."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return memory.numpy().view(dtype).reshape(shape)

    def wait(self) -> None:
        event = self._torch.cuda.Event(blocking=True)  # Sleeps, where the default would spin.
        event.record(self.stream)
        event.synchronize()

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
