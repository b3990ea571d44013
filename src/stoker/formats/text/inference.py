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
    LONG = auto()
    GROUPED = auto()
    OTHER_MARK = auto()
    EITHER_MARK = auto()
    ACCOUNTING = auto()
    PADDED = auto()
    BOOLEAN = auto()
    TIME = auto()
    DAY_FIRST = auto()
    MONTH_FIRST = auto()
    EITHER_FIRST = auto()
    SHORT_YEAR = auto()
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
    OWN_MARK = auto()
    THREE_DECIMALS = auto()
    SURELY_OTHER_MARK = auto()
    OWN_FRACTION = auto()
    OTHER_FRACTION = auto()
    AMOUNT = auto()
    LIST = auto()


_PLAIN = [Class.INTEGER, Class.FLOAT, Class.LONG]
MARKED = [Class.GROUPED, Class.OTHER_MARK, Class.EITHER_MARK]
NUMBERS = [*_PLAIN, *MARKED, Class.ACCOUNTING, Class.PADDED]
BOOLEANS = [Class.BOOLEAN]
TIMES = [Class.TIME, Class.DAY_FIRST, Class.MONTH_FIRST, Class.EITHER_FIRST, Class.SHORT_YEAR]
FAMILIES = NUMBERS, BOOLEANS, TIMES
_VALUES = [kind for kind in Class if kind not in (Class.EMPTY, Class.MISSING)]


class Verdict(NamedTuple):
    family: list[Class] | None  # One of `FAMILIES`, or None for text.
    # In a typed column, the classes that do not fit. In a text column that is mostly of another
    # type, those that make it text.
    misfits: list[Class]
    doubt: str = ""  # Why a column is text, though its cells are of one family.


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

    def count(self, column: int, kinds: list[Class]) -> int:
        return sum(map(self.counts[column].tolist().__getitem__, kinds))

    def seen_in(self, column: int) -> Seen:
        return Seen(int(self.seen[column]))

    def first(self, column: int, kinds: list[Class]) -> int:
        """The first row with a cell of one of these classes, or -1."""
        rows = (int(self.firsts[column, kind]) for kind in kinds if self.counts[column, kind])
        return min(rows, default=-1)

    def is_empty(self, column: int) -> bool:
        return not self.counts[column, Class.MISSING :].any()

    def plain_dtypes(self) -> list[str]:
        """For all columns at once: the type of those that hold only ordinary numbers, or ""."""
        plain = ~self.counts[:, Class.LONG :].any(axis=1) & (self.seen & Seen.WIDE == 0)
        whole = plain & (self.counts[:, Class.INTEGER] > 0) & (self.counts[:, Class.FLOAT] == 0)
        fractions = plain & (self.seen & Seen.OWN_MARK > 0)
        return list(np.where(whole, "int64", np.where(fractions, "float64", "")).tolist())

    def verdict(self, column: int) -> Verdict:
        counts, seen = self.counts[column].tolist(), self.seen_in(column)

        def count(kinds: list[Class]) -> int:
            return sum(counts[kind] for kind in kinds)

        family = max(FAMILIES, key=count)
        strangers: list[Class] = [kind for kind in _VALUES if kind not in family]
        if family is NUMBERS and count(MARKED):
            # Beside `1,4,7`, `8,20` is a list too, unless such cells are rare slips. Telephone
            # numbers and IP addresses have groups of three digits by chance.
            are_lists = Seen.LIST in seen and 100 * counts[Class.TEXT] > count(MARKED)
            if are_lists or not (Seen.AMOUNT in seen or count(_PLAIN)):
                return Verdict(None, [])
        fitting, others = count(family), count(strangers)
        padded = counts[Class.PADDED] if family is NUMBERS else 0
        if fitting <= others or 10 * padded > fitting:
            return Verdict(None, [])
        if padded:
            return Verdict(None, [Class.PADDED])
        if 9 * others > fitting and (others > _FEW or 3 * others > fitting):
            return Verdict(None, strangers)
        if family is TIMES and Seen.ZONED | Seen.UNZONED in seen:
            return Verdict(None, TIMES, "only some of its times have a zone")
        return Verdict(family, strangers)

    def time_dtype(self, column: int) -> str:
        seen = self.seen_in(column)
        unit = "ns" if Seen.NANOS in seen else "us" if Seen.CLOCK in seen else "D"
        return f"datetime64[{unit}]"

    def number_dtype(self, column: int, other_mark: bool) -> str:
        """With the dialect's decimal mark or the other; "string" if no type is wide enough."""
        seen, floats = self.seen_in(column), self.count(column, [Class.FLOAT])
        if Seen.OTHER_FRACTION in seen if other_mark else floats or Seen.OWN_FRACTION in seen:
            return "float64"
        if Seen.HUGE in seen or Seen.UNSIGNED | Seen.NEGATIVE in seen:
            return "string"
        return "uint64" if Seen.UNSIGNED in seen else "int64"
