"""The file format of an index. Each block's checksum is verified when it is first used.

In order, it holds:

- the arrays, each at a multiple of 64 bytes;
- an XXH3 checksum (i64) for each block of 4 KiB of the arrays;
- the signatures (i64) of the local files that it was built from;
- a JSON footer with the offsets of the parts above;
- the footer's length (u64), its CRC-32 (u32), `_MAGIC` and the version of this layout (u8).

Layout 1 has no checksums and no signatures. Only `index.find_index` accepts it.
"""

from __future__ import annotations

import io
import json
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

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
_MAX_HELD_BYTES = 256 << 10  # An array that is being written stays in memory up to this size.


class DamagedIndexError(ValueError):
    """A stored index differs from what was written. The caller should build it again."""


class IndexWriter:
    """Writes an index to `file`, so that a build holds only a little of it in memory.

    Arrays wait in temporary files in `folder`, and are copied at the end.
    """

    def __init__(self, kind: str, file: BinaryIO, folder: Path, cleanup: ExitStack) -> None:
        self.kind = kind  # The kind of index, with its version.
        self.cleanup = cleanup  # This is closed when the build ends.
        self._file, self._body, self._folder = file, _ChecksummedFile(file), folder
        self._arrays: dict[str, tuple[Any, np.dtype[Any]]] = {}

    def start_with(self, name: str, dtype: DTypeLike) -> None:
        """Makes one array the first in the file, so that it need not be copied. Call it once."""
        self._arrays[name] = self._body, np.dtype(dtype)

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Adds to the flat array `name`, whose dtype is that of its first piece."""
        if name not in self._arrays:
            self._arrays[name] = io.BytesIO(), values.dtype
        target, dtype = self._arrays[name]
        values = values.astype(dtype, casting="safe", copy=False)
        if isinstance(target, io.BytesIO) and target.tell() + values.nbytes > _MAX_HELD_BYTES:
            file = in_folder(self._folder, lambda: tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self.cleanup.enter_context(file).write(target.getvalue())
            target, _ = self._arrays[name] = file, dtype
        target.write(np.ascontiguousarray(values).data)

    def finish(self, footer: dict[str, Any], signatures: Ints) -> None:
        """Writes the other arrays, the checksums, the signatures and the footer."""
        file, arrays = self._body, {}
        for name in sorted(
            self._arrays, key=lambda name: (self._arrays[name][0] is not file, name)
        ):
            source, dtype = self._arrays[name]
            count, offset = source.tell() // dtype.itemsize, 0
            if source is not file:
                file.write(bytes(-file.tell() % 64))
                offset = file.tell()
                source.seek(0)
                shutil.copyfileobj(source, file, 1 << 20)
                source.close()
            arrays[name] = dtype.str, count, offset
        file.write(bytes(-file.tell() % 64))
        arrays_end, checksums = file.tell(), file.checksums()
        self._file.writelines([checksums, signatures.tobytes()])
        checksum = digest(json.dumps([footer["stamp"], arrays]).encode(), checksums)
        layout = {"arrays": arrays, "end": arrays_end, "signatures": len(signatures)}
        text = json.dumps({**footer, **layout, "checksum": checksum}).encode()
        self._file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC, LAYOUT))
        self._file.flush()


class HelperWriter(IndexWriter):
    """The writer of a process that only helps to scan the files of another one's index."""

    def __init__(self, kind: str, cleanup: ExitStack, is_finished: Callable[[], bool]) -> None:
        self.kind, self.cleanup, self.is_finished = kind, cleanup, is_finished

    def start_with(self, name: str, dtype: DTypeLike) -> None:
        pass

    def append(self, name: str, values: NDArray[Any]) -> None:
        pass


class HelpEnded(BaseException):
    """Ends a build with a `HelperWriter`, when there is nothing left to help with."""


class _ChecksummedFile:
    """Writes to a file, and computes the checksum of each block while its bytes are at hand."""

    def __init__(self, file: BinaryIO) -> None:
        self.tell, self._file = file.tell, file
        self._checksums, self._last_block = bytearray(), b""

    def write(self, data: bytes | memoryview) -> None:
        if self._file.write(data) < (needed := _BLOCK_BYTES - len(self._last_block)):
            self._last_block += data
            return
        rest = np.frombuffer(data, np.uint8)
        if self._last_block:
            self._last_block, rest = self._last_block + rest[:needed].tobytes(), rest[needed:]
            self._checksums += self._last_checksum()
        whole = len(rest) - len(rest) % _BLOCK_BYTES
        if whole:
            self._checksums += _checksums(rest[:whole]).tobytes()
        self._last_block = rest[whole:].tobytes()

    def checksums(self) -> bytes:
        return bytes(self._checksums) + self._last_checksum()

    def _last_checksum(self) -> bytes:
        return _checksums(np.frombuffer(self._last_block, np.uint8)).tobytes()


class IndexFile:
    """A memory-mapped index. Its methods raise `DamagedIndexError` if they meet damage."""

    def __init__(self, path: Path, data: memoryview, just_written: bool = False) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._open(path, len(data))
        if just_written:
            self._is_checked[:] = True

    def _open(self, path: Path, size: int) -> None:
        """Reads and verifies the trailer and the footer."""
        if size < _TRAILER.size:
            raise DamagedIndexError
        footer_end = size - _TRAILER.size
        footer_length, footer_crc, magic, self.layout = _TRAILER.unpack(
            self._read(footer_end, _TRAILER.size).data
        )
        if magic != _MAGIC or footer_length > min(footer_end, _MAX_FOOTER_BYTES):
            raise DamagedIndexError
        text = self._read(footer_end - footer_length, footer_length).tobytes()
        if zlib.crc32(text) != footer_crc or self.layout not in (1, LAYOUT):
            raise DamagedIndexError
        self.path, self.footer, self.damaged = path, json.loads(text), False
        # The same data gives the same checksum, on any machine.
        self.checksum: str = self.footer.get("checksum", "")
        self._arrays_end: int = self.footer.get("end", 0)
        self._is_checked = np.zeros(-(-self._arrays_end // _BLOCK_BYTES), bool)
        signatures_end = self._arrays_end + 8 * (
            len(self._is_checked) + self.footer.get("signatures", 0)
        )
        # In the current layout, the footer directly follows the signatures.
        if self.layout != (LAYOUT if signatures_end == footer_end - footer_length else 1):
            raise DamagedIndexError
        # The arrays whose blocks have all been checked.
        self.verified: dict[str, NDArray[Any]] = {}

    def _read(self, start: int, length: int) -> Bytes:
        return self._data[start : start + length]

    def _array_layout(self, name: str) -> tuple[int, int, int]:
        """Returns an array's offset, its number of items, and the size of one item."""
        dtype, count, offset = self.footer["arrays"][name]
        return offset, count, np.dtype(dtype).itemsize

    def _blocks_of(self, name: str) -> slice:
        offset, count, itemsize = self._array_layout(name)
        return slice(offset // _BLOCK_BYTES, -(-(offset + count * itemsize) // _BLOCK_BYTES))

    def signatures(self) -> Ints:
        """Returns the signatures of the data files.

        They need no checksum, because a wrong signature only causes a comparison of the file's
        content.
        """
        start = self._arrays_end + 8 * len(self._is_checked)
        return self._read(start, 8 * self.footer["signatures"]).view(np.int64)

    def unchecked(self, name: str) -> NDArray[Any]:
        """Returns an array without verifying its checksums."""
        offset, count, itemsize = self._array_layout(name)
        return self._read(offset, count * itemsize).view(self.footer["arrays"][name][0])

    def whole(self, name: str) -> NDArray[Any]:
        """Returns an array after verifying all of its blocks."""
        if name not in self.verified:
            blocks = self._blocks_of(name)
            self._check(blocks.start + np.flatnonzero(~self._is_checked[blocks]))
            self.verified[name] = self.unchecked(name)
        return self.verified[name]

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        """Returns some items of an array after verifying the blocks that hold them."""
        blocks = self._blocks_of(name)
        # A short array is verified in full, so that later calls need no checks.
        if blocks.stop - blocks.start <= _BLOCKS_PER_STEP or self._is_checked[blocks].all():
            return self.whole(name)[positions]
        self._check_items(name, positions)
        return self.unchecked(name)[positions]

    def check_all(self) -> None:
        self._check(np.flatnonzero(~self._is_checked))

    def _check_items(self, name: str, positions: Ints) -> None:
        flat = np.ascontiguousarray(positions, np.int64).reshape(-1)
        self._check(_native.unchecked_blocks(self._is_checked, flat, *self._array_layout(name)))

    def _check(self, blocks: Ints) -> None:
        for start in range(0, len(blocks), _BLOCKS_PER_STEP):
            step_blocks = blocks[start : start + _BLOCKS_PER_STEP]
            if not np.array_equal(*self._actual_and_stored_checksums(step_blocks)):
                self.damaged = True
                raise DamagedIndexError
            self._is_checked[step_blocks] = True

    def _actual_and_stored_checksums(self, blocks: Ints) -> tuple[Ints, Ints]:
        stored = self._read(self._arrays_end, 8 * len(self._is_checked)).view(np.int64)
        return _native.block_checksums(self._read(0, self._arrays_end), blocks), stored[blocks]


class RemoteIndex(IndexFile):
    """An index that stays in its bucket and is read by range, through the chunk cache."""

    def __init__(self, path: Path, file: Files) -> None:
        self._file = file
        self._open(path, int(file.sizes[0]))

    def _read_ranges(self, starts: Any, lengths: Any) -> Bytes:
        numbers = np.zeros(len(starts), np.int64)
        return self._file.read(numbers, starts, numbers + lengths).data

    def _read(self, start: int, length: int) -> Bytes:
        return self._read_ranges([start], length)

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        self._check_items(name, positions)
        offset, _, itemsize = self._array_layout(name)
        items = self._read_ranges(
            offset + itemsize * positions.astype(np.int64).reshape(-1), itemsize
        )
        return items.view(self.footer["arrays"][name][0]).reshape(positions.shape)

    def _actual_and_stored_checksums(self, blocks: Ints) -> tuple[Ints, Ints]:
        data = self._read_ranges(
            starts := blocks * _BLOCK_BYTES, np.minimum(self._arrays_end - starts, _BLOCK_BYTES)
        )
        return _checksums(data), self._read_ranges(self._arrays_end + 8 * blocks, 8).view(np.int64)


def _checksums(data: Bytes) -> Ints:
    return _native.block_checksums(data, np.arange(-(-len(data) // _BLOCK_BYTES)))
