"""The layout of one array in an Example, inside any number of sequences.

All its values are stored flat under one key. Inside one sequence, the number of values gives the
length. Inside several, TFDS writes `KEY/ragged_flat_values`, plus `KEY/ragged_row_lengths_0` and so
on for the inner lengths. A feature list of a SequenceExample stores each step separately instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Ragged, offsets_of
from stoker.errors import OptionError
from stoker.features.records.messages import Key, KeyValues, ParsedBatch, check

# The lengths of the lists that hold a column's values, outermost first.
Levels: TypeAlias = list[Ints]

FLAT_VALUES = "ragged_flat_values"
ROW_LENGTHS = "ragged_row_lengths_{}"
# Empty items take no bytes, so only this limits how many of them a record can declare.
_MAX_EMPTY_ITEMS = 1 << 20


@dataclass(frozen=True)
class Slot:
    """The layout of a leaf feature.

    An item is one array of `shape`, and its width is the number of values that it holds.
    """

    group: str
    name: str
    dtype: str  # A NumPy dtype, or "bytes".
    shape: tuple[int | None, ...] = ()
    # The length of each enclosing sequence, or None if it varies.
    lengths: tuple[int | None, ...] = ()
    optional: bool = False
    default: Any = None

    def __post_init__(self) -> None:
        if self.shape.count(None) > 1 or self.dtype.startswith("complex"):
            raise OptionError(
                f"{self.name!r} cannot be a plain list of {self.dtype} with shape {self.shape}. "
                "Use stoker.Tensor with an encoding, or a stoker.Sequence."
            )
        if self.default is not None:
            _ = self._default_column  # This validates the default.

    @cached_property
    def key(self) -> Key:
        # Examples store only bytes, float32 and int64. The first two letters of the dtype decide.
        kinds = {"by": "bytes", "fl": "float32"}
        return Key.of(self.group, self.name, kinds.get(self.dtype[:2], "int64"))

    @cached_property
    def ragged_keys(self) -> list[Key]:
        """The key of the flat values, followed by the key of each level's lengths."""
        if len(self.lengths) < 2:
            return []
        names = [ROW_LENGTHS.format(level) for level in range(len(self.lengths) - 1)]
        return [
            Key.of("context", f"{self.name}/{FLAT_VALUES}", self.key.kind),
            *(Key.of("context", f"{self.name}/{name}", "int64") for name in names),
        ]

    @cached_property
    def keys(self) -> list[Key]:
        return [self.key, *self.ragged_keys]

    @cached_property
    def _item_size(self) -> int:
        """The number of values in an item, ignoring any axis of variable size."""
        return math.prod(size for size in self.shape if size is not None)

    @cached_property
    def _default_column(self) -> Column:
        try:
            values = np.array(self.default, object if self.dtype == "bytes" else self.dtype).ravel()
            if None not in self.shape:
                values = np.broadcast_to(values, self._item_size)
            widths = np.array([len(values)])
            return self._shaped(Blobs.of(values) if self.dtype == "bytes" else values, widths)
        except (ValueError, TypeError, OverflowError):
            raise OptionError(
                f"{self.default!r} cannot be the default of {self.name!r}, which is {self.dtype} "
                f"of shape {self.shape}."
            ) from None

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        stored = parsed[self.key]
        if not self.shape and isinstance(stored.counts, int) and stored.counts == 1:
            return self._cast(stored.values, [])
        return self.build(parsed, record_count)[0]

    def build(self, parsed: ParsedBatch, record_count: int) -> tuple[Column, Levels]:
        """Returns the column of all items, and the lengths of the lists that enclose them."""
        stored = parsed[self.key]
        if not self.lengths:
            return self._single(stored, record_count), []
        if stored.sizes is not None:
            levels, widths = self._steps(stored, stored.sizes, record_count)
        elif len(self.lengths) == 1:
            levels, widths = self._flat(stored.counts_per_record(record_count))
        else:
            self._check_shape(
                stored.counts_per_record(record_count) > 0, stored.counts_per_record(record_count)
            )
            stored = parsed[self.ragged_keys[0]]
            levels, widths = self._ragged(parsed, stored.counts_per_record(record_count))
        for depth in range(len(levels)):
            self._check_length(levels, depth)
        self._check_widths(widths, levels)
        return self._shaped(self._cast(stored.values, [*levels, widths]), widths), levels

    def _single(self, stored: KeyValues, record_count: int) -> Column:
        """Builds the column of a slot outside any sequence, filling in nulls or the default."""
        counts = stored.counts_per_record(record_count)
        # Writers also mark a value as absent by an empty list.
        min_count = 1 if None not in self.shape and self._item_size else 0
        absent = np.broadcast_to(stored.counts, record_count) < min_count
        if not self.optional and self.default is None:
            absent = absent & (None not in self.shape)
            check(
                absent,
                lambda _: (
                    f"it has nothing under {self.key}. If records may lack it, make it a "
                    "stoker.Tensor with default= or optional=True in schema="
                ),
            )
        present = [(~absent).astype(np.int64)]
        self._check_widths(widths := counts[~absent], present)
        column = self._shaped(self._cast(stored.values, [counts]), widths)
        if self.default is None or not absent.any():
            return columns.with_nulls(column, ~absent)
        positions = np.where(absent, len(widths), np.cumsum(present[0]) - 1)
        return columns.take(columns.concat([column, self._default_column]), positions)

    def _steps(self, stored: KeyValues, sizes: KeyValues, record_count: int) -> tuple[Levels, Ints]:
        """Returns the list lengths and item widths of a feature list."""
        counts, steps = (
            stored.counts_per_record(record_count),
            sizes.counts_per_record(record_count),
        )
        self._check_shape(_sums(sizes.values, steps) != counts, counts)
        if len(self.lengths) == 1:
            return [steps], sizes.values
        self._check_shape((steps > 0) & (len(self.lengths) > 2 or None in self.shape), counts)
        item_counts = self._item_counts(sizes.values, [steps])
        return [steps, item_counts], np.full(item_counts.sum(), self._item_size)

    def _flat(self, counts: Ints) -> tuple[Levels, Ints]:
        """Returns the list lengths and item widths inside a single sequence."""
        if self.lengths[0] is not None:
            item_counts = np.full(len(counts), self.lengths[0])
        else:
            self._check_shape((counts > 0) & (None in self.shape), counts)
            item_counts = self._item_counts(counts, [])
        return [item_counts], self._equal_widths(counts, item_counts)

    def _ragged(self, parsed: ParsedBatch, counts: Ints) -> tuple[Levels, Ints]:
        """Returns the list lengths and item widths inside nested sequences."""

        def reason(_: int) -> str:
            return f"the row lengths of {self.key} do not agree with one another"

        item_counts = parsed[self.ragged_keys[1]].counts_per_record(len(counts))
        levels = [item_counts]
        for key in self.ragged_keys[1:]:
            lengths = parsed[key].values
            check(parsed[key].counts_per_record(len(counts)) != item_counts, reason)
            check((lengths < 0) | (lengths >= 1 << 31), reason, [item_counts])
            levels.append(lengths)
            item_counts = _sums(lengths, item_counts)
        return levels, self._equal_widths(counts, item_counts)

    def _item_counts(self, counts: Ints, levels: Levels) -> Ints:
        """Divides counts of values into counts of items, and rejects any remainder."""
        item_counts = counts // max(self._item_size, 1)
        self._check_shape(item_counts * self._item_size != counts, counts, levels)
        return item_counts

    def _equal_widths(self, counts: Ints, item_counts: Ints) -> Ints:
        """Returns the width of each item, given that all items of a record have the same width."""
        widths = counts // np.maximum(item_counts, 1)
        self._check_shape(
            (widths * item_counts != counts) | (item_counts > counts + _MAX_EMPTY_ITEMS), counts
        )
        if None not in self.shape:
            self._check_shape(item_counts * self._item_size != counts, counts)
        return np.repeat(widths, item_counts)

    def _check_length(self, levels: Levels, depth: int) -> None:
        if (expected := self.lengths[depth]) is not None:
            check(
                levels[depth] != expected,
                lambda i: f"{self.key} has a sequence of {levels[depth][i]} items, not {expected}",
                levels[:depth],
            )

    def _check_widths(self, widths: Ints, levels: Levels) -> None:
        if None in self.shape:
            self._item_counts(widths, levels)
        else:
            self._check_shape(widths != self._item_size, widths, levels)

    def _check_shape(self, mismatched: Any, counts: Ints, levels: Any = ()) -> None:
        check(
            mismatched,
            lambda i: (
                f"{self.key} has {counts[i]} value(s), which do not make the shape "
                f"{self.lengths + self.shape}. Change its feature in schema=, or leave that out"
            ),
            levels,
        )

    def _cast(self, values: Any, levels: Levels) -> Any:
        """Converts values to `dtype`, and rejects records whose integers do not fit."""
        if isinstance(values, Blobs) or values.dtype == self.dtype:
            return values
        if self.dtype == "uint64" and values.dtype == np.int64:
            return values.view(np.uint64)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(self.dtype)
        if cast.dtype.kind != "f":
            check(
                cast != values,
                lambda i: (
                    f"{values[i]} under {self.key} does not fit {self.dtype}. Widen its dtype"
                ),
                levels,
            )
        return cast

    def _shaped(self, values: Any, widths: Ints) -> Column:
        """Arranges flat values into items of `shape`."""
        shape: Any = self.shape
        if None not in shape and not isinstance(values, Blobs):
            return values.reshape(len(widths), *shape)
        variable_sizes = widths // max(self._item_size, 1)
        if isinstance(values, Blobs):
            sizes = [
                variable_sizes if size is None else np.full(len(widths), size) for size in shape
            ]
            for axis in reversed(range(len(shape))):
                lengths = np.repeat(sizes[axis], math.prod(sizes[:axis]))
                values = Ragged(values, offsets_of(lengths))
            return values
        if shape[0] is None:
            return Ragged(
                values.reshape(variable_sizes.sum(), *shape[1:]), offsets_of(variable_sizes)
            )
        pieces = columns.split(Ragged(values, offsets_of(widths)))
        return [
            piece.reshape([count if size is None else size for size in shape])
            for piece, count in zip(pieces, variable_sizes.tolist(), strict=True)
        ]


def _sums(values: Ints, lengths: Ints) -> Ints:
    """Splits `values` into consecutive lists of the given lengths, and sums each list."""
    return np.diff(offsets_of(values)[offsets_of(lengths)])
