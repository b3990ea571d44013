"""The classes that sub-folders stand for, numbered alike in all splits."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import gt

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, unknown_message
from stoker.formats import registry
from stoker.formats.layout.plan import Layout
from stoker.formats.layout.splits import HOLDER, USUAL, WORD, Splits, shared_start
from stoker.storage.files import is_hidden
from stoker.storage.locate import filled_folders, names_in


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]  # Empty if the files have no classes.
    labels: Ints  # For each of the layout's files; -1 for one of no class.
    # Whether the sub-folders of the files' root, numbered by themselves, give other labels.
    renumbered: bool


def find_classes(layout: Layout, given: Sequence[str] | None) -> Classes:
    data, folders = layout.data, layout.folders
    used, of_file = np.unique(folders.of_file[layout.chosen], return_inverse=True)
    paths = np.array([*folders.parts], object)[used].tolist()
    # The class is a folder's top sub-folder, but the enclosing folder in a pattern or a list.
    end = 0 if data.is_folder else -1
    above = layout.files.root.count("/") - data.root.count("/")
    plain = [(folders.parts[path][above:] or [""])[end] for path in paths]

    inner = _inside_splits(folders.parts, layout.splits)
    holders = _drop_holders(inner) if data.is_folder else []
    classes = {key: {p: rest[end] for p, rest in own.items() if rest} for key, own in inner.items()}
    by_path = {path: name for own in classes.values() for path, name in own.items()}
    own = [by_path.get(path, "") for path in paths]
    if given is not None:
        names = list(given)
        # The caller may know that folders such as train/ and test_tube/ are classes.
        if {*plain} <= {*names} and not (any(own) and {*own} <= {*names}):
            own = plain
        numbers = {name: number for number, name in enumerate(names)}
        if strangers := sorted({*own} - {"", *names}):
            raise OptionError(
                f"In {data.root}: {unknown_message('class folder', strangers[0], names)}"
            )
    elif any(own):
        sets = {key: {*found.values()} for key, found in classes.items()}
        if not layout.splits.places:
            sets |= _neighbours(layout, holders, sets[""])
        names, numbers = _numbered(sets, layout.splits, {*own} - {""})
    else:
        # A folder that holds nothing but images/ has that one class, as in torchvision.
        own = plain if not by_path and len({*plain}) == 1 and holders else own
        names = [name for name in own[:1] if name]
        numbers = dict.fromkeys(names, 0)
    labels = [numbers.get(name, -1) for name in own]
    alone = {name: number for number, name in enumerate(sorted({*plain} - {""}))}
    renumbered = given is None and any(plain) and labels != [alone.get(name, -1) for name in plain]
    return Classes(tuple(names), np.array(labels, np.int64)[of_file], renumbered)


def _inside_splits(
    parts: Mapping[str, list[str]], splits: Splits
) -> dict[str, dict[str, list[str]]]:
    """For each split, the paths of its folders without the part that names the split.

    Folders in no split's folder are listed under the name "".
    """
    aboves = defaultdict(set)
    for path, place in splits.places.items():
        aboves[place.split].add(tuple(parts[path][: place.depth]))
    # In cat/train/ and dog/train/, the classes lie above the splits.
    varied = any(len(found) > 1 for found in aboves.values())
    shared = len(shared_start([above for found in aboves.values() for above in found]))
    inner: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path, own in parts.items():
        if path in splits.places:
            split, depth = splits.places[path]
            inner[split][path] = own[shared:depth] * varied + own[depth + 1 :]
        else:
            inner[""][path] = own
    return inner


def _drop_holders(inner: dict[str, dict[str, list[str]]]) -> list[str]:
    """Takes folders such as images/ off the paths, in place. Returns those that it took."""
    tops = {split: {(rest or [""])[0] for rest in own.values()} for split, own in inner.items()}
    classes = {name for found in tops.values() if len(found) > 1 for name in found}
    dropped = []
    for own in inner.values():
        for name in shared_start([*own.values()]):
            if name in classes or not (HOLDER.fullmatch(name) or WORD.search(name)):
                break
            own.update({path: rest[1:] for path, rest in own.items()})
            dropped.append(name)
    return dropped


def _neighbours(layout: Layout, holders: list[str], own: set[str]) -> dict[str, set[str]]:
    """The classes of the dataset that these files are a part of, for each folder that has some.

    That is the folder of a pattern or a list, and the other splits if the folder is a split.
    """
    data, suffixes = layout.data, registry.FORMATS[layout.format].suffixes

    def wanted(name: str) -> bool:
        return registry.suffix_of(name) in suffixes

    folder, found = data.root + "".join(f"{name}/" for name in holders), {}
    if not data.is_folder:
        if not folder or any(len(parts) != 1 for parts in layout.folders.parts.values()):
            return {}
        found = filled_folders(data, [folder], wanted)
        if found[folder] - own:
            # Whole classes that are picked from a larger set are numbered by themselves.
            listed = names_in(data, (f"{folder}{name}/" for name in layout.folders.parts))
            there = (sum(wanted(n) and not is_hidden(n) for n in names) for _, names in listed)
            if not any(map(gt, there, np.bincount(layout.folders.of_file))):
                return {}
    found |= filled_folders(data, sorted(_other_splits(folder)), wanted)
    return {other: classes for other, classes in found.items() if classes & own}


def _other_splits(folder: str) -> Iterator[str]:
    """The paths that the other splits would have: for train2017/images/, val2017/images/."""
    parts = folder.rstrip("/").split("/")
    at = max(at for at, part in enumerate(parts) if not HOLDER.fullmatch(part))
    if found := WORD.search(name := parts[at]):
        start = at - (parts[at - 1] == name)  # An archive often unpacks into train/train/.
        case = str.upper if found[1].isupper() else str.title if found[1].istitle() else str.lower
        for word in {*map(case, USUAL)} - {found[1]}:
            other = name[: found.start(1)] + word + name[found.end(1) :]
            yield "/".join([*parts[:start], *[other] * (at + 1 - start), *parts[at + 1 :], ""])


def _numbered(
    sets: Mapping[str, set[str]], splits: Splits, wanted: set[str]
) -> tuple[list[str], dict[str, int]]:
    """The classes in order, and the number of each spelling of them.

    A folder that may be no split counts if it shares a class with the splits. Otherwise its
    classes are numbered last, and only when it is read, so that they shift no other number.
    """
    doubtful = {*splits.doubtful, *[""] * bool(splits.places)}
    sure = {name for split, found in sets.items() if split not in doubtful for name in found}
    counted = [found for found in sets.values() if found & sure]
    # Cat in one split is cat in another, unless some split tells the two apart.
    exact = any(len({*map(_folded, found)}) < len(found) for found in sets.values())
    key = str if exact else _folded
    ranked = sorted(counted, key=lambda found: (len(found), sorted(found)))
    spellings = {key(name): name for found in ranked for name in found}
    extra = {key(name): name for name in sorted(wanted) if key(name) not in spellings}
    names = [*sorted(spellings.values()), *extra.values()]
    numbers = {key(name): number for number, name in enumerate(names)}
    return names, {name: numbers[key(name)] for name in wanted}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
