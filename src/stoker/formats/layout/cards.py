"""Reads the dataset card (README.md) of a Hugging Face repository, which lists its data files."""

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
from stoker.formats.layout.splits import Folders, SplitFolder, Splits, common_folders
from stoker.storage.files import Files

# Maps each split to its file patterns. Files that are listed without a split are under "".
_Patterns: TypeAlias = dict[str, list[str]]

_MAX_BYTES = 16 << 20
_MAX_CONFIGS_SHOWN = 20
# Only this key of the YAML front matter is parsed, because the others can take seconds.
_CONFIGS = re.compile(r"^configs:.*\n(?:(?:[ \t#]|- ).*\n|\n)*", re.MULTILINE)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Card:
    """The files of the one configuration that is present in the folder."""

    members: dict[str, Ints]  # The file numbers of each split.
    missing: dict[str, str]  # For each incomplete split, a name or pattern that matches no file.
    numbers: Ints  # The file numbers of all the splits together.

    def splits_of(
        self, data: Files, numbers: Ints, folders: Folders, by_name: Splits, split: str | None
    ) -> Splits:
        """Returns the splits of `data`, which are the files with the given `numbers`.

        `by_name` holds the splits that the paths suggest. They are used if the card names none. A
        missing file is an error only if it belongs to the split that is being read.
        """
        indices = {
            key: np.flatnonzero(np.isin(numbers, split_files))
            for key, split_files in self.members.items()
        }
        members = {name: split_files for name, split_files in indices.items() if len(split_files)}
        for name, pattern in self.missing.items():
            is_only_split = split is None and [*members] == [name]
            if name in (split, "") or split == "all" or is_only_split:
                raise SourceNotFoundError(
                    f"No file matches {pattern}, which {data.root}README.md lists. Download it, "
                    "or open a pattern for the files that are there."
                )
        if "" in members:
            return by_name if by_name.members else Splits({"train": members[""]})
        if by_name.split_folders:
            return replace(by_name, members=members)
        # The folders that all files of a split share identify the split, so they are not classes.
        paths = [*folders.parts]
        folders_by_split = {
            key: [paths[n] for n in np.unique(folders.folder_of_file[members[key]])]
            for key in members
        }
        depth = min(
            len(common_folders([folders.parts[p] for p in group]))
            for group in folders_by_split.values()
        )
        split_folders = {
            path: SplitFolder(key, depth - 1)
            for key, group in folders_by_split.items()
            for path in group
        }
        return Splits(members, split_folders if depth else {})


def read_card(listed: Files, files: Files, split: str | None) -> Card | None:
    """Matches the card in `listed` against `files`.

    The result is None if there is no usable card, or if `split` names files that the card does not
    list. A folder with the files of several configurations is refused.
    """
    configs = _read_configs(listed)
    file_numbers = (
        {name: number for number, name in enumerate(files.each_name())} if configs else {}
    )
    sorted_names, card = sorted(file_numbers), None
    for splits in configs.values():
        matches = {
            name: {
                pattern: [file_numbers[n] for n in _matching(sorted_names, pattern)]
                for pattern in patterns
            }
            for name, patterns in splits.items()
        }
        members = {
            name: np.unique(
                np.fromiter((n for group in by_pattern.values() for n in group), np.int64)
            )
            for name, by_pattern in matches.items()
        }
        missing = {
            name: pattern
            for name, by_pattern in matches.items()
            for pattern, group in by_pattern.items()
            if not group and not (len(members[name]) and _WILDCARD.search(pattern))
        }
        # A configuration is ignored if none of its files were downloaded, or if it lists the same
        # files as an earlier one.
        if len(numbers := np.unique(np.concatenate([*members.values()]))):
            if card and not np.array_equal(card.numbers, numbers):
                raise _several_configs_error(files.root, configs)
            card = card or Card(members, missing, numbers)
    if card is None or split in (None, "all", *card.members):
        return card
    unlisted = files.take(np.setdiff1d(np.arange(len(files)), card.numbers))
    split_is_unlisted = "" not in card.members and any(
        str(split) in name for name in unlisted.each_name()
    )
    return None if split_is_unlisted else card


def _matching(names: list[str], pattern: str) -> list[str]:
    """Returns the sorted `names` that match a glob, or that lie in the folder that it names."""
    pattern = posixpath.normpath(pattern)
    prefix = _WILDCARD.split(pattern)[0]
    candidates = names[bisect_left(names, prefix) : bisect_left(names, prefix + "\U0010ffff")]
    if prefix == pattern:
        return [name for name in candidates if name == prefix or name.startswith(f"{prefix}/")]
    # Unlike fnmatch's, a single * does not reach into sub-folders.
    matches = fnmatch.filter(candidates, pattern.replace("**/", "*"))
    if "**" in pattern:
        base_pattern = pattern.rpartition("/")[2]
        return [
            name for name in matches if fnmatch.fnmatchcase(name.rpartition("/")[2], base_pattern)
        ]
    return [name for name in matches if name.count("/") == pattern.count("/")]


def _several_configs_error(root: str, configs: dict[str, _Patterns]) -> OptionError:
    shown = [
        f"{name} ({next((patterns[0] for patterns in splits.values() if patterns), 'no files')})"
        for name, splits in list(configs.items())[:_MAX_CONFIGS_SHOWN]
    ]
    more = f" and {len(configs) - len(shown)} more" if len(configs) > len(shown) else ""
    return OptionError(
        f"{root} holds the configurations {', '.join(shown)}{more}. Open the folder of one, or "
        "a pattern for the files that you want."
    )


def _read_configs(files: Files) -> dict[str, _Patterns]:
    """Returns the card's configurations, or none if the README is not a valid card."""
    number = files.find("README.md") if files.is_folder else None
    if number is None or files.sizes[number] > _MAX_BYTES:
        return {}
    text = files.read_bytes(number).decode("utf-8-sig", "replace").replace("\r\n", "\n").lstrip()
    match = text.startswith("---") and _CONFIGS.search(text.partition("\n---")[0] + "\n")
    if not match:
        return {}
    import yaml

    try:
        configs = yaml.safe_load(match[0])["configs"]
        return {str(config["config_name"]): dict(_splits(config)) for config in configs}
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def _splits(config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yields each split and its patterns, for any of the forms that `data_files` can take."""
    entries = config.get("data_files") or "**"
    if isinstance(entries, dict) and "path" not in entries:
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    elif all(isinstance(entry, str) for entry in _as_list(entries)):
        entries = [{"split": "", "path": entries}]
    for entry in _as_list(entries):
        folder = config.get("data_dir") or ""
        yield (
            str(entry["split"]),
            [posixpath.join(folder, pattern) for pattern in _as_list(entry["path"])],
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
