"""The node that adds the fields of another dataset's matching rows."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Ints
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.config import with_view
from stoker.dataset.keys import KeyFields
from stoker.dataset.node import Node, View, bad_sample
from stoker.dataset.ops.follow import Follow, with_followers
from stoker.dataset.ops.join.pairs import BAD
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import PlannedRead, Request, Table, check_fields
from stoker.dataset.scan import evenly_spaced_rows
from stoker.features.base import Feature, walk_features
from stoker.features.follow.base import Follower, has_followers
from stoker.features.follow.overrides import first_name, override
from stoker.order.keys import salted
from stoker.order.lanes import DISK_BYTES_PER_RANK, Blocks
from stoker.storage.cache import configured_cache_limit
from stoker.storage.index import Index, MemoryIndex

log = logging.getLogger("stoker")

# The datasets are in the same order if such runs of joined rows mostly lie in few right blocks.
_SAMPLED_RUNS, _RUN_ROWS, _FEW_BLOCKS = 15, 64, 4


@dataclass(frozen=True, eq=False)
class Join(View):
    """The child's rows in the child's order, each with the fields of one row of `right`."""

    right: Node
    right_names: frozenset[str]  # The child has none of these, unless a `map` adds them.
    index: Index | MemoryIndex
    keys: KeyFields  # Those of the child.
    settings: Mapping[str, Any]
    # The features of the fields whose annotations refer to fields of the other side.
    followers: Mapping[str, Feature] = field(default_factory=dict)

    @property
    def repeats_rows(self) -> bool:
        """Whether one row of the left source may be paired with several right rows."""
        return bool(self.settings["duplicates"] == "all")

    @cached_property
    def children(self) -> Sequence[Node]:
        """The two sides as they are read. With `followers`, a `Follow` above does their work."""
        if not self.followers:
            return self.child, self.right
        joined = self._without_follow(self.followers)
        return joined.child, joined.right

    def _without_follow(self, features: Mapping[str, Feature]) -> Join:
        left, right = self._by_side(features)
        child = _without_follow(self.child, left)
        return replace(self, child=child, right=_without_follow(self.right, right))

    def _by_side(self, fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        right = {name: value for name, value in fields.items() if name in self.right_names}
        return {name: value for name, value in fields.items() if name not in right}, right

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        left, right = self.children
        return {**left.features, **right.features, **self.followers}

    def right_rows(self, rows: Ints) -> Ints:
        """Returns the right row of each row. It is negative if there is none."""
        return self.index.take("right", rows).astype(np.int64)

    def right_fields(self, fields: Sequence[str] | None) -> Sequence[str] | None:
        return None if fields is None else [name for name in fields if name in self.right_names]

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        return replace(request, fields=[n for n in request.fields if n not in self.right_names])

    def fetch(self, request: Request) -> Table:
        left, right = self.children
        if (left_request := self.forward(request)).fields == []:
            table = Table({}, {}, np.arange(len(request.rows)))
        else:
            table = left.fetch(left_request)
        if (fields := self.right_fields(request.fields)) == []:
            return table
        rows = self.right_rows(request.rows[table.slots])
        errors = {
            index: self._key_error(int(request.rows[table.slots[index]]))
            for index in np.flatnonzero(rows == BAD).tolist()
        }
        matched = np.flatnonzero(rows >= 0)
        keys = salted(request.keys[table.slots[matched]], "join")
        added = right.fetch(
            replace(request, rows=rows[matched], keys=keys, fields=fields, shuffle=None)
        )
        errors |= {int(matched[slot]): error for slot, error in added.errors.items()}
        valid = np.delete(rows >= 0, list(errors)) if errors else rows >= 0
        table.drop(errors)
        for name, column in added.columns.items():
            table.columns[name] = column if valid.all() else columns.nullable(column, valid)
        table.features |= added.features
        table.features |= {n: new for n, new in self.followers.items() if n in table.features}
        table.encoded = (table.encoded - added.columns.keys()) | added.encoded
        table.seek += added.seek
        table.keep(request.fields)
        return table

    def _key_error(self, row: int) -> Exception:
        error = self.keys.read(row).errors.get(0)
        return error or bad_sample(self.describe(row), None, "its key could not be read for join")

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        left, right = self.children
        if (left_request := self.forward(request)).fields != []:
            yield from left.planned_reads(left_request)
        if (fields := self.right_fields(request.fields)) != []:
            matched = (rows := self.right_rows(request.rows)) >= 0
            keys = request.keys[matched]
            yield from right.planned_reads(
                replace(request, rows=rows[matched], keys=keys, fields=fields, shuffle=None)
            )

    def identity(self) -> Any:
        return ["join", self.index.meta["digest"], self.child.identity(), self.right.identity()]

    def cache_key(self) -> Any:
        right = FieldSelection(self.right, sorted(self.right_names), None)
        keys = [self.keys.node.features.get(path[0]) for path in self.keys.paths]
        pairs = self.index.meta["digest"], self.settings, keys
        return *pairs, right.path_digest(), right.version_digest()

    def config(self) -> dict[str, Any]:
        config = with_view(self.child.config(), "join", **self.settings)
        config["views"][-1]["other"] = self.right.config()
        return with_view(config, "decode", features=self.followers) if self.followers else config

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        if not self.child.opaque:
            check_fields(overrides, {**self.features, **dict.fromkeys(self.right_names)})
        is_shared = bool(self.followers) or any(map(self._crosses_sides, overrides.items()))
        followers, others = dict(self.followers), {}
        for name, new in overrides.items():
            feature = override(self.features.get(name, Feature()), new) if is_shared else None
            if feature is not None and has_followers(feature):
                followers[name] = feature
            else:
                others[name] = new
                followers.pop(name, None)
        left, right = self._by_side(others)
        joined = replace(
            self,
            child=self.child.with_overrides(left) if left else self.child,
            right=self.right.with_overrides(right) if right else self.right,
            followers=followers,
        )
        return with_followers(joined) if followers else joined

    def _crosses_sides(self, item: tuple[str, Any]) -> bool:
        """Whether the override of a field has an annotation that refers to the other side."""
        name, new = item
        return any(
            (first_name(reference, self.right_names) is None) == (name in self.right_names)
            for feature in walk_features(new)
            if isinstance(feature, Follower)
            for reference in (feature.follow, *getattr(feature, "labels", ()))
        )

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        """The right side counts only if it is too large to cache, and lanes would keep to it."""
        left_fields, right_fields = self.child_fields(fields), self.right_fields(fields)
        blocks = [] if left_fields == [] else self.child.blocks_in_use(left_fields)
        right = [] if right_fields == [] else self.right.blocks_in_use(right_fields)
        cached = sum(b.total_bytes for b in right if b.in_memory or b.expanded or b.remote)
        if cached <= (configured_cache_limit() or 2 * DISK_BYTES_PER_RANK) // 2:
            return blocks
        if self._in_same_order:
            return blocks + right
        self._warn_once(cached)
        return blocks

    @cached_property
    def _in_same_order(self) -> bool:
        if self.blocks is None or (blocks := self.right.blocks) is None:
            return False
        counts = [0]
        for start in evenly_spaced_rows(len(self), _SAMPLED_RUNS).tolist():
            rows = self.right_rows(np.arange(start, min(start + _RUN_ROWS, len(self))))
            counts.append(len(np.unique(np.searchsorted(blocks.starts, rows[rows >= 0], "right"))))
        return bool(np.median(counts) <= _FEW_BLOCKS)

    def _warn_once(self, size: int) -> None:
        if vars(self).setdefault("_warned", token := object()) is token:
            log.warning(
                "join reads the other dataset at random, and its %.1f GB may not fit in the cache. "
                "Set STOKER_CACHE_SIZE to twice that, select only the columns that you need, or "
                "call join on the larger dataset.",
                size / 1e9,
            )


def _without_follow(node: Node, features: Mapping[str, Feature]) -> Node:
    """Leaves a node's pictures and annotations encoded.

    The sources are given `features`, from which they know which fields are paths of files.
    """
    if isinstance(node, Follow):
        return _without_follow(node.child, features)
    if isinstance(node, Leaf):
        return replace(node, field_features={**node.field_features, **features})
    if isinstance(node, Join):
        return node._without_follow(features)
    if isinstance(node, View) and node.preserves_values:
        inner = {old: new for n, new in features.items() for old in node.child_fields([n]) or ()}
        return replace(node, child=_without_follow(node.child, inner))
    return node
