"""Selects members of zip archives by a path or a pattern that runs through an archive."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.errors import SourceNotFoundError
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files, common_prefix, is_hidden
from stoker.storage.leftovers import is_leftover_file
from stoker.storage.names import starting_with

_THROUGH_ARCHIVE = re.compile(r"(.*?[^/]\.zip)/+(.*)", re.IGNORECASE | re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


def split_at_archive(path: str) -> tuple[str, str] | None:
    """Splits a path such as `a.zip/cat/0.jpg` into the archive and the path inside it."""
    match = _THROUGH_ARCHIVE.fullmatch(path)
    return (match[1], match[2].rstrip("/")) if match else None


def only_archives(files: Files) -> Files | None:
    """Returns the zip archives among the files, unless there is none or there is other data."""
    numbers = []
    for number in range(len(files)):
        name = files.name(number)
        if files.searched and (is_hidden(name) or is_leftover_file(name.rpartition("/")[2])):
            continue
        if not name.lower().endswith(".zip"):
            return None
        numbers.append(number)
    return replace(files.take(numbers), is_folder=False) if numbers else None


def all_members(archives: Files) -> Files:
    if not len(members := ZipStore(archives).members):
        raise SourceNotFoundError(f"There are no files in {archives.label(0)}.")
    return members


def select_members(members: Files, patterns: Sequence[tuple[str, str]]) -> Files:
    """Returns the members that match, in order, each pair of an archive's path and a pattern."""
    store = members.store
    assert isinstance(store, ZipStore)
    paths = [f"{archive}/{pattern}".rstrip("/") for archive, pattern in patterns]
    exact = store.find(Blobs.of(map(os.fsencode, paths)))
    matches = []
    for number, path, (archive, pattern) in zip(exact.tolist(), paths, patterns, strict=True):
        if number >= 0:
            matches.append(np.array([number]))
        elif len(inside := numbers_under(members, f"{path}/")):
            if len(paths) == 1:
                return _rooted(members.take(inside), f"{path}/")
            matches.append(inside)
        else:
            matches.append(_glob(members, f"{archive}/", pattern))
    chosen = members.take(np.concatenate(matches))
    if not len(chosen) or (len({*patterns}) > 1 and not all(map(len, matches))):
        missing = next(path for path, found in zip(paths, matches, strict=True) if not len(found))
        raise SourceNotFoundError(
            f"No file matches {missing}. The archive holds files such as {members.label(0)}."
        )
    shared = common_prefix([*chosen.each_name()])
    chosen = _rooted(chosen, members.root + shared[: shared.rfind("/") + 1])
    return replace(chosen, is_folder=False, searched=bool((exact < 0).any()))


def top_folder(files: Files) -> Files:
    """Returns the same files, rooted in the one folder that holds them all, if there is one."""
    top, slash, _ = files.name(len(files) - 1).partition("/")
    others = np.setdiff1d(
        np.arange(len(files)), starting_with(files.names, os.fsencode(top + slash)), True
    )
    if not slash or not all(is_hidden(files.name(number)) for number in others):
        return files
    inside = files.take(np.delete(np.arange(len(files)), others)) if len(others) else files
    return files if is_hidden(top) else _rooted(inside, f"{files.root}{top}/")


def numbers_under(members: Files, folder: str) -> Ints:
    """Returns the members whose full path starts with `folder`."""
    if not folder.startswith(members.root):
        return np.empty(0, np.int64)
    return starting_with(members.names, os.fsencode(folder.removeprefix(members.root)))


def _glob(members: Files, folder: str, pattern: str) -> Ints:
    """Returns the members under `folder` that match a glob or lie in a folder that does."""
    literal = _WILDCARD.split(pattern)[0]
    numbers, skipped = numbers_under(members, folder + literal), len(folder) - len(members.root)
    # A slash becomes a line feed, which the wildcards of a part then do not match.
    parts = [
        r"(?:.+\n)*" if part == "**" else fnmatch.translate(part)[4:-3] + r"\n"
        for part in pattern.split("/")
    ]
    matcher = re.compile("".join(parts))
    names = [name[skipped:] for name in members.take(numbers).each_name()]
    found = (
        position
        for position, name in enumerate(names)
        if matcher.match(f"{name}/".replace("/", "\n"))
        and not is_hidden(name[literal.rfind("/") + 1 :])
    )
    return numbers[sorted(found, key=names.__getitem__)]


def _rooted(files: Files, root: str) -> Files:
    """Returns the same files with names relative to `root`, which holds them all."""
    prefix, names = os.fsencode(root), files.names
    skipped = len(prefix) - len(files.prefix)
    names = Blobs(names.data, names.starts + skipped, names.lengths - skipped)
    return replace(files, prefix=prefix, names=names)
