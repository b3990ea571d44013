"""Detects the layout of each JSON file: a row on each line, an array, or a single object."""

from __future__ import annotations

import re
from functools import cached_property, partial
from typing import Any

import numpy as np

from stoker.columns import Bytes
from stoker.errors import DataError
from stoker.formats.text.json_document import DocumentInspector, are_samples
from stoker.formats.text.json_object import JsonObject
from stoker.formats.text.json_rows import Layout
from stoker.formats.text.pieces import read_start
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter
from stoker.storage.mapped import map_open
from stoker.storage.scans import Piece, Result, scan_pieces

_BOM = rb"(?:\xef\xbb\xbf)?"
_START = re.compile(_BOM + rb"\s*")
_ARRAY_LINES = re.compile(_BOM + rb"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*\[")
_SPANS_LINES = re.compile(rb"[^\r\n]*[^\s}][ \t]*[\r\n]")
_INDENTED = re.compile(rb'\{[ \t]*[\r\n]\s*"')
_LINE_END = re.compile(rb"[\r\n]")
_NEXT_VALUE = re.compile(rb"[ \t]*+(?:(?P<end>\s*\Z)|(?P<line>[\r\n])|,?\s*\{)")
_START_BYTES, _HEAD_BYTES = 1 << 10, 1 << 20


def find_layouts(
    files: Files, writer: IndexWriter, field: str | None, orient: str, lines: bool
) -> list[Layout]:
    """Returns the layout of each file. `lines` says whether they have a JSON Lines suffix."""
    return _LayoutDetector(files, field, orient, lines).layouts(writer)


class _LayoutDetector:
    """Detects the layouts of a dataset's files together, because one file can be ambiguous."""

    def __init__(self, files: Files, field: str | None, orient: str, lines: bool) -> None:
        self.files, self.orient = files, orient
        self.inspector = DocumentInspector(len(files), field, orient)
        self.has_options = self.inspector.has_options
        self.lines = orient == "lines" or (lines and not self.has_options)
        self.label = ""

    def layouts(self, writer: IndexWriter) -> list[Layout]:
        # A JSON Lines file with one row looks like a single object, so all files are classified
        # first. If any has a row on each line, the others are read that way too.
        scan, pieces = partial(_scan_start, lines=self.lines), [*map(Piece, range(len(self.files)))]
        starts = scan_pieces(
            self.files, writer, scan, self.lines, pieces, only_metadata=True, is_last=False
        )
        forms = [self._classify(**start) for start in starts]
        objects_are_rows = "values" in forms or self._are_samples(forms)
        layouts, single_row_files, by_line = [], [], Layout("lines")
        for number, form in enumerate(forms):
            if self.has_options and form not in ("object", "line", "empty"):
                label = self.files.label(number)
                raise DataError(f"{label} is not one JSON object. Leave out field and orient.")
            if form in ("empty", "lines") or (form == "line" and self.lines):
                layout = by_line
            elif form in ("object", "line") and not objects_are_rows:
                self.label = self.files.label(number)
                layout = self._document_layout(number)
                single_row_files += [self.label] * (layout.form == "values")
            else:
                layout = Layout("values" if form in ("object", "line") else form)
            layouts.append(layout)
        has_tables = any(layout.form not in ("lines", "values") for layout in layouts)
        if single_row_files and (has_tables or "lines" in forms) and self.orient != "lines":
            raise DataError(
                f"{single_row_files[0]} is one object, while other files hold many rows. "
                'Leave it out with a pattern, or pass orient="lines" if it is a row.'
            )
        return layouts

    def _are_samples(self, forms: list[str]) -> bool:
        """Returns whether the dataset has a file for each sample, judging by its first two."""
        if self.has_options or self.lines or len(forms) < 2 or {*forms} - {"object", "line"}:
            return False
        try:
            return are_samples(_first_object(self.files, 0), _first_object(self.files, 1))
        except ValueError:
            return False  # `_document_layout` reports the malformed file.

    @cached_property
    def _rows_are_arrays(self) -> bool:
        """Whether any file has an array on each line.

        If so, a file with a single array is one row, and not an array of rows.
        """
        heads = (self.files.read_head(number, 4 << 20) for number in range(len(self.files)))
        return any(map(_ARRAY_LINES.match, heads))

    def _classify(self, form: str, is_multiline: bool = True, has_more_rows: bool = False) -> Any:
        """Returns a file's form, given the result of `_scan_start` and the files before it."""
        if form == "array" and self._rows_are_arrays:
            return "lines"
        if self.lines and not is_multiline:
            return "lines"
        # Other files of one line are then rows too.
        self.lines |= has_more_rows and not self.has_options
        return form

    def _document_layout(self, number: int) -> Layout:
        if self.orient == "lines":
            return Layout("values")
        try:
            return self.inspector.layout(_first_object(self.files, number), self.label)
        except DataError:
            raise
        except UnicodeDecodeError:
            raise DataError(f"{self.label} has keys that are not UTF-8. Pass encoding=.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.label} is not valid JSON: {error}. Fix the file.") from None


def _scan_start(files: Files, piece: Piece, lines: bool) -> Result:
    """Classifies a file by its beginning. `lines` says that JSON Lines are expected.

    The form is "lines" for a row on each line, "array" for one array of rows, "values" for a
    sequence of top-level values (not pandas' orient of that name), "line" for a single object on
    one line, "object" for a single object on several lines, or "empty".
    """
    # Each read of a compressed file starts a decoder, and maybe a download, so only one is made.
    is_long = files.expanded is not None and not lines
    long_head = read_start(files, number := piece.number, _HEAD_BYTES if is_long else _START_BYTES)
    head = long_head[:_START_BYTES]
    start = _match_end(_START, head)
    if (first_byte := head[start : start + 1]) != b"{":
        return {"form": {b"": "empty", b"[": "array"}.get(first_byte, "lines")}
    result = {"form": "lines", "is_multiline": bool(_SPANS_LINES.match(head, start))}
    if lines and not result["is_multiline"]:
        return result
    first = _first_object(files, number, long_head if is_long else None)
    following = _NEXT_VALUE.match(first.data.data, first.stop) if first.closed else None
    if following is None:
        if not first.closed and _INDENTED.match(head, start):
            label = files.label(number)
            raise DataError(f"{label} ends inside its JSON object. Copy the file again.")
        return result
    has_line_end = _LINE_END.search(first.data.data, start, first.stop)
    if following["end"] is not None:
        return result | {"form": "object" if has_line_end else "line"}
    if (has_line_end or following["line"] is None) and first.is_json():
        return result | {"form": "values"}
    return result | {"has_more_rows": True}


def _first_object(files: Files, number: int, head: bytes | None = None) -> JsonObject:
    """Returns the first object of a file, with enough of the file to see what follows it."""
    data = np.frombuffer(head or files.read_head(number, _HEAD_BYTES), np.uint8)
    first = JsonObject(data, _match_end(_START, data.data))
    trailing_text = first.closed and data[first.stop :].tobytes().strip(b", \t\r\n")
    if trailing_text or len(data) < _HEAD_BYTES or len(data) == files.size(number):
        return first
    return JsonObject(_read_whole(files, number), first.start)


def _read_whole(files: Files, number: int) -> Bytes:
    if files.remote:
        files.size(number)  # This measures a compressed file.
        return np.frombuffer(files.read_bytes(number), np.uint8)
    with files.open(number) as file:
        return np.frombuffer(map_open(file), np.uint8)


def _match_end(pattern: re.Pattern[bytes], text: Any) -> int:
    return match.end() if (match := pattern.match(text)) else 0
