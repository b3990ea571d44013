"""The process that makes all requests to remote services.

Each caller has a socket of its own, and closing that socket cancels its calls. The process exits
when its parent does.
"""

import asyncio
import os
import pickle
import resource
import socket
import time
import traceback
from collections.abc import Awaitable, Iterable
from contextlib import aclosing, suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

from stoker.errors import StokerError, StorageError
from stoker.storage.remote import requests
from stoker.storage.remote.chunk_cache import CacheUnavailableError, ChunkCache, ChunkWriter
from stoker.storage.remote.clients import Clients
from stoker.storage.remote.protocol import (
    CHUNK,
    HEADER,
    AccessDenied,
    CacheConfig,
    RemoteObject,
    chunk_name,
    frame,
)

T = TypeVar("T")
# An object, with the start and the end of a range of its chunks or bytes.
Span = tuple[RemoteObject, int, int]

_MAX_REQUESTS = 64
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.003, 0.1
# The limits are separate, so that a read which a caller waits for never queues behind prefetching.
_read_slots, _prefetch_slots = asyncio.Semaphore(_MAX_REQUESTS), asyncio.Semaphore(_MAX_REQUESTS)
_chunk_cache = lru_cache(16)(ChunkCache)


@lru_cache(64)
def _clients(options: bytes) -> Clients:
    return Clients(pickle.loads(options))


async def _gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but cancels the other calls when one fails."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _limited(slots: asyncio.Semaphore, function: Any, *arguments: Any) -> Any:
    """Awaits `function(*arguments)` while it holds one of the slots."""
    async with slots:
        return await function(*arguments)


def _chunk_size(target: RemoteObject, chunk: int) -> int:
    return min(CHUNK, target.size - chunk * CHUNK)


async def _download_missing(
    clients: Clients, cache: ChunkCache, target: RemoteObject, chunks: range
) -> str:
    """Downloads the chunks that are neither cached nor being downloaded.

    Returns the name of a chunk that another task or process is downloading, or an empty string.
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
        # Within a run of consecutive chunks, the number minus the position is constant.
        runs = groupby(enumerate(writers), lambda pair: pair[1] - pair[0])
        await _gather(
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
    position, stop = min(writers) * CHUNK, min((max(writers) + 1) * CHUNK, target.size)
    async with aclosing(requests.stream(clients, target, position, stop)) as pieces:
        async for piece in pieces:
            remaining = memoryview(piece)
            while remaining:
                chunk, offset = divmod(position, CHUNK)
                part, remaining = remaining[: CHUNK - offset], remaining[CHUNK - offset :]
                position += len(part)
                with cache.convert_write_errors():
                    writers[chunk].write(part)
                    if offset + len(part) == _chunk_size(target, chunk):
                        writers[chunk].finish()


async def cache_chunks(clients: Clients, config: CacheConfig, spans: list[Span]) -> str | None:
    """Downloads ranges of chunks into the cache, as far as it has room.

    Returns the reason if a write to the cache has failed.
    """
    cache = _chunk_cache(config)

    async def cache_span(target: RemoteObject, first: int, stop: int) -> None:
        # Another process that is writing a chunk may be suspended, so the wait is limited.
        deadline = time.monotonic() + 2 * clients.settings.timeout
        chunks, pause = range(first, stop), _MIN_POLL_SECONDS
        while busy_chunk := await _limited(
            _read_slots, _download_missing, clients, cache, target, chunks
        ):
            if (writer := cache.writers.get(busy_chunk)) and not writer.ended.is_set():
                await writer.ended.wait()
            elif time.monotonic() < deadline:
                await asyncio.sleep(pause := min(1.5 * pause, _MAX_POLL_SECONDS))
            else:
                return

    await _gather(cache_span(*span) for span in spans)
    write_error, cache.write_error = cache.write_error, None
    return write_error


async def prefetch_chunks(clients: Clients, config: CacheConfig, spans: list[Span]) -> None:
    """Like `cache_chunks`, but ignores errors, waits for no other writer, and sends no reply."""

    async def cache_span(target: RemoteObject, first: int, stop: int) -> None:
        with suppress(Exception):  # The read that needs these bytes will report the error.
            cache, chunks = _chunk_cache(config), range(first, stop)
            await _limited(_prefetch_slots, _download_missing, clients, cache, target, chunks)

    await _gather(cache_span(*span) for span in spans)


async def read_uncached(clients: Clients, spans: list[Span]) -> list[bytes]:
    """Downloads ranges of bytes without using the chunk cache."""

    async def read_span(target: RemoteObject, start: int, stop: int) -> bytes:
        return b"".join([piece async for piece in requests.stream(clients, target, start, stop)])

    return await _gather(_limited(_read_slots, read_span, *span) for span in spans)


async def stat(
    clients: Clients, objects: list[tuple[str, str]]
) -> list[RemoteObject | AccessDenied | None]:
    return await _gather(_limited(_read_slots, requests.stat, clients, *urls) for urls in objects)


async def set_environment(clients: Clients, variables: dict[str, str]) -> None:
    """Copies the parent's environment, where credentials may have been set since the start."""
    if variables != dict(os.environ):
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
        _clients.cache_clear()


_CALLS: dict[str, Any] = {
    call.__name__: call
    for call in (
        cache_chunks,
        prefetch_chunks,
        read_uncached,
        stat,
        set_environment,
        requests.find,
        requests.list_folder,
        requests.put,
    )
}


async def _answer(stream: asyncio.StreamWriter, name: str, options: bytes, *arguments: Any) -> None:
    try:
        result = await _CALLS[name](_clients(options), *arguments)
    except StokerError as error:
        result = error
    except OSError as error:
        result = StorageError(f"The cache cannot be used: {error.strerror}. Check STOKER_CACHE.")
    except Exception as error:
        result = _internal_error(error)
    if name != "prefetch_chunks":
        stream.write(frame(result))


def _internal_error(error: Exception) -> RuntimeError:
    """Reports a bug. The original message is left out, because it can quote credentials."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return RuntimeError(
        f"Stoker's download process raised {type(error).__name__}. This is a bug in Stoker or "
        f"in a library, not in the data or the connection; please report it.\n{frames}"
    )


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    with suppress(ExceptionGroup):  # The caller has closed the socket.
        async with asyncio.TaskGroup() as calls:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                calls.create_task(_answer(writer, *pickle.loads(await reader.readexactly(size))))
    writer.close()


def main(descriptor: int) -> None:
    control, loop = socket.socket(fileno=descriptor), asyncio.new_event_loop()
    serving: set[asyncio.Task[None]] = set()
    # Each chunk in flight holds a file open, so the limit on open files is raised.
    with suppress(ValueError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (8192 if hard_limit < 0 else min(hard_limit, 8192), hard_limit)
        )

    def accept() -> None:
        data, received, *_ = socket.recv_fds(control, 1, 1)
        if not data:
            os._exit(0)  # A normal exit can crash because of obstore's threads.
        for received_descriptor in received:
            serving.add(task := loop.create_task(_serve(socket.socket(fileno=received_descriptor))))
            task.add_done_callback(serving.discard)

    loop.add_reader(control, accept)
    loop.run_forever()
