"""The client of one bucket.

Requests go through obstore, which is faster, or through `rest.RestClient` in two cases. The first
is a name, header or reply that obstore cannot read. The second is a token or custom headers at an
endpoint that is not the provider's own, because obstore would send them along a redirect.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from obstore import exceptions

from stoker.errors import OptionError, require
from stoker.storage.remote.failures import (
    RequestError,
    RetryImmediately,
    lost_connection,
    status_error,
    untrusted_certificate,
)
from stoker.storage.remote.interface import Entry, Range, Reply, Settings
from stoker.storage.remote.protocol import CHUNK
from stoker.storage.remote.service import Service

if TYPE_CHECKING:
    from stoker.storage.remote.rest import RestClient

_STATUS = re.compile(r"status code: (\d{3})|'(\d{3}) [A-Z]")
_UNSUPPORTED_NAME = re.compile(r'Path \\?"(.*?)\\?" contained|Could not parse path')
_UNSUPPORTED_REPLY = re.compile(r"non UTF-8|non-ASCII|non-partial|[Hh]eader (missing|not present)")
_CONNECTION_LOST = re.compile(
    r"HTTP error|HttpError|error sending request|body error|error decoding"
)


class Bucket:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service, self._settings = service, settings
        self._store = self._make_store()
        self._protects_credentials = service.is_third_party and bool(
            service.sends_token or settings.headers
        )
        if self._protects_credentials and not service.can_sign:
            raise OptionError(
                "A redirect from this endpoint could take a token or headers to another host. "
                "Use the provider's own endpoint, or pass a key or a token in storage_options."
            )
        # The operations that use the REST client because obstore could not read their replies.
        self._rest_operations: set[str] = set()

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
        with validating_options():
            # The fetcher does its own retries, which can resume in the middle of a body.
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
        return self._protects_credentials or operation in self._rest_operations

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
                with self._translating_errors("get"):
                    result = await self._store.get_async(
                        path_in_bucket(address), options={k: v for k, v in options.items() if v}
                    )
                _, size, version = _entry(result.meta)
                reply = Reply(size, version, bool(span), self._pieces(result))
            yield reply

    async def _pieces(self, result: Any) -> AsyncIterator[bytes]:
        with self._translating_errors("get"):
            async for piece in result.stream(CHUNK):
                yield piece

    async def pages(self, folder: str, offset: str) -> AsyncGenerator[list[Entry]]:
        """Yields the pages of a folder's listing. Objects up to `offset` may be left out."""
        if await self._uses_rest("list"):
            with self._following_region():
                async with aclosing(self._rest.pages(folder, offset)) as pages:
                    async for page in pages:
                        yield page
        else:
            with self._translating_errors("list"):
                listing = self._store.list(folder or None, offset=offset or None, chunk_size=1000)
                async for metas in listing:
                    yield [*map(_entry, metas)]

    async def put(self, address: str, file: str) -> None:
        if await self._uses_rest("put"):
            with self._following_region():
                await self._rest.put(path_in_bucket(address), file)
        else:
            with open(file, "rb") as source, self._translating_errors("put"):
                await self._store.put_async(
                    path_in_bucket(address), source, chunk_size=32 << 20, max_concurrency=4
                )

    @contextmanager
    def _following_region(self) -> Iterator[None]:
        """Retries in another region if a failed reply says that the bucket is there."""
        store = self._store
        try:
            yield
        except RequestError as failure:
            if failure.status in (301, 400, 403) and self._service.switch_region(failure.region):
                self._store = self._make_store()
                self._rest_operations.clear()
            if self._store is not store:  # This request or a concurrent one switched the region.
                raise RetryImmediately from None
            raise

    @contextmanager
    def _translating_errors(self, operation: str) -> Iterator[None]:
        """Turns obstore's errors into `RequestError`. Any other exception is a bug."""
        store = self._store
        try:
            yield
        except FileNotFoundError:
            raise status_error(404) from None
        except (exceptions.BaseError, ValueError) as error:
            if isinstance(error, ValueError) and not _UNSUPPORTED_NAME.search(str(error)):
                raise
            failure, rest_may_work = _classify(error)
            if not (rest_may_work and self._service.can_sign):
                raise failure from None
            if self._store is store:
                self._rest_operations.add(operation)
            raise RetryImmediately from None


def _classify(error: Exception) -> tuple[RequestError, bool]:
    """Returns the `RequestError` for an obstore error, and whether `RestClient` may succeed."""
    text = str(error)
    if "redirect without LOCATION" in text:
        return status_error(301), True
    if match := _STATUS.search(text):
        failure = status_error(int(match[1] or match[2]), text)
        # Amazon answers 400 to a request that is signed for another region.
        return failure, failure.status == 400 and bool(failure.remedy)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return status_error(403), False
    if (match := _UNSUPPORTED_NAME.search(text)) or isinstance(error, exceptions.InvalidPathError):
        name = f"the name {match[1]!r}" if match and match[1] else "a name"
        reason = f"{name} has an empty or relative part, or a control character"
        return RequestError(reason, "Rename it."), True
    if "InvalidCertificate" in text:
        return untrusted_certificate(), False
    if "TokenRequest" in text:
        return RequestError("no credentials could be obtained"), False
    if _CONNECTION_LOST.search(text):
        return lost_connection(bool(re.search("timed? ?out", text, re.IGNORECASE))), False
    if _UNSUPPORTED_REPLY.search(text):
        reason = "its reply lacks a length or a range, or has a header that is not ASCII"
        return RequestError(reason, "Change the object's metadata, or pass a key or a token."), True
    reason = f"obstore cannot read the reply ({type(error).__name__})"
    return RequestError(reason, "Check the endpoint and storage_options."), True


def _entry(meta: Any) -> Entry:
    return Entry(meta["path"], meta["size"], meta["e_tag"] or str(meta["last_modified"]))


def path_in_bucket(url: str) -> str:
    return [*url.split("/", 3), ""][3]


@contextmanager
def validating_options() -> Iterator[None]:
    """Turns obstore's errors about a new client's settings into `OptionError`."""
    try:
        yield
    except (exceptions.BaseError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise OptionError(
            f"The storage_options are not valid for this URL ({reason}). Pass timeout, "
            "retries, headers, client_options, or the settings of obstore's store for this service."
        ) from None
