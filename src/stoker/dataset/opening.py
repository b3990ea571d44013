"""`stoker.open`."""

import os
from collections.abc import Iterable
from typing import Any

from stoker.dataset.dataset import Dataset
from stoker.dataset.leaf import Leaf
from stoker.errors import OptionError
from stoker.formats.base import Source
from stoker.formats.registry import open_files
from stoker.storage.locate import locate


def open(
    source: Any, *, format: str | None = None, split: str | None = None, **options: Any
) -> Dataset:
    """Opens a file, folder, glob, brace pattern or URL, a list of those, or a table in memory.

    The format comes from suffixes and marker files unless it is named; `options` are its own.
    """
    if not isinstance(source, Source):
        source = open_files(locate(_paths(source)), format, split, options)
    return Dataset(Leaf.of(source))


def _paths(source: Any) -> list[str]:
    single = isinstance(source, str | bytes) or not isinstance(source, Iterable)
    try:
        return [os.fsdecode(path) for path in ([source] if single else source)]
    except TypeError:
        raise OptionError(
            f"A {type(source).__name__} cannot be opened. Pass a path, a pattern, a URL, a list "
            "of those, or a table."
        ) from None
