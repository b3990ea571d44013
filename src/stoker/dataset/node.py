"""The base classes of the tree that implements a `Dataset`.

Each node turns a request for rows into a table. The leaves read sources, and the other nodes
select, transform or combine the rows of their children.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from stoker import _native
from stoker.columns import Ints
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table
from stoker.errors import DataError, OptionError
from stoker.features import base as features
from stoker.features.base import Context, Feature
from stoker.order.keys import Keys, salted
from stoker.order.lanes import Blocks, lane_order
from stoker.storage.files import digest


class Node(ABC):
    """One step of a dataset's pipeline. Nodes are immutable and picklable."""

    # Whether this is a view that returns its child's columns with their values unchanged and still
    # encoded. It may select rows, and select, rename or add fields. Fast paths bypass such a view
    # with `View.child_rows` and `View.child_fields`, instead of calling its `fetch`.
    preserves_values: ClassVar[bool] = False

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def features(self) -> Mapping[str, Feature]:
        """The feature of each field that is known without running a user's function."""

    @property
    def children(self) -> Sequence[Node]:
        return ()

    @abstractmethod
    def fetch(self, request: Request) -> Table:
        """Reads the requested rows. A field stays encoded unless some node needed its values."""

    @abstractmethod
    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        """Yields the reads that `fetch` would make, without making them."""

    @abstractmethod
    def identity(self) -> Any:
        """Returns JSON data that identifies the rows and their order. States hold its hash."""

    @abstractmethod
    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        """Returns a node with the same rows, in which some fields have other features."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Returns the "source" and "views" entries of `Dataset.config`, which are public output."""

    def cache_key(self) -> Any:
        """Returns the settings that affect the values but are not in `features` or `identity`.

        The `repr` of the result is hashed into the names of cached indexes.
        """
        return None

    def digest(self) -> str:
        """Returns the hash of `identity`."""
        return digest(json.dumps(self.identity(), sort_keys=True).encode())

    def corrections(self) -> list[str]:
        """Lists the reasons why release 0.1.0 gave different rows. See `Source.corrections`."""
        reasons = (reason for child in self.children for reason in child.corrections())
        return list(dict.fromkeys(reasons))

    @property
    def opaque(self) -> bool:
        """Whether this tree runs a user's function that can read, change or add any field."""
        return any(child.opaque for child in self.children)

    @property
    def maps(self) -> int:
        """The length of the longest chain of `map` calls in this tree. It salts random keys."""
        return max((child.maps for child in self.children), default=0)

    @property
    def depends_on_batch(self) -> bool:
        """Whether a row's values can depend on the other rows of its request."""
        return any(child.depends_on_batch for child in self.children)

    @property
    def sliceable(self) -> bool:
        """Whether several batches can be fetched in one request and sliced, with equal results."""
        return all(child.sliceable for child in self.children)

    @property
    def blended(self) -> bool:
        """Whether the rows are those of a blend."""
        return False

    @property
    def uses_shuffle(self) -> bool:
        """Whether the contents of the rows depend on `Request.shuffle`."""
        return False

    def first_position(self, shuffle: Shuffle) -> int:
        """Returns the number of positions that earlier epochs took, if lanes go on across epochs.

        Position p of the epoch belongs to lane `(first_position + p) % lanes`.
        """
        return 0

    def as_stream(self) -> Node | None:
        """Returns an endless node to read in this one's place, if counting the rows is costly."""
        return None

    @property
    def blocks(self) -> Blocks | None:
        """The runs of this node's rows that are read together, if there are any.

        The same object must be returned each time, because it is used as a cache key.
        """
        return None

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        """Returns the blocks of every source that an epoch reads, for `choose_lanes`."""
        return [blocks for child in self.children for blocks in child.blocks_in_use()]

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        """Returns the row at each of these positions in an epoch."""
        if shuffle is None:
            return positions
        positions = np.ascontiguousarray(positions, np.int64)
        return _native.rows_at([row_order(self, shuffle)], None, positions)

    def describe(self, row: int, shuffle: Shuffle | None = None, limit: int = 3) -> str:
        """Names up to `limit` of the records that a row comes from."""
        request = Request(np.array([row]), np.zeros(1, np.uint64), None, shuffle, for_message=True)
        names = [
            read.source.describe(source_row)
            for read in self.planned_reads(request)
            for source_row in read.rows.tolist()
        ]
        more = f" and {len(names) - limit} more" if len(names) > limit else ""
        return "; ".join(names[:limit]) + more

    def fetch_decoded(self, request: Request) -> Table:
        """Reads the requested rows, and decodes every field."""
        if request.final_names:  # Those of a node further up do not apply to what is decoded here.
            request = replace(request, final_names={})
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
        """Returns the context for decoding one field. Rejected rows are added to `errors`."""
        slots, final_name = table.slots, request.final_names.get(name, name)

        def reject(index: int, reason: str) -> None:
            if index not in errors:
                record = self.describe(int(request.rows[slots[index]]), request.shuffle)
                errors[index] = bad_sample(record, final_name, reason)

        def keys() -> Keys:
            # `pack` checks `is_random`, but a user's feature may be random without declaring it.
            if request.for_pack and any(
                map(is_user_defined, features.walk_features(table.features[name]))
            ):
                raise random_in_pack_error(table.features[name])
            return salted(request.keys[slots], "decode", final_name, self.maps)

        return Context(reject, keys, request.channels_first, request.runtime, table.seek)


@dataclass(frozen=True, eq=False)
class View(Node):
    """A node with one child. By default, every method delegates to the child."""

    child: Node

    def __len__(self) -> int:
        return len(self.child)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.child.features

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def child_rows(self, rows: Ints) -> Ints:
        """Translates this node's row numbers into the child's."""
        return rows

    def forward(self, request: Request) -> Request:
        """Translates a request to this node into a request to the child."""
        return request

    def child_fields(self, fields: Sequence[str] | None) -> Sequence[str] | None:
        """Returns the child's fields that these fields are computed from. None means all."""
        return self.forward(Request(np.empty(0, np.int64), np.empty(0, np.uint64), fields)).fields

    def has_valid_names(self) -> bool:
        """Whether the field names that this view was given are valid for the child's features.

        After `map`, names are not checked until `fetch`, so they can be wrong.
        """
        return True

    def with_child_field(self, child: Node, field: str) -> Node:
        """Returns a copy of this view over `child`, which also exposes the child's new `field`."""
        return replace(self, child=child)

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
    def uses_shuffle(self) -> bool:
        return self.child.uses_shuffle

    def first_position(self, shuffle: Shuffle) -> int:
        return self.child.first_position(shuffle)

    def as_stream(self) -> Node | None:
        stream = self.child.as_stream()
        return None if stream is None else replace(self, child=stream)

    @property
    def blocks(self) -> Blocks | None:
        return self.child.blocks

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.child.blocks_in_use(self.child_fields(fields))

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return self.child.rows_at(positions, shuffle)


def row_order(node: Node, shuffle: Shuffle) -> _native.RowOrder:
    """Returns the order in which `Node.rows_at` puts a node's rows."""
    if shuffle.lanes and node.blocks is not None:
        return lane_order(node.blocks, shuffle.lanes, shuffle.key)
    return _native.RowOrder.of_permutation(len(node), shuffle.key)


def tree(node: Node) -> Iterator[Node]:
    """Yields a node and all its descendants, parents first."""
    yield node
    for child in node.children:
        yield from tree(child)


def unwrap_views(node: Node) -> tuple[list[View], Node]:
    """Returns the value-preserving views at the top of a tree, and the first node below them."""
    views = []
    while isinstance(node, View) and node.preserves_values:
        views.append(node)
        node = node.child
    return views, node


def features_used(node: Node, names: Sequence[str] | None = None) -> Iterator[Feature]:
    """Yields every feature that helps to compute these fields, including nested features."""
    known = node.features
    yield from features.walk_features(
        [known[name] for name in known if names is None or name in names]
    )
    if isinstance(node, View) and len(node.children) == 1:
        yield from features_used(node.child, node.child_fields(names))
        return
    for child in node.children:
        child_names = (
            None if names is None or child.opaque else [n for n in names if n in child.features]
        )
        yield from features_used(child, child_names)


def is_user_defined(feature: Feature) -> bool:
    """Whether the feature's class is not one of Stoker's."""
    return not type(feature).__module__.startswith("stoker.")


def random_in_pack_error(feature: Feature) -> OptionError:
    return OptionError(
        f"pack reads each row the same way in every epoch, so {feature!r} would not be random. "
        "Decode it without randomness, or leave that field out with select_columns."
    )


def bad_sample(record: str, field: str | None, reason: str) -> DataError:
    """Returns the error for a bad sample, which names the record and the field."""
    location = record if field is None else f"{record}, field {field!r}"
    return DataError(f"{location}: {reason.rstrip('.')}.")


def describe_error(error: Exception) -> str:
    """Returns a bad sample's error as one message, including the notes that name its record."""
    text = str(error) if isinstance(error, DataError) else repr(error)
    return " ".join([text, *getattr(error, "__notes__", [])])
