"""Finds COCO's annotation files among other files, and names their kinds and splits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Blobs, take
from stoker.errors import DataError, OptionError, unknown_message
from stoker.formats.annotated_files import choose_split, with_suffixes
from stoker.formats.layout.splits import SPLIT_WORD
from stoker.formats.registry import FORMATS
from stoker.storage.compression import SUFFIXES, expand, plain_name
from stoker.storage.files import Files
from stoker.storage.leftovers import is_ignored

PLAIN_FOLDERS = "images/", "data/", "JPEGImages/"
_HEAD_BYTES = 1 << 20
# With more JSON files than this in a folder, only those with COCO's usual names are looked at.
_MAX_FILES = 64
_MAX_DEPTH = 3
_TABLES = "parquet", "arrow", "tar", "tfrecord", "tfrecords", "record", "rec", "csv", "jsonl"
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_LIST = re.compile(rb'[\s,:]*(?:"(images|annotations)"\s*:\s*)?\[\s*\{')
_KEYS = {b"images": rb'"(?:file_name|coco_url)"\s*:', b"annotations": rb'"image_id"\s*:'}
_KINDS = "instances|captions|person_keypoints|stuff|panoptic|image_info"
_KIND = re.compile(rf"({_KINDS})_(.+)")
_USUAL_NAME = re.compile(rf"(?:{_KINDS})_|coco\.json".encode())


class Document(NamedTuple):
    """One annotation file."""

    number: int
    folder: str  # Relative to the root of the files. It is empty or ends in "/".
    stem: str
    kind: str  # Such as "instances" or "captions", or empty if the name does not say.


def _starts_as_coco(files: Files, number: int) -> bool:
    """Whether the file starts with an object that has COCO's list of images or of annotations."""
    head = expand(files.take([number])).read_head(0, _HEAD_BYTES)
    if not (start := _START.match(head)):
        return False
    data = np.frombuffer(head, np.uint8)[start.end() :]
    (starts, lengths, _, used, _, _), _ = _native.split_json_values(data)
    # The last value is usually cut off by the end of the head.
    parts = [*Blobs(data, starts, lengths), data[used:].tobytes()]
    return any(
        _LIST.match(value) and re.search(_KEYS[key[1:-1]], value)
        for key, value in zip(parts[::2], parts[1::2], strict=False)
        if key[1:-1] in _KEYS
    )


def _json_files(files: Files) -> Iterator[Document]:
    numbers = np.arange(len(files))
    if files.searched:
        numbers = with_suffixes(files, ["json", *(suffix[1:] for suffix in SUFFIXES)])
    if files.searched and len(numbers) > _MAX_FILES:
        names = b"\0".join(take(files.names, numbers))
        ends = np.cumsum(files.names.lengths[numbers] + 1)
        matches = [match.start() for match in _USUAL_NAME.finditer(names)]
        numbers = numbers[np.unique(np.searchsorted(ends, matches, "right"))][: 16 * _MAX_FILES]
    for number in numbers.tolist():
        folder, slash, base = (path := files.name(number)).rpartition("/")
        is_near = path.count("/") <= _MAX_DEPTH and not is_ignored(path)
        if not files.searched or (is_near and plain_name(base).endswith(".json")):
            stem = re.sub(r"(?i)\.json(\.\w+)?$", "", base)
            named = _KIND.fullmatch(stem)
            kind, stem = named.groups() if named else ("", stem)
            yield Document(number, folder + slash, stem, kind)


def find_documents(files: Files) -> list[Document]:
    """Returns the files that the user named, or else those that look like annotations."""
    found = _json_files(files)
    return [one for one in found if not files.searched or _starts_as_coco(files, one.number)]


def detect(listed: Files, is_named: bool) -> Files | None:
    """Returns the files if they are COCO's annotations, or a folder with those and pictures."""
    return listed if is_named or _is_coco(listed) else None


def _is_coco(files: Files) -> bool:
    is_all_json = all(plain_name(name).endswith(".json") for name in files.each_name())
    if not files.is_folder and (len(files) > _MAX_FILES or not is_all_json):
        return False
    try:
        found = [one for one in _json_files(files) if _starts_as_coco(files, one.number)]
    except DataError:
        return False  # The opener of JSON reports a damaged file.
    if not found or (not files.is_folder and len(found) < len(files)):
        return False
    # Beside tables or shards, and without pictures, the annotations are not the data.
    has_pictures = len(with_suffixes(files, FORMATS["images"].suffixes))
    if not has_pictures and len(with_suffixes(files, _TABLES)):
        return False
    from stoker.formats.coco.index import index_of

    meta = index_of(files, min(found, key=lambda one: files.sizes[one.number]).number).meta
    # A file with only one of COCO's lists is a plain table.
    has_second_list = not {"annotations", "categories"}.isdisjoint(meta.get("counts", ()))
    return has_second_list and "file_name" in meta["has"]


def of_kind(documents: list[Document], kind: str | None, root: str) -> list[Document]:
    """Returns the files of one kind. The default is "instances", or else the only kind."""
    kinds = sorted({one.kind or "instances" for one in documents})
    if kind is None:
        kind = kinds[0] if len(kinds) == 1 else "instances"
    if kind not in kinds:
        raise OptionError(f"In {root}: {unknown_message('kind of annotations', kind, kinds)}")
    return [one for one in documents if (one.kind or "instances") == kind]


def split_name(document: Document) -> str:
    """Returns the file's name or folder, whichever has a word such as "train", or else its name."""
    names = document.stem, *reversed(document.folder.split("/"))
    return next(filter(SPLIT_WORD.search, names), document.stem)


def of_split(documents: list[Document], split: str | None, files: Files) -> list[Document]:
    """Returns the files of a split. A folder with several needs `split`."""
    if split == "all" or (split is None and (len(documents) == 1 or not files.is_folder)):
        return documents
    splits = {split_name(one): one for one in documents}
    if len(splits) < len(documents):
        splits = {files.name(one.number): one for one in documents}
    return [splits[choose_split(list(splits), split, files.root)]]


def picture_folders(document: Document) -> list[str]:
    """Returns the usual folders of a file's pictures, from the folder that holds the dataset."""
    names = dict.fromkeys([split_name(document), *SPLIT_WORD.findall(split_name(document))])
    patterns = "{}/", "images/{}/", "{}/images/", "{}_images/"
    named = [pattern.format(name) for name in names if name.strip(".") for pattern in patterns]
    return [*named, *PLAIN_FOLDERS]
