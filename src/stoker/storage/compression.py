"""A compressed file cannot seek, so it is expanded once into the cache. So is recoded text."""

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
from stoker.storage.copies import Copy, sound_copy
from stoker.storage.files import Files, digest
from stoker.storage.local import reading
from stoker.storage.mixed import remote_store_of, store_for
from stoker.storage.parallel import map_in_order
from stoker.storage.signatures import watch_of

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
_CHUNK = 1 << 20
# Files may expand to this many times their size, and together by this many bytes more.
MAX_RATIO = 1000
MAX_EXCESS = 256 << 20


def plain_name(name: str) -> str:
    """A file's lower-case name as it would be once expanded."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in SUFFIXES:
        return stem + suffix
    return stem + ".tar" if suffix == ".tgz" else stem


@dataclass(frozen=True, eq=False)
class _Expanded(Files):
    origin: Files = field(kw_only=True)
    compression: str | None = field(kw_only=True)
    encoding: str = field(kw_only=True)

    def label(self, number: int) -> str:
        return self.origin.label(number)

    def take(self, numbers: Iterable[int]) -> Files:
        return expand(self.origin.take(numbers), self.compression, self.encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine has another cache.
        return expand, (self.origin, self.compression, self.encoding)


def expand(files: Files, compression: str | None = "infer", encoding: str = "utf-8") -> Files:
    """The same files in the same order, with cached plain copies in place of compressed ones.

    "infer" goes by each file's suffix. Text in another `encoding` is copied as UTF-8.
    """
    check_choice("compression", compression, ["infer", None, *dict.fromkeys(SUFFIXES.values())])
    recode = _needs_recoding(encoding)
    methods = [
        SUFFIXES.get(os.path.splitext(name)[1].lower()) if compression == "infer" else compression
        for name in files.each_name()
    ]
    if not (recode or any(methods)):
        return files
    copied = np.array([bool(codec or recode) for codec in methods])
    paths, sizes, stamps, excess = [], files.sizes.copy(), files.stamps.copy(), _Excess()
    signatures = np.zeros_like(sizes)
    with progress("Expanding", int(sizes[copied].sum())) as bar, closing(excess):

        def copy_of(number: int) -> Copy | None:
            if not copied[number]:
                return None
            return _plain_copy(files.take([number]), methods[number], recode, excess, bar.update)

        for number, copy in enumerate(map_in_order(files, copy_of)):
            if copy:
                # With its checksum as its stamp, a copy that is written again keeps its indexes.
                sizes[number], stamps[number] = copy.size, copy.checksum
                signatures[number] = copy.signature
            paths.append(os.fsencode(copy.path if copy else files.path(number)))

    def restore(number: int) -> int:
        copy = _plain_copy(files.take([number]), methods[number], recode, _Excess(), bool)
        BLOCK_CACHE.forget()  # Some may view the damaged copy.
        return copy.signature if copy.checksum == stamps[number] else 0

    how: dict[str, Any] = {"origin": files, "compression": compression, "encoding": encoding}
    plain = _Expanded(files.store, b"", Blobs.of(paths), sizes, stamps, **how)
    plain = replace(plain, store=store_for(plain, remote_store_of(files.store)))
    watch = watch_of(plain)
    watch.signatures, watch.copies, watch.restore = signatures, copied, restore
    return plain


class _Excess:
    """Counts the bytes by which files that are expanded together go past `MAX_RATIO`."""

    def __init__(self) -> None:
        self._lock, self._total = threading.Lock(), 0
        self.copies: list[Path] = []  # The finished copies that are past it.

    def close(self) -> None:
        """A refusal leaves none of those behind."""
        for path in self.copies if self._total > MAX_EXCESS else ():
            path.unlink(missing_ok=True)

    def add(self, count: int, label: str) -> None:
        with self._lock:
            self._total += count
            if count > 0 and self._total > MAX_EXCESS:
                raise DataError(
                    f"{label} is past the limit for compressed files, which may expand to "
                    f"{MAX_RATIO:,} times their size plus {MAX_EXCESS >> 20} MiB. If you trust "
                    "it, expand it yourself and open the result."
                )


def _needs_recoding(encoding: str) -> str | None:
    """The encoding's standard name, unless it is UTF-8."""
    try:
        "".encode(encoding)  # Refuses codecs that are not for text.
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise OptionError(
            f'encoding={encoding!r} is not known. Try "cp1252" or "utf-16".'
        ) from None
    return None if name in ("utf-8", "utf-8-sig") else name


def decompress(stream: BinaryIO, codec: str) -> BinaryIO:
    """A reader of the expanded bytes. Joined members are read through; a cut one raises."""
    if codec == "xz":
        return lzma.open(stream)  # type: ignore[return-value]
    if codec == "zstd":
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long` needs the largest.
        return cast("BinaryIO", zstd.ZstdFile(stream, options={window: window.bounds()[1]}))
    import pyarrow as pa

    # Arrow's gzip reader takes zlib streams too.
    return pa.CompressedInputStream(stream, {"zlib": "gzip", "bzip2": "bz2"}.get(codec, codec))


def _plain_copy(
    file: Files,
    codec: str | None,
    recode: str | None,
    excess: _Excess,
    advance: Callable[[int], object],
) -> Copy:
    def write(copy: BinaryIO) -> None:
        chunks = _chunks(file, codec, excess, advance)
        copy.writelines(_as_utf8(chunks, recode, file.label(0)) if recode else chunks)

    path = file.path(0)
    place = digest(os.fsencode(path), f"{codec} {recode}".encode())
    copy = sound_copy(place, file.version_digest(), write, path if path[0] == "/" else None)
    if copy.size > MAX_RATIO * file.sizes[0]:
        excess.copies.append(copy.path)
    return copy


def _as_utf8(chunks: Iterator[bytes], encoding: str, label: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise DataError(f"{label} is not {encoding} text ({error}). Pass its encoding=.") from None


def _chunks(
    file: Files, codec: str | None, excess: _Excess, advance: Callable[[int], object]
) -> Iterator[bytes]:
    if codec == "zstd" and not file.sizes[0]:
        return  # Writers leave an empty file for a part without rows.
    done = written = beyond = 0
    try:
        with (
            reading(file, 0),
            file.open(0) as stream,
            decompress(stream, codec) if codec else nullcontext(stream) as plain,
        ):
            while chunk := plain.read(_CHUNK):
                check_stopped()
                advance(stream.tell() - done)
                done, written = stream.tell(), written + len(chunk)
                before, beyond = beyond, max(written - MAX_RATIO * done, 0)
                excess.add(beyond - before, file.label(0))
                yield chunk
    except StokerError:
        raise
    except (OSError, EOFError, lzma.LZMAError, zstd.ZstdError) as error:
        raise DataError(
            f"{file.label(0)} is not a whole {codec} file ({error}). Copy it again, or pass "
            "compression= with the right method, or None."
        ) from error
