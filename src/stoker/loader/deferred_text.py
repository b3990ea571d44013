"""Puts off making a batch's `str` objects until the batch is handed out.

Making them needs the GIL on any thread. On the consumer's thread it takes half as long, because
each batch reuses the memory of the previous one, which is still in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stoker import _native
from stoker.columns import Blobs, Column, Selection, take
from stoker.dataset.node import View
from stoker.dataset.request import Request, Table
from stoker.features.base import Context, Feature, Kind
from stoker.features.text import Text


@dataclass(slots=True, eq=False)
class _ValidText:
    """A column of text that is known to be UTF-8."""

    blobs: Blobs

    def __len__(self) -> int:
        return len(self.blobs)

    def __getitem__(self, rows: Selection) -> _ValidText:
        return _ValidText(take(self.blobs, rows))

    def __iter__(self) -> Iterator[Any]:
        return iter(_native.to_strings(self.blobs))

    def __sizeof__(self) -> int:
        return int(self.blobs.lengths.sum()) + 16 * len(self)


@dataclass(frozen=True)
class _CheckedText(Feature):
    """Only checks the text, unless a value is bad."""

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        # Text that is a small part of its buffer, such as a tar's captions, would keep it alive.
        fills_buffer = isinstance(column, Blobs) and 2 * column.lengths.sum() > len(column.data)
        if fills_buffer and _native.is_utf8(column):
            return _ValidText(column)
        return Text().decode(column, context)

    def batch(self, column: Column) -> Any:
        return column if isinstance(column, _ValidText) else self.rows(column)


class DeferText(View):
    """Leaves the child's text fields in a form that `finish_text` completes."""

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch(request)
        names = [name for name in table.encoded if type(table.features[name]) is Text]
        table.features = table.features | dict.fromkeys(names, _CheckedText())
        return table

    def config(self) -> dict[str, Any]:
        return self.child.config()


def finish_text(values: dict[str, Any]) -> None:
    """Replaces each deferred field of a batch with its list of `str`."""
    for name, value in values.items():
        if type(value) is _ValidText:
            values[name] = _native.to_strings(value.blobs)
