"""Finds the shape that `AspectSizes` gives each row's pictures, from sizes that are cached.

Only the pictures' own sizes are cached, so they serve any list of output sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import Ints
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.node import Node, View, features_used
from stoker.dataset.ops.balance import Balance
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.exclude import Exclude
from stoker.dataset.ops.join.node import Join
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.lengths import Lengths, lengths_of
from stoker.dataset.ops.mapping import Map, has_random_map
from stoker.dataset.ops.views import Select
from stoker.dataset.request import Shuffle
from stoker.dataset.scan import evenly_spaced_rows
from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.features.image import Image, Views
from stoker.features.image.measure import UprightSize, packed, unpacked
from stoker.features.video import Video
from stoker.features.video.measure import UprightFrameSize
from stoker.features.wrapper import Wrapper
from stoker.order.keys import Keys, mix
from stoker.transforms import AspectSizes

# The size that stands in for a file with no header is chosen from this many rows.
_SAMPLED_ROWS = 256


@dataclass(frozen=True, eq=False)
class _FieldShapes:
    """The shapes of one picture in each row. Null rows have a shape of their own."""

    sizes: Lengths
    rows: int
    choices: AspectSizes

    @property
    def digest(self) -> Any:
        return [meta["digest"] for meta in self.sizes.metas], self.choices.choices

    @cached_property
    def _commonest(self) -> int:
        """A shape for the bad rows, which spreads them over batches that have good ones."""
        sizes = self.sizes.at(evenly_spaced_rows(self.rows, _SAMPLED_ROWS), None)
        shapes, counts = np.unique(self._shapes(sizes[sizes > 0]), return_counts=True)
        return int(shapes[counts.argmax()]) if len(shapes) else 0

    def _shapes(self, sizes: Ints) -> Ints:
        return packed(self.choices.outputs(unpacked(sizes)))

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        sizes = self.sizes.at(rows, shuffle)
        shapes = np.where(sizes < 0, self._commonest, 0)
        shapes[sizes > 0] = self._shapes(sizes[sizes > 0])
        return shapes


@dataclass(frozen=True, eq=False)
class _SourceShapes:
    """The shapes of all the pictures in each row, taken together."""

    fields: Sequence[_FieldShapes | Shapes]

    @property
    def digest(self) -> Any:
        return [field.digest for field in self.fields]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Keys:
        labels = np.zeros(len(rows), np.uint64)
        for field in self.fields:
            labels = mix(labels, field.at(rows, shuffle).view(np.int64))
        return labels


@dataclass(frozen=True, eq=False)
class _BlendShapes:
    """The shapes of a blend's rows. A source without `AspectSizes` gets batches of its own."""

    blend: Blend
    sources: Sequence[Shapes | None]
    selections: Sequence[View]  # Those over the blend, outermost first.

    @property
    def digest(self) -> Any:
        return [source and source.digest for source in self.sources]

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Keys:
        for view in self.selections:
            rows, shuffle = view.child_rows(rows), None
        labels = np.empty(len(rows), np.uint64)
        for source, indices, source_rows, source_shuffle in self.blend.routes(rows, shuffle):
            shapes = self.sources[source]
            labels[indices] = shapes.at(source_rows, source_shuffle) if shapes else source
        return labels


@dataclass(frozen=True, eq=False)
class _BalancedShapes:
    """The shapes of the rows that a `Balance` draws."""

    balance: Balance
    whole: Shapes

    @property
    def digest(self) -> Any:
        return self.whole.digest

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Keys:
        return self.whole.at(self.balance.child_rows(rows, shuffle), None)


# `at` gives equal numbers for rows that can share a batch, and `digest` is JSON data for a state.
Shapes: TypeAlias = _SourceShapes | _BlendShapes | _BalancedShapes


def shapes_of(node: Node) -> Shapes | None:
    """Measures the pictures that are decoded with `AspectSizes`. Returns None if there are none."""
    uses_aspect_sizes = any(map(_aspect_images, features_used(node)))
    return _find(node, None, []) if uses_aspect_sizes and len(node) else None


def _find(node: Node, names: Sequence[str] | None, selections: list[View]) -> Shapes | None:
    """Goes down to the nodes that decode these fields, so that no later `map` has to run."""
    below = None
    if isinstance(node, Balance):  # No selection can lie over it.
        drawn = _find(node.child, names, [])
        return drawn and _BalancedShapes(node, drawn)
    if isinstance(node, Join):
        return _find_in_join(node, names, selections)
    if isinstance(node, View):
        inner = [*selections, node] if isinstance(node, Select | Exclude) else selections
        below = _find(node.child, node.child_fields(names), inner)
    if isinstance(node, Leaf | Map):
        features = node.features if isinstance(node, Leaf) else node.overrides
        fields = [
            _measure(node, name, image, selections)
            for name in sorted(features)
            if names is None or name in names
            for image in _aspect_images(features[name])
        ]
        if fields:
            return _SourceShapes([*fields, below] if below else fields)
    if isinstance(node, Blend):
        sources = [
            _find(source, node.aligned_source(number).child_fields(names), []) if share else None
            for number, (source, share) in enumerate(zip(node.sources, node.shares, strict=True))
        ]
        return _BlendShapes(node, sources, selections) if any(sources) else None
    return below


def _find_in_join(node: Join, names: Sequence[str] | None, selections: list[View]) -> Shapes | None:
    left, right = node.children
    found = [_find(left, node.child_fields(names), selections)]
    if len(right) and any(map(_aspect_images, features_used(right, node.right_fields(names)))):
        # A row with no match has null pictures, which fit any batch.
        rows = np.maximum(node.right_rows(np.arange(len(node))), 0)
        found.append(_find(right, node.right_fields(names), [*selections, Select(right, rows)]))
    shapes = [side for side in found if side]
    return _SourceShapes(shapes) if shapes else None


def _aspect_images(feature: Feature) -> list[tuple[Feature, AspectSizes]]:
    """Returns each `AspectSizes` of a field, with a feature that reads the size that it needs."""
    if isinstance(feature, Wrapper):  # It still has to take the files out of the stored values.
        found = _aspect_images(feature.output_feature)
        return [(feature.override(header), choices) for header, choices in found]
    if isinstance(feature, Video) and isinstance(feature.size, AspectSizes) and not feature.lazy:
        return [(UprightFrameSize.of(feature), feature.size)]
    images = feature.images if isinstance(feature, Views) else [feature]
    pairs = (
        (UprightSize(image.orient, image.max_pixels), image.size)
        for image in images
        if isinstance(image, Image) and isinstance(image.size, AspectSizes)
    )
    return list(dict.fromkeys(pairs))


def _measure(
    decoder: Leaf | Map, name: str, image: tuple[Feature, AspectSizes], selections: list[View]
) -> _FieldShapes:
    if has_random_map(decoder):
        raise OptionError(
            f"Batches of one shape are planned from the sizes of the pictures in {name!r}, which "
            "a random map could change. Call decode before map(random=True), or pass "
            "group_by_shape=False to the loader."
        )
    header, choices = image
    node: Node = (
        replace(decoder, field_features={name: header})
        if isinstance(decoder, Leaf)
        else replace(decoder, overrides={name: header})
    )
    for view in reversed(selections):
        node = replace(view, child=node)
    return _FieldShapes(lengths_of(FieldSelection(node, [name], None), "sizes"), len(node), choices)
