"""`Links`: which annotations follow which picture, and which lists have an item for each box."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Feature, Raw, walk_features
from stoker.features.follow.base import Document, Follower, ObjectList, holds_bytes
from stoker.features.follow.boxes import Boxes
from stoker.features.follow.mask import Mask
from stoker.features.follow.overrides import first_name, follower_of
from stoker.features.follow.paths import Path
from stoker.features.image import Image
from stoker.features.image.header import ImageHeader
from stoker.features.image.specs import PillowImage, SpecImage
from stoker.features.image.views import Views
from stoker.features.labels import ClassLabel
from stoker.features.nested import Sequence, Struct
from stoker.features.text import Integer, Text
from stoker.features.values import Value
from stoker.features.wrapper import unwrapped


class Link(NamedTuple):
    """One follower, with the paths of its field and of its picture."""

    path: Path
    follower: Follower
    picture: Path
    image: Image | None  # None if the picture's bytes have not been given a `stoker.Image` yet.
    max_count: int | None  # The length to which its rows are padded.


class Group(NamedTuple):
    """Lists with one item for each object. An object stays if each of its `boxes` does."""

    members: tuple[Path, ...]
    boxes: tuple[Path, ...]
    declared: frozenset[Path]  # The entries that are known to be in step, or unrelated.


@dataclass(frozen=True)
class Links:
    """The followers among some features, and their groups."""

    links: tuple[Link, ...]
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, features: Mapping[str, Feature], after_map: bool) -> Links:
        """Finds and checks the followers. After `map`, there can be fields besides `features`."""
        root = Struct(features)
        found = dict(_followers(root))
        groups = _groups(root, found, after_map)
        members = {path for group in groups for path in group.members}
        links = []
        for path, feature in found.items():
            follower = follower_of(feature)
            assert follower is not None
            lists = _lists_on(root, path)
            if lists > 1 or (lists and follower is not feature):
                raise OptionError(f"{dotted(path)!r} is in a list of lists, which cannot follow.")
            if lists or path in members:
                follower = follower.for_objects().with_attributes(in_list=bool(lists))
            is_padded = isinstance(feature, Sequence) and feature.layout == "padded"
            max_count = feature.length if isinstance(feature, Sequence) and is_padded else None
            links.append(Link(path, follower, *_picture(root, follower), max_count))
        return cls(tuple(links), groups)

    def needed_for(self, fields: Iterable[str] | None) -> Links:
        """Returns the links and groups that affect these top-level fields. None means all."""
        if fields is None:
            return self
        names = set(fields)
        groups = [g for g in self.groups if any(path[0] in names for path in g.members)]
        names |= {path[0] for group in groups for path in group.boxes}
        links = tuple(link for link in self.links if link.path[0] in names)
        groups = [
            group._replace(members=tuple(path for path in group.members if path[0] in names))
            for group in self.groups
            if all(path[0] in names for path in group.boxes)
        ]
        return Links(links, tuple(groups))

    @property
    def edited_fields(self) -> list[str]:
        """The top-level fields that hold annotations or labels."""
        members = (path for group in self.groups for path in group.members)
        return list(
            dict.fromkeys(path[0] for path in (*(link.path for link in self.links), *members))
        )

    @property
    def fields(self) -> list[str]:
        """The top-level fields that must be read."""
        pictures = (link.picture[0] for link in self.links)
        declared = filter(None, (link.follower.declared for link in self.links))
        sizes = (name for entry in declared for name in entry.size_fields)
        return list(dict.fromkeys([*pictures, *sizes, *self.edited_fields]))

    def decoded(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        """Returns the features that describe and batch the results."""
        root: Feature = Struct(features)
        followers = {link.path: link.follower for link in self.links}
        members = (path for group in self.groups for path in group.members)
        for path in dict.fromkeys([*followers, *members]):
            if path[0] in features:
                root = _with_result(root, path, followers.get(path))
        assert isinstance(root, Struct)
        return dict(root.fields)


def check_mapped(features: Mapping[str, Feature]) -> None:
    """Refuses to move a picture after `map`, if its annotations were decoded before."""
    mapped = [feature for feature in features.values() if hasattr(feature, "origin")]
    for follower in (part for part in walk_features(mapped) if isinstance(part, Follower)):
        image = unwrapped(features.get(follower.follow))
        if isinstance(image, Views) or (
            isinstance(image, Image)
            and any([image.size, image.resize, image.crop, image.flip, image.vflip, image.augment])
        ):
            raise OptionError(
                f"{follower!r} was decoded before map, so it cannot follow {image!r}. Decode the "
                "picture before map, or leave the annotations out with select_columns before map."
            )


def dotted(path: Path) -> str:
    return ".".join(path)


def as_stored(feature: Feature) -> Feature:
    """Returns the feature that decodes a field and leaves its annotations where they are."""
    if (follower := follower_of(feature)) is not None:
        return follower.stored
    if isinstance(feature, Document):
        return feature.stored
    if isinstance(feature, Struct):
        return replace(feature, fields={n: as_stored(part) for n, part in feature.fields.items()})
    if isinstance(feature, Sequence):
        return replace(feature, feature=as_stored(feature.feature))
    return feature


def feature_at(feature: Feature, path: Path) -> Feature:
    """Returns the feature of the entry at a path. An entry with no schema is `Raw`."""
    for name in path:
        feature = _entries(feature).get(name, Raw())
    return feature


def _items(feature: Feature) -> Feature:
    return _items(feature.feature) if isinstance(feature, Sequence) else feature


def _entries(feature: Feature) -> Mapping[str, Feature]:
    """Returns the known entries of a dict, or of the dicts in a list."""
    item = _items(feature)
    if isinstance(item, Struct):
        return item.fields
    return item.entries if isinstance(item, Document) else {}


def _followers(feature: Feature, path: Path = ()) -> Iterator[tuple[Path, Feature]]:
    if follower_of(feature) is not None:
        yield path, feature
    else:
        for name, entry in _entries(feature).items():
            yield from _followers(entry, (*path, name))


def _lists_on(root: Feature, path: Path) -> int:
    """Counts the lists that are known to enclose the entry at a path."""
    count = 0
    for depth in range(1, len(path)):
        feature = feature_at(root, path[:depth])
        while isinstance(feature, Sequence):
            feature, count = feature.feature, count + 1
    return count


def resolve(parent: Feature, reference: str, option: str, may_be_new: bool = False) -> Path:
    """Returns the path from `parent` to the entry that a dotted reference names."""
    entries = _entries(parent)
    if (name := first_name(reference, entries)) is None:
        if isinstance(_items(parent), Struct) and not may_be_new:
            raise FieldError(f"In {option}: {unknown_message('field', reference, entries)}")
        return (reference,) if may_be_new else tuple(reference.split("."))
    rest = reference[len(name) + 1 :]
    return (name, *resolve(entries[name], rest, option)) if rest else (name,)


def _picture(root: Struct, follower: Follower) -> tuple[Path, Image | None]:
    """Returns the path of a follower's picture and its feature, or raises if it is unsuitable."""
    path = resolve(root, follower.follow, "follow=")
    feature = feature_at(root, path)
    inner = unwrapped(feature)
    if isinstance(inner, ImageHeader):
        inner = Image(orient=inner.orient, max_pixels=inner.max_pixels)
    image = inner.image if isinstance(inner, SpecImage) else inner
    is_mapped = hasattr(feature, "origin")
    if _lists_on(root, path) or not isinstance(feature_at(root, path[:-1]), Struct):
        problem = "is inside a list or a value with no schema. Move it to a field with map"
    elif isinstance(image, Image):
        if image.orient or follower.frame == "stored":
            return path, image
        problem = "ignores the EXIF orientation, which frame='upright' needs. Pass orient=True"
    elif is_mapped and any(part.kind == "pixels" for part in walk_features(feature)):
        problem = (
            "was decoded before map, so its geometry is lost. Decode the annotations before map "
            "too, or keep the picture as stoker.Raw() until after map"
        )
    elif follower.declared:
        # The user did not ask for these annotations, so they must not stand in the way of the
        # picture. Reading them fails if its geometry is unknown.
        return path, Image() if holds_bytes(inner) or isinstance(inner, PillowImage) else None
    elif is_mapped or holds_bytes(inner) or isinstance(inner, PillowImage):
        return path, None
    elif isinstance(inner, Views):
        problem = "is a stoker.Views, which has several geometries. Decode it with one stoker.Image"
    else:
        problem = f"is {feature!r} and not a picture. Name a field that a stoker.Image decodes"
    raise OptionError(f"{follower!r} cannot follow {follower.follow!r}, which {problem}.")


def _groups(root: Struct, found: Mapping[Path, Feature], after_map: bool) -> tuple[Group, ...]:
    """Groups each field of boxes with its labels. Groups that share a list are joined."""
    named: dict[Path, list[Path]] = {}
    joined: list[list[Path]] = []
    unrelated: list[Path] = []
    for path, feature in found.items():
        if isinstance(boxes := follower_of(feature), Boxes):
            named[path] = _beside(root, path, boxes.labels, "labels=", after_map)
            for label in () if after_map else named[path]:
                _check_is_list(root, label)
            unrelated += _beside(root, path, boxes.unrelated, "unrelated=", after_map)
            others = list(_lists_in(root, path[:-1], unrelated)) if path[:-1] else []
            members = [path, *named[path], *others]
            shared = [group for group in joined if not set(group).isdisjoint(members)]
            joined = [group for group in joined if group not in shared]
            joined.append(list(dict.fromkeys(m for group in (*shared, members) for m in group)))
    labels = {label for paths in named.values() for label in paths}
    groups = []
    for members in joined:
        all_boxes = [path for path in members if path in named]
        deciding = [path for path in all_boxes if path not in labels] or all_boxes
        # The lists of other boxes are checked with those boxes.
        others = [path for group in joined for path in group if path not in named]
        declared = frozenset([*members, *others, *unrelated])
        groups.append(Group(tuple(members), tuple(deciding), declared))
    return tuple(groups)


def _beside(
    root: Struct, path: Path, references: Iterable[str], option: str, after_map: bool
) -> list[Path]:
    """Resolves references from the dict that holds `path`, or else from the top level."""
    parent, prefix = path[:-1], f"{dotted(path[:-1])}."
    feature, may_be_new = feature_at(root, parent), after_map and not parent

    def find(reference: str) -> Path:
        top = first_name(reference, root.fields)
        is_outside = top and top != path[0] and not first_name(reference, _entries(feature))
        # A dict with no schema can have any entry, so only an annotation is surely not in it.
        if is_outside and (isinstance(_items(feature), Struct) or follower_of(root[str(top)])):
            return resolve(root, reference, option)
        return (*parent, *resolve(feature, reference.removeprefix(prefix), option, may_be_new))

    return [find(reference) for reference in references]


def _lists_in(root: Struct, path: Path, unrelated: list[Path]) -> Iterator[Path]:
    """Yields the lists in a dict with a schema, and in the dicts that it holds."""
    feature = feature_at(root, path)
    for name, entry in feature.fields.items() if isinstance(feature, Struct) else ():
        if (inner := (*path, name)) not in unrelated:
            yield from [inner] if _is_list(entry) else _lists_in(root, inner, unrelated)


def _is_list(feature: Feature) -> bool:
    """Whether a field holds a list of things. The rows of pixels of one mask do not count."""
    if isinstance(mask := follower_of(feature), Mask):
        stored, depth = mask.stored, 0
        while isinstance(stored, Sequence):
            stored, depth = stored.feature, depth + 1
        return mask.instances or depth > 2 or (depth == 1 and not isinstance(stored, Value))
    return isinstance(as_stored(feature), Sequence)


def _check_is_list(root: Struct, path: Path) -> None:
    feature = feature_at(root, path)
    is_number = isinstance(feature, Value) and feature.dtype and not feature.shape
    if (is_number or isinstance(feature, ClassLabel | Integer | Text)) and not _lists_on(
        root, path
    ):
        raise OptionError(
            f"labels= needs a list with an item for each box, but {dotted(path)!r} is {feature!r}."
        )


def _with_result(feature: Feature, path: Path, follower: Follower | None) -> Feature:
    """Sets the feature at a path: to `follower`, or else to one for a list of labels."""
    if not path:
        if follower is not None:
            return replace(feature, feature=follower) if isinstance(feature, Sequence) else follower
        if isinstance(feature, Sequence):
            lists = ObjectList(**vars(feature))
            return replace(lists, length=None) if lists.layout == "list" else lists
        return ObjectList(Raw() if feature.kind == "objects" else feature)
    if isinstance(feature, Sequence):
        if follower is None:  # The items of a list of dicts have one label each.
            return feature
        return replace(feature, feature=_with_result(feature.feature, path, follower))
    name, rest = path[0], path[1:]
    if isinstance(feature, Struct):
        return replace(
            feature, fields={**feature.fields, name: _with_result(feature[name], rest, follower)}
        )
    document = feature if isinstance(feature, Document) else Document(feature, {})
    entry = _with_result(document.child(name), rest, follower)
    return replace(document, entries={**document.entries, name: entry})
