"""Puts followers into a dataset's features, and renames the fields that they refer to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features import nested
from stoker.features.base import Feature, Raw, walk_features
from stoker.features.follow.base import Document, Follower, has_followers, with_attributes
from stoker.features.follow.boxes import Boxes
from stoker.features.nested import Sequence, Struct


def override_fields(
    features: Mapping[str, Feature], overrides: Mapping[str, Any]
) -> dict[str, Feature]:
    """Works like `nested.override_fields`, and also accepts followers at any depth."""
    for name in overrides:
        if name not in features:
            raise FieldError(unknown_message("field", name, features))
    return {name: override(feature, overrides.get(name)) for name, feature in features.items()}


def override(feature: Feature, new: Any) -> Feature:
    """Returns the feature that replaces `feature` after `Dataset.decode(field=new)`."""
    if new is None:
        return feature
    if (follower := follower_of(feature)) is not None:
        is_layout = isinstance(new, Sequence) and new.feature == Raw()
        return override(follower.stored, replace(new, feature=follower) if is_layout else new)
    if isinstance(new, Follower):
        return new.reading(feature)
    if (follower := follower_of(new)) is not None:
        follower = follower.reading(feature).for_sequence()
        return follower if new.layout == "list" else replace(new, feature=follower)
    if not (isinstance(new, Mapping) and has_followers([feature, new])):
        return nested.override_fields({"": feature}, {"": new})[""]
    if isinstance(feature, Sequence):
        return replace(feature, feature=override(feature.feature, new))
    if isinstance(feature, Struct):
        return replace(feature, fields=override_fields(feature.fields, new))
    return _document(feature, new)


def _document(feature: Feature, overrides: Mapping[str, Any]) -> Document:
    document = feature if isinstance(feature, Document) else Document(feature, {})
    entries = dict(document.entries)
    for name, new in overrides.items():
        if isinstance(new, Follower):
            entries[name] = new
        elif isinstance(new, Mapping) and new:
            entries[name] = _document(document.child(name), new)
        else:
            raise OptionError(
                f"A field that is {document.stored!r} has no schema, so its entry {name!r} can "
                f"only be a stoker.Mask, Boxes or Keypoints, not {new!r}. Convert it with map."
            )
    return replace(document, entries=entries)


def follower_of(feature: Any) -> Follower | None:
    """Returns a field's follower, which a `Sequence` may wrap to give it a layout."""
    inner = feature.feature if isinstance(feature, Sequence) else feature
    return inner if isinstance(inner, Follower) else None


def first_name(reference: str, names: Iterable[str]) -> str | None:
    """Returns the longest name that a dotted reference starts with. A name may contain dots."""
    starts = (name for name in names if f"{reference}.".startswith(f"{name}."))
    return max(starts, key=len, default=None)


def followed_fields(features: Mapping[str, Feature]) -> set[str]:
    """Returns the fields that hold a picture that is followed, even if `map` came afterwards."""
    followers = (feature for feature in walk_features(features) if isinstance(feature, Follower))
    return {first_name(follower.follow, features) or follower.follow for follower in followers}


def with_renamed_references(
    fields: Mapping[str, Any], names: Iterable[str], rename: Callable[[str], str]
) -> dict[str, Any]:
    """Renames the top-level fields that followers refer to, in features or in overrides."""
    known = list(names)

    def renamed(reference: str) -> str:
        name = first_name(reference, known) or reference
        return rename(name) + reference.removeprefix(name)

    def visit(value: Any, field: str, is_nested: bool) -> Any:
        if not has_followers(value):
            return value
        if isinstance(value, Mapping):
            return {name: visit(part, field, True) for name, part in value.items()}
        if not isinstance(value, Follower):
            attributes = vars(value).copy()  # Another thread may add a cached property meanwhile.
            parts = {name: visit(part, field, is_nested) for name, part in attributes.items()}
            return with_attributes(value, parts)
        changes: dict[str, Any] = {"follow": renamed(value.follow)}
        for option in ("labels", "unrelated") if isinstance(value, Boxes) else ():
            changes[option] = tuple(
                name if is_nested and not name.startswith(f"{field}.") else renamed(name)
                for name in getattr(value, option)
            )
        return value.with_attributes(**changes)

    return {name: visit(value, name, False) for name, value in fields.items()}
