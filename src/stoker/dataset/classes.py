"""Numbers the classes of a blend's sources by one list of names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stoker.columns import Blobs, Column
from stoker.dataset.mapping import Mapped
from stoker.dataset.node import Node, decoders
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError
from stoker.features import nested
from stoker.features.base import Context, Feature
from stoker.features.labels import ClassLabel
from stoker.features.values import Value

_NUMBERS = Value("int64")


@dataclass(frozen=True)
class Renumbered(Feature):
    """Class numbers by a blend's names, which stay so when the field is decoded in another way."""

    label: Feature  # Gives the blend's numbers.
    outer: Feature  # Decodes those.

    def decode(self, column: Column, context: Context) -> Column:
        first = next(iter(column), None) if isinstance(column, list) else None
        if not (isinstance(column, Blobs) or isinstance(first, str | bytes)):
            column = _NUMBERS.decode(column, context)  # A function gives lists or tensors.
        return self.outer.decode(self.label.decode(column, context), context)

    def override(self, new: Any) -> Feature:
        return replace(self, outer=self.outer.override(new))


def as_decoded(feature: Feature) -> Feature:
    """The feature that a source's values have once their classes are renumbered."""
    if isinstance(feature, Renumbered):
        return as_decoded(feature.outer)
    if isinstance(feature, nested.Sequence):
        return replace(feature, feature=as_decoded(feature.feature))
    if isinstance(feature, nested.Struct):
        return replace(feature, fields={n: as_decoded(part) for n, part in feature.fields.items()})
    return feature


def for_source(override: Any, own: Feature) -> Any:
    """An override of a blend's field as one source needs it, whose classes may be stored apart."""
    if isinstance(override, Mapping):
        return {name: for_source(part, own.child(name)) for name, part in override.items()}
    if not isinstance(override, Renumbered):
        return override
    while isinstance(own := as_decoded(own), nested.Sequence):
        own = own.feature
    return replace(override, label=own.override(override.outer))


def renumbers(node: Node) -> bool:
    """Whether a blend changes class numbers in any field of this node."""
    return any(isinstance(one, Renumbered) for one in decoders(node))


class _Part(NamedTuple):
    """A field, or a part of a nested one."""

    label: ClassLabel | None  # None unless it has class names.
    mapped: bool  # Whether a function has seen it, and so may have changed it.


def with_common_classes(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, with one list of names for each class label that several of them have."""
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
            override: Any = Renumbered(label.override(common), common)
            for name in reversed(path):
                override = {name: override}
            result[number] = result[number].decoding(override)
    return result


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
