"""Where the rows of a JSON file are: on its lines, in an array, or in a table in one object."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, take
from stoker.errors import DataError
from stoker.formats.text.indexed import read_head
from stoker.storage.files import Files
from stoker.storage.mapped import map_file

_BOM = rb"(?:\xef\xbb\xbf)?"
_START = re.compile(_BOM + rb"\s*")
_ARRAY_LINES = re.compile(_BOM + rb"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*\[")
_SPANS_LINES = re.compile(rb"[^\r\n]*[^\s}][ \t]*[\r\n]")
_INDENTED = re.compile(rb'\{[ \t]*[\r\n]\s*"')
_LINE_END = re.compile(rb"[\r\n]")
_NEXT_VALUE = re.compile(rb"[ \t]*+(?:(?P<end>\s*\Z)|(?P<line>[\r\n])|,?\s*\{)")
_HOLDS_OBJECTS = re.compile(rb'\[(?:\s*null\s*,)*\s*\{|\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_USUAL_KEYS = ("data", "rows", "records", "examples", "instances")
_SPLIT_KEYS = ({"columns", "data"}, {"columns", "index", "data"})
_HEAD = 1 << 20
_MOST_KEYS = 256  # A lone object with more is a mapping, not a row.
_MOST_LEVELS = 3  # How deep the search for rows goes.


@dataclass(frozen=True)
class Layout:
    """How to find a file's rows in the bytes from `start` to `stop`.

    "lines" and "values" have a row for each line and for each value, and "array" for each item.
    The other forms are the tables that pandas calls by these names.
    """

    form: Literal["lines", "values", "array", "columns", "index", "split"]
    start: int = 0
    stop: int | None = None


class _Object:
    """The members of an object in a file, found without parsing their values."""

    def __init__(self, data: Bytes, start: int) -> None:
        (starts, lengths, _, used, _, _), closed = _native.split_json_values(data[start + 1 :])
        self.data, self.start, self.stop, self.closed = data, start, start + 1 + used, closed
        self._parts = Blobs(data, starts + start + 1, lengths)

    @cached_property
    def members(self) -> dict[str, tuple[int, int]]:
        """Where each key's value starts and stops. Raises `ValueError` if a key is no string."""
        keys = json.loads(b"[%b]" % b",".join(take(self._parts, np.arange(0, len(self._parts), 2))))
        if not all(isinstance(key, str) for key in keys):
            raise ValueError("a key in double quotes was expected")
        starts = self._parts.starts[1::2]
        spans = zip(starts.tolist(), (starts + self._parts.lengths[1::2]).tolist(), strict=True)
        return dict(zip(keys, spans, strict=True))

    def text(self, key: str) -> memoryview:
        return self.data[slice(*self.members[key])].data

    def bracket(self, key: str) -> str:
        return chr(self.data[self.members[key][0]])

    def child(self, key: str) -> _Object:
        return _Object(self.data, self.members[key][0])

    def count(self, key: str) -> int:
        """The number of items or members in the value of a key."""
        inside = self.data[self.members[key][0] + 1 :]
        return len(_native.split_json_values(inside)[0][0]) // (1 + (self.bracket(key) == "{"))

    def is_json(self) -> bool:
        span = np.array([self.start]), np.array([self.stop - self.start])
        return not _native.JsonShape().add(Blobs(self.data, *span))


def find_layouts(files: Files, field: str | None, orient: str, lines: bool) -> list[Layout]:
    """The layout of each file. `lines` says that their names call them JSON Lines."""
    return _Finder(files, field, orient, lines).layouts()


class _Finder:
    def __init__(self, files: Files, field: str | None, orient: str, lines: bool) -> None:
        self.files, self.field, self.orient = files, field, orient
        self.told = field is not None or orient not in ("infer", "lines")
        self.lines = orient == "lines" or (lines and not self.told)
        self.beside_rows: Any = None  # What the first file holds apart from its rows.
        self.label = ""

    def layouts(self) -> list[Layout]:
        # A file of one line looks like a document. Any file with more lines shows that it is not.
        forms = [*map(self._outline, range(len(self.files)))]
        found, single, in_turn = [], [], "values" in forms
        for number, form in enumerate(forms):
            self.label = self.files.label(number)
            if self.told and form not in ("object", "line", "empty"):
                raise DataError(f"{self.label} is not one JSON object. Leave out field and orient.")
            if form == "empty" or (form == "line" and self.lines):
                layout = Layout("lines")
            elif form in ("object", "line") and not in_turn:
                layout = self._document(number)
                single += [self.label] * (layout.form == "values")
            else:
                layout = Layout("values" if form in ("object", "line") else form)
            found.append(layout)
        tables = any(layout.form not in ("lines", "values") for layout in found)
        if single and (tables or "lines" in forms) and self.orient != "lines":
            raise DataError(
                f"{single[0]} is one object, while other files hold many rows. Leave it out with "
                'a pattern, or pass orient="lines" if it is a row.'
            )
        return found

    @cached_property
    def _rows_are_arrays(self) -> bool:
        """All files decide this, since a file of one such row looks like one array of rows."""
        heads = (read_head(self.files, number, 4 << 20) for number in range(len(self.files)))
        return any(map(_ARRAY_LINES.match, heads))

    def _outline(self, number: int) -> Any:
        """A form of `Layout`, "empty", or for one object "line" or, on several lines, "object"."""
        head = read_head(self.files, number, 1 << 10)
        start = _end(_START, head)
        if start == len(head):
            return "empty"
        if head[start : start + 1] == b"[":
            return "lines" if self._rows_are_arrays else "array"
        spans = _SPANS_LINES.match(head, start)
        if head[start : start + 1] != b"{" or (self.lines and not spans):
            return "lines"
        first = self._first(number)
        after = _NEXT_VALUE.match(first.data.data, first.stop) if first.closed else None
        if after is None:
            if not first.closed and _INDENTED.match(head, start):
                label = self.files.label(number)
                raise DataError(f"{label} ends inside its JSON object. Copy the file again.")
            return "lines"
        spans = _LINE_END.search(first.data.data, start, first.stop)
        if after["end"] is not None:
            return "object" if spans else "line"
        if (spans or after["line"] is None) and first.is_json():
            return "values"
        self.lines |= not self.told
        return "lines"

    def _first(self, number: int) -> _Object:
        """The object that a file starts with, in as much of the file as shows what follows it."""
        data = np.frombuffer(read_head(self.files, number, _HEAD), np.uint8)
        first = _Object(data, _end(_START, data.data))
        followed = first.closed and data[first.stop :].tobytes().strip(b", \t\r\n")
        if followed or len(data) == self.files.sizes[number]:
            return first
        return _Object(_content(self.files, number), first.start)

    def _document(self, number: int) -> Layout:
        if self.orient == "lines":
            return Layout("values")
        try:
            top = self._first(number)
            layout = self._told(top) if self.told else self._inferred(top)
        except DataError:
            raise
        except UnicodeDecodeError:
            raise DataError(f"{self.label} has keys that are not UTF-8. Pass encoding=.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.label} is not valid JSON: {error}. Mend the file.") from None
        return layout or Layout("values")

    def _told(self, top: _Object) -> Layout:
        rest = self.field
        while rest is not None:
            key, rest = (rest, None) if rest in top.members else (*rest.split(".", 1), None)[:2]
            if key not in top.members or top.bracket(key) not in ("[{" if rest is None else "{"):
                raise DataError(
                    f"{self.label} has no array or object under field={self.field!r}. The keys "
                    f"are {_listed(top.members)}."
                )
            if top.bracket(key) == "[":
                return Layout("array", *top.members[key])
            top = top.child(key)
        form: Any = self.orient if self.orient != "infer" else self._table(top) or "index"
        return Layout(form, top.start, top.stop)

    def _inferred(self, top: _Object) -> Layout | None:
        """None if the object is itself a row."""
        several = len(self.files) > 1
        if form := self._table(top):
            return Layout(form, top.start, top.stop)
        found = [*_lists_of_rows(top, "", _MOST_LEVELS)]
        if plain := not found:
            arrays = [key for key in top.members if top.bracket(key) == "["]
            found = [(key, top, key) for key in arrays if key in _USUAL_KEYS or not several]
        if not found:
            if len(top.members) > _MOST_KEYS and not several:
                self._refuse('Pass orient="index" if each of its keys names a row')
            return None
        path, holder, key = found[0]
        arrays = [other for other in holder.members if holder.bracket(other) == "["]
        longest = max((holder.count(other) for other in arrays if other != key), default=-1)
        clear = len(found) == 1 and (longest < 0 or holder.count(key) > longest)
        clear &= not plain or key in _USUAL_KEYS or len(top.members) == 1
        if clear and several:
            # Each file may as well be one sample. Then they differ in more than this array.
            beside = {name: top.text(name).tobytes() for name in top.members if name != key}
            self.beside_rows = beside if self.beside_rows is None else self.beside_rows
            clear = path in _USUAL_KEYS and beside == self.beside_rows
        if not clear or holder.bracket(key) != "[":
            keys = dict.fromkeys([*(one[0] for one in found), *(arrays if holder is top else [])])
            self._refuse(f"Pass field= with the key that holds the rows: {_listed(keys)}")
        return Layout("array", *holder.members[key])

    def _table(self, top: _Object) -> Any:
        """The orient of an object that is a table, else None."""
        keys = top.members.keys()
        brackets = set(map(top.bracket, keys))
        # Among several files, only the marks that pandas leaves tell a table from a sample.
        alone = len(self.files) == 1 or self.told
        if brackets == {"["} and keys in _SPLIT_KEYS:
            return "split"
        if brackets == {"["} and len(keys) > 1:
            of_objects = sum(bool(_HOLDS_OBJECTS.match(top.text(key))) for key in keys)
            if of_objects > 1 or len(set(map(top.count, keys))) > 1:
                return None
            return "columns" if alone else self._refuse('Pass orient="columns" if it is a table')
        numbered = bool(keys) and are_numbers(keys)
        if brackets != {"{"}:
            return "index" if numbered else None
        labels = top.child(next(iter(keys))).members.keys()
        inner_numbered = bool(labels) and are_numbers(labels)
        if numbered != inner_numbered:
            return "index" if numbered else "columns"
        if not numbered and (len(keys) == 1 or not alone):
            return None
        parts = [json.loads(top.text(key).tobytes()) for key in keys]
        if any(part.keys() != labels for part in parts):
            return "index" if set(labels).intersection(*parts) else None
        # The values of a column are of one type, and the values of a row seldom are.
        by_column = all(_one_type(part.values()) for part in parts)
        if by_column != all(_one_type(part[label] for part in parts) for label in labels):
            return "columns" if by_column else "index"
        self._refuse(
            'If it is a table, as pandas writes one, pass orient="columns" if its keys '
            f'({_listed(keys)}) are columns, or orient="index" if they are rows'
        )

    def _refuse(self, remedy: str) -> NoReturn:
        raise DataError(
            f"{self.label} is one JSON object, and it is unclear where its rows are. {remedy}. "
            'Pass orient="lines" if the whole object is one row.'
        )


def _lists_of_rows(holder: _Object, path: str, levels: int) -> Iterator[tuple[str, _Object, str]]:
    """The members that hold objects, at the topmost level that has any: path, holder and key."""
    keys = [key for key in holder.members if _HOLDS_OBJECTS.match(holder.text(key))]
    if any(holder.bracket(key) == "[" for key in keys):
        most = (
            max(holder.count(key) for key in keys if holder.bracket(key) == "[") if keys[1:] else 0
        )
        for key in keys:
            if holder.bracket(key) == "[" or holder.count(key) > most:
                yield path + key, holder, key
    elif levels > 1:
        for key in holder.members:
            if holder.bracket(key) == "{":
                yield from _lists_of_rows(holder.child(key), f"{path}{key}.", levels - 1)


def _content(files: Files, number: int) -> Bytes:
    remote = files.store.remote
    data = files.read_bytes(number) if remote else map_file(Path(files.local_path(number)))
    return np.frombuffer(data, np.uint8)


def are_numbers(keys: Any) -> bool:
    return all(map(_WHOLE_NUMBER.fullmatch, keys))


def _one_type(values: Any) -> bool:
    return (
        len({float if type(value) is int else type(value) for value in values} - {type(None)}) < 2
    )


def _end(pattern: re.Pattern[bytes], text: Any) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def _listed(keys: Any) -> str:
    names = list(keys)
    return ", ".join([*(f"{name!r:.60}" for name in names[:12]), *["..."] * (len(names) > 12)])
