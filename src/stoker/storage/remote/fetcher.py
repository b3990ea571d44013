"""The process that talks to the services. Each call arrives on a socket of its own.

A call is given up when its socket is closed, and the process ends when its parent does.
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
from stoker.storage.remote.chunk_cache import Claim, Keeper, NoRoom
from stoker.storage.remote.clients import Clients
from stoker.storage.remote.protocol import (
    CHUNK,
    HEADER,
    AccessDenied,
    Space,
    Target,
    chunk_name,
    frame,
)

T = TypeVar("T")
Span = tuple[Target, int, int]

# Reads that somebody waits for never queue behind those made ahead of time.
_REQUESTS = 64
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.003, 0.1
_wanted, _ahead = asyncio.Semaphore(_REQUESTS), asyncio.Semaphore(_REQUESTS)
_keeper = lru_cache(16)(Keeper)


@lru_cache(64)
def _clients(options: bytes) -> Clients:
    return Clients(pickle.loads(options))


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _limited(slots: asyncio.Semaphore, function: Any, *arguments: Any) -> Any:
    async with slots:
        return await function(*arguments)


def _size(target: Target, chunk: int) -> int:
    return min(CHUNK, target.size - chunk * CHUNK)


async def _fill(clients: Clients, keeper: Keeper, target: Target, chunks: range) -> str:
    """Downloads the chunks that nobody has or is fetching. Returns one that somebody is, if any."""
    claims: dict[int, Claim] = {}
    busy = ""
    try:
        with suppress(NoRoom):
            for chunk in chunks:
                name, size = chunk_name(target, chunk), _size(target, chunk)
                if keeper.touch(name, size):
                    continue
                if claim := keeper.claim(name, size):
                    claims[chunk] = claim
                else:
                    busy = name
        runs = groupby(enumerate(claims), lambda pair: pair[1] - pair[0])
        await _all(
            _download(clients, keeper, target, {chunk: claims[chunk] for _, chunk in run})
            for _, run in runs
        )
    except NoRoom:
        return ""
    finally:
        for claim in claims.values():
            claim.drop()
    return busy


async def _download(
    clients: Clients, keeper: Keeper, target: Target, claims: dict[int, Claim]
) -> None:
    position, stop = min(claims) * CHUNK, min((max(claims) + 1) * CHUNK, target.size)
    async with aclosing(requests.stream(clients, target, position, stop)) as pieces:
        async for piece in pieces:
            rest = memoryview(piece)
            while rest:
                chunk, offset = divmod(position, CHUNK)
                part, rest = rest[: CHUNK - offset], rest[CHUNK - offset :]
                position += len(part)
                with keeper.writing():
                    claims[chunk].write(part)
                    if offset + len(part) == _size(target, chunk):
                        claims[chunk].finish()


async def keep(clients: Clients, space: Space, spans: list[Span]) -> str | None:
    """Brings runs of chunks into the cache, as far as it has room; else says why it has none."""
    keeper = _keeper(space)

    async def keep_span(target: Target, first: int, stop: int) -> None:
        deadline = (
            time.monotonic() + 2 * clients.settings.timeout
        )  # Another writer may be suspended.
        chunks, pause = range(first, stop), _SHORTEST_PAUSE
        while busy := await _limited(_wanted, _fill, clients, keeper, target, chunks):
            if (claim := keeper.claims.get(busy)) and not claim.ended.is_set():
                await claim.ended.wait()
            elif time.monotonic() < deadline:
                await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
            else:
                return

    await _all(keep_span(*span) for span in spans)
    trouble, keeper.trouble = keeper.trouble, None
    return trouble


async def keep_ahead(clients: Clients, space: Space, spans: list[Span]) -> None:
    async def keep_span(target: Target, first: int, stop: int) -> None:
        with suppress(Exception):  # The read that needs these bytes will report it.
            await _limited(_ahead, _fill, clients, _keeper(space), target, range(first, stop))

    await _all(keep_span(*span) for span in spans)


async def get(clients: Clients, spans: list[Span]) -> list[bytes]:
    """Ranges of bytes, past the cache."""

    async def get_span(target: Target, start: int, stop: int) -> bytes:
        return b"".join([piece async for piece in requests.stream(clients, target, start, stop)])

    return await _all(_limited(_wanted, get_span, *span) for span in spans)


async def stat(
    clients: Clients, places: list[tuple[str, str]]
) -> list[Target | AccessDenied | None]:
    return await _all(_limited(_wanted, requests.stat, clients, *place) for place in places)


async def set_environment(clients: Clients, variables: dict[str, str]) -> None:
    """Credentials can be set after this process was started."""
    if variables != dict(os.environ):
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
        _clients.cache_clear()


_CALLS: dict[str, Any] = {
    call.__name__: call
    for call in (
        keep,
        keep_ahead,
        get,
        stat,
        set_environment,
        requests.find,
        requests.list_folder,
        requests.put,
    )
}


async def _answer(writer: asyncio.StreamWriter, name: str, options: bytes, *arguments: Any) -> None:
    try:
        result = await _CALLS[name](_clients(options), *arguments)
    except StokerError as error:
        result = error
    except OSError as error:
        result = StorageError(f"The cache cannot be used: {error.strerror}. Check STOKER_CACHE.")
    except Exception as error:
        result = _fault(error)
    if name != "keep_ahead":
        writer.write(frame(result))


def _fault(error: Exception) -> RuntimeError:
    """Reports a fault in the code. Its message is left out, because that can quote credentials."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return RuntimeError(
        f"Stoker's download process raised {type(error).__name__}. This is a fault in Stoker or "
        f"in a library, not in the data or the connection; please report it.\n{frames}"
    )


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    with suppress(ExceptionGroup):  # The caller has hung up.
        async with asyncio.TaskGroup() as calls:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                calls.create_task(_answer(writer, *pickle.loads(await reader.readexactly(size))))
    writer.close()


def main(descriptor: int) -> None:
    control, loop = socket.socket(fileno=descriptor), asyncio.new_event_loop()
    serving: set[asyncio.Task[None]] = set()
    with suppress(ValueError):  # Each chunk in flight holds a file open.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (8192 if hard < 0 else min(hard, 8192), hard))

    def accept() -> None:
        data, received, *_ = socket.recv_fds(control, 1, 1)
        if not data:
            os._exit(0)  # An orderly exit can crash on the client's threads.
        for one in received:
            serving.add(task := loop.create_task(_serve(socket.socket(fileno=one))))
            task.add_done_callback(serving.discard)

    loop.add_reader(control, accept)
    loop.run_forever()
