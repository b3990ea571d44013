"""Infers the decimal mark and the date order of each CSV column from the whole dataset."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import (
    NUMBERS,
    TIMES,
    WITH_SEPARATORS,
    CellClass,
    CellFlags,
    Survey,
)


class Notation(NamedTuple):
    """How a column's numbers or dates are written. See also rust/text/src/table.rs."""

    decimal: str
    grouped: bool = False  # Whether to accept any of the common thousands separators.
    date_order: str | None = None


class NotationResolver:
    """Finds the only notation that fits a column, or raises an error that names the option to pass.

    If two notations fit a column, the other columns decide. For error messages,
    `locate(row, column)` returns a cell's location, its text and the name of its column.
    """

    def __init__(
        self,
        survey: Survey,
        dialect: Dialect,
        decimal_given: bool,
        date_order: str | None,
        locate: Callable[[int, int], tuple[str, str, str]],
    ) -> None:
        self.survey, self.dialect, self.locate = survey, dialect, locate
        self.decimal_given, self.date_order = decimal_given, date_order

    def of_numbers(self, column: int) -> Notation:
        decimal = self.dialect.decimal if self.decimal_given else self._decimal(column)
        has_separators = (
            decimal != self.dialect.decimal or self.survey.count(column, WITH_SEPARATORS) > 0
        )
        return Notation(decimal, has_separators and self.dialect.thousands is None)

    def of_times(self, column: int) -> Notation:
        return Notation(self.dialect.decimal, date_order=self.date_order or self._order(column))

    def mismatches(self, notation: Notation) -> list[CellClass]:
        """Returns the classes of numbers and dates that this notation cannot parse."""
        orders = {"dmy": [CellClass.MONTH_FIRST], "mdy": [CellClass.DAY_FIRST]}
        other_mark = [CellClass.OTHER_MARK] * (notation.decimal == self.dialect.decimal)
        return [CellClass.ACCOUNTING, *other_mark, *orders.get(notation.date_order or "", [])]

    def _decimal(self, column: int) -> str:
        """Returns a column's decimal mark. Raises `DataError` if it is ambiguous."""
        survey, delimiter = self.survey, self.dialect.delimiter
        seen, comma_count = survey.seen_in(column), survey.count(column, [CellClass.OTHER_MARK])
        ambiguous_count = survey.count(column, [CellClass.EITHER_MARK])
        remedy = 'decimal="," if commas are decimal marks, or decimal="." if points are'
        if comma_count:
            if CellFlags.OWN_MARK not in seen and self._commas_are_decimal:
                return ","
            commas_are_rare = 10 * comma_count <= survey.count(column, NUMBERS)
            if commas_are_rare and (
                CellFlags.OWN_MARK in seen
                or not (ambiguous_count or CellFlags.THREE_DECIMALS in seen)
            ):
                return "."  # The few cells with a comma become bad rows.
            problem = "may be a number with a decimal comma, or a list"
            if CellFlags.OWN_MARK in seen:
                problem = (
                    "needs a decimal comma, but other cells of the column need a decimal point"
                )
            raise self._ambiguity_error(column, [CellClass.OTHER_MARK], problem, remedy)
        if CellFlags.OWN_MARK in seen or not (ambiguous_count or CellFlags.THREE_DECIMALS in seen):
            return "."
        if len(self._known_marks) == 1:
            return next(iter(self._known_marks))
        if (delimiter == "," and not self._known_marks) or (
            delimiter != ";" and not ambiguous_count
        ):
            return "."
        problem = "may be a fraction or have a thousands separator, and no other cell shows which"
        raise self._ambiguity_error(
            column, [CellClass.EITHER_MARK if ambiguous_count else CellClass.FLOAT], problem, remedy
        )

    @cached_property
    def _commas_are_decimal(self) -> bool:
        """Whether `8,20` is a number. Without further evidence, it could be a list of labels."""
        return self.dialect.delimiter == ";" or any(
            CellFlags.SURELY_OTHER_MARK in self.survey.seen_in(column)
            and CellFlags.OWN_MARK not in self.survey.seen_in(column)
            for column in self._columns_of(NUMBERS)
        )

    @cached_property
    def _known_marks(self) -> set[str]:
        """The decimal marks that at least one column clearly uses."""
        marks = set()
        for column in self._columns_of(NUMBERS):
            if CellFlags.OWN_MARK in self.survey.seen_in(column):
                marks.add(".")
            elif self.survey.count(column, [CellClass.OTHER_MARK]) and self._commas_are_decimal:
                marks.add(",")
        return marks

    def _order(self, column: int) -> str | None:
        """Returns a column's date order, or None if it needs none. Raises if it is ambiguous."""
        remedy = 'date_order="dmy" if the day comes first, or "mdy" if the month does'
        if self.survey.count(column, [CellClass.SHORT_YEAR]):
            remedy += ', or "ymd" if the year does (69 to 99 are then read as 1969 to 1999)'
            raise self._ambiguity_error(
                column, [CellClass.SHORT_YEAR], "has a year of two digits", remedy
            )
        orders = self._orders_in(column)
        if len(orders) > 1:
            location, cell, _ = self.locate(
                self.survey.first(column, [CellClass.DAY_FIRST]), column
            )
            problem = f"has the month first, but {cell!r} ({location}) has the day first"
            raise self._ambiguity_error(column, [CellClass.MONTH_FIRST], problem, remedy)
        if not orders and self.survey.count(column, [CellClass.EITHER_FIRST]):
            orders = self._known_orders
            if len(orders) != 1:
                problem = "may have the day or the month first, and no other date shows which"
                raise self._ambiguity_error(column, [CellClass.EITHER_FIRST], problem, remedy)
        return next(iter(orders), None)

    def _orders_in(self, column: int) -> set[str]:
        classes = {"dmy": CellClass.DAY_FIRST, "mdy": CellClass.MONTH_FIRST}
        return {
            order
            for order, cell_class in classes.items()
            if self.survey.count(column, [cell_class])
        }

    @cached_property
    def _known_orders(self) -> set[str]:
        return {order for column in self._columns_of(TIMES) for order in self._orders_in(column)}

    def _columns_of(self, family: list[CellClass]) -> list[int]:
        columns = range(len(self.survey.table))
        return [column for column in columns if self.survey.infer_type(column).family is family]

    def _ambiguity_error(
        self, column: int, classes: list[CellClass], problem: str, remedy: str
    ) -> DataError:
        location, cell, name = self.locate(self.survey.first(column, classes), column)
        return DataError(
            f"{location}, field {name!r}: {cell!r} {problem}. Pass {remedy}. To read the column as "
            f'text, pass types={{"{name}": "string"}}.'
        )
