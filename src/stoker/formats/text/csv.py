"""Opens CSV and TSV files: checks the options, builds the index and chooses the columns."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from stoker.errors import DataError, OptionError, check_choice, check_count
from stoker.formats.text.csv_index import open_csv_index
from stoker.formats.text.csv_source import CsvSource
from stoker.formats.text.csv_start import Layout
from stoker.formats.text.dialect import MAX_LINE_LENGTH, MISSING, Dialect
from stoker.formats.text.header import deduplicated
from stoker.formats.text.inference import Survey
from stoker.formats.text.line_ends import check_newline
from stoker.formats.text.notation import NotationResolver
from stoker.storage.compression import expand, plain_name
from stoker.storage.files import Files

log = logging.getLogger("stoker")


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
    """Opens CSV files. The options are described in docs/formats/text.md."""
    check_newline(newline)
    check_choice("date_order", date_order, [None, "dmy", "mdy", "ymd"])
    check_choice("repeated_header", repeated_header, ["infer", "skip", "keep"])
    if decimal is None and thousands in (".", ","):
        decimal = "," if thousands == "." else "."
    is_tsv = plain_name(files.name(0)).lower().endswith((".tsv", ".tab"))
    dialect = Dialect(
        delimiter=("\t" if is_tsv else ",") if delimiter is None else delimiter,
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
        missing=MISSING if missing is None else ("", *_as_list(missing)),
        missing_text=missing is not None,
    )
    if not isinstance(types, Mapping | None):
        raise OptionError("types maps columns to types. Pass default_type= for all columns.")
    if header == "infer":
        header_row = 0 if names is None else None
    else:
        header_row = None if header is None else check_count("header", header, 0)
    layout = Layout(
        header=header_row,
        guess_header=header == "infer",
        guess_delimiter=delimiter is None,
        guess_trim=trim is None,
        guess_quote=quote == "infer" and quoted_newlines is None,
        newline=newline,
        names=None if names is None else [str(name) for name in _as_list(names)],
        skip_rows=check_count("skip_rows", skip_rows, 0),
        skip_footer=None if skip_footer is None else check_count("skip_footer", skip_footer, 0),
        single_header=bool(single_header),
        repeated_header=repeated_header,
    )
    files = expand(files, compression, encoding)
    index, corrections = open_csv_index(files, dialect, layout)
    column_names = layout.names or index.meta["names"]
    column_names = column_names + [""] * (index.meta["width"] - len(column_names))
    prefixed = [name_prefix + (name or str(number + 1)) for number, name in enumerate(column_names)]
    source = CsvSource(
        files, index, deduplicated(prefixed) if dedupe_names else prefixed, corrections
    )
    if quoted_newlines is None and (stray_row := index.meta["stray_row"]) >= 0:
        first_line = (
            source.read_rows(np.array([stray_row]))[0].splitlines()[0].decode(errors="replace")
        )
        raise DataError(
            f"{source.describe(stray_row)}: a quote in {first_line[:60]!r} opens a field that "
            "includes what look like complete rows below it. Pass quote=None if quotes mean "
            "nothing in this file, quoted_newlines=False to make a stray quote a bad row, or "
            "quoted_newlines=True if the field does span those lines."
        )
    if empty_rows := index.meta["bare"]:
        log.warning(
            "Left out %s row(s) of %s that hold nothing but delimiters. Pass "
            "skip_blank_lines=False to read them as nulls.",
            *(f"{empty_rows:,}", files.label(0)),
        )
    survey = Survey(index["survey"])
    if columns is None:
        while (
            len(column_names) > 1
            and len(source)
            and not column_names[-1]
            and survey.is_empty(len(column_names) - 1)
        ):
            column_names.pop()  # Every line ends in a delimiter, which adds no column.
        columns = range(len(column_names))
    notations = NotationResolver(
        survey, source.dialect, decimal is not None, date_order, source.locate
    )
    source.select_fields(_as_list(columns), types or {}, default_type, notations)
    return source


def _as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int | float) else list(values)
