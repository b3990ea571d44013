"""Measures and caches the length of every row, which `pack` and `bucket` need for planning."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Nullable
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.node import Node, View, bad_sample, tree, unwrap_views
from stoker.dataset.ops.balance import BalancedLengths, without_balance
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.pack.counts import TokenCounts
from stoker.dataset.ops.pack.tokens import ends_in, sizes, stale_lengths_error, token_lists
from stoker.dataset.request import Request, Shuffle, Table
from stoker.dataset.scan import evenly_spaced_rows, scan, scan_keys
from stoker.errors import OptionError
from stoker.formats.base import ListLengths
from stoker.storage.cache import progress
from stoker.storage.index import Index, IndexWriter, MemoryIndex

# For each field, the dtype and the shape of one token.
TokenTypes: TypeAlias = dict[str, tuple[str, list[int]]]
# How rows are measured:
#   "tokens":      counts the items of each list, and raises at the first bad row;
#   "good tokens": does the same, but counts a bad row as empty;
#   "sizes":       accepts values of any type, and leaves bad rows for the loader to report;
#   "all sizes":   does the same, but raises at the first bad row.
Measure: TypeAlias = Literal["tokens", "good tokens", "sizes", "all sizes"]

# Lengths that are cached under a user's key are checked by measuring this many evenly spaced rows,
# and up to as many empty rows.
_CHECKED_ROWS = 48
_ENDLESS = 1 << 62


@dataclass(frozen=True, eq=False)
class IndexedLengths:
    """The lengths of a node's rows, stored in an index."""

    index: Index | MemoryIndex

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [self.index.meta]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.index.take("lengths", rows)

    def ended(self, rows: Ints, shuffle: Shuffle | None) -> NDArray[np.bool_]:
        """Returns whether each row ends in the `end_token` that it was measured with."""
        if not self.index.meta.get("ended"):
            return np.zeros(len(rows), bool)
        return self.index.take("ended", rows)


@dataclass(frozen=True, eq=False)
class StoredLengths:
    """The lengths of a node's rows, looked up in a source that stores them."""

    stored: ListLengths
    views: Sequence[View]  # Those over the source, outermost first.
    metas: list[dict[str, Any]]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        for view in self.views:
            rows = view.child_rows(rows)
        return self.stored.at(rows)

    def ended(self, rows: Ints, shuffle: Shuffle | None) -> NDArray[np.bool_]:
        return np.zeros(len(rows), bool)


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

    def ended(self, rows: Ints, shuffle: Shuffle | None) -> NDArray[np.bool_]:
        ended = np.zeros(len(rows), bool)
        if any(meta.get("ended") for meta in self.metas):
            for route in self.blend.routes(rows, shuffle):
                ended[route.indices] = self.sources[route.source].ended(route.rows, route.shuffle)
        return ended


Lengths: TypeAlias = IndexedLengths | StoredLengths | BlendLengths | BalancedLengths


def fields_to_measure(
    node: Node, names: Sequence[str], key: str | None, operation: str, allow_random: bool = False
) -> FieldSelection:
    """Checks that the node can be measured. `operation` is "pack" or "bucket", for messages."""
    if not allow_random and any(isinstance(step, Map) and step.random for step in tree(node)):
        raise OptionError(
            f"{operation} is planned from lengths, which a random map could change. "
            f"Call map(random=True) after {operation}."
        )
    if not (key is None or isinstance(key, str)):
        raise OptionError(f'key must be text, such as "tokenizer-v1", not {key!r}.')
    if not len(node):
        raise OptionError(f"The dataset has no rows to {operation}.")
    return FieldSelection(node, list(names), key)


def lengths_of(fields: FieldSelection, measure: Measure, end_token: float | None = None) -> Lengths:
    """Returns the lengths of the first field, from the cache if possible.

    Lengths that are cached only because the user gave a key are verified on a sample of rows.
    """
    if (found := without_balance(fields.node)) is not None:
        balance, whole = found
        return BalancedLengths(balance, lengths_of(replace(fields, node=whole), measure, end_token))
    if not fields.node.blended:
        if len(fields.node) >= _ENDLESS:
            raise OptionError("Packs of raw text in a blend have no end, and cannot be measured.")
        if measure.endswith("tokens") and end_token is None and (stored := _stored_lengths(fields)):
            return stored
        options = {} if end_token is None else {"end_token": np.array(end_token).item()}
        index = cached_index("lengths", 2, fields, _build, measure=measure, **options)
        if fields.cacheable and not replace(fields, key=None).cacheable:
            _check_sample(fields, index, measure)
        return IndexedLengths(index)
    # Each source of a blend is measured separately, under a copy of the views above the blend.
    views, blend = [], fields.node
    while isinstance(blend, View):
        views.append(blend)
        blend = blend.child
    assert isinstance(blend, Blend)
    sources = {}
    for number in sorted({member for phase in blend.phases for member in phase.members}):
        node: Node = blend.aligned_source(number)
        for view in reversed(views):
            node = replace(view, child=node)
        sources[number] = lengths_of(replace(fields, node=node), measure, end_token)
    return BlendLengths(blend, sources)


def _stored_lengths(fields: FieldSelection) -> StoredLengths | None:
    """Returns the lengths of one field if its source knows them without reading the lists."""
    views, leaf = unwrap_views(fields.node)
    names: Sequence[str] | None = fields.names
    for view in views:
        names = view.child_fields(names)
    if not (isinstance(leaf, Leaf) and names and len(fields.names) == 1):
        return None
    if leaf.features[names[0]] != leaf.source.features[names[0]]:
        return None
    if (stored := leaf.source.list_lengths(names[0])) is None:
        return None
    kinds = {fields.names[0]: (stored.dtype.name, list[int]())}
    meta = {"kinds": kinds, "nulls": 0, "bad": 0, "rows": len(fields.node), "digest": ""}
    return StoredLengths(stored, views, [meta])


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


class _Measured(NamedTuple):
    """The measures of some rows. A bad row has length 0."""

    lengths: Ints
    errors: dict[int, Exception]  # By index.
    types: TokenTypes
    ended: NDArray[np.bool_]  # Whether each row ends in the end token.
    nulls: int = 0


def _build(
    fields: FieldSelection, writer: IndexWriter, measure: Measure, end_token: float | None = None
) -> dict[str, Any]:
    """Measures all rows, writes their lengths to the index, and returns its metadata."""
    meta: dict[str, Any] = {"kinds": {}, "nulls": 0, "bad": 0, "first_bad": None}
    # `longest` holds the length and the number of the longest row so far.
    start, longest, hasher = 0, (0, 0), hashlib.blake2b(digest_size=16)
    for lengths, errors, types, ended, nulls in _measure_all(fields, measure, end_token):
        meta["kinds"] = common_token_types([meta["kinds"], types])
        meta["nulls"] += nulls
        if errors:
            error = errors[min(errors)]
            if measure in ("tokens", "all sizes"):
                error.add_note('Pass on_error="skip" to pack, to leave bad rows out.')
                raise error
            meta["first_bad"] = meta["first_bad"] or str(error)
            meta["bad"] += len(errors)
            if meta["bad"] == len(fields.node):
                # If every row is bad, a function has a bug, so the result must not be cached.
                raise error
        writer.append("lengths", lengths)
        writer.append("empty", start + np.flatnonzero(lengths == 0))
        longest = max(longest, (int(lengths.max()), start + int(lengths.argmax())))
        hasher.update(lengths.astype("<i8").data)
        if end_token is not None:
            writer.append("ended", ended)
            meta["ended"] = meta.get("ended", 0) + int(ended.sum())
        start += len(lengths)
    return {**meta, "rows": start, "longest_row": longest[1], "digest": hasher.hexdigest()}


def _measure_all(
    fields: FieldSelection, measure: Measure, end_token: float | None
) -> Iterator[_Measured]:
    """Measures all rows in order, a chunk at a time."""
    if (counts := TokenCounts.of(fields)) is not None:
        types: TokenTypes = {name: ("int32", []) for name in fields.names}
        for _, lengths, last_tokens, errors in counts.scan():
            yield _Measured(lengths, errors, types, (last_tokens == end_token) & (lengths > 0))
        return
    start = 0
    with progress("Measuring", len(fields.node), " rows") as bar:
        for table in scan(fields.node, fields=fields.names, for_pack=measure.endswith("tokens")):
            rows = start + np.arange(len(table.slots) + len(table.errors))
            yield _measure(fields, table, rows, measure, end_token)
            start += len(rows)
            bar.update(len(rows))


def _measure(
    fields: FieldSelection,
    table: Table,
    rows: Ints,
    measure: Measure,
    end_token: float | None = None,
) -> _Measured:
    """Measures the requested rows. One that cannot be packed is added to the table's errors."""
    lengths, ended = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
    column = table.columns[first_name := fields.names[0]]
    nulls = int((~column.valid).sum()) if isinstance(column, Nullable) else 0
    if measure.endswith("sizes"):
        lengths[table.slots] = sizes(column, first_name)
        return _Measured(lengths, table.errors, {}, ended, nulls)
    lists, rejected = token_lists(table, fields.names)
    lengths[table.slots] = lists[first_name].lengths
    if end_token is not None:
        ended[table.slots] = ends_in(lists[first_name], end_token)
    for index, (name, reason) in rejected.items():
        slot = int(table.slots[index])
        table.errors[slot] = bad_sample(fields.node.describe(int(rows[slot])), name, reason)
        lengths[slot] = 0
    types = {
        name: (tokens.values.dtype.name, list(tokens.values.shape[1:]))
        for name, tokens in lists.items()
        if len(tokens.values)
    }
    return _Measured(lengths, table.errors, types, ended, nulls)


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
        request = Request(
            chunk, scan_keys(chunk), fields.names, for_pack=measure.endswith("tokens")
        )
        table = node.fetch_decoded(request)
        changed = _measure(fields, table, chunk, measure).lengths != index.take("lengths", chunk)
        changed[list(table.errors)] = False  # The loader will report rows that have become bad.
        if changed.any():
            raise stale_lengths_error(
                f"{node.describe(int(chunk[changed][0]))}: field {fields.names[0]!r} is not as "
                f"long as when it was measured under key={fields.key!r}",
                "bucket" if measure == "sizes" else "pack",
            )
