"""Reads the chats under `tokenize` so that their tool calls stay as they were written.

A template writes out a tool's arguments and its schema. One type for a whole column would reorder
their keys, and turn 1 into 1.0.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.columns import Column
from stoker.dataset.node import Node, View, tree
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.mapping import Map
from stoker.features import nested
from stoker.features.base import Context, Feature, walk_features
from stoker.features.text import Json
from stoker.features.values import Value
from stoker.tokenizing.messages import Verbatim

# The keys of a call's arguments and of a tool's schema.
_TOOL_KEYS = ("arguments", "parameters")

log = logging.getLogger("stoker")


def with_exact_arguments(node: Node, fields: Sequence[str]) -> Node:
    """Returns the tree with these fields read as JSON. Warns of numbers that a table has cast."""
    node = _with_json(node, fields)
    for part in tree(node):
        for name, feature in part.features.items():
            is_read = node.opaque or name in fields
            if is_read and any(map(_has_floats, _tool_structs(feature))):
                log.warning(
                    "The tool arguments in %r have one type for the whole column, so an argument "
                    "of 1 may be learnt as 1.0. To keep them exact, store each call's arguments as "
                    "JSON text, or read a JSON file.",
                    name,
                )
                return node
    return node


def _with_json(node: Node, fields: Sequence[str] | None) -> Node:
    """`fields` is None below a `map`, whose function may read any field."""
    if isinstance(node, Leaf):
        return _leaf_with_json(node, fields)
    if isinstance(node, Map) or (isinstance(node, View) and node.preserves_values):
        return replace(node, child=_with_json(node.child, node.child_fields(fields)))
    if isinstance(node, Blend):
        sources = [_with_json(source, fields) for source in node.sources]
        if all(source.features == sources[0].features for source in sources):
            return replace(node, sources=tuple(sources))
    return node


def _leaf_with_json(leaf: Leaf, fields: Sequence[str] | None) -> Leaf:
    lists = {
        name: stored
        for name, stored in leaf.source.features.items()
        if isinstance(stored, nested.Sequence) and leaf.features[name] == stored
        if (any(_tool_structs(stored)) if fields is None else name in fields)
    }
    source = leaf.source.with_json_objects(list(lists))
    changed = {
        name: _JsonWithAllKeys(stored) if fields is None else Json()
        for name, stored in lists.items()
        if source.features[name] != stored
    }
    return replace(leaf, source=source, field_features={**leaf.features, **changed})


def _tool_structs(feature: Feature) -> Iterator[Feature]:
    """Yields the arguments and schemas in a feature that have one type for all rows."""
    if isinstance(feature, nested.Sequence):
        yield from _tool_structs(feature.feature)
    elif isinstance(feature, nested.Struct):
        for key, inner in feature.fields.items():
            is_tool = key in _TOOL_KEYS and isinstance(inner, nested.Struct)
            yield from [inner] if is_tool else _tool_structs(inner)


def _has_floats(feature: Feature) -> bool:
    parts = walk_features(feature)
    return any(isinstance(part, Value) and "float" in str(part.dtype) for part in parts)


@dataclass(frozen=True)
class _JsonWithAllKeys(Json):
    """Gives the function of a `map` the messages that it expects, with None for an absent key."""

    stored: Feature = field(compare=False)

    def decode(self, column: Column, context: Context) -> Column:
        return context.parse_each(column, lambda text: _all_keys(json.loads(text), self.stored))


def _all_keys(value: Any, feature: Feature) -> Any:
    if isinstance(feature, nested.Sequence) and isinstance(value, list):
        return [_all_keys(item, feature.feature) for item in value]
    if isinstance(feature, nested.Struct) and isinstance(value, dict):
        return {
            key: Verbatim(item)
            if key in _TOOL_KEYS and isinstance(item, dict)
            else _all_keys(item, feature.child(key))
            for key in {**value, **feature.fields}
            for item in [value.get(key)]
        }
    return value
