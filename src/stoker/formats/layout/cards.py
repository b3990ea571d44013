"""The card of a Hugging Face repository, which says which of its files belong together."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, SourceNotFoundError
from stoker.formats.layout.splits import Folders, Place, Splits, shared_start
from stoker.storage.files import Files

# The patterns of each split's files. Files that are listed without a split have the name "".
_Patterns: TypeAlias = dict[str, list[str]]

_MAX_BYTES = 16 << 20
_MOST_SHOWN = 20
# Only this key of the front matter is parsed: the others can take seconds.
_CONFIGS = re.compile(r"^configs:.*\n(?:(?:[ \t#]|- ).*\n|\n)*", re.MULTILINE)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Card:
    """The one configuration whose files are present."""

    members: dict[str, Ints]  # The numbers of each split's files.
    missing: dict[str, str]  # For each split that lacks some of its files, their name or pattern.
    numbers: Ints  # Of all its files.

    def splits_of(
        self, data: Files, numbers: Ints, folders: Folders, by_name: Splits, split: str | None
    ) -> Splits:
        """The splits of `data`, which are the files with these numbers."""
        own = {key: np.flatnonzero(np.isin(numbers, found)) for key, found in self.members.items()}
        members = {name: found for name, found in own.items() if len(found)}
        for name, pattern in self.missing.items():
            alone = split is None and [*members] == [name]
            if name in (split, "") or split == "all" or alone:
                raise SourceNotFoundError(
                    f"No file matches {pattern}, which {data.root}README.md lists. Download it, "
                    "or open a pattern for the files that are there."
                )
        if "" in members:
            return by_name if by_name.members else Splits({"train": members[""]})
        if by_name.places:
            return replace(by_name, members=members)
        # The folders that the splits do not share lie above the classes.
        paths = [*folders.parts]
        used = {
            key: [paths[n] for n in np.unique(folders.of_file[members[key]])] for key in members
        }
        depth = min(len(shared_start([folders.parts[p] for p in some])) for some in used.values())
        places = {path: Place(key, depth - 1) for key, some in used.items() for path in some}
        return Splits(members, places if depth else {})


def read_card(listed: Files, files: Files, split: str | None) -> Card | None:
    """What the card among `listed` says of `files`, unless `split` is for files that it omits.

    Refuses a folder that holds the files of several configurations.
    """
    configs = _read(listed)
    names = {name: number for number, name in enumerate(files.each_name())} if configs else {}
    ordered, card = sorted(names), None
    for splits in configs.values():
        found = {
            name: {pattern: [names[n] for n in _matching(ordered, pattern)] for pattern in patterns}
            for name, patterns in splits.items()
        }
        members = {
            name: np.unique(np.fromiter((n for some in by.values() for n in some), np.int64))
            for name, by in found.items()
        }
        missing = {
            name: pattern
            for name, by in found.items()
            for pattern, some in by.items()
            if not some and not (len(members[name]) and _WILDCARD.search(pattern))
        }
        # A download may hold just one configuration, and two may be names for the same files.
        if len(numbers := np.unique(np.concatenate([*members.values()]))):
            if card and not np.array_equal(card.numbers, numbers):
                raise _several(files.root, configs)
            card = card or Card(members, missing, numbers)
    if card is None or split in (None, "all", *card.members):
        return card
    unlisted = files.take(np.setdiff1d(np.arange(len(files)), card.numbers))
    asked_for = "" not in card.members and any(str(split) in name for name in unlisted.each_name())
    return None if asked_for else card


def _matching(names: list[str], pattern: str) -> list[str]:
    """Those of the sorted names that match a glob, or lie in a folder that is named outright."""
    pattern = posixpath.normpath(pattern)
    start = _WILDCARD.split(pattern)[0]
    near = names[bisect_left(names, start) : bisect_left(names, start + "\U0010ffff")]
    if start == pattern:
        return [name for name in near if name == start or name.startswith(f"{start}/")]
    # Unlike fnmatch's, a single * does not reach into sub-folders.
    found = fnmatch.filter(near, pattern.replace("**/", "*"))
    if "**" in pattern:
        last = pattern.rpartition("/")[2]
        return [name for name in found if fnmatch.fnmatchcase(name.rpartition("/")[2], last)]
    return [name for name in found if name.count("/") == pattern.count("/")]


def _several(root: str, configs: dict[str, _Patterns]) -> OptionError:
    shown = [
        f"{name} ({next((patterns[0] for patterns in splits.values() if patterns), 'no files')})"
        for name, splits in list(configs.items())[:_MOST_SHOWN]
    ]
    more = f" and {len(configs) - len(shown)} more" if len(configs) > len(shown) else ""
    return OptionError(
        f"{root} holds the configurations {', '.join(shown)}{more}. Open the folder of one, or "
        "a pattern for the files that you want."
    )


def _read(files: Files) -> dict[str, _Patterns]:
    """The configurations: none for a README that is no card, or whose card is damaged."""
    number = files.find("README.md") if files.is_folder else None
    if number is None or files.sizes[number] > _MAX_BYTES:
        return {}
    text = files.read_bytes(number).decode("utf-8-sig", "replace").replace("\r\n", "\n").lstrip()
    found = text.startswith("---") and _CONFIGS.search(text.partition("\n---")[0] + "\n")
    if not found:
        return {}
    import yaml

    try:
        configs = yaml.safe_load(found[0])["configs"]
        return {str(config["config_name"]): dict(_splits(config)) for config in configs}
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def _splits(config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    entries = config.get("data_files") or "**"
    if isinstance(entries, dict) and "path" not in entries:
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    elif all(isinstance(entry, str) for entry in _listed(entries)):
        entries = [{"split": "", "path": entries}]
    for entry in _listed(entries):
        folder = config.get("data_dir") or ""
        yield str(entry["split"]), [posixpath.join(folder, one) for one in _listed(entry["path"])]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
