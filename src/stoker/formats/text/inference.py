"""Infers the type of a CSV column from all of its cells."""

from __future__ import annotations

from enum import IntEnum, IntFlag, auto
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints
from stoker.formats.text.dialect import Dialect

# A column keeps its type if at most a tenth of its cells do not fit it. The limit is a quarter if
# there are no more than this many such cells.
_MAX_MISMATCHES = 3
# If this many cells look like `101 205` and none like `1 205` or `12 205`, they are lists of codes.
_MIN_CODE_LISTS = 8


class CellClass(IntEnum):
    """The kind of value in a cell. `Class` in rust/text/src/survey.rs describes each member."""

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


class CellFlags(IntFlag):
    """Properties that at least one cell of a column has. See rust/text/src/survey.rs for each."""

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


_PLAIN_NUMBERS = [CellClass.INTEGER, CellClass.FLOAT, CellClass.LONG]
# Numbers that contain a thousands separator or a decimal mark other than the dialect's.
WITH_SEPARATORS = [CellClass.GROUPED, CellClass.OTHER_MARK, CellClass.EITHER_MARK]
NUMBERS = [*_PLAIN_NUMBERS, *WITH_SEPARATORS, CellClass.ACCOUNTING, CellClass.PADDED]
BOOLEANS = [CellClass.BOOLEAN]
TIMES = [
    CellClass.TIME,
    CellClass.DAY_FIRST,
    CellClass.MONTH_FIRST,
    CellClass.EITHER_FIRST,
    CellClass.SHORT_YEAR,
]
FAMILIES = NUMBERS, BOOLEANS, TIMES
_NOT_NULL = [
    cell_class for cell_class in CellClass if cell_class not in (CellClass.EMPTY, CellClass.MISSING)
]


class InferredType(NamedTuple):
    """The inferred type of a column, and the cells that do not fit it."""

    family: list[CellClass] | None  # One of `FAMILIES`, or None for text.
    # For a typed column, the cell classes that do not fit. For a text column whose cells are mostly
    # of another type, the classes that make it text.
    mismatches: list[CellClass]
    text_reason: str = ""  # Why the column is text even though all its cells are of one family.


class Survey:
    """Statistics about the cells of each column, from which its type is inferred.

    `counts[column, cell_class]` is the number of cells of a class, and `firsts` gives the first row
    with such a cell. `seen[column]` holds the column's `CellFlags`. All three are views of `table`.
    """

    def __init__(self, table: Ints) -> None:
        self.table = table.reshape(-1, 2 * len(CellClass) + 1)
        self.counts = self.table[:, : len(CellClass)]
        self.firsts = self.table[:, len(CellClass) : -1]
        self.seen = self.table[:, -1]

    @classmethod
    def of(cls, rows: Blobs, dialect: Dialect, width: int) -> Survey:
        return cls(_native.survey_csv(rows, dialect, width))

    def add(self, later: Survey, first_row: int) -> None:
        """Merges in the survey of later rows, the first of which is row `first_row`."""
        np.copyto(self.firsts, later.firsts + first_row, where=self.counts == 0)
        self.counts += later.counts
        self.seen |= later.seen

    def count(self, column: int, classes: list[CellClass]) -> int:
        return sum(map(self.counts[column].tolist().__getitem__, classes))

    def seen_in(self, column: int) -> CellFlags:
        return CellFlags(int(self.seen[column]))

    def first(self, column: int, classes: list[CellClass]) -> int:
        """Returns the first row with a cell of one of these classes, or -1."""
        rows = (
            int(self.firsts[column, cell_class])
            for cell_class in classes
            if self.counts[column, cell_class]
        )
        return min(rows, default=-1)

    def is_empty(self, column: int) -> bool:
        return not self.counts[column, CellClass.MISSING :].any()

    def plain_dtypes(self) -> list[str]:
        """Returns the dtype of each column that holds only plain numbers, and "" for the others.

        This is a vectorised shortcut that keeps files with thousands of columns quick to open.
        """
        is_plain = ~self.counts[:, CellClass.LONG :].any(axis=1) & (self.seen & CellFlags.WIDE == 0)
        is_integer = (
            is_plain
            & (self.counts[:, CellClass.INTEGER] > 0)
            & (self.counts[:, CellClass.FLOAT] == 0)
        )
        is_float = is_plain & (self.seen & CellFlags.OWN_MARK > 0)
        return list(np.where(is_integer, "int64", np.where(is_float, "float64", "")).tolist())

    def infer_type(self, column: int) -> InferredType:
        counts, seen = self.counts[column].tolist(), self.seen_in(column)

        def count(classes: list[CellClass]) -> int:
            return sum(counts[cell_class] for cell_class in classes)

        family = max(FAMILIES, key=count)
        other_classes: list[CellClass] = [
            cell_class for cell_class in _NOT_NULL if cell_class not in family
        ]
        if family is NUMBERS and count(WITH_SEPARATORS):
            # If the column has lists such as `1,4,7`, then `8,20` is a list too, unless the lists
            # are rare enough to be typos (at most one for each 100 numbers with separators).
            are_lists = CellFlags.LIST in seen and 100 * counts[CellClass.TEXT] > count(
                WITH_SEPARATORS
            )
            are_lists |= (
                CellFlags.AMOUNT not in seen and counts[CellClass.GROUPED] >= _MIN_CODE_LISTS
            )
            # Telephone numbers and IP addresses can look like numbers with thousands separators,
            # so at least one cell must clearly be a number.
            if are_lists or not (CellFlags.AMOUNT in seen or count(_PLAIN_NUMBERS)):
                return InferredType(None, [])
        fitting_count, other_count = count(family), count(other_classes)
        padded_count = counts[CellClass.PADDED] if family is NUMBERS else 0
        # Numbers with leading zeros, such as 007, are codes, so they make a column text. They are
        # reported as mismatches only if they are at most a tenth of its numbers.
        if fitting_count <= other_count or 10 * padded_count > fitting_count:
            return InferredType(None, [])
        if padded_count:
            return InferredType(None, [CellClass.PADDED])
        # Ratios of 1 to 9 and 1 to 3 are a tenth and a quarter of the column's values.
        if 9 * other_count > fitting_count and (
            other_count > _MAX_MISMATCHES or 3 * other_count > fitting_count
        ):
            return InferredType(None, other_classes)
        if family is TIMES and CellFlags.ZONED | CellFlags.UNZONED in seen:
            return InferredType(None, TIMES, "only some of its times have a zone")
        return InferredType(family, other_classes)

    def time_dtype(self, column: int) -> str:
        seen = self.seen_in(column)
        unit = "ns" if CellFlags.NANOS in seen else "us" if CellFlags.CLOCK in seen else "D"
        return f"datetime64[{unit}]"

    def number_dtype(self, column: int, other_mark: bool) -> str:
        """Returns the dtype of a numeric column, or "string" if no dtype is wide enough.

        `other_mark` says that the column's decimal mark is not the dialect's.
        """
        seen, floats = self.seen_in(column), self.count(column, [CellClass.FLOAT])
        if (
            CellFlags.OTHER_FRACTION in seen
            if other_mark
            else floats or CellFlags.OWN_FRACTION in seen
        ):
            return "float64"
        if CellFlags.HUGE in seen or CellFlags.UNSIGNED | CellFlags.NEGATIVE in seen:
            return "string"
        return "uint64" if CellFlags.UNSIGNED in seen else "int64"
