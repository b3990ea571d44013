"""ArrayRecord files, read through the `array-record` package."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints, groups, offsets_of
from stoker.errors import DataError, require
from stoker.features.records.survey import Survey
from stoker.formats.base import Reading, Source, locate_rows
from stoker.formats.frames import Records
from stoker.formats.tfrecord import example_source, wants_survey
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.parallel import scan_files
from stoker.storage.signatures import signature_of

_INDEX_VERSION = 1
# Stoker has threads and an order of its own, so the reader is to have neither.
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_MOST_IDLE_READERS = 128
_SURVEY_ROWS = 256


def open_array_record(
    files: Files, *, schema: Mapping[str, Any] | None = None, raw: bool = False
) -> Source:
    return example_source(ArrayRecords(files, wants_survey(schema, raw)), schema, raw)


class ArrayRecords(Records):
    def __init__(self, files: Files, infer: bool) -> None:
        index = open_index("array-record", _INDEX_VERSION, files, _build, {"infer": infer})
        self.files, self.starts, self.meta = files, index["files"], index.meta

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        numbers, places = locate_rows(self.starts, rows)
        records = np.full(len(rows), b"", object)
        for number, slots in groups(numbers):
            try:
                records[slots] = np.array(self._read(number, places[slots]), object)
            except DataError:
                for slot in slots.tolist():  # One at a time, to tell the bad from the good.
                    try:
                        (records[slot],) = self._read(number, places[slot : slot + 1])
                    except DataError as error:
                        reading.reject(slot, f"{error.__cause__}. Copy the file again")
        return Blobs.of(records)

    def _read(self, number: int, places: Ints) -> list[bytes]:
        with _readers.lend(self.files, number) as reader:
            return reader.read(places.tolist())


class _Readers:
    """Open readers, kept because opening one reads a footer. Each serves one thread at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._idle: OrderedDict[tuple[Any, ...], Any] = OrderedDict()

    @contextmanager
    def lend(self, files: Files, number: int) -> Iterator[Any]:
        module = require("array_record.python.array_record_module", "array-record")
        path = files.local_path(number)
        key = path, signature_of(path), threading.get_ident()
        with self._lock:
            reader = self._idle.pop(key, None)
        try:
            reader = reader or module.ArrayRecordReader(
                path, _OPTIONS, file_reader_buffer_size=32768
            )
            if not reader.ok():
                reader.close()  # Raises with the reason.
                raise RuntimeError("it cannot be opened")
            yield reader
        except (RuntimeError, IndexError) as error:
            raise DataError(
                f"{files.label(number)} is not a sound ArrayRecord file ({error}). Copy it again."
            ) from error
        with self._lock:
            self._idle[key] = reader
            if len(self._idle) > _MOST_IDLE_READERS:
                self._idle.popitem(last=False)


_readers = _Readers()
os.register_at_fork(after_in_child=_readers.forget)


def _build(files: Files, writer: IndexWriter, infer: bool) -> dict[str, Any]:
    def scan(number: int) -> tuple[int, Survey]:
        survey = Survey("example")
        with _readers.lend(files, number) as reader:
            count = reader.num_records()
            for start in range(0, count * infer, _SURVEY_ROWS):
                records = reader.read(start, min(start + _SURVEY_ROWS, count))
                survey.add(Blobs.of(records), files.label(number))
        return count, survey

    counts, whole = [], Survey("example")
    for number, (count, survey) in enumerate(scan_files(files, scan)):
        counts.append(count)
        whole.merge(survey, files.label(number))
    writer.append("files", offsets_of(counts))
    return whole.to_json()
