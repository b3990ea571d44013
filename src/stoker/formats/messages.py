"""Sources whose rows are records, either as raw bytes or parsed as protobuf messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.columns import Column, Ints
from stoker.features.base import Feature, Raw
from stoker.features.records.messages import Layout, Message, read_columns
from stoker.formats.base import Reading, Source
from stoker.formats.frames import Records
from stoker.order.lanes import Blocks
from stoker.storage.files import Extents


class PayloadSource(Source):
    """Gives the bytes of each record as the field `record`."""

    def __init__(self, records: Records) -> None:
        self.records, self.files = records, records.files
        self.features = {"record": Raw()}

    def __len__(self) -> int:
        return len(self.records)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {name: self.records.read(rows, reading) for name in fields}

    def describe(self, row: int) -> str:
        return self.records.describe(row)

    def identity(self) -> Any:
        return self.records.identity()

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        return self.records.extents(rows)

    def shard_starts(self) -> Ints | None:
        return self.records.shard_starts()

    def byte_offsets(self, rows: Ints) -> Ints | None:
        extents = self.records.extents(rows)
        return None if extents is None else extents.starts

    def blocks(self, fields: Sequence[str]) -> Blocks:
        return self.records.blocks()


class MessageSource(PayloadSource):
    """Parses each record as a protobuf message, and builds each field with its layout."""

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
