"""Builds the index of JSON files, which finds the rows and infers their type from all of them.

The index is the same as for other text files. If any file is a table in a single object, the index
also has the array `text`, which holds every row as JSON. The row offsets then refer to that array
instead of the files.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import _native
from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import RowList, RowScan, index_rows
from stoker.formats.text.json_layout import find_layouts
from stoker.formats.text.json_rows import TABLES, chunks_in
from stoker.formats.text.line_ends import LineEnds
from stoker.formats.text.pieces import PieceReader, pieces_of
from stoker.formats.text.rows import Chunk
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index
from stoker.storage.scans import Piece, Result

_INDEX_VERSION = 5


def open_json_index(files: Files, **options: Any) -> Index:
    """The options are those of `_build`."""
    return open_index("jsonl", _INDEX_VERSION, files, _build, options, by_shard=True)


def explain(row: bytes, offset: int, reason: str) -> str:
    excerpt = row[max(offset - 20, 0) : offset + 20].decode(errors="replace").strip()
    return (
        f"bad JSON at column {offset + 1}, near {excerpt!r}: {reason}. Each row must be one value"
    )


class _JsonScan(RowScan):
    """The `detail` of a piece is its file's layout, or None if each line is a row."""

    def __init__(self, dialect: Dialect, copied: bool) -> None:
        super().__init__(dialect, None)
        self._copied = copied

    def settings(self) -> Any:
        return self.dialect

    def _chunks(self, reader: PieceReader) -> Iterator[Chunk]:
        if (layout := reader.piece.detail) is None:
            yield from reader.chunks(self.dialect)
            return
        with reader.files.open(reader.piece.number) as file:
            yield from chunks_in(
                layout, file.read, self.dialect, reader.label, reader.place.first_row
            )

    def inspect(self, reader: PieceReader, line_ends: LineEnds, rows: RowList) -> Result:
        shape, bad_count, first_bad = _native.JsonShape(), 0, None
        texts, text_size = [np.empty(0, np.uint8)], 0
        for chunk in self._chunks(reader):
            if (errors := shape.add(chunk.rows)) and not bad_count:
                row, offset, reason = errors[0]
                reason = explain(chunk.rows[row], offset, reason)
                first_bad = rows.count + row, reason, int(chunk.lines[row])
            bad_count += len(errors)
            rows.add(replace(chunk, offset=text_size) if self._copied else chunk)
            if self._copied:
                texts.append(chunk.rows.data)
                text_size += len(chunk.rows.data)
        result = {"shape": shape.state(), "bad": bad_count, "first_bad": first_bad}
        return result | {"text": np.concatenate(texts)} if self._copied else result


def _build(
    files: Files,
    writer: IndexWriter,
    max_line_length: int,
    field: str | None,
    orient: str,
    lines: bool,
) -> dict[str, Any]:
    layouts = find_layouts(files, writer, field, orient, lines)
    copied = any(layout.form in TABLES for layout in layouts)
    pieces: list[Piece] = []
    for number, layout in enumerate(layouts):
        is_plain = layout.form == "lines" and not copied
        pieces += pieces_of(files, number) if is_plain else [Piece(number, detail=layout)]
    scan = _JsonScan(Dialect.of_lines(True, max_line_length), copied)
    shape, bad_count, first_bad = _native.JsonShape(), 0, None
    for first_row, scanned in index_rows(files, writer, scan, pieces, copied):
        shape.merge((result := scanned.result)["shape"])
        if result["bad"] and not bad_count:
            row, reason, line = result["first_bad"]
            first_bad = first_row + row, reason
            location = f"{files.label(scanned.piece.number)}, line {line + scanned.line_shift}"
        bad_count += result["bad"]
    try:
        json_type, object_count, other_count = shape.result()
    except UnicodeDecodeError:
        raise DataError(f"{files.label(0)} has keys that are not UTF-8. Pass encoding=.") from None
    if first_bad and bad_count > object_count + other_count:
        raise DataError(
            f"{location}: {first_bad[1]}. Most rows are like this. Check that the file is "
            "JSON and is complete."
        )
    if not object_count + other_count:
        raise DataError(f"{files.label(0)} is empty: it has no JSON values.")
    if object_count and not isinstance(json_type, dict):
        raise DataError(
            f"The objects in {files.label(0)} have no keys, or exceed the limit of 16,384 "
            "different ones. Put such a mapping under one key."
        )
    return {
        "type": json_type,
        "bad": bad_count,
        "first_bad": first_bad,
        "copied": copied,
        "items": any(layout.form not in ("lines", "values") for layout in layouts),
        "nested": any(layout.stop is not None for layout in layouts),
    }
