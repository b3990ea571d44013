"""Decodes a row group that is too large for memory into a cache file, to read it in pieces.

The file holds one Arrow stream for each piece. Then come the start of each stream and the end of
the last, and finally the number of pieces, all as little-endian u64.
"""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from stoker.columns import Bytes
from stoker.storage.copies import cached_copy_path
from stoker.storage.files import Files, digest
from stoker.storage.mapped import map_file
from stoker.storage.signatures import content_stamp

_VERSION = 1


def read_piece(
    file: Files, part_key: str, number: int, rows: int, batches: Callable[[], Iterator[Any]]
) -> tuple[Any, Bytes]:
    """Returns piece `number` as a table, and the memory map that the table refers to.

    A full piece has `rows` rows. `part_key` identifies the part of the file that `batches` yields.
    No batch may span two pieces.
    """
    cache_key = digest(file.path_digest().encode(), f"pieces {_VERSION} {rows} {part_key}".encode())
    version = digest(file.version_digest().encode(), content_stamp(file.path(0)))

    def map_copy() -> memoryview:
        return map_file(
            cached_copy_path(cache_key, version, lambda out: _write(out, batches(), rows))
        )

    try:
        mapped = np.frombuffer(map_copy(), np.uint8)
    except FileNotFoundError:  # The cache was cleared between the check and the map.
        mapped = np.frombuffer(map_copy(), np.uint8)
    piece_count = int(mapped[-8:].view("<u8")[0])
    start, stop = mapped[-8 * (piece_count + 2) : -8].view("<u8")[number : number + 2]
    return pa.ipc.open_stream(pa.py_buffer(mapped[start:stop])).read_all(), mapped


def _write(out: BinaryIO, batches: Iterator[Any], rows: int) -> None:
    bounds = [0]
    for batch in batches:
        with pa.ipc.new_stream(out, batch.schema) as stream:
            stream.write_batch(batch)
            written = len(batch)
            while written < rows and (next_batch := next(batches, None)) is not None:
                stream.write_batch(next_batch)
                written += len(next_batch)
        bounds.append(out.tell())
    out.write(np.array([*bounds, len(bounds) - 1], "<u8").tobytes())
