"""The tree under a `Dataset`: each node turns a request for rows into a table."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table
from stoker.errors import DataError
from stoker.features import base as features
from stoker.features.base import Context, Feature
from stoker.order.keys import Keys, permute, salted
from stoker.order.lanes import Blocks, lane_rows
from stoker.storage.files import digest


class Node(ABC):
    """Nodes are immutable and picklable."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def features(self) -> Mapping[str, Feature]:
        """The fields, as far as they are known without running a user's function."""

    @property
    def children(self) -> Sequence[Node]:
        return ()

    @abstractmethod
    def fetch(self, request: Request) -> Table:
        """The requested rows and fields, left encoded where nothing needed their values."""

    @abstractmethod
    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        """What `fetch` would read."""

    @abstractmethod
    def identity(self) -> Any:
        """JSON that settles which row is which. Saved states hold a hash of it."""

    @abstractmethod
    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        """The same rows, with some features overridden."""

    def settings(self) -> Any:
        """What changes this node's values but shows in neither its features nor its identity.

        Its `repr` goes into the names of cached arrays.
        """
        return None

    def digest(self) -> str:
        return digest(json.dumps(self.identity(), sort_keys=True).encode())

    def corrections(self) -> list[str]:
        """Why these rows differ from those that release 0.1.0 gave; see `Source.corrections`."""
        return list(dict.fromkeys(why for child in self.children for why in child.corrections()))

    @property
    def maps(self) -> int:
        """The length of the longest chain of user functions in this tree."""
        return max((child.maps for child in self.children), default=0)

    @property
    def batchwise(self) -> bool:
        """Whether a row's values can depend on the other rows of its request."""
        return any(child.batchwise for child in self.children)

    @property
    def sliceable(self) -> bool:
        """Whether any part of a table makes the very batch that a request for it alone would."""
        return all(child.sliceable for child in self.children)

    @property
    def blended(self) -> bool:
        """Whether what a row holds depends on `Request.shuffle`."""
        return False

    @property
    def blocks(self) -> Blocks | None:
        """This node's rows in runs that are read as a whole. Always the same object."""
        return None

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        """The blocks of all sources that are read side by side, to choose lanes by."""
        return [blocks for child in self.children for blocks in child.blocks_in_use()]

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        """The row at each position of an epoch."""
        if shuffle is None:
            return positions
        if shuffle.lanes and self.blocks is not None:
            return lane_rows(positions, self.blocks, shuffle.lanes, shuffle.key)
        return permute(positions, len(self), shuffle.key)

    def describe(self, row: int, shuffle: Shuffle | None = None) -> str:
        """The records that a row comes from."""
        request = Request(np.array([row]), np.zeros(1, np.uint64), shuffle=shuffle)
        names = [
            reach.source.describe(row)
            for reach in self.planned_reads(request)
            for row in reach.rows.tolist()
        ]
        return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def fetch_decoded(self, request: Request) -> Table:
        """`fetch`, with every field decoded."""
        table = self.fetch(request)
        with request.runtime.timed("decode"):
            errors: dict[int, Exception] = {}
            for name, column in table.columns.items():
                if name in table.encoded:
                    context = self._context(request, table, name, errors)
                    table.columns[name] = features.decode(table.features[name], column, context)
            table.encoded = set()
            table.drop(errors)
        return table

    def _context(
        self, request: Request, table: Table, name: str, errors: dict[int, Exception]
    ) -> Context:
        slots = table.slots

        def reject(index: int, reason: str) -> None:
            if index not in errors:
                record = self.describe(int(request.rows[slots[index]]), request.shuffle)
                errors[index] = bad_sample(record, name, reason)

        def keys() -> Keys:
            return salted(request.keys[slots], "decode", name, self.maps)

        return Context(reject, keys, request.channels_first, request.runtime, table.seek)


@dataclass(frozen=True, eq=False)
class View(Node):
    """A node over one other, which passes everything through unless it says otherwise."""

    child: Node

    def __len__(self) -> int:
        return len(self.child)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.child.features

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def forward(self, request: Request) -> Request:
        """What a request to this node asks of the child."""
        return request

    def fields_beneath(self, fields: Sequence[str] | None) -> Sequence[str] | None:
        """The child's fields that these are made from."""
        return self.forward(Request(np.empty(0, np.int64), np.empty(0, np.uint64), fields)).fields

    def fetch(self, request: Request) -> Table:
        return self.child.fetch(self.forward(request))

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        return self.child.planned_reads(self.forward(request))

    def identity(self) -> Any:
        return self.child.identity()

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, child=self.child.with_overrides(overrides))

    @property
    def blended(self) -> bool:
        return self.child.blended

    @property
    def blocks(self) -> Blocks | None:
        return self.child.blocks

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.child.blocks_in_use(self.fields_beneath(fields))

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return self.child.rows_at(positions, shuffle)


def tree(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from tree(child)


def decoders(node: Node, names: Sequence[str] | None = None) -> Iterator[Feature]:
    """The features, at any depth, that have a part in the values of these fields."""
    known = node.features
    yield from features.within([known[name] for name in known if names is None or name in names])
    if isinstance(node, View):
        yield from decoders(node.child, node.fields_beneath(names))
        return
    for child in node.children:
        own = None if names is None or child.maps else [n for n in names if n in child.features]
        yield from decoders(child, own)


def bad_sample(record: str, field: str | None, reason: str) -> DataError:
    place = record if field is None else f"{record}, field {field!r}"
    return DataError(f"{place}: {reason.rstrip('.')}.")


def describe_error(fault: Exception) -> str:
    """Why a sample is bad, with its record."""
    text = str(fault) if isinstance(fault, DataError) else repr(fault)
    return " ".join([text, *getattr(fault, "__notes__", [])])
