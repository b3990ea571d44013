"""Sources whose rows are records: as they are, or parsed as protobuf messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stoker.columns import Column, Ints
from stoker.features.base import Feature, Raw
from stoker.features.records.messages import Layout, Message, read_columns
from stoker.formats import base
from stoker.formats.base import Reading
from stoker.formats.frames import Records
from stoker.storage.files import Extents


class RecordSource(base.RecordSource):
    """One field, `record`, of bytes."""

    def __init__(self, records: Records) -> None:
        self.records, self.files = records, records.files
        self.features = {"record": Raw()}

    def __len__(self) -> int:
        return len(self.records)

    @property
    def file_starts(self) -> Ints:
        return self.records.index["files"]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        return self.records.extents(rows)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {name: self.records.read(rows, reading) for name in fields}

    def describe(self, row: int) -> str:
        return self.records.describe(row)


class MessageSource(RecordSource):
    def __init__(
        self,
        records: Records,
        message: Message,
        features: Mapping[str, Feature],
        layouts: Mapping[str, Layout],
    ) -> None:
        super().__init__(records)
        self.features, self._message, self._layouts = features, message, layouts

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        records = self.records.read(rows, reading)
        layouts = {name: self._layouts[name] for name in fields}
        with reading.runtime.timed("decode"):
            return read_columns(self._message, records, layouts, reading.reject)
