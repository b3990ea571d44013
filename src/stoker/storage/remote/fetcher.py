"""The process that makes all requests to remote services.

Each caller has a socket of its own, and closing that socket cancels its calls. The process exits
when its parent does.
"""

import asyncio
import os
import pickle
import resource
import socket
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import Any

from stoker.errors import StokerError, StorageError
from stoker.storage.remote import requests
from stoker.storage.remote.caching import (
    Span,
    cache_chunks,
    gather,
    limited,
    prefetch_chunks,
    read_slots,
)
from stoker.storage.remote.clients import Clients
from stoker.storage.remote.first_request import fetch_unlisted
from stoker.storage.remote.protocol import HEADER, AccessDenied, RemoteObject, frame


@lru_cache(64)
def _clients(options: bytes) -> Clients:
    return Clients(pickle.loads(options))


async def read_uncached(clients: Clients, spans: list[Span]) -> list[bytes]:
    """Downloads ranges of bytes without using the chunk cache."""

    async def read_span(target: RemoteObject, start: int, stop: int) -> bytes:
        return b"".join([piece async for piece in requests.stream(clients, target, start, stop)])

    return await gather(limited(read_slots, read_span, *span) for span in spans)


async def stat(
    clients: Clients, objects: list[tuple[str, str]]
) -> list[RemoteObject | AccessDenied | None]:
    return await gather(limited(read_slots, requests.stat, clients, *urls) for urls in objects)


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
        fetch_unlisted,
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
