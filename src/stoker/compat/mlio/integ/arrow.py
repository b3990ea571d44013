"""Records and streams as Arrow files."""

from typing import Any

import pyarrow as pa

from stoker.compat.mlio.parquet import Record
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.streams import InputStream, read_all


def as_arrow_file(source: Record | InputStream | DataStore) -> Any:
    """Wraps bytes as a file that pyarrow can read.

    Args:
        source: A record, whose memory is shared, or a stream or a store, which is read into memory.

    Returns:
        A `pyarrow.BufferReader`.
    """
    if isinstance(source, DataStore):
        with source.open_read() as stream:
            return as_arrow_file(stream)
    return pa.BufferReader(read_all(source) if isinstance(source, InputStream) else source)
