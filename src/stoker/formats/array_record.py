"""ArrayRecord files, read through the `array-record` package."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from cachetools import LRUCache

from stoker.columns import Blobs, Ints, groups, offsets_of
from stoker.errors import DataError, require
from stoker.features.records.survey import Survey
from stoker.formats.base import Reading, Source, locate_rows
from stoker.formats.frames import Records
from stoker.formats.tfrecord import example_source, needs_inference
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.ledger import RELEASERS, pin
from stoker.storage.mapped import map_open
from stoker.storage.scans import Result, scan_shards
from stoker.storage.signatures import signature_of

_INDEX_VERSION = 1
# Stoker has its own threads and sample order, so read-ahead and parallelism are turned off.
_READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_MAX_IDLE_READERS = 128
_SURVEY_ROWS = 256


def open_array_record(
    files: Files, *, schema: Mapping[str, Any] | None = None, raw: bool = False
) -> Source:
    return example_source(ArrayRecords(files, needs_inference(schema, raw)), schema, raw)


class ArrayRecords(Records):
    """The records of ArrayRecord files. With `infer`, the index holds a survey of their keys."""

    needs_whole_files = True

    def __init__(self, files: Files, infer: bool) -> None:
        index = open_index(
            "array-record", _INDEX_VERSION, files, _build, {"infer": infer}, by_shard=True
        )
        self.files, self.starts, self.meta = files, index["files"], index.meta

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        file_numbers, positions = locate_rows(self.starts, rows)
        records = np.full(len(rows), b"", object)
        for number, indices in groups(file_numbers):
            try:
                records[indices] = np.array(self._read(number, positions[indices]), object)
            except DataError:
                for index in indices.tolist():  # Retry each record, to find the bad ones.
                    try:
                        (records[index],) = self._read(number, positions[index : index + 1])
                    except DataError as error:
                        reading.reject(index, f"{error.__cause__}. Copy the file again")
        return Blobs.of(records)

    def _read(self, number: int, positions: Ints) -> list[bytes]:
        with _readers.borrow(self.files, number) as reader:
            return reader.read(positions.tolist())


class _ReaderPool:
    """A cache of open readers, since opening one reads a footer. Each thread has its own."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drops all readers and replaces the lock, as a forked child must."""
        self._lock = threading.Lock()
        self._idle: LRUCache[tuple[Any, ...], Any] = LRUCache(_MAX_IDLE_READERS)

    @contextmanager
    def borrow(self, files: Files, number: int) -> Iterator[Any]:
        """Lends an open reader of a file, and turns its errors into `DataError`."""
        module = require("array_record.python.array_record_module", "array-record")
        path, copy = _local_file(files, number)
        key = path, signature_of(path), threading.get_ident()
        with self._lock:
            reader, _ = self._idle.pop(key, (None, None))
        try:
            reader = reader or module.ArrayRecordReader(
                path, _READER_OPTIONS, file_reader_buffer_size=32768
            )
            if not reader.ok():
                reader.close()  # Raises with the reason.
                raise RuntimeError("it cannot be opened")
            yield reader
        except (RuntimeError, IndexError) as error:
            raise DataError(
                f"{files.label(number)} is not a valid ArrayRecord file ({error}). Copy it again."
            ) from error
        with self._lock:
            self._idle[key] = reader, copy

    def drop_idle(self) -> None:
        with self._lock:
            self._idle.clear()


def _local_file(files: Files, number: int) -> tuple[str, object]:
    """Returns a file's local path, and an object that protects a downloaded copy from eviction."""
    if files.remote:
        with suppress(FileNotFoundError), open(files.local_path(number), "rb") as file:
            if file.name != files.path(number) and files.sizes[number]:
                pin(file)
                return file.name, map_open(file)
    return files.local_path(number), None


_readers = _ReaderPool()
RELEASERS.add(_readers.drop_idle)
os.register_at_fork(after_in_child=_readers.reset)


def _scan(files: Files, number: int, infer: bool) -> Result:
    survey = Survey("example")
    with _readers.borrow(files, number) as reader:
        count = reader.num_records()
        for start in range(0, count if infer else 0, _SURVEY_ROWS):
            records = reader.read(start, min(start + _SURVEY_ROWS, count))
            survey.add(Blobs.of(records), files.label(number))
    return {"count": count, "survey": survey.to_json()}


def _build(files: Files, writer: IndexWriter, infer: bool) -> dict[str, Any]:
    """Writes the first row number of each file to the index, and returns a survey of the keys."""
    counts, total = [], Survey("example")
    for number, result in enumerate(scan_shards(files, writer, _scan, infer)):
        counts.append(result["count"])
        total.merge(result["survey"], files.label(number))
    writer.append("files", offsets_of(counts))
    return total.to_json()
