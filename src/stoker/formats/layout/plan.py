"""Combines format, card and split detection into the `Layout` that every opener starts from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, check_choice
from stoker.formats import registry
from stoker.formats.layout.attachments import Attachments, find_attachments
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
from stoker.storage.archives.members import top_folder
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files
from stoker.storage.leftovers import without_leftovers

# The formats of files that can belong to media files, and the size of an ordinary such file.
_DESCRIPTIONS, _MAX_SIDE_BYTES = ("text", "json", "csv", "jsonl", "parquet"), 1 << 20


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
    attached: Attachments | None = None  # For media, the other files that belong to `data`.

    @classmethod
    def whole(cls, format: str, files: Files) -> Layout:
        """Returns a layout that selects all of `files`, for formats that find their own splits."""
        return cls(format, files, files, Folders(files), Splits(), np.arange(len(files)), files)


def find_layout(
    listed: Files, named: str | None, split: str | None, options: Mapping[str, Any]
) -> Layout:
    """Finds the files of `split`, in the `named` format or else in the detected one.

    The user's `options` rule out some formats, and say which files belong to a picture or a sound.
    """
    if named is not None:
        check_choice("format", named, registry.FORMATS)
    formats = {key: value for key, value in registry.FORMATS.items() if named in (None, key)}
    if isinstance(listed.store, ZipStore) and listed.is_folder:
        listed = _archive_contents(listed, listed.store, formats.values(), split)
    marked = next((key for key, value in formats.items() if value.matches_markers(listed)), None)
    if marked and listed.is_folder:
        return Layout.whole(marked, listed)
    if not (marked or isinstance(split, str | None)):
        raise OptionError(f'split is one name, such as "train", not {split!r}.')
    for name, format in formats.items():
        if (data := format.detect(listed, named is not None, options)) is not None:
            return _select(name, data, listed, split)
    if marked:
        return Layout.whole(marked, listed)

    files = listed if named and not listed.searched else without_leftovers(listed)
    card = read_card(listed, files, split)
    if named and not listed.is_folder and not (named == "mds" and len(files) > 1):
        check_lake(listed, files, named)
        return _select(named, files, listed, split, card, np.arange(len(files)))
    detected = FileFormats(listed, files, named)
    released = named or detected.largest()
    described = np.empty(0, np.int64) if named else _discount_descriptions(detected, options)
    name, numbers, others = detected.choose(card.numbers if card else None, "dtype" in options)
    check_lake(listed, files.take(numbers), name)
    if not registry.FORMATS[name].media:
        detected.leave_out(name, numbers, np.setdiff1d(others, described), split)
        return _select(name, files.take(numbers), listed, split, card, numbers)

    attached = find_attachments(files, numbers, name, options)
    if released in registry.FORMATS and not registry.FORMATS[released].media and len(described):
        attached.corrections.append(
            f"its {name} are the rows, and not the files that describe them"
        )
    detected.leave_out(name, numbers, np.setdiff1d(others, attached.used), split)
    return _select(name, files.take(attached.rows), listed, split, card, attached.rows, attached)


def _archive_contents(
    members: Files, store: ZipStore, formats: Iterable[registry.Format], split: str | None
) -> Files:
    """Returns what to open of whole zip archives: the folder that they were made from."""
    if any("zip" in format.suffixes for format in formats):
        return replace(store.archives, index_store=members.index_store)
    while (inner := top_folder(members)) is not members:
        if split and split in inner.root.removeprefix(members.root):
            break
        members = inner
    return members


def _discount_descriptions(detected: FileFormats, options: Mapping[str, Any]) -> Ints:
    """Keeps files from deciding the format if others account for them, and returns their numbers.

    With `files=` or `media_root=`, those are the media that a table names. Otherwise they are the
    captions and tables that belong to media, and may well be larger than small pictures.
    """
    media, table = detected.largest(media=True), detected.largest(media=False)
    numbers = np.empty(0, np.int64)
    if not (media and table):
        return numbers
    # With `media_root` alone, the tables and captions that belong to the media stay fields.
    names_media = "files" in options or (
        "media_root" in options
        and not len(
            find_attachments(detected.files, detected.numbers_of(media), media, options).used
        )
    )
    if names_media or (
        not registry.FORMATS[media].accepts(options) and registry.FORMATS[table].accepts(options)
    ):
        kinds = [name for name, format in registry.FORMATS.items() if format.media]
        numbers = np.concatenate([*map(detected.numbers_of, kinds)])
    elif detected.largest() == table and table in _DESCRIPTIONS:
        attached = find_attachments(detected.files, detected.numbers_of(media), media, options)
        numbers = attached.used[detected.formats[attached.used] != media]
        # A few large tables are the data, even if each has a picture with its name.
        if not len(attached.tables) and (
            len(numbers) < 2 or detected.sizes[numbers].mean() > _MAX_SIDE_BYTES
        ):
            return numbers[:0]
    detected.sizes[numbers] = 0
    return numbers


def _select(
    name: str,
    data: Files,
    listed: Files,
    split: str | None,
    card: Card | None = None,
    numbers: Ints | None = None,
    attached: Attachments | None = None,
) -> Layout:
    """Selects `split` from `data`, whose files have the given `numbers` on the card."""
    format = registry.FORMATS[name]
    if "split" in format.parameters():
        return replace(Layout.whole(name, data), listed=listed)

    folders = Folders(data).renamed(attached.folder_names if attached else {})
    if not card:  # A card can put its splits at any depth.
        folders = relevant_folders(data, folders, split.count("/") + 1 if split else 0)
    splits = find_splits(data, folders, format.media)
    if card and numbers is not None and np.isin(numbers, card.numbers).all():
        splits = card.splits_of(data, numbers, folders, splits, split)
    splits, split, chosen = select_split(data, folders, splits, split)
    files = rooted_in(data.take(chosen), split)
    check_pointers(files, format.media)
    if files.searched and not format.media:
        check_shards(files)
    return Layout(name, files, data, folders, splits, chosen, listed, attached)
