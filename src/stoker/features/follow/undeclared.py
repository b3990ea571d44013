"""Refuses lists that could fall out of step with boxes, because nobody has said what they are.

Lengths are not compared. They can agree by chance, which would stop a run at some late row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from stoker.columns import Column, Nullable, Ragged
from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.features.follow import paths
from stoker.features.follow.apply import Rows
from stoker.features.follow.boxes import Boxes
from stoker.features.follow.links import Group, Links, dotted, feature_at
from stoker.features.follow.mask import Mask
from stoker.features.follow.paths import Path
from stoker.features.nested import Sequence, Struct


def _may_hold_lists(feature: Feature) -> bool:
    """Whether a field can hold a list of objects. The rows of pixels of a picture do not count."""
    return isinstance(feature, Sequence) or feature.kind != "pixels"


def check(links: Links, rows: Rows) -> None:
    """Raises if the decoded fields have such a list."""
    for group in links.groups:
        if names := sorted(set(map(dotted, _undeclared(group, links, rows)))):
            raise OptionError(
                f"The lists {names} are read with the boxes {dotted(group.boxes[0])!r}, of which "
                "some can be lost. In stoker.Boxes, name each list in labels= if it has an item "
                "for each box, and otherwise in unrelated=. Or leave it out with select_columns."
            )


def _undeclared(group: Group, links: Links, rows: Rows) -> Iterator[Path]:
    root, parent = Struct(rows.features), group.boxes[0][:-1]
    by_path = {link.path: link for link in links.links}
    picture, known = by_path[group.boxes[0]].picture, set(group.declared)
    for path, link in by_path.items():
        is_one_mask = isinstance(link.follower, Mask) and not link.follower.instances
        is_other_boxes = isinstance(link.follower, Boxes) and path[:-1] != parent
        if is_one_mask or is_other_boxes or link.picture != picture:
            known.add(path)
        elif path[: len(parent)] != parent and known.isdisjoint([path, path[:1]]):
            yield path

    def visit(column: Any, path: Path) -> Iterator[Path]:
        if path in known or (path != parent and not _may_hold_lists(feature_at(root, path))):
            return
        while isinstance(column, Nullable):
            column = column.values
        if path != parent and _has_lists(column):
            yield path
        for name, entry in _entries(column).items():
            yield from visit(entry, (*path, name))

    yield from visit(rows.values(parent) if parent else dict(rows.decoded), parent)


def _has_lists(column: Column) -> bool:
    if isinstance(column, list):
        return any(map(paths.is_list, column))
    return isinstance(column, Ragged) or getattr(column, "ndim", 0) > 1


def _entries(column: Column) -> Mapping[str, Column]:
    """Returns the columns of a column of dicts. Lists of dicts lose whole dicts, so have none."""
    if isinstance(column, dict):
        return column
    entries: dict[str, Any] = {}
    for value in column if isinstance(column, list) else ():
        for name, entry in value.items() if isinstance(value, Mapping) else ():
            entries.setdefault(str(name), []).append(entry)
    return entries
