"""The client of one bucket.

Requests go through obstore, which is the faster client, and otherwise through `rest`. obstore
cannot read some names, headers and replies. It also sends credentials along a redirect, so it is
given none that another party could use if the endpoint is not the provider's own.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from obstore import exceptions

from stoker.errors import OptionError, require
from stoker.storage.remote.failures import Again, Failure, lost_connection, refusal, untrusted
from stoker.storage.remote.interface import Entry, Range, Reply, Settings
from stoker.storage.remote.protocol import CHUNK
from stoker.storage.remote.service import Service

if TYPE_CHECKING:
    from stoker.storage.remote.rest import RestClient

_STATUS = re.compile(r"status code: (\d{3})|'(\d{3}) [A-Z]")
_ODD_NAME = re.compile(r'Path \\?"(.*?)\\?" contained|Could not parse path')
_ODD_REPLY = re.compile(r"non UTF-8|non-ASCII|non-partial|[Hh]eader (missing|not present)")
_LOST = re.compile(r"HTTP error|HttpError|error sending request|body error|error decoding")


class Bucket:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service, self._settings = service, settings
        self._store = self._make_store()
        self._guarded = service.is_third_party and bool(service.sends_token or settings.headers)
        if self._guarded and not service.can_sign:
            raise OptionError(
                "A redirect from this endpoint could take a token or headers to another host. "
                "Use the provider's own endpoint, or pass a key or a token in storage_options."
            )
        self._unreadable: set[str] = set()  # The operations whose replies obstore has refused.

    def _make_store(self) -> Any:
        timeout = timedelta(seconds=self._settings.timeout)
        client_options = {
            "allow_http": str(self._service.endpoint).startswith("http://"),
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "timeout": timedelta(days=1),
            **self._settings.client_options,
            "default_headers": self._settings.headers,
        }
        with refusing_options():
            # Requests are repeated by the fetcher, which can also go on in the middle of a body.
            return self._service.store(
                retry_config={"max_retries": 0}, client_options=client_options
            )

    @cached_property
    def _rest(self) -> "RestClient":
        require("aiohttp", "remote")
        from stoker.storage.remote.rest import RestClient

        return RestClient(self._service, self._settings)

    async def _uses_rest(self, operation: str) -> bool:
        await self._service.check_credentials()
        return self._guarded or operation in self._unreadable

    @asynccontextmanager
    async def get(
        self, address: str, span: Range | None, head: bool = False
    ) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as stack:
            if await self._uses_rest("get"):
                with self._following_region():
                    request = self._rest.get(path_in_bucket(address), span, head)
                    reply = await stack.enter_async_context(request)
            else:
                options = {"range": span, "head": head, "version": self._settings.version_id}
                with self._translating("get"):
                    result = await self._store.get_async(
                        path_in_bucket(address), options={k: v for k, v in options.items() if v}
                    )
                _, size, version = _entry(result.meta)
                reply = Reply(size, version, bool(span), self._pieces(result))
            yield reply

    async def _pieces(self, result: Any) -> AsyncIterator[bytes]:
        with self._translating("get"):
            async for piece in result.stream(CHUNK):
                yield piece

    async def pages(self, folder: str, offset: str) -> AsyncGenerator[list[Entry]]:
        """The objects under a folder. Those up to `offset` may be left out."""
        if await self._uses_rest("list"):
            with self._following_region():
                async with aclosing(self._rest.pages(folder, offset)) as pages:
                    async for page in pages:
                        yield page
        else:
            with self._translating("list"):
                listing = self._store.list(folder or None, offset=offset or None, chunk_size=1000)
                async for metas in listing:
                    yield [*map(_entry, metas)]

    async def put(self, address: str, file: str) -> None:
        if await self._uses_rest("put"):
            with self._following_region():
                await self._rest.put(path_in_bucket(address), file)
        else:
            with open(file, "rb") as source, self._translating("put"):
                await self._store.put_async(
                    path_in_bucket(address), source, chunk_size=32 << 20, max_concurrency=4
                )

    @contextmanager
    def _following_region(self) -> Iterator[None]:
        store = self._store
        try:
            yield
        except Failure as failure:
            if failure.status in (301, 400, 403) and self._service.move_to(failure.region):
                self._store = self._make_store()
                self._unreadable.clear()
            if self._store is not store:
                raise Again from None
            raise

    @contextmanager
    def _translating(self, operation: str) -> Iterator[None]:
        """Turns obstore's errors into failures. Any other exception is a fault in the code."""
        store = self._store
        try:
            yield
        except FileNotFoundError:
            raise refusal(404) from None
        except (exceptions.BaseError, ValueError) as error:
            if isinstance(error, ValueError) and not _ODD_NAME.search(str(error)):
                raise
            failure, rest_may_work = _explain(error)
            if not (rest_may_work and self._service.can_sign):
                raise failure from None
            if self._store is store:
                self._unreadable.add(operation)
            raise Again from None


def _explain(error: Exception) -> tuple[Failure, bool]:
    """The failure, and whether the other client could do better."""
    text = str(error)
    if "redirect without LOCATION" in text:
        return refusal(301), True
    if found := _STATUS.search(text):
        failure = refusal(int(found[1] or found[2]), text)
        # Amazon answers 400 to a request that is signed for another region.
        return failure, failure.status == 400 and bool(failure.remedy)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return refusal(403), False
    if (found := _ODD_NAME.search(text)) or isinstance(error, exceptions.InvalidPathError):
        name = f"the name {found[1]!r}" if found and found[1] else "a name"
        reason = f"{name} has an empty or relative part, or a control character"
        return Failure(reason, "Rename it."), True
    if "InvalidCertificate" in text:
        return untrusted(), False
    if "TokenRequest" in text:
        return Failure("no credentials could be obtained"), False
    if _LOST.search(text):
        return lost_connection(bool(re.search("timed? ?out", text, re.IGNORECASE))), False
    if _ODD_REPLY.search(text):
        reason = "its reply lacks a length or a range, or has a header that is not ASCII"
        return Failure(reason, "Change the object's metadata, or pass a key or a token."), True
    reason = f"obstore cannot read the reply ({type(error).__name__})"
    return Failure(reason, "Check the endpoint and storage_options."), True


def _entry(meta: Any) -> Entry:
    return Entry(meta["path"], meta["size"], meta["e_tag"] or str(meta["last_modified"]))


def path_in_bucket(url: str) -> str:
    return [*url.split("/", 3), ""][3]


@contextmanager
def refusing_options() -> Iterator[None]:
    """Reports what obstore finds wrong with the settings of a new client."""
    try:
        yield
    except (exceptions.BaseError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise OptionError(
            f"The storage_options do not suit this URL ({reason}). Pass timeout, retries, "
            "headers, client_options, or the settings of obstore's store for this service."
        ) from None
