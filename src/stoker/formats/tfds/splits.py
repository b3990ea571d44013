"""Parses TFDS's split syntax, such as `train[:10%]+test[2shard:]`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stoker.errors import OptionError, unknown_message

_PART = re.compile(r"([\w.-]+)(?:\[(.*)\])?")
_BOUND = re.compile(r"(-?\d+(?:_\d+)*(?:\.\d*)?)(%|shard)?|")
_SYNTAX_HELP = (
    'Write it as "train", "train[10:20]", "train[:75%]", "train[3shard]", or join with "+".'
)


class ShardRange(NamedTuple):
    """Records `start:stop` of one shard."""

    split: str
    shard: int
    start: int
    stop: int


def parse_split(spec: str | None, splits: Mapping[str, Sequence[int]]) -> list[ShardRange]:
    """Returns the ranges that `spec` selects, in order. `splits` holds the shard lengths."""
    if not isinstance(spec, str | None):
        raise OptionError(f"{spec!r} is not a valid split. {_SYNTAX_HELP}")
    ranges = []
    for part in re.sub(r"\s", "", "all" if spec is None else spec).split("+"):
        if not (match := _PART.fullmatch(part)) or (match[1] == "all" and match[2] is not None):
            raise OptionError(f"{part!r} is not a valid split. {_SYNTAX_HELP}")
        if match[1] != "all" and match[1] not in splits:
            raise OptionError(unknown_message("split", match[1], splits))
        for name in splits if match[1] == "all" else [match[1]]:
            starts = [0, *accumulate(splits[name])]
            start, stop = _bounds(part, ":" if match[2] is None else match[2], starts)
            ranges += [
                ShardRange(
                    name,
                    shard,
                    max(start, shard_start) - shard_start,
                    min(stop, shard_stop) - shard_start,
                )
                for shard, (shard_start, shard_stop) in enumerate(pairwise(starts))
                if max(start, shard_start) < min(stop, shard_stop)
            ]
    return ranges


def _bounds(part: str, selector: str, starts: list[int]) -> tuple[int, int]:
    """Returns the start and stop rows of a selector, given the first row of each shard."""
    bounds = [_BOUND.fullmatch(bound) for bound in selector.split(":")]
    numbers = [bound[1] for bound in bounds if bound]
    units = {bound[2] for bound in bounds if bound and bound[2]}
    if (
        len(units) > 1
        or len(bounds) > 2
        or not all(bounds)
        or (len(bounds) == 1 and units != {"shard"})
    ):
        raise OptionError(f"{part!r} is not a valid split. {_SYNTAX_HELP}")
    unit, row_count = next(iter(units), ""), starts[-1]
    limit = {"%": 100, "shard": len(starts) - 1, "": row_count}[unit]
    values = [None if number is None else float(number) for number in numbers]
    if len(values) == 1 and values[0] is not None:
        # A single shard n means the range n:n+1, and a negative n counts from the end.
        first = values[0] + limit * (-limit <= values[0] < 0)
        values = [first, first + 1]

    def row(value: float) -> int:
        if unit != "%" and not value.is_integer():
            raise OptionError(f"In {part!r}, only a percentage can have a fraction.")
        if abs(value) > limit:
            noun = {"%": "percent", "shard": "shards", "": "records"}[unit]
            raise OptionError(f"{part!r} reaches outside the split's {limit:,} {noun}.")
        if unit == "shard":
            return starts[int(value) + limit * (value < 0)]
        # TFDS rounds first, so "-1%" of a split of fewer than 50 records is record 0.
        position = round(value * row_count / 100) if unit else int(value)
        return position + row_count * (position < 0)

    low, high = values
    return 0 if low is None else row(low), row_count if high is None else row(high)
