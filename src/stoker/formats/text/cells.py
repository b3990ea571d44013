"""Parses CSV rows that are in memory into arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Ints, concat, offsets_of, take
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.notation import Notation
from stoker.runtime import INLINE, Runtime

NUMBERS = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "float32",
    "float64",
)
DTYPES = ("string", *NUMBERS, *(f"datetime64[{unit}]" for unit in ("D", "s", "ms", "us", "ns")))

_PIECE_BYTES = 2 << 20
_GROUPED_NUMBER = re.compile(r"-?\d+([.,' \xa0\u202f]\d+)+")
_ACCOUNTING_NEGATIVE = re.compile(r"\([\d.,]+\)|[\d.,]+-")


class Target(NamedTuple):
    """A request to parse some columns, given by number, into one row-major matrix.

    `dtype` is one of `DTYPES`.
    """

    dtype: str
    columns: Sequence[int]
    notation: Notation | None = None  # None means the dialect's notation.


class Cells(NamedTuple):
    """The parsed values of a `Target`.

    `values` is a matrix of rows by columns, with zero in each null or bad cell. For text, it is a
    flat `Blobs`.
    """

    values: Any
    nulls: NDArray[np.int64]  # The positions of the nulls in the flattened matrix.


class CellError(NamedTuple):
    """The first error in a bad row, or a notice that a cell of a good row was truncated."""

    row: int
    column: int  # If `problem` is "Width", this is the number of fields in the row.
    problem: Literal[
        "UnclosedQuote", "TextAfterQuote", "Width", "Syntax", "Range", "Length", "Truncated"
    ]
    cell: str  # The beginning of the cell's text.


class LazyRows(NamedTuple):
    """Rows that are read in pieces while they are parsed, so that little text is in memory."""

    lengths: Ints
    read: Callable[[slice], Blobs]


def parse(
    rows: Blobs | LazyRows,
    dialect: Dialect,
    width: int,
    targets: Sequence[Target],
    runtime: Runtime = INLINE,
) -> tuple[list[Cells], list[CellError]]:
    """Parses rows of `width` fields into one `Cells` for each target.

    A bad row keeps its position in the result, and is reported in the list of errors.
    """
    count, read = (
        len(rows.lengths),
        rows.read if isinstance(rows, LazyRows) else partial(take, rows),
    )
    matrices: list[Any] = [
        None if dtype == "string" else runtime.empty((count, len(columns)), dtype)
        for dtype, columns, _ in targets
    ]
    results_by_start: dict[int, list[Any]] = {}
    errors: list[CellError] = []

    def parse_piece(start: int, stop: int) -> None:
        outputs = [
            (*target, None if matrix is None else matrix[start:stop].reshape(-1).view(np.uint8))
            for target, matrix in zip(targets, matrices, strict=True)
        ]
        results_by_start[start], piece_errors = _native.parse_csv(
            read(slice(start, stop)), dialect, width, outputs
        )
        errors.extend(CellError(start + row, *details) for row, *details in piece_errors)

    runtime.spread(count, parse_piece, count * _PIECE_BYTES // (int(rows.lengths.sum()) + 1) + 1)
    cells = []
    for position, ((dtype, columns, _), values) in enumerate(zip(targets, matrices, strict=True)):
        parts: list[Any] = [
            (start, *results_by_start[start][position]) for start in sorted(results_by_start)
        ]
        nulls = concat([nulls + start * len(columns) for start, nulls, _, _ in parts])
        if dtype == "string":
            values = concat([Blobs.packed(text, offsets_of(sizes)) for _, _, text, sizes in parts])
        cells.append(Cells(values, nulls))
    return cells, sorted(errors)


def explain(
    error: CellError, dialect: Dialect, width: int, name: str, dtype: str, is_first: bool
) -> str:
    """Describes a parse error and its remedy.

    `name` and `dtype` describe the column. `is_first` says whether the row is the first in its
    file, where it may be a second header row.
    """
    as_text = f'types={{"{name}": "string"}}'
    match error.problem:
        case "Width":
            return (
                f"the row has {error.column} field(s), not {width}: {error.cell.strip()!r}. Fix "
                "it, pass skip_footer= if it is a note below the table, or pass delimiter=, "
                "quote=, comment= or newline= if the file is written another way"
            )
        case "UnclosedQuote" | "TextAfterQuote":
            fault = "is never closed" if error.problem == "UnclosedQuote" else "closes too early"
            newline_remedy = "" if dialect.quoted_newlines else "pass quoted_newlines=True, "
            return (
                f"its quote {fault}. Double the quotes inside it, {newline_remedy}or pass "
                "quote=None if quotes mean nothing in this file"
            )
        case "Length" | "Truncated":
            return (
                f"{error.cell!r} is longer than max_field_length={dialect.max_field_length}. "
                "Raise that, or pass truncate=True"
            )
        case "Range":
            has_wider_type = dtype not in ("int64", "uint64", "float64")
            remedy = "types= with a type that holds it, or " * has_wider_type
            return f"{error.cell!r} does not fit {dtype}. Pass {remedy}{as_text} to read text"
    is_float = error.cell.lstrip("-").replace(dialect.decimal, "", 1).isdigit()
    if _GROUPED_NUMBER.fullmatch(error.cell) and dtype in NUMBERS and not is_float:
        remedy = "Fix it, pass decimal= and thousands= with the separators that this file uses"
    elif _ACCOUNTING_NEGATIVE.fullmatch(error.cell) and dtype in NUMBERS:
        remedy = "Write a negative number with its minus sign in front"
    else:
        remedy = "Fix it, pass missing= if it stands for no value"
        remedy += ", skip_rows=1 if this row holds units, header=1 if it holds names" * is_first
    return (
        f"{error.cell!r} is not {_describe_type(dtype)}. {remedy}, or pass {as_text} to read text"
    )


def _describe_type(dtype: str) -> str:
    descriptions = {"b": "true or false", "f": "a number", "d": "a date such as 2024-01-31"}
    return descriptions.get(dtype[0], "a whole number")
