"""Plain text files, in which each line is a row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from stoker.columns import Column, Ints
from stoker.features.text import Text
from stoker.formats.base import Reading
from stoker.formats.text.dialect import MAX_LINE_LENGTH, Dialect
from stoker.formats.text.indexed import RowSource, index_rows
from stoker.formats.text.line_ends import KEPT_CRS, check_newline, read_file_rows
from stoker.formats.text.rows import Chunk, Read, without_line_ends
from stoker.storage.compression import expand
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index

_INDEX_VERSION = 2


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
    return LineSource(files, open_index("text", _INDEX_VERSION, files, _build, options))


class LineSource(RowSource):
    """The lines of text files, as the field `text`."""

    features = {"text": Text()}  # noqa: RUF012

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {name: without_line_ends(self.read_rows(rows, reading.runtime)) for name in fields}


def _build(
    files: Files, writer: IndexWriter, newline: str | None, **options: Any
) -> dict[str, Any]:
    dialect = Dialect.of_lines(**options)

    def chunks_of(number: int, read: Read) -> Iterator[Chunk]:
        return read_file_rows(read, dialect, files.label(number), newline)

    kept_crs = sum(chunk.kept_crs for _, chunk in index_rows(files, writer, chunks_of))
    return {"corrections": [KEPT_CRS] if kept_crs else []}
