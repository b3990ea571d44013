"""Reads rows of indexed CSV files as columns."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Ints, Nullable, concat, groups, take
from stoker.errors import FieldError, OptionError, check_count, unknown_message
from stoker.features.base import Feature
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.formats.base import Matrix, Reading, locate_rows
from stoker.formats.text import cells
from stoker.formats.text.cells import CellError, Cells, Target
from stoker.formats.text.column_types import dtype_name, feature_for, infer_target, target_for
from stoker.formats.text.csv_scan import cell_start
from stoker.formats.text.diagnostics import type_warning
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.inference import CellClass, Survey
from stoker.formats.text.notation import Notation, NotationResolver
from stoker.storage.files import Files
from stoker.storage.index import Index

log = logging.getLogger("stoker")

_MAX_WARNINGS = 8


class CsvSource(RowSource):
    """The rows of CSV files. It has no fields until `select_fields` is called."""

    def __init__(
        self, files: Files, index: Index, names: list[str], corrections: list[str]
    ) -> None:
        super().__init__(files, index)
        self._corrections = corrections
        self.names, self.dialect = names, Dialect(**index.meta["dialect"])
        self.features: dict[str, Feature] = {}
        self._targets: dict[str, Target] = {}
        self._matrices: dict[str, Matrix] = {}
        self._orders: list[list[int]] = index.meta["orders"]

    def corrections(self) -> Sequence[str]:
        return [*super().corrections(), *self._corrections]

    def select_fields(
        self,
        columns: Sequence[str | int],
        types: Mapping[str | int, Any],
        default_type: Any,
        notations: NotationResolver,
    ) -> None:
        """Chooses the columns to read and their types.

        A type given by column name overrides one given by number, and both override `default_type`.
        """
        positions = {name: number for number, name in reversed(list(enumerate(self.names)))}

        def number_of(column: str | int) -> int:
            if isinstance(column, str) and column in positions:
                return positions[column]
            if isinstance(column, str):
                raise FieldError(unknown_message("column", column, self.names))
            if check_count("A column's number", column, 0) >= len(self.names):
                raise FieldError(
                    f"There is no column {column}; they count from 0 to {len(self.names) - 1}."
                )
            return int(column)

        by_priority = sorted(types, key=lambda column: isinstance(column, str))
        given_types = {number_of(column): types[column] for column in by_priority}
        survey, warnings = notations.survey, list[str]()
        plain_dtypes = survey.plain_dtypes()
        for number in dict.fromkeys(map(number_of, columns)):
            name, given_type = self.names[number], given_types.get(number, default_type)
            if name in self.features:
                raise OptionError(
                    f"Two columns are named {name!r}. Pass names= or dedupe_names=True."
                )
            if given_type is None and plain_dtypes[number]:
                dtype = plain_dtypes[number]
                target = Target(dtype, [number], Notation(self.dialect.decimal))
            elif given_type is None:
                target, inferred = infer_target(number, notations)
                dtype = target.dtype
                if len(warnings) < _MAX_WARNINGS and (
                    warning := type_warning(
                        number, dtype, inferred, survey, self.dialect, self.locate
                    )
                ):
                    warnings.append(warning)
            else:
                dtype = dtype_name(given_type)
                target = target_for(dtype, number, notations)
            self.features[name] = feature_for(dtype, survey.seen_in(number))
            self._targets[name] = target
        for warning in warnings:
            log.warning("%s", warning)

    def with_text(self, field: str, column: str) -> CsvSource:
        source = copy.copy(self)
        source._targets = {**self._targets, field: Target("string", self._targets[column].columns)}
        source.features = {**self.features, field: Text()}
        return source

    def with_matrix(self, field: str, matrix: Matrix) -> CsvSource | None:
        targets = [self._targets[name] for name in matrix.columns]
        counts = Survey(self.index["survey"]).counts
        fraction_counts = counts[:, [CellClass.FLOAT, CellClass.OTHER_MARK]].sum(axis=1)
        # Plain integers parse the same way in every notation.
        notations = {
            target.notation
            for target in targets
            if target.notation and counts[target.columns, CellClass.FLOAT : CellClass.BOOLEAN].any()
        }

        def parses_alike(target: Target) -> bool:
            """Returns whether the matrix's dtype accepts the same cells as the column's."""
            if target.dtype == "int64" and not fraction_counts[target.columns].any():
                return matrix.dtype != "bool"
            only_rounds = (target.dtype, matrix.dtype) == ("float64", "float32")
            return only_rounds or target.dtype == matrix.dtype

        if matrix.dtype not in cells.NUMBERS or not all(map(parses_alike, targets)):
            return None
        if len({notation.decimal for notation in notations}) > 1:
            return None
        source = copy.copy(self)
        notation = max(notations, key=lambda notation: notation.grouped, default=None)
        columns = [column for target in targets for column in target.columns]
        source._targets = {**self._targets, field: Target(matrix.dtype, columns, notation)}
        source._matrices = {**self._matrices, field: matrix}
        source.features = {**self.features, field: Value(matrix.dtype, (len(columns),))}
        return source

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if len(self._orders) == 1 or not len(rows):
            return self._parse(rows, fields, reading, self._orders[0])

        def reject(positions: Ints, index: int, reason: str, field: str | None = None) -> None:
            reading.reject(int(positions[index]), reason, field)

        parts, part_positions = [], []
        for number, positions in groups(self._order_numbers(rows)):
            part_reading = replace(reading, reject=partial(reject, positions))
            parts.append(self._parse(rows[positions], fields, part_reading, self._orders[number]))
            part_positions.append(positions)
        return take(concat(parts), np.argsort(np.concatenate(part_positions)))

    def _order_numbers(self, rows: Ints) -> Ints:
        """Returns, for each row, the position in `self._orders` of its file's column order."""
        return self.index["order"][locate_rows(self.file_starts, rows)[0]]

    def locate(self, row: int, column: int) -> tuple[str, str, str]:
        """Returns a cell's location, the start of its text and its column's name, for messages."""
        if (cell := self.index.meta.get("first_cells", {}).get(f"{row} {column}")) is None:
            position = self._orders[self._order_numbers(rows := np.array([row]))[0]][column]
            cell = cell_start(self.dialect.fields(self.read_rows(rows)[0]) or [], position)
        return self.describe(row), cell, self.names[column]

    def _parse(
        self, rows: Ints, fields: Sequence[str], reading: Reading, order: list[int]
    ) -> dict[str, Column]:
        """Parses rows from files in which column `i` is at position `order[i]`."""
        targets = [
            Target(dtype, [order[column] for column in columns], notation)
            for dtype, columns, notation in map(self._targets.__getitem__, fields)
        ]

        def read(piece: slice) -> Blobs:
            with reading.runtime.timed("read"):
                return self.read_rows(rows[piece])

        lazy_rows = cells.LazyRows(self.index.take("length", rows), read)
        with reading.runtime.timed("decode"):
            parsed, errors = cells.parse(
                lazy_rows, self.dialect, len(self.names), targets, reading.runtime
            )
        if errors:
            self._reject(rows, errors, targets, order, reading)
        return {
            name: self._matrix(name, result, reading) if name in self._matrices else _column(result)
            for name, result in zip(fields, parsed, strict=True)
        }

    def _reject(
        self,
        rows: Ints,
        errors: list[CellError],
        targets: list[Target],
        order: list[int],
        reading: Reading,
    ) -> None:
        dtypes = {column: dtype for dtype, columns, _ in targets for column in columns}
        names, width = dict(zip(order, self.names, strict=True)), len(self.names)
        for error in (error for error in errors if error.problem != "Truncated"):
            column = error.column
            name = "" if error.problem == "Width" else names.get(column, "")
            dtype, is_first = dtypes.get(column, ""), rows[error.row] in self.file_starts
            reason = cells.explain(error, self.dialect, width, name, dtype, is_first)
            reading.reject(error.row, reason, name or None)

    def _matrix(self, field: str, result: Cells, reading: Reading) -> Column:
        """Returns a parsed matrix, after filling its nulls or rejecting the rows that have any."""
        fill, columns = self._matrices[field].fill, self._targets[field].columns
        if fill is not None:
            result.values.reshape(-1)[result.nulls] = fill
        else:
            for position in result.nulls.tolist():
                row, column = divmod(position, len(columns))
                reading.reject(row, Matrix.NULL, self.names[columns[column]])
        return result.values


def _column(result: Cells) -> Column:
    values = result.values[:, 0] if isinstance(result.values, np.ndarray) else result.values
    if not len(result.nulls):
        return values
    valid = np.ones(len(values), bool)
    valid[result.nulls] = False
    return Nullable(take(values, np.flatnonzero(valid)), valid)
