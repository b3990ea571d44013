"""A bucket's REST interface over aiohttp, for the requests that obstore cannot make safely."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from urllib.parse import quote, unquote, unquote_plus, urlencode
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from stoker.storage.remote.azure import Azure
from stoker.storage.remote.failures import RequestError
from stoker.storage.remote.interface import Entry, Range, Reply, Settings
from stoker.storage.remote.service import Service
from stoker.storage.remote.transport import Response, Transport, body_of, read_headers, reply_of


class RestClient:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service, self._settings, self._transport = service, settings, Transport(settings)

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str | None],
        headers: dict[str, str],
        file: str | None = None,
    ) -> AbstractAsyncContextManager[list[Response]]:
        url = self._service.bucket_url() + (path and f"/{quote(path)}")
        if query := {name: value for name, value in query.items() if value}:
            url += f"?{urlencode(query, quote_via=quote)}"
        url, headers = self._service.sign(method, url, self._settings.headers | headers)
        return self._transport.request(method, url, headers, file=file)

    @asynccontextmanager
    async def get(self, path: str, span: Range | None, head: bool) -> AsyncIterator[Reply]:
        query = {self._service.version_parameter: self._settings.version_id}
        headers = read_headers(quote(path), span)
        async with self._request("HEAD" if head else "GET", path, query, headers) as chain:
            yield reply_of(chain[-1], span)

    async def put(self, path: str, file: str) -> None:
        size = str(os.path.getsize(file))
        headers = {"Content-Length": size, "Content-Type": "application/octet-stream"}
        async with self._request("PUT", path, {}, headers, file):
            pass

    async def pages(self, folder: str, offset: str) -> AsyncGenerator[list[Entry]]:
        read_page = self._azure_page if isinstance(self._service, Azure) else self._s3_page
        token = None
        while True:
            entries, token = await read_page(folder, offset, token)
            # The trailing slash of a folder marker is removed, as obstore does.
            yield [entry._replace(path=entry.path.removesuffix("/")) for entry in entries]
            if not token:
                return

    async def _s3_page(
        self, folder: str, offset: str, token: str | None
    ) -> tuple[list[Entry], str | None]:
        query = {"list-type": "2", "encoding-type": "url", "prefix": folder}
        page = await self._get_listing(query | {"start-after": offset, "continuation-token": token})
        decode = unquote_plus if _text(page, "EncodingType") == "url" else str
        entries = [
            Entry(
                decode(_text(item, "Key")),
                int(_text(item, "Size")),
                _text(item, "ETag") or _text(item, "LastModified"),
            )
            for item in page.iterfind("{*}Contents")
        ]
        return entries, _text(page, "NextContinuationToken")

    async def _azure_page(
        self, folder: str, offset: str, token: str | None
    ) -> tuple[list[Entry], str | None]:
        query = {"restype": "container", "comp": "list", "prefix": folder, "marker": token}
        page = await self._get_listing(query)
        entries = [
            Entry(
                (str if blob.find("Name[@Encoded='true']") is None else unquote)(
                    _text(blob, "Name")
                ),
                int(_text(blob, "Properties/Content-Length")),
                _text(blob, "Properties/Etag"),
            )
            for blob in page.iterfind("Blobs/Blob")
            if _text(blob, "Properties/ResourceType") != "directory"
        ]
        return entries, _text(page, "NextMarker")

    async def _get_listing(self, query: dict[str, str | None]) -> Element:
        async with self._request("GET", "", query, {}) as chain:
            body = await body_of(chain[-1])
        try:
            page = ElementTree.fromstring(body)
        except ElementTree.ParseError:
            raise RequestError("its listing is not valid XML") from None
        if not page.tag.endswith(("ListBucketResult", "EnumerationResults")):
            raise RequestError("its server does not answer as a bucket does", "Check the endpoint.")
        return page


def _text(element: Element, name: str) -> str:
    return element.findtext("{*}" + name, "")
