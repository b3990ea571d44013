"""The index of a join: which row of the right dataset goes with each row of the left one.

- `right`: the right row of each joined row, or `NULL` or `BAD`.
- `left`: the left row of each joined row. It is used only if `meta["same_rows"]` is false.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, offsets_of, runs
from stoker.dataset.keys import KeyFields, KeyTable
from stoker.dataset.node import describe_error
from stoker.errors import DataError, OptionError
from stoker.storage.files import Files, SharedIndexes, digest
from stoker.storage.index import Index, IndexWriter, MemoryIndex, open_index

Missing: TypeAlias = Literal["error", "drop", "null"]
Duplicates: TypeAlias = Literal["error", "first", "last", "all"]
# A chunk's first row, the number of each row's key, and the errors of bad rows by index.
_Numbered: TypeAlias = tuple[int, NDArray[np.int32], dict[int, Exception]]

VERSION = 1
NULL = -1  # No right row has the key.
BAD = -2  # The left row's key cannot be read.
_MAX_KEYS = (1 << 31) - 1
_NAMED_ROWS = 3


@dataclass(frozen=True, eq=False)
class Sides:
    """The keys of both datasets. It implements `index.DerivedData`."""

    left: KeyFields
    right: KeyFields

    @property
    def index_store(self) -> SharedIndexes | None:
        return self.left.selection.index_store or self.right.selection.index_store

    def __len__(self) -> int:
        return len(self.left.selection) + len(self.right.selection)

    def label(self, number: int) -> str:
        return self.left.selection.label(number)

    def file_lists(self) -> list[Files]:
        return [*self.left.selection.file_lists(), *self.right.selection.file_lists()]

    def path_digest(self) -> str:
        parts = [
            (s.selection.path_digest(), s.paths, s.class_names) for s in (self.left, self.right)
        ]
        return digest(json.dumps(parts).encode())

    def version_digest(self) -> str:
        return digest(*(s.selection.version_digest().encode() for s in (self.left, self.right)))


def pair_index(sides: Sides, **rules: Any) -> Index | MemoryIndex:
    """Opens or builds the index. `rules` are the options of `_build`."""
    if min(len(sides.left), len(sides.right)) > _MAX_KEYS:
        raise OptionError("One of the datasets of a join must have under 2**31 rows.")
    if sides.left.selection.cacheable and sides.right.selection.cacheable:
        return open_index("join", VERSION, sides, _build, rules, partial_reads=True)
    return MemoryIndex(sides, _build, rules)


def _numbered(sides: Sides) -> tuple[Iterable[_Numbered], Iterable[_Numbered]]:
    """Numbers the keys of the left and the right rows. Only the shorter side is held in memory."""
    left, right = sides.left, sides.right
    as_numbers = [left.is_number(n) or right.is_number(n) for n in range(len(left.paths))]
    table = KeyTable(as_numbers)

    def numbered(keys: KeyFields, add: bool) -> Iterator[_Numbered]:
        for chunk in keys.chunks([not flag for flag in as_numbers], floats=False):
            yield chunk.start, table.numbers(chunk, add=add), chunk.errors

    if len(left) < len(right):
        return list(numbered(left, True)), numbered(right, False)
    return numbered(left, False), numbered(right, True)


class _Matches:
    """The right rows of each key. The last entry of each array is that of the null key."""

    def __init__(self, keys: KeyFields, chunks: Iterable[_Numbered], count: int) -> None:
        self.dtype = _row_dtype(keys)
        self.first = np.full(count + 1, NULL, self.dtype)
        self.bad, self.first_error = 0, ""
        repeats = [np.empty((2, 0), self.dtype)]
        for start, numbers, errors in chunks:
            rows = _repeats(self.first, start, numbers)
            repeats.append(np.array([numbers[rows - start], rows], self.dtype))
            if errors:
                self.first_error = self.first_error or describe_error(errors[min(errors)])
                self.bad += len(errors)
        # The rows after the first of each key, sorted by key and then by row.
        repeated, rows = np.concatenate(repeats, axis=1)
        self.repeats = rows[np.argsort(repeated, kind="stable")]
        self._starts = offsets_of(np.bincount(repeated, minlength=count + 1)) if len(rows) else None

    def repeats_of(self, numbers: NDArray[np.int32]) -> tuple[Ints, Ints]:
        """Returns where each key's rows start in `repeats`, and how many it has there."""
        if self._starts is None:
            return np.zeros(len(numbers), np.int64), np.zeros(len(numbers), np.int64)
        starts = self._starts[:-1][numbers]
        return starts, self._starts[1:][numbers] - starts

    def pairs(self, numbers: NDArray[np.int32], duplicates: Duplicates) -> tuple[Ints, Ints]:
        """Returns pairs of an index into `numbers` and a right row. Each index has one or more."""
        indices, rows = np.arange(len(numbers)), self.first[numbers].astype(np.int64)
        starts, counts = self.repeats_of(numbers)
        if duplicates == "last":
            rows[counts > 0] = self.repeats[(starts + counts - 1)[counts > 0]]
        elif duplicates == "all" and counts.any():
            indices, rows = indices.repeat(counts + 1), rows.repeat(counts + 1)
            rows[runs(offsets_of(counts + 1)[:-1] + 1, counts)] = self.repeats[runs(starts, counts)]
        return indices, rows


def _row_dtype(keys: KeyFields) -> type[np.signedinteger[Any]]:
    return np.int32 if len(keys) <= _MAX_KEYS else np.int64


def _repeats(first: NDArray[Any], start: int, numbers: NDArray[np.int32]) -> Ints:
    """Records the first row of each key in `first`, and returns a chunk's other rows."""
    rows = start + np.flatnonzero(numbers >= 0)
    numbers = numbers[numbers >= 0]
    unsigned = first.view(f"u{first.itemsize}")  # `NULL` is then above every row.
    np.minimum.at(unsigned, numbers, rows.astype(unsigned.dtype))
    return rows[first[numbers] != rows]


class _Examples:
    """Counts some rows, and remembers the first few, each with another row if it has one."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[tuple[int, ...]] = []

    def add(self, *rows: NDArray[Any]) -> None:
        self.count += len(rows[0])
        wanted = _NAMED_ROWS - len(self.first)
        self.first += zip(*(array[:wanted].tolist() for array in rows), strict=True)

    def lines(self, keys: KeyFields) -> str:
        return "".join(
            f"\n  {keys.value(rows[0])}, in {' and in '.join(map(keys.node.describe, rows))}"
            for rows in dict.fromkeys(self.first)
        )


def _build(
    sides: Sides, writer: IndexWriter, missing: Missing, duplicates: Duplicates, many_to_one: bool
) -> dict[str, Any]:
    """Pairs the rows, and returns the index's metadata. Raises if a key breaks the rules."""
    left, right = sides.left, sides.right
    left_chunks, right_chunks = _numbered(sides)
    count = min(len(left), len(right))
    matches = _Matches(right, right_chunks, count)
    first_left = np.full(0 if many_to_one else count, NULL, _row_dtype(left))
    unmatched, left_repeats, right_repeats = _Examples(), _Examples(), _Examples()
    total, bad, hasher = 0, 0, hashlib.blake2b(digest_size=16)
    keeps_rows = missing != "drop" and duplicates != "all"
    writer.append("left", np.empty(0, np.int64))
    writer.append("right", np.empty(0, matches.dtype))
    for start, numbers, errors in left_chunks:
        if (bad := bad + len(errors)) == len(left):
            raise errors[min(errors)]
        numbers = np.where(matches.first[numbers] < 0, NULL, numbers)
        if not many_to_one:
            rows = _repeats(first_left, start, numbers)
            left_repeats.add(first_left[numbers[rows - start]], rows)
        if duplicates == "error":
            starts, counts = matches.repeats_of(numbers)
            right_repeats.add(
                matches.first[numbers[counts > 0]], matches.repeats[starts[counts > 0]]
            )
        indices, rows = matches.pairs(numbers, duplicates)
        rows[np.searchsorted(indices, list(errors))] = BAD
        unmatched.add(start + indices[rows == NULL])
        if missing == "drop":
            indices, rows = indices[rows != NULL], rows[rows != NULL]
        writer.append("right", rows.astype(matches.dtype))
        if not keeps_rows:
            writer.append("left", start + indices)
        hasher.update(rows.astype("<i8").data)
        total += len(rows)
    if right_repeats.count:
        raise DataError(
            f"For {right_repeats.count:,} row(s), the other dataset has the key in {right.label} "
            f"more than once:{right_repeats.lines(right)}\n"
            'Pass duplicates="first" or "last" to choose a row, or "all" for a row for each.'
        )
    if left_repeats.count:
        raise DataError(
            f"{left_repeats.count:,} row(s) repeat an earlier row's key in {left.label}:"
            f"{left_repeats.lines(left)}\n"
            "If they should all get the same row of the other dataset, pass many_to_one=True."
        )
    unreadable = f"The keys of {matches.bad:,} of its rows cannot be read: {matches.first_error}"
    hint = _hint(right, unreadable if matches.bad else "")
    if unmatched.count and missing == "error":
        raise DataError(
            f"{unmatched.count:,} of {len(left):,} rows have a key in {left.label} that is null, "
            f"or is not in the other dataset:{unmatched.lines(left)}\n{hint} "
            'Pass missing="drop" to leave those rows out, or missing="null" to keep them.'
        )
    warning = None
    if unmatched.count and (matches.bad or unmatched.count + bad == len(left)):
        warning = (
            f"{unmatched.count:,} of {len(left):,} keys in {left.label}, such as "
            f"{left.value(unmatched.first[0][0])}, are not in the other dataset. {hint}"
        )
    same_rows = total == len(left) and not (missing == "drop" and unmatched.count)
    return {"same_rows": same_rows, "digest": hasher.hexdigest(), "warning": warning}


def _hint(right: KeyFields, unreadable: str) -> str:
    """Shows a right key, because keys most often differ in a folder, a suffix or the case."""
    if not len(right):
        return "The other dataset has no rows."
    example = f"The other dataset's first key in {right.label} is {right.value(0)}."
    return f"{example} {unreadable}".strip()
