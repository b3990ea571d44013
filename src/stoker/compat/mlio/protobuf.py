"""MLIO's reader of SageMaker's RecordIO-protobuf format."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Nullable
from stoker.compat.mlio.decoding import Decoder, RowErrors
from stoker.compat.mlio.errors import DataReaderError, NotSupportedError, SchemaError
from stoker.compat.mlio.example import Attribute, Schema
from stoker.compat.mlio.instances import Instances, recordio_payloads
from stoker.compat.mlio.params import DataReaderParams
from stoker.compat.mlio.reader import StreamingReader
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import CooTensor, DataType, dense
from stoker.errors import DataError
from stoker.features.records import survey
from stoker.features.records.messages import Key, Layout, ParsedBatch, check, read_columns
from stoker.formats.recordio.sagemaker import Tensors, layouts_from


class RecordIOProtobufReader(StreamingReader):
    """Reads SageMaker's RecordIO-protobuf records.

    An example has a tensor `label_KEY` for each label, followed by one for each feature. Sparse
    tensors are `CooTensor`s. The first record determines the schema.

    Args:
        data_reader_params: The stores to read, and how to batch them.

    Raises:
        ValueError: If a parameter is invalid.

    Example:
        >>> from stoker.compat import mlio
        >>> record = bytes.fromhex("0a23d7ce100000000a0e0a027873120812060a040000c03f")
        >>> params = mlio.DataReaderParams([mlio.InMemoryStore(record)], 1)
        >>> np.asarray(mlio.RecordIOProtobufReader(params).read_example()["xs"]).tolist()
        [[1.5]]
    """

    def __init__(self, data_reader_params: DataReaderParams) -> None:
        super().__init__(data_reader_params, _ProtobufDecoder())


class _ProtobufDecoder(Decoder):
    def __init__(self) -> None:
        self._layouts: dict[str, Tensors] = {}

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        for number, store in enumerate(stores):
            yield from recordio_payloads(store, number)

    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema | None:
        if first is None:
            return None
        try:
            layouts = layouts_from(first, where)
        except DataError as error:
            raise SchemaError(str(error)) from None
        attributes = []
        for name, layout in layouts.items():
            if layout.key.group == "strings":
                continue
            if layout.key.kind == "bytes":
                raise NotSupportedError(f"{where}: {name!r} holds bytes. Use stoker.open for it.")
            shape = layout.shape or (0,)
            self._layouts[name] = replace(layout, shape=shape)
            data_type = DataType(layout.key.kind)
            attributes.append(
                Attribute(name, data_type, (batch_size, *shape), sparse=layout.sparse)
            )
        if not attributes:
            raise SchemaError(f"{where} is not a RecordIO-protobuf record with tensors in it.")
        return Schema(attributes)

    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        layouts: dict[str, Layout] = {
            name: _OnlySparse(tensors) if tensors.sparse else tensors
            for name, tensors in self._layouts.items()
        }
        layouts |= {repr(key): _Absent(key) for key in self._extra_keys(records)}
        columns = read_columns(
            "sagemaker", records, layouts, lambda row, reason, _: report.reject(row, reason)
        )
        return [_tensor(columns[name], layout) for name, layout in self._layouts.items()]

    def _extra_keys(self, records: Blobs) -> list[Key]:
        """Returns the tensor keys in these records that the first record did not have."""
        key_survey = survey.Survey("sagemaker")
        try:
            key_survey.add(records, "A batch")
        except DataError as error:
            raise DataReaderError(str(error)) from None
        known = {layout.key[:2] for layout in self._layouts.values()}
        keys = (
            Key.of(seen.group, seen.name, seen.kind)
            for seen, _ in survey.from_json(key_survey.to_json())
        )
        return [key for key in keys if key.group != "strings" and key[:2] not in known]


@dataclass(frozen=True)
class _Absent:
    """Rejects records that have `key`. Stoker ignores extra keys, but MLIO does not."""

    key: Key

    @property
    def keys(self) -> list[Key]:
        return [self.key]

    def column(self, found: ParsedBatch, records: int) -> Column:
        counts = np.broadcast_to(found[self.key].counts, records)
        check(counts >= 0, lambda _: f"it has {self.key}, unlike the first record")
        return counts


@dataclass(frozen=True)
class _OnlySparse:
    """Rejects a dense record among sparse ones. Stoker accepts it, but MLIO does not."""

    layout: Tensors

    @property
    def keys(self) -> list[Key]:
        return self.layout.keys

    def column(self, found: ParsedBatch, records: int) -> Column:
        stored = found[key := self.layout.key]
        keyed = stored.keys.counts_per_record(records) if stored.keys else 0
        is_dense = (stored.counts_per_record(records) > 0) & (keyed == 0)
        check(is_dense, lambda _: f"{key} is dense, unlike in the first record")
        return self.layout.column(found, records)


def _tensor(column: Column, layout: Tensors) -> Any:
    column = column.values if isinstance(column, Nullable) else column
    if not layout.sparse:
        return dense(column)
    shape = layout.shape or ()
    rows = np.repeat(np.arange(len(column)), column.lengths)
    coordinates = np.unravel_index(column.values["keys"], shape)
    return CooTensor(
        (len(column), *shape), column.values["values"], [rows, *coordinates], copy=False
    )
