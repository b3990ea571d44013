"""Lhotse's cut manifests: JSON rows that each describe a segment of a recording."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints
from stoker.errors import DataError
from stoker.features.audio import Audio
from stoker.features.audio.cuts import Cut, CutFile
from stoker.features.segments import Segment
from stoker.features.text import Text
from stoker.formats.base import Reading, locate_rows
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.formats.text.jsonl import JsonSource, open_jsonl
from stoker.formats.wrapping import SourceWrapper
from stoker.storage.files import Extents, Files, is_hidden
from stoker.storage.references import PathResolver, folders_of
from stoker.storage.remote.unlisted import Need

_MANIFEST_NAME = re.compile(r"\.jsonl?(\.gz)?$", re.IGNORECASE)
# Lhotse writes a cut's type last, which may lie past the bytes that are looked at.
_CUT = re.compile(
    rb'"type":\s*"(Mono|Multi|Mixed)Cut"'
    rb'|"duration":[^"]+"channel":[^"]+"supervisions":|"tracks":\s*\[\s*\{\s*"cut":'
)
_SHAR_SOURCE = re.compile(rb'"type":\s*"shar')
_HEAD_BYTES = 8 << 10
_MAX_PEEKS = 4
# These entries of the supervisions become fields of the cut.
_SUMMARIES = ("text", "speaker", "language")
_KEPT_FIELDS = ("id", "start", "duration", "channel", "supervisions", "custom")
_OBJECT_FIELDS = ("channel", "supervisions", "custom")
_SAVE_AUDIO = "Write the audio out with Lhotse's CutSet.save_audios"


def detect(listed: Files, is_named: bool) -> Files | None:
    """Returns the cut manifests among these files. In a folder, their names contain "cut"."""
    if not listed.is_folder and is_named:
        return listed
    numbers = np.arange(len(listed))
    if listed.is_folder:
        names = listed.names.data.tobytes().lower()
        numbers = np.flatnonzero(
            [*map(_is_cuts_name, listed.each_name())] if b"cut" in names else []
        )
    peeked = sample_evenly(numbers, _MAX_PEEKS)
    is_json = len(peeked) and all(_MANIFEST_NAME.search(listed.name(number)) for number in peeked)
    if is_json and (is_named or all(map(_holds_cuts, read_heads(listed, peeked, _HEAD_BYTES)))):
        return listed.take(numbers)
    if is_named:
        raise DataError(f"{listed.root} has no file such as cuts.jsonl.gz. Name the manifest.")
    return None


def _is_cuts_name(name: str) -> bool:
    has_word = "cut" in name.rpartition("/")[2].lower()
    return has_word and bool(_MANIFEST_NAME.search(name)) and not is_hidden(name)


def _holds_cuts(head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):
        try:
            head = zlib.decompressobj(31).decompress(head, 16 * _HEAD_BYTES)
        except zlib.error:
            return False
    return bool(_CUT.search(head)) and not _SHAR_SOURCE.search(head)


def open_lhotse(files: Files, *, resolver: PathResolver) -> CutSource:
    rows = open_jsonl(files)
    if not ("type" in rows.features and {"supervisions", "tracks"} & rows.features.keys()):
        raise DataError(
            f"{files.label(0)} holds no Lhotse cuts. Make them with CutSet.from_manifests, "
            'or open it with format="jsonl".'
        )
    return CutSource(rows, resolver)


class CutSource(SourceWrapper):
    """The cuts of a manifest, with their audio and what their supervisions say."""

    excerpt_fields = ("audio",)

    def __init__(self, rows: JsonSource, resolver: PathResolver) -> None:
        super().__init__(rows.with_json_objects([*filter(rows.features.get, _OBJECT_FIELDS)]))
        self._rows, self._folders = rows, folders_of(rows.files.originals)
        self.resolver = resolver
        stored = self.inner.features
        supervision = getattr(rows.features.get("supervisions"), "feature", None)
        self.features = {
            **({"audio": Audio()} if {"recording", "tracks"} & stored.keys() else {}),
            **{name: Text() for name in _SUMMARIES if name in getattr(supervision, "fields", ())},
            **{name: stored[name] for name in _KEPT_FIELDS if name in stored},
        }

    def is_added(self, field: str) -> bool:
        return field not in _KEPT_FIELDS

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        return self._rows.extents(rows, fields)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        result = self.inner.read(rows, self.inner_fields(fields), reading)
        if added := [name for name in fields if self.is_added(name)]:
            cuts = [_parse(text) for text in self._rows.read_rows(rows, reading.runtime)]
        for name in added:
            if name == "audio":
                result[name] = self._audio(rows, cuts, reading)
            else:
                texts = [_summary(cut, name) for cut in cuts]
                is_present = np.array([text is not None for text in texts], bool)
                present = Blobs.of(text for text in texts if text is not None)
                result[name] = columns.with_nulls(present, is_present)
        return {name: result[name] for name in fields}

    def _audio(self, rows: Ints, manifests: list[dict[str, Any]], reading: Reading) -> list[Cut]:
        cuts = [Cut()] * len(rows)
        for index, manifest in enumerate(manifests):
            try:
                cuts[index] = _cut(manifest)
            except DataError as error:
                reading.reject(index, str(error), "audio")
        owners = np.repeat(np.arange(len(rows)), [len(cut.files) for cut in cuts])
        folders = columns.take(self._folders, locate_rows(self._rows.file_starts, rows)[0][owners])
        paths = Blobs.of(file.file for cut in cuts for file in cut.files)
        assert self.resolver is not None
        found = self.resolver.find(paths, folders, reading.runtime, Need.HEADER)
        files = iter(found.unread(reading.runtime))
        for position, reason in found.problems.items():
            reading.reject(int(owners[position]), reason, "audio")
        return [
            replace(cut, files=tuple(file._replace(file=next(files)) for file in cut.files))
            for cut in cuts
        ]


def _parse(text: bytes) -> dict[str, Any]:
    """Parses a row. The JSON source reports one that is not an object."""
    try:
        cut = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return cut if isinstance(cut, dict) else {}


def _summary(cut: dict[str, Any], name: str) -> bytes | None:
    """Returns the supervisions' joined texts, or the one speaker or language that they name."""
    parts = cut["supervisions"] if isinstance(cut.get("supervisions"), list) else []
    found = (part.get(name) for part in parts if isinstance(part, dict))
    values = [str(value) for value in found if value is not None]
    if not values or (name != "text" and len(set(values)) > 1):
        return None
    return (" ".join(values) if name == "text" else values[0]).encode(errors="surrogatepass")


def _cut(manifest: dict[str, Any]) -> Cut:
    """Returns the audio that a cut describes, with paths for files, or raises `DataError`."""
    if (kind := manifest.get("type")) not in ("MonoCut", "MultiCut", "Cut"):
        raise DataError(
            f"it is a {kind!r:.40}, and only MonoCut and MultiCut are read. {_SAVE_AUDIO}"
        )
    if not (recording := manifest.get("recording")):
        raise DataError("it has no recording. Leave it out, or leave out the audio")
    try:
        rate = int(recording["sampling_rate"])
        speed, gain = _effects(recording.get("transforms") or [], rate)
        if rate < 1 or not (0.01 < speed < 100 and math.isfinite(gain)):
            raise ValueError("a rate or a factor is out of range")
        files = _files(recording["sources"], manifest["channel"])
        return Cut(files, Segment.of(manifest["start"], manifest["duration"]), rate, speed, gain)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(f"it is not a valid cut ({error!r:.80}). Make the manifest again") from None


def _effects(transforms: list[dict[str, Any]], rate: int) -> tuple[float, float]:
    """Returns the speed and the gain of a recording's transforms, which end at `rate`."""
    speed, gain, rates = 1.0, 1.0, []
    for transform in transforms:
        match transform["name"]:
            case "Resample":
                rates.append(transform["kwargs"]["source_sampling_rate"])
            case "Speed":
                speed *= transform["kwargs"]["factor"]
            case "Volume":
                gain *= transform["kwargs"]["factor"]
            case name:
                raise DataError(
                    f"its recording has the transform {name!r:.40}, and only Resample, Speed and "
                    f"Volume are applied. {_SAVE_AUDIO}"
                )
    if rates and min(rates) < min(rates[0], rate):
        raise DataError(f"its recording is resampled down and then up again. {_SAVE_AUDIO}")
    return speed, gain


def _files(sources: list[dict[str, Any]], channel: int | list[int]) -> tuple[CutFile, ...]:
    """Returns the files that hold the channels. The order is that of the recording."""
    wanted, files = set(channel if isinstance(channel, list) else [channel]), []
    for source in sources:
        chosen = tuple(i for i, number in enumerate(source["channels"]) if number in wanted)
        if not chosen:
            continue
        if source["type"] == "command":
            raise DataError(
                f"its audio comes from a shell command, which is never run. {_SAVE_AUDIO}"
            )
        if source["type"] not in ("file", "url"):
            raise DataError(
                f"its source is {source['type']!r:.40}, not a file or a URL. {_SAVE_AUDIO}"
            )
        path = source["source"].encode(errors="surrogateescape")
        files.append(CutFile(path, len(source["channels"]), chosen))
    if not files or sum(len(file.chosen) for file in files) != len(wanted):
        raise DataError(
            f"its recording does not have channel {channel!r:.40} once. Correct the cut"
        )
    return tuple(files)
