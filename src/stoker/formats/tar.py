"""WebDataset shards: tar files whose members are grouped into samples by name."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Column, Ints, offsets_of, runs, take, unread_files, with_nulls
from stoker.errors import (
    DataError,
    FieldError,
    OptionError,
    StokerError,
    check_choice,
    unknown_message,
)
from stoker.features.base import Feature
from stoker.features.extensions import AUDIO, IMAGE, VIDEO, Decoders, image_feature
from stoker.features.labels import ClassLabel
from stoker.features.text import Name
from stoker.formats.base import Reading, RecordSource, locate_rows
from stoker.formats.tar_classes import TarClasses, find_tar_classes
from stoker.formats.tar_names import NameSurvey
from stoker.runtime import check_stopped
from stoker.storage.compression import expand
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter, open_index
from stoker.storage.scans import scan_shards

KEY, LABEL = "__key__", "label"
_INDEX_VERSION = 2
_BLOCK_BYTES = 512
_MAX_FIELDS = 4096

log = logging.getLogger("stoker")


def open_tar(
    files: Files,
    *,
    image_decode: str | None = None,
    merge: Mapping[str, Sequence[str]] | None = None,
    naming: Literal["webdataset", "last_dot"] | None = None,
    allow_pickle: bool = False,
    allow_missing_end: bool = False,
    compression: str | None = "infer",
    classes: Sequence[str] | None = None,
) -> TarSource:
    if not isinstance(merge, Mapping | None):
        raise OptionError(f'merge is a dict such as {{"image": ["jpg", "png"]}}, not {merge!r}.')
    decoders = Decoders(image_feature(image_decode), allow_pickle)
    check_choice("naming", naming, [None, "webdataset", "last_dot"])
    expanded = expand(files, compression)
    source = TarSource(expanded, decoders, merge, allow_missing_end, last_dot=naming == "last_dot")
    meta = source.index.meta
    if naming is None and meta["misnamed"]:
        shard, reason = meta["misnamed"]
        raise DataError(f"{files.label(shard)}: {reason}")
    if meta["skipped"]:
        shard, name = meta["first_skipped"]
        log.warning(
            "Left out %d tar member(s) that belong to no sample, such as %r in %s.",
            *(meta["skipped"], name, files.label(shard)),
        )
    source.add_classes(classes, {"last_dot": naming == "last_dot"})
    return source


class TarSource(RecordSource):
    """The samples of tar shards.

    Apart from the keys, the index takes 16 bytes for each sample and 10 for each member:

    - `shards`: the first sample of each shard, followed by the number of samples.
    - `members`, `key_ends`: each sample's first member and first key byte, followed by the totals.
    - `field`, `block`, `size`: each member's extension, offset in 512-byte blocks, and length.
    """

    files: Files
    _classes: TarClasses | None = None

    def __init__(
        self,
        files: Files,
        decoders: Decoders,
        merge: Mapping[str, Sequence[str]] | None = None,
        allow_missing_end: bool = False,
        last_dot: bool = False,
    ) -> None:
        self.files = files
        self.index = open_index(
            "tar",
            _INDEX_VERSION,
            files,
            _build,
            {"allow_missing_end": allow_missing_end, "last_dot": last_dot},
            partial_reads=True,
            by_shard=True,
        )
        extensions = self.index.meta["fields"]
        self._extensions_of = _extensions_by_field(extensions, merge or {})
        self.features: dict[str, Feature] = {KEY: Name()}
        for name, numbers in self._extensions_of.items():
            features = [decoders.feature(extensions[number]) for number in numbers]
            if any(feature != features[0] for feature in features):
                raise OptionError(f"merge joins members of different kinds in {name!r}.")
            self.features[name] = features[0]

    def add_classes(self, given: Sequence[str] | None, options: dict[str, Any]) -> None:
        """Adds a `label` field if each sample is one media file, in a folder for its class."""
        is_media = {*self.index.meta["fields"]} <= {*IMAGE, *AUDIO, *VIDEO}
        if LABEL not in self.features and (
            given is not None or (is_media and self.index.length("field") == len(self))
        ):
            keys = partial(_keys, self.index)
            self._classes = find_tar_classes(self.files, self.file_starts, keys, options, given)
        if self._classes:
            self.features[LABEL] = ClassLabel(self._classes.names)
        elif given is not None:
            raise OptionError(
                f"classes= numbers folders, but {self.files.label(0)} has no class folders, or "
                f"has a field {LABEL!r} already."
            )

    def __len__(self) -> int:
        return int(self.index["shards"][-1])

    @property
    def file_starts(self) -> Ints:
        return self.index["shards"]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        return self._members(rows, [name for name in fields if name in self._extensions_of])[0]

    def byte_offsets(self, rows: Ints) -> Ints:
        first_members = self.index.take("members", rows)
        return self.index.take("block", first_members).astype(np.int64) * _BLOCK_BYTES

    def _members(self, rows: Ints, fields: Sequence[str]) -> tuple[Extents, NDArray[np.bool_]]:
        """Returns the members' byte ranges, by field, and a mask of the rows with each field."""
        index = self.index
        first_members = index.take("members", rows)
        counts = index.take("members", rows + 1) - first_members
        members, member_rows = runs(first_members, counts), np.repeat(np.arange(len(rows)), counts)
        member_extensions = index.take("field", members)
        members_by_field = np.full((len(fields), len(rows)), -1)
        for field_members, name in zip(members_by_field, fields, strict=True):
            for extension in reversed(self._extensions_of[name]):  # The first one listed wins.
                matches = member_extensions == extension
                field_members[member_rows[matches]] = members[matches]
        valid = members_by_field >= 0
        members = members_by_field[valid]
        shards = locate_rows(index["shards"], rows)[0][np.nonzero(valid)[1]]
        starts = index.take("block", members).astype(np.int64) * _BLOCK_BYTES
        return Extents(shards, starts, index.take("size", members)), valid

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        # A part of a compressed shard cannot be read by itself.
        on_demand = reading.on_demand if self.files.expanded is None else frozenset()
        stored = [name for name in fields if name in self._extensions_of and name not in on_demand]
        extents, valid = self._members(rows, stored)
        values = self.files.read(*extents, reading.runtime)
        bounds = offsets_of(valid.sum(axis=1))
        columns = {
            name: with_nulls(take(values, slice(bounds[i], bounds[i + 1])), valid[i])
            for i, name in enumerate(stored)
        }
        for name in fields:
            if name == KEY:
                columns[name] = self.keys(rows)
            elif name == LABEL and self._classes:
                columns[name] = self._classes.read(rows)
            elif name not in columns:
                extents, valid = self._members(rows, [name])
                columns[name] = with_nulls(unread_files(self.files, *extents), valid[0])
        return {name: columns[name] for name in fields}

    def keys(self, rows: Ints) -> Blobs:
        return _keys(self.index, rows)

    def describe(self, row: int) -> str:
        rows = np.array([row])
        shard = int(locate_rows(self.index["shards"], rows)[0][0])
        return f"{self.files.label(shard)}, key {self.keys(rows)[0].decode(errors='replace')!r}"


def _keys(index: Index, rows: Ints) -> Blobs:
    starts = index.take("key_ends", rows)
    lengths = index.take("key_ends", rows + 1) - starts
    return Blobs.packed(index.take("keys", runs(starts, lengths)), offsets_of(lengths))


def _extensions_by_field(
    extensions: list[str], merge: Mapping[str, Sequence[str]]
) -> dict[str, list[int]]:
    """Maps each field to the numbers of the extensions that it is read from."""
    merged = {}
    for name, listed in merge.items():
        choices = [
            item.lower() for item in (listed.split(";") if isinstance(listed, str) else listed)
        ]
        merged[name] = [extensions.index(item) for item in choices if item in extensions]
        if not merged[name]:
            raise FieldError(unknown_message("extension", ";".join(choices), extensions))
    used = {number for numbers in merged.values() for number in numbers}
    unmerged = {name: [number] for number, name in enumerate(extensions) if number not in used}
    if clash := merged.keys() & {KEY, *unmerged}:
        raise OptionError(f"merge would hide the field {clash.pop()!r}. Choose another name.")
    return unmerged | merged


def _scan(files: Files, shard: int, allow_missing_end: bool, last_dot: bool) -> dict[str, Any]:
    """Reads the member headers of one shard, and groups the members into samples."""
    with files.open(shard) as file:

        def read(offset: int, length: int) -> bytes:
            check_stopped()
            file.seek(offset)
            return file.read(length)

        try:
            return _native.scan_tar(read, files.size(shard), allow_missing_end, last_dot)
        except StokerError:
            raise
        except ValueError as error:
            raise DataError(f"{files.label(shard)}: {error}.") from None


def _build(
    files: Files, writer: IndexWriter, allow_missing_end: bool, last_dot: bool
) -> dict[str, Any]:
    """Writes the index that `TarSource` describes, and returns its metadata."""
    fields: dict[str, int] = {}
    survey = NameSurvey()
    totals = dict.fromkeys(("shards", "members", "key_ends"), 0)

    def append_ends(name: str, lengths: Any) -> None:
        ends = offsets_of(lengths) + totals[name]
        writer.append(name, ends[1:])
        totals[name] = int(ends[-1])

    for name in totals:
        writer.append(name, np.zeros(1, np.int64))
    scans = scan_shards(files, writer, _scan, allow_missing_end, last_dot)
    for shard, scan in enumerate(scans):
        numbers = [fields.setdefault(name, len(fields)) for name in scan["fields"]]
        if len(fields) > _MAX_FIELDS:
            raise DataError(
                f"{files.label(shard)}: the shards exceed the limit of {_MAX_FIELDS} fields. "
                "Everything after a name's first dot is its field, so keep dots out of keys, or "
                'pass naming="last_dot".'
            )
        append_ends("shards", [len(scan["key_lengths"])])
        append_ends("members", np.bincount(scan["sample"]))
        append_ends("key_ends", scan["key_lengths"])
        writer.append("field", np.array(numbers, np.uint16)[scan["field"]])
        for name in ("block", "size", "keys"):
            writer.append(name, scan[name])
        survey.add(shard, scan)
    return {
        "fields": list(fields),
        "skipped": survey.skipped,
        "first_skipped": survey.first_skipped,
        "misnamed": survey.find_problem(),
    }
