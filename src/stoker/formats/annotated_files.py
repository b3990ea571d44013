"""What COCO and YOLO share in choosing their files from a listing."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, SplitError, unknown_message
from stoker.storage.files import Files
from stoker.storage.names import distinct, split_at_last


def with_suffixes(files: Files, wanted: Collection[str]) -> Ints:
    """Returns the numbers of the files whose last suffix is one of these, in any letter case."""
    suffixes, places = distinct(split_at_last(files.names, ".")[1])
    return np.flatnonzero(np.array([text.lower() in wanted for text in suffixes], bool)[places])


def choose_split(names: Sequence[str], split: str | None, root: str) -> str:
    """Returns the name that is `split`, or else the only one with that word, as "val2017" has."""
    if not isinstance(split, str | None):
        raise OptionError(f'split is one name, such as "train", not {split!r}.')
    if split in names:
        return str(split)
    word = re.compile(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])" if split else "")
    if not (matches := [name for name in names if word.search(name)]):
        raise OptionError(f"In {root}: {unknown_message('split', split, names)}")
    if len(matches) > 1:
        raise SplitError(root, matches, ', or "all"')
    return matches[0]
