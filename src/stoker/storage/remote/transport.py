"""HTTP requests with aiohttp. Redirects are followed here, to keep credentials on their host."""

import re
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from yarl import URL

from stoker.errors import OptionError
from stoker.storage.remote.failures import (
    RequestError,
    lost_connection,
    status_error,
    untrusted_certificate,
)
from stoker.storage.remote.interface import Range, Reply, Settings
from stoker.storage.remote.protocol import CHUNK

Response = aiohttp.ClientResponse

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
# These headers are the only ones that follow a redirect to another host.
_PUBLIC_HEADERS = {"range", "accept-encoding", "content-length", "content-type", "user-agent"}
_GZIP_SUFFIXES = (".gz", ".gzip", ".tgz")
# Only these characters are escaped. The rest is sent as written, since a signature may cover it.
_NEEDS_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})|[^\w%!$&'()*+,/:;=?@\[\]~.-]", re.ASCII)
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(?:(\d+)|\*)")
# In a RateLimit header, r is the number of requests left, and t is the seconds until the reset.
_RATE_LIMIT_RESET = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


@cache
def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=CHUNK,
        max_field_size=1 << 16,
    )


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._options = options = settings.client_options
        self._timeout = aiohttp.ClientTimeout(
            total=24 * 3600, sock_connect=settings.timeout, sock_read=settings.timeout
        )
        self._proxies = getproxies_environment()
        if proxy := options.get("proxy_url"):
            self._proxies = {"all": proxy, "no": options.get("proxy_excludes", "")}

    @asynccontextmanager
    async def request(
        self,
        method: str,
        address: str,
        headers: Mapping[str, str],
        *,
        trusted_url: str | None = None,
        file: str | None = None,
    ) -> AsyncIterator[list[Response]]:
        """Makes a request, and yields the responses along its chain of redirects.

        The last response is a success whose body can be read. Headers that may hold credentials go
        only to the origin of `trusted_url`, which defaults to `address`, and only until a redirect
        has left that origin.
        """
        chain: list[Response] = []
        url, previous = _parse(address), _parse(trusted_url or address)
        while len(chain) <= _MAX_REDIRECTS:
            if not _same_origin(previous, url):
                headers = {k: v for k, v in headers.items() if k.lower() in _PUBLIC_HEADERS}
            if (previous.scheme, url.scheme) == ("https", "http") and not self._allows(
                "allow_http"
            ):
                raise RequestError(
                    "it redirects from https to http", 'Pass "allow_http" in client_options.'
                )
            with ExitStack() as stack:
                body = stack.enter_context(open(file, "rb")) if file else None
                response = await self._send(method, url, headers, body)
                stack.callback(response.release)
                chain.append(response)
                if 200 <= response.status < 300:
                    yield chain
                    return
                location = response.headers.get("Location")
                if response.status not in _REDIRECTS or not location:
                    raise await _error_of(response)
            url, previous = _parse(location, base=str(url)), url
        raise RequestError("it redirects in a loop", "Check the address and the credentials.")

    async def _send(self, method: str, url: URL, headers: Mapping[str, str], body: Any) -> Response:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if proxy and proxy_bypass_environment(f"{url.host}:{url.port}", self._proxies):
            proxy = None
        with _translating_errors():
            return await _session().request(
                method,
                url,
                headers=headers,
                data=body,
                allow_redirects=False,
                timeout=self._timeout,
                proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
                ssl=self._tls if url.scheme == "https" else True,
                skip_auto_headers=["Accept-Encoding"],
            )

    def _allows(self, option: str) -> bool:
        return str(self._options.get(option)).lower() in ("true", "1")

    @cached_property
    def _tls(self) -> ssl.SSLContext | bool:
        if self._allows("allow_invalid_certificates"):
            return False
        context = ssl.create_default_context()
        for name in ("root_certificate", "proxy_ca_certificate"):
            if pem := self._options.get(name):
                try:
                    context.load_verify_locations(
                        cadata=pem.decode() if isinstance(pem, bytes) else pem
                    )
                except (ssl.SSLError, UnicodeError):
                    raise OptionError(f"{name} must be the text of a PEM certificate.") from None
        return context


def _parse(address: str, base: str = "") -> URL:
    try:
        parts = urlsplit(urljoin(base, address))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        origin = URL(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
    except ValueError:
        raise RequestError(
            "it resolves to no valid web address", "Check the URL or endpoint."
        ) from None
    path_and_query = parts.path + (parts.query and f"?{parts.query}")
    path_and_query = _NEEDS_ESCAPE.sub(
        lambda match: quote(match[0], errors="surrogateescape"), path_and_query
    )
    return URL(str(origin).rstrip("/") + path_and_query, encoded=True)


def _same_origin(old: URL, new: URL) -> bool:
    """Whether both URLs have one origin, or `new` is the same host upgraded to HTTPS."""
    schemes_and_ports = (old.scheme, old.port), (new.scheme, new.port)
    upgraded = schemes_and_ports == (("http", 80), ("https", 443))
    return old.host == new.host and (schemes_and_ports[0] == schemes_and_ports[1] or upgraded)


@contextmanager
def _translating_errors() -> Iterator[None]:
    """Turns aiohttp's errors into `RequestError`."""
    try:
        yield
    except aiohttp.ClientConnectorCertificateError:
        raise untrusted_certificate() from None
    except aiohttp.ClientHttpProxyError as error:
        remedy = "Check the proxy's settings." if error.status < 500 else ""
        raise RequestError(f"the proxy answered {error.status}", remedy) from None
    except aiohttp.InvalidURL:
        raise RequestError("its address or the proxy's is not valid", "Check both.") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise lost_connection(isinstance(error, TimeoutError)) from None


async def _error_of(response: Response) -> RequestError:
    body, headers = b"", response.headers
    with suppress(RequestError), _translating_errors():
        body = await response.content.read(4096)
    code = headers.get("X-Error-Code") or headers.get("x-ms-error-code", "")
    failure = status_error(response.status, body.decode(errors="replace"), code)
    failure.region = headers.get("x-amz-bucket-region", "")
    resets = [int(seconds) for seconds in _RATE_LIMIT_RESET.findall(headers.get("RateLimit", ""))]
    failure.wait = max([0, _seconds_until(headers.get("Retry-After", "")), *resets])
    return failure


def _seconds_until(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def read_headers(address: str, span: Range | None) -> dict[str, str]:
    """Returns the headers for a read. Only a file with a gzip suffix may be sent compressed."""
    gzipped = urlsplit(address).path.lower().endswith(_GZIP_SUFFIXES)
    headers = {"Accept-Encoding": "gzip" if gzipped else "identity"}
    return headers | ({"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})


def reply_of(response: Response, span: Range | None) -> Reply:
    headers, size, partial = response.headers, response.content_length, response.status == 206
    if partial:
        match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        if not (span and match and int(match[1]) == span[0]):
            raise RequestError("the server sent a different range from the one requested")
        size = int(match[2]) if match[2] else None
    version = headers.get("ETag") or headers.get("Last-Modified")
    return Reply(size, version, partial, _pieces(response))


async def _pieces(response: Response) -> AsyncIterator[bytes]:
    while True:
        with _translating_errors():
            piece = await response.content.readany()
        if not piece:
            return
        yield piece


async def body_of(response: Response) -> bytes:
    with _translating_errors():
        return await response.read()
