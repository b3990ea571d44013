"""Reads numbers from files in place: through memory maps if they are local, or else by range."""

from __future__ import annotations

import itertools
import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.formats.resident import HasResident, Missing, Resident
from stoker.order.recent import Recent
from stoker.runtime import INLINE, Runtime
from stoker.storage.archives.store import is_on_disk
from stoker.storage.files import Extents, Files
from stoker.storage.local import LocalStore, convert_read_errors
from stoker.storage.mapped import map_file

# Linux allows a process about 65,000 maps. Past this many for one list of files, all are dropped.
_MAX_MAPS = 4096
# The number of files that one call checks for changes.
_MAX_CHECKS = 4
_calls = itertools.count()
_maps: WeakKeyDictionary[Files, dict[int, Bytes]] = WeakKeyDictionary()


def mapped(files: Files, numbers: Ints) -> tuple[list[Bytes], Ints] | None:
    """Maps the files among `numbers`, or returns None unless they are local and uncompressed.

    The result is the distinct maps, and the position among them of each of `numbers`.
    """
    if not is_on_disk(files) or files.expanded is not None:
        return None
    if len(files) == 1:
        distinct, which = [0], np.zeros(len(numbers), np.int64)
    else:
        is_used = np.zeros(len(files), bool)
        is_used[numbers] = True
        distinct, which = (used := is_used.nonzero()[0]).tolist(), used.searchsorted(numbers)
    maps = [file_map(files, number) for number in distinct]
    # Touching the map of a truncated file kills the process, whereas `local_path` raises an error
    # if a file has changed. It costs more than reading a row, so many files are checked in turns.
    step = len(distinct) // _MAX_CHECKS + 1
    for number in distinct[next(_calls) % step :: step]:
        files.local_path(number)
    return maps, which


def file_map(files: Files, number: int) -> Bytes:
    """Returns the map of a local file."""
    if (data := (maps := _maps.setdefault(files, {})).get(number)) is None:
        if len(maps) > _MAX_MAPS:
            maps = _maps[files] = {}
        with convert_read_errors(files, number):
            view = map_file(Path(files.local_path(number))) if files.sizes[number] else b""
        data = maps[number] = np.frombuffer(view, np.uint8)
    return data


class MappedTokens(HasResident):
    """A source of lists of tokens in "input_ids", each of whose files can be mapped as a block."""

    dtype: np.dtype[Any]

    @property
    @abstractmethod
    def file_starts(self) -> Ints: ...

    @abstractmethod
    def mapped_files(self) -> Sequence[Files]:
        """Returns the lists of files to map, or none if the tokens cannot be used in place."""

    @abstractmethod
    def lists_in(self, number: int) -> tuple[Any, ...]:
        """Maps a file, and returns where its lists lie, in a form that `resident` describes."""

    @cached_property
    def _blocks(self) -> Recent[None, _MappedFiles]:
        return Recent(1)

    def resident(self, fields: Sequence[str]) -> Resident | None:
        file_lists = self.mapped_files()
        is_local = file_lists and all(isinstance(files.store, LocalStore) for files in file_lists)
        if not is_local or [*fields] != ["input_ids"]:
            return None
        return self._blocks.get(None, lambda _: _MappedFiles(self))


class _MappedFiles(Resident):
    def __init__(self, source: MappedTokens) -> None:
        self.table, self._source = _native.BlockTable(source.file_starts), source
        self._file_lists = source.mapped_files()
        self._blocks: dict[int, _native.Block] = {}

    @property
    def item_dtypes(self) -> Sequence[np.dtype[Any] | None]:
        return [self._source.dtype]

    def load(self, block: Missing, wait: bool) -> _native.Block:
        # `local_path` raises an error if the file has changed.
        paths = [os.fsencode(files.local_path(block.number)) for files in self._file_lists]
        if len(self._blocks) > _MAX_MAPS:
            self._blocks = {}
        parts = [(0, None, [self._source.lists_in(block.number)])]
        return self._blocks.setdefault(block.number, _native.Block(parts, paths))


class Lookup:
    """Reads single numbers at scattered offsets. Entry i of each lookup is in file `numbers[i]`."""

    def __init__(self, files: Files, numbers: Ints) -> None:
        self._files, self._numbers, self._mapped = files, numbers, mapped(files, numbers)

    def __call__(self, starts: Ints, dtype: str) -> Ints:
        """Returns the integer at each byte offset. `starts` may have a further leading axis."""
        size, flat = np.dtype(dtype).itemsize, starts.ravel()
        repeats, sizes = len(starts) if starts.ndim > 1 else 1, np.array(size).repeat(starts.size)
        if self._mapped is None:
            data = self._files.read(np.concatenate([self._numbers] * repeats), flat, sizes).data
        else:
            (maps, which), data = self._mapped, np.empty(starts.size * size, np.uint8)
            _native.gather(maps, np.concatenate([which] * repeats), flat, sizes, 1, data)
        return data.view(dtype).astype(np.int64, copy=False).reshape(starts.shape)


def read_items(
    files: Files, extents: Extents, dtype: np.dtype[Any], runtime: Runtime = INLINE
) -> NDArray[Any]:
    """Returns the numbers in these byte ranges as one new array, in the machine's byte order."""
    items = files.read(*extents, runtime).data.view(dtype)
    return items.astype(dtype.newbyteorder("="), copy=False)
