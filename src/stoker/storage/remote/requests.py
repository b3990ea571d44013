"""Requests to a service, repeated with back-off, and their failures in words without secrets."""

import asyncio
import random
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from obstore import exceptions

from stoker.errors import SourceNotFoundError, StokerError, StorageError
from stoker.storage.remote import hub
from stoker.storage.remote.clients import Clients, kind_of
from stoker.storage.remote.terms import CHUNK, Target, stamp_of

_STATUS = re.compile(r"status code: (\d{3})|'(\d{3}) [A-Z]")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_PASSING = {"408", "429"}
_LONGEST_DELAY = 10


@dataclass
class _Attempts:
    """`async with` this swallows a failure, after a pause, if another attempt is due."""

    url: str
    retries: int
    failures: int = 0
    verb: str = "read"

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or isinstance(error, StokerError):
            return False
        if isinstance(error, FileNotFoundError) or "status code: 404" in str(error):
            raise SourceNotFoundError(f"{self.url} does not exist.")
        reason, remedy = _explain(error)
        if remedy:
            raise StorageError(f"{self.url} cannot be {self.verb}: {reason}. {remedy}")
        self.failures += 1
        if self.failures > self.retries:
            raise StorageError(
                f"{self.url} cannot be {self.verb} after {self.failures} attempt(s): {reason}. "
                'Check the endpoint, or raise "retries" or "timeout" in storage_options.'
            )
        await asyncio.sleep(min(0.05 * 2**self.failures, _LONGEST_DELAY) * random.uniform(0.5, 1))
        return True


def _explain(error: Exception) -> tuple[str, str | None]:
    """What went wrong, and the remedy if trying again is none.

    The client's own text is never passed on: it quotes URLs and replies, which can hold keys.
    """
    text = str(error)
    status = next(filter(None, found.groups())) if (found := _STATUS.search(text)) else ""
    code = found[1] if (found := _CODE.search(text)) else ""
    answer = f"the server answered {status} {code}".strip()
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return answer if status else "access was denied", "Check the credentials."
    if isinstance(error, exceptions.NotSupportedError) or "MissingContentLength" in text:
        return "the server sends no length or no ranges", "Download it, and open the copy."
    if "redirect without LOCATION" in text:
        return "the bucket is in another region", 'Set AWS_REGION, or "region" in storage_options.'
    if isinstance(error, exceptions.InvalidPathError) or "Could not parse path" in text:
        return "a name has an empty or relative part, or a control character", "Rename it."
    if "InvalidCertificate" in text:
        return "its TLS certificate is not trusted", 'Pass "root_certificate" in client_options.'
    if status.startswith("4") and status not in _PASSING and code != "RequestTimeout":
        return answer, "Check the name, the credentials and storage_options."
    if status:
        return answer, None
    if "TokenRequest" in text:
        return "no credentials could be obtained", None
    return "it timed out" if re.search("timed? ?out", text, re.I) else "the connection failed", None


def _target(url: str, address: str, meta: Mapping[str, Any]) -> Target:
    # Services differ in whether a listing quotes ETags.
    version = (meta["e_tag"] or str(meta["last_modified"])).removeprefix("W/").strip('"')
    return Target(url, meta["size"], stamp_of(address, version), address)


def _changed(target: Target) -> StorageError:
    return StorageError(f"{target.url} has changed since it was indexed. Open the dataset again.")


async def stream(clients: Clients, target: Target, start: int, stop: int) -> AsyncGenerator[bytes]:
    """The bytes of a range. After a broken connection it goes on from the last piece."""
    attempts = _Attempts(target.url, clients.retries)
    while start < stop:
        async with attempts:
            client, path = clients.resolve(target.address)
            options, skip = ({"range": (start, stop)}, 0) if target.ranged else ({}, start)
            try:
                reply = await client.get_async(path, options=options | clients.version)
            except FileNotFoundError:
                raise _changed(target) from None
            except exceptions.GenericError as error:
                if "status code: 416" in str(error):  # It has shrunk.
                    raise _changed(target) from None
                raise
            now = _target(target.url, target.address, reply.meta)
            pinned = kind_of(target.address) == "hf"
            if now.size != target.size or not (pinned or now.stamp == target.stamp):
                raise _changed(target)
            async for piece in reply.stream(CHUNK):
                piece, skip = piece[skip:], max(skip - len(piece), 0)
                if piece:
                    start, attempts.failures = start + len(piece), 0
                    yield piece
            if start < stop:
                raise EOFError


async def stat(clients: Clients, url: str, address: str) -> Target | None:
    attempts = _Attempts(url, clients.retries)
    while True:
        async with attempts:
            client, path = clients.resolve(address)
            with suppress(FileNotFoundError):
                if kind_of(url) == "http":  # A signed URL allows no HEAD request.
                    try:
                        reply = await client.get_async(path, options={"range": (0, 1)})
                        return _target(url, address, reply.meta)
                    except exceptions.NotSupportedError:
                        pass
                    except exceptions.GenericError as error:
                        if "status code: 416" not in str(error):  # That means it is empty.
                            raise
                    found = _target(url, address, (await client.get_async(path)).meta)
                    return found._replace(ranged=not found.size)
                if clients.version:
                    reply = await client.get_async(path, options={"head": True, **clients.version})
                    return _target(url, address, reply.meta)
                return _target(url, address, await client.head_async(path))
            return None


async def list_folder(clients: Clients, folder: str, start: str, last: str) -> list[Target]:
    """The objects under `folder`, or at least those that begin with `start`, up to `last`."""
    attempts = _Attempts(folder, clients.retries)
    found: dict[str, Target] = {}
    after, in_order = "", True
    while True:
        async with attempts:
            if kind_of(folder) == "hf":
                return await asyncio.to_thread(
                    hub.list_folder, folder, clients.options, clients.timeout
                )
            client, path = clients.resolve(folder)
            root = folder.removesuffix(path)
            # An offset must be a valid path, and is itself left out.
            before = start[len(folder) : -1].rstrip(".")
            offset = (in_order and after) or (before and path + before)
            async for page in client.list(path or None, offset=offset or None, chunk_size=1000):
                for meta in page:
                    url = root + meta["path"]
                    found[url] = _target(url, url, meta)
                    # A folder's marker has lost its slash, so it can seem out of order.
                    if meta["size"]:
                        after, in_order = meta["path"], in_order and meta["path"] > after
                attempts.failures *= not in_order
                if in_order and _is_past(root + after, last):
                    break
            return list(found.values())


def _is_past(url: str, last: str) -> bool:
    """In both orders that servers list in: by character, and folder by folder."""
    head = url[: len(last)]
    return head > last and head.split("/") > last.split("/")


async def put(clients: Clients, url: str, file: str) -> None:
    attempts = _Attempts(url, clients.retries, verb="written")
    while True:
        async with attempts:
            client, path = clients.resolve(url)
            with open(file, "rb") as source:
                await client.put_async(path, source, chunk_size=32 << 20, max_concurrency=4)
            return
