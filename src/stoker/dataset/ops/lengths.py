"""Measures and caches the length of every row, which `pack` and `bucket` need for planning."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from stoker.columns import Ints, Nullable
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.node import Node, View, bad_sample, tree
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.pack.tokens import sizes, stale_lengths_error, token_lists
from stoker.dataset.request import Request, Shuffle, Table
from stoker.dataset.scan import evenly_spaced_rows, scan, scan_keys
from stoker.errors import OptionError
from stoker.storage.cache import progress
from stoker.storage.index import Index, IndexWriter, MemoryIndex

# For each field, the dtype and the shape of one token.
TokenTypes: TypeAlias = dict[str, tuple[str, list[int]]]
# How rows are measured:
#   "tokens":      counts the items of each list, and raises at the first bad row;
#   "good tokens": does the same, but counts a bad row as empty;
#   "sizes":       accepts values of any type, and leaves bad rows for the loader to report.
Measure: TypeAlias = Literal["tokens", "good tokens", "sizes"]

# Lengths that are cached under a user's key are checked by measuring this many evenly spaced rows,
# and up to as many empty rows.
_CHECKED_ROWS = 48


@dataclass(frozen=True, eq=False)
class IndexedLengths:
    """The lengths of a node's rows, stored in an index."""

    index: Index | MemoryIndex

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [self.index.meta]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.index.take("lengths", rows)


@dataclass(frozen=True, eq=False)
class BlendLengths:
    """The lengths of a blend's rows, looked up in those of its sources."""

    blend: Blend
    sources: dict[int, Lengths]

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [meta for lengths in self.sources.values() for meta in lengths.metas]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        lengths = np.empty(len(rows), np.int64)
        for route in self.blend.routes(rows, shuffle):
            lengths[route.indices] = self.sources[route.source].at(route.rows, route.shuffle)
        return lengths


Lengths: TypeAlias = IndexedLengths | BlendLengths


def fields_to_measure(
    node: Node, names: Sequence[str], key: str | None, operation: str
) -> FieldSelection:
    """Checks that the node can be measured. `operation` is "pack" or "bucket", for messages."""
    if any(isinstance(step, Map) and step.random for step in tree(node)):
        raise OptionError(
            f"{operation} is planned from lengths, which a random map could change. "
            f"Call map(random=True) after {operation}."
        )
    if not (key is None or isinstance(key, str)):
        raise OptionError(f'key must be text, such as "tokenizer-v1", not {key!r}.')
    if not len(node):
        raise OptionError(f"The dataset has no rows to {operation}.")
    return FieldSelection(node, list(names), key)


def lengths_of(fields: FieldSelection, measure: Measure, *, check: bool = True) -> Lengths:
    """Returns the lengths of the first field, from the cache if possible.

    With `check`, lengths that are cached only because the user gave a key are verified on a sample
    of rows.
    """
    if not fields.node.blended:
        index = cached_index("lengths", 2, fields, _build, measure=measure)
        if check and fields.cacheable and not replace(fields, key=None).cacheable:
            _check_sample(fields, index, measure)
        return IndexedLengths(index)
    # Each source of a blend is measured separately, under a copy of the views above the blend.
    views, blend = [], fields.node
    while isinstance(blend, View):
        views.append(blend)
        blend = blend.child
    assert isinstance(blend, Blend)
    sources = {}
    for number in np.flatnonzero(blend.shares).tolist():
        node: Node = blend.aligned_source(number)
        for view in reversed(views):
            node = replace(view, child=node)
        sources[number] = lengths_of(replace(fields, node=node), measure, check=check)
    return BlendLengths(blend, sources)


def common_token_types(parts: Iterable[TokenTypes]) -> TokenTypes:
    """Returns, for each field, the dtype and shape that can hold the tokens of all the parts."""
    types: TokenTypes = {}
    for name, (dtype, shape) in (item for part in parts for item in part.items()):
        common_dtype, common_shape = types.get(name, (dtype, shape))
        if shape != common_shape:
            raise OptionError(
                f"Field {name!r} cannot be packed: its items have shapes "
                f"{common_shape} and {shape}."
            )
        types[name] = np.result_type(common_dtype, dtype).name, shape
    return types


def _build(fields: FieldSelection, writer: IndexWriter, measure: Measure) -> dict[str, Any]:
    """Scans all rows, writes their lengths to the index, and returns its metadata."""
    node, name = fields.node, fields.names[0]
    meta: dict[str, Any] = {"kinds": {}, "nulls": 0, "bad": 0, "first_bad": None}
    # `longest` holds the length and the number of the longest row so far.
    start, longest, hasher = 0, (0, 0), hashlib.blake2b(digest_size=16)
    with progress("Measuring", len(node), " rows") as bar:
        for table in scan(node, fields=fields.names, for_pack=measure != "sizes"):
            rows = start + np.arange(len(table.slots) + len(table.errors))
            lengths, token_types = _measure(fields, table, rows, measure)
            meta["kinds"] = common_token_types([meta["kinds"], token_types])
            if table.errors:
                if measure == "tokens":
                    error = table.errors[min(table.errors)]
                    error.add_note('Pass on_error="skip" to pack, to leave bad rows out.')
                    raise error
                meta["first_bad"] = meta["first_bad"] or str(table.errors[min(table.errors)])
                meta["bad"] += len(table.errors)
            if meta["bad"] == len(node):
                # If every row is bad, a function has a bug, so the result must not be cached.
                table.raise_first_error()
            if isinstance(column := table.columns[name], Nullable):
                meta["nulls"] += int((~column.valid).sum())
            writer.append("lengths", lengths)
            writer.append("empty", rows[lengths == 0])
            longest = max(longest, (int(lengths.max()), start + int(lengths.argmax())))
            hasher.update(lengths.astype("<i8").data)
            start += len(lengths)
            bar.update(len(lengths))
    return {**meta, "rows": len(node), "longest_row": longest[1], "digest": hasher.hexdigest()}


def _measure(
    fields: FieldSelection, table: Table, rows: Ints, measure: Measure
) -> tuple[Ints, TokenTypes]:
    """Returns the length of each requested row, and the token types.

    A row that cannot be packed has length 0, and is added to the table's errors.
    """
    lengths, first_name = np.zeros(len(rows), np.int64), fields.names[0]
    if measure == "sizes":
        lengths[table.slots] = sizes(table.columns[first_name], first_name)
        return lengths, {}
    lists, rejected = token_lists(table, fields.names)
    lengths[table.slots] = lists[first_name].lengths
    for index, (name, reason) in rejected.items():
        slot = int(table.slots[index])
        table.errors[slot] = bad_sample(fields.node.describe(int(rows[slot])), name, reason)
        lengths[slot] = 0
    return lengths, {
        name: (column.values.dtype.name, list(column.values.shape[1:]))
        for name, column in lists.items()
        if len(column.values)
    }


def _check_sample(fields: FieldSelection, index: Index | MemoryIndex, measure: Measure) -> None:
    """Measures some rows again, and raises if a length differs from the cached one.

    Packs never read empty or dropped rows, so only this check can detect that those have changed.
    """
    node, longest_rows = fields.node, [index.meta["longest_row"]]
    empty_rows = index.take("empty", evenly_spaced_rows(index.length("empty"), _CHECKED_ROWS))
    rows = np.unique(
        np.concatenate([evenly_spaced_rows(len(node), _CHECKED_ROWS), empty_rows, longest_rows])
    )
    # At most 8 rows are read at a time, because a row can be as large as a video.
    for chunk in np.array_split(rows, -(-len(rows) // 8)):
        request = Request(chunk, scan_keys(chunk), fields.names, for_pack=measure != "sizes")
        table = node.fetch_decoded(request)
        changed = _measure(fields, table, chunk, measure)[0] != index.take("lengths", chunk)
        changed[list(table.errors)] = False  # The loader will report rows that have become bad.
        if changed.any():
            raise stale_lengths_error(
                f"{node.describe(int(chunk[changed][0]))}: field {fields.names[0]!r} is not as "
                f"long as when it was measured under key={fields.key!r}",
                "bucket" if measure == "sizes" else "pack",
            )
