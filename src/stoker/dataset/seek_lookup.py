"""Finds the JPEG seek index of a source. The `seek` module builds it."""

from __future__ import annotations

from typing import Any

from stoker.features.image.seek import VERSION, SeekIndex
from stoker.formats.base import Source
from stoker.storage.index import find_index

INDEX_KIND = "jpeg-seek"


def index_options(source: Source) -> dict[str, Any]:
    """Returns options that distinguish the indexes of sources that read the same files."""
    return {"rows": len(source)}


class LazySeekIndex:
    """A callable that returns a source's seek index, or None if it has none.

    The index is looked up on the first call, which happens when an image is first decoded.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._index: SeekIndex | None = None
        self._is_set = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LazySeekIndex, (self._source,)

    def __call__(self) -> SeekIndex | None:
        if not self._is_set:
            self.set(self._find())
        return self._index

    def set(self, index: SeekIndex | None) -> None:
        self._index = index
        self._is_set = True

    def _find(self) -> SeekIndex | None:
        if (files := self._source.files) is None:
            return None
        if (file := find_index(INDEX_KIND, VERSION, files, index_options(self._source))) is None:
            return None
        # The decoder checks each record against its JPEG file, so checksums are not needed here.
        keys, places, words = map(file.unchecked, ("keys", "places", "words"))
        return SeekIndex(keys, places, words)
