"""CSV and TSV files."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from stoker.columns import Blobs, Column, Ints, Nullable, concat, groups, take
from stoker.errors import FieldError, OptionError, check_choice, check_count, unknown
from stoker.features.base import Feature, Raw
from stoker.features.text import Text
from stoker.features.values import Timestamp, Value
from stoker.formats.base import Matrix, Reading, locate_rows
from stoker.formats.text import cells
from stoker.formats.text.cells import Cells, Fault, Target
from stoker.formats.text.csv_index import Layout, open_csv_index
from stoker.formats.text.dialect import MAX_LINE_LENGTH, MISSING, Dialect
from stoker.formats.text.doubts import Doubts
from stoker.formats.text.header import deduplicated
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.inference import Class, Seen, Survey
from stoker.storage.compression import expand, plain_name
from stoker.storage.files import Files
from stoker.storage.index import Index

log = logging.getLogger("stoker")

_MOST_DOUBTS = 8


def open_csv(
    files: Files,
    *,
    header: int | Literal["infer"] | None = "infer",
    names: Sequence[str] | None = None,
    name_prefix: str = "",
    dedupe_names: bool = True,
    single_header: bool = False,
    skip_rows: int = 0,
    columns: Sequence[str | int] | None = None,
    types: Mapping[str | int, Any] | None = None,
    default_type: Any = None,
    missing: Sequence[str] | None = None,
    decimal: str = ".",
    thousands: str | None = None,
    base: int = 10,
    delimiter: str | None = None,
    quote: str | None = '"',
    quoted_newlines: bool = True,
    comment: str | None = None,
    skip_blank_lines: bool = True,
    trim: bool | None = None,
    max_field_length: int | None = None,
    truncate: bool = False,
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> CsvSource:
    tabs = plain_name(files.name(0)).endswith((".tsv", ".tab"))
    dialect = Dialect(
        delimiter=("\t" if tabs else ",") if delimiter is None else delimiter,
        quote=quote,
        comment=comment,
        quoted_newlines=quoted_newlines,
        skip_blank_lines=skip_blank_lines,
        trim=False if trim is None else trim,
        max_line_length=max_line_length,
        max_field_length=max_field_length,
        truncate=truncate,
        decimal=decimal,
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
        names=None if names is None else [str(name) for name in _listed(names)],
        skip_rows=check_count("skip_rows", skip_rows, 0),
        single_header=bool(single_header),
    )
    files = expand(files, compression, encoding)
    index = open_csv_index(files, dialect, layout)
    given = layout.names or index.meta["names"]
    given = given + [""] * (index.meta["width"] - len(given))
    full = [name_prefix + (name or str(number + 1)) for number, name in enumerate(given)]
    source = CsvSource(files, index, deduplicated(full) if dedupe_names else full)
    if columns is None:
        survey = Survey(index["survey"])
        while len(given) > 1 and len(source) and not given[-1] and survey.is_empty(len(given) - 1):
            given.pop()  # A delimiter at the end of every line.
        columns = range(len(given))
    source.choose(_listed(columns), types or {}, default_type)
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


def _feature(dtype: str, seen: Seen) -> Feature:
    if dtype.startswith("datetime64") and dtype != "datetime64[D]":
        return Timestamp(dtype, zone="UTC" if Seen.ZONED in seen else None)
    return {"string": Text(), "bytes": Raw()}.get(dtype) or Value(dtype)


class CsvSource(RowSource):
    def __init__(self, files: Files, index: Index, names: list[str]) -> None:
        super().__init__(files, index)
        self.names, self.dialect = names, Dialect(**index.meta["dialect"])
        self.features: dict[str, Feature] = {}
        self._targets: dict[str, Target] = {}
        self._matrices: dict[str, Matrix] = {}
        self._orders: list[list[int]] = index.meta["orders"]

    def choose(
        self, columns: Sequence[str | int], types: Mapping[str | int, Any], default_type: Any
    ) -> None:
        """Sets the fields. A type by name wins over one by number, and both over the default."""
        places = {name: number for number, name in reversed(list(enumerate(self.names)))}

        def number_of(column: str | int) -> int:
            if isinstance(column, str) and column in places:
                return places[column]
            if isinstance(column, str):
                raise FieldError(unknown("column", column, self.names))
            if check_count("A column's number", column, 0) >= len(self.names):
                raise FieldError(
                    f"There is no column {column}; they count from 0 to {len(self.names) - 1}."
                )
            return int(column)

        by_priority = sorted(types, key=lambda column: isinstance(column, str))
        wanted = {number_of(column): types[column] for column in by_priority}
        survey, inferred = Survey(self.index["survey"]), {}
        for number in dict.fromkeys(map(number_of, columns)):
            name, given = self.names[number], wanted.get(number, default_type)
            if name in self.features:
                raise OptionError(
                    f"Two columns are named {name!r}. Pass names= or dedupe_names=True."
                )
            if given is None:
                inferred[name] = number, survey.verdict(number)
            dtype = inferred[name][1].dtype if given is None else _dtype_name(given)
            self.features[name] = _feature(dtype, Seen(int(survey.seen[number])))
            self._targets[name] = Target("string" if dtype == "bytes" else dtype, [number])
        doubts = Doubts(self, self.dialect, survey, self._cell)
        for doubt in [*islice(doubts.about_columns(inferred), _MOST_DOUBTS), *doubts.about_rows()]:
            log.warning("%s", doubt)

    def with_matrix(self, field: str, matrix: Matrix) -> CsvSource | None:
        parts = [self._targets[name] for name in matrix.columns]
        fractions = Survey(self.index["survey"]).counts[:, Class.FLOAT]

        def parses_alike(part: Target) -> bool:
            """Whether the matrix would take and refuse the cells that the column itself does."""
            if part.dtype == "int64" and not fractions[part.columns].any():
                return matrix.dtype != "bool"
            rounds = (part.dtype, matrix.dtype) == ("float64", "float32")
            return rounds or part.dtype == matrix.dtype

        if matrix.dtype not in cells.NUMBERS or not all(map(parses_alike, parts)):
            return None
        source = copy.copy(self)
        columns = [column for part in parts for column in part.columns]
        source._targets = {**self._targets, field: Target(matrix.dtype, columns)}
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

    def _cell(self, row: int, column: int) -> str:
        """How a cell starts, for messages."""
        rows = np.array([row])
        place = self._orders[self._order_numbers(rows)[0]][column]
        fields = self.dialect.fields(self.read_rows(rows)[0]) or []
        return fields[place][:60].decode(errors="replace").strip() if place < len(fields) else ""

    def _parse(
        self, rows: Ints, fields: Sequence[str], reading: Reading, order: list[int]
    ) -> dict[str, Column]:
        """Rows of files in which column i stands at `order[i]`."""
        targets = [
            Target(dtype, [order[column] for column in columns])
            for dtype, columns in map(self._targets.__getitem__, fields)
        ]

        def read(piece: slice) -> Blobs:
            with reading.runtime.timed("read"):
                return self.read_rows(rows[piece])

        text = cells.Unread(self.index["length"][rows], read)
        with reading.runtime.timed("decode"):
            parsed, faults = cells.parse(
                text, self.dialect, len(self.names), targets, reading.runtime
            )
        if faults:
            self._reject(faults, targets, order, reading)
        return {
            name: self._matrix(name, found, reading) if name in self._matrices else _column(found)
            for name, found in zip(fields, parsed, strict=True)
        }

    def _reject(
        self, faults: list[Fault], targets: list[Target], order: list[int], reading: Reading
    ) -> None:
        dtypes = {column: dtype for dtype, columns in targets for column in columns}
        names, width = dict(zip(order, self.names, strict=True)), len(self.names)
        for fault in (fault for fault in faults if fault.problem != "Truncated"):
            column = fault.column
            name = "" if fault.problem == "Width" else names.get(column, "")
            reason = cells.explain(fault, self.dialect, width, name, dtypes.get(column, ""))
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
