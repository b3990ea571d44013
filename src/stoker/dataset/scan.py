"""Reads a node's rows in order, outside a loader."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stoker.columns import Ints, nbytes
from stoker.dataset.node import Node
from stoker.dataset.request import Request, Table
from stoker.features.base import Feature
from stoker.order.keys import Keys, key_of, mix

_CHUNK_BYTES = 32 << 20
_MAX_CHUNK_ROWS = 1 << 16
_MAX_PROBES = 64


def scan_keys(rows: Ints) -> Keys:
    """Returns fixed random keys, so that every scan decodes a row in the same way."""
    return mix(key_of("scan"), rows)


def evenly_spaced_rows(count: int, limit: int) -> Ints:
    """Returns up to `limit` row numbers, evenly spaced from 0 to `count - 1`."""
    sample_size = min(count, limit)
    return np.array(
        [n * (count - 1) // max(sample_size - 1, 1) for n in range(sample_size)], np.int64
    )


def probe(node: Node, channels_first: bool = False) -> Table:
    """Decodes the first good row of a non-empty node.

    If the first `_MAX_PROBES` rows are all bad, the table holds the error of the last of them.
    """
    for rows in np.arange(min(len(node), _MAX_PROBES))[:, None]:
        table = node.fetch_decoded(Request(rows, mix(0, rows), channels_first=channels_first))
        if not table.errors:
            break
    return table


def probed_features(node: Node) -> Mapping[str, Feature]:
    """Returns a node's features, including the fields that `map` adds to the first good row."""
    if node.opaque and not (table := probe(node)).errors:
        return table.features
    return node.features


def scan(
    node: Node,
    channels_first: bool = False,
    *,
    fields: Sequence[str] | None = None,
    decode: bool = True,
    for_pack: bool = False,
) -> Iterator[Table]:
    """Yields all rows in order, in tables that grow until they hold about `_CHUNK_BYTES`."""
    start, chunk_rows = 0, 1
    while start < len(node):
        rows = np.arange(start, min(start + chunk_rows, len(node)))
        request = Request(
            rows, scan_keys(rows), fields, channels_first=channels_first, for_pack=for_pack
        )
        table = node.fetch_decoded(request) if decode else node.fetch(request)
        start += len(rows)
        rows_that_fit = chunk_rows * _CHUNK_BYTES // (nbytes(table.columns) + 1) + 1
        chunk_rows = min(4 * chunk_rows, rows_that_fit, _MAX_CHUNK_ROWS)
        yield table
