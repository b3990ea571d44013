"""Finds the files that belong to a folder's pictures, sounds or videos, and become their fields."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints, groups, take
from stoker.errors import OptionError
from stoker.formats.layout.parallel import SIDE_SUFFIXES, Side, find_parallel
from stoker.storage.files import Files
from stoker.storage.names import distinct, look_up, split_at_last

_TABLES = re.compile(r"metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
_TABLE_HEAD_BYTES = 256 << 10
# A side file's name may have this many parts after the stem, as in "0.normalized.txt".
_MAX_SUFFIX_PARTS = 2
_MAX_FIELDS = 16


def _no_files() -> Ints:
    return np.empty(0, np.int64)


@dataclass
class Attachments:
    """The rows of a folder of media, and their other files. All are given as numbers in `files`."""

    files: Files
    rows: Ints
    sides: dict[str, Side] = field(default_factory=dict)  # By the name of the field.
    tables: Ints = field(default_factory=_no_files)  # Such as metadata.csv.
    transcripts: Ints = field(default_factory=_no_files)  # Such as LibriSpeech's 19-198.trans.txt.
    # The components of each parallel folder's path, without the one that names its role.
    folder_names: dict[str, list[str]] = field(default_factory=dict)
    # The reasons why the rows differ from one for each media file, which release 0.1.0 gave.
    corrections: list[str] = field(default_factory=list)

    @property
    def used(self) -> Ints:
        """The files that become fields."""
        sides = (side.numbers[side.numbers >= 0] for side in self.sides.values())
        return np.concatenate([self.tables, self.transcripts, *sides])


def find_attachments(
    files: Files, media: Ints, format: str, options: Mapping[str, Any]
) -> Attachments:
    """Examines `files`, of which those numbered `media` have the media `format`."""
    found, others = Attachments(files, media), np.delete(np.arange(len(files)), media)
    suffixes = _side_suffixes(options.get("side_files", True))
    has_classes = options.get("classes") is not None
    if options.get("metadata", True) and not has_classes:
        found.tables = _metadata_tables(files, others)
        if len(found.tables):
            return found
    parallel = options.get("parallel", True)
    if pairing := find_parallel(
        files, media, format, parallel is True and not has_classes, parallel
    ):
        found.rows, found.sides, found.folder_names = pairing
        if len(found.rows) < len(media):
            found.corrections.append(
                "its parallel folders, such as images/ and masks/, are fields and not classes"
            )
        others = np.setdiff1d(others, found.used)
    if format == "audio" and "txt" in suffixes:
        found.transcripts = _ending_in(files, others, b".trans.txt")
    found.sides |= _side_files(files, found.rows, np.setdiff1d(others, found.transcripts), suffixes)
    return found


def _side_suffixes(option: Any) -> Sequence[str]:
    if isinstance(option, bool):
        return SIDE_SUFFIXES if option else ()
    if not isinstance(option, list | tuple) or not all(isinstance(item, str) for item in option):
        raise OptionError(
            f'side_files is True, False or a list of suffixes such as ["txt"], not {option!r}.'
        )
    return [suffix.lower().lstrip(".") for suffix in option]


def _ending_in(files: Files, numbers: Ints, ending: bytes) -> Ints:
    names = take(files.names, numbers)
    lengths = np.minimum(names.lengths, len(ending))
    endings = Blobs(names.data, names.starts + names.lengths - lengths, lengths)
    return numbers[look_up(endings, Blobs.of([ending])) == 0]


def _metadata_tables(files: Files, others: Ints) -> Ints:
    """Returns the tables that Hugging Face reads beside media, if they have a column of files."""
    basenames = split_at_last(take(files.names, others), "/")[1]
    stems, stem_of_file = distinct(
        Blobs(basenames.data, basenames.starts, basenames.lengths.clip(0, 9))
    )
    is_named = np.array([stem.lower() == "metadata." for stem in stems], bool)[stem_of_file]
    numbers = [
        number
        for number in others[is_named].tolist()
        if _TABLES.fullmatch(files.name(number).rpartition("/")[2])
    ]
    for number in [number for number in numbers if files.sizes[number]][:1]:
        # Parquet has its column names at the end.
        length = min(size := files.size(number), _TABLE_HEAD_BYTES)
        start = size - length if files.name(number).lower().endswith("parquet") else 0
        sample = files.store.peek(files, *np.array([[number], [start], [length]])).tobytes()
        # Without its NULs, the name is also found in UTF-16 text.
        if re.search(rb"(?i)file[_ ]name", sample.replace(b"\0", b"")):
            return np.array(numbers)
    return _no_files()


def _side_files(files: Files, rows: Ints, others: Ints, suffixes: Sequence[str]) -> dict[str, Side]:
    """Finds the files whose names are a row's stem, or its whole name, and then a wanted suffix."""
    names = take(files.names, others)
    endings, ending_of_file = distinct(split_at_last(names, ".")[1])
    wanted = {suffix.rpartition(".")[2] for suffix in suffixes}
    is_wanted = np.array([ending.lower() in wanted for ending in endings], bool)[ending_of_file]
    if not len(others := others[is_wanted]):
        return {}
    row_names = take(files.names, rows)
    row_stems = split_at_last(row_names, ".")[0]
    # Rows such as 0.jpg and 0.png share the side files of the first.
    first_rows = look_up(row_stems, row_stems)
    sides: dict[str, Side] = {}
    stems = take(files.names, others)
    for depth in range(_MAX_SUFFIX_PARTS):
        stems = split_at_last(stems, ".")[0]
        owners = look_up(stems, row_stems)
        by_name = look_up(stems, row_names) if not depth and (owners < 0).any() else owners * 0 - 1
        is_matched = ((owners >= 0) | (by_name >= 0)) & (stems.lengths > 0)
        matched, skipped = others[is_matched], stems.lengths[is_matched] + 1
        names = take(files.names, matched)
        texts, text_of_file = distinct(
            Blobs(names.data, names.starts + skipped, names.lengths - skipped)
        )
        # Many different endings are parts of names, as in "0.17.txt", and not kinds of files.
        for place, members in groups(text_of_file) if len(texts) <= _MAX_FIELDS else ():
            if (name := texts[place].lower()) in suffixes or name.rpartition(".")[2] in suffixes:
                numbers = sides.setdefault(name, Side(name, np.full(len(rows), -1))).numbers
                for owner_rows, sharing in (owners, first_rows), (by_name, np.arange(len(rows))):
                    found, chosen = np.full(len(rows) + 1, -1), owner_rows[is_matched][members]
                    found[chosen] = matched[members]  # Those with no owner go to the spare item.
                    np.copyto(numbers, found[sharing], where=found[sharing] >= 0)
        if not len(others := others[~is_matched]):
            break
        stems = take(stems, np.flatnonzero(~is_matched))
    return dict(sorted(sides.items()))
