"""Splits that show only in the names of files or folders, such as `train/` and `test-0.tar`."""

import re
from collections import defaultdict

from stoker.errors import OptionError, SplitError, unknown
from stoker.storage.files import Files

_USUAL = "train|training|val|valid|validation|dev|test|testing|eval"
_IN_FOLDER = re.compile(rf"(?<![^/])({_USUAL})/", re.IGNORECASE)
_IN_NAME = re.compile(rf"(?<![a-z])({_USUAL})(?![a-z])[^/]*$", re.IGNORECASE)
# With more files than this outside the usual splits, a folder is not taken to have any.
_MOST_STRAYS = 1000


def find_splits(files: Files) -> dict[str, list[int]]:
    """The numbers of each usual split's files, if that is all of them, or most in several."""
    for find in (_IN_FOLDER.match, _IN_NAME.search, _IN_FOLDER.search):
        splits, strays = defaultdict(list), 0
        for number, name in enumerate(files.each_name()):
            if found := find(name):
                splits[found[1]].append(number)
            elif (strays := strays + 1) > _MOST_STRAYS:
                break
        else:
            if not strays or (len(splits) > 1 and 2 * strays <= len(files)):
                return dict(splits)
    return {}


def select_split(files: Files, split: str | None) -> Files:
    """The files of one split. A folder of several must be told which, or "all"."""
    if split == "all" or (split is None and not files.is_folder):
        return files
    if not isinstance(split, str | None):
        raise OptionError(f'split is one name, such as "train", not {split!r}.')
    splits = find_splits(files)
    if split is None:
        if len(splits) > 1:
            raise SplitError(files.root, splits, ', or "all"')
        if not splits:
            return files
        (split,) = splits
    if split in splits and sum(map(len, splits.values())) == len(files):
        # Where the split shows in the files' names, a folder called "train" may be a mere class.
        chosen = files.take(splits[split])
        above = f"/{next(iter(chosen.each_name()))}".partition(f"/{split}/")[0]
        inside = chosen.under(f"{above}/{split}"[1:])
        return inside if len(inside) == len(chosen) else chosen
    if len(inside := files.under(split)):
        return inside
    word = re.compile(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])")
    named = splits.get(split) or [
        i for i, name in enumerate(files.each_name()) if word.search(name)
    ]
    if not named:
        raise OptionError(f"In {files.root}: {unknown('split', split, splits)}")
    return files.take(named)
