"""CSV and TSV files."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.columns import Blobs, Column, Ints, Nullable, concat, groups, take
from stoker.errors import (
    DataError,
    FieldError,
    OptionError,
    check_choice,
    check_count,
    unknown_message,
)
from stoker.features.base import Feature, Raw
from stoker.features.text import Text
from stoker.features.values import Timestamp, Value
from stoker.formats.base import Matrix, Reading, locate_rows
from stoker.formats.text import cells
from stoker.formats.text.cells import Cells, Fault, Target
from stoker.formats.text.csv_index import Layout, open_csv_index
from stoker.formats.text.diagnostics import doubt_about
from stoker.formats.text.dialect import MAX_LINE_LENGTH, MISSING, Dialect
from stoker.formats.text.header import deduplicated
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.inference import BOOLEANS, NUMBERS, TIMES, Class, Seen, Survey, Verdict
from stoker.formats.text.line_ends import check_newline
from stoker.formats.text.notation import Notation, Notations
from stoker.storage.compression import expand, plain_name
from stoker.storage.files import Files
from stoker.storage.index import Index

log = logging.getLogger("stoker")

_MOST_DOUBTS = 8
_TOO_LONG = "its whole numbers do not fit 64 bits"


def open_csv(
    files: Files,
    *,
    header: int | Literal["infer"] | None = "infer",
    names: Sequence[str] | None = None,
    name_prefix: str = "",
    dedupe_names: bool = True,
    single_header: bool = False,
    repeated_header: Literal["infer", "skip", "keep"] = "infer",
    skip_rows: int = 0,
    skip_footer: int | None = None,
    columns: Sequence[str | int] | None = None,
    types: Mapping[str | int, Any] | None = None,
    default_type: Any = None,
    missing: Sequence[str] | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    base: int = 10,
    delimiter: str | None = None,
    quote: str | None = "infer",
    quoted_newlines: bool | None = None,
    newline: str | None = None,
    comment: str | None = None,
    skip_blank_lines: bool = True,
    trim: bool | None = None,
    max_field_length: int | None = None,
    truncate: bool = False,
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> CsvSource:
    check_newline(newline)
    check_choice("date_order", date_order, [None, "dmy", "mdy", "ymd"])
    check_choice("repeated_header", repeated_header, ["infer", "skip", "keep"])
    if decimal is None and thousands in (".", ","):
        decimal = "," if thousands == "." else "."
    tabs = plain_name(files.name(0)).lower().endswith((".tsv", ".tab"))
    dialect = Dialect(
        delimiter=("\t" if tabs else ",") if delimiter is None else delimiter,
        quote='"' if quote == "infer" else quote,
        comment=comment,
        quoted_newlines=True if quoted_newlines is None else quoted_newlines,
        skip_blank_lines=skip_blank_lines,
        trim=False if trim is None else trim,
        max_line_length=max_line_length,
        max_field_length=max_field_length,
        truncate=truncate,
        decimal="." if decimal is None else decimal,
        thousands=thousands,
        base=base,
        missing=MISSING if missing is None else ("", *_listed(missing)),
        missing_text=missing is not None,
    )
    if not isinstance(types, Mapping | None):
        raise OptionError("types maps columns to types. Pass default_type= for all columns.")
    if header == "infer":
        row = 0 if names is None else None
    else:
        row = None if header is None else check_count("header", header, 0)
    layout = Layout(
        header=row,
        guess_header=header == "infer",
        guess_delimiter=delimiter is None,
        guess_trim=trim is None,
        guess_quote=quote == "infer" and quoted_newlines is None,
        newline=newline,
        names=None if names is None else [str(name) for name in _listed(names)],
        skip_rows=check_count("skip_rows", skip_rows, 0),
        skip_footer=None if skip_footer is None else check_count("skip_footer", skip_footer, 0),
        single_header=bool(single_header),
        repeated_header=repeated_header,
    )
    files = expand(files, compression, encoding)
    index, corrections = open_csv_index(files, dialect, layout)
    given = layout.names or index.meta["names"]
    given = given + [""] * (index.meta["width"] - len(given))
    full = [name_prefix + (name or str(number + 1)) for number, name in enumerate(given)]
    source = CsvSource(files, index, deduplicated(full) if dedupe_names else full, corrections)
    if quoted_newlines is None and (stray := index.meta["stray_row"]) >= 0:
        shown = source.read_rows(np.array([stray]))[0].splitlines()[0].decode(errors="replace")
        raise DataError(
            f"{source.describe(stray)}: a quote in {shown[:60]!r} opens a field that takes in what "
            "look like whole rows below it. Pass quote=None if quotes mean nothing in this file, "
            "quoted_newlines=False to make a stray quote a bad row, or quoted_newlines=True if "
            "the field does span those lines."
        )
    if bare := index.meta["bare"]:
        log.warning(
            "Left out %s row(s) of %s that hold nothing but delimiters. Pass "
            "skip_blank_lines=False to read them as nulls.",
            *(f"{bare:,}", files.label(0)),
        )
    survey = Survey(index["survey"])
    if columns is None:
        while len(given) > 1 and len(source) and not given[-1] and survey.is_empty(len(given) - 1):
            given.pop()  # A delimiter at the end of every line.
        columns = range(len(given))
    notations = Notations(survey, source.dialect, decimal is not None, date_order, source.locate)
    source.choose(_listed(columns), types or {}, default_type, notations)
    return source


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int | float) else list(values)


def _dtype_name(given: Any) -> str:
    if given in (str, "str", "string", "text"):
        return "string"
    if given in (bytes, "bytes"):
        return "bytes"
    try:
        name = np.dtype(given).name
    except TypeError:
        name = given
    check_choice("type", name, [*cells.DTYPES, "bytes"])
    return name


def _target(dtype: str, column: int, notations: Notations) -> Target:
    """For a column whose type was given."""
    if dtype.startswith("datetime64"):
        return Target(dtype, [column], notations.of_times(column))
    if dtype in cells.NUMBERS and dtype != "bool":
        return Target(dtype, [column], notations.of_numbers(column))
    return Target("string" if dtype == "bytes" else dtype, [column])


def _feature(dtype: str, seen: Seen) -> Feature:
    if dtype.startswith("datetime64") and dtype != "datetime64[D]":
        return Timestamp(dtype, zone="UTC" if Seen.ZONED in seen else None)
    return {"string": Text(), "bytes": Raw()}.get(dtype) or Value(dtype)


class CsvSource(RowSource):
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

    def choose(
        self,
        columns: Sequence[str | int],
        types: Mapping[str | int, Any],
        default_type: Any,
        notations: Notations,
    ) -> None:
        """Sets the fields. A type by name wins over one by number, and both over the default."""
        places = {name: number for number, name in reversed(list(enumerate(self.names)))}

        def number_of(column: str | int) -> int:
            if isinstance(column, str) and column in places:
                return places[column]
            if isinstance(column, str):
                raise FieldError(unknown_message("column", column, self.names))
            if check_count("A column's number", column, 0) >= len(self.names):
                raise FieldError(
                    f"There is no column {column}; they count from 0 to {len(self.names) - 1}."
                )
            return int(column)

        by_priority = sorted(types, key=lambda column: isinstance(column, str))
        wanted = {number_of(column): types[column] for column in by_priority}
        survey, doubts = notations.survey, list[str]()
        plain = survey.plain_dtypes()
        for number in dict.fromkeys(map(number_of, columns)):
            name, given = self.names[number], wanted.get(number, default_type)
            if name in self.features:
                raise OptionError(
                    f"Two columns are named {name!r}. Pass names= or dedupe_names=True."
                )
            if given is None and plain[number]:
                dtype = plain[number]
                target = Target(dtype, [number], Notation(self.dialect.decimal))
            elif given is None:
                target, verdict = self._infer(number, notations)
                dtype = target.dtype
                if len(doubts) < _MOST_DOUBTS and (
                    doubt := doubt_about(number, dtype, verdict, survey, self.dialect, self.locate)
                ):
                    doubts.append(doubt)
            else:
                dtype = _dtype_name(given)
                target = _target(dtype, number, notations)
            self.features[name] = _feature(dtype, survey.seen_in(number))
            self._targets[name] = target
        for doubt in doubts:
            log.warning("%s", doubt)

    def _infer(self, column: int, notations: Notations) -> tuple[Target, Verdict]:
        survey = notations.survey
        verdict = survey.verdict(column)
        if verdict.family is TIMES:
            notation, dtype = notations.of_times(column), survey.time_dtype(column)
        elif verdict.family is NUMBERS:
            notation = notations.of_numbers(column)
            dtype = survey.number_dtype(column, notation.decimal != self.dialect.decimal)
        else:
            return Target("bool" if verdict.family is BOOLEANS else "string", [column]), verdict
        if dtype == "string":
            return Target(dtype, [column]), Verdict(None, NUMBERS, _TOO_LONG)
        if dtype == "float64" and (row := survey.first(column, [Class.LONG])) >= 0:
            where, cell, name = self.locate(row, column)
            raise DataError(
                f"{where}, field {name!r}: the column has fractions, and float64 would round "
                f'{cell!r}. Pass types={{"{name}": "float64"}} to allow that, or "string" to keep '
                "every digit."
            )
        misfits = [*{*verdict.misfits, *notations.misfits(notation)}]
        return Target(dtype, [column], notation), verdict._replace(misfits=misfits)

    def with_matrix(self, field: str, matrix: Matrix) -> CsvSource | None:
        parts = [self._targets[name] for name in matrix.columns]
        counts = Survey(self.index["survey"]).counts
        fractions = counts[:, [Class.FLOAT, Class.OTHER_MARK]].sum(axis=1)
        # Plain whole numbers read alike in every notation.
        notations = {
            part.notation
            for part in parts
            if part.notation and counts[part.columns, Class.FLOAT : Class.BOOLEAN].any()
        }

        def parses_alike(part: Target) -> bool:
            """Whether the matrix would take and refuse the cells that the column itself does."""
            if part.dtype == "int64" and not fractions[part.columns].any():
                return matrix.dtype != "bool"
            rounds = (part.dtype, matrix.dtype) == ("float64", "float32")
            return rounds or part.dtype == matrix.dtype

        if matrix.dtype not in cells.NUMBERS or not all(map(parses_alike, parts)):
            return None
        if len({notation.decimal for notation in notations}) > 1:
            return None
        source = copy.copy(self)
        notation = max(notations, key=lambda notation: notation.grouped, default=None)
        columns = [column for part in parts for column in part.columns]
        source._targets = {**self._targets, field: Target(matrix.dtype, columns, notation)}
        source._matrices = {**self._matrices, field: matrix}
        source.features = {**self.features, field: Value(matrix.dtype, (len(columns),))}
        return source

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if len(self._orders) == 1 or not len(rows):
            return self._parse(rows, fields, reading, self._orders[0])

        def reject(places: Ints, index: int, reason: str, field: str | None = None) -> None:
            reading.reject(int(places[index]), reason, field)

        parts, taken = [], []
        for number, places in groups(self._order_numbers(rows)):
            part = replace(reading, reject=partial(reject, places))
            parts.append(self._parse(rows[places], fields, part, self._orders[number]))
            taken.append(places)
        return take(concat(parts), np.argsort(np.concatenate(taken)))

    def _order_numbers(self, rows: Ints) -> Ints:
        return self.index["order"][locate_rows(self.file_starts, rows)[0]]

    def locate(self, row: int, column: int) -> tuple[str, str, str]:
        """Where a cell is, how it starts, and its column's name, for messages."""
        rows = np.array([row])
        place = self._orders[self._order_numbers(rows)[0]][column]
        fields = self.dialect.fields(self.read_rows(rows)[0]) or []
        cell = fields[place][:60].decode(errors="replace").strip() if place < len(fields) else ""
        return self.describe(row), cell, self.names[column]

    def _parse(
        self, rows: Ints, fields: Sequence[str], reading: Reading, order: list[int]
    ) -> dict[str, Column]:
        """Rows of files in which column i stands at `order[i]`."""
        targets = [
            Target(dtype, [order[column] for column in columns], notation)
            for dtype, columns, notation in map(self._targets.__getitem__, fields)
        ]

        def read(piece: slice) -> Blobs:
            with reading.runtime.timed("read"):
                return self.read_rows(rows[piece])

        text = cells.Unread(self.index.take("length", rows), read)
        with reading.runtime.timed("decode"):
            parsed, faults = cells.parse(
                text, self.dialect, len(self.names), targets, reading.runtime
            )
        if faults:
            self._reject(rows, faults, targets, order, reading)
        return {
            name: self._matrix(name, found, reading) if name in self._matrices else _column(found)
            for name, found in zip(fields, parsed, strict=True)
        }

    def _reject(
        self,
        rows: Ints,
        faults: list[Fault],
        targets: list[Target],
        order: list[int],
        reading: Reading,
    ) -> None:
        dtypes = {column: dtype for dtype, columns, _ in targets for column in columns}
        names, width = dict(zip(order, self.names, strict=True)), len(self.names)
        for fault in (fault for fault in faults if fault.problem != "Truncated"):
            column = fault.column
            name = "" if fault.problem == "Width" else names.get(column, "")
            dtype, is_first = dtypes.get(column, ""), rows[fault.row] in self.file_starts
            reason = cells.explain(fault, self.dialect, width, name, dtype, is_first)
            reading.reject(fault.row, reason, name or None)

    def _matrix(self, field: str, found: Cells, reading: Reading) -> Column:
        fill, columns = self._matrices[field].fill, self._targets[field].columns
        if fill is not None:
            found.values.reshape(-1)[found.nulls] = fill
        else:
            for place in found.nulls.tolist():
                row, column = divmod(place, len(columns))
                reading.reject(row, Matrix.NULL, self.names[columns[column]])
        return found.values


def _column(found: Cells) -> Column:
    values = found.values[:, 0] if isinstance(found.values, np.ndarray) else found.values
    if not len(found.nulls):
        return values
    valid = np.ones(len(values), bool)
    valid[found.nulls] = False
    return Nullable(take(values, np.flatnonzero(valid)), valid)
