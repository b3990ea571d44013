"""Undecoded records, many at a time, and how streams are cut into them."""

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
    records: Blobs
    stores: Ints  # Each one's store, by its place in the dataset.
    places: Ints  # Its line or its byte offset there.

    @classmethod
    def of(cls, records: Blobs, store: int, places: Ints) -> Instances:
        return cls(records, np.full(len(records), store), places)

    def __len__(self) -> int:
        return len(self.stores)

    def __getitem__(self, rows: Selection) -> Instances:
        return Instances(take(self.records, rows), self.stores[rows], self.places[rows])


def joined(parts: Sequence[Instances]) -> Instances:
    """The parts in one buffer of their own, which keeps no other record's bytes alive."""
    offsets = offsets_of(np.concatenate([part.records.lengths for part in parts]))
    data, first = np.empty(offsets[-1], np.uint8), 0
    for records in (part.records for part in parts):
        places = offsets[first : (first := first + len(records))]
        _native.copy_runs([records.data], None, (records.starts, records.lengths, places), 1, data)
    return Instances(
        Blobs.packed(data, offsets),
        np.concatenate([part.stores for part in parts]),
        np.concatenate([part.places for part in parts]),
    )


def text_rows(
    store: DataStore, number: int, dialect: Dialect, encoding: str | None = None
) -> Iterator[Instances]:
    """A store's rows as UTF-8, each with its line end."""
    with store.open_read() as stream:
        pieces = _as_utf8(stream, encoding, store.id)
        try:
            for chunk in read_rows(lambda size: next(pieces, b""), dialect, store.id):
                yield Instances.of(chunk.rows, number, chunk.lines)
        except RowTooLongError as error:
            raise RecordTooLargeError(str(error)) from None
        except DataError as error:
            raise StreamError(str(error)) from None


def _as_utf8(stream: InputStream, encoding: str | None, label: str) -> Iterator[bytes]:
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


def recordio_payloads(store: DataStore, number: int) -> Iterator[Instances]:
    """The records before any damage come first, and then the error."""
    pending, offset, needed = bytearray(), 0, 0

    def corrupt(at: int, problem: str) -> str:
        return f"{store.id}, record at byte {at}: {problem}. It is damaged, or is not RecordIO."

    def refuse(index: int, reason: str) -> None:
        raise CorruptRecordError(corrupt(int(places[index]), reason))

    with store.open_read() as stream:
        while piece := read_some(stream):
            pending += piece
            if len(pending) < needed:
                continue
            data = np.frombuffer(pending, np.uint8)
            frames, used, needed, _, damage = split_frames("recordio", data)
            places = offset + frames.starts
            if used:
                yield Instances.of(payloads("recordio", frames, refuse), number, places)
            pending, offset = pending[used:], offset + used
            if damage:
                raise CorruptHeaderError(corrupt(offset, damage))
    if pending:
        problem = f"it takes {needed:,} bytes or more, but {len(pending):,} are left"
        raise CorruptRecordError(corrupt(offset, problem))
