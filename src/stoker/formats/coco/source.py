"""Reads COCO's annotations, with one row for each picture."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Ragged
from stoker.errors import DataError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.follow.base import Declared, Frame
from stoker.features.image import Image
from stoker.features.labels import ClassLabel
from stoker.features.text import Name, Text
from stoker.features.values import Value
from stoker.formats.annotated import (
    FlipPairs,
    Geometry,
    check_options,
    first_flaws,
    read_lists,
    read_texts,
)
from stoker.formats.base import Reading, Reject, Source, locate_rows
from stoker.formats.coco import categories, layout
from stoker.formats.coco.document import FIRST_WHOLE_ID
from stoker.formats.coco.index import FLAWS, check, index_of
from stoker.formats.layout.splits import SPLIT_WORD
from stoker.storage.files import Files
from stoker.storage.index import Index
from stoker.storage.references import PathResolver

log = logging.getLogger("stoker")

_PROBES = 4


def open_coco(
    files: Files,
    *,
    resolver: PathResolver,
    split: str | None = None,
    annotations: str | None = None,
    classes: Sequence[str] | None = None,
    masks: bool | None = None,
    flip_pairs: FlipPairs = None,
    frame: Frame | None = None,
) -> CocoSource:
    check_options(frame, masks, classes)
    if not (documents := layout.find_documents(files)):
        raise DataError(f"{files.root} holds no JSON file with COCO's images and annotations.")
    documents = layout.of_kind(documents, annotations, files.root)
    chosen = layout.of_split(documents, split, files)
    # Every split is indexed, so that a class has one number even if some splits lack it.
    indexes = {one: index_of(files, one.number) for one in documents}
    numbering = categories.Classes(
        [index.meta.get("categories", ()) for index in indexes.values()], classes
    )
    parts = []
    for document in chosen:
        index, label = indexes[document], files.label(document.number)
        check(index, label)
        if orphans := index.meta["orphans"]:
            log.warning("In %s, %d annotations have no image, and are left out.", label, orphans)
        prefix, resolver = _find_pictures(index, document, files, resolver)
        parts.append(_Part(index, prefix, *numbering.table(index.meta["categories"], label)))
    has = {name for index in indexes.values() for name in index.meta.get("has", ())}
    listed = [category for part in parts for category in part.index.meta["categories"]]
    count = max(index.meta.get("most_points", 0) for index in indexes.values())
    declared = Declared(
        frame or "upright",
        normalized=False,
        box_format="xywh" if "bbox" in has else None,
        count=count or None,
        flip_pairs=categories.flip_pairs([one for one in listed if len(one["points"]) <= count]),
        size_fields=("width", "height") if has >= {"width", "height"} else (),
        frame_is_given=frame is not None,
    )
    geometry = Geometry.of(declared, "outline" in has if masks is None else masks, flip_pairs)
    own_files = files.take(document.number for document in chosen)
    return CocoSource(own_files, parts, resolver, geometry, has, numbering.names)


def _find_pictures(
    index: Index, document: layout.Document, files: Files, resolver: PathResolver
) -> tuple[bytes, PathResolver]:
    """Returns the folder to put before a file's picture names, and a resolver that allows it."""
    count, own = index.length("image_id"), files.root + document.folder
    rows = np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64))
    names, folders = list(read_texts(index, "file_name", rows)), layout.picture_folders(document)
    candidates = [(folder, resolver) for folder in ["", *folders]]
    parent, _, last = own.removesuffix("/").rpartition("/")
    if "annotation" in last.lower():
        # Only these folders are allowed, and not all of the parent, which the user did not name.
        for folder in folders:
            # The file's name came with the data, so it can choose only the folder of a split.
            is_usual = folder in layout.PLAIN_FOLDERS or SPLIT_WORD.search(folder)
            guessed = (*resolver.guessed, *([(f"{parent}/", folder)] if is_usual else []))
            candidates.append((f"{parent}/{folder}", replace(resolver, guessed=guessed)))
        if document.folder:
            candidates.append((f"{parent}/", resolver))
    best, fewest_missing = ("", resolver), len(names)
    for folder, trial in candidates:
        paths = Blobs.of(os.fsencode(folder) + name for name in names)
        # A folder behind a forbidden link is chosen too, so that the error names the link.
        lenient = replace(trial, allowed=(*trial.allowed, "/"))
        found = lenient.find(paths, Blobs.of([os.fsencode(own)] * len(names)))
        if len(found.problems) < fewest_missing:
            best, fewest_missing = (folder, trial), len(found.problems)
        if not fewest_missing:
            break
    return os.fsencode(best[0]), best[1]


@dataclass(frozen=True)
class _Part:
    """One annotation file."""

    index: Index
    prefix: bytes  # What comes before each `file_name`.
    category_ids: Ints  # In ascending order.
    classes: Ints  # The class of each of `category_ids`.

    def classes_of(self, ids: Ints) -> Ints:
        """Returns the class of each category, or -1 if the file does not list it."""
        places = np.searchsorted(self.category_ids, ids)
        is_listed = np.append(self.category_ids, 0)[places] == ids
        return np.where(is_listed, np.append(self.classes, -1)[places], -1)


class CocoSource(Source):
    files: Files
    path_fields = ("image",)

    def __init__(
        self,
        files: Files,
        parts: Sequence[_Part],
        resolver: PathResolver,
        geometry: Geometry,
        has: set[str],
        classes: Sequence[str],
    ) -> None:
        self.files, self.resolver, self._parts, self._geometry = files, resolver, parts, geometry
        self._starts = columns.offsets_of([part.index.length("image_id") for part in parts])
        self._text_ids = any(part.index.meta["text_ids"] for part in parts)
        integer = Value("int64")
        features: dict[str, Feature] = {
            "image": Image(),
            "image_id": Text() if self._text_ids else integer,
            "file_name": Name(),
            **dict.fromkeys(geometry.declared.size_fields, integer),
        }
        labels: dict[str, Feature] = {}
        if classes and "category_id" in has:
            labels["category"] = ClassLabel(tuple(classes))
        labels |= {n: integer for n in ("category_id", "id") if n in has and f"text_{n}" not in has}
        labels["iscrowd"] = integer
        if "area" in has:
            labels["original_area"] = Value("float64")
        self._labels = list(labels)
        if not has.isdisjoint(["bbox", "category_id", "outline"]) or geometry.declared.count:
            features["objects"] = geometry.feature(labels)
        if "caption" in has:
            features["captions"] = nested.Sequence(Text())
        self.features = features

    def __len__(self) -> int:
        return int(self._starts[-1])

    def shard_starts(self) -> Ints:
        return self._starts

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if len(self._parts) == 1 or not len(rows):
            return self._read_part(self._parts[0], rows, fields, reading.reject)
        numbers, inner = locate_rows(self._starts, rows)
        pieces = []
        for number, places in columns.groups(numbers):

            def reject(index: int, reason: str, field: str | None = None, at: Any = places) -> None:
                reading.reject(int(at[index]), reason, field)

            pieces.append(self._read_part(self._parts[number], inner[places], fields, reject))
        order = np.argsort(np.argsort(numbers, kind="stable"))
        return columns.take(columns.concat(pieces), order)

    def _read_part(
        self, part: _Part, rows: Ints, fields: Sequence[str], reject: Reject
    ) -> dict[str, Column]:
        index, result = part.index, dict[str, Column]()
        for name in fields:
            if name == "objects":
                result[name] = self._read_objects(part, read_lists(index, "order", rows), reject)
            elif name == "captions":
                result[name] = _read_captions(index, read_lists(index, "order", rows), reject)
            elif name == "image" and part.prefix:
                result[name] = Blobs.of(
                    part.prefix + n for n in read_texts(index, "file_name", rows)
                )
            elif name in ("image", "file_name"):
                result[name] = read_texts(index, "file_name", rows)
            elif name == "image_id" and self._text_ids:
                keys = read_texts(index, "image_key", rows)
                result[name] = Blobs.of(map(_id_text, keys))
            else:
                result[name] = index.take(name, rows)
        return result

    def _read_objects(self, part: _Part, lists: Ragged, reject: Reject) -> Column:
        index, numbers = part.index, lists.values
        items, flaws = self._geometry.read(index, numbers), index.take("flaw", numbers)
        flaws[(flaws == 1) & ("bbox" not in items)] = 0
        for row, place in first_flaws(flaws, lists.offsets):
            reject(row, f"{_name(index, numbers[place])} {FLAWS[flaws[place]]}", "objects")
        for name in self._labels:
            if name == "category":
                items[name] = part.classes_of(index.take("category_id", numbers))
                for row, place in first_flaws(items[name] < 0, lists.offsets):
                    problem = "has a category_id that is not among the categories"
                    reject(row, f"{_name(index, numbers[place])} {problem}", "objects")
            elif name == "original_area":
                items[name] = index.take("area", numbers)
            else:
                values = index.take(name, numbers).astype(np.int64)
                items[name] = np.where(values < FIRST_WHOLE_ID, -1, values)
        return {name: Ragged(values, lists.offsets) for name, values in items.items()}

    def describe(self, row: int) -> str:
        (number,), inner = locate_rows(self._starts, np.array([row]))
        key = read_texts(self._parts[number].index, "image_key", inner)[0]
        return f"{self.files.label(int(number))}, image {key.decode(errors='replace')}"

    def corrections(self) -> Sequence[str]:
        return ["its COCO annotations are read, and its rows are the images that they list"]


def _read_captions(index: Index, lists: Ragged, reject: Reject) -> Ragged:
    flaws = index.take("flaw", lists.values)
    for row, place in first_flaws(flaws == 3, lists.offsets):
        reject(row, f"{_name(index, lists.values[place])} {FLAWS[3]}", "captions")
    return Ragged(read_texts(index, "caption", lists.values), lists.offsets)


def _id_text(key: bytes) -> bytes:
    with suppress(ValueError):
        key = str(json.loads(key)).encode(errors="replace")
    return key


def _name(index: Index, number: int) -> str:
    stated = int(index.take("id", np.array([number]))[0])
    return f"annotation {stated}" if stated >= FIRST_WHOLE_ID else f"item {number} of annotations"
