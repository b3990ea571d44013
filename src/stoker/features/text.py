"""Features for values that are stored as text."""

import json
from dataclasses import dataclass

from stoker import _native
from stoker.columns import Blobs, Column
from stoker.features.base import Context, Feature, Kind

_NOT_UTF8 = (
    "not UTF-8 text. Open a CSV, JSON or text file with its encoding=, or decode the field with "
    "stoker.Raw() for the bytes"
)


@dataclass(frozen=True)
class Text(Feature):
    """Decodes UTF-8 bytes to `str`. A value that is not UTF-8 is a bad sample.

    Example:
        >>> stoker.open({"word": [b"cat", b"dog"]}).decode(word=stoker.Text())["word"]
        ['cat', 'dog']
    """

    def decode(self, column: Column, context: Context) -> Column:
        return _native.to_strings(Blobs.of(column), lambda index: context.reject(index, _NOT_UTF8))


@dataclass(frozen=True)
class Name(Feature):
    """A file name. Bytes that are not UTF-8 become surrogates, as with `os.fsdecode`."""

    def decode(self, column: Column, context: Context) -> Column:
        names = _native.to_strings(column)
        return (
            [name.decode(errors="surrogateescape") for name in column] if None in names else names
        )


@dataclass(frozen=True)
class Integer(Feature):
    """Decodes an integer that is written in decimal digits to int64."""

    def decode(self, column: Column, context: Context) -> Column:
        texts = Blobs.of(column)
        numbers, invalid_indices = _native.to_integers(texts)
        for index in invalid_indices:
            context.reject(
                index, f"{texts[index][:40]!r} is not an integer. Decode it with stoker.Text()"
            )
        return numbers


@dataclass(frozen=True)
class Json(Feature):
    """A JSON document, which stays plain Python objects under every tensor format."""

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        return context.parse_each(column, json.loads)
