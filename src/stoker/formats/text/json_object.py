"""Finds the members of a JSON object without parsing their values."""

from __future__ import annotations

import json
from functools import cached_property

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, take


class JsonObject:
    """An object within the bytes of a file, from `start` to `stop`.

    `closed` is false if the data ends before the object does.
    """

    def __init__(self, data: Bytes, start: int) -> None:
        (starts, lengths, _, used, _, _), closed = _native.split_json_values(data[start + 1 :])
        self.data, self.start, self.stop, self.closed = data, start, start + 1 + used, closed
        self._parts = Blobs(data, starts + start + 1, lengths)  # Keys and values alternate.

    @cached_property
    def members(self) -> dict[str, tuple[int, int]]:
        """The byte range of each key's value. Raises `ValueError` if a key is not a string."""
        keys = json.loads(b"[%b]" % b",".join(take(self._parts, np.arange(0, len(self._parts), 2))))
        if not all(isinstance(key, str) for key in keys):
            raise ValueError("a key in double quotes was expected")
        starts = self._parts.starts[1::2]
        spans = zip(starts.tolist(), (starts + self._parts.lengths[1::2]).tolist(), strict=True)
        return dict(zip(keys, spans, strict=True))

    def text(self, key: str) -> memoryview:
        return self.data[slice(*self.members[key])].data

    def bracket(self, key: str) -> str:
        """Returns the first character of a key's value: "[" for an array and "{" for an object."""
        return chr(self.data[self.members[key][0]])

    def child(self, key: str) -> JsonObject:
        return JsonObject(self.data, self.members[key][0])

    def count(self, key: str) -> int:
        """Returns the number of items or members in a key's value."""
        inside = self.data[self.members[key][0] + 1 :]
        return len(_native.split_json_values(inside)[0][0]) // (1 + (self.bracket(key) == "{"))

    def is_json(self) -> bool:
        """Returns whether the object is valid JSON."""
        span = np.array([self.start]), np.array([self.stop - self.start])
        return not _native.JsonShape().add(Blobs(self.data, *span))
