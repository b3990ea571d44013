"""Detects the layout of each JSON file: a row on each line, an array, or a single object."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Bytes
from stoker.errors import DataError
from stoker.formats.text.json_document import DocumentInspector, are_samples
from stoker.formats.text.json_object import JsonObject
from stoker.formats.text.json_rows import Layout
from stoker.storage.files import Files
from stoker.storage.mapped import map_open
from stoker.storage.parallel import map_in_order

_BOM = rb"(?:\xef\xbb\xbf)?"
_START = re.compile(_BOM + rb"\s*")
_ARRAY_LINES = re.compile(_BOM + rb"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*\[")
_SPANS_LINES = re.compile(rb"[^\r\n]*[^\s}][ \t]*[\r\n]")
_INDENTED = re.compile(rb'\{[ \t]*[\r\n]\s*"')
_LINE_END = re.compile(rb"[\r\n]")
_NEXT_VALUE = re.compile(rb"[ \t]*+(?:(?P<end>\s*\Z)|(?P<line>[\r\n])|,?\s*\{)")
_START_BYTES, _HEAD_BYTES = 1 << 10, 1 << 20


def find_layouts(files: Files, field: str | None, orient: str, lines: bool) -> list[Layout]:
    """Returns the layout of each file. `lines` says whether they have a JSON Lines suffix."""
    return _LayoutDetector(files, field, orient, lines).layouts()


class _LayoutDetector:
    """Detects the layouts of a dataset's files together, because one file can be ambiguous."""

    def __init__(self, files: Files, field: str | None, orient: str, lines: bool) -> None:
        self.files, self.orient = files, orient
        self.inspector = DocumentInspector(len(files), field, orient)
        self.has_options = self.inspector.has_options
        self.lines = orient == "lines" or (lines and not self.has_options)
        self.label = ""

    def layouts(self) -> list[Layout]:
        # A JSON Lines file with one row looks like a single object, so all files are classified
        # first. If any has a row on each line, the others are read that way too.
        forms = [self._classify(number, head) for number, head in enumerate(self._heads())]
        objects_are_rows = "values" in forms or self._are_samples(forms)
        layouts, single_row_files = [], []
        for number, form in enumerate(forms):
            self.label = self.files.label(number)
            if self.has_options and form not in ("object", "line", "empty"):
                raise DataError(f"{self.label} is not one JSON object. Leave out field and orient.")
            if form == "empty" or (form == "line" and self.lines):
                layout = Layout("lines")
            elif form in ("object", "line") and not objects_are_rows:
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

    def _heads(self) -> Iterator[bytes]:
        """Yields the start of each file, which may be enough for `_first_object` too."""
        files, size = self.files, _START_BYTES if self.lines else _HEAD_BYTES
        if files.expanded is None:
            return (files.read_head(number, _START_BYTES) for number in range(len(files)))
        # Each read of a compressed file starts a decoder, and maybe a download.
        return map_in_order(files, lambda number: files.read_head(number, size))

    def _are_samples(self, forms: list[str]) -> bool:
        """Returns whether the dataset has a file for each sample, judging by its first two."""
        if self.has_options or self.lines or len(forms) < 2 or {*forms} - {"object", "line"}:
            return False
        try:
            return are_samples(self._first_object(0), self._first_object(1))
        except ValueError:
            return False  # `_document_layout` reports the malformed file.

    @cached_property
    def _rows_are_arrays(self) -> bool:
        """Whether any file has an array on each line.

        If so, a file with a single array is one row, and not an array of rows.
        """
        heads = (self.files.read_head(number, 4 << 20) for number in range(len(self.files)))
        return any(map(_ARRAY_LINES.match, heads))

    def _classify(self, number: int, long_head: bytes) -> Any:
        """Classifies a file by its beginning.

        Returns "lines" for a row on each line, "array" for one array of rows, "values" for a
        sequence of top-level values (not pandas' orient of that name), "line" for a single object
        on one line, "object" for a single object on several lines, or "empty".
        """
        head = long_head[:_START_BYTES]
        start = _match_end(_START, head)
        if start == len(head):
            return "empty"
        if head[start : start + 1] == b"[":
            return "lines" if self._rows_are_arrays else "array"
        is_multiline = _SPANS_LINES.match(head, start)
        if head[start : start + 1] != b"{" or (self.lines and not is_multiline):
            return "lines"
        first = self._first_object(number, long_head if len(long_head) != _START_BYTES else None)
        following = _NEXT_VALUE.match(first.data.data, first.stop) if first.closed else None
        if following is None:
            if not first.closed and _INDENTED.match(head, start):
                label = self.files.label(number)
                raise DataError(f"{label} ends inside its JSON object. Copy the file again.")
            return "lines"
        is_multiline = _LINE_END.search(first.data.data, start, first.stop)
        if following["end"] is not None:
            return "object" if is_multiline else "line"
        if (is_multiline or following["line"] is None) and first.is_json():
            return "values"
        self.lines |= not self.has_options  # Other files of one line are then rows too.
        return "lines"

    def _first_object(self, number: int, head: bytes | None = None) -> JsonObject:
        """Returns the first object of a file, with enough of the file to see what follows it."""
        data = np.frombuffer(head or self.files.read_head(number, _HEAD_BYTES), np.uint8)
        first = JsonObject(data, _match_end(_START, data.data))
        trailing_text = first.closed and data[first.stop :].tobytes().strip(b", \t\r\n")
        if trailing_text or len(data) < _HEAD_BYTES or len(data) == self.files.size(number):
            return first
        return JsonObject(_read_whole(self.files, number), first.start)

    def _document_layout(self, number: int) -> Layout:
        if self.orient == "lines":
            return Layout("values")
        try:
            return self.inspector.layout(self._first_object(number), self.label)
        except DataError:
            raise
        except UnicodeDecodeError:
            raise DataError(f"{self.label} has keys that are not UTF-8. Pass encoding=.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.label} is not valid JSON: {error}. Fix the file.") from None


def _read_whole(files: Files, number: int) -> Bytes:
    if files.remote:
        files.size(number)  # This measures a compressed file.
        return np.frombuffer(files.read_bytes(number), np.uint8)
    with files.open(number) as file:
        return np.frombuffer(map_open(file), np.uint8)


def _match_end(pattern: re.Pattern[bytes], text: Any) -> int:
    return match.end() if (match := pattern.match(text)) else 0
