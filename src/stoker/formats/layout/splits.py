"""Splits that show in the names of folders or files, such as `train/` and `test-0.tar`."""

from __future__ import annotations

import copy
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints, groups
from stoker.errors import OptionError, SplitError, unknown_message
from stoker.formats.layout.pointers import spread
from stoker.storage.files import Files

USUAL = (
    *("train", "training", "trainval", "val", "valid", "validation", "dev"),
    *("test", "testing", "eval", "evaluation", "holdout", "heldout"),
)
WORD = re.compile(rf"(?<![a-z])({'|'.join(USUAL)})(?:set|data)?(?![a-z])", re.IGNORECASE)
# Names of folders that only hold the files or the classes, if they are alone in their split.
HOLDER = re.compile(
    r"images?|imgs?|photos|audio|wavs?|videos?|clips|data|unknown|unlabell?ed", re.IGNORECASE
)
# How the Hugging Face Hub names the shards of a split of any name.
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")
_NO_LETTERS = re.compile(r"[\W\d_]+")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MOST_SAMPLED = 1000


class Place(NamedTuple):
    """Where a folder's path names a split."""

    split: str
    depth: int


@dataclass(frozen=True)
class Splits:
    members: Mapping[str, Ints] = field(default_factory=dict)  # The numbers of each one's files.
    # For each folder that lies in a split's folder. Empty if only the files' names tell.
    places: Mapping[str, Place] = field(default_factory=dict)
    # Folders that lie beside the splits, and may be splits or something else.
    doubtful: frozenset[str] = frozenset()


class Folders:
    """The distinct folders of some files."""

    def __init__(self, files: Files) -> None:
        seen: dict[bytes, int] = {}
        paths = (name.rpartition(b"/")[0] for name in files.names)
        self.of_file = np.fromiter((seen.setdefault(p, len(seen)) for p in paths), np.int64)
        self.parts = {path: path.split("/") if path else [] for path in map(os.fsdecode, seen)}

    def cut(self, depth: int) -> Folders:
        """The same, with each folder below this depth counted as the one above it."""
        cut, seen = copy.copy(self), dict[str, int]()
        tops = ("/".join(parts[:depth]) for parts in self.parts.values())
        cut.of_file = np.array([seen.setdefault(top, len(seen)) for top in tops])[self.of_file]
        cut.parts = {path: path.split("/") if path else [] for path in seen}
        return cut

    def splits(self, places: Mapping[str, Place], doubtful: Iterable[str] = ()) -> Splits:
        names = [*dict.fromkeys(place.split for place in places.values())]
        numbers = {name: number for number, name in enumerate(names)}
        of_folder = [numbers[places[path].split] if path in places else -1 for path in self.parts]
        found = groups(np.array(of_folder, np.int64)[self.of_file])
        return Splits({names[n]: own for n, own in found if n >= 0}, places, frozenset(doubtful))

    def at(self, depth: int) -> dict[str, Place]:
        return {path: Place(p[depth], depth) for path, p in self.parts.items() if len(p) > depth}


def telling_folders(files: Files, least: int) -> Folders:
    """The folders of some files, down to the depth that can hold a split or a class.

    Many datasets have a folder for each sample further down, and those would only cost time.
    """
    folders = Folders(files)
    if not files.is_folder or len(folders.parts) < _MOST_SAMPLED:
        return folders
    levels = [{*names} - {None} for names in zip_longest(*folders.parts.values())]
    # A class can lie below a split's folder, and below a few folders such as images/.
    telling = (at for at, names in enumerate(levels) if WORD.search("/".join(names)))
    start = max(max(telling, default=-1) + 1, least)
    depth = next(
        (at for at in range(start, len(levels)) if not any(map(HOLDER.fullmatch, levels[at]))),
        start,
    )
    return folders.cut(depth + 1)


def shared_start(paths: Sequence[Sequence[str]]) -> Sequence[str]:
    """The folders that all of these paths start with."""
    return os.path.commonprefix([[*parts] for parts in paths])  # noqa: RUF071


def find_splits(files: Files, folders: Folders, media: bool) -> Splits:
    """Several splits by folder, else several by name, else the one that all the files are in."""
    found = [*_by_folders(folders, media)]
    if not found or len(found[-1].members) == 1:
        in_top_folder = found and not any(place.depth for place in found[0].places.values())
        if not in_top_folder and (named := _by_names(files, media)).members:
            found.insert(0, named)
    return max(found, key=lambda splits: len(splits.members) > 1, default=Splits())


def _by_folders(folders: Folders, media: bool) -> Iterator[Splits]:
    """What each depth gives, up to the first that has several splits."""
    names = {part for parts in folders.parts.values() for part in parts}
    # In a table, a folder such as split=train/ is a column.
    worded = {name for name in names if WORD.search(name) and (media or "=" not in name)}
    anywhere = {
        path: places[0]
        for path, parts in (folders.parts.items() if worded else ())
        if (places := [Place(part, at) for at, part in enumerate(parts) if part in worded])
    }
    depths = {at for path in anywhere for at, p in enumerate(folders.parts[path]) if p in worded}
    # If all images lie at one depth, the sibling folders decide whether train/ is a class.
    is_flat = media and {len(p) - 1 for p in folders.parts.values()} == depths and len(depths) == 1
    levels = [*map(folders.at, sorted(depths)), *[anywhere] * (bool(depths) and not is_flat)]
    for level in levels:
        usual = {path: place for path, place in level.items() if place.split in worded}
        parents = {tuple(folders.parts[path][: place.depth]) for path, place in usual.items()}
        beside = {
            p: at for p, at in level.items() if tuple(folders.parts[p][: at.depth]) in parents
        }
        splits, others = folders.splits(usual), {place.split for place in beside.values()} - worded
        strays = len(folders.of_file) - sum(map(len, splits.members.values()))
        most = 2 * strays <= len(folders.of_file) or len(others) <= len(splits.members)
        if len({_words(name) for name in splits.members}) > 1:
            if strays and not (most and (not media or _alike(splits.members))):
                continue
        elif strays or not any(name.lower() in USUAL for name in splits.members):
            continue
        yield folders.splits(beside, others)
        if len(splits.members) > 1:
            return


def _by_names(files: Files, media: bool) -> Splits:
    def bases(some: Files) -> Iterator[str]:
        return (name.rpartition("/")[2] for name in some.each_name())

    sample = [*bases(files.take(spread(np.arange(len(files)), _MOST_SAMPLED)))]
    worded = [base for base in sample if WORD.search(base)]
    hub = bool(worded) and all(map(_HUB_SHARD.match, sample))
    # Files called exactly train.csv and test.csv are splits, however many tables lie beside them.
    exact = {stem for base in worded if (stem := base.partition(".")[0].lower()) in USUAL}
    is_certain = not media and len(exact) > 1
    if not (hub or is_certain) and 4 * len(worded) < len(sample):
        return Splits()
    if media:
        # The title of a picture can hold such a word too, as in "steam train at dusk".
        stems = [base.rpartition(".")[0] for base in worded]
        titles = all(len(re.findall(r"[^\W\d_] [^\W\d_]", stem)) for stem in stems)
        numbered = [s for s in stems if WORD.fullmatch(s) or any(map(str.isdigit, s))]
        starts = (stem[: match.end()] for stem in numbered if (match := WORD.search(stem)))
        if titles or (len(worded) < len(sample) and not _alike(starts)):
            return Splits()
    by_word, by_stem = defaultdict(list), defaultdict(list)
    for number, name in enumerate(files.names):
        base = name.rpartition(b"/")[2]
        word = _split_in(base.translate(_ZEROS))
        shard = not media and _HUB_SHARD.match(os.fsdecode(base))
        by_word[word].append(number)
        by_stem[shard[1] if shard else word].append(number)
    # Shards of train_a and train_b alone are parts of one split.
    found = by_stem if len(by_word) > 1 or by_word.keys() <= by_stem.keys() else by_word
    strays = len(found.pop("", ()))
    if strays and (len(found) < 2 or (2 * strays > len(files) and not is_certain)):
        return Splits()
    return Splits({name: np.array(numbers) for name, numbers in found.items()})


@lru_cache(1024)  # Most names differ only in their numbers.
def _split_in(name: bytes) -> str:
    """The split's word in a file's name; a name such as train_val is a split of its own."""
    return "_".join(dict.fromkeys(WORD.findall(os.fsdecode(name))))


def _words(name: str) -> frozenset[str]:
    return frozenset(WORD.findall(name.lower()))


def _alike(names: Iterable[str]) -> bool:
    """Whether two names differ only in the split's word and numbers, as train2017 and val2017."""
    words = defaultdict(set)
    for name in names:
        words[_NO_LETTERS.sub("", WORD.sub("", name.lower()))].add(_words(name))
    return any(len(found) > 1 for found in words.values())


def select_split(
    files: Files, folders: Folders, splits: Splits, split: str | None
) -> tuple[Splits, str | None, Ints]:
    """The splits, the name of the chosen one and its files' numbers.

    A folder of several splits must be told which, or "all".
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
            p: Place("/".join(folders.parts[p][: depth + 1]), depth) for p in folders.at(depth)
        }
        splits = folders.splits(level, {place.split for place in level.values()} - {split})
        return splits, split, splits.members[split]
    word = re.compile(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])")
    parts = [numbers for name, numbers in members.items() if word.search(name)]
    named = parts or [np.flatnonzero([bool(word.search(name)) for name in files.each_name()])]
    if not len(chosen := np.unique(np.concatenate(named))):
        raise OptionError(f"In {files.root}: {unknown_message('split', split, members)}")
    return splits, None, chosen


def rooted_in(files: Files, split: str | None) -> Files:
    """The same files, with the split's folder as their root if they all lie in one."""
    above, found, _ = f"/{files.name(0)}".partition(f"/{split}/")
    inside = files.under(f"{above}/{split}"[1:]) if split and found else files
    return inside if len(inside) == len(files) else files
