"""Finds the classes that sub-folders stand for, and numbers them the same way in every split."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import gt

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.errors import OptionError, unknown_message
from stoker.formats import registry
from stoker.formats.layout.plan import Layout
from stoker.formats.layout.splits import (
    SPLIT_WORD,
    SPLIT_WORDS,
    WRAPPER_FOLDER,
    Folders,
    Splits,
    common_folders,
    find_splits,
)
from stoker.storage.files import Files, is_hidden
from stoker.storage.local import LOCAL
from stoker.storage.locate import list_folders, nonempty_subfolders


@dataclass(frozen=True)
class Classes:
    """The class names of a folder of media files, and the label of each file."""

    names: tuple[str, ...]  # Empty if the files have no classes.
    labels: Ints  # One for each of the layout's files, or -1 for a file with no class.
    # Whether the labels differ from a plain numbering of the root's sub-folders, which is what
    # release 0.1.0 used.
    renumbered: bool


def find_classes(layout: Layout, given: Sequence[str] | None) -> Classes:
    """Labels the layout's files by folder. `given` is the user's `classes=` option."""
    data, folders = layout.data, layout.folders
    used_folders, folder_of_file = np.unique(
        folders.folder_of_file[layout.chosen], return_inverse=True
    )
    paths = np.array([*folders.parts], object)[used_folders].tolist()
    # In a folder, a file's class is its top sub-folder. In a pattern or a list, it is the folder
    # that directly contains the file.
    class_level = 0 if data.is_folder else -1
    root_depth = layout.files.root.count("/") - data.root.count("/")
    # The class of each folder if splits and wrapper folders are not taken into account.
    naive_classes = [(folders.parts[path][root_depth:] or [""])[class_level] for path in paths]

    within_splits = _paths_within_splits(folders.parts, layout.splits)
    wrappers = _drop_wrappers(within_splits) if data.is_folder else []
    classes = {
        split: {p: rest[class_level] for p, rest in group.items() if rest}
        for split, group in within_splits.items()
    }
    class_of_folder = {path: name for group in classes.values() for path, name in group.items()}
    folder_classes = [class_of_folder.get(path, "") for path in paths]
    if given is not None:
        names = list(given)
        # The caller may know that folders such as train/ and test_tube/ are classes.
        if {*naive_classes} <= {*names} and not (
            any(folder_classes) and {*folder_classes} <= {*names}
        ):
            folder_classes = naive_classes
        numbers = {name: number for number, name in enumerate(names)}
        if unknown := sorted({*folder_classes} - {"", *names}):
            raise OptionError(
                f"In {data.root}: {unknown_message('class folder', unknown[0], names)}"
            )
    elif any(folder_classes):
        class_sets = {split: {*class_by_path.values()} for split, class_by_path in classes.items()}
        if not layout.splits.split_folders:
            class_sets |= _related_classes(layout, wrappers, class_sets[""])
        names, numbers = _number_classes(class_sets, layout.splits, {*folder_classes} - {""})
    else:
        # A folder whose only sub-folder is images/ has that one class, as in torchvision.
        if wrappers and not class_of_folder and len({*naive_classes}) == 1:
            folder_classes = naive_classes
        names = [name for name in folder_classes[:1] if name]
        numbers = dict.fromkeys(names, 0)
    labels = [numbers.get(name, -1) for name in folder_classes]
    naive_numbers = {name: number for number, name in enumerate(sorted({*naive_classes} - {""}))}
    renumbered = (
        given is None
        and any(naive_classes)
        and labels != [naive_numbers.get(name, -1) for name in naive_classes]
    )
    return Classes(tuple(names), np.array(labels, np.int64)[folder_of_file], renumbered)


def class_of_each(folders: Sequence[str]) -> list[str]:
    """Returns the class of each folder in an archive, or "". A top folder is no class."""
    parts = [[name for name in path.split("/") if name not in ("", ".")] for path in folders]
    depth = len(common_folders([names for names in parts if names]))
    depth -= all(len(names) <= depth for names in parts)
    paths = ["/".join(names[max(depth, 0) :]) for names in parts]
    zeros = np.zeros(len(paths), np.int64)
    files = Files(LOCAL, b"", Blobs.of(os.fsencode(f"{path}/") for path in paths), zeros, zeros)
    found = Folders(files)
    within_splits = _paths_within_splits(found.parts, find_splits(files, found, media=True))
    _drop_wrappers(within_splits)
    rests = {path: rest for group in within_splits.values() for path, rest in group.items()}
    return [(rests[path] or [""])[0] for path in paths]


def _paths_within_splits(
    parts: Mapping[str, list[str]], splits: Splits
) -> dict[str, dict[str, list[str]]]:
    """Maps each split to its folders, and each folder to its path without the split's folder.

    Folders that are in no split are listed under "".
    """
    parents = defaultdict(set)
    for path, split_folder in splits.split_folders.items():
        parents[split_folder.split].add(tuple(parts[path][: split_folder.depth]))
    # In cat/train/ and dog/train/, the classes lie above the splits.
    classes_above_splits = any(len(split_parents) > 1 for split_parents in parents.values())
    shared_depth = len(
        common_folders([parent for split_parents in parents.values() for parent in split_parents])
    )
    within_splits: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path, names in parts.items():
        if path in splits.split_folders:
            split, depth = splits.split_folders[path]
            prefix = names[shared_depth:depth] if classes_above_splits else []
            within_splits[split][path] = prefix + names[depth + 1 :]
        else:
            within_splits[""][path] = names
    return within_splits


def _drop_wrappers(within_splits: dict[str, dict[str, list[str]]]) -> list[str]:
    """Removes leading folders such as images/ from the paths, in place, and returns their names."""
    top_folders = {
        split: {(rest or [""])[0] for rest in paths.values()}
        for split, paths in within_splits.items()
    }
    classes = {name for names in top_folders.values() if len(names) > 1 for name in names}
    dropped = []
    for paths in within_splits.values():
        for name in common_folders([*paths.values()]):
            if name in classes or not (WRAPPER_FOLDER.fullmatch(name) or SPLIT_WORD.search(name)):
                break
            paths.update({path: rest[1:] for path, rest in paths.items()})
            dropped.append(name)
    return dropped


def _related_classes(
    layout: Layout, wrappers: list[str], folder_classes: set[str]
) -> dict[str, set[str]]:
    """Lists the classes in the rest of the dataset, when only a part of it is opened.

    The result maps each related folder to its classes. The related folders are the root of a
    pattern or a list, and the other splits if the opened folder is itself a split.
    """
    data, suffixes = layout.data, registry.FORMATS[layout.format].suffixes

    def has_media_suffix(name: str) -> bool:
        return registry.suffix_of(name) in suffixes

    folder, classes_by_folder = data.root + "".join(f"{name}/" for name in wrappers), {}
    if not data.is_folder:
        if not folder or any(len(parts) != 1 for parts in layout.folders.parts.values()):
            return {}
        classes_by_folder = nonempty_subfolders(data, [folder], has_media_suffix)
        if classes_by_folder[folder] - folder_classes:
            # If the selection takes whole classes from a larger set, only those are numbered.
            listed = list_folders(data, (f"{folder}{name}/" for name in layout.folders.parts))
            counts = (
                sum(has_media_suffix(file_name) and not is_hidden(file_name) for file_name in names)
                for _, names in listed
            )
            if not any(map(gt, counts, np.bincount(layout.folders.folder_of_file))):
                return {}
    classes_by_folder |= nonempty_subfolders(data, sorted(_other_splits(folder)), has_media_suffix)
    return {
        other: classes for other, classes in classes_by_folder.items() if classes & folder_classes
    }


def _other_splits(folder: str) -> Iterator[str]:
    """Yields possible paths of other splits, such as val2017/images/ for train2017/images/."""
    parts = folder.rstrip("/").split("/")
    depth = max(depth for depth, part in enumerate(parts) if not WRAPPER_FOLDER.fullmatch(part))
    if match := SPLIT_WORD.search(name := parts[depth]):
        start = depth - (parts[depth - 1] == name)  # An archive often unpacks into train/train/.
        match_case = (
            str.upper if match[1].isupper() else str.title if match[1].istitle() else str.lower
        )
        for word in {*map(match_case, SPLIT_WORDS)} - {match[1]}:
            other_name = name[: match.start(1)] + word + name[match.end(1) :]
            yield "/".join(
                [*parts[:start], *[other_name] * (depth + 1 - start), *parts[depth + 1 :], ""]
            )


def _number_classes(
    class_sets: Mapping[str, set[str]], splits: Splits, classes_read: set[str]
) -> tuple[list[str], dict[str, int]]:
    """Returns the class names in order, and the number of each name in `classes_read`.

    An uncertain split counts like the others if it shares a class with them. Otherwise its classes
    are numbered last, and only when it is read, so that they shift no other number.
    """
    uncertain = {*splits.uncertain, ""} if splits.split_folders else splits.uncertain
    certain_classes = {
        name for split, classes in class_sets.items() if split not in uncertain for name in classes
    }
    counted_sets = [classes for classes in class_sets.values() if classes & certain_classes]
    # "Cat" in one split is the same class as "cat" in another, unless some split has both.
    case_sensitive = any(
        len({*map(_normalized, classes)}) < len(classes) for classes in class_sets.values()
    )
    comparable = str if case_sensitive else _normalized
    # The spelling in the split with the most classes wins.
    ranked = sorted(counted_sets, key=lambda classes: (len(classes), sorted(classes)))
    spellings = {comparable(name): name for classes in ranked for name in classes}
    extra = {
        comparable(name): name for name in sorted(classes_read) if comparable(name) not in spellings
    }
    names = [*sorted(spellings.values()), *extra.values()]
    numbers = {comparable(name): number for number, name in enumerate(names)}
    return names, {name: numbers[comparable(name)] for name in classes_read}


def _normalized(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
