"""Opens a prepared TFDS folder: `dataset_info.json`, `features.json` and shards of Examples."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints, offsets_of
from stoker.errors import DataError, OptionError, SourceNotFoundError, SplitError
from stoker.features.records.example import layouts_of
from stoker.formats.array_record import ArrayRecords
from stoker.formats.base import Reading, Source, locate_rows, record_blocks
from stoker.formats.frames import Records
from stoker.formats.messages import MessageSource, PayloadSource
from stoker.formats.tfds.schema import read_features, read_json
from stoker.formats.tfds.splits import ShardRange, parse_split
from stoker.formats.tfrecord import open_tfrecords
from stoker.order.lanes import Blocks
from stoker.storage.files import Extents, Files

_INFO = "dataset_info.json"
_DEFAULT_SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def open_tfds(
    files: Files,
    *,
    split: str | None = None,
    schema: Mapping[str, Any] | None = None,
    stack_steps: bool = False,
    raw: bool = False,
    check_crc: bool = True,
) -> Source:
    files = _version_folder(files)
    info = _Info(files)
    if split is None and len(info.lengths) > 1:
        raise SplitError(files.root, info.lengths, ', or "all"')
    try:
        ranges = parse_split(split, info.lengths)
    except OptionError as error:
        raise OptionError(f"In {files.root}: {error}") from None
    features = {} if raw else read_features(files, stack_steps=stack_steps, schema=schema)
    records = _open_ranges(files, info, ranges, check_crc)
    if raw:
        return PayloadSource(records)
    return MessageSource(records, "example", features, layouts_of(features))


def _version_folder(files: Files) -> Files:
    """Returns the files of the dataset, or of its newest version if the folder has several."""
    if files.find(_INFO) is not None:
        return files
    folders = [name.removesuffix(f"/{_INFO}") for name in files.each_name() if name.endswith(_INFO)]
    # TFDS writes into a folder such as "1.0.0.incompleteAB12" and renames it when it is done.
    folders = [folder for folder in folders if "incomplete" not in folder.rpartition("/")[2]]
    if not folders:
        raise DataError(f"There is no finished {_INFO} in {files.root}. Prepare it with TFDS.")
    if len({folder.rpartition("/")[0] for folder in folders}) > 1 or (
        len(folders) > 1
        and not all(re.search(r"(^|/)\d+\.\d+\.\d+$", folder) for folder in folders)
    ):
        raise OptionError(
            f"{files.root} holds several datasets. Open one of: {', '.join(folders)}."
        )
    return files.under(max(folders, key=lambda folder: [*map(int, re.findall(r"\d+", folder))]))


class _Info:
    """The parts of `dataset_info.json` that locate the shards of each split."""

    def __init__(self, files: Files) -> None:
        info = read_json(files, _INFO)
        try:
            self._name = str(info["name"])
            self.format = str(info.get("fileFormat") or "tfrecord")
            splits = {split["name"]: split for split in info["splits"]}
            self._templates = {
                name: str(split.get("filepathTemplate") or _DEFAULT_SHARD_TEMPLATE)
                for name, split in splits.items()
            }
            self.lengths = {
                name: [int(length) for length in split.get("shardLengths", ())]
                for name, split in splits.items()
            }
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(
                f"{files.root}{_INFO} does not list a prepared dataset's splits ({error!r}). "
                "Prepare the dataset again."
            ) from None
        for name, split in splits.items():
            if split.get("numShards") and not self.lengths[name]:
                raise DataError(
                    f"{files.root}{_INFO} is too old to give the shards' lengths. "
                    'Open the shards by a pattern, with format="tfrecord".'
                )
        if self.format not in ("tfrecord", "array_record"):
            raise DataError(
                f"{files.root} is stored as {self.format}. Prepare it with "
                'file_format="tfrecord" or "array_record".'
            )

    def shard_name(self, split: str, shard: int) -> str:
        count = len(self.lengths[split])
        digits = max(len(str(count)), 5)
        values = {
            "DATASET": self._name,
            "SPLIT": split,
            "FILEFORMAT": self.format,
            "SHARD_INDEX": f"{shard:0{digits}}",
            "NUM_SHARDS": f"{count:0{digits}}",
            "SHARD_X_OF_Y": f"{shard:0{digits}}-of-{count:0{digits}}",
        }
        return re.sub(
            r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), self._templates[split]
        )


def _open_ranges(
    files: Files, info: _Info, ranges: Sequence[ShardRange], check_crc: bool
) -> Records:
    """Opens the given ranges of records. Only the shards that contain them need to exist."""
    file_numbers = {name: number for number, name in enumerate(files.each_name())}
    shard_numbers = {
        shard: n for n, shard in enumerate(dict.fromkeys(shard_range[:2] for shard_range in ranges))
    }
    names = [info.shard_name(*shard) for shard in shard_numbers]
    for name in names:
        if name not in file_numbers:
            raise SourceNotFoundError(f"The shard {files.root}{name} is missing. Copy it again.")
    shard_files = files.take(file_numbers[name] for name in names)
    if not ranges:
        return _NoRecords(shard_files)
    if info.format == "array_record":
        records: Records = ArrayRecords(shard_files, infer=False)
    else:
        records = open_tfrecords(shard_files, infer=False, check_crc=check_crc)
    for (split, shard), number in shard_numbers.items():
        count, listed_count = (
            np.diff(records.starts[number : number + 2])[0],
            info.lengths[split][shard],
        )
        if count != listed_count:
            raise DataError(
                f"{shard_files.label(number)} has {count:,} records and ends at byte "
                f"{shard_files.sizes[number]}, but {_INFO} lists {listed_count:,}. Copy it again."
            )
    table = np.array(
        [
            (shard_numbers[shard_range[:2]], shard_range.start, shard_range.stop)
            for shard_range in ranges
        ]
    )
    return _RecordRanges(records, *table.T)


class _RecordRanges(Records):
    """A concatenation of ranges of other records. Each range lies within one file."""

    def __init__(self, inner: Records, numbers: Ints, starts: Ints, stops: Ints) -> None:
        self._inner, self._file_numbers, self._first_rows = (
            inner,
            numbers,
            inner.starts[numbers] + starts,
        )
        self.files, self.starts = inner.files, offsets_of(stops - starts)

    def _inner_rows(self, rows: Ints) -> Ints:
        ranges, positions = locate_rows(self.starts, rows)
        return self._first_rows[ranges] + positions

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        return self._inner.read(self._inner_rows(rows), reading)

    def extents(self, rows: Ints) -> Extents | None:
        return self._inner.extents(self._inner_rows(rows))

    def describe(self, row: int) -> str:
        return self._inner.describe(int(self._inner_rows(np.array([row]))[0]))

    def identity(self) -> Any:
        return [self._inner.identity(), self._first_rows.tolist(), self.starts.tolist()]

    def shard_starts(self) -> None:
        return None  # `starts` describes the ranges, and a file may have several.

    def blocks(self) -> Blocks:
        fractions = np.diff(self.starts) / np.diff(self._inner.starts)[self._file_numbers]
        sizes = np.ceil(self.files.sizes[self._file_numbers] * fractions).astype(np.int64)
        whole = self._inner.needs_whole_files
        return record_blocks(self.files, self.starts, sizes, self._file_numbers, whole)


class _NoRecords(Records):
    """The records of an empty slice."""

    def __init__(self, files: Files) -> None:
        self.files, self.starts = files, np.zeros(1, np.int64)

    def read(self, rows: Ints, reading: Reading) -> Blobs:
        return Blobs.of([])
