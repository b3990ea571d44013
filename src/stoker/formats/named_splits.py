"""Chooses among the splits that a format names itself."""

import re
from collections.abc import Sequence

from stoker.errors import OptionError, SplitError, unknown_message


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
