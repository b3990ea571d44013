"""Finds, loads and stores the parts of one kind of scan, in the cache and the `index_dir`."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from stoker.runtime import stopping_pool, wait_interruptibly
from stoker.storage import parts
from stoker.storage.cache import cache_root
from stoker.storage.claims import Claims, is_claim
from stoker.storage.files import Files
from stoker.storage.part_folders import Entry, LocalFolder, PartFolder, shared_folder
from stoker.storage.parts import Result

log = logging.getLogger("stoker")

FOLDER = "parts"
_READ_THREADS = 16
# The folder is listed again only after this many times as long as the last listing took.
_LISTING_RATIO = 20


class Stored(NamedTuple):
    """A part, and where it is."""

    folder: PartFolder
    entry: Entry


class PartStore:
    """New parts go to the `index_dir`, or to the cache if there is none or it cannot be written."""

    def __init__(self, files: Files, name: str) -> None:
        name = f"{FOLDER}/{name}"
        self._local = LocalFolder(cache_root() / "indexes" / name)
        self.claims = Claims(shared_folder(files, name) or self._local, self._local)
        self._listing: dict[str, Entry] = {}
        self._next_listing = 0.0

    def listing(self) -> dict[str, Entry]:
        """Returns the parts and the claims in the folder for new parts, as of a moment ago."""
        if (start := time.monotonic()) >= self._next_listing:
            self._next_listing = float("inf")  # Other threads use the old listing meanwhile.
            self._listing = {entry.name: entry for entry in _entries(self.claims.folder)}
            self.claims.observe(self._listing.values())
            self._next_listing = start + _LISTING_RATIO * (time.monotonic() - start)
        return self._listing

    def locate(
        self, paths: Sequence[bytes], groups: dict[str, Sequence[bytes]]
    ) -> dict[bytes, tuple[Stored, int]]:
        """Returns the part of each stored key, and its position there.

        `groups` has the keys that are wanted, under the names that their parts would have.
        """
        listings = {self.claims.folder: [*self.listing().values()]}
        if self.claims.folder is not self._local:
            listings[self._local] = _entries(self._local)
        stored = {
            entry.name: Stored(folder, entry)
            for folder, entries in listings.items()
            for entry in entries
            if not is_claim(entry)
        }
        keys_of = {stored[name]: keys for name, keys in groups.items() if name in stored}
        if len(keys_of) < len(groups):
            others = [stored[name] for name in parts.related_names(stored.keys() - groups, paths)]
            with stopping_pool(_READ_THREADS, "stoker-parts") as pool:
                futures = {
                    part: pool.submit(_read_keys, part) for part in sorted(others, key=_name)
                }
                read = {part: wait_interruptibly(keys).result() for part, keys in futures.items()}
            if read:
                self._remove_outdated(read, {key for keys in groups.values() for key in keys})
            keys_of = read | keys_of
        return {
            key: (part, position)
            for part, keys in keys_of.items()
            for position, key in enumerate(keys)
        }

    def _remove_outdated(
        self, keys_of: dict[Stored, Sequence[bytes]], wanted: Collection[bytes]
    ) -> None:
        """Removes the parts in the cache whose files have all changed."""
        paths = {key[: parts.PATH_BYTES] for key in wanted}
        for part, keys in keys_of.items():
            if part.folder is self._local and all(
                key not in wanted and key[: parts.PATH_BYTES] in paths for key in keys
            ):
                with suppress(OSError):
                    part.folder.remove(part.entry.name)

    def load_new(self, name: str) -> list[Result] | None:
        """Loads a part that another process has just stored."""
        with suppress(OSError):
            if entry := self.claims.folder.find(name):
                return load(Stored(self.claims.folder, entry))
        return None

    def save(self, name: str, keys: Sequence[bytes], frame: bytes) -> None:
        """Stores a part. If that fails, the index can still be built."""
        data = b"".join([*keys, frame])
        try:
            self.claims.finish(name, data)
        except OSError as error:
            log.debug("A part of an index is not shared. %s", error)
            with suppress(OSError):
                self._local.write(name, data)


def load(part: Stored) -> list[Result] | None:
    """Returns the results in a part, or None if it is gone or damaged. Damage removes it."""
    folder, entry = part
    with suppress(OSError):
        data = folder.read(entry, entry.size)
        if is_claim(entry._replace(size=len(data))):
            return None
        if keys := parts.read_keys(entry.name, data):
            results = parts.decode(memoryview(data)[parts.head_size(entry.name) :])
            if results is not None and len(results) == len(keys):
                return results
        folder.remove(entry.name)
    return None


def _name(part: Stored) -> str:
    return part.entry.name


def _entries(folder: PartFolder) -> list[Entry]:
    with suppress(OSError):  # Without the right to list, nothing is reused.
        return folder.entries()
    return []


def _read_keys(part: Stored) -> Sequence[bytes]:
    folder, entry = part
    with suppress(OSError):
        return parts.read_keys(entry.name, folder.read(entry, parts.head_size(entry.name))) or []
    return []
