"""TFRecord files of `tf.train.Example`, `tf.train.SequenceExample` or any bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.errors import DataError, OptionError
from stoker.features.records import survey
from stoker.features.records.example import as_feature, as_stored, infer_features, layouts_of
from stoker.formats.base import Source
from stoker.formats.frames import (
    FramedRecords,
    Records,
    index_frames,
    index_messages,
    scan_frames,
    split_frames,
)
from stoker.formats.messages import MessageSource, PayloadSource
from stoker.storage.compression import expand, plain_name
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index

_INDEX_VERSION = 1


def open_tfrecord(
    files: Files,
    *,
    schema: Mapping[str, Any] | None = None,
    raw: bool = False,
    check_crc: bool = True,
    compression: str | None = "infer",
) -> Source:
    infer = needs_inference(schema, raw)
    return example_source(open_tfrecords(files, infer, check_crc, compression), schema, raw)


def needs_inference(schema: Mapping[str, Any] | None, raw: bool) -> bool:
    """Validates the options, and returns whether features must be inferred from the records."""
    if schema is not None and (raw or not isinstance(schema, Mapping) or not schema):
        raise OptionError(
            "schema is a dict from keys to features, and cannot be used with raw=True."
        )
    return schema is None and not raw


def open_tfrecords(
    files: Files, infer: bool, check_crc: bool = True, compression: str | None = "infer"
) -> Records:
    """Indexes TFRecord files. With `infer`, the index also holds a survey of their keys."""
    files = expand(files, _compression(files) if compression == "infer" else compression)
    options = {"infer": infer, "check_crc": infer and check_crc}
    index = open_index("tfrecord", _INDEX_VERSION, files, _build, options, by_shard=True)
    return FramedRecords("tfrecord", files, index, check_crc)


def example_source(records: Records, schema: Mapping[str, Any] | None, raw: bool) -> Source:
    """Returns a source of Examples, or of raw bytes.

    Without a schema, the features are inferred from the survey in `records.meta`.
    """
    if raw:
        return PayloadSource(records)
    if schema is not None:
        features = {name: as_stored(as_feature(spec)) for name, spec in schema.items()}
    elif not (features := infer_features(survey.from_json(records.meta))) and len(records):
        raise DataError(
            f"{records.describe(0)}: neither this nor any later record is a valid tf.train.Example "
            "with features. Pass raw=True for the records' bytes."
        )
    return MessageSource(records, "example", features, layouts_of(features))


def _compression(files: Files) -> str:
    """Detects compression from the first bytes, since TensorFlow adds no suffix to the name."""
    first_file = np.flatnonzero(files.sizes)[:1]
    if not len(first_file) or plain_name(name := files.name(int(first_file[0]))) != name.lower():
        return "infer"
    # A plain file starts with 12 bytes: the length of a record and the checksum of that length.
    head = files.store.peek(
        files, first_file, first_file * 0, np.minimum(files.sizes[first_file], 12)
    )
    if split_frames("tfrecord", head).exact or len(head) < 2:
        return "infer"
    magic = int.from_bytes(head[:2].tobytes())
    if magic == 0x1F8B:  # This is the magic number of gzip.
        return "gzip"
    # A zlib header starts with 0x78 and is a multiple of 31. In a plain file, bytes 4 to 7 are the
    # high half of a length, and so are zero.
    return "zlib" if magic >> 8 == 0x78 and magic % 31 == 0 and head[4:8].any() else "infer"


def _build(files: Files, writer: IndexWriter, infer: bool, check_crc: bool) -> dict[str, Any]:
    if infer:
        return index_messages("tfrecord", "example", files, writer, check_crc)
    deque(index_frames(files, writer, scan_frames, "tfrecord"), 0)
    return {}
