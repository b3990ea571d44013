"""Failed requests: which ones are retried, after what delay, and what the user is told.

A library's own message is never passed on, because it quotes URLs and replies, which can hold keys.
"""

import asyncio
import logging
import random
import re
import time
from dataclasses import dataclass
from functools import lru_cache
from types import TracebackType

from stoker.errors import SourceNotFoundError, StorageError
from stoker.storage.remote.protocol import AccessDenied

log = logging.getLogger("stoker")

_MAX_BACKOFF_SECONDS = 10
# A server can ask for a longer delay. The Hub counts its rate limits over five minutes.
_MAX_RETRY_AFTER_SECONDS = 600
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")


@dataclass
class RequestError(Exception):
    """A request has failed. It is retried unless `remedy` says what the user must change."""

    reason: str
    remedy: str = ""
    status: int = 0
    code: str = ""  # The service's name for the error.
    wait: float = 0  # The delay that the server has asked for, in seconds.
    region: str = ""  # The bucket's region, if the server has named it.


class RetryImmediately(Exception):
    """The client has changed its settings. The request is retried immediately, and not counted."""


def lost_connection(timed_out: bool = False) -> RequestError:
    return RequestError("it timed out" if timed_out else "the connection failed")


def untrusted_certificate() -> RequestError:
    return RequestError(
        "its TLS certificate is not trusted", 'Pass "root_certificate" in client_options.'
    )


def status_error(status: int, body: str = "", code: str = "") -> RequestError:
    """Returns the error for an HTTP status."""
    code = match[1] if (match := _ERROR_CODE.search(body)) else re.sub(r"\W", "", code)[:64]
    remedy = "Check the name, the credentials and storage_options."
    if status >= 500 or status in (408, 429) or code == "RequestTimeout":
        remedy = ""
    elif status == 301:
        remedy = "The bucket is in another region. Set the endpoint and the region to match it."
    elif code == "GatedRepo":
        remedy = "The repository is gated. Accept its terms, and set HF_TOKEN or log in."
    return RequestError(f"the server answered {status} {code}".strip(), remedy, status, code)


@lru_cache(1)  # Many requests wait until the same minute, and one warning is enough.
def _announce_wait(minute: int) -> None:
    until = time.strftime("%H:%M", time.localtime(minute * 60))
    log.warning("A server limits the rate of requests. Stoker waits until about %s.", until)


@dataclass
class Attempts:
    """Counts the attempts at one request. Use it as `async with` inside a retry loop.

    If the block raises a `RequestError` that may be retried, this waits and suppresses it.
    Otherwise it raises the error that the user sees.
    """

    url: str
    retries: int
    failures: int = 0
    verb: str = "read"

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, RequestError):
            return isinstance(error, RetryImmediately)
        if error.status == 404:
            raise SourceNotFoundError(f"{self.url} does not exist.") from None
        if error.remedy:
            message = f"{self.url} cannot be {self.verb}: {error.reason}. {error.remedy}"
            if error.status in (401, 403):
                raise AccessDenied.of(message, error.status, error.code) from None
            raise StorageError(message) from None
        self.failures += 1
        if self.failures > self.retries:
            raise StorageError(
                f"{self.url} cannot be {self.verb} after {self.failures} attempt(s): "
                f'{error.reason}. Check the endpoint, or raise "retries" or "timeout" in '
                "storage_options."
            ) from None
        wait = min(error.wait, _MAX_RETRY_AFTER_SECONDS)
        if wait > _MAX_BACKOFF_SECONDS:
            _announce_wait(round((time.time() + wait) / 60))
        # The backoff starts at 0.1 seconds and doubles with each failure.
        delay = min(0.05 * 2 ** min(self.failures, 16), _MAX_BACKOFF_SECONDS)
        await asyncio.sleep(wait + delay * random.uniform(0.5, 1))
        return True
