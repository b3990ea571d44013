"""The fast path for a blend of packs, which writes all the sources' tokens into the batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Ints
from stoker.dataset.node import Node, View, is_user_defined, unwrap_views
from stoker.dataset.ops.blend.draws import Draws, Partition, Pass
from stoker.dataset.ops.blend.schema import SourceField, has_new_numbers
from stoker.dataset.ops.pack.layout import Layout, OrderedPlan
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.tokens import read_token_views
from stoker.dataset.ops.resident import RowMaps, StoredFields, StoredGroup, row_steps
from stoker.dataset.request import Request, Table, check_fields
from stoker.features.base import Feature, walk_features
from stoker.order.recent import Recent
from stoker.runtime import Runtime


class _StoredPacks:
    """Packs whose tokens are copied straight from their sources, with the same padding."""

    def __init__(
        self, packs: Sequence[Pack], stored: Sequence[StoredFields | None], names: list[str]
    ) -> None:
        self._packs, self._names, self._stored = packs, names, StoredGroup(stored)
        self._sources = {number for number, fields in enumerate(stored) if fields}
        self._first = packs[min(self._sources)]
        self._order = lru_cache(len(packs) + 4)(self._order_of)

    def _order_of(self, one: Pass) -> _native.PackOrder | None:
        plan = self._packs[one.source].plan
        is_own = one.source in self._sources
        return plan.order(one.shuffle) if is_own and isinstance(plan, OrderedPlan) else None

    def write(
        self, draws: Draws, slots: Ints, columns: dict[str, NDArray[Any]], runtime: Runtime
    ) -> bool:
        """Writes the packs, and returns whether that was possible."""
        orders = [*map(self._order, draws.passes)]
        passes = zip(orders, draws.passes, strict=True)
        if all(orders) or all(order or one.source not in self._sources for order, one in passes):
            layout = Layout(*_native.lay_out_packs(orders, draws.which, draws.rows, slots))
        else:
            layouts = (
                self._packs[source].plan.layout(rows, slots[at], shuffle)
                for source, at, rows, shuffle in draws.routes()
            )
            layout = Layout(*map(np.concatenate, zip(*layouts, strict=True)))
        sources = np.empty(slots[-1] + 1, np.int64)
        sources[slots] = draws.sources
        lists = read_token_views(self._stored, sources[layout.packs], layout, runtime)
        if lists is not None:
            self._first.write(self._names, lists, layout, columns, runtime)
        return lists is not None


@dataclass(frozen=True, eq=False)
class FusedPacks:
    """Sources that are all packs with the same fields, under views that preserve values."""

    packs: Sequence[Pack]
    row_maps: RowMaps  # From the sources' rows to the packs'.
    features: Mapping[str, Feature]
    # The packs' name for each field. The only field without one is the blend's `source_field`.
    pack_names: Mapping[str, str]
    _groups: Recent[tuple[str, ...], tuple[Partition, list[_StoredPacks | None]]] = field(
        default_factory=lambda: Recent(8)
    )

    @classmethod
    def of(cls, sources: Sequence[Node]) -> FusedPacks | None:
        """Returns None unless fusing the sources gives the same result as merging their tables."""
        views, nodes = zip(*map(unwrap_views, sources), strict=True)
        packs = [node for node in nodes if isinstance(node, Pack) and node.fusable]
        features = sources[0].features
        if len(packs) < len(sources) or any(source.features != features for source in sources):
            return None
        name_maps = [_pack_names(source_views, features) for source_views in views]
        if (pack_names := name_maps[0]) is None or any(other != pack_names for other in name_maps):
            return None
        pack_types = [[pack.field_types[name] for name in pack_names.values()] for pack in packs]
        if any(other != pack_types[0] for other in pack_types):
            return None
        # A fused table is decoded once for all the sources. That cannot renumber each source's
        # classes. If there are views, it would also salt the random keys differently.
        renumbers = any(has_new_numbers(source.features) for source in sources)
        if renumbers or (any(views) and _may_be_random(features)):
            return None
        return cls(packs, RowMaps([*map(row_steps, views)]), features, pack_names)

    def fetch(self, request: Request, draws: Draws, numbers: Ints) -> Table:
        """Fetches a request to the blend. `numbers` has the source's number for each row."""
        names = list(self.features) if request.fields is None else request.fields
        check_fields(names, self.features)
        pack_names, runtime = self.pack_names, request.runtime
        packed = tuple(pack_names[name] for name in names if name in pack_names)
        columns = self.packs[0].allocate(len(numbers), packed, runtime)
        draws = Draws(*draws[:3], self.row_maps(draws.sources, draws.rows))
        partition, writers = self._groups.get(packed, self._group)
        errors: dict[int, Exception] = {}
        for group, slots, own in partition.split(draws) if len(numbers) else ():
            if not ((writer := writers[group]) and writer.write(own, slots, columns, runtime)):
                inner = replace(request, fields=packed)
                for source, at, rows, shuffle in own.routes():
                    errors |= self.packs[source].fill(inner, rows, slots[at], shuffle, columns)
        by_name = {
            name: columns[pack_names[name]] if name in pack_names else numbers.copy()
            for name in names
        }
        features = {name: self.features[name] for name in names}
        table = Table(by_name, features, np.arange(len(numbers)), {}, set(names))
        table.drop(errors)
        return table

    def _group(self, fields: tuple[str, ...]) -> tuple[Partition, list[_StoredPacks | None]]:
        """Groups the packs that can be written together. The others have no writer."""
        names = [[name for name in pack.packed if name in fields] for pack in self.packs]
        stored = [pack.stored(own) for pack, own in zip(self.packs, names, strict=True)]
        partition = Partition(
            found and (*own, *(pack.special_tokens[name] for name in own))
            for pack, own, found in zip(self.packs, names, stored, strict=True)
        )
        writers: list[_StoredPacks | None] = []
        for group in partition.groups:
            own = dict.fromkeys(range(len(stored))) | {number: stored[number] for number in group}
            first = group[0]
            writers.append(
                stored[first] and _StoredPacks(self.packs, [*own.values()], names[first])
            )
        return partition, writers


def _pack_names(views: Sequence[View], names: Iterable[str]) -> dict[str, str] | None:
    """Maps each field to the pack's name for it.

    The result is None if a view has a mistake in its field names, which its `fetch` must report.
    """
    pack_names = {name: name for name in names}
    for view in views:
        if not view.has_valid_names():
            return None
        if isinstance(view, SourceField):
            del pack_names[view.name]
        else:
            pack_names = dict(
                zip(pack_names, view.child_fields(list(pack_names.values())) or (), strict=True)
            )
    return pack_names


def _may_be_random(features: Mapping[str, Feature]) -> bool:
    """Whether a feature may use random keys. A user's feature can do so without declaring it."""
    return any(feature.is_random or is_user_defined(feature) for feature in walk_features(features))
