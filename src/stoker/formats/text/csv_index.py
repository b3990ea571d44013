"""Builds the index of CSV files in one pass, which finds the rows and surveys their cells.

Columns are numbered as in the first file, but other files may order them differently.
`meta["orders"]` lists the distinct orders, each as the position of every column. The index array
`order` gives, for each file, the number of its entry in that list.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from stoker.columns import Blobs
from stoker.formats.text.csv_scan import CsvScan
from stoker.formats.text.csv_start import Layout, Start
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import index_rows
from stoker.formats.text.inference import Survey
from stoker.formats.text.pieces import pieces_of
from stoker.formats.text.quoting import QuoteStats
from stoker.formats.text.rows import RowTooLongError
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_INDEX_VERSION = 7


def open_csv_index(files: Files, dialect: Dialect, layout: Layout) -> tuple[Index, list[str]]:
    """Returns the index, and the `Source.corrections` that are not stored in it.

    Files whose quotes turn out to be ordinary text need a second pass and a second index.
    """

    def index_with(dialect: Dialect) -> Index:
        options = {"dialect": asdict(dialect), "layout": asdict(layout)}
        return open_index("csv", _INDEX_VERSION, files, _build, options, by_shard=True)

    index = index_with(dialect)
    if index.meta["quotes_are_text"]:
        delimiter = index.meta["dialect"]["delimiter"]
        unquoted = index_with(replace(dialect, delimiter=delimiter, quote=None))
        if unquoted.meta["misshapen"] <= index.meta.get("misshapen", np.inf):
            rows_differ = "count" in index.meta and index.meta["count"] != unquoted.meta["count"]
            return unquoted, ["its quotes are part of the text, and join no lines"] * rows_differ
    return index, []


def _build(
    files: Files, writer: IndexWriter, dialect: dict[str, Any], layout: dict[str, Any]
) -> dict[str, Any]:
    start = Start(files, Dialect(**dialect), Layout(**layout))
    needs_second_pass = {"dialect": asdict(start.dialect), "quotes_are_text": True}
    if start.may_be_unquoted and not start.first_row:
        return needs_second_pass
    pieces = [
        piece
        for number in range(len(files))
        for piece in pieces_of(
            files, number, start.layout.single_header and number != start.first_file
        )
    ]
    survey, quoting = Survey.of(Blobs.of([]), start.dialect, start.width), QuoteStats()
    orders, file_orders = {tuple(range(start.width)): 0}, np.zeros(len(files), np.int64)
    count = empty_rows = 0
    first_cells: dict[str, str] = {}
    corrections: set[str] = set()
    try:
        scan = CsvScan(start, files.label(start.first_file))
        for first_row, (piece, _, result) in index_rows(files, writer, scan, pieces):
            if result["order"]:
                file_orders[piece.number] = orders.setdefault(tuple(result["order"]), len(orders))
            if result["survey"] is not None:
                later = Survey(result["survey"])
                if result["first_cells"]:
                    first_cells |= _new_cells(result["first_cells"], first_row, survey, later)
                survey.add(later, first_row)
            if result["quoting"]:
                quoting.merge(QuoteStats(*result["quoting"]), first_row)
            count, empty_rows = first_row + len(result["length"]), empty_rows + result["empty_rows"]
            corrections.update(result["corrections"])
    except RowTooLongError:
        # An unclosed quote may be the cause. If not, the second pass reports the error.
        if start.may_be_unquoted:
            return needs_second_pass
        raise
    survey.firsts[survey.counts == 0] = 0
    writer.append("survey", survey.table.reshape(-1))
    writer.append("order", file_orders)
    return {
        "dialect": asdict(start.dialect),
        "width": start.width,
        "names": scan.names or [],
        "count": count,
        "bare": empty_rows,  # The rows that hold only delimiters.
        # The survey skips rows that have broken quotes or the wrong number of fields.
        "misshapen": count - int(survey.counts[:1].sum()),
        "quotes_are_text": start.may_be_unquoted and quoting.is_text(count),
        "stray_row": quoting.stray_row(),
        "corrections": sorted(corrections),
        "orders": list(orders),
        "first_cells": first_cells,
    }


def _new_cells(
    cells: dict[str, str], first_row: int, earlier: Survey, later: Survey
) -> dict[str, str]:
    """Returns those of a piece's first cells that are the first of their class in the dataset."""
    columns, classes = np.nonzero((earlier.counts == 0) & (later.counts > 0))
    places = zip(later.firsts[columns, classes].tolist(), columns.tolist(), strict=True)
    return {f"{first_row + row} {column}": cells[f"{row} {column}"] for row, column in places}
