"""Works out the edits that make decoded annotations match their pictures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ragged
from stoker.errors import OptionError
from stoker.features.base import Context, Feature, decode
from stoker.features.follow import paths
from stoker.features.follow.base import Followed
from stoker.features.follow.links import Group, Link, Links, dotted, feature_at
from stoker.features.follow.paths import Edit, Path
from stoker.features.follow.transform import Transform
from stoker.features.nested import Struct

Flags: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True)
class _FilesAndKeys(Feature):
    """Takes the place of a `stoker.Image`, and gives the files and keys that it would get."""

    needs_keys: bool

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys() if self.needs_keys else np.zeros(len(files), np.uint64)
        return {"files": files, "keys": keys}


@dataclass(frozen=True)
class Rows:
    """The fields of some rows, before and after decoding, with their features and contexts."""

    encoded: Mapping[str, Column]
    decoded: Mapping[str, Column]
    features: Mapping[str, Feature]
    context_of: Callable[[str], Context]

    def context(self, path: Path) -> Context:
        return reduce(Context.field, path[1:], self.context_of(path[0]))

    def values(self, path: Path) -> Column:
        return paths.get(self.decoded[path[0]], path[1:], self.context_of(path[0]))


def edits_for(links: Links, rows: Rows) -> list[Edit]:
    """Moves all annotations, and marks the objects that are lost. Bad rows are rejected."""
    pictures = {link.picture: link for link in links.links}
    transforms = {path: _transform(link, rows) for path, link in pictures.items()}
    results = {link.path: _follow(link, *transforms[link.picture], rows) for link in links.links}
    edits = {path: Edit(path, result.values, None) for path, result in results.items()}
    for group in links.groups:
        keep = _kept(group, results, rows)
        for path in group.members:
            edits[path] = Edit(path, results[path].values if path in results else None, keep)
    return list(edits.values())


def _transform(link: Link, rows: Rows) -> tuple[Transform, Flags]:
    """Returns the transform of every row's picture, and which rows have a readable one."""
    path, image = link.picture, link.image
    if image is None:
        raise OptionError(
            f"{link.follower!r} follows a field that is not decoded as a picture. Decode "
            f"{dotted(path)!r} with stoker.Image(), and with no map between the two."
        )
    context = rows.context(path)
    feature = feature_at(Struct(rows.features), path).override(_FilesAndKeys(image.is_random))
    column = paths.get(rows.encoded[path[0]], path[1:], rows.context_of(path[0]))
    found, valid = paths.without_nulls(decode(feature, column, context))
    # A null picture is replaced with an empty file, to which no annotation is applied.
    starts, lengths, keys = (np.zeros(len(valid), dtype) for dtype in ("i8", "i8", "u8"))
    files = found["files"]
    starts[valid], lengths[valid], keys[valid] = files.starts, files.lengths, found["keys"]
    draws = image.draws(Blobs(files.data, starts, lengths), keys if image.is_random else None)
    for row, reason in sorted(draws.bad.items()):
        if valid[row]:
            context.reject(row, reason)
    usable = valid.copy()
    usable[list(draws.bad)] = False
    return Transform.of(image, draws), usable


def _follow(link: Link, transform: Transform, has_picture: Flags, rows: Rows) -> Followed:
    """Applies a follower to the rows that are not null and have a picture. The rest are null."""
    column, context = rows.values(link.path), rows.context(link.path)
    values, valid = paths.without_nulls(column)
    if not has_picture.all():
        for row in np.flatnonzero(~has_picture & (paths.counts(column) != 0)).tolist():
            context.reject(row, f"its picture, {dotted(link.picture)!r}, is null")
        values, valid = (
            columns.take(values, np.flatnonzero(has_picture[valid])),
            valid & has_picture,
        )
    _check_stated_sizes(link, transform, valid & (paths.counts(column) != 0), rows)
    valid_context = context.subset(np.flatnonzero(valid))
    moved, keep = link.follower.apply(values, transform.subset(valid), valid_context)
    moved = columns.with_nulls(moved, valid)
    counts = paths.counts(moved)
    if len(link.path) > 1:
        dicts = paths.counts(rows.values(link.path[:-1]))
        for row in np.flatnonzero((dicts >= 0) & (dicts != counts)).tolist():
            context.reject(row, f"its {dicts[row]} dicts do not hold one object each")
    if link.max_count is not None:
        for row in np.flatnonzero(counts > link.max_count).tolist():
            context.reject(row, f"longer than length={link.max_count}. Raise it, or cut the row")
    return Followed(
        moved, None if keep is None else Ragged(keep.values, columns.offsets_of(counts))
    )


def _check_stated_sizes(link: Link, transform: Transform, selected: Flags, rows: Rows) -> None:
    """Rejects the rows whose annotations were made on a picture of another size."""
    if (declared := link.follower.declared) is None or not declared.size_fields:
        return
    stated = np.column_stack([rows.encoded[name] for name in declared.size_fields])
    actual = transform.extents(declared.frame)
    is_turned = (stated == actual[:, ::-1]).all(axis=1)
    is_turned &= transform.is_on_side(np.arange(len(transform)))
    differs = (stated != actual).any(axis=1) & (stated > 0).all(axis=1)
    for row in np.flatnonzero(selected & differs & ~(is_turned & declared.frame_is_given)).tolist():
        remedy = ". Restore the picture, or scale the annotations to it"
        if is_turned[row]:
            remedy = link.follower.frame_hint(transform, row) + ", and otherwise frame='upright'"
        rows.context_of(link.path[0]).reject(
            row,
            "the annotations are for a picture that is {} wide and {} high, but it is {} wide and "
            "{} high{}".format(*stated[row], *actual[row], remedy),
        )


def _kept(group: Group, results: Mapping[Path, Followed], rows: Rows) -> Ragged:
    """Returns which objects stay, and rejects the rows whose lists differ in length."""
    first, *others = (results[path].keep for path in group.boxes)
    assert first is not None
    agree = np.ones(len(first), bool)
    for path in group.members:
        counts = paths.counts(results[path].values if path in results else rows.values(path))
        agree &= counts == first.lengths
        for row in np.flatnonzero(counts != first.lengths).tolist():
            problem = "is not a list" if counts[row] < 0 else f"has {counts[row]} items"
            hint = ". If it is not about them, name it in unrelated=" if len(path) > 1 else ""
            rows.context(group.boxes[0]).reject(
                row, f"there are {first.lengths[row]} boxes, but {dotted(path)!r} {problem}{hint}"
            )
    flags = first.values.copy()
    for other in others:
        assert other is not None
        flags[np.repeat(agree, first.lengths)] &= other.values[np.repeat(agree, other.lengths)]
    return Ragged(flags, first.offsets)
