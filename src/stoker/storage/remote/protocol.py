"""What a process and its fetcher agree on."""

import hashlib
import pickle
import struct
from typing import Any, NamedTuple

from stoker.errors import StorageError

# Objects are cached in pieces of this size, and neighbouring pieces are fetched in one request.
CHUNK = 1 << 20
CHUNKS_A_REQUEST = 16
# The name holds the version of the chunks' format, which rust/core/src/chunks.rs describes.
CHUNK_FOLDER = "chunks-v2"
OLD_CHUNK_FOLDERS = ("chunks-v1",)
HEADER = struct.Struct("<Q")


class Target(NamedTuple):
    """One version of an object."""

    url: str  # Free of credentials.
    size: int
    stamp: int
    address: str  # Where it is fetched from: the URL with its credentials or its commit.


class AccessDenied(StorageError):
    """A service has answered 401 or 403."""

    # Whether it accepts the credentials as such. It then answers so for a missing object too.
    lacks_permission = False

    @classmethod
    def of(cls, message: str, status: int, code: str) -> "AccessDenied":
        denial = cls(message)
        codes = ("", "AccessDenied", "AuthorizationPermissionMismatch")
        denial.lacks_permission = status == 403 and code in codes
        return denial


class Space(NamedTuple):
    """The folder of cached chunks, and the bytes that it may hold."""

    folder: str
    limit: int
    spare: int = 0  # It also stops growing when the disk has no more than this free.


def stamp_of(*parts: str) -> int:
    text = "\0".join(parts).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big", signed=True)


def chunk_name(target: Target, chunk: int) -> str:
    return struct.pack(">qqq", target.stamp, target.size, chunk).hex()


def frame(message: Any) -> bytes:
    """Messages pass only between a process and its own child, over an unnamed socket."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
