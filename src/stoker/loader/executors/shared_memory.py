"""Parcels between processes of one machine.

Each lies in a file of its own that has no name, and whose descriptor goes over a socket. Nothing
writes to it again, and the kernel frees it with its last array, however the processes end.
"""

from __future__ import annotations

import socket
import struct

import numpy as np

from stoker.loader.executors.serialization import SerializedResult
from stoker.loader.memory_file import memory_file
from stoker.storage.mapped import map_private

# The bytes of the arrays, their number and the bytes of the pickle. The file holds the arrays, a
# start and a length for each, and the pickle.
_NOTICE = struct.Struct("3q")
_ALIGNMENT = 64


def send(channel: socket.socket, parcel: SerializedResult) -> None:
    with memory_file() as file:
        spans, size = [], 0
        for buffer in parcel.buffers:
            spans.append((size, len(buffer)))
            size += file.write(buffer) + file.write(bytes(-len(buffer) % _ALIGNMENT))
        file.write(np.array(spans, np.int64).tobytes())
        file.write(parcel.pickled)
        file.flush()
        notice = _NOTICE.pack(size, len(spans), len(parcel.pickled))
        socket.send_fds(channel, [notice], [file.fileno()])


def receive(channel: socket.socket) -> SerializedResult | None:
    """The next parcel, or None if the other side is gone."""
    try:
        notice, descriptors, _, _ = socket.recv_fds(channel, _NOTICE.size, 1)
    except ConnectionError:
        return None
    if not notice:
        return None
    if not descriptors:
        raise OSError("Too many open files to receive a batch. Raise the limit (ulimit -n).")
    size, count, pickled = _NOTICE.unpack(notice)
    with open(descriptors[0], "rb") as file:
        file.seek(size)
        spans = np.frombuffer(file.read(16 * count), np.int64).reshape(count, 2).tolist()
        memory = np.frombuffer(map_private(file.fileno(), size) if size else b"", np.uint8)
        return SerializedResult(
            file.read(pickled), [memory[at : at + length] for at, length in spans]
        )
