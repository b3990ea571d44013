"""MLIO's reader of CSV files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs
from stoker.compat.mlio.csv_columns import Column, choose_columns
from stoker.compat.mlio.decoding import Decoder, RowErrors
from stoker.compat.mlio.errors import SchemaError, log
from stoker.compat.mlio.example import Attribute, Schema
from stoker.compat.mlio.instances import Instances, text_rows
from stoker.compat.mlio.lines import strings
from stoker.compat.mlio.params import (
    CsvParams,
    DataReaderParams,
    MaxFieldLengthHandling,
    ParserParams,
)
from stoker.compat.mlio.reader import StreamingReader
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import DataType, dense
from stoker.errors import OptionError, check_choice, check_count
from stoker.formats.text import cells
from stoker.formats.text.dialect import MAX_LINE_LENGTH, Dialect
from stoker.formats.text.rows import without_line_ends

_PARSER_TYPES = {DataType.STRING: "string", DataType.FLOAT16: "float64", DataType.SIZE: "uint64"}


class CsvReader(StreamingReader):
    """Reads CSV files. An example has one tensor of shape (batch, 1) for each column.

    Args:
        data_reader_params: The stores to read, and how to batch them.
        csv_params: How to parse the text. None means the defaults of `CsvParams`.

    Raises:
        ValueError: If a parameter is invalid.

    Example:
        >>> from stoker.compat import mlio
        >>> store = mlio.InMemoryStore(b"x,label\\n0.5,1\\n1.5,0\\n")
        >>> example = mlio.CsvReader(mlio.DataReaderParams([store], 2)).read_example()
        >>> np.asarray(example["x"]).tolist()
        [[0.5], [1.5]]
    """

    def __init__(
        self, data_reader_params: DataReaderParams, csv_params: CsvParams | None = None
    ) -> None:
        super().__init__(
            data_reader_params, _CsvDecoder(_validated_copy(csv_params or CsvParams()))
        )


class _CsvDecoder(Decoder):
    """Splits and parses CSV by MLIO's rules."""

    position_format = ", line {}"

    def __init__(self, params: CsvParams) -> None:
        parser = params.parser_options or ParserParams()
        self._params = params
        self._dialect = Dialect(
            delimiter=params.delimiter,
            quote=params.quote_char,
            comment=params.comment_char,
            quoted_newlines=bool(params.allow_quoted_new_lines),
            # Stoker's blank lines include rows of empty fields, which MLIO treats as data.
            skip_blank_lines=False,
            max_line_length=params.max_line_length or MAX_LINE_LENGTH,
            max_field_length=params.max_field_length,
            truncate=params.max_field_length_handling is not MaxFieldLengthHandling.TREAT_AS_BAD,
            base=parser.number_base,
            missing=tuple(parser.nan_values or ()),
        )
        self._header: list[str] = []
        self._names: list[str] = []
        self._columns: list[Column] = []
        self._groups: dict[DataType, list[int]] = {}  # The column numbers of each type.

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        params = self._params
        header_index = params.header_row_index
        for store_index, store in enumerate(stores):
            rows_to_skip = 0 if header_index is None else header_index + 1
            for chunk in text_rows(store, store_index, self._dialect, params.encoding):
                if params.skip_blank_lines:
                    chunk = chunk[np.flatnonzero(without_line_ends(chunk.records).lengths)]
                if 0 < rows_to_skip <= len(chunk):
                    self._read_header(chunk.records[rows_to_skip - 1], store.id)
                    header_index = None if params.has_single_header else header_index
                yield chunk[rows_to_skip:]
                rows_to_skip = max(rows_to_skip - len(chunk), 0)
            if header_index is not None and 0 < rows_to_skip <= header_index:
                raise SchemaError(f"{store.id} ends before its header_row_index={header_index}.")

    def _read_header(self, row: bytes, store_id: str) -> None:
        if self._params.column_names:
            return
        if (fields := self._dialect.fields(row)) is None:
            raise SchemaError(f"{store_id}: the header's quotes are broken. Check quote_char.")
        try:
            names = [name.decode() for name in fields]
        except UnicodeDecodeError:
            raise SchemaError(f"{store_id}: the header is not UTF-8 text. Set encoding.") from None
        self._header = self._header or names
        if names != self._header:
            log.warning(
                "%s: the header differs from the first store's, whose names and order are used. "
                "If this row is data, set has_single_header.",
                store_id,
            )

    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema | None:
        names = list(self._params.column_names or self._header)
        if not names:
            if first is None:
                return None
            if (fields := self._dialect.fields(first[0])) is None:
                raise SchemaError(f"{where}: the first row's quotes are broken. Check quote_char.")
            names = [str(number + 1) for number in range(len(fields))]
        self._names = [self._params.name_prefix + name for name in names]
        self._columns = choose_columns(self._names, first, self._params, self._dialect, where)
        self._groups = defaultdict(list)
        for column in self._columns:
            self._groups[column.data_type].append(column.number)
        return Schema([Attribute(c.name, c.data_type, (batch_size, 1)) for c in self._columns])

    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        groups = self._groups
        targets = [
            cells.Target(_PARSER_TYPES.get(dtype, dtype.value), groups[dtype]) for dtype in groups
        ]
        parsed, errors = cells.parse(records, self._dialect, len(self._names), targets)
        warn = self._params.max_field_length_handling is MaxFieldLengthHandling.TRUNCATE_WARN
        for error in errors:
            if error.problem != "Truncated":
                report.reject(error.row, self._explain(error))
            elif warn:
                report.notes.append((error.row, self._explain(error)))
        matrices = [
            self._matrix(dtype, group, report) for dtype, group in zip(groups, parsed, strict=True)
        ]
        tensors: dict[int, Any] = {}
        for column_numbers, matrix in zip(groups.values(), matrices, strict=True):
            by_column = np.ascontiguousarray(report.good(matrix).T)
            tensors.update(zip(column_numbers, dense(by_column[:, :, None]), strict=True))
        return [tensors[column.number] for column in self._columns]

    def _matrix(self, data_type: DataType, parsed: cells.Cells, report: RowErrors) -> NDArray[Any]:
        """Returns the columns of one type, after applying the checks that only MLIO makes."""
        column_numbers = self._groups[data_type]
        if data_type is DataType.STRING:
            values, bad_cells = strings(parsed.values)
            reason = "it is not UTF-8 text. Set encoding"
        elif parsed.values.dtype.kind == "f":
            with np.errstate(over="ignore"):
                values = parsed.values.astype(data_type.value, copy=False).reshape(-1)
            values[parsed.nulls] = np.nan
            bad_cells = np.flatnonzero(np.isinf(values)).tolist()
            reason = f"it is infinite as {data_type.name}. Fix it, or list it in nan_values"
        else:
            values, bad_cells = parsed.values, parsed.nulls.tolist()
            reason = f"{data_type.name} has no NaN. Choose a float type in column_types"
        for row, position in (divmod(cell, len(column_numbers)) for cell in bad_cells):
            report.reject(row, f"in column {self._names[column_numbers[position]]!r}: {reason}")
        return values.reshape(-1, len(column_numbers))

    def _explain(self, error: cells.CellError) -> str:
        match error.problem:
            case "Width":
                return f"it has {error.column} field(s), not {len(self._names)}. Check delimiter"
            case "UnclosedQuote" | "TextAfterQuote":
                return "its quotes are broken. Check quote_char and allow_quoted_new_lines"
            case "Length":
                reason = "is longer than max_field_length. Raise that limit"
            case "Truncated":
                reason = "is truncated to max_field_length"
            case _:
                data_type = next(c.data_type for c in self._columns if c.number == error.column)
                reason = f"cannot be read as {data_type.name}. Check column_types and nan_values"
        return f"in column {self._names[error.column]!r}: {error.cell!r} {reason}"


def _validated_copy(original: CsvParams) -> CsvParams:
    """Returns a validated copy of the parameters, with None replaced by empty collections."""
    params = deepcopy(original)
    for name in ("column_names", "use_columns"):
        if isinstance(getattr(params, name), str):
            raise OptionError(f"{name} is a collection of names, not one string.")
    params.column_names = [] if params.column_names is None else list(params.column_names)
    params.use_columns = set(params.use_columns or ())
    params.use_columns_by_index = set(params.use_columns_by_index or ())
    params.column_types = params.column_types or {}
    params.column_types_by_index = params.column_types_by_index or {}
    default = params.default_data_type or DataType.STRING
    for data_type in (
        default,
        *params.column_types.values(),
        *params.column_types_by_index.values(),
    ):
        check_choice("data type", data_type, DataType)
    handling = params.max_field_length_handling
    check_choice("max_field_length_handling", handling, MaxFieldLengthHandling)
    check_count("header_row_index", params.header_row_index or 0, 0)
    try:
        "".encode(params.encoding or "utf-8")
    except LookupError:
        raise OptionError(f"encoding={params.encoding!r} is not known.") from None
    return params
