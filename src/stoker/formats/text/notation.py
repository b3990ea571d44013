"""The decimal mark and the order of dates in each CSV column, from all cells of the dataset."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import MARKED, NUMBERS, TIMES, Class, Seen, Survey


class Notation(NamedTuple):
    """How some columns are written. It follows `Notation` in rust/text/src/table.rs."""

    decimal: str
    grouped: bool = False  # Whether any usual mark may separate thousands.
    date_order: str | None = None


class Notations:
    """Finds the one reading that fits a column, or raises an error that asks for an option.

    A column that fits two readings takes the one that the other columns show. `locate(row, column)`
    gives a cell's place, its text and its column's name, for messages.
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
        has_marks = decimal != self.dialect.decimal or self.survey.count(column, MARKED) > 0
        return Notation(decimal, has_marks and self.dialect.thousands is None)

    def of_times(self, column: int) -> Notation:
        return Notation(self.dialect.decimal, date_order=self.date_order or self._order(column))

    def misfits(self, notation: Notation) -> list[Class]:
        """The classes of numbers and dates that this notation does not read."""
        orders = {"dmy": [Class.MONTH_FIRST], "mdy": [Class.DAY_FIRST]}
        other_mark = [Class.OTHER_MARK] * (notation.decimal == self.dialect.decimal)
        return [Class.ACCOUNTING, *other_mark, *orders.get(notation.date_order or "", [])]

    def _decimal(self, column: int) -> str:
        survey, delimiter = self.survey, self.dialect.delimiter
        seen, commas = survey.seen_in(column), survey.count(column, [Class.OTHER_MARK])
        either = survey.count(column, [Class.EITHER_MARK])
        remedy = 'decimal="," if commas are decimal marks, or decimal="." if points are'
        if commas:
            if Seen.OWN_MARK not in seen and self._commas_are_decimal:
                return ","
            is_slip = 10 * commas <= survey.count(column, NUMBERS)
            if is_slip and (Seen.OWN_MARK in seen or not (either or Seen.THREE_DECIMALS in seen)):
                return "."  # Those few cells make bad rows.
            doubt = "may be a number with a decimal comma, or a list"
            if Seen.OWN_MARK in seen:
                doubt = "needs a decimal comma, but other cells of the column need a decimal point"
            raise self._refusal(column, [Class.OTHER_MARK], doubt, remedy)
        if Seen.OWN_MARK in seen or not (either or Seen.THREE_DECIMALS in seen):
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        if (delimiter == "," and not self._marks) or (delimiter != ";" and not either):
            return "."
        doubt = "may be a fraction or have a mark between thousands, and no other cell shows which"
        raise self._refusal(column, [Class.EITHER_MARK if either else Class.FLOAT], doubt, remedy)

    @cached_property
    def _commas_are_decimal(self) -> bool:
        """Outside files with semicolons, `8,20` is as likely a list of labels."""
        return self.dialect.delimiter == ";" or any(
            Seen.SURELY_OTHER_MARK in self.survey.seen_in(column)
            and Seen.OWN_MARK not in self.survey.seen_in(column)
            for column in self._columns_of(NUMBERS)
        )

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that some column leaves no doubt of."""
        marks = set()
        for column in self._columns_of(NUMBERS):
            if Seen.OWN_MARK in self.survey.seen_in(column):
                marks.add(".")
            elif self.survey.count(column, [Class.OTHER_MARK]) and self._commas_are_decimal:
                marks.add(",")
        return marks

    def _order(self, column: int) -> str | None:
        remedy = 'date_order="dmy" if the day comes first, or "mdy" if the month does'
        if self.survey.count(column, [Class.SHORT_YEAR]):
            remedy += ', or "ymd" if the year does (69 to 99 are then read as 1969 to 1999)'
            raise self._refusal(column, [Class.SHORT_YEAR], "has a year of two digits", remedy)
        orders = self._orders_in(column)
        if len(orders) > 1:
            where, cell, _ = self.locate(self.survey.first(column, [Class.DAY_FIRST]), column)
            doubt = f"has the month first, but {cell!r} ({where}) has the day first"
            raise self._refusal(column, [Class.MONTH_FIRST], doubt, remedy)
        if not orders and self.survey.count(column, [Class.EITHER_FIRST]):
            orders = self._orders
            if len(orders) != 1:
                doubt = "may have the day or the month first, and no other date shows which"
                raise self._refusal(column, [Class.EITHER_FIRST], doubt, remedy)
        return next(iter(orders), None)

    def _orders_in(self, column: int) -> set[str]:
        kinds = {"dmy": Class.DAY_FIRST, "mdy": Class.MONTH_FIRST}
        return {order for order, kind in kinds.items() if self.survey.count(column, [kind])}

    @cached_property
    def _orders(self) -> set[str]:
        return {order for column in self._columns_of(TIMES) for order in self._orders_in(column)}

    def _columns_of(self, family: list[Class]) -> list[int]:
        columns = range(len(self.survey.table))
        return [column for column in columns if self.survey.verdict(column).family is family]

    def _refusal(self, column: int, kinds: list[Class], doubt: str, remedy: str) -> DataError:
        where, cell, name = self.locate(self.survey.first(column, kinds), column)
        return DataError(
            f"{where}, field {name!r}: {cell!r} {doubt}. Pass {remedy}. To read the column as "
            f'text, pass types={{"{name}": "string"}}.'
        )
