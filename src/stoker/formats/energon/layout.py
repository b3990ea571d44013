"""Reads the shard lengths, splits and excluded samples from a `.nv-meta` folder."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from stoker.errors import DataError, OptionError, SourceNotFoundError, SplitError, unknown_message
from stoker.formats.energon import documents
from stoker.formats.energon.documents import expect
from stoker.storage.files import Files
from stoker.storage.locate import expand_braces

META = ".nv-meta"


class Folder:
    """A prepared dataset's files, by name."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._numbers = {name: number for number, name in enumerate(files.each_name())}

    def find(self, name: str) -> int | None:
        return self._numbers.get(posixpath.normpath(name))

    def require_file(self, *names: str) -> int:
        """Returns the number of the first of these files that exists, or raises if none does."""
        for name in names:
            if (number := self.find(name)) is not None:
                return number
        raise SourceNotFoundError(
            f"{self.files.root}{names[0]} is missing from this Energon dataset. Restore it, or "
            "run `energon prepare` again."
        )

    def document(self, *names: str) -> tuple[dict[str, Any], str]:
        """Returns the content of a file in `.nv-meta`, and its name for messages."""
        number = self.require_file(*(f"{META}/{name}" for name in names))
        return documents.load(self.files, number), self.files.label(number)


@dataclass(frozen=True)
class Split:
    """The shards of one split, with the number of samples in each."""

    name: str
    names: list[str]
    counts: list[int]
    # The excluded keys of each shard, by the shard's position in `names`.
    excluded: dict[int, set[str]]


def read_split(folder: Folder, split: str | None, config: str | None) -> Split:
    info, info_label = folder.document(".info.json", ".info.yaml")
    counts = expect(info.get("shard_counts"), dict, info_label, "shard_counts")
    splits, label = folder.document(*([config] if config else ["split.yaml", "split.json"]))
    documents.check_keys(splits, ["split_parts", "exclude"], label)
    shards_by_split = expect(splits.get("split_parts"), dict, label, "split_parts")
    split = choose_split(
        split, {name: bool(shards) for name, shards in shards_by_split.items()}, label
    )
    excludes = set(_expand_patterns(splits.get("exclude"), label, "exclude"))
    names = [
        name
        for name in _expand_patterns(shards_by_split[split], label, split)
        if name not in excludes
    ]
    if not names:
        raise OptionError(f"{label}: the split {split!r} has no shards. Choose another.")
    for name in names:
        if expect(counts.get(name), int, info_label, f"the count of {name}") < 0:
            raise DataError(f"{info_label}: the count of {name} is negative.")
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name].append(position)
    excluded = defaultdict(set)
    for entry in excludes:
        # Both the shard's name and the key may hold slashes.
        for slash in (index for index, character in enumerate(entry) if character == "/"):
            for position in positions.get(entry[:slash], ()):
                excluded[position].add(entry[slash + 1 :])
    return Split(split, names, [counts[name] for name in names], dict(excluded))


def choose_split(split: str | None, has_data: dict[str, bool], label: str) -> str:
    """Returns the requested split, or by default the only one that is not empty."""
    if split is None:
        choices = [name for name in has_data if has_data[name]]
        if not choices:
            raise DataError(f"{label} lists no split that has data.")
        if len(choices) > 1:
            raise SplitError(label, [*map(str, choices)])
        return choices[0]
    if split not in has_data:
        raise OptionError(f"In {label}: {unknown_message('split', split, has_data)}")
    return split


def _expand_patterns(patterns: Any, label: str, what: str) -> list[str]:
    return [
        name
        for pattern in expect(patterns or [], list, label, what)
        for name in expand_braces(expect(pattern, str, label, f"each entry of {what}"))
    ]
