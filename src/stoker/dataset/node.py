"""The tree under a `Dataset`: each node turns a request for rows into a table."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Column, Ints
from stoker.errors import DataError, FieldError, unknown
from stoker.features import base as features
from stoker.features.base import Context, Feature
from stoker.formats.base import Source
from stoker.order.keys import Keys, key_of, permute, salted
from stoker.order.lanes import Blocks, lane_rows
from stoker.runtime import INLINE, Runtime
from stoker.storage.files import digest


class Shuffle(NamedTuple):
    """One epoch's shuffle. With no lanes it is a true shuffle, even over blocks."""

    key: int
    lanes: int = 0
    # What the key was made of, for a node whose order goes on from one epoch to the next.
    seed: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, seed: int, epoch: int, lanes: int) -> Shuffle:
        return cls(key_of("order", seed, epoch), lanes, seed, epoch)


@dataclass(frozen=True, slots=True)
class Request:
    rows: Ints
    keys: Keys  # One for each row; all randomness beneath derives from them.
    fields: Sequence[str] | None = None  # None asks for all.
    # The shuffle that `rows` came from. Only a node with an order of its own needs it.
    shuffle: Shuffle | None = None
    channels_first: bool = False
    runtime: Runtime = INLINE


@dataclass(slots=True)
class Table:
    """The columns of the good rows of a request. Each fetch makes a new one, free to change."""

    columns: dict[str, Column]
    features: dict[str, Feature]
    slots: Ints  # The place in the request of each row here, rising.
    faults: dict[int, Exception] = field(default_factory=dict)  # By the place of a bad row.
    encoded: set[str] = field(default_factory=set)  # The fields that are not decoded yet.
    seek: tuple[Any, ...] = ()  # See `Context.seek`.
    # From a blend: `origins[:, place]` is the source and source row at a place in the request.
    origins: Ints | None = None

    def drop(self, faults: Mapping[int, Exception]) -> None:
        """Moves the rows at these indices from the columns to the faults."""
        if faults:
            self.faults |= {int(self.slots[index]): fault for index, fault in faults.items()}
            kept = np.delete(np.arange(len(self.slots)), list(faults))
            self.columns, self.slots = columns.take(self.columns, kept), self.slots[kept]

    def keep(self, fields: Sequence[str] | None) -> None:
        if fields is not None:
            check_fields(fields, self.columns)
            self.columns = {name: self.columns[name] for name in fields}
            self.features = {name: self.features[name] for name in fields}
            self.encoded &= set(fields)

    def raise_first_fault(self) -> None:
        if self.faults:
            raise self.faults[min(self.faults)]

    def batch(self) -> dict[str, Any]:
        return {
            name: features.to_batch(self.features[name], column)
            for name, column in self.columns.items()
        }

    def rows(self) -> list[dict[str, Any]]:
        rows = {
            name: features.to_rows(self.features[name], column)
            for name, column in self.columns.items()
        }
        return columns.split(rows) if rows else [{} for _ in self.slots]


class Reach(NamedTuple):
    """The rows of one source that a request draws on."""

    source: Source
    rows: Ints
    fields: Sequence[str]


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
    def reach(self, request: Request) -> Iterator[Reach]:
        """What `fetch` would read."""

    @abstractmethod
    def identity(self) -> Any:
        """JSON that settles which row is which. Saved states hold a hash of it."""

    @abstractmethod
    def decoding(self, overrides: Mapping[str, Any]) -> Node:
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

    def arrange(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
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
            for reach in self.reach(request)
            for row in reach.rows.tolist()
        ]
        return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def decoded(self, request: Request) -> Table:
        """`fetch`, with every field decoded."""
        table = self.fetch(request)
        with request.runtime.timed("decode"):
            faults: dict[int, Exception] = {}
            for name, column in table.columns.items():
                if name in table.encoded:
                    context = self._context(request, table, name, faults)
                    table.columns[name] = features.decode(table.features[name], column, context)
            table.encoded = set()
            table.drop(faults)
        return table

    def _context(
        self, request: Request, table: Table, name: str, faults: dict[int, Exception]
    ) -> Context:
        slots = table.slots

        def reject(index: int, reason: str) -> None:
            if index not in faults:
                record = self.describe(int(request.rows[slots[index]]), request.shuffle)
                faults[index] = bad_sample(record, name, reason)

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

    def reach(self, request: Request) -> Iterator[Reach]:
        return self.child.reach(self.forward(request))

    def identity(self) -> Any:
        return self.child.identity()

    def decoding(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, child=self.child.decoding(overrides))

    @property
    def blended(self) -> bool:
        return self.child.blended

    @property
    def blocks(self) -> Blocks | None:
        return self.child.blocks

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.child.blocks_in_use(self.fields_beneath(fields))

    def arrange(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return self.child.arrange(positions, shuffle)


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


def check_fields(names: Sequence[str] | Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known:
            raise FieldError(unknown("field", name, known))


def reason_of(fault: Exception) -> str:
    """Why a sample is bad, with its record."""
    text = str(fault) if isinstance(fault, DataError) else repr(fault)
    return " ".join([text, *getattr(fault, "__notes__", [])])
