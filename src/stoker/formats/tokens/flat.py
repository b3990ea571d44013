"""Flat streams of tokens, which mark no documents: nanoGPT's, llm.c's and OLMo's files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.columns import Column, Ints, Ragged, offsets_of
from stoker.errors import OptionError, check_count
from stoker.features import nested
from stoker.features.values import Value
from stoker.formats.base import ListLengths, Reading, RecordSource, locate_rows
from stoker.formats.tokens.headers import Arrays, find_arrays
from stoker.formats.tokens.items import MappedTokens, file_map, read_items
from stoker.storage.compression import expand
from stoker.storage.files import Extents, Files, digest

DEFAULT_LENGTH = 2048
_MAX_LENGTH = 1 << 30


def open_tokens(files: Files, *, dtype: Any = None, length: int | None = None) -> FlatTokens:
    return FlatTokens(
        find_arrays(expand(files), dtype), DEFAULT_LENGTH if length is None else length
    )


class FlatTokens(RecordSource, MappedTokens):
    """Cuts each file into rows of `length` tokens. A file's last row can be shorter.

    With a `stride`, the files are instead joined and covered with windows of `length` tokens that
    start `stride` apart. A row is then the part of one window that lies in one file. `gaps` gives
    the number of places that are left free after each file, for a separator.

    Attributes:
        token_starts: The number of tokens and gaps before each file, followed by the total.
        first_windows: The number of the first window that has tokens of each file.
    """

    def __init__(
        self, arrays: Arrays, length: int, stride: int | None = None, gaps: Ints | int = 0
    ) -> None:
        if (length := check_count("length", length)) > _MAX_LENGTH:
            raise OptionError(f"A row holds at most 2**30 tokens, not {length:,}.")
        if arrays.shape or arrays.dtype.kind not in "biuf":
            raise OptionError(
                f"{arrays.files.label(0)} is not a stream of tokens, which is an array of numbers "
                'with one axis. Open it with format="npy" and rows="samples".'
            )
        self.files, self.arrays = arrays.files, arrays
        self.dtype = arrays.dtype.newbyteorder("=")
        self.features = {"input_ids": nested.Sequence(Value(self.dtype))}
        self.token_starts = offsets_of(counts := arrays.counts + gaps)
        self._length, self._stride = length, stride or length
        # The tokens at the start of each file that `windows` left out.
        self._skipped = (arrays.offsets - arrays.summary["offsets"]) // self.dtype.itemsize
        before = self.token_starts[:-1] * (stride is not None)
        self.first_windows = np.maximum((before - length) // self._stride + 1, 0)
        # Where each file's first row starts in the file. It is negative if that row is a window
        # that starts in an earlier file.
        self._origins = self.first_windows * self._stride - before
        self._starts = offsets_of(-((self._origins - counts) // self._stride) * (counts > 0))

    @property
    def file_starts(self) -> Ints:
        return self._starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def windows(
        self, start: int, stop: int, length: int, stride: int, separator: float | None
    ) -> FlatTokens:
        """Returns windows on the tokens from `start` to `stop` of the joined files."""
        arrays, bounds = self.arrays, np.clip(self.token_starts, start, stop)
        counts, size = np.diff(bounds), self.dtype.itemsize
        offsets = arrays.offsets + (bounds - self.token_starts)[:-1] * size * (counts > 0)
        gaps = np.zeros_like(counts)
        if separator is not None:
            numbers = np.flatnonzero(counts)
            ranges = numbers, (offsets + (counts - 1) * size)[numbers], np.full_like(numbers, size)
            last_tokens = self.files.store.peek(self.files, *ranges).view(arrays.dtype)
            gaps[numbers] = last_tokens != separator
        return FlatTokens(arrays._replace(offsets=offsets, counts=counts), length, stride, gaps)

    def spans(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns each row's file, its first token in that file, and its number of tokens."""
        numbers, places = locate_rows(self._starts, rows)
        starts = self._origins[numbers] + places * self._stride
        stops = np.minimum(starts + self._length, self.arrays.counts[numbers])
        return numbers, (starts := np.maximum(starts, 0)), stops - starts

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        (numbers, starts, lengths), size = self.spans(rows), self.dtype.itemsize
        return Extents(numbers, self.arrays.offsets[numbers] + starts * size, lengths * size)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if not fields:
            return {}
        extents = self.extents(rows, fields)
        tokens = read_items(self.files, extents, self.arrays.dtype, reading.runtime)
        return {"input_ids": Ragged(tokens, offsets_of(extents.lengths // tokens.itemsize))}

    def mapped_files(self) -> Sequence[Files]:
        is_aligned = not (self.arrays.offsets % self.dtype.itemsize).any()
        return [self.files] if is_aligned and self.arrays.dtype.isnative else []

    def lists_in(self, number: int) -> tuple[Any, ...]:
        header = self.arrays.offsets[number] // self.dtype.itemsize
        sizes = (
            header,
            self.arrays.counts[number],
            self._origins[number],
            self._stride,
            self._length,
        )
        return file_map(self.files, number), [*map(int, sizes)]

    def list_lengths(self, field: str) -> ListLengths | None:
        return self

    def at(self, rows: Ints) -> Ints:
        """Returns the number of tokens in each row."""
        return self.spans(rows)[2]

    def before(self, rows: Ints) -> Ints:
        """Returns the number of tokens in the rows before each row."""
        numbers, starts, _ = self.spans(np.minimum(rows, len(self) - 1))
        tokens = self.token_starts[numbers] + starts
        return np.where(rows < len(self), tokens, self.token_starts[-1])

    def describe(self, row: int) -> str:
        (number,), (start,), (length,) = self.spans(np.array([row]))
        start += self._skipped[number]
        return f"{self.files.label(number)}, tokens {start} to {start + length - 1}"

    def identity(self) -> Any:
        places = np.concatenate([self.arrays.offsets, self.token_starts]).astype("<i8")
        cuts = [self.arrays.dtype.str, self._length, self._stride, digest(places.tobytes())]
        return [*super().identity(), *cuts]
