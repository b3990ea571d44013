"""Splits that show only in the names of files or folders, such as `train/` and `test-0.tar`."""

import re
from collections import defaultdict

from stoker.errors import OptionError, SplitError, unknown
from stoker.storage.files import Files

_USUAL = "train|training|val|valid|validation|dev|test|testing|eval"
_IN_FOLDER = re.compile(rf"({_USUAL})/", re.IGNORECASE)
_IN_NAME = re.compile(rf"(?<![a-z])({_USUAL})(?![a-z])[^/]*$", re.IGNORECASE)


def find_splits(files: Files) -> dict[str, list[int]]:
    """The numbers of each split's files; empty unless every file names a usual split."""
    for find in (_IN_FOLDER.match, _IN_NAME.search):
        splits = defaultdict(list)
        for number, name in enumerate(files.each_name()):
            if not (found := find(name)):
                break
            splits[found[1]].append(number)
        else:
            return dict(splits)
    return {}


def select_split(files: Files, split: str | None) -> Files:
    """The files of one split. A folder of several must be told which, or "all"."""
    if split == "all" or (split is None and not files.is_folder):
        return files
    splits = find_splits(files)
    if split is None:
        if len(splits) > 1:
            raise SplitError(files.root, splits, ', or "all"')
        if not splits:
            return files
        (split,) = splits
    if len(inside := files.under(split)):
        return inside
    word = re.compile(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])")
    named = splits.get(split) or [
        i for i, name in enumerate(files.each_name()) if word.search(name)
    ]
    if not named:
        raise OptionError(f"In {files.root}: {unknown('split', split, splits)}")
    return files.take(named)
