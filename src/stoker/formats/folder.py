"""Folders in which each file is a sample, and sub-folders are classes."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Ints, take, unread_files, with_nulls
from stoker.errors import OptionError
from stoker.features.audio import Audio
from stoker.features.base import Feature
from stoker.features.extensions import image_feature
from stoker.features.labels import ClassLabel
from stoker.features.text import Name
from stoker.features.video import Video
from stoker.formats.base import Reading, Source
from stoker.formats.layout.classes import find_classes
from stoker.formats.layout.plan import Layout
from stoker.formats.side_files import check_links, side_fields
from stoker.storage.archives.store import deflated_members, read_intact
from stoker.storage.files import Extents, Files
from stoker.storage.names import starting_with
from stoker.storage.references import PathResolver

_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE

# The options `side_files`, `parallel` and `metadata` take effect in `find_layout`.


def open_images(
    files: Files,
    *,
    layout: Layout,
    resolver: PathResolver,
    image_decode: str | None = None,
    classes: Sequence[str] | None = None,
    side_files: bool | Sequence[str] = True,
    parallel: bool | Sequence[str] = True,
    metadata: bool = True,
    include_paths: bool = False,
) -> Source:
    return _open(layout, resolver, "image", image_feature(image_decode), classes, include_paths)


def open_audio(
    files: Files,
    *,
    layout: Layout,
    resolver: PathResolver,
    classes: Sequence[str] | None = None,
    side_files: bool | Sequence[str] = True,
    parallel: bool | Sequence[str] = True,
    metadata: bool = True,
    include_paths: bool = False,
) -> Source:
    return _open(layout, resolver, "audio", Audio(), classes, include_paths)


def open_videos(
    files: Files,
    *,
    layout: Layout,
    resolver: PathResolver,
    classes: Sequence[str] | None = None,
    side_files: bool | Sequence[str] = True,
    parallel: bool | Sequence[str] = True,
    metadata: bool = True,
    include_paths: bool = False,
) -> Source:
    return _open(layout, resolver, "video", Video(), classes, include_paths)


def _open(
    layout: Layout,
    resolver: PathResolver,
    field: str,
    feature: Feature,
    classes: Sequence[str] | None,
    include_paths: bool,
) -> Source:
    if layout.attached and len(layout.attached.tables):
        from stoker.formats.metadata import open_metadata

        if (source := open_metadata(layout, resolver, field, feature, include_paths)) is not None:
            return source
    folder = FolderSource(layout, field, feature, classes, include_paths)
    check_links(folder.files, folder.sides, resolver.within(layout.listed.root))
    return folder


class FolderSource(Source):
    """One row for each media file, with its side files, and a `label` if sub-folders are classes.

    `files` holds the media files in the order of the rows, and then the side files.
    """

    files: Files

    def __init__(
        self,
        layout: Layout,
        field: str,
        feature: Feature,
        classes: Sequence[str] | None = None,
        include_paths: bool = False,
    ) -> None:
        if isinstance(classes, str):
            raise OptionError(f"classes is a list of names, not the text {classes!r}.")
        self._field, self._media = field, layout.files
        self._classes = find_classes(layout, classes)
        self._paths = take(layout.data.names, layout.chosen) if include_paths else None
        self.features: dict[str, Feature] = {field: feature}
        if self._classes.names:
            self.features["label"] = ClassLabel(self._classes.names)
        if include_paths:
            self.features["path"] = Name()
        self.files, self.sides = side_fields(layout, self.features)
        self.features |= {name: side.feature for name, side in self.sides.items()}
        self._corrections = [*layout.attached.corrections] if layout.attached else []
        is_renamed = layout.attached and layout.attached.folder_names and self._classes.names
        if self._classes.renumbered or is_renamed:
            self._corrections.append(
                "its classes are numbered across all splits, and a split's folder is never a class"
            )

    def __len__(self) -> int:
        return len(self._media)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {name: self._read(rows, name, reading) for name in fields}

    def _read(self, rows: Ints, name: str, reading: Reading) -> Column:
        if name != self._field and name not in self.sides:
            if name == "path":
                return take(self._paths, rows)
            labels = self._classes.labels[rows]
            return with_nulls(labels[labels >= 0], labels >= 0)
        extents, valid = self._extents(rows, name)
        if name in reading.on_demand and not deflated_members(self.files, extents.numbers).any():
            return with_nulls(unread_files(self.files, *extents), valid)
        values, problems = read_intact(self.files, extents, reading.runtime)
        for index, reason in problems.items():
            reading.reject(int(np.flatnonzero(valid)[index]), reason, name)
        is_text = name in self.sides and self.sides[name].is_text
        return with_nulls(_trimmed(values) if is_text else values, valid)

    def _extents(self, rows: Ints, name: str) -> tuple[Extents, Any]:
        """Returns the bytes of a field, and a mask of the rows that have it."""
        side = self.sides.get(name)
        numbers = rows if side is None else side.numbers[rows]
        valid = numbers >= 0
        numbers = numbers[valid]
        if side is None or side.spans is None:
            return Extents(numbers, np.zeros_like(numbers), self.files.sizes[numbers]), valid
        return Extents(numbers, *side.spans[:, rows[valid]]), valid

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        stored = [name for name in fields if name == self._field or name in self.sides]
        parts = [self._extents(rows, name)[0] for name in stored]
        return Extents(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def describe(self, row: int) -> str:
        return self._media.label(row)

    def hashed_files(self) -> Files:
        return self._media

    def identity(self) -> Any:
        return [len(self), self._media.content_digest()]

    def corrections(self) -> Sequence[str]:
        return self._corrections


def _as_utf8(text: bytes) -> bytes:
    try:
        return text.decode("utf-16").encode() if text.startswith(_UTF16_MARKS) else text
    except UnicodeDecodeError:
        return text  # Its feature rejects it.


def _trimmed(texts: Blobs) -> Blobs:
    """Removes the byte order mark and the final line break that editors add to a text file.

    UTF-16, which Windows writes with such a mark, becomes UTF-8.
    """
    if any(len(starting_with(texts, mark)) for mark in _UTF16_MARKS):
        texts = Blobs.of(map(_as_utf8, texts))
    data, starts, lengths = texts.data, texts.starts.copy(), texts.lengths.copy()
    marked = starting_with(texts, codecs.BOM_UTF8)
    starts[marked] += len(codecs.BOM_UTF8)
    lengths[marked] -= len(codecs.BOM_UTF8)
    for byte in b"\n\r":
        chosen = np.flatnonzero(lengths)
        lengths[chosen] -= data[starts[chosen] + lengths[chosen] - 1] == byte
    return Blobs(data, starts, lengths)
