"""Creates the client for each kind of URL from `storage_options`."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from obstore.store import HTTPStore

from stoker.errors import OptionError, check_count, require, unknown_message
from stoker.storage.remote.aws import Amazon
from stoker.storage.remote.azure import Azure
from stoker.storage.remote.buckets import Bucket, validating_options
from stoker.storage.remote.google import Google
from stoker.storage.remote.interface import Client, Settings

if TYPE_CHECKING:
    from stoker.storage.remote.hub import Hub

_SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "https": "http"}
_SERVICES = {"s3": Amazon, "gs": Google, "az": Azure}
_COMMON_OPTIONS = ("timeout", "retries", "headers", "client_options", "version_id")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[^\x00-\x08\x0a-\x1f\x7f]*", re.ASCII)


def kind_of(url: str) -> str:
    scheme = url.partition("://")[0]
    return _SCHEME_ALIASES.get(scheme, scheme)


class Clients:
    """The clients for one set of options. aiohttp is imported only if a client needs it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        options = {**options.get("client_kwargs", {}), **options}
        timeout = options.get("timeout", 15)
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise OptionError(f"timeout must be a number of seconds, not {timeout!r}.")
        client_options = _dict_option(options, "client_options")
        headers = _dict_option(client_options, "default_headers") | _dict_option(options, "headers")
        self.settings = Settings(
            timeout,
            check_count("retries", options.get("retries", 10), 0),
            options.get("version_id"),
            dict(map(_validate_header, headers.items())),
            client_options,
        )
        self._options = {
            name: value
            for name, value in options.items()
            if name not in (*_COMMON_OPTIONS, "client_kwargs") and value is not None
        }
        self._bucket = lru_cache(256)(self._make_bucket)

    def of(self, address: str) -> Client:
        kind = kind_of(address)
        return self.hub if kind == "hf" else self._web if kind == "http" else self.bucket(address)

    def bucket(self, url: str) -> Bucket:
        return self._bucket(kind_of(url), url.split("/", 3)[2])

    def _make_bucket(self, kind: str, name: str) -> Bucket:
        return Bucket(_SERVICES[kind](name, self._options), self.settings)

    @cached_property
    def hub(self) -> "Hub":
        require("aiohttp", "hub")
        from stoker.storage.remote.hub import Hub

        return Hub(self._web_settings(), self._options)

    @cached_property
    def _web(self) -> Client:
        require("aiohttp", "remote")
        from stoker.storage.remote.web import Web

        for name in self._options:
            raise OptionError(unknown_message("http:// storage option", name, _COMMON_OPTIONS[:4]))
        return Web(self._web_settings())

    def _web_settings(self) -> Settings:
        """Returns the settings, after obstore has validated `client_options`.

        That option uses obstore's names for every kind of URL.
        """
        if options := self.settings.client_options:
            with validating_options():
                HTTPStore("https://unused.invalid", client_options=options)  # type: ignore[arg-type]
            if agent := options.get("user_agent"):
                self.settings.headers.setdefault("User-Agent", agent)
        return self.settings


def _dict_option(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := options.get(name) or {}, Mapping):
        raise OptionError(f"{name} must be a dict.")
    return dict(value)


def _validate_header(pair: tuple[Any, Any]) -> tuple[str, str]:
    name, value = (
        part.decode(errors="replace") if isinstance(part, bytes) else part for part in pair
    )
    if not (
        isinstance(name, str) and isinstance(value, str) and _HEADER.fullmatch(f"{name}:{value}")
    ):
        raise OptionError(
            "Each of the headers needs a valid name and one line of text as its value."
        )
    return name.title(), value
