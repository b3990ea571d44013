"""Files on the Hugging Face Hub. Its library is used to find the user's token, not for requests.

A listing pins each file to a commit, so a push to the repository does not disturb a run.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urljoin

from stoker.errors import OptionError, StorageError, require, unknown_message
from stoker.storage.remote.failures import Attempts, RequestError, status_error
from stoker.storage.remote.hub_urls import HubUrl, is_pinned
from stoker.storage.remote.interface import Range, Reply, Settings
from stoker.storage.remote.protocol import RemoteObject, stamp_of
from stoker.storage.remote.transport import Response, Transport, body_of, read_headers, reply_of

_MAX_CACHED_LOCATIONS = 8192


class Hub:
    def __init__(self, settings: Settings, options: Mapping[str, Any]) -> None:
        for name in options.keys() - {"endpoint", "token"}:
            raise OptionError(unknown_message("hf:// storage option", name, ["endpoint", "token"]))
        constants = require("huggingface_hub.constants", "hub")
        if constants.HF_HUB_OFFLINE:
            raise StorageError("The Hub cannot be reached while HF_HUB_OFFLINE is set. Unset it.")
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._endpoint = endpoint.rstrip("/")
        try:
            auth_headers = require("huggingface_hub.utils", "hub").build_hf_headers(
                token=options.get("token")
            )
        except require("huggingface_hub.errors", "hub").LocalTokenNotFoundError:
            raise StorageError("No token for the Hub was found. Set HF_TOKEN or log in.") from None
        self._headers = settings.headers | {
            name.title(): text for name, text in auth_headers.items()
        }
        self._transport, self._retries = Transport(settings), settings.retries
        # The Hub limits the rate of requests that resolve a file to its download URL, so each URL
        # is reused until it fails. An event marks a file that is being resolved.
        self._locations: dict[str, str | asyncio.Event] = {}

    @asynccontextmanager
    async def get(self, address: str, span: Range | None) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as stack:
            reply = reply_of(await self._open(stack, address, span), span)
            if is_pinned(address):
                reply = reply._replace(version=HubUrl.parse(address).revision)
            yield reply

    async def put(self, address: str, file: str) -> None:
        raise RequestError("Stoker only reads from the Hub", "Use a folder or a bucket.")

    async def _open(self, stack: AsyncExitStack, address: str, span: Range | None) -> Response:
        parts = HubUrl.parse(address)
        headers = self._headers | read_headers(quote(parts.path), span)

        async def request_url(url: str) -> list[Response]:
            request = self._transport.request("GET", url, headers, trusted_url=self._endpoint)
            return await stack.enter_async_context(request)

        if isinstance(location := self._locations.get(address), asyncio.Event):
            await location.wait()
        if isinstance(location := self._locations.get(address), str):
            try:
                return (await request_url(location))[-1]
            except RequestError as failure:
                if not failure.remedy:
                    raise
                if self._locations.get(address) == location:  # Its signature has expired.
                    del self._locations[address]
                if address in self._locations:
                    return await self._open(stack, address, span)
        self._locations[address] = resolving = asyncio.Event()
        try:
            chain = await request_url(self._resolve_url(parts))
        finally:
            self._locations.pop(address, None)
            resolving.set()
        if is_pinned(address):
            hashes = {response.headers.get("X-Xet-Hash") for response in chain}
            if parts.kind == "buckets" and parts.revision not in hashes:
                raise status_error(412)  # Precondition Failed: the content has changed.
            if len(chain) > 1:
                self._locations[address] = str(chain[-1].url)
            if len(self._locations) > _MAX_CACHED_LOCATIONS:
                del self._locations[next(iter(self._locations))]
        return chain[-1]

    def _resolve_url(self, parts: HubUrl) -> str:
        kind = "" if parts.kind == "models" else f"{parts.kind}/"
        revision = "" if parts.kind == "buckets" else _escape(parts.revision or "main") + "/"
        return f"{self._endpoint}/{kind}{quote(parts.repo)}/resolve/{revision}{quote(parts.path)}"

    async def list_folder(self, url: str) -> list[RemoteObject]:
        """Lists every file under a folder."""
        parts = HubUrl.parse(url)
        api, commit = f"{self._endpoint}/api/{parts.kind}/{quote(parts.repo)}", ""
        if parts.kind != "buckets":
            revision = parts.revision and f"/revision/{_escape(parts.revision)}"
            info, _ = await self._get_json(parts, f"{api}{revision}?expand=sha")
            if not info:
                return []
            commit = info["sha"]
        elif parts.revision:
            raise OptionError(f"{parts.root} is a bucket, which has no revisions.")
        tree_parts = [api, "tree", commit, quote(parts.path.strip("/"), safe="")]
        page_url: str | None = "/".join(filter(None, tree_parts)) + "?recursive=true"
        entries: list[dict[str, Any]] = []
        while page_url:
            items, page_url = await self._get_json(parts, page_url, first=not entries)
            entries += items or []
        return [
            RemoteObject(
                f"{parts.root}/{item['path']}",
                item["size"],
                stamp_of(item["oid" if commit else "xetHash"]),
                parts.at(commit or item["xetHash"], item["path"]),
            )
            for item in entries
            if item["type"] == "file"
        ]

    async def _get_json(
        self, parts: HubUrl, url: str, first: bool = True
    ) -> tuple[Any, str | None]:
        """Returns a page of the Hub's API and the URL of the next page.

        If the first page does not exist, both are None. A missing later page is an error.
        """
        attempts = Attempts(parts.root, self._retries)
        while True:
            async with attempts:
                try:
                    request = self._transport.request(
                        "GET", url, self._headers, trusted_url=self._endpoint
                    )
                    async with request as chain:
                        body, link = await body_of(chain[-1]), chain[-1].links.get("next")
                except RequestError as failure:
                    if first and failure.code in ("EntryNotFound", "RevisionNotFound"):
                        return None, None
                    if failure.code == "RepoNotFound" or failure.status == 401:
                        raise StorageError(
                            f"{parts.root} does not exist, or is private or gated. Check the "
                            "name, and set HF_TOKEN or log in."
                        ) from None
                    raise
                with suppress(ValueError):
                    return json.loads(body), urljoin(url, str(link["url"])) if link else None
                raise RequestError(
                    "its server does not answer as the Hub does", "Check the endpoint."
                )


def _escape(revision: str) -> str:
    return quote(unquote(revision), safe="")
