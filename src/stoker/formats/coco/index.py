"""The index of one COCO file, which holds all that is read of it.

Besides the arrays of `formats/annotated.py`, it has:

- for each picture, `image_id`, `width`, `height`, and the texts `file_name` and `image_key`,
  which is the id as JSON;
- for each annotation, `id`, `category_id`, `area`, `iscrowd` and the text `caption`;
- `order`, which lists the annotations picture by picture, and `order_ends`.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Ints, offsets_of
from stoker.errors import DataError
from stoker.formats.annotated import ListWriter
from stoker.formats.coco import document
from stoker.formats.coco.document import FIRST_WHOLE_ID, Ids
from stoker.storage.cache import progress
from stoker.storage.compression import expand
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_VERSION = 1
_MAX_POINTS = 1 << 12
FLAWS = (
    "",
    "has a bbox that is not four numbers",
    f"has keypoints that are not up to {_MAX_POINTS} triples of x, y and visibility",
    "has a caption that is not text",
)
_IMAGE_KEYS = "id", "file_name", "coco_url", "width", "height"
_ANNOTATION_KEYS = (
    *("id", "image_id", "category_id", "bbox", "area", "iscrowd"),
    *("segmentation", "keypoints", "caption", "segments_info"),
)
_ARRAYS = {"i8": "image_id width height id category_id", "f8": "bbox area", "u1": "iscrowd flaw"}


def index_of(files: Files, number: int) -> Index:
    return open_index("coco", _VERSION, expand(files.take([number])), _build, partial_reads=True)


def _build(files: Files, writer: IndexWriter) -> dict[str, Any]:
    builder = _Builder(writer, label := files.label(0))
    add = {"images": builder.images, "annotations": builder.annotations}
    with files.open(0) as file, progress("Indexing", int(files.sizes[0]) or None) as bar:
        try:
            for key, items in document.lists_in(file.read, label):
                if key in add:
                    add[key](items)
                elif key == "categories":
                    builder.categories(items)
                builder.counts[key] += len(items)
                bar.update(int(items.lengths.sum()))
        except document.NotOneObjectError as error:
            return {"refusal": str(error)}
    return builder.finish()


class _Builder:
    def __init__(self, writer: IndexWriter, label: str) -> None:
        self._writer, self._label, self._ids = writer, label, Ids()
        self.counts: Counter[str] = Counter()  # The items so far in each list of the file.
        self._has: set[str] = set()  # The entries that some item has.
        self._texts = {
            name: ListWriter(writer, name)
            for name in ("file_name", "image_key", "outline", "caption")
        }
        self._points, self._most_points = ListWriter(writer, "points", np.float64), 0
        self._pieces: dict[str, list[Ints]] = defaultdict(lambda: [np.empty(0, np.int64)])
        self._categories: list[dict[str, Any]] = []
        for dtype, names in _ARRAYS.items():
            for name in names.split():
                writer.append(name, np.empty(0, dtype))

    def _entries(self, items: Blobs, key: str, names: tuple[str, ...]) -> dict[str, Blobs]:
        return document.entries(items, names, f"In {self._label}, {key!r}", self.counts[key])

    def _note(self, name: str, flags: NDArray[Any]) -> None:
        if flags.any():
            self._has.add(name)

    def images(self, items: Blobs) -> None:
        texts = self._entries(items, "images", _IMAGE_KEYS)
        ids = self._ids.of(texts["id"])
        self._pieces["images"].append(ids)
        self._writer.append("image_id", ids)
        self._texts["image_key"].append(texts["id"].data, texts["id"].lengths)
        names, lengths, _ = document.strings(texts["file_name"])
        if not lengths.any():  # LVIS has only URLs, which end in COCO's folder and file.
            urls, lengths, _ = document.strings(texts["coco_url"])
            ends = Blobs.of(
                b"/".join(url.split(b"/")[-2:]) for url in Blobs.packed(urls, offsets_of(lengths))
            )
            names, lengths = ends.data, ends.lengths
        self._texts["file_name"].append(names, lengths)
        self._note("file_name", lengths)
        for name in ("width", "height"):
            sides = np.nan_to_num(document.numbers(texts[name])).clip(0, 1 << 31)
            self._writer.append(name, np.rint(sides).astype(np.int64))
            self._note(name, sides)

    def annotations(self, items: Blobs) -> None:
        texts, append = self._entries(items, "annotations", _ANNOTATION_KEYS), self._writer.append
        self._pieces["annotations"].append(self._ids.of(texts["image_id"]))
        for name in ("id", "category_id"):
            append(name, ids := self._ids.of(texts[name]))
            self._note(f"text_{name}", (ids < FIRST_WHOLE_ID) & (ids != Ids.MISSING))
        for name in ("id", "category_id", "area", "caption", "segments_info"):
            self._note(name, texts[name].lengths)
        append("area", document.numbers(texts["area"]))
        append("iscrowd", document.flags(texts["iscrowd"]).astype(np.uint8))

        numbers, lengths, is_bad = document.number_lists(texts["bbox"])
        boxes, has_box = np.zeros((len(items), 4)), lengths == 4
        boxes[has_box] = numbers[np.repeat(has_box, lengths)].reshape(-1, 4)
        append("bbox", boxes.reshape(-1))
        self._note("bbox", lengths | is_bad)

        numbers, lengths, bad_points = document.number_lists(texts["keypoints"])
        bad_points |= (lengths % 3 > 0) | (lengths > 3 * _MAX_POINTS)
        self._points.append(numbers[np.repeat(~bad_points, lengths)], lengths * ~bad_points)
        self._most_points = max(self._most_points, int((lengths * ~bad_points).max()) // 3)

        captions, lengths, bad_caption = document.strings(texts["caption"])
        self._texts["caption"].append(captions, lengths)
        append("flaw", np.select([bad_caption, bad_points, ~has_box], [3, 2, 1]).astype(np.uint8))

        outlines = _without_indentation(texts["segmentation"])
        self._texts["outline"].append(outlines.data, outlines.lengths)
        self._note("outline", outlines.lengths > len("[[ ]]"))

    def categories(self, items: Blobs) -> None:
        texts = self._entries(items, "categories", ("id", "name", "keypoints"))
        ids = self._ids.of(texts["id"]).tolist()
        for number, *values in zip(ids, *texts.values(), strict=True):
            key, name, points = (json.loads(v.decode(errors="replace") or "null") for v in values)
            name = str(key if name is None else name)
            points = [*map(str, points)] if isinstance(points, list) else []
            self._categories.append({"id": number, "name": name, "points": points[:_MAX_POINTS]})

    def finish(self) -> dict[str, Any]:
        images, owners = (np.concatenate(self._pieces[key]) for key in ("images", "annotations"))
        meta = {
            "counts": self.counts,
            "has": sorted(self._has),
            "categories": self._categories,
            "most_points": self._most_points,
            "text_ids": bool((images < FIRST_WHOLE_ID).any()),
        }
        by_id = np.argsort(images, kind="stable")
        ordered = images[by_id]
        if len(repeats := np.flatnonzero(ordered[1:] == ordered[:-1])):
            first, second = by_id[repeats[0] :][:2]
            meta["refusal"] = (
                f"In {self._label}, the images {first} and {second} (counted from 0) have the same "
                "id or none, so it is unclear which has the annotations. Give each its own id."
            )
        places = np.searchsorted(ordered, owners)
        is_found = (np.append(ordered, Ids.MISSING)[places] == owners) & (owners != Ids.MISSING)
        rows = by_id[places[is_found]]
        ListWriter(self._writer, "order", np.int64).append(
            np.flatnonzero(is_found)[np.argsort(rows, kind="stable")],
            np.bincount(rows, minlength=len(images)),
        )
        return meta | {"orphans": len(owners) - len(rows)}


def _without_indentation(texts: Blobs) -> Blobs:
    """Removes the white space of texts that span lines, since it can be most of the file."""
    if not (texts.data == ord("\n")).any():
        return texts
    is_kept = texts.data > ord(" ")
    ends = np.append(0, texts.starts + texts.lengths)
    return Blobs.packed(texts.data[is_kept], np.searchsorted(np.flatnonzero(is_kept), ends))


def check(index: Index, label: str) -> None:
    """Raises if the file cannot be read as COCO's annotations."""
    if refusal := index.meta.get("refusal"):
        raise DataError(refusal)
    if "file_name" not in index.meta["has"]:
        raise DataError(f"{label} has no list of images with a file_name, which COCO's JSON needs.")
    if "segments_info" in index.meta["has"]:
        raise DataError(
            f"{label} has panoptic annotations, which are not read as COCO. Open its table with "
            'field="annotations", and decode its PNG files with stoker.Mask(colors="panoptic").'
        )
