"""Checked copies of the objects that cannot be read in ranges.

Such an object's server sends it only whole, or gives no length or no version for it. The copy holds
each chunk behind its CRC-32, and is downloaded again if it is missing or damaged.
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
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.failures import Attempts, Failure
from stoker.storage.remote.hub_urls import is_pinned
from stoker.storage.remote.interface import Reply, version_stamp
from stoker.storage.remote.protocol import CHUNK, Target, stamp_of

_CRC = 4
_POLL_SECONDS = 0.02


def changed(target: Target) -> StorageError:
    return StorageError(f"{target.url} has changed since it was indexed. Open the dataset again.")


def check_version(target: Target, size: int | None, version: str | None) -> None:
    """Raises if what is known about the object shows that it is not `target`."""
    versioned = version and not is_pinned(target.address)
    stamp = version_stamp(target.address, str(version)) if versioned else target.stamp
    if stamp != target.stamp or size not in (None, target.size):
        raise changed(target)


def _stem(address: str) -> Path:
    return cache_root() / "expanded" / f"download-v1-{stamp_of(address) % 2**64:016x}"


def _path(target: Target) -> Path:
    return Path(f"{_stem(target.address)}-{target.stamp % 2**64:016x}-{target.size}")


def exists(target: Target) -> bool:
    return _path(target).exists()


async def measure(clients: Clients, url: str, address: str, version: str | None) -> Target:
    """Finds the size of an object, and its version if the server names none, from its content."""
    with await _lock(address):
        if version:
            stamp, stem = version_stamp(address, version), _stem(address)
            for path in stem.parent.glob(f"{stem.name}-{stamp % 2**64:016x}-*"):
                return Target(url, int(path.name.rpartition("-")[2]), stamp, address)
        copy, target = await _download(clients, url, address, None)
        copy.close()
        return target


async def stream(clients: Clients, target: Target, start: int, stop: int) -> AsyncGenerator[bytes]:
    with ExitStack() as stack:
        copy = None
        for chunk in range(start // CHUNK, -(-stop // CHUNK)):
            if not (data := copy and _read(copy, target, chunk)):
                copy, data = await _sound_copy(clients, target, chunk)
                stack.enter_context(copy)
            yield data[max(start - chunk * CHUNK, 0) : stop - chunk * CHUNK]


async def _sound_copy(clients: Clients, target: Target, chunk: int) -> tuple[BinaryIO, bytes]:
    """An open copy in which this chunk is sound, and the chunk."""
    with await _lock(target.address):
        with suppress(FileNotFoundError):
            copy: BinaryIO = _path(target).open("rb")
            if data := _read(copy, target, chunk):
                return copy, data
            copy.close()
        copy, _ = await _download(clients, target.url, target.address, target)
    if data := _read(copy, target, chunk):
        return copy, data
    copy.close()
    raise StorageError(f"The disk of {cache_root()} damages files. Set STOKER_CACHE to another.")


def _read(copy: BinaryIO, target: Target, chunk: int) -> bytes | None:
    copy.seek(chunk * (_CRC + CHUNK))
    crc, data = copy.read(_CRC), copy.read(CHUNK)
    whole = len(data) == min(CHUNK, target.size - chunk * CHUNK)
    return data if whole and crc == _crc(data, chunk) else None


def _crc(data: bytes | bytearray, chunk: int) -> bytes:
    return zlib.crc32(data, chunk).to_bytes(_CRC)


def _create(path: str, mode: str) -> BinaryIO:
    """Opens a file for writing, in a folder that can be removed at any time."""
    while True:
        with suppress(FileNotFoundError):
            return open(path, mode)  # type: ignore[return-value]
        Path(path).parent.mkdir(parents=True, exist_ok=True)


async def _lock(address: str) -> BinaryIO:
    """The sole right to download an object, until the file is closed."""
    with ExitStack() as stack:
        file = stack.enter_context(_create(f"{_stem(address)}.lock", "ab"))
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.pop_all()
                return file
            await asyncio.sleep(_POLL_SECONDS)


async def _download(
    clients: Clients, url: str, address: str, expected: Target | None
) -> tuple[BinaryIO, Target]:
    """A new copy, which stays readable while it is open even if the cache is cleared."""
    stem = _stem(address)
    temporary = Path(f"{stem}.partial")
    attempts = Attempts(url, clients.settings.retries)
    while True:
        async with attempts:
            with ExitStack() as on_failure:
                copy = on_failure.enter_context(_create(str(temporary), "w+b"))
                on_failure.callback(temporary.unlink, missing_ok=True)
                async with clients.of(address).get(address, None) as reply:
                    if expected:
                        check_version(expected, reply.size, reply.version)
                    size, digest = await _write(reply, copy)
                version = reply.version or digest
                if expected:
                    _check_download(expected, size, version, reply)
                target = expected or Target(url, size, version_stamp(address, version), address)
                for old in stem.parent.glob(f"{stem.name}-*"):
                    old.unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    temporary.replace(_path(target))
                on_failure.pop_all()
                return copy, target


def _check_download(expected: Target, size: int, version: str, reply: Reply) -> None:
    if kind_of(expected.url) == "gs" and reply.size is None and size != expected.size:
        raise StorageError(
            f"{expected.url} is stored with Content-Encoding: gzip, unlike the first file with "
            "its suffix, so its size was listed wrongly. Store these files in one way, or open "
            "the two kinds apart."
        )
    check_version(expected, size, version)


async def _write(reply: Reply, copy: BinaryIO) -> tuple[int, str]:
    """Returns the size and a digest of the content."""
    size, digest = 0, hashlib.sha256()
    async for data in _chunks(reply.pieces):
        copy.writelines([_crc(data, size // CHUNK), data])
        size += len(data)
        if not reply.version:
            digest.update(data)
    if reply.size not in (None, size):
        raise Failure("the reply ended early")
    copy.flush()
    return size, digest.hexdigest()


async def _chunks(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
    rest = bytearray()
    async for piece in pieces:
        rest += piece
        while len(rest) >= CHUNK:
            yield rest[:CHUNK]
            del rest[:CHUNK]
    if rest:
        yield rest
