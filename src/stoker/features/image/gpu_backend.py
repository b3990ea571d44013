"""What the GPU decoders have in common: their interface, and a pool of a library's decoders."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, ClassVar

from stoker.columns import Blobs, Ints

# While one decoder waits for the GPU, another can parse. More decoders only cost memory.
_MAX_DECODERS = 3


class Failure(Enum):
    """Why a file was not decoded."""

    UNSUPPORTED = "the library does not decode such files"
    UNKNOWN = "the cause is the file or the device"


class Backend(ABC):
    """One library's decoding on one torch device. It is thread-safe."""

    library: ClassVar[str]
    # What to tell the user if the library's pixels differ from the CPU's, by what is wrong.
    remedies: ClassVar[dict[str, str]] = {}
    decodes_stored_rgb: ClassVar[bool] = True  # Most files store YCbCr, but some store RGB.

    def __init__(self, device: Any) -> None:
        self.device = device
        self._idle: list[Any] = []
        self._slots = threading.Semaphore(_MAX_DECODERS)

    @abstractmethod
    def decode_regions(self, files: Blobs, corners: Ints) -> list[Any]:
        """Returns a uint8 tensor (height, width, 3) or a `Failure` for each baseline JPEG.

        `corners` holds the top, left, bottom and right of each file's region, as it is stored.
        """

    @abstractmethod
    def _new_decoder(self) -> Any: ...

    @contextmanager
    def _decoder(self) -> Iterator[Any]:
        """Lends a decoder. Each is expensive to create, and serves one thread at a time."""
        with self._slots:
            try:
                decoder = self._idle.pop()
            except IndexError:
                decoder = self._new_decoder()
            try:
                yield decoder
            finally:
                self._idle.append(decoder)


def wait_for_stream(device: Any) -> None:
    """Waits until the device has done the work of this thread's stream."""
    if device.type == "cuda":
        import torch

        done = torch.cuda.Event(blocking=True)  # A blocking event sleeps instead of spinning.
        done.record()
        done.synchronize()
