"""Reads a split's tar files, through either Energon's `.tar.idx` files or Stoker's tar index."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Column, Ints, offsets_of, with_nulls
from stoker.errors import DataError
from stoker.features.extensions import Decoders
from stoker.formats.base import Reading, locate_rows
from stoker.formats.energon.layout import Folder, Split
from stoker.formats.tar import KEY, TarSource
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.scans import Result, scan_shards

# Decides whether to read a part, given its extension in lower case.
PartFilter: TypeAlias = Callable[[str], bool]

_INDEX_VERSION = 1
_REMEDY = "Run `energon prepare` again"


class Shards(ABC):
    """Random access to the parts of the samples in a list of tar files."""

    files: Files
    # The first sample of each shard, then the number of samples.
    starts: Ints

    @abstractmethod
    def read(self, rows: Ints, needs_part: PartFilter, reading: Reading) -> dict[str, Column]:
        """Returns the keys, and each wanted part that occurs in any of these samples."""

    @abstractmethod
    def extents(self, rows: Ints, needs_part: PartFilter) -> Extents: ...

    @abstractmethod
    def describe(self, row: int) -> str: ...


class ScannedShards(Shards):
    """Uses Stoker's tar index, which locates every member, so only wanted parts are read."""

    def __init__(self, files: Files, counts: list[int]) -> None:
        self.files, self._tar = files, TarSource(files, Decoders(), allow_missing_end=True)
        self.starts = offsets_of(counts)
        self.parts = [name for name in self._tar.features if name != KEY]
        for shard, actual in enumerate(np.diff(self._tar.file_starts).tolist()):
            _check_count(files.label(shard), actual, counts[shard])

    def read(self, rows: Ints, needs_part: PartFilter, reading: Reading) -> dict[str, Column]:
        return self._tar.read(rows, [KEY, *filter(needs_part, self.parts)], reading)

    def extents(self, rows: Ints, needs_part: PartFilter) -> Extents:
        return self._tar.extents(rows, [*filter(needs_part, self.parts)])

    def describe(self, row: int) -> str:
        return self._tar.describe(row)

    def rows_of(self, shard: int, keys: set[str]) -> list[int]:
        """Returns the positions within a shard of the samples that have these keys."""
        stored = self._tar.keys(np.arange(*self.starts[shard : shard + 2]))
        return [row for row, key in enumerate(stored) if key.decode(errors="replace") in keys]


class IndexedShards(Shards):
    """Uses `.tar.idx` files, so opening scans no shard, but each sample is read whole."""

    def __init__(self, files: Files, indexes: Files, counts: list[int]) -> None:
        self.files, self.starts = files, offsets_of(counts)
        for shard, size in enumerate(indexes.sizes.tolist()):
            # The file holds an 8-byte offset for each sample, and one for the end.
            _check_count(indexes.label(shard), max(size // 8 - 1, 0), counts[shard])
        self._index = open_index("energon", _INDEX_VERSION, indexes, _build, by_shard=True)
        for shard in np.flatnonzero(self._index["ends"] > files.sizes).tolist():
            raise DataError(
                f"{files.label(shard)} is shorter than its .idx file says. Copy the shard again."
            )

    def extents(self, rows: Ints, needs_part: PartFilter) -> Extents:
        shards = locate_rows(self.starts, rows)[0]
        # Each shard has one offset more than it has samples.
        starts, stops = (self._index.take("offsets", rows + shards + step) for step in (0, 1))
        return Extents(shards, starts, stops - starts)

    def read(self, rows: Ints, needs_part: PartFilter, reading: Reading) -> dict[str, Column]:
        samples = self.files.read(*self.extents(rows, needs_part), reading.runtime)
        keys, members = _native.tar_members(samples)
        if None in keys:
            for index in (index for index, key in enumerate(keys) if key is None):
                reading.reject(index, f"it is damaged, or its .idx file is out of date. {_REMEDY}")
        columns: dict[str, Column] = {KEY: Blobs.of(key or b"" for key in keys)}
        for name in filter(needs_part, members):
            member_rows, starts, lengths = members[name].reshape(-1, 3).T.copy()
            present = Blobs(samples.data, samples.starts[member_rows] + starts, lengths)
            columns[name] = with_nulls(present, np.bincount(member_rows, minlength=len(rows)) > 0)
        return columns

    def describe(self, row: int) -> str:
        shards, positions = locate_rows(self.starts, np.array([row]))
        return f"{self.files.label(int(shards[0]))}, sample {positions[0]}"


def open_shards(folder: Folder, split: Split, use_indexes: bool) -> Shards:
    files = folder.files.take(map(folder.require_file, split.names))
    idx_numbers = [folder.find(f"{name}.idx") for name in split.names]
    indexes = [number for number in idx_numbers if number is not None]
    if use_indexes and len(indexes) == len(files):
        return IndexedShards(files, folder.files.take(indexes), split.counts)
    return ScannedShards(files, split.counts)


def excluded_rows(shards: Shards, split: Split) -> Ints:
    """Returns the samples that are excluded by key. Only the affected shards are scanned."""
    positions = sorted(split.excluded)
    if not positions:
        return np.empty(0, np.int64)
    if isinstance(shards, ScannedShards):
        scanned, numbers = shards, positions
    else:
        scanned = ScannedShards(shards.files.take(positions), [split.counts[i] for i in positions])
        numbers = list(range(len(positions)))
    rows = [
        shards.starts[position] + row
        for position, number in zip(positions, numbers, strict=True)
        for row in scanned.rows_of(number, split.excluded[position])
    ]
    return np.array(rows, np.int64)


def _check_count(label: str, actual: int, stated: int) -> None:
    if actual != stated:
        raise DataError(f"{label} has {actual:,} samples, but .nv-meta says {stated:,}. {_REMEDY}.")


def _scan(indexes: Files, number: int) -> Result:
    data = indexes.read_bytes(number)
    offsets = np.frombuffer(data.ljust(8, b"\0"), "<i8", max(len(data) // 8, 1))
    if len(data) % 8 or offsets[0] < 0 or (offsets[1:] <= offsets[:-1]).any():
        raise DataError(f"{indexes.label(number)} is damaged. {_REMEDY}.")
    return {"offsets": offsets}


def _build(indexes: Files, writer: IndexWriter) -> dict[str, Any]:
    for result in scan_shards(indexes, writer, _scan):
        writer.append("offsets", result["offsets"])
        writer.append("ends", result["offsets"][-1:])
    return {}
