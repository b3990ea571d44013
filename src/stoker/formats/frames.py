"""Files that are one framed record after another: TFRecord and RecordIO.

`split_frames` and `payloads` work on any buffer. `FramedRecords` adds an index over files.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.errors import DataError
from stoker.features.records.messages import Message
from stoker.features.records.survey import Survey
from stoker.formats.base import Reading, locate_rows
from stoker.order.lanes import Blocks, even_blocks
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import scan_files

T = TypeVar("T")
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
    framing: Framing,
    files: Files,
    writer: IndexWriter,
    look: Callable[[int, Iterator[Blobs]], T],
    whole: bool,
) -> Iterator[T]:
    """Writes the index of `FramedRecords`, and gives `look(number, runs)` for each file."""

    def scan(number: int) -> tuple[Ints, T]:
        sizes = [np.empty(0, np.int64)]

        def runs() -> Iterator[Blobs]:
            for frames in each_run(framing, files, number, whole):
                sizes.append(frames.lengths)
                yield frames

        seen = look(number, rest := runs())
        deque(rest, 0)
        return np.concatenate(sizes), seen

    count, bases = 0, offsets_of(files.sizes)
    for name in ("files", "offsets"):
        writer.append(name, np.zeros(1, np.int64))
    for number, (sizes, seen) in enumerate(scan_files(files, scan)):
        writer.append("offsets", bases[number] + np.cumsum(sizes))
        writer.append("files", np.array([count := count + len(sizes)], np.int64))
        yield seen


def index_messages(
    framing: Framing, message: Message, files: Files, writer: IndexWriter, check_crc: bool = True
) -> dict[str, Any]:
    """`index_frames` with a survey of every sound record, so that no late key is missed."""

    def look(number: int, runs: Iterator[Blobs]) -> Survey:
        survey = Survey(message)
        for frames in runs:
            survey.add(_sound(framing, frames, check_crc), files.label(number))
        return survey

    total = Survey(message)
    for number, survey in enumerate(index_frames(framing, files, writer, look, whole=True)):
        total.merge(survey, files.label(number))
    return total.to_json()


def _sound(framing: Framing, frames: Blobs, check_crc: bool) -> Blobs:
    bad: list[int] = []
    records = payloads(framing, frames, lambda index, _: bad.append(index), check_crc)
    return take(records, np.delete(np.arange(len(records)), bad))


class Records(ABC):
    """Byte strings in files, with random access. They are picklable."""

    files: Files
    starts: Ints  # The first record of each file, then the number of records.
    meta: dict[str, Any]  # What was noted while they were indexed.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def read(self, rows: Ints, reading: Reading) -> Blobs:
        """The records. One that is rejected is empty."""

    def extents(self, rows: Ints) -> Extents | None:
        return None

    def blocks(self) -> Blocks:
        return even_blocks(self.starts, self.files.sizes, self.files.store.remote)

    def identity(self) -> Any:
        return [len(self), self.files.content_digest()]

    def describe(self, row: int) -> str:
        numbers, places = locate_rows(self.starts, np.array([row]))
        return f"{self.files.label(int(numbers[0]))}, record {places[0]}"


class FramedRecords(Records):
    """`index["offsets"]` has where each frame starts if all files are laid end to end, then the
    total: 8 bytes a record."""

    def __init__(
        self, framing: Framing, files: Files, index: Index, check_crc: bool = True
    ) -> None:
        self.files, self.starts, self.meta = files, index["files"], index.meta
        self.index, self._framing, self._check_crc = index, framing, check_crc
        self._bases = offsets_of(files.sizes)

    def extents(self, rows: Ints) -> Extents:
        starts, stops = (self.index.take("offsets", places) for places in (rows, rows + 1))
        return Extents(*locate_rows(self._bases, starts), stops - starts)

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        frames = self.files.read(*self.extents(rows), reading.runtime)
        return payloads(self._framing, frames, reading.reject, self._check_crc)

    def describe(self, row: int) -> str:
        return f"{super().describe(row)} at byte {self.extents(np.array([row])).starts[0]}"
