"""`RecordIOProtobufReader`."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Nullable
from stoker.compat.mlio.decoding import Format, Report
from stoker.compat.mlio.errors import DataReaderError, NotSupportedError, SchemaError
from stoker.compat.mlio.example import Attribute, Schema
from stoker.compat.mlio.instances import Instances, recordio_payloads
from stoker.compat.mlio.params import DataReaderParams
from stoker.compat.mlio.reader import FormatReader
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import CooTensor, DataType, dense
from stoker.errors import DataError
from stoker.features.records import survey
from stoker.features.records.messages import Found, Key, Layout, check, read_columns
from stoker.formats.recordio.sagemaker import Tensors, layouts_from


class RecordIOProtobufReader(FormatReader):
    """SageMaker's records: `label_KEY` for each label, and then the features."""

    def __init__(self, data_reader_params: DataReaderParams) -> None:
        super().__init__(data_reader_params, _Protobuf())


class _Protobuf(Format):
    def __init__(self) -> None:
        self._layouts: dict[str, Tensors] = {}

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        for number, store in enumerate(stores):
            yield from recordio_payloads(store, number)

    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema | None:
        if first is None:
            return None
        try:
            found = layouts_from(first, where)
        except DataError as error:
            raise SchemaError(str(error)) from None
        attributes = []
        for name, layout in found.items():
            if layout.key.group == "strings":
                continue
            if layout.key.kind == "bytes":
                raise NotSupportedError(f"{where}: {name!r} holds bytes. Use stoker.open for it.")
            shape = layout.shape or (0,)
            self._layouts[name] = replace(layout, shape=shape)
            kind = DataType(layout.key.kind)
            attributes.append(Attribute(name, kind, (batch_size, *shape), sparse=layout.sparse))
        if not attributes:
            raise SchemaError(f"{where} is not a RecordIO-protobuf record with tensors in it.")
        return Schema(attributes)

    def decode(self, records: Blobs, report: Report) -> list[Any]:
        layouts: dict[str, Layout] = {
            name: _OnlySparse(one) if one.sparse else one for name, one in self._layouts.items()
        }
        layouts |= {repr(key): _Absent(key) for key in self._other_keys(records)}
        columns = read_columns(
            "sagemaker", records, layouts, lambda row, reason, _: report.reject(row, reason)
        )
        return [_tensor(columns[name], layout) for name, layout in self._layouts.items()]

    def _other_keys(self, records: Blobs) -> list[Key]:
        found = survey.Survey("sagemaker")
        try:
            found.add(records, "A batch")
        except DataError as error:
            raise DataReaderError(str(error)) from None
        known = {layout.key[:2] for layout in self._layouts.values()}
        keys = (Key.of(s.group, s.name, s.kind) for s, _ in survey.from_json(found.to_json()))
        return [key for key in keys if key.group != "strings" and key[:2] not in known]


@dataclass(frozen=True)
class _Absent:
    """Stoker passes over keys that are not asked for; to MLIO they make a record bad."""

    key: Key

    @property
    def keys(self) -> list[Key]:
        return [self.key]

    def column(self, found: Found, records: int) -> Column:
        counts = np.broadcast_to(found[self.key].counts, records)
        check(counts >= 0, lambda _: f"it has {self.key}, unlike the first record")
        return counts


@dataclass(frozen=True)
class _OnlySparse:
    """Stoker takes a dense record among sparse ones; to MLIO it is bad."""

    layout: Tensors

    @property
    def keys(self) -> list[Key]:
        return self.layout.keys

    def column(self, found: Found, records: int) -> Column:
        stored = found[key := self.layout.key]
        keyed = stored.keys.each_count(records) if stored.keys else 0
        is_dense = (stored.each_count(records) > 0) & (keyed == 0)
        check(is_dense, lambda _: f"{key} is dense, unlike in the first record")
        return self.layout.column(found, records)


def _tensor(column: Column, layout: Tensors) -> Any:
    column = column.values if isinstance(column, Nullable) else column
    if not layout.sparse:
        return dense(column)
    shape = layout.shape or ()
    rows = np.repeat(np.arange(len(column)), column.lengths)
    places = np.unravel_index(column.values["keys"], shape)
    return CooTensor((len(column), *shape), column.values["values"], [rows, *places], copy=False)
