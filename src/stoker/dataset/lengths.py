"""The length of every row, measured once, for packs and buckets to be planned from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from stoker.columns import Ints, Nullable
from stoker.dataset.blend import Blend
from stoker.dataset.derived import Fields, Held, derive
from stoker.dataset.mapping import Map
from stoker.dataset.node import Node, Shuffle, Table, View, bad_sample, tree
from stoker.dataset.scan import scan
from stoker.dataset.tokens import lists_of, sizes
from stoker.errors import OptionError
from stoker.storage.cache import progress
from stoker.storage.index import Index, IndexWriter

# For each field, the dtype and the shape of one token.
Kinds: TypeAlias = dict[str, tuple[str, list[int]]]
# "tokens" counts the items of lists and stops at a bad row; "good tokens" counts such a row as
# empty; "sizes" takes values of any kind, and leaves bad rows for the loader to meet.
Measure: TypeAlias = Literal["tokens", "good tokens", "sizes"]


@dataclass(frozen=True, eq=False)
class Measured:
    index: Index | Held

    @property
    def metas(self) -> list[dict[str, Any]]:
        return [self.index.meta]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.index["lengths"][rows]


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


def lengths_of(fields: Fields, measure: Measure) -> Lengths:
    if not fields.node.blended:
        return Measured(derive("lengths", 1, fields, _build, measure=measure))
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
        sources[number] = lengths_of(replace(fields, node=node), measure)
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
    start, hasher = 0, hashlib.blake2b(digest_size=16)
    with progress("Measuring", len(node), " rows") as bar:
        for table in scan(node, fields=fields.names):
            lengths = np.zeros(len(table.slots) + len(table.faults), np.int64)
            if measure == "sizes":
                lengths[table.slots] = sizes(table.columns[name], name)
            else:
                _count_tokens(fields, table, start, lengths, meta)
            if table.faults:
                if measure == "tokens":
                    fault = table.faults[min(table.faults)]
                    fault.add_note('Pass on_error="skip" to pack, to leave bad rows out.')
                    raise fault
                meta["first_bad"] = meta["first_bad"] or str(table.faults[min(table.faults)])
                meta["bad"] += len(table.faults)
            if meta["bad"] == len(node):
                table.raise_first_fault()  # That is a fault of a function, and must not be cached.
            if isinstance(column := table.columns[name], Nullable):
                meta["nulls"] += int((~column.valid).sum())
            writer.append("lengths", lengths)
            hasher.update(lengths.astype("<i8").data)
            start += len(lengths)
            bar.update(len(lengths))
    return {**meta, "digest": hasher.hexdigest()}


def _count_tokens(
    fields: Fields, table: Table, start: int, lengths: Ints, meta: dict[str, Any]
) -> None:
    lists, unfit = lists_of(table, fields.names)
    lengths[table.slots] = lists[fields.names[0]].lengths
    for index, (name, reason) in unfit.items():
        slot = int(table.slots[index])
        table.faults[slot] = bad_sample(fields.node.describe(start + slot), name, reason)
        lengths[slot] = 0
    found = {
        name: (column.values.dtype.name, list(column.values.shape[1:]))
        for name, column in lists.items()
        if len(column.values)
    }
    meta["kinds"] = joined_kinds([meta["kinds"], found])
