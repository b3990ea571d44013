"""The interface that the client of every service implements."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from stoker.storage.remote.protocol import stamp_of

Range = tuple[int, int]


@dataclass(frozen=True)
class Settings:
    """The `storage_options` that mean the same for every service."""

    timeout: float
    retries: int
    version_id: str | None
    headers: dict[str, str] = field(repr=False)
    client_options: dict[str, Any] = field(repr=False)


class Reply(NamedTuple):
    size: int | None  # The size of the entire object, even if the body is a range.
    version: str | None  # Its ETag, or else the time of its last change.
    partial: bool  # Whether the body is the requested range, rather than the whole object.
    pieces: AsyncIterator[bytes]


class Entry(NamedTuple):
    """An object in a bucket's listing."""

    path: str
    size: int
    version: str


class Client(Protocol):
    """Reads and writes objects. Its methods raise `RequestError` when a request fails."""

    def get(self, address: str, span: Range | None) -> AbstractAsyncContextManager[Reply]: ...

    async def put(self, address: str, file: str) -> None: ...


def version_stamp(address: str, version: str) -> int:
    # Services differ in whether a listing quotes ETags.
    return stamp_of(address, version.removeprefix("W/").strip('"'))
