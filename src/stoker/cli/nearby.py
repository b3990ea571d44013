"""Searches the media files around a table for those that its rows seem to name."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

from stoker.features import extensions
from stoker.storage.files import Files
from stoker.storage.leftovers import is_ignored

KINDS = {
    **dict.fromkeys(extensions.IMAGE, "image"),
    **dict.fromkeys(extensions.AUDIO, "audio"),
    **dict.fromkeys(extensions.VIDEO, "video"),
}
_MAX_ENTRIES, _MAX_DEPTH = 300_000, 5
_MAX_MATCHES = 8
_WORD = re.compile(r"[^\W_]+")
_PLAIN_NAME = re.compile(r"[^{}:!]+")


def kind_of(path: str) -> str | None:
    """Returns "image", "audio" or "video" for a path with such a suffix."""
    stem, _, suffix = path.strip().rpartition(".")
    return KINDS.get(suffix.lower()) if stem and "\n" not in path.strip() else None


def _walk(root: str) -> Iterator[str]:
    """Yields the names under a folder, those nearest to it first.

    Links to folders are not followed, since a folder that is found can become `media_root`.
    """
    folders = deque([""])
    while folders:
        folder = folders.popleft()
        with suppress(OSError), os.scandir(root + folder) as entries:
            for entry in entries:
                yield folder + entry.name
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder and not is_ignored(entry.name) and folder.count("/") < _MAX_DEPTH:
                    folders.append(f"{folder}{entry.name}/")


class Nearby:
    """The media files under the folder of some tables. Object storage is not searched."""

    def __init__(self, tables: Files) -> None:
        self._tables = tables.originals

    @cached_property
    def _names(self) -> list[str]:
        root = self._tables.root
        if (members := getattr(self._tables.store, "members", None)) is not None:
            paths = map(members.path, range(len(members)))
            names: Iterator[str] = (
                path.removeprefix(root) for path in paths if path.startswith(root)
            )
        else:
            names = _walk(root) if root.startswith("/") and root != "/" else iter(())
        return sorted(n for n in islice(names, _MAX_ENTRIES) if kind_of(n) and not is_ignored(n))

    def _by_word(self, words: set[str]) -> Mapping[str, list[str]]:
        """Returns the files in whose own names each of the words is."""
        found = defaultdict(list)
        for name in self._names if words else ():
            for word in words.intersection(_words(name.rpartition("/")[2].rpartition(".")[0])):
                found[word].append(name)
        return found

    def moves(self, paths: Sequence[str]) -> list[tuple[str, str]]:
        """Returns the start of these paths and the folder to put in its place, likeliest first."""
        by_base = defaultdict(list)
        for path in (path.strip().replace("\\", "/") for path in paths):
            by_base[path.rpartition("/")[2]].append(path.removeprefix("./").split("/"))
        counts: Counter[tuple[str, str]] = Counter()
        for name in self._names:
            for old in by_base.get(name.rpartition("/")[2], ()):
                new = name.split("/")
                while old and new and old[-1] == new[-1]:
                    old, new = old[:-1], new[:-1]
                counts["/".join(old), "/".join(new)] += 1
        return sorted(counts, key=lambda pair: (-counts[pair], len(pair[0])))[:_MAX_MATCHES]

    def templates(self, rows: Sequence[Mapping[str, str]], key: str) -> list[str]:
        """Returns templates for the files whose names hold the field `key`, likeliest first."""
        longest = [max(_words(row.get(key, "")), key=len, default="") for row in rows]
        by_word, counts = self._by_word({*longest} - {""}), Counter[str]()
        for row, word in zip(rows, longest, strict=True):
            for name in sorted(by_word.get(word, ()), key=len)[: 8 * _MAX_MATCHES]:
                counts.update(_templates(name, row, key))
        # An id such as 1234 fits both "{id}" and "{id:04d}". Other rows decide between them.
        return [template for template, _ in counts.most_common(2 * _MAX_MATCHES)]


def _words(text: str) -> list[str]:
    """Returns the words of a name, and the numbers in them without their leading zeros."""
    numbers = (digits.lstrip("0") or "0" for digits in re.findall(r"[0-9]+", text))
    return [*(word for word in _WORD.findall(text) if not word.isdecimal()), *numbers]


def _templates(name: str, row: Mapping[str, str], key: str) -> list[str]:
    """Returns the ways to write a name with the row's values, of which the key must be one."""
    stem, _, suffix = name.rpartition(".")
    folder, slash, base = stem.rpartition("/")
    if not (match := _pattern(row[key]).search(base)):
        return []
    others = {field: text for field, text in row.items() if field != key and text}
    before, after = folder + slash + base[: match.start()], base[match.end() :]
    return list(
        dict.fromkeys(
            _filled(before, fields)
            + _slot(key, match[0], row[key], padded)
            + _filled(after, fields)
            + f".{suffix}"
            for fields in ({}, others)
            for padded in (False, True)
        )
    )


def _pattern(value: str) -> re.Pattern[str]:
    if value.isdecimal():
        return re.compile(rf"(?<![0-9])0*{value}(?![0-9])")
    return re.compile(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])")


def _slot(field: str, written: str, value: str, padded: bool = False) -> str:
    is_padded = value.isdecimal() and (padded or written != value)
    return f"{{{field}:0{len(written)}d}}" if is_padded else f"{{{field}}}"


def _filled(text: str, fields: Mapping[str, str]) -> str:
    """Replaces the fields' values in part of a name with placeholders."""
    for field, value in sorted(fields.items(), key=lambda pair: -len(pair[1])):
        if len(value) <= len(text) and (match := _pattern(value).search(text)):
            rest = {other: fields[other] for other in fields if other != field}
            before, after = text[: match.start()], text[match.end() :]
            return _filled(before, rest) + _slot(field, match[0], value) + _filled(after, rest)
    return text.replace("{", "{{").replace("}", "}}")


def can_be_placeholder(field: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(field))
