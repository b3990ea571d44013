"""Streams that cannot seek (compressed files, pipes) are expanded once into the cache."""

from __future__ import annotations

import codecs
import hashlib
import lzma
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from stoker.columns import Blobs
from stoker.errors import DataError, OptionError, StokerError, check_choice
from stoker.runtime import check_stopped
from stoker.storage.cache import cache_root, expanded, locked, progress, writing
from stoker.storage.files import Files, digest
from stoker.storage.local import reading
from stoker.storage.mixed import far_store, store_for
from stoker.storage.parallel import in_order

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

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine has another cache.
        return expand, (self.origin, self.compression, self.encoding)


def expand(files: Files, compression: str | None = "infer", encoding: str = "utf-8") -> Files:
    """The same files in the same order, with cached plain copies in place of compressed ones.

    "infer" goes by each file's suffix. Choose among files before this call, not after it.
    Text in another `encoding` is copied as UTF-8.
    """
    check_choice("compression", compression, ["infer", None, *dict.fromkeys(SUFFIXES.values())])
    recode = _needs_recoding(encoding)
    methods = [
        SUFFIXES.get(os.path.splitext(name)[1].lower()) if compression == "infer" else compression
        for name in files.each_name()
    ]
    if not (recode or any(methods)):
        return files
    paths, sizes, stamps = [], files.sizes.copy(), files.stamps.copy()
    total = sum(int(size) for size, codec in zip(sizes, methods, strict=True) if codec or recode)
    with progress("Expanding", total) as bar:

        def plain_path(number: int) -> str:
            if methods[number] or recode:
                return str(_plain_copy(files.take([number]), methods[number], recode, bar.update))
            return files.path(number)

        for number, path in enumerate(in_order(files, plain_path)):
            if methods[number] or recode:
                status = os.stat(path)
                sizes[number], stamps[number] = status.st_size, status.st_mtime_ns
            paths.append(os.fsencode(path))
    how: dict[str, Any] = {"origin": files, "compression": compression, "encoding": encoding}
    expanded = _Expanded(files.store, b"", Blobs.of(paths), sizes, stamps, **how)
    return replace(expanded, store=store_for(expanded, far_store(files.store)))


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
    import pyarrow as pa

    # Arrow's gzip reader takes zlib streams too.
    return pa.CompressedInputStream(stream, {"zlib": "gzip", "bzip2": "bz2"}.get(codec, codec))


def _plain_copy(
    file: Files, codec: str | None, recode: str | None, advance: Callable[[int], object]
) -> Path:
    def write(copy: BinaryIO) -> None:
        chunks = _chunks(file, codec, advance)
        copy.writelines(_as_utf8(chunks, recode, file.label(0)) if recode else chunks)

    place = digest(os.fsencode(file.path(0)), f"{codec} {recode}".encode())
    return expanded(place, file.version_digest(), write)


def _as_utf8(chunks: Iterator[bytes], encoding: str, label: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise DataError(f"{label} is not {encoding} text ({error}). Pass its encoding=.") from None


def _chunks(file: Files, codec: str | None, advance: Callable[[int], object]) -> Iterator[bytes]:
    done = 0
    try:
        with (
            reading(file, 0),
            file.open(0) as stream,
            decompress(stream, codec) if codec else nullcontext(stream) as plain,
        ):
            while chunk := plain.read(_CHUNK):
                check_stopped()
                advance(stream.tell() - done)
                done = stream.tell()
                yield chunk
    except StokerError:
        raise
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise DataError(
            f"{file.label(0)} is not a whole {codec} file ({error}). Copy it again, or pass "
            "compression= with the right method, or None."
        ) from error


def spool(pipe: str) -> str:
    """Reads a pipe to its end, into a cache file that is named after its content and the pipe."""
    folder = cache_root() / "expanded"
    hasher = hashlib.blake2b(digest_size=16)
    with (
        open(pipe, "rb") as stream,
        writing(folder / "pipe"),
        tempfile.NamedTemporaryFile(dir=folder, suffix=".partial") as copy,
        progress(f"Reading {pipe}", None) as bar,
    ):
        while chunk := stream.read(_CHUNK):
            hasher.update(chunk)
            bar.update(copy.write(chunk))
        copy.flush()
        path = folder / f"{hasher.hexdigest()}-{os.path.basename(pipe)}"
        with locked(path):
            if not path.exists():
                os.link(copy.name, path)
    return str(path)
