"""Splits streams into instances, which are undecoded rows or records."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, Selection, offsets_of, take
from stoker.compat.mlio.errors import (
    CorruptHeaderError,
    CorruptRecordError,
    RecordTooLargeError,
    StreamError,
)
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.streams import InputStream, read_some
from stoker.errors import DataError
from stoker.formats.frames import payloads, split_frames
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import RowTooLongError, read_rows

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True, slots=True, eq=False)
class Instances:
    """A chunk of undecoded records, with the origin of each."""

    records: Blobs
    stores: Ints  # The position of each record's store in the dataset.
    positions: Ints  # Each record's line number or byte offset in its store.

    @classmethod
    def of(cls, records: Blobs, store: int, positions: Ints) -> Instances:
        return cls(records, np.full(len(records), store), positions)

    def __len__(self) -> int:
        return len(self.stores)

    def __getitem__(self, rows: Selection) -> Instances:
        return Instances(take(self.records, rows), self.stores[rows], self.positions[rows])


def concat_instances(parts: Sequence[Instances]) -> Instances:
    """Copies the parts into a new buffer, so that the buffers they came from can be freed."""
    offsets = offsets_of(np.concatenate([part.records.lengths for part in parts]))
    data, row = np.empty(offsets[-1], np.uint8), 0
    for records in (part.records for part in parts):
        positions = offsets[row : (row := row + len(records))]
        _native.copy_runs(
            [records.data], None, (records.starts, records.lengths, positions), 1, data
        )
    return Instances(
        Blobs.packed(data, offsets),
        np.concatenate([part.stores for part in parts]),
        np.concatenate([part.positions for part in parts]),
    )


def text_rows(
    store: DataStore, store_index: int, dialect: Dialect, encoding: str | None = None
) -> Iterator[Instances]:
    """Yields a store's rows as UTF-8, each with its line ending."""
    with store.open_read() as stream:
        pieces = _as_utf8(stream, encoding, store.id)
        try:
            for chunk in read_rows(lambda size: next(pieces, b""), dialect, store.id):
                yield Instances.of(chunk.rows, store_index, chunk.lines)
        except RowTooLongError as error:
            raise RecordTooLargeError(str(error)) from None
        except DataError as error:
            raise StreamError(str(error)) from None


def _as_utf8(stream: InputStream, encoding: str | None, label: str) -> Iterator[bytes]:
    """Yields a stream's text as UTF-8. Without `encoding`, it follows the byte-order mark."""
    pieces, head = iter(lambda: read_some(stream), b""), b""
    while len(head) < 4 and (piece := next(pieces, b"")):
        head += piece
    encoding = encoding or next((_BOMS[bom] for bom in _BOMS if head.startswith(bom)), "utf-8")
    if codecs.lookup(encoding).name == "utf-8":
        yield from chain([head], pieces)
        return
    try:
        yield from map(str.encode, codecs.iterdecode(chain([head], pieces), encoding))
    except UnicodeError as error:
        raise StreamError(f"{label} is not {encoding} text ({error}). Set its encoding.") from None


def recordio_payloads(store: DataStore, store_index: int) -> Iterator[Instances]:
    """Yields a store's RecordIO payloads. At a damaged one, it raises after the earlier ones."""
    pending, offset, bytes_needed = bytearray(), 0, 0

    def message(byte_offset: int, problem: str) -> str:
        return (
            f"{store.id}, record at byte {byte_offset}: {problem}. "
            "It is damaged, or is not RecordIO."
        )

    def raise_error(index: int, reason: str) -> None:
        raise CorruptRecordError(message(int(positions[index]), reason))

    with store.open_read() as stream:
        while piece := read_some(stream):
            pending += piece
            if len(pending) < bytes_needed:
                continue
            data = np.frombuffer(pending, np.uint8)
            frames, bytes_used, bytes_needed, _, damage = split_frames("recordio", data)
            positions = offset + frames.starts
            if bytes_used:
                yield Instances.of(
                    payloads("recordio", frames, raise_error), store_index, positions
                )
            pending, offset = pending[bytes_used:], offset + bytes_used
            if damage:
                raise CorruptHeaderError(message(offset, damage))
    if pending:
        problem = f"it takes {bytes_needed:,} bytes or more, but {len(pending):,} are left"
        raise CorruptRecordError(message(offset, problem))
