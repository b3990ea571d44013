"""A row group too large for memory, expanded once into the cache so that it can be read in pieces.

The file holds an Arrow stream for each piece, then where each one starts and the last one ends
(u64 each), then the number of pieces (u64).
"""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from stoker.columns import Bytes
from stoker.storage.copies import expanded
from stoker.storage.files import Files, digest
from stoker.storage.mapped import map_file
from stoker.storage.signatures import content_stamp

_VERSION = 1


def read_piece(
    file: Files, what: str, number: int, rows: int, batches: Callable[[], Iterator[Any]]
) -> tuple[Any, Bytes]:
    """One piece of `rows` rows, as a table, and the map that it views.

    `what` names the part of the file that `batches` yields. No batch may span two pieces.
    """
    place = digest(file.path_digest().encode(), f"pieces {_VERSION} {rows} {what}".encode())
    version = digest(file.version_digest().encode(), content_stamp(file.path(0)))

    def map_copy() -> memoryview:
        return map_file(expanded(place, version, lambda out: _write(out, batches(), rows)))

    try:
        mapped = np.frombuffer(map_copy(), np.uint8)
    except FileNotFoundError:  # The cache was cleared between the check and the map.
        mapped = np.frombuffer(map_copy(), np.uint8)
    count = int(mapped[-8:].view("<u8")[0])
    start, stop = mapped[-8 * (count + 2) : -8].view("<u8")[number : number + 2]
    return pa.ipc.open_stream(pa.py_buffer(mapped[start:stop])).read_all(), mapped


def _write(out: BinaryIO, batches: Iterator[Any], rows: int) -> None:
    bounds = [0]
    for batch in batches:
        with pa.ipc.new_stream(out, batch.schema) as stream:
            stream.write_batch(batch)
            written = len(batch)
            while written < rows and (more := next(batches, None)) is not None:
                stream.write_batch(more)
                written += len(more)
        bounds.append(out.tell())
    out.write(np.array([*bounds, len(bounds) - 1], "<u8").tobytes())
