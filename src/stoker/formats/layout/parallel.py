"""Pairs the files of parallel folders, such as images/ and masks/, by their stems."""

from __future__ import annotations

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import DataError, OptionError, unknown_message
from stoker.features import extensions
from stoker.formats.layout.roles import (
    IMAGE_WORDS,
    MAIN_ROLES,
    SIDE_ROLE,
    Parts,
    RoleFolder,
    find_roles,
    may_be_parallel,
)
from stoker.formats.layout.splits import SPLIT_WORD, SPLIT_WORDS, Folders, common_folders
from stoker.storage.files import Files

log = logging.getLogger("stoker")

# Files with these suffixes become fields by default. Others may be large, as camera raw files are.
TEXT_SUFFIXES = ("txt", "text", "caption", "transcript", "lab", "srt", "vtt", "xml")
SIDE_SUFFIXES = (*TEXT_SUFFIXES, "json", "cls")
_LAST_WORD = re.compile(r"(.+)[-_. ]([^\W\d_][^-_. ]*)", re.DOTALL)
_MAX_FIELDS = 16


class Side(NamedTuple):
    """The files of one field."""

    suffix: str
    numbers: Ints  # The file of each row, or -1.
    role: str = ""


class Pairing(NamedTuple):
    rows: Ints
    sides: dict[str, Side]
    folder_names: dict[str, list[str]]  # The components of each main folder, without its role.


def find_parallel(
    files: Files, media: Ints, format: str, detect: bool, option: Any
) -> Pairing | None:
    """Pairs the folders that `option` lists, or with `detect` those that seem to be parallel."""
    is_list = isinstance(option, list | tuple) and all(isinstance(name, str) for name in option)
    if not (isinstance(option, bool) or (is_list and len({*option}) > 1)):
        raise OptionError(
            f'parallel is True, False or a list of folders such as ["noisy", "clean"], '
            f"not {option!r}."
        )
    if not (detect or is_list) or format not in MAIN_ROLES:
        return None
    given = [name.strip("/").lower() for name in option] if is_list else []
    is_media = np.zeros(len(files), bool)
    is_media[media] = True
    main, by_role = find_roles(files, is_media, format, given)
    if unknown := [name for name in given if name not in by_role]:
        names = {name for parts in Folders(files).parts.values() for name in parts}
        raise OptionError(
            f"In {files.root}: {unknown_message('folder', unknown[0], sorted(names))}"
        )
    if len(by_role) < 2 or main not in by_role:
        return None
    main_folders = [f._replace(numbers=f.numbers[is_media[f.numbers]]) for f in by_role.pop(main)]
    matcher = _Matcher(files, main_folders, [main, *by_role])
    sides, is_row = dict[str, Side](), is_media.copy()
    for role, folders in by_role.items():
        is_certain = bool(given or SIDE_ROLE.fullmatch(role))
        if not (is_certain or may_be_parallel(role, main, format, len(by_role))):
            continue
        wanted = [
            folder._replace(numbers=_readable(files, folder.numbers, is_media, is_certain))
            for folder in folders
        ]
        numbers = np.concatenate([folder.numbers for folder in wanted])
        fields = matcher.match(role, wanted)
        paired = np.concatenate([numbers[:0], *(side.numbers for side in fields.values())])
        unpaired = np.setdiff1d(numbers, paired)
        is_paired = fields and 2 * (len(numbers) - len(unpaired)) >= min(
            len(numbers), matcher.count
        )
        if is_paired and len(fields) <= _MAX_FIELDS:
            sides |= fields
            if not is_certain and is_media[numbers].any():
                log.warning(
                    "In %s, %s/ is read as a field of the files in %s/, because their names match. "
                    "If the folders are classes, pass parallel=False.",
                    *(files.root, role, main),
                )
            if len(lost := unpaired[is_media[unpaired]]):
                log.warning(
                    "Leaving out %d file(s) that have no counterpart in %s/, such as %s.",
                    *(len(lost), main, files.label(lost[0])),
                )
            is_row[numbers] = False
        elif given or (
            is_certain and is_media[numbers].any() and MAIN_ROLES[format].fullmatch(main)
        ):
            raise _unpaired_error(files, main, role, unpaired if len(unpaired) else numbers)
    if not sides:
        return None
    if given:
        is_row[:] = False
        is_row[np.concatenate([folder.numbers for folder in main_folders])] = True
    rows = np.flatnonzero(is_row)
    # The folders above the roles, such as VOCdevkit/VOC2012/, are not classes.
    above = common_folders([f.shared[: len(f.shared) - f.rest] for f in main_folders])
    depth = len([*takewhile(lambda name: not SPLIT_WORD.search(name), above)])
    return Pairing(
        rows,
        {name: side._replace(numbers=side.numbers[rows]) for name, side in sides.items()},
        {folder.path: [*folder.shared[depth:]] for folder in main_folders},
    )


def _unpaired_error(files: Files, main: str, role: str, numbers: Ints) -> OptionError:
    example = f", such as {files.name(numbers[0])}," if len(numbers) else ""
    return OptionError(
        f"In {files.root}, the files of {role}/{example} cannot be paired with those of {main}/ by "
        "their names. Give each pair one stem, or list the pairs in a table and open it with "
        "files=. If the folders are classes, pass parallel=False."
    )


def _readable(files: Files, numbers: Ints, is_media: NDArray[np.bool_], is_certain: bool) -> Ints:
    """Returns the files that can become a field."""
    suffixes = {*SIDE_SUFFIXES}
    if is_certain:
        suffixes |= {"npy", "npz", *extensions.IMAGE, *extensions.AUDIO, *extensions.VIDEO}
    is_readable = [
        is_media[number] or files.name(number).rpartition(".")[2].lower() in suffixes
        for number in numbers.tolist()
    ]
    return numbers[np.array(is_readable, bool)]


class _Matcher:
    """Finds the row of a file in a parallel folder.

    The stems must be equal, apart from a word for the role at either end, as in "img_7" and
    "7_mask". Further words at the end, as in "7_gtFine_color", tell several fields apart.
    """

    def __init__(self, files: Files, folders: Sequence[RoleFolder], roles: Sequence[str]) -> None:
        self._files, self.count = files, sum(len(folder.numbers) for folder in folders)
        names = (f"{re.escape(role.removesuffix('s'))}s?" for role in roles if role)
        words = "|".join([*names, IMAGE_WORDS, SIDE_ROLE.pattern, *SPLIT_WORDS])
        self._affix = re.compile(
            rf"^(?:{words})(?![a-z])[-_. ]?(?=.)|(?<=.)[-_. ]?(?<![a-z])(?:{words})$", re.IGNORECASE
        )
        self._rows: dict[Parts, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for folder in folders:
            for number, stem, _ in self._stems(folder):
                self._rows[folder.shared][stem].append(number)
        self._by_core: dict[Parts, dict[str, list[int]]] = {}

    def _stems(self, folder: RoleFolder) -> Iterator[tuple[int, str, str]]:
        for number, name in zip(
            folder.numbers.tolist(), self._files.take(folder.numbers).each_name(), strict=True
        ):
            stem, _, suffix = name.rpartition("/")[2].rpartition(".")
            yield number, stem or suffix, suffix.lower()

    def _cores(self, shared: Parts) -> Mapping[str, list[int]]:
        """Returns a folder's rows by their stems without role words, where those are unique."""
        if shared not in self._by_core:
            cores = [(self._affix.sub("", stem), rows) for stem, rows in self._rows[shared].items()]
            counts = Counter(core for core, _ in cores)
            self._by_core[shared] = {core: rows for core, rows in cores if counts[core] == 1}
        return self._by_core[shared]

    def _find(self, shared: Parts, stem: str) -> tuple[list[int], str]:
        """Returns the rows that a stem belongs to, and the words that follow theirs."""
        ending = ""
        while not (
            rows := self._rows[shared].get(stem)
            or self._cores(shared).get(stem)
            or self._cores(shared).get(self._affix.sub("", stem))
        ):
            if not (match := _LAST_WORD.fullmatch(stem)):
                return [], ""
            stem, ending = match[1], f"_{match[2]}{ending}"
        return rows, ending

    def match(self, role: str, folders: Sequence[RoleFolder]) -> dict[str, Side]:
        """Returns the fields of a role. Their `numbers` have an item for each of all the files."""
        sides: dict[tuple[str, str, str], Side] = {}
        for folder in folders:
            shared, name = folder.shared, role
            # In annotations/trimaps/, the role is one level further down.
            if shared not in self._rows and folder.rest:
                depth = len(shared) - folder.rest
                name, shared = shared[depth].lower(), shared[:depth] + shared[depth + 1 :]
            for number, stem, suffix in self._stems(folder) if shared in self._rows else ():
                rows, ending = self._find(shared, stem)
                if not rows:
                    continue
                if (key := (name, ending, _kind(suffix))) not in sides:
                    if len(sides) > _MAX_FIELDS:
                        break
                    sides[key] = Side(suffix, np.full(len(self._files), -1), name)
                for row in rows:
                    if (other := sides[key].numbers[row]) >= 0:
                        raise DataError(
                            f"{self._files.label(row)} has two counterparts, "
                            f"{self._files.name(other)} and {self._files.name(number)}. Remove one."
                        )
                    sides[key].numbers[row] = number
        return {_field_name(key, sides): side for key, side in sides.items()}


def _kind(suffix: str) -> str:
    """Returns a name that is the same for the suffixes that can share a field."""
    kinds = {"image": extensions.IMAGE, "audio": extensions.AUDIO, "video": extensions.VIDEO}
    return next((kind for kind, suffixes in kinds.items() if suffix in suffixes), suffix)


def _field_name(key: tuple[str, str, str], keys: Mapping[tuple[str, str, str], Side]) -> str:
    """Returns the role in the singular, and whatever else tells the field from the others."""
    role, ending, kind = key
    endings = {other[1] for other in keys if other[0] == role}
    kinds = {other[2] for other in keys if other[:2] == key[:2]}
    singular = re.sub(r"(?<=[^siu])s$", "", role)
    return singular + ending * (len(endings) > 1) + f"_{kind}" * (len(kinds) > 1)
