"""Renumbers the class labels of a blend's sources, so that they share one list of names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from stoker.dataset.node import Node, features_used, tree
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.ops.mixup import Targets
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.labels import ClassLabel, Renumbered


def as_decoded(feature: Feature) -> Feature:
    """Returns the feature that describes values after their classes have been renumbered."""
    if isinstance(feature, Renumbered):
        return as_decoded(feature.outer)
    if isinstance(feature, ClassLabel):
        return replace(feature)  # A copy has no `new_numbers`.
    if isinstance(feature, nested.Sequence):
        return replace(feature, feature=as_decoded(feature.feature))
    if isinstance(feature, nested.Struct):
        return replace(feature, fields={n: as_decoded(part) for n, part in feature.fields.items()})
    return feature


def renumbers(node: Node) -> bool:
    """Whether class numbers in any field of this node differ from the stored ones."""
    return any(isinstance(f, ClassLabel) and f.new_numbers for f in features_used(node))


class _FieldClasses(NamedTuple):
    """What is known about the classes of a field, or of one part of a nested field."""

    label: ClassLabel | None  # None unless it has class names.
    mapped: bool  # Whether it has passed through `map`, which may have changed its numbers.


def with_common_classes(nodes: Sequence[Node], keep_order: bool = False) -> list[Node]:
    """Returns the nodes with common class names wherever their labels would otherwise conflict.

    With `keep_order`, classes are numbered in the order in which the nodes first name them.
    """
    _check_packs(nodes)
    sources = [dict(_field_classes(node.features)) for node in nodes]
    if _conflicts(sources):  # A `map` function may drop the conflicting field, so run it to see.
        sources = [dict(_field_classes(probed_features(node))) for node in nodes]
    result = list(nodes)
    for path, name_lists in _conflicts(sources).items():
        names = _common_names(name_lists, path)
        common = ClassLabel(tuple(dict.fromkeys(chain(*name_lists))) if keep_order else names)
        for number, classes in enumerate(sources):
            if path not in classes:
                continue
            label, mapped = classes[path]
            if label is None or mapped:
                raise _unknown_classes_error(number, path, mapped)
            override: Any = common
            for name in reversed(path):
                override = {name: override}
            result[number] = result[number].with_overrides(override)
    return result


def _check_packs(nodes: Sequence[Node]) -> None:
    """Raises if packs have conflicting classes.

    Packed labels cannot be renumbered, because they have no names and are mixed with padding.
    """
    packs = ((node, step) for node in nodes for step in tree(node) if isinstance(step, Pack))
    sources = [
        {
            path: part
            for path, part in _field_classes(pack.child.features)
            if path[0] in pack.packed and path[0] in node.features
        }
        for node, pack in packs
    ]
    for path in _conflicts(sources):
        raise OptionError(
            f"The packs of a blend have different classes in {path[0]!r}. Before pack, decode the "
            "field of each dataset with one stoker.ClassLabel(names=...) that has all the names, "
            "or with stoker.Value() to keep its own numbers."
        )


def _field_classes(
    features: Mapping[str, Feature], parent_path: tuple[str, ...] = (), mapped: bool = False
) -> Iterator[tuple[tuple[str, ...], _FieldClasses]]:
    """Yields each field, or each part of a nested field, with its path of names."""
    for name, feature in features.items():
        is_mapped = mapped
        while isinstance(feature, nested.Sequence | Mapped | Targets):
            is_mapped |= isinstance(feature, Mapped)
            feature = feature.feature if isinstance(feature, nested.Sequence) else feature.origin
        if isinstance(feature, nested.Struct):
            yield from _field_classes(feature.fields, (*parent_path, name), is_mapped)
        else:
            label = feature if isinstance(feature, ClassLabel) and feature.names else None
            yield (*parent_path, name), _FieldClasses(label, is_mapped)


def _conflicts(
    sources: Sequence[Mapping[tuple[str, ...], _FieldClasses]],
) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    """Finds the paths at which a number could mean two classes, with their lists of names."""
    lists_by_path: dict[tuple[str, ...], dict[tuple[str, ...], None]] = {}
    for classes in sources:
        for path, (label, _) in classes.items():
            if label is not None:
                lists_by_path.setdefault(path, {})[label.names] = None
    longest = {path: max(name_lists, key=len) for path, name_lists in lists_by_path.items()}
    return {
        path: list(name_lists)
        for path, name_lists in lists_by_path.items()
        if any(names != longest[path][: len(names)] for names in name_lists)
    }


def _common_names(name_lists: Sequence[tuple[str, ...]], path: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the first list that has every name, or else all the names in sorted order."""
    for names in name_lists:
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise OptionError(
                f"The datasets of a blend have different classes in {'.'.join(path)!r}, which "
                f"cannot be matched by name because two are named {duplicate!r}. Decode the field "
                "with a stoker.ClassLabel whose names are distinct."
            )
    longest, all_names = max(name_lists, key=len), set().union(*name_lists)
    return longest if len(longest) == len(all_names) else tuple(sorted(all_names))


def _unknown_classes_error(number: int, path: tuple[str, ...], mapped: bool) -> OptionError:
    cause, remedy = (
        ("a function given to map may have changed them", "Call map after blend, or name them")
        if mapped
        else ("they have no names", "Name them")
    )
    return OptionError(
        f"The datasets of a blend have different classes in {'.'.join(path)!r}, and those of "
        f"dataset {number} cannot be matched because {cause}. {remedy} by decoding the field "
        "with stoker.ClassLabel(names=...). To keep every dataset's own numbers, decode the "
        "field of each with stoker.Value()."
    )
