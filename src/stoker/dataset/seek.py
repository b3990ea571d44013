"""Builds, stores and finds the JPEG seek index of a source."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, offsets_of, take
from stoker.dataset.node import Node
from stoker.dataset.scan import scan
from stoker.errors import OptionError
from stoker.features.base import Feature, pictures
from stoker.features.image.seek import LENGTH_BITS, VERSION, SeekIndex, Words
from stoker.formats.base import Source
from stoker.storage.cache import progress
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, find_index, open_index
from stoker.storage.index_file import IndexFile

if TYPE_CHECKING:
    from stoker.dataset.ops.leaf import Leaf

_KIND = "jpeg-seek"
_ARRAYS = ("keys", "places", "words")
# Reading is sequential, and a few threads keep up with it.
_MOST_THREADS = 8


class Seek:
    """A source's seek index, which is looked for when a picture is first decoded."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._found: list[SeekIndex | None] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Seek, (self._source,)

    def __call__(self) -> SeekIndex | None:
        if not self._found:
            self._found = [_arrays(self._stored())]
        return self._found[0]

    def build(self, leaf: Leaf, fields: Mapping[str, Feature]) -> None:
        """Makes sure of a sound index of these fields. Without files, it stays in memory."""
        files = self._source.files
        if files is None:
            parts: dict[str, list[Words]] = {name: [] for name in _ARRAYS}
            _collect(leaf, fields, lambda name, values: parts[name].append(values))
            keys, places, words = map(np.concatenate, parts.values())
            self._found = [SeekIndex(keys, places, words)]
            return
        build, fit = partial(_write, leaf, fields), partial(_serves, fields)
        index = open_index(_KIND, VERSION, files, build, self._options(), fit=fit)
        self._found = [SeekIndex(index["keys"], index["places"], index["words"])]

    def _stored(self) -> IndexFile | None:
        files = self._source.files
        return None if files is None else find_index(_KIND, VERSION, files, self._options())

    def _options(self) -> dict[str, Any]:
        """Tells apart sources that are made from the same files."""
        return {"rows": len(self._source)}


def build_seek_indexes(node: Node) -> None:
    """Indexes the image fields of every source under `node`, all their rows included."""
    sources = [(leaf, fields) for leaf in _leaves(node) if (fields := _image_fields(leaf))]
    if not sources:
        raise OptionError(
            "This dataset has no image field to index. If a field holds JPEG bytes, say so "
            "first: data.decode(field=stoker.Image())."
        )
    for leaf, fields in sources:
        leaf.seek.build(leaf, fields)


def _leaves(node: Any) -> Iterator[Leaf]:
    if isinstance(getattr(node, "seek", None), Seek):
        yield node
    for child in node.children:
        yield from _leaves(child)


def _image_fields(leaf: Leaf) -> dict[str, Feature]:
    """The fields that may hold pictures, as they are declared or as they are decoded."""
    features = [*leaf.source.features.items(), *leaf.features.items()]
    return {name: f for name, f in features if type(f).pictures is not Feature.pictures}


def _collect(
    leaf: Leaf, fields: Mapping[str, Feature], append: Callable[[str, Words], object]
) -> None:
    """Passes each array to `append`, in pieces. Bad rows are left for whoever reads them."""
    nothing = np.empty(0, np.uint64)
    keys, lengths = [nothing], [nothing]
    append("words", nothing)
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool, progress("JPEG seek index", len(leaf), "row") as bar:
        for table in scan(leaf, fields=list(fields), decode=False):
            found = (f for name in fields for f in pictures(fields[name], table.columns[name]))
            for key, length, words in pool.map(_native.seek_records, _pieces(found, threads)):
                keys.append(key)
                lengths.append(length)
                append("words", words)
            bar.update(len(table.slots) + len(table.errors))
    sizes = np.concatenate(lengths)
    distinct, firsts = np.unique(np.concatenate(keys), return_index=True)
    append("keys", distinct)
    starts = offsets_of(sizes)[firsts].astype(np.uint64)
    append("places", starts << np.uint64(LENGTH_BITS) | sizes[firsts])


def _pieces(columns: Iterable[Blobs], count: int) -> Iterator[Blobs]:
    for files in columns:
        size = len(files) // count + 1
        yield from (take(files, slice(at, at + size)) for at in range(0, len(files), size))


def _write(
    leaf: Leaf, fields: Mapping[str, Feature], files: Files, writer: IndexWriter, rows: int
) -> dict[str, Any]:
    _collect(leaf, fields, writer.append)
    return {"fields": list(fields)}


def _serves(fields: Iterable[str], index: IndexFile) -> bool:
    """Whether an index covers these fields. It raises if the index is damaged."""
    index.check_all()
    return set(fields) <= set(index.footer["meta"]["fields"])


def _arrays(index: IndexFile | None) -> SeekIndex | None:
    """The decoder checks each record against its JPEG file, so the blocks need no check."""
    if index is None:
        return None
    keys, places, words = map(index.unchecked, _ARRAYS)
    return SeekIndex(keys, places, words)
