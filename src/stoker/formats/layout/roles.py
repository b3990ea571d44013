"""Finds the folders that hold different fields of the same samples, such as images/ and masks/.

Class folders often number their files alike too, so equal stems alone prove nothing. One of the
folders must also have a name that says that it holds the samples themselves. A folder's role is its
name without any split word, so train_images/ and test_images/ both have the role "images".
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, groups
from stoker.formats.layout.splits import SPLIT_WORD, Folders
from stoker.storage.files import Files

_MASK_WORDS = (
    r"masks?|labels?|annotations?|anns?|seg(s|maps?)?|segmentations?(class|object|classaug)?"
    r"|trimaps?|gts?|gtfine|gtcoarse|ground[-_ ]?truths?|1st_manual"
)
MASK_ROLE = re.compile(_MASK_WORDS)
SIDE_ROLE = re.compile(rf"{_MASK_WORDS}|depths?|normals|targets?|captions?|transcripts?|txt")
IMAGE_WORDS = r"images?|imgs?|jpegimages|pngimages|leftimg8bit"
# Any folder beside one of these may be parallel to it.
MAIN_ROLES = {
    "images": re.compile(IMAGE_WORDS),
    "audio": re.compile(r"audios?|wavs?\d*"),
    "videos": re.compile(r"videos?"),
}
# These could be classes or splits, so the other folder's name must be a `SIDE_ROLE`.
_POSSIBLE_MAIN_ROLE = re.compile(r"|inputs?|rgb|frames|photos|clips|data")
_SEPARATORS = "_-. "

Parts: TypeAlias = tuple[str, ...]


class RoleFolder(NamedTuple):
    """A folder at or below one that has a role, with its files."""

    path: str
    shared: Parts  # The path without the role, which parallel folders have in common.
    rest: int  # The number of components below the role's folder.
    numbers: Ints


def is_main_role(name: str) -> bool:
    """Whether a folder's name, such as images, says that it holds the samples and is no class."""
    return any(pattern.fullmatch(_role(name, ())[0]) for pattern in MAIN_ROLES.values())


def may_be_parallel(role: str, main: str, format: str, role_count: int) -> bool:
    """Whether a folder with an unknown name may be parallel, and not a class or a further part."""
    is_part = role.rstrip(f"0123456789{_SEPARATORS}") in ("", main)
    return bool(MAIN_ROLES[format].fullmatch(main)) and not is_part and role_count <= 4


def _role(name: str, given: Sequence[str]) -> tuple[str, Parts]:
    """Returns the role of a folder's name, and the split that the name gives, if any."""
    if name.lower() in given or not (word := SPLIT_WORD.search(name)):
        return name.lower(), ()
    before, after = name[: word.start()], name[word.end() :]
    return (before.rstrip(_SEPARATORS) + after).strip(_SEPARATORS).lower(), (word[0],)


def find_roles(
    files: Files, is_media: NDArray[np.bool_], format: str, given: Sequence[str]
) -> tuple[str, dict[str, list[RoleFolder]]]:
    """Returns the role that holds the rows, and the folders of that role and of those beside it."""
    folders = Folders(files)
    roles = {name: _role(name, given) for name in {n for p in folders.parts.values() for n in p}}
    all_roles = {role for role, _ in roles.values()}
    has_side_role = any(map(SIDE_ROLE.fullmatch, all_roles))
    mains = {*given[:1]} or {
        role
        for role in all_roles
        if MAIN_ROLES[format].fullmatch(role)
        or (has_side_role and _POSSIBLE_MAIN_ROLE.fullmatch(role))
    }
    if not mains or len(all_roles) < 2:
        return "", {}
    children: dict[Parts, set[str]] = defaultdict(set)
    for parts in folders.parts.values():
        for depth, name in enumerate(parts):
            children[(*parts[:depth],)].add(roles[name][0])
    parents = {path for path, names in children.items() if len(names) > 1 and names & mains}
    # Beside a split's own folder, as with train/ and train_masks/, the other must be a side role.
    parents = {
        path
        for path in parents
        if given
        or any(map(MAIN_ROLES[format].fullmatch, children[path]))
        or any(map(SIDE_ROLE.fullmatch, children[path]))
    }
    # A test split often lacks the other folders.
    parents |= {
        path
        for path, names in children.items()
        if names <= mains - {""} and any(len(path) == len(other) for other in [*parents][:64])
    }
    by_role, media_counts = defaultdict(list), Counter[str]()
    paths = [*folders.parts]
    for place, numbers in groups(folders.folder_of_file) if parents else ():
        parts = folders.parts[paths[place]]
        depths = (depth for depth in reversed(range(len(parts))) if (*parts[:depth],) in parents)
        if (depth := next(depths, -1)) < 0:
            continue
        (role, split), rest = roles[parts[depth]], parts[depth + 1 :]
        # An archive often unpacks into images/images/.
        rest = rest[1:] if rest[:1] == parts[depth : depth + 1] else rest
        if not given or role in given:
            shared = (*parts[:depth], *split, *rest)
            by_role[role].append(RoleFolder(paths[place], shared, len(rest), numbers))
            media_counts[role] += int(is_media[numbers].sum())

    def rank(role: str) -> tuple[bool, bool, int]:
        return media_counts[role] > 0, bool(MAIN_ROLES[format].fullmatch(role)), media_counts[role]

    main = max(sorted(mains), key=rank)
    return (main, by_role) if media_counts[main] else ("", by_role if given else {})
