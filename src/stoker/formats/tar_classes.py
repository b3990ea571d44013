"""The labels of tar files made from class folders, such as `cat/0.jpg` and `dog/1.jpg`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Blobs, Column, Ints, with_nulls
from stoker.errors import OptionError, unknown_message
from stoker.formats.base import locate_rows
from stoker.formats.layout.classes import class_of_each
from stoker.formats.layout.roles import is_main_role
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index
from stoker.storage.names import distinct, split_at_last

_INDEX_VERSION = 1
_ROWS_PER_STEP = 1 << 18
_MAX_FOLDERS = 1 << 18
# With more classes than this, a class must hold two samples on average.
_FEW_CLASSES = 16
_NUMBERS = re.compile(r"\d+")


class TarClasses(NamedTuple):
    """The class names, and the label of each folder (-1 for none) with the folder of each row."""

    names: tuple[str, ...]
    labels: Ints
    folders: Index

    def read(self, rows: Ints) -> Column:
        labels = self.labels[self.folders.take("folder", rows)]
        return with_nulls(labels[labels >= 0], labels >= 0)


def find_tar_classes(
    files: Files,
    starts: Ints,
    keys: Callable[[Ints], Blobs],
    options: dict[str, Any],
    given: Sequence[str] | None,
) -> TarClasses | None:
    """Returns the classes of samples that are one media file each, if their folders give any.

    `starts` holds the first row of each shard, `keys` reads the rows' keys, and `options` are
    those that the keys depend on.
    """
    if isinstance(given, str):
        raise OptionError(f"classes is a list of names, not the text {given!r}.")
    if not starts[-1] or not any(b"/" in key for key in keys(np.array([0, starts[-1] - 1]))):
        return None
    index = open_index("tar-classes", _INDEX_VERSION, files, partial(_build, starts, keys), options)
    classes: list[str] = index.meta["classes"]
    found = sorted({*classes} - {""})
    if not found or (given is None and not _are_classes(found, index.meta, starts)):
        return None
    names = found if given is None else [*given]
    if unknown := sorted({*found} - {*names}):
        raise OptionError(
            f"In {files.label(0)}: {unknown_message('class folder', unknown[0], names)}"
        )
    numbers = {name: number for number, name in enumerate(names)}
    return TarClasses(tuple(names), np.array([numbers.get(name, -1) for name in classes]), index)


def _are_classes(names: list[str], meta: dict[str, Any], starts: Ints) -> bool:
    """Whether the folders are classes, and not one for each shard, sample or role."""
    is_series = len({_NUMBERS.sub("", name) for name in names}) == 1
    return not (
        len(names) < 2
        or (is_series and meta["one_folder_per_shard"])
        or len(names) > max(_FEW_CLASSES, starts[-1] // 2)
        or any(map(is_main_role, names))
    )


def _build(
    starts: Ints, keys: Callable[[Ints], Blobs], files: Files, writer: IndexWriter, **options: Any
) -> dict[str, Any]:
    """Writes the number of each row's `folder`. The metadata has the class of each folder."""
    folders: dict[str, int] = {}
    pairs = set[int]()  # Each combination of a shard and a folder.
    for start in range(0, int(starts[-1]), _ROWS_PER_STEP):
        rows = np.arange(start, min(start + _ROWS_PER_STEP, starts[-1]))
        paths, places = distinct(split_at_last(keys(rows), "/")[0])
        numbers = np.array([folders.setdefault(path, len(folders)) for path in paths])[places]
        if len(folders) > _MAX_FOLDERS:
            return {"classes": []}
        writer.append("folder", numbers.astype(np.int32))
        if len(pairs) <= len(files):
            pairs.update(np.unique(locate_rows(starts, rows)[0] << 32 | numbers).tolist())
    return {"classes": class_of_each([*folders]), "one_folder_per_shard": len(pairs) <= len(files)}
