"""Files without a name, for sharing memory between processes."""

import ctypes
import tempfile
from functools import cache
from typing import IO, Any

_MFD_CLOEXEC = 1


@cache
def _memfd_create() -> Any:
    """Returns libc's function, because a Python built for an old glibc has no `os.memfd_create`."""
    return getattr(ctypes.CDLL(None), "memfd_create", None)


def memory_file() -> IO[bytes]:
    """Opens an anonymous file. On Linux it is in memory, and does not count against /dev/shm."""
    create = _memfd_create()
    if create and (descriptor := create(b"stoker", _MFD_CLOEXEC)) >= 0:
        return open(descriptor, "wb")
    return tempfile.TemporaryFile()
