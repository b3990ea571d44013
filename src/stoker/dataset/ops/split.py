"""`Dataset.split`: selections of rows that have none in common."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from stoker.columns import Ints, runs
from stoker.dataset.class_index import Classes
from stoker.dataset.config import with_view
from stoker.dataset.keys import KeyFields
from stoker.dataset.node import Node, View
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.blend.schema import SourceField
from stoker.dataset.ops.bucket import preserve_bucketing
from stoker.dataset.ops.views import Select, as_range
from stoker.errors import OptionError, check_count
from stoker.order.keys import key_of, mix, permute
from stoker.order.splits import choose_groups, class_quotas, group_strata

log = logging.getLogger("stoker")

_MAX_PARTS = 255


@dataclass(frozen=True, eq=False)
class Part(Select):
    """One part of a split. Its rows are in ascending order, so they keep their blocks."""

    settings: Mapping[str, Any] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "split", **self.settings, rows=self.rows)


def split(
    node: Node,
    size: float | Sequence[float],
    seed: int,
    stratify: str | Sequence[str] | None,
    group: str | Sequence[str] | None,
) -> list[Node]:
    """Returns the rows that remain, and then each part that is held out."""
    counts = _counts(size, len(node))
    if group is None:
        _check_no_repeats(node)
    key = key_of("split", seed := check_count("seed", seed, 0))
    labels = None if stratify is None else KeyFields.of(node, stratify, "stratify")
    groups = None if group is None else KeyFields.of(node, group, "group")
    classes = None if labels is None else Classes(labels)
    if classes is not None and len(classes.sizes) == 1:
        classes.check_no_nulls("Check the name.")
    if groups is None:
        held_out = _hold_out_rows(len(node), classes, counts, key)
    else:
        held_out = _hold_out_groups(Classes(groups), classes, counts, key)
    parts = np.zeros(len(node), np.uint8)
    for number, rows in enumerate(held_out, 1):
        parts[rows] = number
    settings = {"size": size, "seed": seed, "stratify": stratify, "group": group}
    return [
        preserve_bucketing(
            Part(node, as_range(np.flatnonzero(parts == n)), settings={**settings, "part": n})
        )
        for n in range(len(counts) + 1)
    ]


def _check_no_repeats(node: Node) -> None:
    """Raises if a view repeats rows, whose copies would then be in several parts."""
    if isinstance(node, Blend):
        drawn = node.drawn(len(node), None)
        pairs = zip(node.names, node.sources, strict=True)
        repeats = any(drawn[name] > len(source) for name, source in pairs)
        distinct = {part.child if isinstance(part, SourceField) else part for part in node.sources}
        cause = "blend" if repeats or len(distinct) < len(node.sources) else None
    elif isinstance(node, Select) and not isinstance(node.rows, range):
        cause = "select or join" if not np.diff(np.sort(node.rows, kind="stable")).all() else None
    else:
        cause = None
    if cause:
        raise OptionError(
            f"An earlier {cause} repeats some rows, whose copies would leak from one part into "
            f"another. Call split before {cause}, or pass group= with a field that identifies them."
        )
    for child in [node.child] if isinstance(node, View) else node.children:
        _check_no_repeats(child)


def _counts(size: Any, total: int) -> list[int]:
    """Converts shares and counts to numbers of rows."""
    counts = []
    for value in size if isinstance(size, list | tuple) and 0 < len(size) <= _MAX_PARTS else [size]:
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
            counts.append(int(value))
        elif isinstance(value, Real) and 0 < float(value) < 1:
            counts.append(max(int(Fraction(str(value)) * total + Fraction(1, 2)), 1))
        else:
            raise OptionError(
                "size is a share between 0 and 1, a whole number of rows, or a list of up to "
                f"{_MAX_PARTS} of those, not {value!r:.80}."
            )
    if sum(counts) >= total:
        raise OptionError(
            f"size={size!r} would hold out {sum(counts):,} of {total:,} rows, and leave none. Give "
            "only the sizes of the parts to hold out, as in split(0.1) or split([0.1, 0.1])."
        )
    return counts


def _hold_out_rows(
    total: int, classes: Classes | None, counts: list[int], key: int
) -> Iterator[Ints]:
    """Shuffles each class, and gives each part the next of its rows."""
    sizes = np.array([total]) if classes is None else classes.sizes
    taken = np.zeros_like(sizes)
    for count in counts:
        quotas = class_quotas(sizes - taken, count, key)
        numbers = np.repeat(np.arange(len(sizes)), quotas)
        places = permute(runs(taken, quotas), sizes[numbers], mix(key, numbers))
        yield places if classes is None else classes.rows(numbers, places)
        taken += quotas
    if classes is not None and (lost := int((taken == sizes)[1:].sum())):
        log.warning(
            "split: %d of the %d classes in %s are too small to divide, and are held out whole.",
            *(lost, len(sizes) - 1, classes.keys.label),
        )


def _hold_out_groups(
    groups: Classes, classes: Classes | None, counts: list[int], key: int
) -> Iterator[Ints]:
    groups.check_no_nulls("Give them one with map, or leave them out with filter or exclude=.")
    numbers, sizes = groups.numbers() - 1, groups.sizes[1:]
    if len(sizes) <= len(counts):
        raise OptionError(
            f"{groups.keys.label} has {len(sizes)} group(s), too few for {len(counts) + 1} parts."
        )
    strata, weights = np.zeros_like(sizes), sizes
    if classes is not None:
        strata, weights = group_strata(numbers, classes.numbers())
    free = np.arange(len(sizes))
    for part, count in enumerate(counts, 1):
        chosen = choose_groups(sizes[free], strata[free], weights[free], count, key_of(key, part))
        chosen = chosen[: len(free) - (len(counts) - part) - 1]  # Each later part needs a group.
        is_chosen = np.zeros(len(sizes), bool)
        is_chosen[free[chosen]] = True
        rows, free = np.flatnonzero(is_chosen[numbers]), np.delete(free, chosen)
        if not count <= 2 * len(rows) <= 4 * count:
            log.warning(
                "split holds out %d rows in place of %d, because the groups in %s are large.",
                *(len(rows), count, groups.keys.label),
            )
        yield rows
