"""Plain text files, in which each line is a row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stoker.columns import Column, Ints
from stoker.features.text import Text
from stoker.formats.base import Reading
from stoker.formats.text.dialect import MAX_LINE_LENGTH, Dialect
from stoker.formats.text.indexed import RowList, RowScan, RowSource, index_rows
from stoker.formats.text.line_ends import KEPT_CRS, LineEnds, check_newline
from stoker.formats.text.pieces import PieceReader, pieces_of
from stoker.formats.text.rows import without_line_ends
from stoker.storage.compression import expand
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.scans import Result

_INDEX_VERSION = 3


def open_lines(
    files: Files,
    *,
    skip_blank_lines: bool = False,
    newline: str | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> LineSource:
    check_newline(newline)
    files = expand(files, compression, encoding)
    options = {
        "skip_blank_lines": skip_blank_lines,
        "max_line_length": max_line_length,
        "newline": newline,
    }
    index = open_index("text", _INDEX_VERSION, files, _build, options, by_shard=True)
    return LineSource(files, index)


class LineSource(RowSource):
    """The lines of text files, as the field `text`."""

    features = {"text": Text()}  # noqa: RUF012

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {name: without_line_ends(self.read_rows(rows, reading.runtime)) for name in fields}


class _LineScan(RowScan):
    def settings(self) -> Any:
        return self.dialect, self.newline

    def inspect(self, reader: PieceReader, line_ends: LineEnds, rows: RowList) -> Result:
        kept_crs = 0
        for chunk in self.chunks(reader, line_ends):
            rows.add(chunk)
            kept_crs += chunk.kept_crs
        return {"kept_crs": kept_crs}


def _build(
    files: Files, writer: IndexWriter, newline: str | None, **options: Any
) -> dict[str, Any]:
    scan = _LineScan(Dialect.of_lines(**options), newline)
    pieces = [piece for number in range(len(files)) for piece in pieces_of(files, number)]
    kept_crs = sum(s.result["kept_crs"] for _, s in index_rows(files, writer, scan, pieces))
    return {"corrections": [KEPT_CRS] if kept_crs else []}
