"""Reads the plain bytes of compressed or recoded files, and refuses decompression bombs."""

from __future__ import annotations

import codecs
import io
import lzma
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, cast

from stoker.errors import DataError, StokerError
from stoker.runtime import check_stopped
from stoker.storage.files import Files
from stoker.storage.local import convert_read_errors
from stoker.storage.mixed import remote_store_of
from stoker.storage.remote.store import RemoteStore
from stoker.storage.remote.stream import open_stream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# The codec of a deflated member of a zip archive, whose stream is expanded already.
MEMBER = "member"
_READ_BYTES = 1 << 20
# A file may expand to `MAX_RATIO` times its size. The files that are opened together may exceed
# that by `MAX_EXCESS` bytes in total.
MAX_RATIO = 1000
MAX_EXCESS = 256 << 20
# No valid Snappy block expands by more than this factor.
_MAX_SNAPPY_RATIO = 32


class ExpansionLimit:
    """Counts the bytes by which the files that are opened together exceed `MAX_RATIO`."""

    def __init__(self, files: Files) -> None:
        self._files, self._lock, self._total = files, threading.Lock(), 0
        self._excess: dict[int, int] = {}
        self._oversized: set[str] = set()  # The finished copies that exceed the ratio.

    @property
    def is_exceeded(self) -> bool:
        return self._total > MAX_EXCESS

    def check(self, number: int, consumed: int, written: int, copy: str | None = None) -> None:
        """Records how far a file has expanded. `copy` is the path of its finished copy.

        Past the limit, this removes the oversized copies and raises `DataError`.
        """
        excess = max(written - MAX_RATIO * consumed, 0)
        if not (excess or number in self._excess):
            return
        with self._lock:
            self._total += excess - self._excess.get(number, 0)
            self._excess[number] = excess
            if excess and copy:
                self._oversized.add(copy)
            if excess and self.is_exceeded:
                while self._oversized:
                    with suppress(OSError):
                        Path(self._oversized.pop()).unlink()
                raise DataError(
                    f"{self._files.label(number)} exceeds the limit for compressed files, which "
                    f"may expand to {MAX_RATIO:,} times their size plus {MAX_EXCESS >> 20} MiB. "
                    "If you trust it, expand it yourself and open the result."
                )


def decompress(stream: BinaryIO, codec: str) -> BinaryIO:
    """Returns a stream of the expanded bytes.

    Concatenated members are read one after another, and a truncated member raises an error.
    """
    if codec == MEMBER:
        return stream
    if codec == "xz":
        return lzma.open(stream)  # type: ignore[return-value]
    if codec == "zstd":
        # Files that were written with `zstd --long` need the largest window.
        window = zstd.DecompressionParameter.window_log_max
        return cast("BinaryIO", zstd.ZstdFile(stream, options={window: window.bounds()[1]}))
    import pyarrow as pa

    if codec == "snappy":
        data = stream.read()
        if (size := _leading_varint(data)) > _MAX_SNAPPY_RATIO * len(data):
            raise EOFError("it states an impossible size")
        return io.BytesIO(pa.decompress(data, size, codec, asbytes=True))
    # Arrow's gzip reader takes zlib streams too.
    return pa.CompressedInputStream(stream, {"zlib": "gzip", "bzip2": "bz2"}.get(codec, codec))


def _leading_varint(data: bytes) -> int:
    value = 0
    for position, byte in enumerate(data[:5]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            break
    return value


def plain_chunks(
    files: Files,
    number: int,
    codec: str | None,
    charset: str | None,
    check: Callable[[int, int], object],
    head_bytes: int | None = None,
) -> Generator[bytes]:
    """Yields a file's expanded bytes, as UTF-8 if it is text in `charset`.

    `check` receives the bytes that were consumed and produced so far. A caller that needs only the
    start of the file passes about how much as `head_bytes`.
    """
    chunks = _expanded_chunks(files, number, codec, check, head_bytes)
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, charset)) if charset else chunks
    except UnicodeError as error:
        raise DataError(
            f"{files.label(number)} is not {charset} text ({error}). Pass encoding= with the "
            "file's encoding."
        ) from None


def _expanded_chunks(
    files: Files,
    number: int,
    codec: str | None,
    check: Callable[[int, int], object],
    head_bytes: int | None,
) -> Iterator[bytes]:
    if codec == "zstd" and not files.sizes[number]:
        return  # Writers leave an empty file for a part without rows.
    written = 0
    try:
        with (
            convert_read_errors(files, number),
            _open_once(files, number, head_bytes) as stream,
            decompress(stream, codec) if codec else nullcontext(stream) as plain,
        ):
            while chunk := plain.read(min(head_bytes or _READ_BYTES, _READ_BYTES)):
                check_stopped()
                check(stream.tell(), written := written + len(chunk))
                yield chunk
    except StokerError:
        raise
    except (OSError, EOFError, lzma.LZMAError, zstd.ZstdError) as error:
        raise DataError(
            f"{files.label(number)} is not a whole {codec} file ({error}). Copy it again, or pass "
            "compression= with the right codec, or None."
        ) from error


def _open_once(files: Files, number: int, head_bytes: int | None) -> BinaryIO:
    """Opens a file. A remote one bypasses the cache, which is about to hold its plain copy."""
    store = remote_store_of(files.store)
    if isinstance(store, RemoteStore) and not files.path(number).startswith("/"):
        return open_stream(store.options, store.target(files, number), head_bytes)
    return files.open(number)
