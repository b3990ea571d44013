"""Streams that cannot seek (compressed files, pipes) are expanded once into the cache."""

from __future__ import annotations

import hashlib
import lzma
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from stoker.columns import Blobs
from stoker.errors import DataError, StokerError, check_choice
from stoker.runtime import check_stopped
from stoker.storage.cache import cache_root, locked, progress, replacing, writing
from stoker.storage.files import Files, digest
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

    def label(self, number: int) -> str:
        return self.origin.label(number)

    def __reduce__(self) -> tuple[Any, ...]:
        return expand, (self.origin, self.compression)  # Another machine has another cache.


def expand(files: Files, compression: str | None = "infer") -> Files:
    """The same files in the same order, with cached plain copies in place of compressed ones.

    "infer" goes by each file's suffix. Choose among files before this call, not after it.
    """
    check_choice("compression", compression, ["infer", None, *dict.fromkeys(SUFFIXES.values())])
    codecs = [
        SUFFIXES.get(os.path.splitext(name)[1].lower()) if compression == "infer" else compression
        for name in files.each_name()
    ]
    if not any(codecs):
        return files
    paths, sizes, stamps = [], files.sizes.copy(), files.stamps.copy()
    total = sum(int(size) for size, codec in zip(sizes, codecs, strict=True) if codec)
    with progress("Expanding", total) as bar:

        def plain_path(number: int) -> str:
            if codec := codecs[number]:
                return str(_plain_copy(files.take([number]), codec, bar.update))
            return files.path(number)

        for number, path in enumerate(in_order(files, plain_path)):
            if codecs[number]:
                status = os.stat(path)
                sizes[number], stamps[number] = status.st_size, status.st_mtime_ns
            paths.append(os.fsencode(path))
    expanded = _Expanded(
        files.store, b"", Blobs.of(paths), sizes, stamps, origin=files, compression=compression
    )
    return replace(expanded, store=store_for(expanded, far_store(files.store)))


def decompress(stream: BinaryIO, codec: str) -> BinaryIO:
    """A reader of the expanded bytes. Joined members are read through; a cut one raises."""
    if codec == "xz":
        return lzma.open(stream)  # type: ignore[return-value]
    import pyarrow as pa

    # Arrow's gzip reader takes zlib streams too.
    return pa.CompressedInputStream(stream, {"zlib": "gzip", "bzip2": "bz2"}.get(codec, codec))


def _plain_copy(file: Files, codec: str, advance: Callable[[int], object]) -> Path:
    place = digest(os.fsencode(file.path(0)), codec.encode())
    path = cache_root() / "expanded" / f"{place}-{file.version_digest()}"
    if not path.exists():
        with locked(path):
            if not path.exists():
                for stale in path.parent.glob(f"{place}-" + "?" * 32):
                    stale.unlink(missing_ok=True)
                with replacing(path) as copy:
                    copy.writelines(_chunks(file, codec, advance))
    return path


def _chunks(file: Files, codec: str, advance: Callable[[int], object]) -> Iterator[bytes]:
    done = 0
    try:
        with file.open(0) as stream, decompress(stream, codec) as plain:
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
