"""Numbers COCO's categories from 0, and finds which of their keypoints are left and right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError

Categories: TypeAlias = Sequence[Mapping[str, Any]]

_LEFT = re.compile(r"left|(?<![a-z])l(?![a-z])")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def _keys(categories: Categories) -> Iterator[tuple[int, tuple[str, int]]]:
    """Yields each id with its name, and with the number of lower ids that have the same name."""
    seen: Counter[str] = Counter()
    for number, name in sorted({one["id"]: one["name"] for one in categories}.items()):
        yield number, (name, seen[name])
        seen[name] += 1


class Classes:
    """The categories of all the splits, in the order of their ids, or else the user's classes."""

    def __init__(self, splits: Sequence[Categories], classes: Sequence[str] | None) -> None:
        if classes is not None:
            splits = [[{"id": number, "name": name} for number, name in enumerate(classes)]]
        keys = dict.fromkeys(key for _, key in sorted(p for one in splits for p in _keys(one)))
        self._numbers = {key: number for number, key in enumerate(keys)}
        self.names = tuple(name for name, _ in keys)

    def table(self, categories: Categories, label: str) -> tuple[Ints, Ints]:
        """Returns one file's ids in ascending order, and the class of each."""
        ids, numbers = [], []
        for category, (name, repeat) in _keys(categories):
            if (name, 0) not in self._numbers:
                raise OptionError(f"{label} has the category {name!r}, which is not in classes=.")
            ids.append(category)
            numbers.append(self._numbers.get((name, repeat), self._numbers[name, 0]))
        return np.array(ids, np.int64), np.array(numbers, np.int64)


def flip_pairs(categories: Categories) -> tuple[tuple[int, ...], ...] | None:
    """Pairs names such as "left_eye" and "right_eye". None means that the names do not show it."""
    found = {_pairs(one["points"]) for one in categories if one["points"]}
    return (found.pop() or None) if len(found) == 1 else None


def _pairs(names: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    places = {_WORD_START.sub("_", name).lower(): place for place, name in enumerate(names)}
    pairs = [
        (place, places.get(_LEFT.sub(lambda m: "r" if m[0] == "l" else "right", name, 1), place))
        for name, place in places.items()
    ]
    pairs = [pair for pair in pairs if pair[0] != pair[1]]
    return tuple(pairs) if len({*sum(pairs, ())}) == 2 * len(pairs) else ()
