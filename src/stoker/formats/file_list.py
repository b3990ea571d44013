"""Lists in which each line is a path and perhaps a label, as for Kinetics, ImageNet or VOC."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Feature
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.formats.base import Reading
from stoker.formats.text.dialect import MAX_LINE_LENGTH
from stoker.formats.text.lines import LineSource, open_lines
from stoker.formats.wrapping import SourceWrapper
from stoker.storage.files import Files

# Names and types are inferred from this many lines, which are spread over the files.
_SAMPLED_LINES = 256
_PATH_AND_MORE = re.compile(rb"\.\w{2,4}\s+\S+$|\s-?\d+$")


def open_list(
    files: Files,
    *,
    names: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> ListSource:
    """Opens lists of files. The options are described in docs/guides/manifests.md."""
    lines = open_lines(
        files,
        skip_blank_lines=True,
        max_line_length=max_line_length,
        encoding=encoding,
        compression=compression,
    )
    rows = np.linspace(0, len(lines) - 1, min(len(lines), _SAMPLED_LINES)).astype(np.int64)
    sample = lines.read_rows(rows)
    if names is None:
        labelled = sum(bool(_PATH_AND_MORE.search(line.strip())) for line in sample)
        names = ["path", "label"] if 2 * labelled > len(sample) else ["path"]
    names = [names] if isinstance(names, str) else [*map(str, names)]
    if not names or len(set(names)) < len(names):
        raise OptionError(f"names must be one or more different names, not {names!r}.")
    words, is_complete = _split(sample, len(names))
    dtypes = {
        name: _inferred_type(take(column, np.flatnonzero(is_complete))) if number else "string"
        for number, (name, column) in enumerate(zip(names, words, strict=True))
    }
    for name, given in (types or {}).items():
        if name not in dtypes:
            raise FieldError(unknown_message("column", name, dtypes))
        dtypes[name] = _checked_type(given)
    return ListSource(lines, dtypes)


def _split(lines: Blobs, count: int) -> tuple[list[Blobs], Any]:
    """Returns a column for each field, and a mask of the lines that have them all."""
    starts, lengths = (part.reshape(-1, count).T for part in _native.split_words(lines, count))
    fields = [
        Blobs(lines.data, lines.starts + start, np.maximum(length, 0))
        for start, length in zip(starts, lengths, strict=True)
    ]
    return fields, lengths[0] >= 0


def _inferred_type(words: Blobs) -> str:
    """Returns the narrowest type of most of the words, so that a stray one is a bad sample."""
    if 2 * sum(bool(re.fullmatch(rb"-?\d[\d.]*(e-?\d+)?", word)) for word in words) <= len(words):
        return "string"
    return "float64" if any(re.fullmatch(rb"-?\d+[.e][\de-]+", w) for w in words) else "int64"


def _checked_type(given: Any) -> str:
    for dtype, spellings in {
        "string": (str, "str", "string", "text"),
        "int64": (int, "int", "int64"),
        "float64": (float, "float", "float64"),
    }.items():
        if given in spellings:
            return dtype
    raise OptionError(f'A column of a list is "string", "int64" or "float64", not {given!r}.')


class ListSource(SourceWrapper):
    """Splits lines at white space, from the right, so that the first field may hold spaces."""

    def __init__(self, lines: LineSource, dtypes: Mapping[str, str]) -> None:
        super().__init__(lines)
        self._dtypes = dtypes
        self._columns = {name: number for number, name in enumerate(dtypes)}
        self._count = len(dtypes)
        self.features: dict[str, Feature] = {
            name: Text() if dtype == "string" else Value(dtype) for name, dtype in dtypes.items()
        }

    def is_added(self, field: str) -> bool:
        return True

    def inner_fields(self, fields: Sequence[str]) -> list[str]:
        return ["text"]

    def with_text(self, field: str, column: str) -> ListSource:
        source = self._over(self.inner, [])
        source._dtypes = {**self._dtypes, field: "string"}
        source._columns = {**self._columns, field: self._columns[column]}
        source.features = {**self.features, field: Text()}
        return source

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        words, is_complete = _split(self.inner.read(rows, ["text"], reading)["text"], self._count)
        for index in np.flatnonzero(~is_complete).tolist():
            reading.reject(index, f"it has fewer than {self._count} fields. Correct it, or names=")
        return {name: self._parse(name, words[self._columns[name]], reading) for name in fields}

    def _parse(self, name: str, words: Blobs, reading: Reading) -> Column:
        if (dtype := self._dtypes[name]) == "string":
            return words
        if dtype == "int64":
            numbers, bad = _native.to_integers(words)
        else:
            numbers = np.array([*map(_to_float, words)], np.float64)
            bad = np.flatnonzero(np.isnan(numbers)).tolist()
        for index in bad:
            word = words[index][:60].decode(errors="replace")
            reason = f'{word!r} is not of type {dtype}. Correct it, or pass types={{"{name}": ...}}'
            reading.reject(index, reason, name)
        return numbers


def _to_float(word: bytes) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan
