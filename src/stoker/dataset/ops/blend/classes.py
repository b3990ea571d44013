"""Numbers the classes of a blend's sources by one list of names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.dataset.node import Node, decoders, tree
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.labels import ClassLabel, Renumbered


def as_decoded(feature: Feature) -> Feature:
    """The feature that a source's values have once their classes are renumbered."""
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
    return any(isinstance(one, ClassLabel) and one.new_numbers for one in decoders(node))


class _Part(NamedTuple):
    """A field, or a part of a nested one."""

    label: ClassLabel | None  # None unless it has class names.
    mapped: bool  # Whether a function has seen it, and so may have changed it.


def with_common_classes(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, with one list of names for each class label that several of them have."""
    _check_packs(nodes)
    sources = [dict(_parts(node.features)) for node in nodes]
    if _clashes(sources):  # A function may have dropped the field.
        sources = [dict(_parts(probed_features(node))) for node in nodes]
    result = list(nodes)
    for path, lists in _clashes(sources).items():
        common = ClassLabel(_common_names(lists, path))
        for number, parts in enumerate(sources):
            if path not in parts:
                continue
            label, mapped = parts[path]
            if label is None or mapped:
                raise _unknown_classes(number, path, mapped)
            override: Any = common
            for name in reversed(path):
                override = {name: override}
            result[number] = result[number].with_overrides(override)
    return result


def _check_packs(nodes: Sequence[Node]) -> None:
    """Packed labels have lost their names and lie among padding, so they are not renumbered."""
    packs = ((node, one) for node in nodes for one in tree(node) if isinstance(one, Pack))
    sources = [
        {
            path: part
            for path, part in _parts(pack.child.features)
            if path[0] in pack.packed and path[0] in node.features
        }
        for node, pack in packs
    ]
    for path in _clashes(sources):
        raise OptionError(
            f"The packs of a blend have different classes in {path[0]!r}. Before pack, decode the "
            "field of each dataset with one stoker.ClassLabel(names=...) that has all the names, "
            "or with stoker.Value() to keep its own numbers."
        )


def _parts(
    features: Mapping[str, Feature], above: tuple[str, ...] = (), mapped: bool = False
) -> Iterator[tuple[tuple[str, ...], _Part]]:
    for name, feature in features.items():
        seen = mapped
        while isinstance(feature, nested.Sequence | Mapped):
            seen |= isinstance(feature, Mapped)
            feature = feature.origin if isinstance(feature, Mapped) else feature.feature
        if isinstance(feature, nested.Struct):
            yield from _parts(feature.fields, (*above, name), seen)
        else:
            label = feature if isinstance(feature, ClassLabel) and feature.names else None
            yield (*above, name), _Part(label, seen)


def _clashes(
    sources: Sequence[Mapping[tuple[str, ...], _Part]],
) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    """The distinct lists of names of each part in which one number could mean two classes."""
    found: dict[tuple[str, ...], dict[tuple[str, ...], None]] = {}
    for parts in sources:
        for path, (label, _) in parts.items():
            if label is not None:
                found.setdefault(path, {})[label.names] = None
    longest = {path: max(lists, key=len) for path, lists in found.items()}
    return {
        path: list(lists)
        for path, lists in found.items()
        if any(names != longest[path][: len(names)] for names in lists)
    }


def _common_names(lists: Sequence[tuple[str, ...]], path: tuple[str, ...]) -> tuple[str, ...]:
    """The first list that has every name; otherwise all names sorted, as a folder's would be."""
    for names in lists:
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise OptionError(
                f"The datasets of a blend have different classes in {'.'.join(path)!r}, which "
                f"cannot be matched by name because two are named {twice!r}. Decode the field "
                "with a stoker.ClassLabel whose names are distinct."
            )
    longest, every = max(lists, key=len), set().union(*lists)
    return longest if len(longest) == len(every) else tuple(sorted(every))


def _unknown_classes(number: int, path: tuple[str, ...], mapped: bool) -> OptionError:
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
