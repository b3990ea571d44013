"""The fast path for a blend of packs, which writes each source's tokens straight into the batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from stoker.columns import Ints
from stoker.dataset.node import Node, View, is_user_defined, unwrap_views
from stoker.dataset.ops.blend.schema import SourceField
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.features.base import Feature, walk_features
from stoker.features.labels import ClassLabel


@dataclass(frozen=True, eq=False)
class FusedPacks:
    """Sources that are all packs with the same fields, under views that preserve values."""

    packs: Sequence[Pack]
    views: Sequence[Sequence[View]]  # The views over each pack, outermost first.
    features: Mapping[str, Feature]
    # The packs' name for each field. The only field without one is the blend's `source_field`.
    pack_names: Mapping[str, str]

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
        if any(map(_renumbers, sources)) or (any(views) and _may_be_random(features)):
            return None
        return cls(packs, views, features, pack_names)

    def fetch(
        self,
        request: Request,
        routes: Iterable[tuple[int, Ints, Ints, Shuffle | None]],
        sources: Ints,
    ) -> Table:
        """Fetches a request to the blend.

        Each route is a source's number, slots in the request, the source's rows for them, and their
        shuffle. `sources` holds the source's number for each slot.
        """
        parts = []
        for source, slots, rows, shuffle in routes:
            for view in self.views[source]:
                rows = view.child_rows(rows)
            parts.append((self.packs[source], rows, slots, shuffle))
        names = list(self.features) if request.fields is None else request.fields
        check_fields(names, self.features)
        pack_names = self.pack_names
        packed = [pack_names[name] for name in names if name in pack_names]
        table = self.packs[0].fetch_together(replace(request, fields=packed), parts)
        table.columns = {
            name: table.columns[pack_names[name]] if name in pack_names else sources[table.slots]
            for name in names
        }
        table.features, table.encoded = {name: self.features[name] for name in names}, set(names)
        return table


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


def _renumbers(source: Node) -> bool:
    return any(isinstance(f, ClassLabel) and f.new_numbers for f in walk_features(source.features))


def _may_be_random(features: Mapping[str, Feature]) -> bool:
    """Whether a feature may use random keys. A user's feature can do so without declaring it."""
    return any(feature.is_random or is_user_defined(feature) for feature in walk_features(features))
