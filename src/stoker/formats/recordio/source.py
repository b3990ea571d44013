"""Indexed RecordIO files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from stoker.columns import Blobs, Column, Ints, with_nulls
from stoker.errors import DataError, OptionError, check_choice
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.extensions import image_feature
from stoker.features.values import Value
from stoker.formats.base import Reading, Source
from stoker.formats.frames import (
    FramedRecords,
    Records,
    index_frames,
    index_messages,
    iter_frames,
    payloads,
    scan_frames,
)
from stoker.formats.messages import MessageSource, PayloadSource
from stoker.formats.recordio import sagemaker
from stoker.formats.recordio.images import image_columns
from stoker.formats.recordio.keys import Keys, find_idx_files
from stoker.storage.compression import expand
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.scans import Result

_INDEX_VERSION = 1


def open_recordio(
    files: Files,
    *,
    payload: Literal["auto", "image", "protobuf", "raw"] = "auto",
    image_decode: str | None = None,
    idx: bool = True,
    compression: str | None = "infer",
) -> Source:
    check_choice("payload", payload, ["auto", "image", "protobuf", "raw"])
    record_files = files.take(
        i for i, name in enumerate(files.each_name()) if not name.endswith(".idx")
    )
    if not len(record_files):
        raise OptionError(f"{files.label(0)} is only an index. Open the .rec file that it is for.")
    expanded = expand(record_files, compression)
    index = open_index(
        "recordio", _INDEX_VERSION, expanded, _build, {"payload": payload}, by_shard=True
    )
    if payload == "auto":
        payload = "image" if "vectors" in index.meta else "protobuf"
    records = FramedRecords("recordio", expanded, index)
    if payload == "protobuf":
        layouts = sagemaker.layouts_of(index.meta, expanded.label(0))
        if not layouts and len(records):
            raise DataError(
                f"{records.describe(0)}: neither this nor any later record is a SageMaker Record. "
                'Pass payload="image" or "raw".'
            )
        features = {name: layout.feature for name, layout in layouts.items()}
        return MessageSource(records, "sagemaker", features, layouts)
    if payload == "raw":
        return PayloadSource(records)
    idx_files = find_idx_files(record_files, files) if idx else {}
    return ImageSource(
        records, image_feature(image_decode), Keys(records, idx_files) if idx_files else None
    )


class ImageSource(PayloadSource):
    """MXNet's image records. `label` is a list in every row if any record has several labels."""

    def __init__(self, records: Records, image: Feature, keys: Keys | None) -> None:
        super().__init__(records)
        self._keys, self._has_label_vectors = keys, records.meta["vectors"]
        label = nested.Sequence(Value("float32")) if self._has_label_vectors else Value("float32")
        self.features = {
            "image": image,
            "label": label,
            "id": Value("uint64"),
            "id2": Value("uint64"),
            **({"key": Value("int64")} if keys else {}),
        }

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        columns = image_columns(self.records.read(rows, reading), reading.reject)
        if not self._has_label_vectors:
            labels = columns["label"]
            columns["label"] = with_nulls(labels.values, labels.lengths > 0)
        if self._keys:
            columns["key"] = self._keys.read(rows)
        return {name: columns[name] for name in fields}


def _holds_protobuf(files: Files) -> bool:
    """Whether the first records of the first non-empty file are SageMaker messages."""
    for number in filter(files.size, range(len(files))):
        frames = next(iter_frames("recordio", files, number, whole=True))
        records = payloads("recordio", frames, lambda *_: None)
        return bool(sagemaker.layouts_from(records, files.label(number)))
    return False


def _scan_images(files: Files, number: int) -> Result:
    """Also finds out whether any record has several labels."""
    flag_bytes = np.arange(8, 12)  # The header's `flag` follows the 8 bytes of framing.
    flags = []

    def inspect(chunk: Blobs) -> None:
        flags.append(chunk.data[chunk.starts[chunk.lengths >= 12, None] + flag_bytes].any())

    return scan_frames(files, number, "recordio", inspect) | {"vectors": any(flags)}


def _build(files: Files, writer: IndexWriter, payload: str) -> dict[str, Any]:
    if payload == "protobuf" or (payload == "auto" and _holds_protobuf(files)):
        return index_messages("recordio", "sagemaker", files, writer)
    has_vectors = [result["vectors"] for result in index_frames(files, writer, _scan_images)]
    return {"vectors": any(has_vectors)}
