"""Files on web servers."""

import base64
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote_to_bytes, urlsplit

from stoker.storage.remote.interface import Range, Reply, Settings
from stoker.storage.remote.transport import Transport, read_headers, reply_of


class Web:
    """The client for web addresses. A login in the URL is sent as basic authentication."""

    def __init__(self, settings: Settings) -> None:
        self._transport, self._headers = Transport(settings), settings.headers

    @asynccontextmanager
    async def get(self, address: str, span: Range | None) -> AsyncIterator[Reply]:
        headers = self._headers_for(address) | read_headers(address, span)
        async with self._transport.request("GET", address, headers) as chain:
            yield reply_of(chain[-1], span)

    async def put(self, address: str, file: str) -> None:
        headers = self._headers_for(address) | {"Content-Length": str(os.path.getsize(file))}
        async with self._transport.request("PUT", address, headers, file=file):
            pass

    def _headers_for(self, address: str) -> dict[str, str]:
        if not (parts := urlsplit(address)).username:
            return self._headers
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        return self._headers | {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
