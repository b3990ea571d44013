"""Files that are one framed record after another: TFRecord and RecordIO.

`split_frames` and `payloads` work on any buffer. `FramedRecords` adds an index over files.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, offsets_of
from stoker.errors import DataError
from stoker.formats.base import Reading, locate_rows
from stoker.storage.cache import progress
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import in_turn

Framing: TypeAlias = Literal["tfrecord", "recordio"]

_SHORT_READ = 4 << 10
_LONG_READ = 4 << 20
# Larger records are hopped over, when only their first bytes matter.
_HOP = 32 << 10


class Split(NamedTuple):
    frames: Blobs  # The whole frames that the buffer starts with.
    used: int  # The bytes that they take.
    needed: int  # The next frame takes this many bytes, or more unless `exact`.
    exact: bool
    damage: str | None  # Why the bytes from `used` on are no frame, if they cannot be one.


def split_frames(framing: Framing, data: Bytes) -> Split:
    sizes, needed, exact, damage = _native.scan_frames(framing, data)
    offsets = offsets_of(sizes)
    return Split(Blobs(data, offsets[:-1], sizes), int(offsets[-1]), needed, exact, damage)


def payloads(
    framing: Framing, frames: Blobs, reject: Callable[[int, str], object], check_crc: bool = True
) -> Blobs:
    """What whole frames hold, in the same buffer if none is in parts. A bad one is empty."""
    starts, lengths, joined, bad = _native.unframe(framing, frames, check_crc)
    for index, reason in bad:
        reject(index, f"{reason}. Copy the file again")
    data = np.concatenate([frames.data, joined]) if len(joined) else frames.data
    return Blobs(data, starts, lengths)


def each_run(framing: Framing, files: Files, number: int, whole: bool) -> Iterator[Blobs]:
    """A file's frames, some at a time. Unless `whole`, a large frame runs past the end of its
    buffer, which then holds only its first few thousand bytes."""
    size, offset, length, count = int(files.sizes[number]), 0, _SHORT_READ, 0
    with files.open(number) as file:
        while offset < size:
            file.seek(offset)
            data = np.frombuffer(file.read(wanted := min(length, size - offset)), np.uint8)
            frames, used, needed, exact, damage = split_frames(framing, data)
            left = size - offset - used
            if len(data) < wanted or (left and (damage or needed > left)):
                problem = damage or f"it takes {needed:,} bytes or more, but {left:,} are left"
                raise _damaged(
                    framing, files.label(number), count + len(frames), size - left, problem
                )
            if not whole and not used and exact and needed > _HOP:
                frames = Blobs.packed(data, np.array([0, used := needed]))
                length = _SHORT_READ
            elif not whole and exact and needed > _HOP:
                length = _SHORT_READ
            else:
                length = max(min(2 * length, _LONG_READ), needed if exact else 2 * needed)
            if used:
                yield frames
            offset, count = offset + used, count + len(frames)


def _damaged(framing: Framing, file: str, record: int, offset: int, problem: str) -> DataError:
    remedy = "The file is damaged or cut short. Copy it again"
    if not offset:
        name = {"tfrecord": "TFRecord", "recordio": "RecordIO"}[framing]
        remedy += f", or pass compression= or format= if it is not plain {name}"
    return DataError(f"{file}, record {record} at byte {offset}: {problem}. {remedy}.")


def index_frames(
    framing: Framing, files: Files, writer: IndexWriter, whole: bool
) -> Iterator[tuple[int, Blobs]]:
    """Writes the index of `FramedRecords`, showing each file's number and frames on the way."""
    count = total = 0
    for name in ("files", "offsets"):
        writer.append(name, np.zeros(1, np.int64))
    with progress("Indexing", int(files.sizes.sum())) as bar:
        for number in in_turn(files):
            for frames in each_run(framing, files, number, whole):
                writer.append("offsets", ends := total + np.cumsum(frames.lengths))
                bar.update(int(ends[-1]) - total)
                count, total = count + len(frames), int(ends[-1])
                yield number, frames
            writer.append("files", np.array([count], np.int64))


class Records(ABC):
    """Byte strings with random access. `index["files"]` has each file's first, then the total."""

    def __init__(self, files: Files, index: Index) -> None:
        self.files, self.index = files, index

    def __len__(self) -> int:
        return int(self.index["files"][-1])

    @abstractmethod
    def read(self, rows: Ints, reading: Reading) -> Blobs:
        """The records. One that is rejected is empty."""

    def extents(self, rows: Ints) -> Extents | None:
        """See `Source.extents`."""
        return None

    def describe(self, row: int) -> str:
        numbers, places = locate_rows(self.index["files"], np.array([row]))
        return f"{self.files.label(int(numbers[0]))}, record {places[0]}"


class FramedRecords(Records):
    """`index["offsets"]` has where each frame starts if all files are laid end to end, then the
    total: 8 bytes a record."""

    def __init__(
        self, framing: Framing, files: Files, index: Index, check_crc: bool = True
    ) -> None:
        super().__init__(files, index)
        self._framing, self._check_crc = framing, check_crc
        self._bases = offsets_of(files.sizes)

    def extents(self, rows: Ints) -> Extents:
        offsets = self.index["offsets"]
        starts = offsets[rows]
        numbers, places = locate_rows(self._bases, starts)
        return Extents(numbers, places, offsets[1:][rows] - starts)

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        frames = self.files.read(*self.extents(rows), reading.runtime)
        return payloads(self._framing, frames, reading.reject, self._check_crc)

    def describe(self, row: int) -> str:
        offset = locate_rows(self._bases, self.index["offsets"][row : row + 1])[1][0]
        return f"{super().describe(row)} at byte {offset}"
