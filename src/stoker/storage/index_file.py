"""The file that holds an index, whose blocks are checked when they are first used.

In order, it holds:

- the arrays, each at a multiple of 64 bytes;
- an XXH3 checksum (i64) for each 4 KiB of those;
- the signatures (i64) of the local files that it was made from;
- a JSON footer that says where all these are;
- the footer's length (u64), its CRC-32 (u32), `_MAGIC` and the version of this layout (u8).

Layout 1 has no checksums and no signatures. It is read only for indexes that check themselves.
"""

from __future__ import annotations

import json
import shutil
import struct
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.storage.cache import in_folder
from stoker.storage.files import Files, digest

LAYOUT = 2
_MAGIC = b"STOKERI"
_TRAILER = struct.Struct("<QI7sB")
_LONGEST_FOOTER = 1 << 30
_BLOCK = _native.CHECKSUM_BLOCK
_BLOCKS_A_STEP = 1024


class DamagedIndexError(ValueError):
    """A stored index is not as it was written. Whoever meets this builds it again."""


class IndexWriter:
    """Collects arrays piece by piece on disk, so building takes no more memory than one piece."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._spills: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Adds to the flat array `name`, whose dtype is that of its first piece."""
        if name not in self._spills:
            file = in_folder(self._folder, lambda: tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._spills[name] = self._cleanup.enter_context(file), values.dtype
        spill, dtype = self._spills[name]
        spill.write(np.ascontiguousarray(values.astype(dtype, casting="safe", copy=False)).data)

    def finish(self, file: BinaryIO, footer: dict[str, Any], signatures: Ints) -> None:
        arrays = {}
        for name, (spill, dtype) in sorted(self._spills.items()):
            file.write(bytes(-file.tell() % 64))
            arrays[name] = dtype.str, spill.tell() // dtype.itemsize, file.tell()
            spill.seek(0)
            shutil.copyfileobj(spill, file, 1 << 20)
            spill.close()
        file.write(bytes(-file.tell() % 64))
        end, checksums = file.tell(), bytearray()
        file.seek(0)
        while data := file.read(_BLOCKS_A_STEP * _BLOCK):
            checksums += _checksums(np.frombuffer(data, np.uint8)).tobytes()
        file.writelines([checksums, signatures.tobytes()])
        checksum = digest(json.dumps([footer["stamp"], arrays]).encode(), bytes(checksums))
        places = {"arrays": arrays, "end": end, "signatures": len(signatures)}
        text = json.dumps({**footer, **places, "checksum": checksum}).encode()
        file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC, LAYOUT))
        file.flush()


class IndexFile:
    """An index that is mapped into memory. Its methods raise `DamagedIndexError`."""

    def __init__(self, path: Path, data: memoryview, just_written: bool = False) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._open(path, len(data))
        if just_written:
            self._checked[:] = True

    def _open(self, path: Path, size: int) -> None:
        if size < _TRAILER.size:
            raise DamagedIndexError
        stop = size - _TRAILER.size
        length, checksum, magic, self.layout = _TRAILER.unpack(self._read(stop, _TRAILER.size).data)
        if magic != _MAGIC or length > min(stop, _LONGEST_FOOTER):
            raise DamagedIndexError
        text = self._read(stop - length, length).tobytes()
        if zlib.crc32(text) != checksum or self.layout not in (1, LAYOUT):
            raise DamagedIndexError
        self.path, self.footer, self.damaged = path, json.loads(text), False
        # The same data gives the same checksum, on any machine.
        self.checksum: str = self.footer.get("checksum", "")
        self._end: int = self.footer.get("end", 0)
        self._checked = np.zeros(-(-self._end // _BLOCK), bool)
        expected = self._end + 8 * (len(self._checked) + self.footer.get("signatures", 0))
        if self.layout != (LAYOUT if expected == stop - length else 1):
            raise DamagedIndexError
        # The arrays of which every block has been checked.
        self.sound: dict[str, NDArray[Any]] = {}

    def _read(self, start: int, length: int) -> Bytes:
        return self._data[start : start + length]

    def _place(self, name: str) -> tuple[int, int, int]:
        """An array's offset, its number of items, and the bytes of one."""
        dtype, count, offset = self.footer["arrays"][name]
        return offset, count, np.dtype(dtype).itemsize

    def _blocks(self, name: str) -> slice:
        offset, count, width = self._place(name)
        return slice(offset // _BLOCK, -(-(offset + count * width) // _BLOCK))

    def signatures(self) -> Ints:
        """These need no checksum: a wrong one only makes its file be compared by content."""
        start = self._end + 8 * len(self._checked)
        return self._read(start, 8 * self.footer["signatures"]).view(np.int64)

    def unchecked(self, name: str) -> NDArray[Any]:
        offset, count, width = self._place(name)
        return self._read(offset, count * width).view(self.footer["arrays"][name][0])

    def whole(self, name: str) -> NDArray[Any]:
        if name not in self.sound:
            blocks = self._blocks(name)
            self._check(blocks.start + np.flatnonzero(~self._checked[blocks]))
            self.sound[name] = self.unchecked(name)
        return self.sound[name]

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        blocks = self._blocks(name)
        # A short array is checked at once, which spares every later call this work.
        if blocks.stop - blocks.start <= _BLOCKS_A_STEP or self._checked[blocks].all():
            return self.whole(name)[places]
        self._check_items(name, places)
        return self.unchecked(name)[places]

    def check_all(self) -> None:
        self._check(np.flatnonzero(~self._checked))

    def _check_items(self, name: str, places: Ints) -> None:
        flat = np.ascontiguousarray(places, np.int64).reshape(-1)
        self._check(_native.unchecked_blocks(self._checked, flat, *self._place(name)))

    def _check(self, blocks: Ints) -> None:
        for start in range(0, len(blocks), _BLOCKS_A_STEP):
            some = blocks[start : start + _BLOCKS_A_STEP]
            if not np.array_equal(*self._found_and_stored(some)):
                self.damaged = True
                raise DamagedIndexError
            self._checked[some] = True

    def _found_and_stored(self, blocks: Ints) -> tuple[Ints, Ints]:
        stored = self._read(self._end, 8 * len(self._checked)).view(np.int64)
        return _native.block_checksums(self._read(0, self._end), blocks), stored[blocks]


class RemoteIndexFile(IndexFile):
    """An index that stays in its bucket, and is read in pieces as data is."""

    def __init__(self, path: Path, file: Files) -> None:
        self._file = file
        self._open(path, int(file.sizes[0]))

    def _ranges(self, starts: Any, lengths: Any) -> Bytes:
        numbers = np.zeros(len(starts), np.int64)
        return self._file.read(numbers, starts, numbers + lengths).data

    def _read(self, start: int, length: int) -> Bytes:
        return self._ranges([start], length)

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        self._check_items(name, places)
        offset, _, width = self._place(name)
        items = self._ranges(offset + width * places.astype(np.int64).reshape(-1), width)
        return items.view(self.footer["arrays"][name][0]).reshape(places.shape)

    def _found_and_stored(self, blocks: Ints) -> tuple[Ints, Ints]:
        data = self._ranges(starts := blocks * _BLOCK, np.minimum(self._end - starts, _BLOCK))
        return _checksums(data), self._ranges(self._end + 8 * blocks, 8).view(np.int64)


def _checksums(data: Bytes) -> Ints:
    return _native.block_checksums(data, np.arange(-(-len(data) // _BLOCK)))
