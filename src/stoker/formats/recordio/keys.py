"""MXNet's `.idx` files, whose lines are a key, a tab, and the offset of a record."""

from __future__ import annotations

import io
import posixpath

import numpy as np

from stoker.columns import Column, Ints, with_nulls
from stoker.errors import DataError
from stoker.formats.frames import FramedRecords
from stoker.storage.compression import plain_name
from stoker.storage.files import Files
from stoker.storage.locate import find_sibling


class Keys:
    """The key of each record, which is null if no `.idx` line refers to the record."""

    def __init__(self, records: FramedRecords, idx_files: dict[int, Files]) -> None:
        self._keys = np.zeros(len(records), np.int64)
        self._listed = np.zeros(len(records), bool)
        for number, file in idx_files.items():
            first, stop = records.starts[number : number + 2]
            starts = records.index["offsets"][first : stop + 1]
            starts = starts[:-1] - starts[0]
            keys, offsets = _read_idx(file)
            if len(unmatched := offsets[~np.isin(offsets, starts)]):
                raise DataError(
                    f"{file.label(0)}: no record of {records.files.label(number)} starts at byte "
                    f"{unmatched[0]}. Rebuild the .idx file, or pass idx=False to ignore it."
                )
            rows = first + np.searchsorted(starts, offsets)
            self._keys[rows], self._listed[rows] = keys, True

    def read(self, rows: Ints) -> Column:
        listed = self._listed[rows]
        return with_nulls(self._keys[rows[listed]], listed)


def find_idx_files(data: Files, listing: Files) -> dict[int, Files]:
    """Maps each data file's number to its `.idx` file, found in the listing or beside the file."""
    numbers = {name: number for number, name in enumerate(listing.each_name())}
    idx_files = {}
    for number, name in enumerate(data.each_name()):
        idx_name = posixpath.splitext(name[: len(plain_name(name))])[0] + ".idx"
        if idx_name in numbers:
            idx_files[number] = listing.take([numbers[idx_name]])
        elif not listing.is_folder and (sibling := find_sibling(listing, idx_name)):
            idx_files[number] = sibling
    return idx_files


def _read_idx(file: Files) -> tuple[Ints, Ints]:
    text = file.read_bytes(0)
    if not text.strip():
        return np.empty(0, np.int64), np.empty(0, np.int64)
    try:
        keys, offsets = np.loadtxt(io.BytesIO(text), np.int64, ndmin=2, unpack=True)
    except ValueError as error:
        raise DataError(
            f"{file.label(0)} should have an integer key and an offset on each line ({error}). "
            "Pass idx=False to ignore it."
        ) from None
    return keys, offsets
