"""Memory maps that hold no file descriptor, so that a blend may have thousands of indexes.

`mmap.mmap` keeps one open for each map. Its option `trackfd=False` needs Python 3.13.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import BinaryIO

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]


def map_file(path: Path) -> memoryview:
    """Maps a file read-only. It is unmapped when nothing refers to its bytes any more."""
    with path.open("rb") as file:
        return map_open(file)


def map_open(file: BinaryIO) -> memoryview:
    """Like `map_file`, for an open file, which may already have been deleted."""
    size = os.fstat(file.fileno()).st_size
    return _map(file.fileno(), size, mmap.PROT_READ, mmap.MAP_SHARED, file.name).toreadonly()


def map_private(descriptor: int, size: int) -> memoryview:
    """Maps the start of a file copy-on-write, so writes stay in this process after `fork` too."""
    return _map(descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, None)


def _map(descriptor: int, size: int, access: int, sharing: int, name: str | None) -> memoryview:
    address = _libc.mmap(None, size, access, sharing, descriptor, 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), name)
    data = (ctypes.c_ubyte * size).from_address(address)
    # The file stays mapped at exit, when other threads may still be reading it.
    weakref.finalize(data, _libc.munmap, address, size).atexit = False
    return memoryview(data).cast("B")
