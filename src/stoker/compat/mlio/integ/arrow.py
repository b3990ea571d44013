"""Records and streams as Arrow files."""

from typing import Any

import pyarrow as pa

from stoker.compat.mlio.parquet import Record
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.streams import InputStream, read_all


def as_arrow_file(source: Record | InputStream | DataStore) -> Any:
    """A record is shared. A stream or a store is read into memory."""
    if isinstance(source, DataStore):
        with source.open_read() as stream:
            return as_arrow_file(stream)
    return pa.BufferReader(read_all(source) if isinstance(source, InputStream) else source)
