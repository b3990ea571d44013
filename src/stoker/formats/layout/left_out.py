"""Checks that choosing one format for a folder leaves out only side files, and never rows."""

from __future__ import annotations

import re

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError
from stoker.formats import registry
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.storage.compression import plain_name
from stoker.storage.files import Files

_DIGITS = re.compile(r"\d+")
# Parquet writers put the codec before the suffix, as in "part-0.snappy.parquet".
_SUFFIX = re.compile(r"(\.(snappy|zstd|gzip|gz|lz4|br))?\.[^./]*$")
_SHARD_STEM = re.compile(r"(.+)-\d+-of-\d+")
_SIDE_FILE_NAME = re.compile(
    r"(?<![a-z])(label(map)?|class(es|name)?|categories|synset|vocab(ulary)?|token(izer|s_map)"
    r"|stat(istic)?s|summary|sizes|counts|meta(data)?|info|schema|config|manifest|index|mapping"
    r"|dictionary|submission|samplesubmission|checksum|readme|note)s?(?![a-z])",
    re.IGNORECASE,
)
# The start of an array of objects, or an object on the first line that another one follows.
_JSON_ROWS = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*\{|\{.*\}\s*\n\{)")
_JSON_HEAD_BYTES, _MAX_JSON_SAMPLES = 64 << 10, 8
# Side files are small if they total no more than this size, or this fraction of the data.
_SMALL_BYTES, _SMALL_FRACTION = 1 << 20, 0.1
# These formats usually hold media, so a much smaller table beside them only describes them.
_CONTAINERS = ("webdataset", "tfrecord", "array_record", "recordio")


def check_same_series(files: Files, name: str, chosen: Ints, others: Ints) -> None:
    """Refuses a file among `others` that continues a series of the `chosen` files.

    Media files are in one series if they share a folder, and other files are if their names
    differ only in digits. A file with the same stem as a chosen one is a side file of it.
    """
    media = registry.FORMATS[name].media

    def stem(path: str) -> str:
        folder, slash, base = path.rpartition("/")
        return folder + slash + base.partition(".")[0]

    def series(path: str) -> str | None:
        pattern = path.rpartition("/")[0] if media else _DIGITS.sub("0", stem(path))
        return pattern if media or "0" in pattern.rpartition("/")[2] else None

    paths = [*files.take(chosen).each_name()]
    stems, examples = set(map(stem, paths)), {series(path): path for path in paths}
    for path in files.take(others).each_name():
        if stem(path) not in stems and (key := series(path)) is not None and key in examples:
            raise OptionError(
                f"{files.root}{path} seems to be more of the same data as {examples[key]}, but "
                f"has another format. Convert it, or pass format={name!r} to leave it out."
            )


def check_other_tables(
    files: Files, name: str, chosen: Ints, others: dict[str, Ints], split: str | None
) -> None:
    """Refuses tables or records in other formats, unless they are side files of the chosen ones.

    Args:
        files: All the files.
        name: The format that was chosen, which is not a media format.
        chosen: The numbers of the files in that format.
        others: The numbers of the files in each other format of tables or records.
        split: The split that will be read. Files outside it would not be read in any case.
    """
    paths = [*files.take(chosen).each_name()]
    stems, data_bytes = _stems_of_copies(paths), files.sizes[chosen].sum()
    required_text = (
        split if split and split != "all" and any(split in path for path in paths) else ""
    )
    for other_format, numbers in others.items():
        is_candidate = [
            required_text in path and _stem(path) not in stems and registry.suffix_of(path) != "idx"
            for path in files.take(numbers).each_name()
        ]
        numbers = numbers[np.array(is_candidate) & (files.sizes[numbers] > 0)]
        size = files.sizes[numbers].sum()
        is_much_smaller = size <= _SMALL_FRACTION * data_bytes
        if is_much_smaller and name in _CONTAINERS and other_format not in _CONTAINERS:
            continue
        if is_much_smaller or size <= _SMALL_BYTES:
            numbers = _without_side_files(files, other_format, numbers)
        if len(numbers):
            raise OptionError(
                f"{files.root} holds data in two formats: {name!r}, such as {paths[0]}, and "
                f"{other_format!r}, such as {files.name(numbers[0])}. Pass format={name!r} or "
                f"format={other_format!r} to read one of them. To read both, convert one, or open "
                "each and combine them with stoker.blend."
            )


def _stem(path: str) -> str:
    return _SUFFIX.sub("", plain_name(path))


def _stems_of_copies(paths: list[str]) -> set[str]:
    """Returns the stems that a copy of these files in another format would have.

    A set of shards such as data/train-00000-of-00004 can also have a single file named "train"
    as its copy, in the same folder or in one above it.
    """
    stems = set(map(_stem, paths))
    for unsharded_stem in {match[1] for stem in stems if (match := _SHARD_STEM.fullmatch(stem))}:
        *folders, base = unsharded_stem.split("/")
        stems.update("/".join([*folders[:depth], base]) for depth in range(len(folders) + 1))
    return stems


def _without_side_files(files: Files, format: str, numbers: Ints) -> Ints:
    """Drops the small files that are side files, judged by name and content."""
    if format == "text":
        return numbers[:0]
    names = files.take(numbers).each_name()
    numbers = numbers[np.array([not _SIDE_FILE_NAME.search(name) for name in names], bool)]
    if format != "json" or not len(numbers):
        return numbers
    return _json_with_rows(files, numbers)


def are_settings(files: Files, numbers: Ints) -> bool:
    """Whether all these JSON files are side files, by both their names and their content."""
    are_named = all(map(_SIDE_FILE_NAME.search, files.take(numbers).each_name()))
    return are_named and not len(_json_with_rows(files, numbers))


def _json_with_rows(files: Files, numbers: Ints) -> Ints:
    # A JSON file that is a single object, or a list of plain values, holds settings or names.
    sample = sample_evenly(numbers, _MAX_JSON_SAMPLES)
    named_heads = zip(
        files.take(sample).each_name(), read_heads(files, sample, _JSON_HEAD_BYTES), strict=True
    )
    is_data = [
        plain_name(n) != n.lower() or bool(_JSON_ROWS.match(head)) for n, head in named_heads
    ]
    return sample[np.array(is_data)]
