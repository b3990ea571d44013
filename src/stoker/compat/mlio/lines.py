"""MLIO's reader of text lines."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs
from stoker.compat.mlio.decoding import Decoder, RowErrors
from stoker.compat.mlio.example import Attribute, Schema
from stoker.compat.mlio.instances import Instances, text_rows
from stoker.compat.mlio.params import DataReaderParams
from stoker.compat.mlio.reader import StreamingReader
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import DataType, dense
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import without_line_ends


class TextLineReader(StreamingReader):
    """Reads lines, including blank ones, into the string tensor `value` of shape (batch, 1).

    Args:
        data_reader_params: The stores to read, and how to batch them.

    Raises:
        ValueError: If a parameter is invalid.

    Example:
        >>> from stoker.compat import mlio
        >>> params = mlio.DataReaderParams([mlio.InMemoryStore(b"one\\ntwo\\n")], 2)
        >>> np.asarray(mlio.TextLineReader(params).read_example()["value"]).tolist()
        [['one'], ['two']]
    """

    def __init__(self, data_reader_params: DataReaderParams) -> None:
        super().__init__(data_reader_params, _LineDecoder())


class _LineDecoder(Decoder):
    position_format = ", line {}"

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        for store_index, store in enumerate(stores):
            yield from text_rows(store, store_index, Dialect.of_lines(skip_blank_lines=False))

    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema:
        return Schema([Attribute("value", DataType.STRING, (batch_size, 1))])

    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        texts, invalid_rows = strings(without_line_ends(records))
        for row in invalid_rows:
            report.reject(row, "it is not UTF-8 text. Convert the file")
        return [dense(report.good(texts)[:, None])]


def strings(texts: Blobs) -> tuple[NDArray[Any], list[int]]:
    """Returns an array of `str`, and the positions of the values that are not valid UTF-8."""
    decoded = _native.to_strings(texts)
    invalid_rows = [i for i, text in enumerate(decoded) if text is None] if None in decoded else []
    return np.fromiter(decoded, object, len(decoded)), invalid_rows
