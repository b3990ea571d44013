"""`Follower`, the base class of annotations, and the features of the values around them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ragged
from stoker.errors import OptionError, check_choice
from stoker.features.base import Context, Feature, Kind, Raw, walk_features
from stoker.features.follow.transform import Transform
from stoker.features.media import short_repr
from stoker.features.nested import Sequence

Frame: TypeAlias = Literal["stored", "upright"]


class Followed(NamedTuple):
    """Annotations in the coordinates of the output, with the lost objects still among them."""

    values: Column  # An array for each row.
    keep: Ragged | None = None  # For boxes, whether each is still in the picture.


@dataclass(frozen=True)
class Declared(Feature):
    """The stored items of a format that states how they are stored, as COCO and YOLO do.

    A follower takes these facts from here, and its own options say only what it gives.
    """

    frame: Frame
    normalized: bool
    box_format: Any = None
    count: int | None = None
    flip_pairs: tuple[tuple[int, ...], ...] | None = None  # None if the format does not say.
    # The fields that state the picture's width and height, which are 0 where it is not stated.
    size_fields: tuple[str, ...] = ()
    frame_is_given: bool = False  # Whether the user chose the frame, so that no size disputes it.

    def override(self, new: Any) -> Feature:
        # The values are raw already, and a later follower needs these facts.
        return self if new == Raw() else super().override(new)


@dataclass(frozen=True, repr=False)
class Follower(Feature):
    """A feature whose values are moved in the same way as the picture in the field `follow`.

    It cannot decode a column alone. A `Follow` node reads the values with `stored`, and passes them
    to `apply` with the picture's transform.
    """

    follow: str
    frame: Frame = field(default="stored", kw_only=True)

    # The feature that this one replaced, which turns stored values into numbers or files.
    stored = Feature()
    # Whether the field is an entry of a list of dicts, so that its column has one object a row.
    in_list = False

    def __post_init__(self) -> None:
        if not isinstance(self.follow, str):
            raise OptionError(f"follow is the name of a picture's field, not {self.follow!r}.")
        check_choice("frame", self.frame, ["stored", "upright"])

    def __repr__(self) -> str:
        return short_repr(self)

    @property
    def kind(self) -> Kind:
        return "exact"

    @property
    def declared(self) -> Declared | None:
        """What the source's format states about the stored values, if it does."""
        item = self.stored.feature if isinstance(self.stored, Sequence) else None
        return item if isinstance(item, Declared) else None

    def with_attributes(self, **attributes: Any) -> Self:
        """Like `dataclasses.replace`, but also keeps and sets attributes that are not options."""
        return with_attributes(self, attributes)

    def reading(self, stored: Feature) -> Self:
        """Returns this feature for a field that had the feature `stored`."""
        follower = self.with_attributes(stored=stored)
        if (declared := follower.declared) is None:
            return follower
        if self.frame == "upright" != declared.frame:
            raise OptionError("Pass frame= to stoker.open, which sets it for all the annotations.")
        return follower.with_attributes(frame=declared.frame).stored_as(declared)

    def stored_as(self, declared: Declared) -> Self:
        """Returns a feature that gives what this one gives, from values that are stored so."""
        return self.for_objects()

    def frame_hint(self, transform: Transform, row: int) -> str:
        """Returns a sentence that suggests the other frame, if this picture is turned."""
        if (orientation := transform.orientation[row]) == 1:
            return ""
        other = "upright" if self.frame == "stored" else "stored"
        return (
            f". The picture has the EXIF orientation {orientation}. If the annotations were made "
            f"on the {other} picture, pass frame={other!r} to "
            + ("stoker.open" if self.declared else "all of them")
        )

    def for_objects(self) -> Self:
        """Returns this feature for a field that has one value for each object."""
        return self

    def for_sequence(self) -> Self:
        """Returns this feature as the item of a `stoker.Sequence`."""
        return self.for_objects()

    def apply(self, column: Column, transform: Transform, context: Context) -> Followed:
        """Moves the values of a column without nulls. A rejected row's result can be anything."""
        raise NotImplementedError

    def decode(self, column: Column, context: Context) -> Column:
        raise OptionError(
            f"{self!r} needs its picture, so it works only in Dataset.decode, and before pack."
        )

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)


@dataclass(frozen=True, repr=False)
class ObjectList(Sequence):
    """A list with one item for each box. Its batches are not stacked if the counts agree."""

    config_name = "Sequence"

    @property
    def keeps_lists(self) -> bool:
        return True

    def batch(self, column: Column) -> Any:
        return self.rows(column) if self.layout == "list" else super().batch(column)

    def stacked(self, column: Column) -> NDArray[Any] | None:
        return None

    def rows(self, column: Column) -> list[Any]:
        return column if isinstance(column, list) else super().rows(column)


@dataclass(frozen=True)
class Document(Feature):
    """Dicts or lists of dicts with no schema, such as JSON, in which some entries are annotations.

    `stored` decodes the whole value, and `entries` holds the features of those entries.
    """

    stored: Feature
    entries: Mapping[str, Feature]

    def decode(self, column: Column, context: Context) -> Column:
        return next(iter(self.entries.values())).decode(column, context)

    def child(self, name: str) -> Feature:
        return self.entries.get(name) or self.stored.child(name)

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)


@dataclass(frozen=True)
class FileBytes(Feature):
    """Gives the content of files, whichever way their format stores them. `Raw` would not."""

    def decode(self, column: Column, context: Context) -> Column:
        return columns.Blobs.of(column)


def with_attributes(feature: Any, attributes: Mapping[str, Any]) -> Any:
    """Returns a copy of a frozen feature with some attributes changed."""
    changed = copy.copy(feature)
    vars(changed).update(attributes)
    return changed


def has_followers(value: Any) -> bool:
    """Whether a feature, or a collection of features, holds a `Follower` at any depth."""
    return any(isinstance(feature, Follower) for feature in walk_features(value))


def holds_bytes(feature: Feature) -> bool:
    """Whether a feature leaves a file undecoded, as bytes or as Hugging Face's {bytes, path}."""
    is_plain = type(feature) is Feature or isinstance(feature, Raw | FileBytes)
    return is_plain or set(getattr(feature, "fields", ())) == {"bytes", "path"}
