"""The length of every row, measured once, for packs and buckets to be planned from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from stoker.columns import Ints, Nullable
from stoker.dataset.derived import Fields, derive
from stoker.dataset.node import Node, View, bad_sample, tree
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.pack.tokens import lists_of, sizes, stale
from stoker.dataset.request import Request, Shuffle, Table
from stoker.dataset.scan import scan, scan_keys, spread_rows
from stoker.errors import OptionError
from stoker.storage.cache import progress
from stoker.storage.index import Index, IndexWriter, MemoryIndex

# For each field, the dtype and the shape of one token.
Kinds: TypeAlias = dict[str, tuple[str, list[int]]]
# "tokens" counts the items of lists and stops at a bad row; "good tokens" counts such a row as
# empty; "sizes" takes values of any kind, and leaves bad rows for the loader to meet.
Measure: TypeAlias = Literal["tokens", "good tokens", "sizes"]

# How many rows, and how many empty ones besides, are measured again under a user's key.
_CHECKED_ROWS = 48


@dataclass(frozen=True, eq=False)
class Measured:
    index: Index | MemoryIndex

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [self.index.meta]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.index.take("lengths", rows)


@dataclass(frozen=True, eq=False)
class Routed:
    """The lengths of a blend's slots, which are those of its sources' rows."""

    blend: Blend
    sources: dict[int, Lengths]

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [meta for lengths in self.sources.values() for meta in lengths.metas]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        lengths = np.empty(len(rows), np.int64)
        for route in self.blend.routes(rows, shuffle):
            lengths[route.places] = self.sources[route.source].at(route.rows, route.shuffle)
        return lengths


Lengths: TypeAlias = Measured | Routed


def fields_to_measure(node: Node, names: Sequence[str], key: str | None, verb: str) -> Fields:
    if any(isinstance(step, Map) and step.random for step in tree(node)):
        raise OptionError(
            f"{verb} is planned from lengths, which a random map could change. "
            f"Call map(random=True) after {verb}."
        )
    if not (key is None or isinstance(key, str)):
        raise OptionError(f'key must be text, such as "tokenizer-v1", not {key!r}.')
    if not len(node):
        raise OptionError(f"The dataset has no rows to {verb}.")
    return Fields(node, list(names), key)


def lengths_of(fields: Fields, measure: Measure, *, check: bool = True) -> Lengths:
    """With `check`, lengths that only the user's key vouches for are tried on a sample of rows."""
    if not fields.node.blended:
        index = derive("lengths", 2, fields, _build, measure=measure)
        if check and fields.cacheable and not replace(fields, key=None).cacheable:
            _check_sample(fields, index, measure)
        return Measured(index)
    views, blend = [], fields.node
    while isinstance(blend, View):
        views.append(blend)
        blend = blend.child
    assert isinstance(blend, Blend)
    sources = {}
    for number in np.flatnonzero(blend.shares).tolist():
        node: Node = blend.member(number)
        for view in reversed(views):
            node = replace(view, child=node)
        sources[number] = lengths_of(replace(fields, node=node), measure, check=check)
    return Routed(blend, sources)


def joined_kinds(parts: Iterable[Kinds]) -> Kinds:
    """The kind of token that holds those of all parts."""
    kinds: Kinds = {}
    for name, (dtype, shape) in (item for part in parts for item in part.items()):
        old, old_shape = kinds.get(name, (dtype, shape))
        if shape != old_shape:
            raise OptionError(
                f"Field {name!r} cannot be packed: its items have shapes {old_shape} and {shape}."
            )
        kinds[name] = np.result_type(old, dtype).name, shape
    return kinds


def _build(fields: Fields, writer: IndexWriter, measure: Measure) -> dict[str, Any]:
    node, name = fields.node, fields.names[0]
    meta: dict[str, Any] = {"kinds": {}, "nulls": 0, "bad": 0, "first_bad": None}
    start, longest, hasher = 0, (0, 0), hashlib.blake2b(digest_size=16)
    with progress("Measuring", len(node), " rows") as bar:
        for table in scan(node, fields=fields.names):
            rows = start + np.arange(len(table.slots) + len(table.errors))
            lengths, kinds = _measure(fields, table, rows, measure)
            meta["kinds"] = joined_kinds([meta["kinds"], kinds])
            if table.errors:
                if measure == "tokens":
                    fault = table.errors[min(table.errors)]
                    fault.add_note('Pass on_error="skip" to pack, to leave bad rows out.')
                    raise fault
                meta["first_bad"] = meta["first_bad"] or str(table.errors[min(table.errors)])
                meta["bad"] += len(table.errors)
            if meta["bad"] == len(node):
                table.raise_first_error()  # That is a fault of a function, and must not be cached.
            if isinstance(column := table.columns[name], Nullable):
                meta["nulls"] += int((~column.valid).sum())
            writer.append("lengths", lengths)
            writer.append("empty", rows[lengths == 0])
            longest = max(longest, (int(lengths.max()), start + int(lengths.argmax())))
            hasher.update(lengths.astype("<i8").data)
            start += len(lengths)
            bar.update(len(lengths))
    return {**meta, "rows": len(node), "longest_row": longest[1], "digest": hasher.hexdigest()}


def _measure(fields: Fields, table: Table, rows: Ints, measure: Measure) -> tuple[Ints, Kinds]:
    """The length of each of the table's rows. Those that are unfit join its faults, and count 0."""
    lengths, first = np.zeros(len(rows), np.int64), fields.names[0]
    if measure == "sizes":
        lengths[table.slots] = sizes(table.columns[first], first)
        return lengths, {}
    lists, unfit = lists_of(table, fields.names)
    lengths[table.slots] = lists[first].lengths
    for index, (name, reason) in unfit.items():
        slot = int(table.slots[index])
        table.errors[slot] = bad_sample(fields.node.describe(int(rows[slot])), name, reason)
        lengths[slot] = 0
    return lengths, {
        name: (column.values.dtype.name, list(column.values.shape[1:]))
        for name, column in lists.items()
        if len(column.values)
    }


def _check_sample(fields: Fields, index: Index | MemoryIndex, measure: Measure) -> None:
    """Packs never read an empty or a dropped row, so only this can notice that one has changed."""
    node, longest = fields.node, [index.meta["longest_row"]]
    empty = index.take("empty", spread_rows(index.length("empty"), _CHECKED_ROWS))
    rows = np.unique(np.concatenate([spread_rows(len(node), _CHECKED_ROWS), empty, longest]))
    for some in np.array_split(rows, -(-len(rows) // 8)):  # A row can be a video.
        table = node.fetch_decoded(Request(some, scan_keys(some), fields.names))
        changed = _measure(fields, table, some, measure)[0] != index.take("lengths", some)
        changed[list(table.errors)] = False  # The loader reports a row that has gone bad.
        if changed.any():
            raise stale(
                f"{node.describe(int(some[changed][0]))}: field {fields.names[0]!r} is not as "
                f"long as when it was measured under key={fields.key!r}",
                "bucket" if measure == "sizes" else "pack",
            )
