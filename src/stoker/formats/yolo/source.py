"""Reads a YOLO dataset, with one row for each picture."""

from __future__ import annotations

import logging
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Ragged
from stoker.errors import DataError, OptionError
from stoker.features.follow.base import Declared, Frame
from stoker.features.image import Image
from stoker.features.labels import ClassLabel
from stoker.features.text import Name
from stoker.features.values import Value
from stoker.formats.annotated import FlipPairs, Geometry, check_options, first_flaws
from stoker.formats.annotated_files import choose_split
from stoker.formats.base import Locate, Reading, Source
from stoker.formats.yolo import labels
from stoker.formats.yolo.layout import Tree, settings_files
from stoker.formats.yolo.settings import Settings, check_shape, read_lines, read_settings
from stoker.storage.files import Extents, Files
from stoker.storage.links import describe_link
from stoker.storage.references import PathResolver

log = logging.getLogger("stoker")


def open_yolo(
    files: Files,
    *,
    locate: Locate,
    resolver: PathResolver,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    masks: bool | None = None,
    kpt_shape: Sequence[int] | None = None,
    flip_pairs: FlipPairs = None,
    frame: Frame | None = None,
) -> YoloSource:
    check_options(frame, masks, classes)
    tree, settings, base = _find_settings(files, locate, resolver)
    if classes is not None:
        settings = replace(settings, names=tuple(classes))
    elif not settings.names and (number := tree.class_list()) is not None:
        _check_links(tree.files.take([number]), resolver)
        settings = replace(settings, names=tuple(read_lines(tree.files, number)))
    if kpt_shape is not None:
        settings = replace(settings, kpt_shape=check_shape(kpt_shape))
    if not tree.pictures and not settings.splits:
        raise DataError(f"{tree.files.root} holds no pictures.")

    entries = settings.splits or tree.split_lists()
    splits = entries or tree.splits_by_folder()
    chosen = list(splits) if split == "all" else [choose_split(list(splits), split, files.root)]
    names = [name for key in chosen for name in splits[key]]
    if entries:
        unique = dict.fromkeys(names) if split == "all" else names
        names = [name for entry in unique for name in tree.pictures_of(entry, settings, base)]
    declared = Declared(
        frame or "upright",
        normalized=True,
        box_format="cxcywh",
        count=settings.kpt_shape and settings.kpt_shape[0],
    )
    pairs = settings.flip_pairs if flip_pairs is None else flip_pairs
    geometry = Geometry.of(declared, bool(masks), pairs)
    source = YoloSource(tree, names, settings, geometry, masks)
    _check_links(source.files, resolver)
    return source


def _check_links(files: Files, resolver: PathResolver) -> None:
    for number, real in resolver.within(files.root).escapes(files, np.arange(len(files))).items():
        raise OptionError(
            f"{files.label(number)} {describe_link(real)}. If you trust the link, pass "
            f"media_root=[{files.root!r}, ...] with the folder that it leads to."
        )


def _find_settings(
    files: Files, locate: Locate, resolver: PathResolver
) -> tuple[Tree, Settings, str]:
    """Returns the dataset's files, its settings, and the folder among them of the settings."""
    media_root = next(iter(resolver.first), None)
    if not files.is_folder:
        if len(files) > 1:
            raise OptionError("Open a YOLO dataset by its folder or by its YAML file.")
        settings = read_settings(files, 0)
        return Tree(locate(media_root or files.root)), settings, ""
    found = settings_files(files)
    usual = [n for n in found if posixpath.basename(files.name(n)).startswith("data.")]
    if len(found := usual or found) > 1:
        names = " and ".join(map(files.label, found[:2]))
        raise OptionError(f"{names} both describe a dataset. Open one of them.")
    settings = read_settings(files, found[0]) if found else Settings()
    if media_root:
        return Tree(locate(media_root)), settings, ""
    return Tree(files), settings, posixpath.dirname(files.name(found[0])) if found else ""


class YoloSource(Source):
    """Its files are the pictures, and then their label files."""

    files: Files

    def __init__(
        self,
        tree: Tree,
        names: list[str],
        settings: Settings,
        geometry: Geometry,
        masks: bool | None,
    ) -> None:
        self._names, self._classes = Blobs.of(map(os.fsencode, names)), len(settings.names)
        pictures = np.array([tree.numbers.get(name, -1) for name in names], np.int64)
        texts = np.array([*map(tree.label_of, names)], np.int64)
        has_picture, has_text = pictures >= 0, texts >= 0
        self.files = tree.files.take(np.append(pictures[has_picture], texts[has_text]))
        # For each row, the place of its file among the pictures or the label files, or else -1.
        self._pictures = np.where(has_picture, np.cumsum(has_picture) - 1, -1)
        self._texts = np.where(has_text, np.cumsum(has_text) - 1, -1)
        self._first_text = int(has_picture.sum())
        if names and not has_text.any():
            log.warning(
                "No picture in %s, such as %r, has a label file in labels/ or beside it, so all "
                "count as backgrounds.",
                *(self.files.root, names[0]),
            )
        self._index = labels.index_of(tree.files.take(texts[has_text]), settings.kpt_shape)
        has_masks = self._index.meta["has_polygons"] if masks is None else masks
        self._geometry = replace(geometry, has_masks=has_masks)
        category = ClassLabel(settings.names) if settings.names else Value("int64")
        self.features = {
            "image": Image(),
            "file_name": Name(),
            "objects": self._geometry.feature({"category": category}),
        }

    def __len__(self) -> int:
        return len(self._pictures)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        readers = {
            "image": self._read_pictures,
            "file_name": lambda rows, _: columns.take(self._names, rows),
            "objects": self._read_objects,
        }
        return {name: readers[name](rows, reading) for name in fields}

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        numbers = self._pictures[rows]
        numbers = numbers[numbers >= 0]
        extents = Extents(numbers, np.zeros_like(numbers), self.files.sizes[numbers])
        return extents if "image" in fields else None

    def _read_pictures(self, rows: Ints, reading: Reading) -> Blobs:
        numbers, lengths = self._pictures[rows], np.zeros(len(rows), np.int64)
        for index in np.flatnonzero(numbers < 0).tolist():
            reason = f"its list names a picture that is not under {self.files.root}. Restore it"
            reading.reject(index, reason, "image")
        found = self.files.read_whole(numbers[numbers >= 0], reading.runtime)
        lengths[numbers >= 0] = found.lengths
        return Blobs.packed(found.data, columns.offsets_of(lengths))

    def _read_objects(self, rows: Ints, reading: Reading) -> Column:
        index, texts = self._index, self._texts[rows]
        starts, ends = index.take("ends", np.maximum(texts + np.c_[[0, 1]], 0))
        numbers, offsets = columns.runs(starts, ends - starts), columns.offsets_of(ends - starts)
        flaws, classes = index.take("flaw", numbers), index.take("category", numbers)
        is_unknown = (classes >= self._classes) & bool(self._classes)
        for row, place in first_flaws(flaws | is_unknown, offsets):
            problem = labels.FLAWS[flaws[place]] or (
                f"has the class {classes[place]}, but the {self._classes} classes count from 0"
            )
            line = index.take("line", numbers[place : place + 1])[0]
            label = self.files.label(self._first_text + int(texts[row]))
            reading.reject(row, f"line {line} of {label} {problem}", "objects")
        items = self._geometry.read(index, numbers) | {"category": classes}
        return {name: Ragged(values, offsets) for name, values in items.items()}

    def describe(self, row: int) -> str:
        number = int(self._pictures[row])
        return self.files.label(number) if number >= 0 else os.fsdecode(self._names[row])

    def corrections(self) -> Sequence[str]:
        return ["its YOLO labels are read, and its folders are not classes"]
