"""The fetcher's side of `unlisted.py`: downloads an object whose size and version are unknown."""

import asyncio
import os
import time
from contextlib import suppress

import numpy as np

from stoker.errors import SourceNotFoundError, StorageError
from stoker.storage.remote import caching, requests
from stoker.storage.remote.chunk_cache import CacheUnavailableError, ChunkCache
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.failures import Attempts, RequestError
from stoker.storage.remote.interface import version_stamp
from stoker.storage.remote.protocol import (
    CHUNK,
    NOTE,
    CacheConfig,
    RemoteObject,
    Unlisted,
    chunk_name,
    read_notes,
)

Version = tuple[int, int]  # An object's size, or -1 if it is missing, and its stamp.


async def fetch_unlisted(
    clients: Clients,
    config: CacheConfig,
    objects: list[Unlisted],
    since: int,
    size: int,
    is_ahead: bool,
) -> list[Version]:
    """Returns each object's version. One that is new to the cache gets `size` bytes cached."""
    cache = caching.chunk_cache(config)
    slots = caching.prefetch_slots if is_ahead else caching.read_slots

    async def attempt(wanted: Unlisted, may_wait: bool) -> Version | None:
        """Returns None if another task or process is making the request."""
        name = wanted.note.hex()
        note = read_notes(config.folder, np.frombuffer(wanted.note, ">i8")[None])
        old_size, old_stamp, noted_at = (int(column[0]) for column in note)
        if noted_at >= since:
            return old_size, old_stamp
        # The clock of the machine that opened the dataset may be ahead of this one.
        now, writer = max(time.time_ns(), since), None
        if noted_at:
            with suppress(OSError):
                os.unlink(f"{config.folder}/{name}")
        try:
            if (writer := cache.start_writing(name, NOTE.size)) is None and may_wait:
                return None
        except CacheUnavailableError:
            pass
        try:
            old = RemoteObject(wanted.url, old_size, old_stamp, wanted.address)
            is_cached = old_size > 0 and cache.touch(chunk_name(old, 0), min(old_size, CHUNK))
            if writer is None or is_cached:
                target = await requests.find(clients, wanted.url, wanted.address)
            else:
                target = await _download(clients, cache, wanted, size)
            version = (-1, 0) if target is None else (target.size, target.stamp)
            if writer is not None:
                with suppress(CacheUnavailableError), cache.convert_write_errors():
                    writer.write(memoryview(NOTE.pack(*version, now)))
                    writer.finish()
            return version
        finally:
            if writer is not None:
                writer.abort()

    async def fetch(wanted: Unlisted) -> Version:
        # Another process that is making the request may be suspended, so the wait is limited.
        deadline, pause = time.monotonic() + 2 * clients.settings.timeout, caching.MIN_POLL_SECONDS
        while not (
            version := await caching.limited(slots, attempt, wanted, time.monotonic() < deadline)
        ):
            if (writer := cache.writers.get(wanted.note.hex())) and not writer.ended.is_set():
                await writer.ended.wait()
            else:
                await asyncio.sleep(pause := min(1.5 * pause, caching.MAX_POLL_SECONDS))
        return version

    return await caching.gather(map(fetch, objects))


async def _download(
    clients: Clients, cache: ChunkCache, wanted: Unlisted, size: int
) -> RemoteObject | None:
    """Learns an object's version from the request for its first bytes, and caches those.

    After any trouble, the object is looked up in the ordinary way, and is downloaded when it is
    read. That code retries, and explains what has failed.
    """
    url, address, _ = wanted
    try:
        async with (
            Attempts(url, clients.settings.retries),
            clients.of(address).get(address, (0, size)) as reply,
        ):
            # A bucket that ignores the range may be expanding the object as it sends it.
            if reply.size and reply.version and (reply.partial or kind_of(address) == "http"):
                stamp = version_stamp(address, reply.version)
                target = RemoteObject(url, reply.size, stamp, address)
                chunks = range(-(-min(size, target.size) // CHUNK))
                with suppress(RequestError):
                    await caching.download_missing(clients, cache, target, chunks, reply.pieces)
                return target
    except SourceNotFoundError:
        return None
    except StorageError:
        pass
    return await requests.find(clients, url, address)
