"""Expands compressed files into the cache, where they can be read at any offset.

Text in an encoding other than UTF-8 is converted in the same way.
"""

from __future__ import annotations

import codecs
import lzma
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from stoker.columns import Blobs
from stoker.errors import DataError, OptionError, StokerError, check_choice
from stoker.runtime import check_stopped
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.cache import progress
from stoker.storage.copies import CachedCopy, CopyRecord, copies_folder
from stoker.storage.files import Files, digest
from stoker.storage.local import convert_read_errors
from stoker.storage.mixed import remote_store_of, store_for
from stoker.storage.parallel import map_in_order
from stoker.storage.signatures import detector_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bzip2",
    ".xz": "xz",
}
_READ_BYTES = 1 << 20
# A file may expand to `MAX_RATIO` times its size. The files that are opened together may exceed
# that by `MAX_EXCESS` bytes in total.
MAX_RATIO = 1000
MAX_EXCESS = 256 << 20


def plain_name(name: str) -> str:
    """Returns a file's name in lower case, without its compression suffix."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in SUFFIXES:
        return stem + suffix
    return stem + ".tar" if suffix == ".tgz" else stem


@dataclass(frozen=True, eq=False)
class _Expanded(Files):
    """Files that are read from plain copies in the cache, and named after their originals."""

    origin: Files = field(kw_only=True)
    compression: str | None = field(kw_only=True)
    encoding: str = field(kw_only=True)

    def label(self, number: int) -> str:
        return self.origin.label(number)

    def take(self, numbers: Iterable[int]) -> Files:
        return expand(self.origin.take(numbers), self.compression, self.encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        # The copies' paths are not valid on another machine, which has its own cache.
        return expand, (self.origin, self.compression, self.encoding)


def expand(files: Files, compression: str | None = "infer", encoding: str = "utf-8") -> Files:
    """Returns the same files in the same order, with plain copies in place of compressed ones.

    With `compression="infer"`, each file's suffix decides. Text in another `encoding` is copied as
    UTF-8.
    """
    check_choice("compression", compression, ["infer", None, *dict.fromkeys(SUFFIXES.values())])
    charset = _encoding_to_convert(encoding)
    file_codecs = [
        SUFFIXES.get(os.path.splitext(name)[1].lower()) if compression == "infer" else compression
        for name in files.each_name()
    ]
    if not (charset or any(file_codecs)):
        return files
    is_copy = np.array([bool(codec or charset) for codec in file_codecs])
    paths = [files.path(number) for number in range(len(files))]
    sizes, stamps, signatures = files.sizes.copy(), files.stamps.copy(), np.zeros_like(files.sizes)
    folder, missing = copies_folder(), []

    def use_copy(number: int, record: CopyRecord) -> None:
        # The checksum is the copy's stamp, so its indexes stay valid if it is written again.
        sizes[number], stamps[number] = record.size, record.checksum
        paths[number], signatures[number] = f"{folder}/{record.name}", record.signature

    missing += np.flatnonzero(is_copy).tolist()
    if missing:
        total = int(files.sizes[missing].sum())
        with progress("Expanding", total) as bar, closing(_ExpansionLimit()) as limit:

            def expand_missing(position: int) -> CopyRecord:
                number = missing[position]
                return _expand_file(
                    folder, files, number, file_codecs[number], charset, limit, bar.update
                )

            for position, record in enumerate(map_in_order(files.take(missing), expand_missing)):
                use_copy(missing[position], record)

    def restore(number: int) -> int:
        """Repairs a copy. Returns its new signature, or 0 if the original has changed."""
        limit = _ExpansionLimit()
        record = _expand_file(
            folder, files, number, file_codecs[number], charset, limit, lambda _: None
        )
        BLOCK_CACHE.evict_all()  # Cached blocks may be views of the damaged copy.
        return record.signature if record.checksum == stamps[number] else 0

    kwargs: dict[str, Any] = {"origin": files, "compression": compression, "encoding": encoding}
    plain = _Expanded(files.store, b"", Blobs.of(map(os.fsencode, paths)), sizes, stamps, **kwargs)
    plain = replace(plain, store=store_for(plain, remote_store_of(files.store)))
    detector = detector_of(plain)
    detector.signatures, detector.is_copy, detector.restore = signatures, is_copy, restore
    return plain


class _ExpansionLimit:
    """Counts the bytes by which the files that are opened together exceed `MAX_RATIO`."""

    def __init__(self) -> None:
        self._lock, self._excess = threading.Lock(), 0
        self.oversized: list[Path] = []  # The finished copies that exceed the ratio.

    def close(self) -> None:
        """Removes the oversized copies if the limit was exceeded."""
        for path in self.oversized if self._excess > MAX_EXCESS else ():
            path.unlink(missing_ok=True)

    def add(self, count: int, label: str) -> None:
        with self._lock:
            self._excess += count
            if count > 0 and self._excess > MAX_EXCESS:
                raise DataError(
                    f"{label} exceeds the limit for compressed files, which may expand to "
                    f"{MAX_RATIO:,} times their size plus {MAX_EXCESS >> 20} MiB. If you trust "
                    "it, expand it yourself and open the result."
                )


def _encoding_to_convert(encoding: str) -> str | None:
    """Returns the encoding's standard name, or None for UTF-8."""
    try:
        "".encode(encoding)  # This raises for a codec that is not a text encoding.
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise OptionError(
            f'encoding={encoding!r} is not known. Try "cp1252" or "utf-16".'
        ) from None
    return None if name in ("utf-8", "utf-8-sig") else name


def decompress(stream: BinaryIO, codec: str) -> BinaryIO:
    """Returns a stream of the expanded bytes.

    Concatenated members are read one after another, and a truncated member raises an error.
    """
    if codec == "xz":
        return lzma.open(stream)  # type: ignore[return-value]
    if codec == "zstd":
        # Files that were written with `zstd --long` need the largest window.
        window = zstd.DecompressionParameter.window_log_max
        return cast("BinaryIO", zstd.ZstdFile(stream, options={window: window.bounds()[1]}))
    import pyarrow as pa

    # Arrow's gzip reader takes zlib streams too.
    return pa.CompressedInputStream(stream, {"zlib": "gzip", "bzip2": "bz2"}.get(codec, codec))


def _cached_copy(
    folder: str, files: Files, number: int, codec: str | None, charset: str | None
) -> CachedCopy:
    """Returns the cache entry for a file's plain copy, which may not have been written yet."""
    path = files.path(number)
    key = digest(os.fsencode(path), f"{codec} {charset}".encode())
    version = digest(files.sizes[number].tobytes(), files.stamps[number].tobytes())
    return CachedCopy(folder, key, version, path if path[0] == "/" else None)


def _expand_file(
    folder: str,
    files: Files,
    number: int,
    codec: str | None,
    charset: str | None,
    limit: _ExpansionLimit,
    report_progress: Callable[[int], object],
) -> CopyRecord:
    """Returns the record of a file's plain copy, and writes the copy if it is not valid."""

    def write(target: BinaryIO) -> None:
        chunks = _plain_chunks(files, number, codec, limit, report_progress)
        target.writelines(_as_utf8(chunks, charset, files.label(number)) if charset else chunks)

    copy = _cached_copy(folder, files, number, codec, charset)
    file, record = copy.open(write)
    file.close()
    if record.size > MAX_RATIO * files.sizes[number]:
        limit.oversized.append(Path(copy.path))
    return record


def _as_utf8(chunks: Iterator[bytes], encoding: str, label: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise DataError(
            f"{label} is not {encoding} text ({error}). Pass encoding= with the file's encoding."
        ) from None


def _plain_chunks(
    files: Files,
    number: int,
    codec: str | None,
    limit: _ExpansionLimit,
    report_progress: Callable[[int], object],
) -> Iterator[bytes]:
    """Yields a file's expanded bytes, and reports how many compressed bytes were read."""
    if codec == "zstd" and not files.sizes[number]:
        return  # Writers leave an empty file for a part without rows.
    consumed = written = excess = 0
    try:
        with (
            convert_read_errors(files, number),
            files.open(number) as stream,
            decompress(stream, codec) if codec else nullcontext(stream) as plain,
        ):
            while chunk := plain.read(_READ_BYTES):
                check_stopped()
                report_progress(stream.tell() - consumed)
                consumed, written = stream.tell(), written + len(chunk)
                previous_excess, excess = excess, max(written - MAX_RATIO * consumed, 0)
                limit.add(excess - previous_excess, files.label(number))
                yield chunk
    except StokerError:
        raise
    except (OSError, EOFError, lzma.LZMAError, zstd.ZstdError) as error:
        raise DataError(
            f"{files.label(number)} is not a whole {codec} file ({error}). Copy it again, or pass "
            "compression= with the right codec, or None."
        ) from error
