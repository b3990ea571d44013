"""Passes task results between processes on one machine.

Each result is written to its own anonymous file, whose descriptor is sent over a socket. The file
is never written again. The kernel frees it once no array refers to it, even after a crash.
"""

from __future__ import annotations

import socket
import struct

import numpy as np

from stoker.loader.executors.serialization import SerializedResult
from stoker.loader.memory_file import memory_file
from stoker.storage.mapped import map_private

# The header goes over the socket. It gives the total size of the arrays, their number and the size
# of the pickle. The file holds the arrays, then a start and a length for each, then the pickle.
_HEADER = struct.Struct("3q")
_ALIGNMENT = 64


def send(channel: socket.socket, result: SerializedResult) -> None:
    with memory_file() as file:
        spans, arrays_size = [], 0
        for buffer in result.buffers:
            spans.append((arrays_size, len(buffer)))
            arrays_size += file.write(buffer) + file.write(bytes(-len(buffer) % _ALIGNMENT))
        file.write(np.array(spans, np.int64).tobytes())
        file.write(result.pickled)
        file.flush()
        header = _HEADER.pack(arrays_size, len(spans), len(result.pickled))
        socket.send_fds(channel, [header], [file.fileno()])


def receive(channel: socket.socket) -> SerializedResult | None:
    """Waits for the next result. Returns None if the sender has exited."""
    try:
        header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
    except ConnectionError:
        return None
    if not header:
        return None
    if not descriptors:
        raise OSError("Too many open files to receive a batch. Raise the limit (ulimit -n).")
    arrays_size, count, pickle_size = _HEADER.unpack(header)
    with open(descriptors[0], "rb") as file:
        file.seek(arrays_size)
        spans = np.frombuffer(file.read(16 * count), np.int64).reshape(count, 2).tolist()
        memory = np.frombuffer(
            map_private(file.fileno(), arrays_size) if arrays_size else b"", np.uint8
        )
        return SerializedResult(
            file.read(pickle_size), [memory[start : start + length] for start, length in spans]
        )
