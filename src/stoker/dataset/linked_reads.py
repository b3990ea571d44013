"""Finds the files that the rows of any node name, through the sources beneath it."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints
from stoker.dataset.linked import LinkedFiles, LinkedRead
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import Request
from stoker.dataset.scan import scan_keys
from stoker.features.base import Context
from stoker.storage.files import digest

# Files are looked up for this many rows at a time, because each look-up may list a bucket.
_ROWS_PER_LOOK_UP = 1 << 20


def linked_reads(node: Node, request: Request) -> list[LinkedRead]:
    """Returns the rows that a request reads from each source."""
    reads: list[LinkedRead] = []
    deque(node.planned_reads(replace(request, linked=reads)), maxlen=0)
    return reads


def linked_version(node: Node, fields: list[str]) -> str:
    """Returns a hash of the versions of the files that these fields are computed from.

    It is empty if no row names a file.
    """
    if not any(isinstance(leaf, Leaf) and leaf.linked.path_fields for leaf in tree(node)):
        return ""
    versions = ""
    for start in range(0, len(node), _ROWS_PER_LOOK_UP):
        rows = np.arange(start, min(start + _ROWS_PER_LOOK_UP, len(node)))
        reads = linked_reads(node, Request(rows, scan_keys(rows), fields))
        versions += "".join(read.version_digest() for read in reads)
    return versions and digest(versions.encode())


def load_beside_rows(
    node: Node,
    request: Request,
    paths: Blobs,
    slots: Ints,
    context: Context,
    may_be_content: bool,
    *,
    on_demand: bool,
) -> Column:
    """Reads paths as if the sources of the request's rows held them, each in its own slot.

    A row of a join has several sources. All are tried, and they must not give different files.
    """

    def reads_of(chosen: Ints) -> list[LinkedRead]:
        rows, keys = request.rows[chosen], request.keys[chosen]
        reads = linked_reads(node, replace(request, rows=rows, keys=keys, for_message=True))
        reads = [read for read in reads if len(read.rows)]
        # A table in memory may name any file, and must not lend that right to another table.
        return [read for read in reads if read.linked.source.files is not None] or reads

    if not len(slots):
        return paths
    reads = reads_of(slots)
    if len(reads) == 1 and len(reads[0].rows) == len(slots):
        linked, rows, _ = reads[0]
        return linked.load(paths, rows, context, may_be_content, on_demand=on_demand)
    untried = {index: _distinct(reads_of(slots[index : index + 1])) for index in range(len(slots))}
    files: list[Any] = [b""] * len(slots)
    reasons: dict[int, str] = {}
    found, ambiguous = set[int](), set[int]()
    while untried:
        by_source: dict[LinkedFiles, list[tuple[int, int]]] = {}
        for index, reads in untried.items():
            linked, rows, _ = reads.pop(0)
            by_source.setdefault(linked, []).append((index, rows[0]))
            reasons.pop(index, None)
        for linked, pairs in by_source.items():
            indices, rows = np.array(pairs).T
            own_context = replace(context, reject=reasons.__setitem__).subset(indices)
            own_paths = columns.take(paths, indices)
            loaded = linked.load(own_paths, rows, own_context, may_be_content, on_demand=on_demand)
            for index, file in zip(indices.tolist(), loaded, strict=True):
                if index in reasons:
                    continue
                if index in found and _identity(file) != _identity(files[index]):
                    ambiguous.add(index)
                files[index] = file
                found.add(index)
        untried = {index: reads for index, reads in untried.items() if reads}
    for index in sorted(reasons.keys() - found):
        context.reject(index, reasons[index])
    for index in sorted(ambiguous):
        context.reject(
            index,
            f"its path {os.fsdecode(paths[index])!r} names different files beside the tables that "
            "were joined. Decode the field before map, or return a full path",
        )
    return files


def _distinct(reads: list[LinkedRead]) -> list[LinkedRead]:
    """Keeps one of the sources of a row that look for files in the same places."""

    def places(read: LinkedRead) -> Any:
        resolver, own = read.linked.resolver, read.linked.folders(read.rows[:1])
        folders = resolver.first, resolver.last, resolver.allowed, resolver.guessed
        return folders, resolver.moved, own and own[0]

    return [*{places(read): read for read in reads}.values()]


def _identity(file: Any) -> Any:
    return file.version if isinstance(file, columns.UnreadFile) else bytes(file)
