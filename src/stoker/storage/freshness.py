"""Decides whether an index was built from the local files as they are now.

Equal sizes and modification times are not enough for that. An index also holds its files'
signatures and content hashes (see `signatures.py`). A record beside the index, `NAME.seen`, holds
the signatures with which this machine last accepted the files.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from stoker import _native
from stoker.columns import Ints
from stoker.storage.files import Files, digest
from stoker.storage.index_file import IndexFile
from stoker.storage.signatures import detector_of

# The name of the array in every index that holds the content hashes.
CONTENT_HASHES = "samples of the files"


def may_have_signatures(files: Files) -> bool:
    """Whether some of the files may be local. Members of an archive have only their stamps."""
    return files.prefix[:1] in (b"", b"/") and not hasattr(type(files.store), "members")


class LocalFiles:
    """The local files that an index describes. Their state is read once, on first use."""

    def __init__(self, lists: Sequence[Files], index_path: Path, version: str) -> None:
        stored_lists = (files.originals for files in lists)
        local_lists = filter(may_have_signatures, stored_lists)
        self._parts = [(files, detector_of(files)) for files in local_lists]
        self._index_path, self._version = index_path, version
        self._record_path = Path(f"{index_path}.seen")

    @cached_property
    def _signatures_and_times(self) -> tuple[Ints, Ints]:
        pairs = [_native.file_signatures(files.prefix, files.names) for files, _ in self._parts]
        return _concatenate(pair[0] for pair in pairs), _concatenate(pair[1] for pair in pairs)

    @property
    def signatures(self) -> Ints:
        return self._signatures_and_times[0]

    @cached_property
    def hashes(self) -> Ints:
        return _concatenate(
            detector.compute_hashes(files, np.arange(len(files))) for files, detector in self._parts
        )

    def match(self, index: IndexFile) -> bool:
        """Whether the index was built from these files, or from files with equal content."""
        if np.array_equal(index.signatures(), self.signatures):
            return True
        saved, current = self._saved_record(), self._current_record(index)
        if saved == current:
            return True
        # The hashes of large files cover only some bytes, so they are trusted only if nothing
        # suggests a write: when this machine first uses a shared index with its own copy of the
        # data, or when only the inode numbers have changed.
        if saved:
            may_be_modified = saved["times"] != current["times"]
        else:
            may_be_modified = index.path == self._index_path
        fully_hashed = (detector.hashes_all_bytes(files) for files, detector in self._parts)
        if may_be_modified and not all(fully_hashed):
            return False
        return np.array_equal(index.whole(CONTENT_HASHES), self.hashes)

    def check_later_reads_against(self, signatures: Ints, hashes: Ints) -> None:
        """Makes later reads check the files against these signatures and hashes."""
        start = 0
        for files, detector in self._parts:
            part = slice(start, start := start + len(files))
            detector.expect(signatures[part], hashes[part])

    def remember_match(self, index: IndexFile) -> None:
        """Records that the files match the index, so the next open need not hash them."""
        if not self.signatures.any():
            return
        if (current := self._current_record(index)) != self._saved_record():
            with suppress(OSError):  # A read-only cache is still usable.
                self._record_path.write_text(json.dumps(current))

    def _current_record(self, index: IndexFile) -> dict[str, str]:
        signatures, times = (digest(array.tobytes()) for array in self._signatures_and_times)
        identity = {"version": self._version, "index": index.checksum}
        return {**identity, "signatures": signatures, "times": times}

    def _saved_record(self) -> dict[str, str] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved: dict[str, str] = json.loads(self._record_path.read_bytes())
            if saved["version"] == self._version and saved["times"]:
                return saved
        return None


def _concatenate(arrays: Iterable[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])
