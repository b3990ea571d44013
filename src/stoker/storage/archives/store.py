"""Reads the members of zip archives, through the store that holds the archives.

A member's path runs through its archive, as in `/data/pets.zip/cat/0.jpg`. Its stamp is the version
of the archives plus its number in the index, so any selection of members can be read without a
look-up by name.
"""

from __future__ import annotations

import io
import os
import shutil
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from stoker import _native, memory
from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.errors import DataError
from stoker.runtime import INLINE, Runtime
from stoker.storage.archives.directory import open_directory
from stoker.storage.archives.stream import DAMAGED, MemberReader
from stoker.storage.copies import CachedCopy, copies_folder
from stoker.storage.files import Extents, Files, digest

_LOCAL_HEADER = np.dtype([("magic", "S4"), ("", "V22"), ("name", "<u2"), ("extra", "<u2")])
# To read part of a deflated member, all of it is expanded: in memory if it has at most this size,
# and otherwise into the cache, unless the part ends within this many bytes.
_SMALL_BYTES = 1 << 20
# A member is expanded in memory only up to this multiple of its stored size plus this allowance.
_MAX_RATIO, _MAX_EXCESS = 100, 64 << 20
_TOO_LARGE = (
    f"it expands to more than {_MAX_RATIO} times its size plus {_MAX_EXCESS >> 20} MiB, which is "
    "the limit for a member of a zip archive. If you trust the archive, extract it"
)
# Extraction is divided among threads in pieces of about this size.
_PIECE_BYTES = 1 << 20


class MemberError(DataError):
    """Some members cannot be extracted. `problems` has the reason for each such range of a read."""

    problems: dict[int, str]


class ZipStore:
    """The `Store` of all the members of some zip archives."""

    def __init__(self, archives: Files) -> None:
        self.archives, self.index = archives, open_directory(archives)
        version = digest(archives.version_digest().encode(), self.index.meta["digest"].encode())
        self._first_stamp = int(version[:15], 16)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("archives", "index", "_first_stamp")}

    @property
    def remote(self) -> bool:
        return self.archives.remote

    @cached_property
    def members(self) -> Files:
        """All the members. Their root is a single archive, or else the folder of the archives."""
        archives, index = self.archives, self.index
        return Files(
            self,
            os.fsencode(f"{archives.path(0)}/") if len(archives) == 1 else archives.prefix,
            Blobs.packed(index["names"], offsets_of(index["name_length"])),
            index["size"],
            self._first_stamp + np.arange(index.length("size")),
            is_folder=True,
            searched=True,
        )

    def find(self, paths: Blobs) -> Ints:
        """Returns the number in `members` of each full path, or -1 if there is no such member."""
        members = self.members
        return _native.search_paths(members.prefix, members.names, self.index["order"], paths)

    def column(self, name: str, files: Files, numbers: Ints | slice = slice(None)) -> Any:
        """Returns an array of the index, such as "crc", for some members."""
        return self.index[name][files.stamps[numbers] - self._first_stamp]

    def stored_extents(self, files: Files, extents: Extents) -> Extents:
        """Returns ranges of the archives that cover these ranges of members, and their headers."""
        numbers, starts, lengths = extents
        archives, headers, limits, stored_sizes, is_deflated = (
            self.column(name, files, numbers)
            for name in ("archive", "header", "limit", "stored_size", "is_deflated")
        )
        # The header's size is not known without reading it, but it is at most this.
        margins = np.minimum(limits - headers - stored_sizes, 1 << 10)
        lengths = np.where(is_deflated, stored_sizes, lengths) + margins
        return Extents(archives, headers + np.where(is_deflated, 0, starts), lengths)

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        return self._read(files, Extents(numbers, starts, lengths), runtime)

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        return self._read(files, Extents(numbers, starts, lengths), None)

    def open(self, files: Files, number: int) -> BinaryIO:
        numbers = np.array([number])
        start = int(self._data_starts(files, numbers, INLINE)[0])
        archive, stored_size, crc, is_deflated = (
            self.column(name, files, numbers).item()
            for name in ("archive", "stored_size", "crc", "is_deflated")
        )
        reader = MemberReader(
            self.archives.open(archive),
            range(start, start + stored_size),
            *(int(files.sizes[number]), crc, is_deflated, files.label(number)),
        )
        return io.BufferedReader(reader, 64 << 10)

    def local_path(self, files: Files, number: int) -> str:
        with self.open_copy(files, number) as file:
            return file.name

    def open_copy(self, files: Files, number: int) -> BinaryIO:
        """Opens a copy of a member in the cache, and writes it first if there is none."""

        def write(copy: BinaryIO) -> None:
            with self.open(files, number) as member:
                shutil.copyfileobj(member, copy, _PIECE_BYTES)

        key = digest(b"member", os.fsencode(files.path(number)))
        copy = CachedCopy(copies_folder(), key, digest(files.stamps[number].tobytes()))
        return copy.open(write, int(files.sizes[number]))[0]

    def _read_archives(self, extents: Extents, runtime: Runtime | None) -> Bytes:
        """Reads ranges of the archives. Without a runtime, a download is not cached."""
        archives = self.archives
        if runtime is None:
            return archives.store.peek(archives, *extents)
        return archives.read(*extents, runtime).data

    @cached_property
    def _known_starts(self) -> Ints:
        return np.zeros(self.index.length("size"), np.int64)

    def _data_starts(self, files: Files, numbers: Ints, runtime: Runtime | None) -> Ints:
        """Returns where the members' bytes start, which only the header before each one says.

        A header is read with its member's first read, because reading them all for the index would
        touch every part of the archive.
        """
        members, index = files.stamps[numbers] - self._first_stamp, self.index
        data_starts = self._known_starts[members]
        if len(unknown := np.flatnonzero(data_starts == 0)):
            members = members[unknown]
            starts, lengths = (
                index["header"][members],
                np.full(len(members), _LOCAL_HEADER.itemsize),
            )
            data = self._read_archives(Extents(index["archive"][members], starts, lengths), runtime)
            headers = data.view(_LOCAL_HEADER)
            starts += lengths + headers["name"] + headers["extra"]
            is_valid = headers["magic"] == b"PK\x03\x04"
            is_valid &= starts + index["stored_size"][members] <= index["limit"][members]
            _raise_for(files, numbers, dict.fromkeys(unknown[~is_valid].tolist(), DAMAGED))
            data_starts[unknown] = self._known_starts[members] = starts
        return data_starts

    def _read(self, files: Files, extents: Extents, runtime: Runtime | None) -> Bytes:
        numbers, starts, lengths = extents
        is_deflated = self.column("is_deflated", files, numbers)
        is_whole = lengths == files.sizes[numbers]
        if (is_deflated & ~is_whole).any():
            return self._read_parts(files, extents, is_deflated & ~is_whole, runtime)
        stored_lengths = np.where(is_deflated, self.column("stored_size", files, numbers), lengths)
        too_large = np.flatnonzero(lengths > _MAX_RATIO * stored_lengths + _MAX_EXCESS)
        _raise_for(files, numbers, dict.fromkeys(too_large.tolist(), _TOO_LARGE))
        starts = self._data_starts(files, numbers, runtime) + starts
        archives = self.column("archive", files, numbers)
        data = self._read_archives(Extents(archives, starts, stored_lengths), runtime)
        if not is_whole.any():
            return data
        stored, offsets = Blobs.packed(data, offsets_of(stored_lengths)), offsets_of(lengths)
        crcs = np.where(is_whole, self.column("crc", files, numbers), -1)
        # If nothing is deflated, the bytes are checked where they are.
        out = memory.empty((offsets[-1] * is_deflated.any(),), np.uint8)
        damaged: list[int] = []

        def extract(start: int, stop: int) -> None:
            part = slice(start, stop)
            arrays = is_deflated[part], crcs[part], lengths[part]
            target = out[offsets[start] : offsets[stop]] if len(out) else np.empty(0, np.uint8)
            failed = _native.extract_members(take(stored, part), *arrays, target)
            damaged.extend(start + index for index in failed)

        # Checking alone is many times as fast as inflating.
        piece_bytes = _PIECE_BYTES if len(out) else 16 * _PIECE_BYTES
        grain = len(numbers) * piece_bytes // (int(offsets[-1]) + 1) + 1
        (runtime or INLINE).spread(len(numbers), extract, grain)
        _raise_for(files, numbers, dict.fromkeys(sorted(damaged), DAMAGED))
        return out if len(out) else data

    def _read_parts(
        self, files: Files, extents: Extents, is_part: Any, runtime: Runtime | None
    ) -> Bytes:
        """Reads ranges of which those marked by `is_part` are parts of deflated members."""
        numbers = extents.numbers
        distinct = np.unique(numbers[is_part])
        small = distinct[files.sizes[distinct] <= _SMALL_BYTES]
        # One read gives the whole of each small member, and then the ranges that need no more work.
        whole = Extents(small, np.zeros_like(small), files.sizes[small])
        direct = Extents(*(np.append(a, b[~is_part]) for a, b in zip(whole, extents, strict=True)))
        try:
            values = Blobs.packed(self._read(files, direct, runtime), offsets_of(direct.lengths))
        except MemberError as error:
            reasons = {int(direct.numbers[index]): why for index, why in error.problems.items()}
            failed = np.flatnonzero(np.isin(numbers, [*reasons])).tolist()
            error.problems = {index: reasons[int(numbers[index])] for index in failed}
            raise
        places = {number: place for place, number in enumerate(small.tolist())}
        others, pieces = iter(range(len(small), len(values))), []
        for number, start, length, part in zip(
            *(a.tolist() for a in (*extents, is_part)), strict=True
        ):
            if not part:
                pieces.append(values.view(next(others)))
            elif number in places:
                pieces.append(values.view(places[number])[start : start + length])
            else:
                open_member = self.open if start + length <= _SMALL_BYTES else self.open_copy
                with open_member(files, number) as file:
                    file.seek(start)
                    pieces.append(np.frombuffer(file.read(length), np.uint8))
        return np.concatenate(pieces)


def _raise_for(files: Files, numbers: Ints, problems: dict[int, str]) -> None:
    for index, reason in problems.items():
        error = MemberError(f"{files.label(int(numbers[index]))}: {reason}.")
        error.problems = problems
        raise error


def read_intact(files: Files, extents: Extents, runtime: Runtime) -> tuple[Blobs, dict[int, str]]:
    """Like `Files.read`, but a damaged member gives an empty value and a reason, by its index."""
    kept, problems = np.arange(len(extents.numbers)), dict[int, str]()
    while True:
        try:
            values = files.read(*Extents(*(array[kept] for array in extents)), runtime)
            break
        except MemberError as error:
            problems |= {int(kept[index]): reason for index, reason in error.problems.items()}
            kept = np.delete(kept, [*error.problems])
    if not problems:
        return values, problems
    lengths = np.zeros_like(extents.lengths)
    lengths[kept] = values.lengths
    return Blobs.packed(values.data, offsets_of(lengths)), problems


def stored_extents(files: Files, extents: Extents) -> tuple[Files, Extents]:
    """Returns the files and ranges to download for these ranges, which may be those of members."""
    if isinstance(store := files.store, ZipStore):
        return store.archives, store.stored_extents(files, extents)
    return files, extents


def deflated_members(files: Files, numbers: Ints | slice = slice(None)) -> Any:
    """Returns a mask of the files that are deflated members of an archive."""
    if isinstance(files.store, ZipStore):
        return files.store.column("is_deflated", files, numbers)
    return np.zeros(len(files.sizes[numbers]), bool)


def is_on_disk(files: Files) -> bool:
    """Whether each file, or its expanded copy, is a local file that can be mapped."""
    in_archive = isinstance(files.originals.store, ZipStore)
    return not (
        files.remote or (in_archive and (files.expanded is None or not files.expanded.all()))
    )
