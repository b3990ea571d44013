"""Folders in which each file is a sample, and sub-folders are classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stoker.columns import Column, Ints, with_nulls
from stoker.errors import OptionError
from stoker.features.audio import Audio
from stoker.features.base import Feature
from stoker.features.extensions import image_feature
from stoker.features.labels import ClassLabel
from stoker.features.video import Video
from stoker.formats.base import Reading, Source
from stoker.formats.layout.classes import find_classes
from stoker.formats.layout.plan import Layout
from stoker.storage.files import Extents, Files


def open_images(
    files: Files,
    *,
    layout: Layout,
    image_decode: str | None = None,
    classes: Sequence[str] | None = None,
) -> FolderSource:
    return FolderSource(layout, "image", image_feature(image_decode), classes)


def open_audio(
    files: Files, *, layout: Layout, classes: Sequence[str] | None = None
) -> FolderSource:
    return FolderSource(layout, "audio", Audio(), classes)


def open_videos(
    files: Files, *, layout: Layout, classes: Sequence[str] | None = None
) -> FolderSource:
    return FolderSource(layout, "video", Video(), classes)


class FolderSource(Source):
    """One row for each media file, with a `label` field if the sub-folders are classes."""

    files: Files

    def __init__(
        self, layout: Layout, field: str, feature: Feature, classes: Sequence[str] | None = None
    ) -> None:
        if isinstance(classes, str):
            raise OptionError(f"classes is a list of names, not the text {classes!r}.")
        self.files = layout.files
        self.features: dict[str, Feature] = {field: feature}
        self._classes = find_classes(layout, classes)
        if self._classes.names:
            self.features["label"] = ClassLabel(self._classes.names)

    def __len__(self) -> int:
        return len(self.files)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return {
            name: self._read_labels(rows)
            if name == "label"
            else self.files.read_whole(rows, reading.runtime)
            for name in fields
        }

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        if set(fields) <= {"label"}:
            return None
        return Extents(rows, np.zeros_like(rows), self.files.sizes[rows])

    def _read_labels(self, rows: Ints) -> Column:
        labels = self._classes.labels[rows]
        return with_nulls(labels[labels >= 0], labels >= 0)

    def describe(self, row: int) -> str:
        return self.files.label(row)

    def corrections(self) -> Sequence[str]:
        reason = "its classes are numbered across all splits, and a split's folder is never a class"
        return [reason] if self._classes.renumbered else []
