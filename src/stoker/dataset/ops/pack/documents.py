"""The documents under a `tokenize`: where they are stored, and how they are tokenised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Ints, Ragged, offsets_of
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.node import View, bad_sample
from stoker.dataset.ops.blend.schema import Member
from stoker.dataset.ops.join.node import Join
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.pack.tokens import token_lists
from stoker.dataset.ops.tokenize import Tokenize
from stoker.dataset.ops.views import Select
from stoker.dataset.request import Request
from stoker.dataset.scan import scan_keys
from stoker.features import nested
from stoker.features.values import Value
from stoker.formats.base import locate_rows
from stoker.order.streams import Corpus
from stoker.runtime import Runtime

# These two fix the sample order. A shard's blocks are joined into parts of about `_PART_BYTES`. Up
# to `_MAX_MEASURED_PARTS` parts are measured by their offsets in their files. In a larger corpus, a
# lane reads so many parts that an estimate from their numbers of rows balances it.
_PART_BYTES = 16 << 20
_MAX_MEASURED_PARTS = 1 << 15
# The length of a document that is bad.
BAD = -1
_IDS = nested.Sequence(Value("int32"))


class Tokens(NamedTuple):
    """Some tokenised documents. Each array has one entry for each of them."""

    fields: list[Any]  # For each field, the tokens of all the documents in one array.
    starts: Ints  # Where a document starts in those arrays.
    lengths: Ints  # Its number of tokens, or `BAD`.
    last_tokens: Ints  # Its last token in the first field, or 0 if it has none.
    errors: dict[int, Exception]  # The error of each bad document, by its index.


@dataclass(frozen=True, eq=False)
class Documents:
    """The rows of one source, under views of which one is a `Tokenize` that gives the fields."""

    fields: FieldSelection
    views: Sequence[View]  # From the top down.
    leaf: Leaf
    outputs: Sequence[str]  # The name that `Tokenize` gives each field.

    @classmethod
    def of(cls, fields: FieldSelection) -> Documents | None:
        """Returns None unless the fields come from `tokenize` as they are, and from one source."""
        node, views = fields.node, []
        while isinstance(node, View):
            views.append(node)
            node = node.child
        # Token counts are kept by stored row, which such a join pairs with several texts.
        if any(isinstance(view, Join) and view.repeats_rows for view in views):
            return None
        names = fields.names
        for view in views if isinstance(node, Leaf) else ():
            if isinstance(view, Tokenize) and all(view.outputs.get(n) == _IDS for n in names):
                assert isinstance(node, Leaf)
                return cls(fields, views, node, names)
            if not _keeps_values(view):
                break
            if len(names := view.child_fields(names) or ()) != len(fields.names):
                break
        return None

    def __len__(self) -> int:
        return len(self.fields.node)

    def tokenize(self, rows: Ints, runtime: Runtime) -> Tokens:
        """Reads and tokenises these rows."""
        node, names = self.fields.node, self.fields.names
        request = Request(rows, scan_keys(rows), names, runtime=runtime, for_pack=True)
        table = node.fetch_decoded(request)
        lists, rejected = token_lists(table, names)
        first: Ragged = lists[names[0]]
        starts, last_tokens = np.zeros((2, len(rows)), np.int64)
        lengths = np.full(len(rows), BAD)
        starts[table.slots], lengths[table.slots] = first.offsets[:-1], first.lengths
        arrays = [np.asarray(column.values, np.int32) for column in lists.values()]
        for index, (name, reason) in rejected.items():
            slot = int(table.slots[index])
            table.errors[slot] = bad_sample(node.describe(int(rows[slot])), name, reason)
        if rejected:  # The fields differ in length, so the good rows are tokenised again alone.
            good = np.delete(np.arange(len(rows)), list(table.errors))
            again = self.tokenize(rows[good], runtime)
            arrays, lengths[list(table.errors)], starts[good] = again.fields, BAD, again.starts
        has_tokens = lengths > 0
        last_tokens[has_tokens] = arrays[0][(starts + lengths - 1)[has_tokens]]
        return Tokens(arrays, starts, lengths, last_tokens, table.errors)

    def settings(self) -> list[Any]:
        """Returns everything besides the files on which a stored row's tokens depend.

        Views that only choose or rename rows and fields are left out, so that datasets which differ
        in nothing else share their token counts.
        """
        names: Sequence[str] | None = self.fields.names
        # Labels are as long as their ids, so only the first field and other ids affect the counts.
        outputs = [self.outputs[0], *(n for n in self.outputs[1:] if not n.endswith("labels"))]
        steps: list[Any] = [outputs, self.fields.key, self.leaf.origin.get("options")]
        for view in self.views:
            names = view.child_fields(names)
            if not _keeps_values(view):
                steps.append((type(view).__name__, view.cache_key()))
        features = self.leaf.features
        read = sorted(features if names is None else {*names})
        return [*steps, type(self.leaf.source).__name__, [(name, features[name]) for name in read]]

    def source_rows(self, rows: Ints) -> Ints:
        for view in self.views:
            rows = view.child_rows(rows)
        return rows

    @cached_property
    def stored_order(self) -> Ints | None:
        """The rows in the order of their source, or None if a `select` has not changed that."""
        if not any(isinstance(view, Select) and not _ascends(view.rows) for view in self.views):
            return None
        return np.argsort(self.source_rows(np.arange(len(self))), kind="stable")

    def _count_before(self, source_rows: Ints) -> Ints:
        """Counts the documents that come before each of these rows of the source."""
        if len(self) == len(self.leaf) and not any(isinstance(v, Select) for v in self.views):
            return source_rows
        low, high = np.zeros_like(source_rows), np.full_like(source_rows, len(self))
        while (searching := low < high).any():
            middle = np.minimum((low + high) // 2, len(self) - 1)
            rows = middle if self.stored_order is None else self.stored_order[middle]
            before = searching & (self.source_rows(rows) < source_rows)
            low, high = (
                np.where(before, middle + 1, low),
                np.where(searching & ~before, middle, high),
            )
        return low

    @cached_property
    def shard_starts(self) -> Ints | None:
        return self.leaf.source.shard_starts() if self.leaf.source.files else None

    @cached_property
    def part_starts(self) -> Ints:
        """The first source row of each part, then the number of rows.

        A shard's parts depend on that shard alone.
        """
        blocks, shards, files = self.leaf.blocks, self.shard_starts, self.leaf.source.files
        if blocks is None:
            return np.array([0, len(self.leaf)]) if shards is None else np.unique(shards)
        starts = np.unique(blocks.starts)
        if shards is None or files is None:
            return starts
        numbers, rows_before = locate_rows(shards, starts[:-1])
        part_counts = -(-files.sizes[numbers] // _PART_BYTES)
        # One is added because the division that placed a block may have rounded down.
        parts = ((rows_before + 1) * part_counts - 1) // np.diff(shards)[numbers]
        is_first = np.append(True, (np.diff(parts) > 0) | (np.diff(numbers) > 0))
        return np.union1d(starts[:-1][is_first], shards)

    @cached_property
    def _part_bytes(self) -> Ints:
        """Returns the bytes that each part takes in its file, or its rows if that is unknown."""
        source, starts, shards = self.leaf.source, self.part_starts, self.shard_starts
        if shards is None or source.files is None:
            return np.diff(starts)
        numbers, rows_before = locate_rows(shards, starts[:-1])
        sizes = source.files.sizes[numbers]
        offsets = (sizes * (rows_before / np.diff(shards)[numbers])).astype(np.int64)
        if len(numbers) <= _MAX_MEASURED_PARTS and (inner := rows_before > 0).any():
            measured = source.byte_offsets(starts[:-1][inner])
            offsets[inner] = offsets[inner] if measured is None else measured
        is_last = np.append(np.diff(numbers) > 0, True)
        return np.where(is_last, sizes, np.roll(offsets, -1)) - offsets

    def estimate_bytes(self, rows: Ints) -> Ints:
        """Returns the mean size of the documents in each row's part."""
        parts = locate_rows(self.part_starts, self.source_rows(rows))[0]
        return self._part_bytes[parts] // (self.part_starts[parts + 1] - self.part_starts[parts])

    @cached_property
    def corpus(self) -> Corpus:
        """The documents' parts and blocks, numbered in `stored_order`."""
        if (blocks := self.leaf.blocks) is None:
            files = self.leaf.source.files
            size = int(files.sizes.sum()) * len(self) // len(self.leaf) if files else 0
            return Corpus.whole(len(self), max(size, 1))
        starts = self._count_before(self.part_starts)
        counts = np.diff(starts)
        sizes = (self._part_bytes * (counts / np.diff(self.part_starts))).astype(np.int64)
        return Corpus.of(
            offsets_of(counts[counts > 0]),
            np.maximum(sizes[counts > 0], 1),
            np.union1d(self._count_before(blocks.starts), starts),
            -(-blocks.window_rows * len(self) // len(self.leaf)),
        )


def _keeps_values(view: View) -> bool:
    return view.preserves_values or isinstance(view, Member)


def _ascends(rows: Ints | range) -> bool:
    return rows.step > 0 if isinstance(rows, range) else bool((np.diff(rows) >= 0).all())
