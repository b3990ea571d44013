"""Reads, lists and writes objects on any service, and retries failed requests."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from stoker.errors import SourceNotFoundError, StorageError
from stoker.storage.remote import downloads
from stoker.storage.remote.buckets import path_in_bucket
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.failures import Attempts, RequestError
from stoker.storage.remote.interface import Reply, version_stamp
from stoker.storage.remote.protocol import AccessDenied, RemoteObject

# These services always serve ranges and answer HEAD correctly. Elsewhere HEAD is avoided: a signed
# web URL does not allow it, and Google's answer does not show that an object is served expanded.
_ALWAYS_RANGED = ("s3", "az")


async def stream(
    clients: Clients, target: RemoteObject, start: int, stop: int
) -> AsyncGenerator[bytes]:
    """Yields the bytes of a range. After a broken connection, it resumes where it stopped."""
    try:
        async with aclosing(_stream(clients, target, start, stop)) as pieces:
            async for piece in pieces:
                yield piece
    except StorageError as error:
        error.in_file(target.url)
        raise


async def _stream(
    clients: Clients, target: RemoteObject, start: int, stop: int
) -> AsyncGenerator[bytes]:
    attempts, address = Attempts(target.url, clients.settings.retries), target.address
    ranged = kind_of(address) in _ALWAYS_RANGED or not downloads.exists(target)
    while ranged and start < stop:
        async with attempts:
            try:
                async with clients.of(address).get(address, (start, stop)) as reply:
                    downloads.check_version(target, reply.size, reply.version)
                    if not (ranged := reply.partial and _has_size_and_version(reply)):
                        break
                    async for piece in reply.pieces:
                        if piece := piece[: stop - start]:
                            start, attempts.failures = start + len(piece), 0
                            yield piece
            except RequestError as failure:
                if failure.status in (404, 412, 416):  # The object is gone, replaced or shorter.
                    raise downloads.changed(target) from None
                raise
            if start < stop:
                raise RequestError("the reply ended early")
    if start < stop:
        async with aclosing(downloads.stream(clients, target, start, stop)) as pieces:
            async for piece in pieces:
                yield piece


def _has_size_and_version(reply: Reply) -> bool:
    return reply.size is not None and bool(reply.version)


async def stat(clients: Clients, url: str, address: str) -> RemoteObject | AccessDenied | None:
    """Returns an object's size and version, or None if it does not exist.

    `AccessDenied` is returned, not raised, because a service also denies access to a missing object
    if the user may not list its folder.
    """
    attempts = Attempts(url, clients.settings.retries)
    try:
        while True:
            async with attempts:
                size, version, *_ = await _request_metadata(clients, address)
                break
        if size is None or not version:
            return await downloads.measure(clients, url, address, version)
        return RemoteObject(url, size, version_stamp(address, version), address)
    except SourceNotFoundError:
        return None
    except AccessDenied as error:
        return error


async def _request_metadata(clients: Clients, address: str) -> Reply:
    if kind_of(address) in _ALWAYS_RANGED:
        async with clients.bucket(address).get(address, None, head=True) as reply:
            return reply
    try:
        async with clients.of(address).get(address, (0, 1)) as reply:
            return reply
    except RequestError as failure:
        if failure.status != 416:  # 416 means that the object is empty.
            raise
    async with clients.of(address).get(address, None) as reply:
        return reply


async def find(clients: Clients, url: str, address: str) -> RemoteObject | None:
    """Looks up an optional object. A denial counts as "missing" unless a listing shows it."""
    if not isinstance(result := await stat(clients, url, address), AccessDenied):
        return result
    if not result.lacks_permission or kind_of(url) == "hf":
        raise result
    if kind_of(url) == "http":
        return None
    try:
        listed = await list_folder(clients, url.rpartition("/")[0] + "/", url, url)
    except AccessDenied as error:
        if error.lacks_permission:
            return None
        raise
    if any(target.url == url for target in listed):
        raise result
    return None


async def list_folder(clients: Clients, folder: str, start: str, last: str) -> list[RemoteObject]:
    """Lists a folder's objects, at least from the prefix `start` to the prefix `last`."""
    if kind_of(folder) == "hf":
        return await clients.hub.list_folder(folder)
    attempts = Attempts(folder, clients.settings.retries, verb="listed")
    path = path_in_bucket(folder)
    root = folder.removesuffix(path)
    # A listing starts after its offset, so the offset is a valid path that sorts before `start`.
    before_start = start[len(folder) : -1].rstrip(".")
    objects: dict[str, RemoteObject] = {}
    latest_name, in_order = "", True
    while True:
        async with attempts:
            offset = (in_order and latest_name) or (before_start and path + before_start)
            async with aclosing(clients.bucket(folder).pages(path, offset)) as pages:
                async for page in pages:
                    for name, size, version in page:
                        url = root + name
                        objects[url] = RemoteObject(url, size, version_stamp(url, version), url)
                        # A folder marker is listed without its slash, so it can seem out of order.
                        if size:
                            latest_name, in_order = name, in_order and name > latest_name
                    if in_order:  # A retry resumes after this page, so it counts as progress.
                        attempts.failures = 0
                    if in_order and _is_past(root + latest_name, last):
                        break
            return list(objects.values())


def _is_past(url: str, last: str) -> bool:
    """Whether the URL follows the prefix `last` both by character and folder by folder.

    Servers list objects in one of these two orders.
    """
    head = url[: len(last)]
    return head > last and head.split("/") > last.split("/")


async def put(clients: Clients, url: str, file: str) -> None:
    attempts = Attempts(url, clients.settings.retries, verb="written")
    while True:
        async with attempts:
            return await clients.of(url).put(url, file)
