"""Derived files in the cache, such as expanded copies. A damaged one is written again.

The copy `KEY-VERSION` has a record, `KEY.json`, which holds its signature and a checksum of all its
bytes. The checksum is verified whenever the signature differs, as it does after any write. It is
also verified after a restart of the machine, so a copy need not be flushed to the disk. The
record's modification time is that of the copy's last use, because changing the copy's own times
would change its signature.
"""

from __future__ import annotations

import json
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias, cast

from stoker.errors import StorageError
from stoker.storage.cache import atomic_write, cache_root, lock_entry
from stoker.storage.files import digest
from stoker.storage.ledger import COPIES_FOLDER, BudgetedFile, mark_used, pin, record_path
from stoker.storage.signatures import hash_of, signature_of

_RECORD_VERSION = 2
_MAX_ATTEMPTS = 8

# Writes a copy's content to a file that cannot seek.
Write: TypeAlias = Callable[[BinaryIO], object]


class CopyRecord(NamedTuple):
    """What is stored about a copy, to detect a change to it or to its original."""

    name: str
    size: int
    signature: int
    checksum: int
    # These two describe the local file that the copy was made from. They are 0 if there is none.
    original_signature: int
    original_checksum: int
    boot: str  # The `_boot_id` at the time when the checksum was last known to be right.


@cache
def _boot_id() -> str:
    """Returns a value that changes when the machine restarts, or "" if the system has none."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class CachedCopy:
    """One version of a derived file. `key` and `version` are digests.

    If `original` names the local file that the copy is made from, the copy is also invalid once
    that file's bytes have changed. Paths are strings, because building `Path` objects is slow
    enough to matter when many small files are opened.
    """

    def __init__(self, folder: str, key: str, version: str, original: str | None = None) -> None:
        self._folder, self._name, self._original = folder, f"{key}-{version}", original
        self.path = f"{folder}/{self._name}"
        self._record_path = record_path(self.path)

    def open(self, write: Write, size: int = 0) -> tuple[BinaryIO, CopyRecord]:
        """Opens a valid copy, which cannot be evicted while it is open or mapped.

        If there is none, `write` creates it first. `size` is an estimate.
        """
        if found := self.open_existing():
            return found
        with lock_entry(Path(self._record_path)):
            if found := self.open_existing():
                return found
            if stale := self._read_record():
                Path(self._folder, stale.name).unlink(missing_ok=True)
            for _ in range(_MAX_ATTEMPTS):
                if found := self._write(write, size):
                    return found
        raise StorageError(f"{self.path} cannot be read back. Set STOKER_CACHE to another folder.")

    def open_existing(self) -> tuple[BinaryIO, CopyRecord] | None:
        """Like `open`, but returns None if there is no valid copy."""
        return self._open_if(self._find_valid)

    def _open_if(self, find: Callable[[], CopyRecord | None]) -> tuple[BinaryIO, CopyRecord] | None:
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as on_failure:
            pin(file := on_failure.enter_context(open(self.path, "rb")))
            # `find` goes by the path, which may have been given to another file.
            if (record := find()) and os.path.samestat(os.fstat(file.fileno()), os.stat(self.path)):
                mark_used(self._record_path)
                on_failure.pop_all()
                return file, record
        return None

    def _write(self, write: Write, size: int) -> tuple[BinaryIO, CopyRecord] | None:
        """Writes the copy and opens it. Returns None if the cache was cleared in between."""
        path, original = self.path, self._original
        original_state = (signature_of(original), hash_of(original)) if original else (0, 0)

        def new_record() -> CopyRecord | None:
            if not ((signature := signature_of(path)) and (checksum := hash_of(path))):
                return None
            record = CopyRecord(
                self._name, out.tell(), signature, checksum, *original_state, _boot_id()
            )
            return self._save_record(record)

        with ExitStack() as stack:
            with atomic_write(Path(path), sync=not _boot_id()) as file:
                pin(file)
                # This keeps the file pinned after it is closed, until it is open for reading.
                stack.callback(os.close, os.dup(file.fileno()))
                write(cast("BinaryIO", out := BudgetedFile(file, size)))
                out.finish()
                # File times are coarse. Backdating the copy lets even an immediate write to it
                # change its signature.
                with suppress(OSError):
                    os.utime(file.fileno(), (earlier := time.time() - 10, earlier))
            return self._open_if(new_record)

    def _find_valid(self) -> CopyRecord | None:
        """Returns the record if the copy and its original have the recorded content."""
        if not (record := self._read_record()) or record.name != self._name:
            return None
        if (current := self._with_current_signatures(record)) == record:
            return record
        is_doubtful = (current.signature, current.boot) != (record.signature, record.boot)
        if is_doubtful and hash_of(self.path) != record.checksum:
            return None
        differs = current.original_signature != record.original_signature
        if self._original and differs and hash_of(self._original) != record.original_checksum:
            return None
        return self._save_record(current)

    def _with_current_signatures(self, record: CopyRecord) -> CopyRecord:
        return record._replace(
            name=self._name,
            boot=_boot_id(),
            signature=signature_of(self.path),
            original_signature=signature_of(self._original) if self._original else 0,
        )

    def _read_record(self) -> CopyRecord | None:
        """Returns the stored record, or None if it is missing, damaged or of another version."""
        with suppress(OSError), open(self._record_path, "rb", buffering=0) as file:
            checksum, _, text = file.read().partition(b" ")
            if checksum == digest(text).encode():
                version, *fields = json.loads(text)
                return CopyRecord(*fields) if version == _RECORD_VERSION else None
        return None

    def _save_record(self, record: CopyRecord) -> CopyRecord:
        text = json.dumps([_RECORD_VERSION, *record])
        temporary = Path(f"{self._record_path}.{uuid.uuid4().hex}.partial")
        with suppress(OSError):  # A read-only cache is still usable.
            temporary.write_text(f"{digest(text.encode())} {text}")
            temporary.replace(self._record_path)
        return record


def copies_folder() -> str:
    return str(cache_root() / COPIES_FOLDER)


def cached_copy_path(key: str, version: str, write: Write, size: int) -> Path:
    """Returns the path of a valid copy, which `write` creates if there is none.

    The copy may be evicted unless the caller pins it.
    """
    with CachedCopy(copies_folder(), key, version).open(write, size)[0] as file:
        return Path(file.name)
