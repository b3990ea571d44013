"""Reads TFRecord and RecordIO files, which are sequences of length-prefixed frames.

`split_frames` and `payloads` work on any buffer. `FramedRecords` adds an index over files.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.errors import DataError
from stoker.features.records.messages import Message
from stoker.features.records.survey import Survey
from stoker.formats.base import Reading, locate_rows, record_blocks
from stoker.order.lanes import Blocks
from stoker.runtime import check_stopped
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.scans import Result, scan_shards

Framing: TypeAlias = Literal["tfrecord", "recordio"]

_SHORT_READ = 4 << 10
_LONG_READ = 4 << 20
# When only the start of each record matters, records above this size are skipped with a seek.
_SEEK_THRESHOLD = 32 << 10


class FrameScan(NamedTuple):
    """The complete frames at the start of a buffer, and what follows them."""

    frames: Blobs
    used: int  # The number of bytes in `frames`.
    needed: int  # The size of the next frame if `exact`, and otherwise a lower bound for it.
    exact: bool  # Whether the buffer holds enough of the next frame to give its size.
    damage: str | None  # Why the bytes after `used` cannot be a frame, or None if they can.


def split_frames(framing: Framing, data: Bytes) -> FrameScan:
    """Finds the complete frames at the start of `data`, without copying them."""
    sizes, needed, exact, damage = _native.scan_frames(framing, data)
    offsets = offsets_of(sizes)
    return FrameScan(Blobs(data, offsets[:-1], sizes), int(offsets[-1]), needed, exact, damage)


def payloads(
    framing: Framing, frames: Blobs, reject: Callable[[int, str], object], check_crc: bool = True
) -> Blobs:
    """Strips the framing from complete frames. A bad frame is rejected, and its payload is empty.

    The result shares the buffer of `frames`, unless a RecordIO record is stored in several parts.
    """
    starts, lengths, joined_parts, errors = _native.unframe(framing, frames, check_crc)
    for index, reason in errors:
        reject(index, f"{reason}. Copy the file again")
    data = np.concatenate([frames.data, joined_parts]) if len(joined_parts) else frames.data
    return Blobs(data, starts, lengths)


def iter_frames(framing: Framing, files: Files, number: int, whole: bool) -> Iterator[Blobs]:
    """Yields the frames of a file in chunks.

    Unless `whole` is true, only the first few thousand bytes of a large frame are read. Its length
    then extends past the end of the buffer.
    """
    with files.open(number) as file:
        file_size, offset, read_size, frame_count = files.size(number), 0, _SHORT_READ, 0
        while offset < file_size:
            file.seek(offset)
            data = np.frombuffer(
                file.read(requested := min(read_size, file_size - offset)), np.uint8
            )
            frames, used, needed, exact, damage = split_frames(framing, data)
            remaining = file_size - offset - used
            if len(data) < requested or (remaining and (damage or needed > remaining)):
                problem = damage or f"it takes {needed:,} bytes or more, but {remaining:,} are left"
                raise _damage_error(
                    framing,
                    files.label(number),
                    frame_count + len(frames),
                    file_size - remaining,
                    problem,
                )
            if not whole and not used and exact and needed > _SEEK_THRESHOLD:
                frames = Blobs.packed(data, np.array([0, used := needed]))
                read_size = _SHORT_READ
            elif not whole and exact and needed > _SEEK_THRESHOLD:
                read_size = _SHORT_READ
            else:
                read_size = max(min(2 * read_size, _LONG_READ), needed if exact else 2 * needed)
            if used:
                yield frames
            offset, frame_count = offset + used, frame_count + len(frames)


def _damage_error(framing: Framing, file: str, record: int, offset: int, problem: str) -> DataError:
    remedy = "The file is damaged or cut short. Copy it again"
    if not offset:
        name = {"tfrecord": "TFRecord", "recordio": "RecordIO"}[framing]
        remedy += f", or pass compression= or format= if it is not plain {name}"
    return DataError(f"{file}, record {record} at byte {offset}: {problem}. {remedy}.")


def index_frames(
    files: Files, writer: IndexWriter, scan: Callable[..., Result], *arguments: Any
) -> Iterator[Result]:
    """Writes the index for `FramedRecords`, and yields each file's result.

    `scan` is a function for `scan_shards`, whose result has the `sizes` of the file's frames.
    """
    count = file_offset = 0
    for name in ("files", "offsets"):
        writer.append(name, np.zeros(1, np.int64))
    for number, result in enumerate(scan_shards(files, writer, scan, *arguments)):
        writer.append("offsets", file_offset + np.cumsum(result["sizes"]))
        file_offset += files.size(number)
        writer.append("files", np.array([count := count + len(result["sizes"])], np.int64))
        yield result


def scan_frames(
    files: Files,
    number: int,
    framing: Framing,
    inspect: Callable[[Blobs], object] = len,
    whole: bool = False,
) -> Result:
    """Returns the `sizes` of a file's frames, and calls `inspect` on each chunk of them."""
    sizes = [np.empty(0, np.int64)]
    for frames in iter_frames(framing, files, number, whole):
        check_stopped()
        sizes.append(frames.lengths)
        inspect(frames)
    return {"sizes": np.concatenate(sizes)}


def index_messages(
    framing: Framing, message: Message, files: Files, writer: IndexWriter, check_crc: bool = True
) -> dict[str, Any]:
    """Writes the index, and returns a survey of the keys in all the valid records."""
    total = Survey(message)
    results = index_frames(files, writer, _scan_messages, framing, message, check_crc)
    for number, result in enumerate(results):
        total.merge(result["survey"], files.label(number))
    return total.to_json()


def _scan_messages(
    files: Files, number: int, framing: Framing, message: Message, check_crc: bool
) -> Result:
    survey = Survey(message)

    def inspect(frames: Blobs) -> None:
        survey.add(_valid_payloads(framing, frames, check_crc), files.label(number))

    return scan_frames(files, number, framing, inspect, whole=True) | {"survey": survey.to_json()}


def _valid_payloads(framing: Framing, frames: Blobs, check_crc: bool) -> Blobs:
    bad_indices: list[int] = []
    records = payloads(framing, frames, lambda index, _: bad_indices.append(index), check_crc)
    return take(records, np.delete(np.arange(len(records)), bad_indices))


class Records(ABC):
    """Random access to the byte strings in a set of files. Subclasses must be picklable."""

    files: Files
    starts: Ints  # The first record of each file, then the number of records.
    meta: dict[str, Any]  # The metadata that was collected during indexing.
    needs_whole_files = False  # Whether a remote file is downloaded in full to read any record.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def read(self, rows: Ints, reading: Reading) -> Blobs:
        """Returns the records at `rows`. A rejected record is empty."""

    def extents(self, rows: Ints) -> Extents | None:
        return None

    def shard_starts(self) -> Ints | None:
        return self.starts

    def blocks(self) -> Blocks:
        return record_blocks(self.files, self.starts, whole=self.needs_whole_files)

    def identity(self) -> Any:
        return [len(self), self.files.content_digest()]

    def describe(self, row: int) -> str:
        numbers, positions = locate_rows(self.starts, np.array([row]))
        return f"{self.files.label(int(numbers[0]))}, record {positions[0]}"


class FramedRecords(Records):
    """The records of indexed TFRecord or RecordIO files.

    `index["offsets"]` holds the start of each frame as if all the files were concatenated, followed
    by the total size. That takes 8 bytes for each record.
    """

    def __init__(
        self, framing: Framing, files: Files, index: Index, check_crc: bool = True
    ) -> None:
        self.files, self.starts, self.meta = files, index["files"], index.meta
        self.index, self._framing, self._check_crc = index, framing, check_crc
        self._file_offsets = offsets_of(files.sizes)

    def extents(self, rows: Ints) -> Extents:
        starts, stops = (self.index.take("offsets", positions) for positions in (rows, rows + 1))
        return Extents(*locate_rows(self._file_offsets, starts), stops - starts)

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        frames = self.files.read(*self.extents(rows), reading.runtime)
        return payloads(self._framing, frames, reading.reject, self._check_crc)

    def describe(self, row: int) -> str:
        return f"{super().describe(row)} at byte {self.extents(np.array([row])).starts[0]}"
