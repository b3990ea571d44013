"""Plain copies in the cache, such as expanded files. One that is not as written is written again.

Beside the copy `PLACE-VERSION` lies its record, `PLACE.json`, with a checksum of all its bytes and
its signature. The checksum is compared whenever the signature differs, as it does after any write.
"""

from __future__ import annotations

import json
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stoker.errors import StorageError
from stoker.storage.cache import atomic_write, cache_root, lock_entry
from stoker.storage.files import digest
from stoker.storage.signatures import hash_of, signature_of

_FORMAT = 1
_ATTEMPTS = 8


class Copy(NamedTuple):
    """A copy's record."""

    name: str
    size: int
    signature: int
    checksum: int
    # Those of the local file that it was made from, or 0.
    original_signature: int
    original_checksum: int

    @property
    def path(self) -> Path:
        return cache_root() / "expanded" / self.name


def expanded(place: str, version: str, write: Callable[[BinaryIO], object]) -> Path:
    """The path of a sound copy, which `write` makes if need be. Both names are digests."""
    return sound_copy(place, version, write).path


def sound_copy(
    place: str, version: str, write: Callable[[BinaryIO], object], original: str | None = None
) -> Copy:
    """`expanded`, with the whole record. The copy of another version is removed.

    If the local file `original` has other bytes than it had, the copy is written again too.
    """
    path = cache_root() / "expanded" / f"{place}-{version}"
    record = path.with_name(f"{place}.json")
    if copy := _verified(record, path, original):
        return copy
    with lock_entry(record):
        if copy := _verified(record, path, original):
            return copy
        if stale := _read(record):
            stale.path.unlink(missing_ok=True)
        before = (signature_of(original), hash_of(original)) if original else (0, 0)
        for _ in range(_ATTEMPTS):
            with atomic_write(path) as file:
                write(file)
                file.flush()
                # File times are coarse. After this, even a write that follows at once shows.
                with suppress(OSError):
                    os.utime(file.fileno(), (earlier := time.time() - 10, earlier))
                size = file.tell()
            # The checksum is 0 if the cache was cleared at this very moment.
            if (signature := signature_of(path)) and (checksum := hash_of(path)):
                return _recorded(record, Copy(path.name, size, signature, checksum, *before))
    raise StorageError(f"{path} cannot be read back. Set STOKER_CACHE to another folder.")


def _verified(record: Path, path: Path, original: str | None) -> Copy | None:
    if not (copy := _read(record)) or copy.name != path.name:
        return None
    now = copy._replace(
        signature=signature_of(path), original_signature=signature_of(original) if original else 0
    )
    if now == copy:
        return copy
    if now.signature != copy.signature and hash_of(path) != copy.checksum:
        return None
    touched = now.original_signature != copy.original_signature
    if original and touched and hash_of(original) != copy.original_checksum:
        return None
    return _recorded(record, now)


def _read(record: Path) -> Copy | None:
    with suppress(OSError):
        checksum, _, text = record.read_bytes().partition(b" ")
        if checksum == digest(text).encode() and (fields := json.loads(text))[0] == _FORMAT:
            return Copy(*fields[1:])
    return None


def _recorded(record: Path, copy: Copy) -> Copy:
    text, temporary = json.dumps([_FORMAT, *copy]), Path(f"{record}.{uuid.uuid4().hex}.partial")
    with suppress(OSError):  # A cache that is read-only still serves.
        temporary.write_text(f"{digest(text.encode())} {text}")
        temporary.replace(record)
    return copy
