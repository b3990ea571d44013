"""The types, constants and message format that a process and its fetcher share."""

import hashlib
import pickle
import struct
from typing import Any, NamedTuple

from stoker.errors import StorageError

# Objects are cached in pieces of this size, and neighbouring pieces are fetched in one request.
CHUNK = 1 << 20
CHUNKS_PER_REQUEST = 16
# The name holds the version of the chunks' format, which rust/core/src/chunks.rs describes.
CHUNK_FOLDER = "chunks-v2"
OLD_CHUNK_FOLDERS = ("chunks-v1",)
# Each message starts with its length.
HEADER = struct.Struct("<Q")


class RemoteObject(NamedTuple):
    """One version of an object."""

    url: str  # The URL to show, which holds no credentials.
    size: int
    stamp: int
    address: str  # The URL to request, which may hold credentials or a pinned commit.


class AccessDenied(StorageError):
    """A service has answered 401 or 403."""

    # Whether the credentials are valid but lack a permission. A service then gives the same answer
    # for an object that does not exist.
    lacks_permission = False

    @classmethod
    def of(cls, message: str, status: int, code: str) -> "AccessDenied":
        error = cls(message)
        codes = ("", "AccessDenied", "AuthorizationPermissionMismatch")
        error.lacks_permission = status == 403 and code in codes
        return error


class CacheConfig(NamedTuple):
    """The folder of cached chunks, and the bytes that it and the cached copies may hold."""

    folder: str
    limit: int
    min_free: int = 0  # The cache also stops growing when the disk has only this many bytes free.


def stamp_of(*parts: str) -> int:
    """Returns a signed 64-bit hash of the strings."""
    text = "\0".join(parts).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big", signed=True)


def chunk_name(target: RemoteObject, chunk: int) -> str:
    return struct.pack(">qqq", target.stamp, target.size, chunk).hex()


def frame(message: Any) -> bytes:
    """Serialises a message.

    Pickle is safe here, because messages pass only between a process and its own child, over an
    unnamed socket.
    """
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
