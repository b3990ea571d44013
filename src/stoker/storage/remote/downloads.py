"""Cached copies of the objects that cannot be read in ranges.

The server of such an object cannot send a part of it, or gives no length or no version for it. In
the copy, each chunk is preceded by its CRC-32. A missing or damaged copy is downloaded again.
"""

import asyncio
import fcntl
import hashlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.errors import StorageError
from stoker.storage.cache import cache_root
from stoker.storage.ledger import COPIES_FOLDER, BudgetedFile, mark_used, pin
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.failures import Attempts, RequestError
from stoker.storage.remote.hub_urls import is_pinned
from stoker.storage.remote.interface import Reply, version_stamp
from stoker.storage.remote.protocol import CHUNK, RemoteObject, stamp_of

_CRC_BYTES = 4
_POLL_SECONDS = 0.02


def changed(target: RemoteObject) -> StorageError:
    """Returns the error for an object that has changed."""
    return StorageError(f"{target.url} has changed since it was indexed. Open the dataset again.")


def check_version(target: RemoteObject, size: int | None, version: str | None) -> None:
    """Raises if a reply's size or version shows that the object is no longer `target`."""
    has_version = version and not is_pinned(target.address)
    stamp = version_stamp(target.address, str(version)) if has_version else target.stamp
    if stamp != target.stamp or size not in (None, target.size):
        raise changed(target)


def _path_prefix(address: str) -> Path:
    return cache_root() / COPIES_FOLDER / f"download-v1-{stamp_of(address) % 2**64:016x}"


def _path(target: RemoteObject) -> Path:
    return Path(f"{_path_prefix(target.address)}-{target.stamp % 2**64:016x}-{target.size}")


def exists(target: RemoteObject) -> bool:
    """Whether the cache holds a copy of this version of the object."""
    return _path(target).exists()


async def measure(clients: Clients, url: str, address: str, version: str | None) -> RemoteObject:
    """Downloads an object to learn its size, and its version if the server gives none."""
    with await _lock(address):
        if version:
            stamp, prefix = version_stamp(address, version), _path_prefix(address)
            for path in prefix.parent.glob(f"{prefix.name}-{stamp % 2**64:016x}-*"):
                return RemoteObject(url, int(path.name.rpartition("-")[2]), stamp, address)
        copy, target = await _download(clients, url, address, None)
        copy.close()
        return target


async def stream(
    clients: Clients, target: RemoteObject, start: int, stop: int
) -> AsyncGenerator[bytes]:
    """Yields the bytes of a range from the copy, and downloads the object if necessary."""
    with ExitStack() as stack:
        copy = None
        for chunk in range(start // CHUNK, -(-stop // CHUNK)):
            if not (data := copy and _read_chunk(copy, target, chunk)):
                copy, data = await _open_valid_copy(clients, target, chunk)
                stack.enter_context(copy)
            yield data[max(start - chunk * CHUNK, 0) : stop - chunk * CHUNK]


async def _open_valid_copy(
    clients: Clients, target: RemoteObject, chunk: int
) -> tuple[BinaryIO, bytes]:
    """Returns an open copy in which this chunk is intact, and the chunk's data."""
    with await _lock(target.address):
        with suppress(FileNotFoundError):
            copy: BinaryIO = _path(target).open("rb")
            pin(copy)
            mark_used(copy.fileno())
            if data := _read_chunk(copy, target, chunk):
                return copy, data
            copy.close()
        copy, _ = await _download(clients, target.url, target.address, target)
    if data := _read_chunk(copy, target, chunk):
        return copy, data
    copy.close()
    raise StorageError(
        f"A file in {cache_root()} was damaged as soon as it was written. Set STOKER_CACHE to a "
        "folder on another disk."
    )


def _read_chunk(copy: BinaryIO, target: RemoteObject, chunk: int) -> bytes | None:
    """Returns a chunk's data, or None if it is damaged."""
    copy.seek(chunk * (_CRC_BYTES + CHUNK))
    crc, data = copy.read(_CRC_BYTES), copy.read(CHUNK)
    is_complete = len(data) == min(CHUNK, target.size - chunk * CHUNK)
    return data if is_complete and crc == _crc(data, chunk) else None


def _crc(data: bytes | bytearray, chunk: int) -> bytes:
    """Returns a chunk's CRC-32. It is seeded with the chunk's number, to detect moved data."""
    return zlib.crc32(data, chunk).to_bytes(_CRC_BYTES)


def _create(path: str, mode: str) -> BinaryIO:
    """Opens a file for writing, and makes its folder again if the cache has been cleared."""
    while True:
        with suppress(FileNotFoundError):
            return open(path, mode)  # type: ignore[return-value]
        Path(path).parent.mkdir(parents=True, exist_ok=True)


async def _lock(address: str) -> BinaryIO:
    """Locks an object against other downloads, until the returned file is closed."""
    with ExitStack() as stack:
        file = stack.enter_context(_create(f"{_path_prefix(address)}.lock", "ab"))
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.pop_all()
                return file
            await asyncio.sleep(_POLL_SECONDS)


async def _download(
    clients: Clients, url: str, address: str, expected: RemoteObject | None
) -> tuple[BinaryIO, RemoteObject]:
    """Returns a new copy, which stays readable while it is open even if the cache is cleared."""
    prefix = _path_prefix(address)
    temporary = Path(f"{prefix}.partial")
    attempts = Attempts(url, clients.settings.retries)
    while True:
        async with attempts:
            with ExitStack() as on_failure:
                copy = on_failure.enter_context(_create(str(temporary), "w+b"))
                pin(copy)
                on_failure.callback(temporary.unlink, missing_ok=True)
                async with clients.of(address).get(address, None) as reply:
                    if expected:
                        check_version(expected, reply.size, reply.version)
                    size, digest = await _write(reply, copy)
                version = reply.version or digest
                if expected:
                    _check_download(expected, size, version, reply)
                target = expected or RemoteObject(
                    url, size, version_stamp(address, version), address
                )
                for old_copy in prefix.parent.glob(f"{prefix.name}-*"):
                    old_copy.unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    temporary.replace(_path(target))
                on_failure.pop_all()
                return copy, target


def _check_download(expected: RemoteObject, size: int, version: str, reply: Reply) -> None:
    if kind_of(expected.url) == "gs" and reply.size is None and size != expected.size:
        raise StorageError(
            f"{expected.url} is stored with Content-Encoding: gzip, unlike the first file with "
            "its suffix, so its size was listed wrongly. Store these files in one way, or open "
            "the two kinds separately."
        )
    check_version(expected, size, version)


async def _write(reply: Reply, copy: BinaryIO) -> tuple[int, str]:
    """Writes the body to `copy`. Returns its size, and its hash if the reply has no version."""
    size, digest, out = 0, hashlib.sha256(), BudgetedFile(copy, 0, wait=False)
    async for data in _chunks(reply.pieces):
        out.writelines([_crc(data, size // CHUNK), data])
        size += len(data)
        if not reply.version:
            digest.update(data)
    if reply.size not in (None, size):
        raise RequestError("the reply ended early")
    out.finish()
    return size, digest.hexdigest()


async def _chunks(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
    """Regroups the pieces of a body into chunks."""
    pending = bytearray()
    async for piece in pieces:
        pending += piece
        while len(pending) >= CHUNK:
            yield pending[:CHUNK]
            del pending[:CHUNK]
    if pending:
        yield pending
