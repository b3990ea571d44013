"""Detects the format of each file, and chooses the format that holds the data."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Container

import numpy as np

from stoker.columns import Ints, groups
from stoker.errors import OptionError
from stoker.formats import registry
from stoker.formats.layout.left_out import are_settings, check_other_tables, check_same_series
from stoker.formats.layout.pointers import check_pointers, find_pointers
from stoker.formats.layout.sampling import sample_evenly
from stoker.formats.layout.signatures import format_by_content
from stoker.formats.layout.token_files import TokenFiles, find_token_files
from stoker.formats.layout.unsupported import check_unsupported
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files
from stoker.storage.names import distinct, split_at_last

log = logging.getLogger("stoker")

_DIGITS = re.compile(r"\d+")
_UNFINISHED_SUFFIXES = (
    "part",
    "partial",
    "crdownload",
    "download",
    "incomplete",
    "filepart",
    "tmp",
)
_BACKUP_SUFFIXES = ("bak", "backup", "old", "orig")
# Formats that are often used to describe data which is in other files.
_METADATA_FORMATS = ("json", "text", "csv", "jsonl", "recordio")
_MAX_SUFFIXES, _MAX_SAMPLES = 8, 8


def _dominates(size_ratio: float, count: int, metadata_count: int) -> bool:
    """Whether some files are so many and so large that the others can only describe them."""
    return size_ratio > 10 and count > metadata_count


def _by_suffix(files: Files, known: Container[str]) -> dict[str, Ints]:
    """Groups the files by suffix. Unknown suffixes that differ only in digits form one group."""
    stems, endings = split_at_last(files.names, ".")
    texts, ending_of_file = distinct(endings)
    places: dict[str, int] = {}
    # Most names end in a known suffix, and only the others are examined one by one.
    known_places = [
        places.setdefault(text.lower(), len(places)) if text.lower() in known else -1
        for text in texts
    ]
    place_of_file = np.array(known_places, np.int64)[ending_of_file]
    for number in np.flatnonzero((place_of_file < 0) | (stems.lengths == 0)).tolist():
        suffix = registry.suffix_of(files.name(number))
        suffix = suffix if suffix in known else _DIGITS.sub("0", suffix)
        place_of_file[number] = places.setdefault(suffix, len(places))
    suffixes = [*places]
    in_order = sorted(groups(place_of_file), key=lambda group: group[1][0])
    return {suffixes[place]: numbers for place, numbers in in_order}


class FileFormats:
    """The detected format of each file.

    Args:
        listed: Everything that was listed.
        files: Those of `listed` that can be data.
        named: The format that the user named, if any.
    """

    def __init__(self, listed: Files, files: Files, named: str | None) -> None:
        self.listed, self.files, self.named = listed, files, named
        formats = registry.FORMATS
        format_of_suffix = {
            suffix: name
            for name, format in formats.items()
            for suffix in format.suffixes
            if not format.fallback
        }
        format_of_suffix |= dict.fromkeys(formats[named].suffixes, named) if named else {}
        files_by_suffix = _by_suffix(files, format_of_suffix)
        # A Git LFS pointer counts with the size of the file that it stands for.
        self.sizes = files.sizes.astype(float)
        for number, size in (
            find_pointers(files, sample=True).items() if len(files_by_suffix) > 1 else ()
        ):
            self.sizes[number] = size
        # The format of each file, or "" if it is unknown.
        self.formats = np.full(len(files), "", object)
        self.unknown = {}  # The numbers of the files with each unknown suffix.
        for suffix, numbers in files_by_suffix.items():
            if suffix in format_of_suffix:
                self.formats[numbers] = format_of_suffix[suffix]
            else:
                self.unknown[suffix] = numbers
        self._detect_by_content()

    def _detect_by_content(self) -> None:
        """Checks the first bytes of files that have no suffix, or are most of the data."""
        known_bytes = self.sizes[self.formats != ""].sum()
        total_sizes = Counter({key: self.sizes[group].sum() for key, group in self.unknown.items()})
        for suffix, total_size in total_sizes.most_common(_MAX_SUFFIXES):
            if suffix in _UNFINISHED_SUFFIXES + _BACKUP_SUFFIXES or suffix.endswith("~"):
                continue
            if total_size > known_bytes or not suffix:
                numbers = self.unknown[suffix]
                sample = sample_evenly(numbers[self.files.sizes[numbers] > 0], _MAX_SAMPLES)
                if format := format_by_content(self.files, sample):
                    self.formats[self.unknown.pop(suffix)] = format

    def numbers_of(self, name: str) -> Ints:
        return np.flatnonzero(self.formats == name)

    def largest(self, media: bool | None = None) -> str:
        """Returns the format with the most bytes, among media or the others if `media` is given."""
        return self._largest_format(np.arange(len(self.files)), media)

    def choose(self, on_card: Ints | None, has_dtype: bool) -> tuple[str, Ints, Ints]:
        """Chooses the named format, or else the format with the most bytes.

        `on_card` holds the numbers of the files that a dataset card lists. The result is the
        format, the numbers of its files, and the numbers of the files that are left out.
        """
        files, considered = self.files, np.arange(len(self.files))
        name = self.named or self._largest_format(considered)
        if on_card is not None:
            # A card may list only a table of paths. The media files beside it are still the data.
            if not (self.named or (name and registry.FORMATS[name].media)):
                name = self._largest_format(on_card) or name
            if (self.formats[on_card] == name).any():
                considered = on_card
        if tokens := self._token_files(name, considered, has_dtype):
            if not self.named:
                check_unsupported(self.listed)
            others = np.setdiff1d(considered, considered[tokens.used])
            return tokens.format, considered[tokens.numbers], others
        if not self.named and (not name or name in _METADATA_FORMATS):
            self._check_unknown(name, considered)
        # If no file has the named format's suffix, it applies to the files of unknown format.
        is_chosen = self.formats[considered] == (name if (self.formats == name).any() else "")
        if not is_chosen.any():
            raise OptionError(f"There are no files of the format {name!r} in {files.root}.")
        return name, considered[is_chosen], considered[~is_chosen]

    def leave_out(self, name: str, chosen: Ints, others: Ints, split: str | None) -> None:
        """Warns that `others` are not read, or raises if they could be part of the data."""
        if len(others):
            files = self.files
            self._check_unfinished(name)
            self._check_left_out(name, chosen, others, split)
            log.warning(
                "Reading %s as %r and leaving out %d other file(s), such as %s.",
                *(files.root, name, len(others), files.name(others[0])),
            )

    def _largest_format(self, numbers: Ints, media: bool | None = None) -> str:
        formats, sizes = self.formats[numbers], self.sizes[numbers]
        present = [
            name
            for name in filter(None, dict.fromkeys(formats.tolist()))
            if media in (None, registry.FORMATS[name].media)
        ]
        return max(present, key=lambda name: sizes[formats == name].sum(), default="")

    def _token_files(self, name: str, considered: Ints, has_dtype: bool) -> TokenFiles | None:
        """Returns the token files among `considered`, unless the files of `name` are the data."""
        format = registry.FORMATS.get(name)
        if self.named:
            is_possible = registry.FORMATS[name].fallback
        else:
            has_dtype = has_dtype and not (format and "dtype" in format.parameters())
            is_possible = not name or name in _METADATA_FORMATS or has_dtype
        files = self.files.take(considered) if is_possible else None
        if files is None or not (tokens := find_token_files(files, self.named)):
            return None
        if self.named:
            return tokens
        # The content or a registered suffix can give .bin and .npy files another format.
        unclaimed = (self.formats[considered[tokens.used]] == "").any()
        if not (unclaimed or tokens.is_certain):
            return None
        known = np.setdiff1d(considered[self.formats[considered] == name], considered[tokens.used])
        if not name or not len(known) or has_dtype:
            return tokens
        ratio = self.sizes[considered[tokens.used]].sum() / max(self.sizes[known].sum(), 1)
        if tokens.format == "mds":
            is_data = ratio > 1 or name in ("json", "recordio")
        else:
            # Arrays beside a table may be what its rows refer to, but Megatron's pairs are not.
            is_data = tokens.is_certain and _dominates(ratio, len(tokens.used) // 2, len(known))
            is_data |= name == "json" and ratio > 1 and are_settings(self.files, known)
        return tokens if is_data else None

    def _check_unknown(self, name: str, considered: Ints) -> None:
        """Refuses data of an unknown format, so that its metadata is not read in its place."""
        files, known = self.files, considered[self.formats[considered] == name]
        unknown_groups = (np.intersect1d(numbers, considered) for numbers in self.unknown.values())
        unknown = max(
            unknown_groups, key=lambda numbers: self.sizes[numbers].sum(), default=considered[:0]
        )
        unknown_to_known = self.sizes[unknown].sum() / max(self.sizes[known].sum(), 1)
        if len(unknown) and (not name or name in ("json", "recordio") or unknown_to_known > 1):
            check_unsupported(self.listed)
        is_data = not name or _dominates(unknown_to_known, len(unknown), len(known))
        if is_data and registry.suffix_of(files.name(unknown[0])) == "zip":
            if isinstance(files.store, ZipStore):
                raise OptionError(
                    f"{files.label(unknown[0])} is a nested archive, which is not read. Extract "
                    "the outer archive, and open the inner ones."
                )
            raise OptionError(
                f"{files.root} holds zip archives, such as {files.name(unknown[0])}, among other "
                "files. Open the archives alone, as with the pattern *.zip, or open a table and "
                "pass media_root= with the archive of the files that it names."
            )
        if not name:
            check_pointers(files)
            raise OptionError(
                f"The format of {files.label(unknown[0])} is not known from its name or its first "
                f"bytes. Pass format= with one of: {', '.join(registry.FORMATS)}."
            )
        if _dominates(unknown_to_known, len(unknown), len(known)):
            if tokens := find_token_files(files.take(unknown), None):
                raise OptionError(
                    f"{files.root} holds arrays, such as {files.name(unknown[0])}, and a table, "
                    f"such as {files.name(known[0])}. Pass format={tokens.format!r} or "
                    f"format={name!r} to read one of them."
                )
            raise OptionError(
                f"Most of {files.root} is in files of an unknown format, such as "
                f"{files.name(unknown[0])}. Pass format= with their format, or format={name!r} to "
                f"read {files.name(known[0])} and similar files instead."
            )

    def _check_unfinished(self, name: str) -> None:
        """Refuses a file such as part-7.tar.crdownload, unless the finished one is there too."""
        numbers = [
            number for suffix in _UNFINISHED_SUFFIXES for number in self.unknown.get(suffix, ())
        ]
        present = {*self.files.each_name()} if numbers else set()
        for path in self.files.take(numbers).each_name():
            final_name = path.rpartition(".")[0]
            if (
                registry.suffix_of(final_name) in registry.FORMATS[name].suffixes
                and final_name not in present
            ):
                raise OptionError(
                    f"{self.files.root}{path} is an unfinished download or copy. Finish or remove "
                    "it, or open a pattern for the files that are complete."
                )

    def _check_left_out(self, name: str, chosen: Ints, others: Ints, split: str | None) -> None:
        """Refuses to leave out files that hold data rather than describe it."""
        if self.named or name == "images":
            return
        if registry.FORMATS[name].fallback:
            # Other tables describe token files or are their source, and so hold no further rows.
            check_same_series(self.files, name, chosen, others[self.formats[others] == ""])
            return
        media, formats = registry.FORMATS[name].media, self.formats[others]
        tables = [key for key, format in registry.FORMATS.items() if not format.media]
        # Audio is also stored in video containers, but images beside either are only previews.
        similar = ["audio", "videos"] if media else ["", *tables]
        if len(candidates := others[np.isin(formats, similar)]):
            check_same_series(self.files, name, chosen, candidates)
            if not media:
                by_format = {key: others[formats == key] for key in tables if key in formats}
                check_other_tables(self.files, name, chosen, by_format, split)
