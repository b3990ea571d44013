"""Combines format, card and split detection into the `Layout` that every opener starts from."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, check_choice
from stoker.formats import registry
from stoker.formats.layout.cards import Card, read_card
from stoker.formats.layout.file_formats import FileFormats
from stoker.formats.layout.lakes import check_lake
from stoker.formats.layout.pointers import check_pointers
from stoker.formats.layout.shards import check_shards
from stoker.formats.layout.splits import (
    Folders,
    Splits,
    find_splits,
    relevant_folders,
    rooted_in,
    select_split,
)
from stoker.storage.files import Files
from stoker.storage.leftovers import without_leftovers


@dataclass(frozen=True)
class Layout:
    """The files to read, and how they relate to the rest of their folder."""

    format: str
    files: Files  # The files that the format's opener receives.
    data: Files  # The files of that format in all splits.
    folders: Folders  # The folders of `data`.
    splits: Splits  # The splits of `data`.
    chosen: Ints  # The position in `data` of each of `files`.
    listed: Files  # Everything that was listed.

    @classmethod
    def whole(cls, format: str, files: Files) -> Layout:
        """Returns a layout that selects all of `files`, for formats that find their own splits."""
        return cls(format, files, files, Folders(files), Splits(), np.arange(len(files)), files)


def find_layout(
    listed: Files, named: str | None, split: str | None, has_dtype: bool = False
) -> Layout:
    """Finds the files of `split`, in the `named` format or else in the detected one.

    `has_dtype` says that the user passed `dtype`, which only token files take.
    """
    if named is not None:
        check_choice("format", named, registry.FORMATS)
    formats = {key: value for key, value in registry.FORMATS.items() if named in (None, key)}
    marked = next((key for key, value in formats.items() if value.matches_markers(listed)), None)
    if marked and listed.is_folder:
        return Layout.whole(marked, listed)
    if not (marked or isinstance(split, str | None)):
        raise OptionError(f'split is one name, such as "train", not {split!r}.')
    for name, format in formats.items():
        if (data := format.detect(listed, named is not None)) is not None:
            return _select(name, data, listed, split)
    if marked:
        return Layout.whole(marked, listed)

    files = listed if named and not listed.searched else without_leftovers(listed)
    card = read_card(listed, files, split)
    if named and not listed.is_folder and not (named == "mds" and len(files) > 1):
        name, numbers = named, np.arange(len(files))
        check_lake(listed, files, name)
    else:
        detected = FileFormats(listed, files, named)
        name, numbers, others = detected.choose(card.numbers if card else None, has_dtype)
        check_lake(listed, files.take(numbers), name)
        detected.leave_out(name, numbers, others, split)
    return _select(name, files.take(numbers), listed, split, card, numbers)


def _select(
    name: str,
    data: Files,
    listed: Files,
    split: str | None,
    card: Card | None = None,
    numbers: Ints | None = None,
) -> Layout:
    """Selects `split` from `data`, whose files have the given `numbers` on the card."""
    format = registry.FORMATS[name]
    if "split" in format.parameters():
        return replace(Layout.whole(name, data), listed=listed)

    # A card can put its splits at any depth.
    named_depth = split.count("/") + 1 if split else 0
    folders = Folders(data) if card else relevant_folders(data, named_depth)
    splits = find_splits(data, folders, format.media)
    if card and numbers is not None and np.isin(numbers, card.numbers).all():
        splits = card.splits_of(data, numbers, folders, splits, split)
    splits, split, chosen = select_split(data, folders, splits, split)
    files = rooted_in(data.take(chosen), split)
    check_pointers(files, format.media)
    if files.searched and not format.media:
        check_shards(files)
    return Layout(name, files, data, folders, splits, chosen, listed)
