"""Megatron's indexed datasets: a `.bin` file of tokens, and an `.idx` file that is used in place.

The `.idx` file has a header and then four arrays: each sequence's length (int32), each sequence's
byte offset in the `.bin` file (int64), each document's first sequence followed by the end of the
last document (int64), and, if it is multimodal, each sequence's mode (int8).
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.columns import Column, Ints, Ragged, offsets_of, runs
from stoker.errors import DataError, OptionError, check_choice
from stoker.features import nested
from stoker.features.values import Value
from stoker.formats.base import ListLengths, Reading, RecordSource, locate_rows
from stoker.formats.layout.plan import Layout
from stoker.formats.layout.sampling import read_heads
from stoker.formats.layout.token_files import MEGATRON_MAGIC, megatron_pairs
from stoker.formats.tokens.headers import as_stored_dtype, common_dtype
from stoker.formats.tokens.items import Lookup, MappedTokens, file_map, read_items
from stoker.storage.compression import expand_measured
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index

_INDEX_VERSION = 1
# The magic bytes, the version, the dtype's code, and the lengths of the first and third arrays.
_HEADER = struct.Struct("<9sQBQQ")
# Codes 9 and 10 are those of Megatron-DeepSpeed.
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2", "<u4", "<u8"], 1))
_DAMAGED = "its entry in the .idx file is damaged. Copy that file again"


def open_megatron(
    files: Files,
    *,
    layout: Layout,
    rows: Literal["documents", "sequences"] = "documents",
    dtype: Any = None,
) -> MegatronSource:
    check_choice("rows", rows, ["documents", "sequences"])
    data, indexes = map(expand_measured, megatron_pairs(files, layout.listed))
    source = MegatronSource(data, indexes, rows == "documents")
    if dtype is not None and as_stored_dtype(dtype) != source.dtype:
        raise OptionError(
            f"{indexes.label(0)} says that the tokens are {source.dtype}. Leave out dtype."
        )
    return source


class _Spans(NamedTuple):
    """Where some rows lie. A damaged row is empty."""

    numbers: Ints
    sequences: Ints  # Two arrays: each row's first sequence, and the one after its last.
    starts: Ints  # The row's first token in the file.
    lengths: Ints
    damaged: Ints  # The positions of the damaged rows.


class MegatronSource(RecordSource, MappedTokens):
    """One row for each document, and for each sequence that belongs to no document."""

    def __init__(self, files: Files, indexes: Files, by_document: bool) -> None:
        self.files, self._indexes, self._by_document = files, indexes, by_document
        self._summary = summary = open_index("megatron", _INDEX_VERSION, indexes, _build)
        self.dtype = np.dtype(summary.meta["dtype"])
        self._counts = np.array(summary["sequences"])
        self._mode_starts = np.array(summary["mode_starts"])
        self._documents = summary["documents"] * by_document
        # The number of sequences that belong to documents.
        self._grouped = summary["grouped"] * by_document
        self._starts = offsets_of(self._documents + self._counts - self._grouped)
        for number in np.flatnonzero(files.sizes != summary["bytes"])[:1].tolist():
            size, expected = files.sizes[number], summary["bytes"][number]
            cause = "is cut short, or the two" if size < expected else "and that file"
            raise DataError(
                f"{files.label(number)} has {size:,} bytes, but {indexes.label(number)} describes "
                f"{expected:,}. It {cause} come from different runs. Copy both again."
            )
        self._tokens = offsets_of(files.sizes // self.dtype.itemsize)
        self.features = {"input_ids": nested.Sequence(Value(self.dtype))}
        if self._mode_starts.any():
            self.features["modes"] = nested.Sequence(Value("int8"))

    @property
    def file_starts(self) -> Ints:
        return self._starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _first_sequences(self, lookup: Lookup, numbers: Ints, places: Ints) -> Ints:
        """Returns the first sequence of the rows at these places in their files."""
        documents = self._documents[numbers]
        ungrouped = places - documents + self._grouped[numbers]
        if not documents.any():
            return ungrouped
        entries = _HEADER.size + 12 * self._counts[numbers] + 8 * places
        is_document = places < documents
        return np.where(is_document, lookup(entries * is_document, "<i8"), ungrouped)

    def _offsets(self, lookup: Lookup, numbers: Ints, sequences: Ints) -> Ints:
        """Returns the byte at which each sequence starts. Past the last one, it is the size."""
        counts = self._counts[numbers]
        exists = (sequences >= 0) & (sequences < counts)
        stored = lookup((_HEADER.size + 4 * counts + 8 * sequences) * exists, "<i8")
        return np.where(exists, stored, self.files.sizes[numbers])

    def _spans(self, rows: Ints, thorough: bool = True) -> _Spans:
        """Looks rows up. A `thorough` check also compares the offsets with the stored lengths."""
        numbers, places = locate_rows(self._starts, rows)
        lookup, size = Lookup(self._indexes, numbers), self.dtype.itemsize
        bounds = np.array([places, places + 1])
        first, stop = sequences = self._first_sequences(lookup, numbers, bounds)
        # The row's bounds come first, and then the inner bounds of its first and last sequences.
        edges = np.array([first, stop, first + 1, stop - 1]) if thorough else sequences
        start, end, *inner = self._offsets(lookup, numbers, edges)
        valid = ((first | start) >= 0) & (first <= stop) & (stop <= self._counts[numbers])
        valid &= (start <= end) & (end <= self.files.sizes[numbers]) & ((start | end) % size == 0)
        if thorough:
            checked = valid & (first < stop)
            head, tail = lookup((_HEADER.size + 4 * edges[::3]) * checked, "<i4") * size
            valid &= ~checked | ((start + head == inner[0]) & (inner[1] + tail == end))
        starts, lengths = start // size * valid, (end - start) // size * valid
        return _Spans(numbers, sequences * valid, starts, lengths, (~valid).nonzero()[0])

    def _extents(self, spans: _Spans) -> Extents:
        size = self.dtype.itemsize
        return Extents(spans.numbers, spans.starts * size, spans.lengths * size)

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        return self._extents(self._spans(rows, thorough=False)) if "input_ids" in fields else None

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        spans = self._spans(rows)
        for index in spans.damaged.tolist():
            reading.reject(index, _DAMAGED)
        return {
            name: self._read_modes(spans, reading)
            if name == "modes"
            else Ragged(
                read_items(self.files, self._extents(spans), self.dtype, reading.runtime),
                offsets_of(spans.lengths),
            )
            for name in fields
        }

    def _read_modes(self, spans: _Spans, reading: Reading) -> Ragged:
        """Returns the mode of each token. It is 0, which means text, in a file without modes."""
        first, stop = spans.sequences
        counts = stop - first
        sequences, numbers = runs(first, counts), spans.numbers.repeat(counts)
        lookup, mode_starts = Lookup(self._indexes, numbers), self._mode_starts[numbers]
        modes = lookup(mode_starts + sequences, "i1") * (mode_starts > 0)
        lengths = np.maximum(lookup(_HEADER.size + 4 * sequences, "<i4"), 0)
        valid = np.diff(offsets_of(lengths)[offsets_of(counts)]) == spans.lengths
        for index in np.flatnonzero(~valid).tolist():
            reading.reject(index, _DAMAGED)
        values = modes.astype(np.int8).repeat(lengths * valid.repeat(counts))
        return Ragged(values, offsets_of(spans.lengths * valid))

    def mapped_files(self) -> Sequence[Files]:
        return [self.files, self._indexes]

    def lists_in(self, number: int) -> tuple[Any, ...]:
        arrays = self._counts, self._documents, self._grouped, self.files.sizes
        sizes = [*(int(array[number]) for array in arrays), self.dtype.itemsize]
        return file_map(self.files, number), file_map(self._indexes, number)[_HEADER.size :], sizes

    def list_lengths(self, field: str) -> ListLengths | None:
        return self if field == "input_ids" else None

    def at(self, rows: Ints) -> Ints:
        """Returns the number of tokens in each row."""
        if len(rows) > 1 and (last := rows.max()) - (first := rows.min()) < len(rows):
            # Neighbouring rows share their bounds, which halves the work of a pass over all rows.
            lengths = np.diff(self.before(np.arange(first, last + 2)))[rows - first]
            self._raise_if_damaged(rows[lengths < 0])
            return lengths
        spans = self._spans(rows, thorough=False)
        self._raise_if_damaged(rows[spans.damaged])
        return spans.lengths

    def before(self, rows: Ints) -> Ints:
        """Returns the number of tokens in the rows before each row."""
        numbers = np.searchsorted(self._starts[:-1], rows, "right") - 1
        lookup = Lookup(self._indexes, numbers)
        sequences = self._first_sequences(lookup, numbers, rows - self._starts[numbers])
        offsets = self._offsets(lookup, numbers, sequences)
        self._raise_if_damaged(rows[(offsets < 0) | (offsets > self.files.sizes[numbers])])
        return self._tokens[numbers] + offsets // self.dtype.itemsize

    def _raise_if_damaged(self, rows: Ints) -> None:
        if len(rows):
            raise DataError(f"{self.describe(int(rows[0]))}: {_DAMAGED}.")

    def describe(self, row: int) -> str:
        (number,), (place,) = locate_rows(self._starts, np.array([row]))
        if (past_documents := place - self._documents[number]) < 0:
            return f"{self.files.label(number)}, document {place}"
        return f"{self.files.label(number)}, sequence {self._grouped[number] + past_documents}"

    def identity(self) -> Any:
        return [*super().identity(), self._indexes.content_digest(), self._by_document]


def _build(indexes: Files, writer: IndexWriter) -> dict[str, Any]:
    """Summarises each `.idx` file from its header and the ends of its arrays."""
    numbers = np.arange(len(indexes))
    heads = read_heads(indexes, numbers, _HEADER.size)
    codes, counts, bounds = np.array([_parse(indexes, *item) for item in enumerate(heads)]).T

    def peek(starts: Ints, dtype: str, present: Any) -> Ints:
        values, chosen = np.zeros_like(numbers), numbers[present]
        sizes = np.full_like(chosen, np.dtype(dtype).itemsize)
        values[chosen] = indexes.store.peek(indexes, chosen, starts[chosen], sizes).view(dtype)
        return values

    lengths_end, offsets_end = _HEADER.size + 4 * counts, _HEADER.size + 12 * counts
    bounds_end = offsets_end + 8 * bounds
    dtype = common_dtype(indexes, [np.dtype(_DTYPES[code]) for code in codes.tolist()], counts)
    last_bytes = peek(lengths_end - 4, "<i4", counts > 0) * dtype.itemsize
    grouped = peek(bounds_end - 8, "<i8", bounds > 0)
    firsts = peek(lengths_end, "<i8", counts > 0) | peek(offsets_end, "<i8", bounds > 0)
    for number in np.flatnonzero((firsts != 0) | (grouped < 0) | (grouped > counts))[:1].tolist():
        raise DataError(
            f"{indexes.label(number)} is damaged: its documents do not match its "
            f"{counts[number]:,} sequences. Copy it again."
        )
    writer.append("sequences", np.ascontiguousarray(counts))
    writer.append("documents", np.maximum(bounds - 1, 0))
    writer.append("grouped", grouped)
    writer.append("bytes", peek(offsets_end - 8, "<i8", counts > 0) + last_bytes)
    writer.append("mode_starts", bounds_end * (indexes.sizes > bounds_end))
    return {"dtype": dtype.str}


def _parse(indexes: Files, number: int, head: bytes) -> tuple[int, int, int]:
    """Returns a header's dtype code, number of sequences and number of document bounds."""
    label, size = indexes.label(number), int(indexes.sizes[number])
    if not MEGATRON_MAGIC.startswith(head[: len(MEGATRON_MAGIC)]):
        raise DataError(
            f"{label} is not a Megatron index, which starts with MMIDIDX. To read the .bin file "
            'without it, pass format="tokens" and dtype=.'
        )
    if len(head) < _HEADER.size:
        raise DataError(f"{label} is cut short: it has only {size} bytes. Copy it again.")
    _, version, code, count, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise DataError(
            f"{label} has version {version} and dtype code {code}. Only version 1 and codes 1 to "
            f"{len(_DTYPES)} are known."
        )
    if size - (expected := _HEADER.size + 12 * count + 8 * bounds) not in (0, count):
        raise DataError(
            f"{label} has {size:,} bytes, but its header describes {expected:,}. It is "
            f"{'cut short' if size < expected + count else 'damaged'}. Copy it again."
        )
    return code, count, bounds
