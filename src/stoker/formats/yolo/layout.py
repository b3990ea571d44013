"""Finds the settings, the pictures and the label files of a YOLO dataset in a folder's listing."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from stoker.errors import DataError, OptionError
from stoker.formats.annotated_files import with_suffixes
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.formats.layout.splits import SPLIT_WORD, Folders, find_splits
from stoker.formats.registry import FORMATS, suffix_of
from stoker.formats.yolo.settings import Settings, is_settings, read_lines
from stoker.storage.files import Files
from stoker.storage.leftovers import is_ignored

_CLASS_LIST = re.compile(r"classes\.txt|_darknet\.labels|.+\.names", re.IGNORECASE)
_NUMBER = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_LABEL_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0*)?(?:[ \t]+%b){4}" % _NUMBER)
_SAMPLES = 16


def detect(listed: Files, is_named: bool) -> Files | None:
    """Returns the files if they are a YOLO dataset's folder or its YAML file."""
    if is_named:
        return listed
    if not listed.is_folder:
        is_yaml = len(listed) == 1 and listed.name(0).lower().endswith((".yaml", ".yml"))
        return listed if is_yaml and is_settings(listed, 0) else None
    if not len(with_suffixes(listed, FORMATS["images"].suffixes)):
        return None
    return listed if settings_files(listed) or _has_labels(listed) else None


def _nearest(files: Files, numbers: Sequence[int]) -> list[int]:
    """Returns those of the files that are nearest to the root."""
    depths = [files.names[number].count(b"/") for number in numbers]
    least = min(depths, default=0)
    return [number for number, depth in zip(numbers, depths, strict=True) if depth == least]


def settings_files(files: Files) -> list[int]:
    """Returns the YAML files that describe a dataset, in a folder or directly below it."""
    names = ((n, files.name(n)) for n in with_suffixes(files, ("yaml", "yml")).tolist())
    near = (number for number, name in names if name.count("/") <= 1 and not is_ignored(name))
    return _nearest(files, [n for n in islice(near, 4 * _SAMPLES) if is_settings(files, n)])


def _has_labels(files: Files) -> bool:
    """Whether most text files hold boxes, as captions do not, and some belong to pictures."""
    numbers = with_suffixes(files, ["txt"])
    numbers = sample_evenly(numbers[files.sizes[numbers] > 2], _SAMPLES)
    names = [files.name(number).rpartition("/")[2] for number in numbers.tolist()]
    is_list = [_CLASS_LIST.fullmatch(name) or SPLIT_WORD.fullmatch(name[:-4]) for name in names]
    numbers = numbers[np.array([not match for match in is_list], bool)]
    matches = [*map(_LABEL_LINE.match, read_heads(files, numbers, 256))]
    if 2 * sum(bool(match and b"." in match[0]) for match in matches) <= len(matches):
        return False
    tree = Tree(files)
    return any(tree.label_of(picture) >= 0 for picture in tree.pictures)


class Tree:
    """The files in a dataset's folder, by their relative names."""

    def __init__(self, files: Files) -> None:
        self.files = files
        names = enumerate(files.each_name())
        self.numbers = {name: number for number, name in names if not is_ignored(name)}

    @cached_property
    def pictures(self) -> list[str]:
        suffixes = set(FORMATS["images"].suffixes)
        return [name for name in self.numbers if name.rpartition(".")[2].lower() in suffixes]

    @cached_property
    def _texts(self) -> dict[str, int]:
        """The text files, by their names without the suffix."""
        return {name[:-4]: n for name, n in self.numbers.items() if name[-4:].lower() == ".txt"}

    @cached_property
    def _folders(self) -> set[str]:
        folders = {name.rpartition("/")[0] for name in self.pictures}
        for folder in list(folders):
            while folder:
                folders.add(folder := folder.rpartition("/")[0])
        return folders

    def class_list(self) -> int | None:
        """Returns the number of the file that lists the classes, such as `classes.txt`."""
        names = [name for name in self.numbers if _CLASS_LIST.fullmatch(name.rpartition("/")[2])]
        if not names:
            return None
        first, *others = _nearest(self.files, [self.numbers[n] for n in names])
        for other in others:
            assert first is not None and other is not None
            if read_lines(self.files, first) != read_lines(self.files, other):
                raise DataError(
                    f"{self.files.label(first)} and {self.files.label(other)} list different "
                    "classes. Make them equal, or pass classes= with the names."
                )
        return first

    def label_of(self, picture: str) -> int:
        """Returns the number of a picture's label file, or -1 if it has none.

        The file is in `labels/` in place of the last `images/`, or else beside the picture.
        """
        stem = picture.rpartition(".")[0]
        if (at := f"/{stem}".lower().rfind("/images/")) >= 0:
            for folder in ("labels", "Labels"):
                if (number := self._texts.get(stem[:at] + folder + stem[at + 6 :])) is not None:
                    return number
        return self._texts.get(stem, -1)

    def split_lists(self) -> dict[str, list[str]]:
        """Returns the list file of each split, for a dataset with files such as `train.txt`."""
        lists = {}
        for stem, number in self._texts.items():
            if stem.count("/") <= 1 and SPLIT_WORD.fullmatch(split := stem.rpartition("/")[2]):
                first_line = b"".join(self.files.read_head(number, 4096).strip().splitlines()[:1])
                if suffix_of(os.fsdecode(first_line.strip())) in FORMATS["images"].suffixes:
                    lists[split] = [self.files.name(number)]
        return lists

    def splits_by_folder(self) -> dict[str, list[str]]:
        """Returns the pictures of each split, where only the names of folders show the splits."""
        pictures = self.files.take(self.numbers[name] for name in self.pictures)
        members = find_splits(pictures, Folders(pictures), media=True).members
        splits = {name: [self.pictures[n] for n in part.tolist()] for name, part in members.items()}
        return splits or {"all": self.pictures}

    def pictures_of(self, entry: str, settings: Settings, base: str) -> list[str]:
        """Returns the pictures in a folder or a list file that the settings name."""
        for name in _candidates(entry, settings.path, base):
            if name in self._folders:
                return [picture for picture in self.pictures if picture.startswith(_inside(name))]
            if name in self.numbers:
                return list(self._listed_in(name, base))
        raise OptionError(
            f"{settings.label} names {entry!r}, but there is no such folder of pictures or list "
            f"under {self.files.root}. Pass media_root= with the folder that holds the dataset."
        )

    def _listed_in(self, list_name: str, base: str) -> Iterator[str]:
        """Yields the name of each picture in a list file, or else its path as written."""
        folders: dict[str, str] = {}
        for line in filter(None, read_lines(self.files, self.numbers[list_name])):
            folder, _, name = line.replace("\\", "/").rpartition("/")
            if folder not in folders:
                own = posixpath.dirname(list_name)
                found = (n for start in (own, base) for n in _candidates(folder, "", start))
                folders[folder] = _inside(next((n for n in found if n in self._folders), folder))
            yield folders[folder] + name


def _inside(folder: str) -> str:
    return folder and f"{folder}/"


def _candidates(entry: str, path: str, base: str) -> Iterator[str]:
    """Yields the names that a path in the settings can mean, the most literal one first.

    Such paths are often those of another machine, or start with one "../" too many. Their leading
    folders are therefore left off in turn, so no name lies outside the listed folder.
    """
    entry, path = entry.replace("\\", "/"), path.replace("\\", "/")
    is_absolute = bool(re.match(r"/|\w:", entry))
    joined = posixpath.normpath(entry if is_absolute else posixpath.join(path, entry))
    parts, own = (
        [part for part in text.split("/") if part not in ("", ".", "..")]
        for text in (joined, entry)
    )
    # The part that names the split is never left off, or "val/images" could mean "images".
    named = [place for place, part in enumerate(own) if SPLIT_WORD.search(part)]
    fewest = len(own) - named[-1] if named else min(len(own), 1)
    for start in range(max(len(parts) - fewest, 0) + 1):
        yield from ("/".join(filter(None, [root, *parts[start:]])) for root in (base, ""))
