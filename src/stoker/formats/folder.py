"""Folders in which each file is a sample, and sub-folders are classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stoker.columns import Column, Ints, with_nulls
from stoker.errors import OptionError, unknown
from stoker.features.audio import Audio
from stoker.features.base import Feature
from stoker.features.extensions import image_feature
from stoker.features.values import ClassLabel
from stoker.features.video import Video
from stoker.formats.base import Reading, Source
from stoker.storage.files import Extents, Files


def open_images(
    files: Files, *, image_decode: str | None = None, classes: Sequence[str] | None = None
) -> FolderSource:
    return FolderSource(files, "image", image_feature(image_decode), classes)


def open_audio(files: Files, *, classes: Sequence[str] | None = None) -> FolderSource:
    return FolderSource(files, "audio", Audio(), classes)


def open_videos(files: Files, *, classes: Sequence[str] | None = None) -> FolderSource:
    return FolderSource(files, "video", Video(), classes)


class FolderSource(Source):
    files: Files

    def __init__(
        self, files: Files, field: str, feature: Feature, classes: Sequence[str] | None = None
    ) -> None:
        if isinstance(classes, str):
            raise OptionError(f"classes is a list of names, not the text {classes!r}.")
        self.files = files
        self.features: dict[str, Feature] = {field: feature}
        seen: dict[str, int] = {}
        folders = np.fromiter(
            (seen.setdefault(_class_of(name, files), len(seen)) for name in files.each_name()),
            np.int64,
        )
        names = sorted(filter(None, seen)) if classes is None else list(classes)
        numbers = {"": -1} | {name: number for number, name in enumerate(names)}
        if strangers := sorted(seen.keys() - numbers):
            raise OptionError(f"In {files.root}: {unknown('class folder', strangers[0], names)}")
        if names:
            self._labels = np.array([numbers[name] for name in seen], np.int64)[folders]
            self.features["label"] = ClassLabel(tuple(names))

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
        labels = self._labels[rows]
        return with_nulls(labels[labels >= 0], labels >= 0)

    def describe(self, row: int) -> str:
        return self.files.label(row)


def _class_of(name: str, files: Files) -> str:
    """The top sub-folder of a folder; the enclosing folder of files from a pattern or a list."""
    *folders, _ = name.split("/")
    return folders[0 if files.is_folder else -1] if folders else ""
