"""Reading, listing and writing objects on any service, with failed requests repeated."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from stoker.errors import SourceNotFoundError
from stoker.storage.remote import downloads
from stoker.storage.remote.buckets import path_in_bucket
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.failures import Attempts, Failure
from stoker.storage.remote.interface import Reply, version_stamp
from stoker.storage.remote.protocol import AccessDenied, Target

# A web server's signed URL allows no HEAD request, and Google's answer to one hides transcoding.
_ALWAYS_RANGED = ("s3", "az")


async def stream(clients: Clients, target: Target, start: int, stop: int) -> AsyncGenerator[bytes]:
    """The bytes of a range. After a broken connection it goes on from the last piece."""
    attempts, address = Attempts(target.url, clients.settings.retries), target.address
    ranged = kind_of(address) in _ALWAYS_RANGED or not downloads.exists(target)
    while ranged and start < stop:
        async with attempts:
            try:
                async with clients.of(address).get(address, (start, stop)) as reply:
                    downloads.check_version(target, reply.size, reply.version)
                    if not (ranged := reply.partial and _is_described(reply)):
                        break
                    async for piece in reply.pieces:
                        if piece := piece[: stop - start]:
                            start, attempts.failures = start + len(piece), 0
                            yield piece
            except Failure as failure:
                if failure.status in (404, 412, 416):  # It is gone, replaced or shorter.
                    raise downloads.changed(target) from None
                raise
            if start < stop:
                raise Failure("the reply ended early")
    if start < stop:
        async with aclosing(downloads.stream(clients, target, start, stop)) as pieces:
            async for piece in pieces:
                yield piece


def _is_described(reply: Reply) -> bool:
    return reply.size is not None and bool(reply.version)


async def stat(clients: Clients, url: str, address: str) -> Target | AccessDenied | None:
    """One object. A service also denies access to a missing one if the user may not list it."""
    attempts = Attempts(url, clients.settings.retries)
    try:
        while True:
            async with attempts:
                size, version, *_ = await _describe(clients, address)
                break
        if size is None or not version:
            return await downloads.measure(clients, url, address, version)
        return Target(url, size, version_stamp(address, version), address)
    except SourceNotFoundError:
        return None
    except AccessDenied as denial:
        return denial


async def _describe(clients: Clients, address: str) -> Reply:
    if kind_of(address) in _ALWAYS_RANGED:
        async with clients.bucket(address).get(address, None, head=True) as reply:
            return reply
    try:
        async with clients.of(address).get(address, (0, 1)) as reply:
            return reply
    except Failure as failure:
        if failure.status != 416:  # That means it is empty.
            raise
    async with clients.of(address).get(address, None) as reply:
        return reply


async def find(clients: Clients, url: str, address: str) -> Target | None:
    """An object that need not exist."""
    if not isinstance(found := await stat(clients, url, address), AccessDenied):
        return found
    if not found.lacks_permission or kind_of(url) == "hf":
        raise found
    if kind_of(url) == "http":
        return None
    try:
        listed = await list_folder(clients, url.rpartition("/")[0] + "/", url, url)
    except AccessDenied as denial:
        if denial.lacks_permission:
            return None
        raise
    if any(target.url == url for target in listed):
        raise found
    return None


async def list_folder(clients: Clients, folder: str, start: str, last: str) -> list[Target]:
    """The objects under `folder`, or at least those that begin with `start`, up to `last`."""
    if kind_of(folder) == "hf":
        return await clients.hub.list_folder(folder)
    attempts = Attempts(folder, clients.settings.retries, verb="listed")
    path = path_in_bucket(folder)
    root = folder.removesuffix(path)
    # An offset must be a valid path, and is itself left out.
    before = start[len(folder) : -1].rstrip(".")
    found: dict[str, Target] = {}
    after, in_order = "", True
    while True:
        async with attempts:
            offset = (in_order and after) or (before and path + before)
            async with aclosing(clients.bucket(folder).pages(path, offset)) as pages:
                async for page in pages:
                    for name, size, version in page:
                        url = root + name
                        found[url] = Target(url, size, version_stamp(url, version), url)
                        # A folder's marker has lost its slash, so it can seem out of order.
                        if size:
                            after, in_order = name, in_order and name > after
                    attempts.failures *= not in_order
                    if in_order and _is_past(root + after, last):
                        break
            return list(found.values())


def _is_past(url: str, last: str) -> bool:
    """In both orders that servers list in: by character, and folder by folder."""
    head = url[: len(last)]
    return head > last and head.split("/") > last.split("/")


async def put(clients: Clients, url: str, file: str) -> None:
    attempts = Attempts(url, clients.settings.retries, verb="written")
    while True:
        async with attempts:
            return await clients.of(url).put(url, file)
