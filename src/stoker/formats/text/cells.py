"""CSV rows in memory into arrays."""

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
_GROUPED = re.compile(r"-?\d+([.,' \xa0\u202f]\d+)+")
_ACCOUNTING = re.compile(r"\([\d.,]+\)|[\d.,]+-")


class Target(NamedTuple):
    """Columns, by number, that are parsed into one row-major matrix of one of `DTYPES`."""

    dtype: str
    columns: Sequence[int]
    notation: Notation | None = None  # None stands for the dialect's own.


class Cells(NamedTuple):
    """A matrix of rows by columns, with zero for a null or bad cell; text is flat `Blobs`."""

    values: Any
    nulls: NDArray[np.int64]  # Counted along the matrix.


class Fault(NamedTuple):
    """The first fault of a bad row, or a cell of a good row that was "Truncated"."""

    row: int
    column: int  # For "Width", the number of fields in the row.
    problem: Literal[
        "UnclosedQuote", "TextAfterQuote", "Width", "Syntax", "Range", "Length", "Truncated"
    ]
    cell: str  # How it starts.


class Unread(NamedTuple):
    """Rows that are read a piece at a time as they are parsed, so that little text is in memory."""

    lengths: Ints
    read: Callable[[slice], Blobs]


def parse(
    rows: Blobs | Unread,
    dialect: Dialect,
    width: int,
    targets: Sequence[Target],
    runtime: Runtime = INLINE,
) -> tuple[list[Cells], list[Fault]]:
    """The targets of rows that should have `width` fields each. Bad rows keep their places."""
    count, read = len(rows.lengths), rows.read if isinstance(rows, Unread) else partial(take, rows)
    matrices: list[Any] = [
        None if dtype == "string" else runtime.empty((count, len(columns)), dtype)
        for dtype, columns, _ in targets
    ]
    found: dict[int, list[Any]] = {}
    faults: list[Fault] = []

    def parse_piece(start: int, stop: int) -> None:
        outputs = [
            (*target, None if matrix is None else matrix[start:stop].reshape(-1).view(np.uint8))
            for target, matrix in zip(targets, matrices, strict=True)
        ]
        found[start], bad = _native.parse_csv(read(slice(start, stop)), dialect, width, outputs)
        faults.extend(Fault(start + row, *rest) for row, *rest in bad)

    runtime.spread(count, parse_piece, count * _PIECE_BYTES // (int(rows.lengths.sum()) + 1) + 1)
    cells = []
    for place, ((dtype, columns, _), values) in enumerate(zip(targets, matrices, strict=True)):
        parts: list[Any] = [(start, *found[start][place]) for start in sorted(found)]
        nulls = concat([nulls + start * len(columns) for start, nulls, _, _ in parts])
        if dtype == "string":
            values = concat([Blobs.packed(text, offsets_of(sizes)) for _, _, text, sizes in parts])
        cells.append(Cells(values, nulls))
    return cells, sorted(faults)


def explain(
    fault: Fault, dialect: Dialect, width: int, name: str, dtype: str, is_first: bool
) -> str:
    """A fault's reason and remedy, given its column, and whether its row is a file's first."""
    as_text = f'types={{"{name}": "string"}}'
    match fault.problem:
        case "Width":
            return (
                f"the row has {fault.column} field(s), not {width}: {fault.cell.strip()!r}. Mend "
                "it, pass skip_footer= if it is a note below the table, or pass delimiter=, "
                "quote=, comment= or newline= if the file is written another way"
            )
        case "UnclosedQuote" | "TextAfterQuote":
            broken = "is never closed" if fault.problem == "UnclosedQuote" else "closes too early"
            lines = "" if dialect.quoted_newlines else "pass quoted_newlines=True, "
            return (
                f"its quote {broken}. Double the quotes inside it, {lines}or pass quote=None if "
                "quotes mean nothing in this file"
            )
        case "Length" | "Truncated":
            return (
                f"{fault.cell!r} is longer than max_field_length={dialect.max_field_length}. "
                "Raise that, or pass truncate=True"
            )
        case "Range":
            wider = dtype not in ("int64", "uint64", "float64")
            remedy = "types= with a type that holds it, or " * wider
            return f"{fault.cell!r} does not fit {dtype}. Pass {remedy}{as_text} to read text"
    is_float = fault.cell.lstrip("-").replace(dialect.decimal, "", 1).isdigit()
    if _GROUPED.fullmatch(fault.cell) and dtype in NUMBERS and not is_float:
        remedy = "Mend it, pass decimal= and thousands= with the marks that this file uses"
    elif _ACCOUNTING.fullmatch(fault.cell) and dtype in NUMBERS:
        remedy = "Write a negative number with its minus sign in front"
    else:
        remedy = "Mend it, pass missing= if it stands for no value"
        remedy += ", skip_rows=1 if this row holds units, header=1 if it holds names" * is_first
    return f"{fault.cell!r} is not {_noun(dtype)}. {remedy}, or pass {as_text} to read text"


def _noun(dtype: str) -> str:
    nouns = {"b": "true or false", "f": "a number", "d": "a date such as 2024-01-31"}
    return nouns.get(dtype[0], "a whole number")
