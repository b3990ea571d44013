"""The file format of an index. Each block's checksum is verified when it is first used.

In order, it holds:

- the arrays, each at a multiple of 64 bytes;
- an XXH3 checksum (i64) for each 4 KiB of those;
- the signatures (i64) of the local files that it was built from;
- a JSON footer with the offsets of all these;
- the footer's length (u64), its CRC-32 (u32), `_MAGIC` and the version of this layout (u8).

Layout 1 has no checksums and no signatures. Only `index.find_index` accepts it.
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
_MAX_FOOTER_BYTES = 1 << 30
_BLOCK_BYTES = _native.CHECKSUM_BLOCK
_BLOCKS_PER_STEP = 1024


class DamagedIndexError(ValueError):
    """A stored index differs from what was written. The caller should build it again."""


class IndexWriter:
    """Collects arrays in temporary files, so a build holds only one piece in memory."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._temp_files: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Adds to the flat array `name`, whose dtype is that of its first piece."""
        if name not in self._temp_files:
            file = in_folder(self._folder, lambda: tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._temp_files[name] = self._cleanup.enter_context(file), values.dtype
        temp_file, dtype = self._temp_files[name]
        temp_file.write(np.ascontiguousarray(values.astype(dtype, casting="safe", copy=False)).data)

    def finish(self, file: BinaryIO, footer: dict[str, Any], signatures: Ints) -> None:
        """Writes the arrays, their checksums, the signatures and the footer to `file`."""
        arrays = {}
        for name, (temp_file, dtype) in sorted(self._temp_files.items()):
            file.write(bytes(-file.tell() % 64))
            arrays[name] = dtype.str, temp_file.tell() // dtype.itemsize, file.tell()
            temp_file.seek(0)
            shutil.copyfileobj(temp_file, file, 1 << 20)
            temp_file.close()
        file.write(bytes(-file.tell() % 64))
        end, checksums = file.tell(), bytearray()
        file.seek(0)
        while data := file.read(_BLOCKS_PER_STEP * _BLOCK_BYTES):
            checksums += _checksums(np.frombuffer(data, np.uint8)).tobytes()
        file.writelines([checksums, signatures.tobytes()])
        checksum = digest(json.dumps([footer["stamp"], arrays]).encode(), bytes(checksums))
        layout = {"arrays": arrays, "end": end, "signatures": len(signatures)}
        text = json.dumps({**footer, **layout, "checksum": checksum}).encode()
        file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC, LAYOUT))
        file.flush()


class IndexFile:
    """A memory-mapped index. Its methods raise `DamagedIndexError` if they meet damage."""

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
        if magic != _MAGIC or length > min(stop, _MAX_FOOTER_BYTES):
            raise DamagedIndexError
        text = self._read(stop - length, length).tobytes()
        if zlib.crc32(text) != checksum or self.layout not in (1, LAYOUT):
            raise DamagedIndexError
        self.path, self.footer, self.damaged = path, json.loads(text), False
        # The same data gives the same checksum, on any machine.
        self.checksum: str = self.footer.get("checksum", "")
        self._end: int = self.footer.get("end", 0)
        self._checked = np.zeros(-(-self._end // _BLOCK_BYTES), bool)
        expected = self._end + 8 * (len(self._checked) + self.footer.get("signatures", 0))
        if self.layout != (LAYOUT if expected == stop - length else 1):
            raise DamagedIndexError
        # The arrays of which every block has been checked.
        self.verified: dict[str, NDArray[Any]] = {}

    def _read(self, start: int, length: int) -> Bytes:
        return self._data[start : start + length]

    def _array_layout(self, name: str) -> tuple[int, int, int]:
        """Returns an array's offset, its number of items, and the size of one item."""
        dtype, count, offset = self.footer["arrays"][name]
        return offset, count, np.dtype(dtype).itemsize

    def _blocks(self, name: str) -> slice:
        offset, count, width = self._array_layout(name)
        return slice(offset // _BLOCK_BYTES, -(-(offset + count * width) // _BLOCK_BYTES))

    def signatures(self) -> Ints:
        """Returns the signatures of the data files.

        They need no checksum, because a wrong signature only causes a comparison of the file's
        content.
        """
        start = self._end + 8 * len(self._checked)
        return self._read(start, 8 * self.footer["signatures"]).view(np.int64)

    def unchecked(self, name: str) -> NDArray[Any]:
        """Returns an array without verifying its checksums."""
        offset, count, width = self._array_layout(name)
        return self._read(offset, count * width).view(self.footer["arrays"][name][0])

    def whole(self, name: str) -> NDArray[Any]:
        """Returns an array after verifying all of its blocks."""
        if name not in self.verified:
            blocks = self._blocks(name)
            self._check(blocks.start + np.flatnonzero(~self._checked[blocks]))
            self.verified[name] = self.unchecked(name)
        return self.verified[name]

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        """Returns some items of an array after verifying the blocks that hold them."""
        blocks = self._blocks(name)
        # A short array is verified in full, so that later calls need no checks.
        if blocks.stop - blocks.start <= _BLOCKS_PER_STEP or self._checked[blocks].all():
            return self.whole(name)[positions]
        self._check_items(name, positions)
        return self.unchecked(name)[positions]

    def check_all(self) -> None:
        self._check(np.flatnonzero(~self._checked))

    def _check_items(self, name: str, positions: Ints) -> None:
        flat = np.ascontiguousarray(positions, np.int64).reshape(-1)
        self._check(_native.unchecked_blocks(self._checked, flat, *self._array_layout(name)))

    def _check(self, blocks: Ints) -> None:
        for start in range(0, len(blocks), _BLOCKS_PER_STEP):
            step = blocks[start : start + _BLOCKS_PER_STEP]
            if not np.array_equal(*self._actual_and_stored_checksums(step)):
                self.damaged = True
                raise DamagedIndexError
            self._checked[step] = True

    def _actual_and_stored_checksums(self, blocks: Ints) -> tuple[Ints, Ints]:
        stored = self._read(self._end, 8 * len(self._checked)).view(np.int64)
        return _native.block_checksums(self._read(0, self._end), blocks), stored[blocks]


class RemoteIndex(IndexFile):
    """An index that stays in its bucket and is read by range, through the chunk cache."""

    def __init__(self, path: Path, file: Files) -> None:
        self._file = file
        self._open(path, int(file.sizes[0]))

    def _ranges(self, starts: Any, lengths: Any) -> Bytes:
        numbers = np.zeros(len(starts), np.int64)
        return self._file.read(numbers, starts, numbers + lengths).data

    def _read(self, start: int, length: int) -> Bytes:
        return self._ranges([start], length)

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        self._check_items(name, positions)
        offset, _, width = self._array_layout(name)
        items = self._ranges(offset + width * positions.astype(np.int64).reshape(-1), width)
        return items.view(self.footer["arrays"][name][0]).reshape(positions.shape)

    def _actual_and_stored_checksums(self, blocks: Ints) -> tuple[Ints, Ints]:
        data = self._ranges(
            starts := blocks * _BLOCK_BYTES, np.minimum(self._end - starts, _BLOCK_BYTES)
        )
        return _checksums(data), self._ranges(self._end + 8 * blocks, 8).view(np.int64)


def _checksums(data: Bytes) -> Ints:
    return _native.block_checksums(data, np.arange(-(-len(data) // _BLOCK_BYTES)))
