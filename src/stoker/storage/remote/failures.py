"""Failed requests: which ones are made again, when, and what the user is told.

A library's own text is never passed on, because it quotes URLs and replies, which can hold keys.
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

_LONGEST_DELAY = 10
# A server can ask for a longer pause. The Hub's limits are counted over five minutes.
_LONGEST_WAIT = 600
_CODE = re.compile(r"<Code>(\w+)</Code>")


@dataclass
class Failure(Exception):
    """A request has failed. It is made again unless the user must apply a `remedy`."""

    reason: str
    remedy: str = ""
    status: int = 0
    code: str = ""  # The service's name for the error.
    wait: float = 0  # The seconds that the server has asked for.
    region: str = ""  # The bucket's region, if the server has named it.


class Again(Exception):
    """The client has changed how it asks. The request is repeated at once, as no failure."""


def lost_connection(timed_out: bool = False) -> Failure:
    return Failure("it timed out" if timed_out else "the connection failed")


def untrusted() -> Failure:
    return Failure(
        "its TLS certificate is not trusted", 'Pass "root_certificate" in client_options.'
    )


def refusal(status: int, body: str = "", code: str = "") -> Failure:
    """The failure that an HTTP status stands for."""
    code = found[1] if (found := _CODE.search(body)) else re.sub(r"\W", "", code)[:64]
    remedy = "Check the name, the credentials and storage_options."
    if status >= 500 or status in (408, 429) or code == "RequestTimeout":
        remedy = ""
    elif status == 301:
        remedy = "The bucket is in another region. Set the endpoint and the region to match it."
    elif code == "GatedRepo":
        remedy = "The repository is gated. Accept its terms, and set HF_TOKEN or log in."
    return Failure(f"the server answered {status} {code}".strip(), remedy, status, code)


@lru_cache(1)  # Many requests wait for the same moment, and one notice is enough.
def _announce_wait(minute: int) -> None:
    until = time.strftime("%H:%M", time.localtime(minute * 60))
    log.warning("A server limits the rate of requests. Stoker waits until about %s.", until)


@dataclass
class Attempts:
    """`async with` this swallows a `Failure`, after a pause, if another attempt is due."""

    url: str
    retries: int
    failures: int = 0
    verb: str = "read"

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Failure):
            return isinstance(error, Again)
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
        wait = min(error.wait, _LONGEST_WAIT)
        if wait > _LONGEST_DELAY:
            _announce_wait(round((time.time() + wait) / 60))
        delay = min(0.05 * 2 ** min(self.failures, 16), _LONGEST_DELAY)
        await asyncio.sleep(wait + delay * random.uniform(0.5, 1))
        return True
