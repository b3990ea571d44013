"""`Dataset.build_index`: builds the JPEG seek index of each source."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, offsets_of, take
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.linked_reads import linked_version
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.views import Select
from stoker.dataset.scan import scan
from stoker.dataset.seek_lookup import INDEX_KIND, index_options
from stoker.errors import OptionError
from stoker.features.base import Feature, encoded_images
from stoker.features.image.seek import LENGTH_BITS, VERSION, SeekIndex
from stoker.runtime import stopping_pool
from stoker.storage.cache import progress, usable_cores
from stoker.storage.cluster import current_cluster
from stoker.storage.index import Index, IndexWriter, MemoryIndex, open_index
from stoker.storage.index_file import IndexFile

# The files are read sequentially, and a few threads are enough to keep up with the reads.
_MAX_THREADS = 8
# A task on a cluster reads about this many bytes, and at most this many rows, which may name files.
_TASK_BYTES, _MAX_TASK_ROWS = 256 << 20, 4096

# A number of rows, and the keys, lengths and words of the records of each chunk of their images.
_Records: TypeAlias = tuple[int, list[tuple[Any, Any, Any]]]


def build_seek_indexes(node: Node) -> None:
    """Indexes the image fields of every source in the tree, including rows that views omit."""
    leaves = (leaf for leaf in tree(node) if isinstance(leaf, Leaf))
    sources = [(leaf, fields) for leaf in leaves if (fields := _image_fields(leaf))]
    if not sources:
        raise OptionError(
            "This dataset has no image field to index. If a field holds JPEG bytes, say so "
            "first: data.decode(field=stoker.Image())."
        )
    for leaf, fields in sources:
        index = _open_or_build(leaf, fields)
        leaf.seek.set(SeekIndex(index["keys"], index["places"], index["words"]))


def _open_or_build(leaf: Leaf, fields: Mapping[str, Feature]) -> Index | MemoryIndex:
    """Returns an intact index that covers the fields. For data in memory, it is not stored."""
    options = index_options(leaf.source)
    if (files := leaf.source.files) is None:
        subject = FieldSelection(leaf, list(fields), None)
        return MemoryIndex(subject, partial(_build, leaf, fields, ""), options)
    version = linked_version(leaf, list(fields))
    build, accept = partial(_build, leaf, fields, version), partial(_covers, fields, version)
    return open_index(INDEX_KIND, VERSION, files, build, options, accept=accept)


def _image_fields(leaf: Leaf) -> dict[str, Feature]:
    """Returns the fields that can hold images, according to the source or to `Dataset.decode`."""
    features = [*leaf.source.features.items(), *leaf.features.items()]
    # A feature can hold images if its class overrides `encoded_images`.
    return {
        name: feature
        for name, feature in features
        if type(feature).encoded_images is not Feature.encoded_images
    }


def _build(
    leaf: Leaf,
    fields: Mapping[str, Feature],
    linked: str,
    subject: object,
    writer: IndexWriter,
    rows: int,
) -> dict[str, Any]:
    """Writes the index's arrays. Bad rows are ignored here, and reported when they are read."""
    empty = np.empty(0, np.uint64)
    keys, lengths = [empty], [empty]
    writer.append("words", empty)
    with (
        progress("JPEG seek index", rows, "row") as bar,
        closing(_all_records(leaf, fields)) as found,
    ):
        for row_count, records in found:
            for chunk_keys, chunk_lengths, words in records:
                keys.append(chunk_keys)
                lengths.append(chunk_lengths)
                writer.append("words", words)
            bar.update(row_count)
    sizes = np.concatenate(lengths)
    unique_keys, first_indices = np.unique(np.concatenate(keys), return_index=True)
    writer.append("keys", unique_keys)
    starts = offsets_of(sizes)[first_indices].astype(np.uint64)
    # A place holds a record's start in "words" in its high bits, and its length in the low bits.
    writer.append("places", starts << np.uint64(LENGTH_BITS) | sizes[first_indices])
    return {"fields": list(fields)} | ({"linked": linked} if linked else {})


def _all_records(leaf: Leaf, fields: Mapping[str, Feature]) -> Generator[_Records]:
    """Yields the records of a source in order. They are made on the cluster if there is one."""
    cluster, files, count = current_cluster(), leaf.source.files, len(leaf)
    if cluster is None or files is None:
        yield from _records(leaf, fields, min(usable_cores(), _MAX_THREADS))
        return
    rows_that_fit = _TASK_BYTES * count // (int(files.sizes.sum()) + 1)
    step = min(rows_that_fit, count // cluster.slots, _MAX_TASK_ROWS - 1) + 1
    tasks = (range(start, min(start + step, count)) for start in range(0, count, step))
    for records in cluster.map(_records_of_rows, (leaf, fields), tasks):
        yield from records


def _records_of_rows(source: tuple[Leaf, Mapping[str, Feature]], rows: range) -> list[_Records]:
    return [*_records(Select(source[0], rows), source[1], 1)]


def _records(node: Node, fields: Mapping[str, Feature], threads: int) -> Iterator[_Records]:
    with stopping_pool(threads, "stoker-seek") as pool:
        for table in scan(node, fields=list(fields), decode=False):
            images = (
                column
                for name in fields
                for column in encoded_images(fields[name], table.columns[name])
            )
            records = [*pool.map(_native.seek_records, _chunks(images, threads))]
            yield len(table.slots) + len(table.errors), records


def _chunks(columns: Iterable[Blobs], count: int) -> Iterator[Blobs]:
    """Splits each column into at most `count` chunks."""
    for column in columns:
        size = len(column) // count + 1
        yield from (
            take(column, slice(start, start + size)) for start in range(0, len(column), size)
        )


def _covers(fields: Iterable[str], linked: str, index: IndexFile) -> bool:
    """Whether an index covers these fields, and this version of the files that they name.

    It raises if the index is damaged.
    """
    index.check_all()
    meta = index.footer["meta"]
    return set(fields) <= set(meta["fields"]) and linked in ("", meta.get("linked"))
