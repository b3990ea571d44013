"""The fetcher's downloads of chunks into the cache, and its limits on requests."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import aclosing, suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

from stoker.storage.remote import requests
from stoker.storage.remote.chunk_cache import CacheUnavailableError, ChunkCache, ChunkWriter
from stoker.storage.remote.clients import Clients
from stoker.storage.remote.protocol import CHUNK, CacheConfig, RemoteObject, chunk_name

T = TypeVar("T")
# An object, with the start and the end of a range of its chunks or bytes.
Span = tuple[RemoteObject, int, int]

_MAX_REQUESTS = 64
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.003, 0.1
# The limits are separate, so that a read which a caller waits for never queues behind prefetching.
read_slots, prefetch_slots = asyncio.Semaphore(_MAX_REQUESTS), asyncio.Semaphore(_MAX_REQUESTS)
chunk_cache = lru_cache(16)(ChunkCache)


async def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but cancels the other calls when one fails."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def limited(slots: asyncio.Semaphore, function: Any, *arguments: Any) -> Any:
    """Awaits `function(*arguments)` while it holds one of the slots."""
    async with slots:
        return await function(*arguments)


def _chunk_size(target: RemoteObject, chunk: int) -> int:
    return min(CHUNK, target.size - chunk * CHUNK)


async def download_missing(
    clients: Clients,
    cache: ChunkCache,
    target: RemoteObject,
    chunks: range,
    body: AsyncIterator[bytes] | None = None,
) -> str:
    """Downloads the chunks that are neither cached nor being downloaded.

    `body` is a reply that has begun, and starts at the first chunk. Returns the name of a chunk
    that another task or process is downloading, or an empty string.
    """
    writers: dict[int, ChunkWriter] = {}
    busy_chunk = ""
    try:
        with suppress(CacheUnavailableError):
            for chunk in chunks:
                name, size = chunk_name(target, chunk), _chunk_size(target, chunk)
                if cache.touch(name, size):
                    continue
                if writer := cache.start_writing(name, size):
                    writers[chunk] = writer
                else:
                    busy_chunk = name
        if body is not None and len(writers) == len(chunks):
            await _write(cache, target, writers, body)
            return busy_chunk
        # Within a run of consecutive chunks, the number minus the position is constant.
        runs = groupby(enumerate(writers), lambda pair: pair[1] - pair[0])
        await gather(
            _download(clients, cache, target, {chunk: writers[chunk] for _, chunk in run})
            for _, run in runs
        )
    except CacheUnavailableError:
        return ""
    finally:
        for writer in writers.values():
            writer.abort()
    return busy_chunk


async def _download(
    clients: Clients, cache: ChunkCache, target: RemoteObject, writers: dict[int, ChunkWriter]
) -> None:
    """Downloads consecutive chunks in one request."""
    start, stop = min(writers) * CHUNK, min((max(writers) + 1) * CHUNK, target.size)
    async with aclosing(requests.stream(clients, target, start, stop)) as pieces:
        await _write(cache, target, writers, pieces)


async def _write(
    cache: ChunkCache,
    target: RemoteObject,
    writers: dict[int, ChunkWriter],
    pieces: AsyncIterator[bytes],
) -> None:
    """Writes consecutive chunks from the pieces of a body, which may go on past them."""
    position, stop = min(writers) * CHUNK, min((max(writers) + 1) * CHUNK, target.size)
    async for piece in pieces:
        remaining = memoryview(piece)[: stop - position]
        while remaining:
            chunk, offset = divmod(position, CHUNK)
            part, remaining = remaining[: CHUNK - offset], remaining[CHUNK - offset :]
            position += len(part)
            with cache.convert_write_errors():
                writers[chunk].write(part)
                if offset + len(part) == _chunk_size(target, chunk):
                    writers[chunk].finish()
        if position == stop < target.size:
            return


async def cache_chunks(clients: Clients, config: CacheConfig, spans: list[Span]) -> str | None:
    """Downloads ranges of chunks into the cache, as far as it has room.

    Returns the reason if a write to the cache has failed.
    """
    cache = chunk_cache(config)

    async def cache_span(target: RemoteObject, first: int, stop: int) -> None:
        # Another process that is writing a chunk may be suspended, so the wait is limited.
        deadline = time.monotonic() + 2 * clients.settings.timeout
        chunks, pause = range(first, stop), MIN_POLL_SECONDS
        while busy_chunk := await limited(
            read_slots, download_missing, clients, cache, target, chunks
        ):
            if (writer := cache.writers.get(busy_chunk)) and not writer.ended.is_set():
                await writer.ended.wait()
            elif time.monotonic() < deadline:
                await asyncio.sleep(pause := min(1.5 * pause, MAX_POLL_SECONDS))
            else:
                return

    await gather(cache_span(*span) for span in spans)
    write_error, cache.write_error = cache.write_error, None
    return write_error


async def prefetch_chunks(clients: Clients, config: CacheConfig, spans: list[Span]) -> None:
    """Like `cache_chunks`, but ignores errors, waits for no other writer, and sends no reply."""

    async def cache_span(target: RemoteObject, first: int, stop: int) -> None:
        with suppress(Exception):  # The read that needs these bytes will report the error.
            cache, chunks = chunk_cache(config), range(first, stop)
            await limited(prefetch_slots, download_missing, clients, cache, target, chunks)

    await gather(cache_span(*span) for span in spans)
