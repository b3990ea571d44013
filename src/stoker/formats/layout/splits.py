"""Finds splits in the names of folders or files, such as `train/` and `test-0.tar`."""

from __future__ import annotations

import copy
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints, groups
from stoker.errors import OptionError, SplitError, unknown_message
from stoker.formats.layout.sampling import sample_evenly
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files, common_prefix
from stoker.storage.names import distinct, split_at_last

SPLIT_WORDS = (
    *("train", "training", "trainval", "val", "valid", "validation", "dev"),
    *("test", "testing", "eval", "evaluation", "holdout", "heldout"),
)
SPLIT_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?:set|data)?(?![a-z])", re.IGNORECASE
)
# A folder with such a name is a wrapper rather than a class, if it has no siblings.
WRAPPER_FOLDER = re.compile(
    r"images?|imgs?|photos|audio|wavs?|videos?|clips|data|unknown|unlabell?ed", re.IGNORECASE
)
# Matches a shard as the Hugging Face Hub names it. The first group is the split's name.
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")
_NO_LETTERS = re.compile(r"[\W\d_]+")
_NUMBERS = re.compile(r"\d+")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_MAX_SAMPLES = 1000


class SplitFolder(NamedTuple):
    """The split that a folder belongs to, and the depth in its path of the split's own folder."""

    split: str
    depth: int


@dataclass(frozen=True)
class Splits:
    """The splits of a set of files."""

    members: Mapping[str, Ints] = field(default_factory=dict)  # The file numbers of each split.
    # An entry for each folder inside a split's folder. It is empty if splits come from file names.
    split_folders: Mapping[str, SplitFolder] = field(default_factory=dict)
    # Siblings of the splits' folders that have no split word, and so may not be splits.
    uncertain: frozenset[str] = frozenset()


class Folders:
    """The distinct folders of a set of files.

    Attributes:
        parts: Maps each folder's path to its components.
        folder_of_file: For each file, the position of its folder in `parts`.
    """

    def __init__(self, files: Files) -> None:
        paths, self.folder_of_file = distinct(split_at_last(files.names, "/")[0])
        self.parts = {path: path.split("/") if path else [] for path in paths}
        if isinstance(files.store, ZipStore) and len(files.store.archives) > 1:
            self.parts = _without_archives(self.parts)

    def renamed(self, rename: Mapping[str, list[str]]) -> Folders:
        """Returns a copy in which some folders have other components."""
        folders = copy.copy(self)
        folders.parts = {path: rename.get(path, parts) for path, parts in self.parts.items()}
        return folders

    def truncate(self, depth: int) -> Folders:
        """Returns a copy in which folders deeper than `depth` are merged into their ancestors."""
        truncated, seen = copy.copy(self), dict[str, int]()
        ancestors = ("/".join(parts[:depth]) for parts in self.parts.values())
        new_numbers = np.array([seen.setdefault(ancestor, len(seen)) for ancestor in ancestors])
        truncated.folder_of_file = new_numbers[self.folder_of_file]
        truncated.parts = {path: path.split("/") if path else [] for path in seen}
        return truncated

    def splits(
        self, split_folders: Mapping[str, SplitFolder], uncertain: Iterable[str] = ()
    ) -> Splits:
        """Groups the files into splits, given the split of each folder."""
        names = [*dict.fromkeys(entry.split for entry in split_folders.values())]
        numbers = {name: number for number, name in enumerate(names)}
        split_of_folder = [
            numbers[split_folders[path].split] if path in split_folders else -1
            for path in self.parts
        ]
        files_by_split = groups(np.array(split_of_folder, np.int64)[self.folder_of_file])
        return Splits(
            {names[n]: members for n, members in files_by_split if n >= 0},
            split_folders,
            frozenset(uncertain),
        )

    def at(self, depth: int) -> dict[str, SplitFolder]:
        """Assigns each folder to the split that is named by its path component at `depth`."""
        return {
            path: SplitFolder(parts[depth], depth)
            for path, parts in self.parts.items()
            if len(parts) > depth
        }


def _without_archives(parts: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Gives the folders inside several zip archives the components that extraction would.

    An archive stands for a folder with its stem, unless it holds a folder of that name. The
    numbered parts of a series, such as train-1.zip and train-2.zip, share one folder.
    """
    archives = {name for names in parts.values() for name in names if _is_archive(name)}
    series = Counter(_NUMBERS.sub("", name) for name in archives)

    def components(names: list[str]) -> Iterator[str]:
        for name, following in zip_longest(names, names[1:]):
            if not _is_archive(name):
                yield name
                continue
            stem = name[: -len(".zip")]
            if series[_NUMBERS.sub("", name)] > 1:
                stem = word[0] if (word := SPLIT_WORD.search(stem)) else ""
            if stem and stem != following:
                yield stem

    return {path: [*components(names)] for path, names in parts.items()}


def _is_archive(name: str) -> bool:
    return name.lower().endswith(".zip")


def relevant_folders(files: Files, folders: Folders, min_depth: int) -> Folders:
    """Returns the `folders` of `files`, down to the depth that can hold a split or a class.

    Many datasets have a folder for each sample further down. Examining those would waste time.
    """
    if not files.is_folder or len(folders.parts) < _MAX_SAMPLES:
        return folders
    levels = [{*names} - {None} for names in zip_longest(*folders.parts.values())]
    # A class can lie below a split's folder, and below a few folders such as images/.
    split_depths = (
        level for level, names in enumerate(levels) if SPLIT_WORD.search("/".join(names))
    )
    start = max(max(split_depths, default=-1) + 1, min_depth)
    for depth in range(start, len(levels)):
        if not any(map(WRAPPER_FOLDER.fullmatch, levels[depth])):
            return folders.truncate(depth + 1)
    return folders.truncate(start + 1)


def common_folders(paths: Sequence[Sequence[str]]) -> Sequence[str]:
    """Returns the leading components that all the paths share."""
    return common_prefix([[*parts] for parts in paths]) if paths else []


def find_splits(files: Files, folders: Folders, media: bool) -> Splits:
    """Finds the splits of `files`.

    Several splits in folder names are preferred, then several in file names, and then a single
    split that contains all the files.
    """
    candidates = [*_by_folders(folders, media)]
    if not candidates or len(candidates[-1].members) == 1:
        in_top_folder = candidates and not any(
            entry.depth for entry in candidates[0].split_folders.values()
        )
        if not in_top_folder and (by_name := _by_names(files, media)).members:
            candidates.insert(0, by_name)
    return max(candidates, key=lambda splits: len(splits.members) > 1, default=Splits())


def _by_folders(folders: Folders, media: bool) -> Iterator[Splits]:
    """Yields the splits found at each depth, and stops at the first depth that has several."""
    names = {part for parts in folders.parts.values() for part in parts}
    # In a table, a folder such as split=train/ is a column.
    split_names = {name for name in names if SPLIT_WORD.search(name) and (media or "=" not in name)}
    if not split_names:
        return
    for level in _candidate_levels(folders, split_names, media):
        matched = {path: entry for path, entry in level.items() if entry.split in split_names}
        parent_of = {path: tuple(folders.parts[path][: level[path].depth]) for path in level}
        parents = {parent_of[path] for path in matched}
        with_siblings = {path: level[path] for path in level if parent_of[path] in parents}
        siblings = {entry.split for entry in with_siblings.values()} - split_names
        splits = folders.splits(matched)
        if _are_splits(splits.members, len(folders.folder_of_file), len(siblings), media):
            yield folders.splits(with_siblings, siblings)
            if len(splits.members) > 1:
                return


def _candidate_levels(
    folders: Folders, split_names: set[str], media: bool
) -> Iterator[dict[str, SplitFolder]]:
    """Yields ways to assign folders to splits: by each depth in turn, and then at mixed depths."""
    depths, first_match = set[int](), dict[str, SplitFolder]()
    for path, parts in folders.parts.items():
        for depth, part in enumerate(parts):
            if part in split_names:
                depths.add(depth)
                first_match.setdefault(path, SplitFolder(part, depth))
    yield from map(folders.at, sorted(depths))
    # If all media files are directly inside folders of that one depth, those folders are classes.
    is_flat = len(depths) == 1 and {len(parts) - 1 for parts in folders.parts.values()} == depths
    if not (media and is_flat):
        yield first_match


def _are_splits(
    members: Mapping[str, Ints], file_count: int, sibling_count: int, media: bool
) -> bool:
    """Whether folders with split words are really splits, and not classes such as train/.

    Args:
        members: The file numbers in each of those folders.
        file_count: The number of files, including those outside the folders.
        sibling_count: The number of other folders beside them.
        media: Whether the files are media, whose folders could be classes.
    """
    unassigned = file_count - sum(map(len, members.values()))
    if len({_split_words(name) for name in members}) < 2:
        return not unassigned and any(name.lower() in SPLIT_WORDS for name in members)
    is_majority = 2 * unassigned <= file_count or sibling_count <= len(members)
    return not unassigned or (is_majority and (not media or _have_matching_pair(members)))


def _by_names(files: Files, media: bool) -> Splits:
    """Finds splits in file names, if enough of the names contain a split word."""

    def base_names(subset: Files) -> Iterator[str]:
        return (name.rpartition("/")[2] for name in subset.each_name())

    sample = [*base_names(files.take(sample_evenly(np.arange(len(files)), _MAX_SAMPLES)))]
    with_split_word = [base for base in sample if SPLIT_WORD.search(base)]
    is_hub = bool(with_split_word) and all(map(_HUB_SHARD.match, sample))
    # Files called exactly train.csv and test.csv are splits, however many tables lie beside them.
    exact_stems = {
        stem for base in with_split_word if (stem := base.partition(".")[0].lower()) in SPLIT_WORDS
    }
    is_certain = not media and len(exact_stems) > 1
    # Otherwise, at least a quarter of the names must contain a split word.
    if not (is_hub or is_certain) and 4 * len(with_split_word) < len(sample):
        return Splits()
    if media:
        # The title of an image can contain a split word too, as in "steam train at dusk".
        stems = [base.rpartition(".")[0] for base in with_split_word]
        are_titles = all(len(re.findall(r"[^\W\d_] [^\W\d_]", stem)) for stem in stems)
        numbered = [s for s in stems if SPLIT_WORD.fullmatch(s) or any(map(str.isdigit, s))]
        starts = (stem[: match.end()] for stem in numbered if (match := SPLIT_WORD.search(stem)))
        if are_titles or (len(with_split_word) < len(sample) and not _have_matching_pair(starts)):
            return Splits()
    by_word, by_stem = defaultdict(list), defaultdict(list)
    for number, name in enumerate(files.names):
        base = name.rpartition(b"/")[2]
        word = _split_in(base.translate(_DIGITS_TO_ZERO))
        shard = not media and _HUB_SHARD.match(os.fsdecode(base))
        by_word[word].append(number)
        by_stem[shard[1] if shard else word].append(number)
    # If all Hub shards share one split word, as train_a and train_b do, they form one split.
    members = by_stem if len(by_word) > 1 or by_word.keys() <= by_stem.keys() else by_word
    unassigned = len(members.pop("", ()))
    if unassigned and (len(members) < 2 or (2 * unassigned > len(files) and not is_certain)):
        return Splits()
    return Splits({name: np.array(numbers) for name, numbers in members.items()})


@lru_cache(1024)  # Most names differ only in their numbers.
def _split_in(name: bytes) -> str:
    """Returns the split words in a file name, joined, so that train_val is a split of its own."""
    return "_".join(dict.fromkeys(SPLIT_WORD.findall(os.fsdecode(name))))


def _split_words(name: str) -> frozenset[str]:
    return frozenset(SPLIT_WORD.findall(name.lower()))


def _have_matching_pair(names: Iterable[str]) -> bool:
    """Whether two of the names differ only in split word and digits, like train2017 and val2017."""
    words_by_remainder = defaultdict(set)
    for name in names:
        words_by_remainder[_NO_LETTERS.sub("", SPLIT_WORD.sub("", name.lower()))].add(
            _split_words(name)
        )
    return any(len(word_sets) > 1 for word_sets in words_by_remainder.values())


def select_split(
    files: Files, folders: Folders, splits: Splits, split: str | None
) -> tuple[Splits, str | None, Ints]:
    """Returns the splits, the name of the selected one, and the numbers of its files.

    `split` is tried as the name of a split, then as a sub-folder, and then as a word in the names
    of splits or files. It is required for a folder that has several splits.
    """
    members = splits.members
    if split is None and files.is_folder and members:
        if len(members) > 1:
            raise SplitError(files.root, members, ', or "all"')
        (split,) = members
    if split is None or split == "all":
        return splits, None, np.arange(len(files))
    if split in members:
        return splits, split, members[split]
    depth = split.count("/")
    if any(parts[: depth + 1] == split.split("/") for parts in folders.parts.values()):
        level = {
            path: SplitFolder("/".join(folders.parts[path][: depth + 1]), depth)
            for path in folders.at(depth)
        }
        splits = folders.splits(level, {entry.split for entry in level.values()} - {split})
        return splits, split, splits.members[split]
    word = re.compile(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])")
    parts = [numbers for name, numbers in members.items() if word.search(name)]
    selected = parts or [np.flatnonzero([bool(word.search(name)) for name in files.each_name()])]
    if not len(chosen := np.unique(np.concatenate(selected))):
        raise OptionError(f"In {files.root}: {unknown_message('split', split, members)}")
    return splits, None, chosen


def rooted_in(files: Files, split: str | None) -> Files:
    """Returns the same files with the split's folder as their root, if they are all inside it."""
    parent, separator, _ = f"/{files.name(0)}".partition(f"/{split}/")
    inside = files.under(f"{parent}/{split}"[1:]) if split and separator else files
    return inside if len(inside) == len(files) else files
