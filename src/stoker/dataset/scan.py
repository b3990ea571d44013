"""Reading rows in order: all of them, or up to the first good one."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stoker.columns import Ints, nbytes
from stoker.dataset.node import Node
from stoker.dataset.request import Request, Table
from stoker.features.base import Feature
from stoker.order.keys import Keys, key_of, mix

_CHUNK_BYTES = 32 << 20
_MOST_ROWS = 1 << 16
_MOST_PROBES = 64


def scan_keys(rows: Ints) -> Keys:
    return mix(key_of("scan"), rows)


def spread_rows(count: int, most: int) -> Ints:
    """Up to `most` of `count` rows, evenly spaced from the first to the last."""
    taken = min(count, most)
    return np.array([n * (count - 1) // max(taken - 1, 1) for n in range(taken)], np.int64)


def probe(node: Node, channels_first: bool = False) -> Table:
    """The first good row of a node that has rows; or, if the first few are bad, the last tried."""
    for rows in np.arange(min(len(node), _MOST_PROBES))[:, None]:
        table = node.fetch_decoded(Request(rows, mix(0, rows), channels_first=channels_first))
        if not table.errors:
            break
    return table


def probed_features(node: Node) -> Mapping[str, Feature]:
    """The fields of a node, with those that its functions add to the first good row."""
    if node.maps and not (table := probe(node)).errors:
        return table.features
    return node.features


def scan(
    node: Node,
    channels_first: bool = False,
    *,
    fields: Sequence[str] | None = None,
    decode: bool = True,
) -> Iterator[Table]:
    """Tables of consecutive rows, sized by their memory. Every pass draws the same numbers."""
    start, count = 0, 1
    while start < len(node):
        rows = np.arange(start, min(start + count, len(node)))
        request = Request(rows, scan_keys(rows), fields, channels_first=channels_first)
        table = node.fetch_decoded(request) if decode else node.fetch(request)
        start += len(rows)
        fitting = count * _CHUNK_BYTES // (nbytes(table.columns) + 1) + 1
        count = min(4 * count, fitting, _MOST_ROWS)
        yield table
