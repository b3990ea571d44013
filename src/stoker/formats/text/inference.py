"""The type of a CSV column, from all of its cells."""

from __future__ import annotations

from enum import IntEnum, IntFlag, auto
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints
from stoker.formats.text.dialect import Dialect

# A column keeps its type if at most a tenth of its cells do not fit, or at most a quarter and
# no more than this many.
_FEW = 3


class Class(IntEnum):
    """These two follow rust/text/src/survey.rs."""

    EMPTY = 0
    MISSING = auto()
    INTEGER = auto()
    FLOAT = auto()
    FOREIGN = auto()
    PADDED = auto()
    BOOLEAN = auto()
    TIME = auto()
    TEXT = auto()


class Seen(IntFlag):
    NEGATIVE = auto()
    WIDE = auto()
    UNSIGNED = auto()
    HUGE = auto()
    CLOCK = auto()
    NANOS = auto()
    ZONED = auto()
    UNZONED = auto()


_VALUES = [kind for kind in Class if kind not in (Class.EMPTY, Class.MISSING)]
_FAMILIES = [Class.INTEGER, Class.FLOAT, Class.FOREIGN, Class.PADDED], [Class.BOOLEAN], [Class.TIME]


class Verdict(NamedTuple):
    dtype: str
    # In a typed column, the cells that do not fit. In a text column that is mostly of another
    # type, those that make it text.
    misfits: int = 0
    first_misfit: int = -1  # Its row.
    doubt: str = ""  # What else a user should know about the choice.


class Survey:
    """For each column, how many cells are of each class, the first such row, and what was seen."""

    def __init__(self, table: Ints) -> None:
        self.table = table.reshape(-1, 2 * len(Class) + 1)
        self.counts = self.table[:, : len(Class)]
        self.firsts = self.table[:, len(Class) : -1]
        self.seen = self.table[:, -1]

    @classmethod
    def of(cls, rows: Blobs, dialect: Dialect, width: int) -> Survey:
        return cls(_native.survey_csv(rows, dialect, width))

    def add(self, later: Survey, first_row: int) -> None:
        np.copyto(self.firsts, later.firsts + first_row, where=self.counts == 0)
        self.counts += later.counts
        self.seen |= later.seen

    def first(self, column: int, kinds: list[Class]) -> int:
        """The first row with a cell of one of these classes, or -1."""
        rows = (int(self.firsts[column, kind]) for kind in kinds if self.counts[column, kind])
        return min(rows, default=-1)

    def is_empty(self, column: int) -> bool:
        return not self.counts[column, Class.MISSING :].any()

    def verdict(self, column: int) -> Verdict:
        counts, seen = self.counts[column].tolist(), Seen(int(self.seen[column]))
        family = max(_FAMILIES, key=lambda kinds: sum(counts[kind] for kind in kinds))
        strangers: list[Class] = [kind for kind in _VALUES if kind not in family]
        fitting, others = (sum(counts[kind] for kind in kinds) for kinds in (family, strangers))
        padded = counts[Class.PADDED] if Class.PADDED in family else 0
        if fitting <= others or 10 * padded > fitting:
            return Verdict("string")
        if padded:
            return Verdict("string", padded, self.first(column, [Class.PADDED]))
        if 9 * others > fitting and (others > _FEW or 3 * others > fitting):
            return Verdict("string", others, self.first(column, strangers))
        dtype, doubt = _dtype(family[0], counts, seen)
        bad = [] if dtype == "string" else list({*strangers, Class.FOREIGN})
        return Verdict(dtype, sum(counts[kind] for kind in bad), self.first(column, bad), doubt)


def _dtype(kind: Class, counts: list[int], seen: Seen) -> tuple[str, str]:
    if kind == Class.BOOLEAN:
        return "bool", ""
    if kind == Class.TIME:
        if Seen.ZONED | Seen.UNZONED in seen:
            return "string", "only some of its times have a zone"
        unit = "ns" if Seen.NANOS in seen else "us" if Seen.CLOCK in seen else "D"
        return f"datetime64[{unit}]", ""
    if counts[Class.FLOAT] or counts[Class.FOREIGN] > counts[Class.INTEGER]:
        return "float64", "it has fractions, which may round its long whole numbers" * (
            Seen.WIDE in seen
        )
    if Seen.HUGE in seen or Seen.UNSIGNED | Seen.NEGATIVE in seen:
        return "string", "its whole numbers do not fit 64 bits"
    return "uint64" if Seen.UNSIGNED in seen else "int64", ""
