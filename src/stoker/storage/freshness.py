"""Whether an index was made from the local files as they are now.

Equal sizes and modification times do not settle that. An index holds its files' signatures and
samples, and beside it lies a record, `NAME.seen`, of how this machine last saw the files.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from stoker import _native
from stoker.columns import Ints, take
from stoker.storage.files import Files, digest
from stoker.storage.index_file import IndexFile
from stoker.storage.signatures import watch_of

SAMPLES = "samples of the files"


class LocalFiles:
    """The users' local files behind an index. They are looked at once, on first need."""

    def __init__(self, lists: Sequence[Files], index_path: Path, version: str) -> None:
        local = (files for files in lists if files.prefix[:1] in (b"", b"/"))
        self._parts = [(files, watch_of(files)) for files in local]
        self._index_path, self._version = index_path, version
        self._record = Path(f"{index_path}.seen")

    @cached_property
    def _status(self) -> tuple[Ints, Ints]:
        found = [
            _native.file_signatures(files.prefix, take(files.names, watch.originals()))
            for files, watch in self._parts
        ]
        return _joined(part[0] for part in found), _joined(part[1] for part in found)

    @property
    def signatures(self) -> Ints:
        return self._status[0]

    @cached_property
    def samples(self) -> Ints:
        return _joined(watch.sample(files, watch.originals()) for files, watch in self._parts)

    def made(self, index: IndexFile) -> bool:
        """Whether the index was made from these files or from equal ones."""
        if np.array_equal(index.signatures(), self.signatures):
            return True
        last, now = self._last_seen(), self._seen(index)
        if last == now:
            return True
        # Samples stand for large files only where there is no sign of a write: on a machine that
        # meets its own copies for the first time, or where only the inode numbers have changed.
        written = last["times"] != now["times"] if last else index.path == self._index_path
        if written and not all(watch.samples_all_bytes(files) for files, watch in self._parts):
            return False
        return np.array_equal(index.whole(SAMPLES), self.samples)

    def watch(self, signatures: Ints, samples: Ints) -> None:
        """From here on, reading compares the files with these."""
        start = 0
        for _, watch in self._parts:
            part = slice(start, start := start + len(watch.originals()))
            watch.expect(signatures[part], samples[part])

    def remember(self, index: IndexFile) -> None:
        if self.signatures.any() and (now := self._seen(index)) != self._last_seen():
            with suppress(OSError):  # A cache that is read-only still serves.
                self._record.write_text(json.dumps(now))

    def _seen(self, index: IndexFile) -> dict[str, str]:
        signatures, times = (digest(array.tobytes()) for array in self._status)
        about = {"version": self._version, "index": index.checksum}
        return {**about, "signatures": signatures, "times": times}

    def _last_seen(self) -> dict[str, str] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            last: dict[str, str] = json.loads(self._record.read_bytes())
            if last["version"] == self._version and last["times"]:
                return last
        return None


def _joined(arrays: Iterable[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])
