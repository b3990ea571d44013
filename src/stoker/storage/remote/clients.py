"""obstore's client for each kind of URL, made from `storage_options` and the environment."""

import base64
import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from obstore import store as stores
from obstore.exceptions import BaseError, UnknownConfigurationKeyError

from stoker.errors import OptionError, StorageError, check_count, require
from stoker.storage.remote import hub

# What fsspec's users write, with obstore's name for it.
_SPELLINGS = {
    "s3": {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "endpoint_url": "endpoint",
        "region_name": "region",
        "requester_pays": "request_payer",
    },
    "gs": {"endpoint_url": "base_url", "endpoint": "base_url"},
    "az": {"endpoint_url": "endpoint", "sas_token": "sas_key"},
}
_KINDS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "https": "http"}
_ENDPOINTS = (
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "GOOGLE_BASE_URL",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
)


def kind_of(url: str) -> str:
    scheme = url.partition("://")[0]
    return _KINDS.get(scheme, scheme)


class Clients:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = {**options.get("client_kwargs", {}), **options}
        self.options.pop("client_kwargs", None)
        self.timeout = self.options.pop("timeout", 15)
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9):
            raise OptionError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        self.retries = check_count("retries", self.options.pop("retries", 10), 0)
        version = self.options.pop("version_id", None)
        self.version = {"version": version} if version else {}  # Goes with each request.
        self._headers = self.options.pop("headers", {})
        self._client_options = self.options.pop("client_options", {})
        self._client = lru_cache(256)(self._make)

    def resolve(self, address: str) -> tuple[Any, str]:
        """The client for an address, and the object's path in it."""
        kind = kind_of(address)
        if kind == "hf":
            address = hub.download_url(address, self.options)
        elif kind != "http":
            scheme, _, bucket, path = [*address.split("/", 3), ""][:4]
            return self._client(kind, f"{scheme}//{bucket}"), path
        parts = urlsplit(address)
        if "%2f" in parts.path.lower() or "//" in parts.path:  # obstore's paths cannot spell these.
            return self._client(kind, address), ""
        return self._client(kind, parts._replace(path="").geturl()), unquote(parts.path)

    def _make(self, kind: str, base: str) -> Any:
        spellings = {"anon": "skip_signature", **_SPELLINGS.get(kind, {})}
        config = {spellings.get(k, k): v for k, v in self.options.items() if v is not None}
        headers = {**self._headers, **(hub.headers(self.options) if kind == "hf" else {})}
        if kind == "http" and (parts := urlsplit(base)).username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        provider = _aws_credentials(config) if kind == "s3" else None
        places = [base, *config.values(), *map(os.environ.get, _ENDPOINTS)]
        if kind == "hf":
            config = {}
        settings = {
            # Requests are repeated by the fetcher, which can also go on in the middle of a body.
            "retry_config": {"max_retries": 0},
            "client_options": {
                "allow_http": any(str(place).startswith("http://") for place in places),
                "connect_timeout": timedelta(seconds=self.timeout),
                "read_timeout": timedelta(seconds=self.timeout),
                "timeout": timedelta(days=1),
                "default_headers": headers,
                **self._client_options,
            },
        }
        try:
            if kind not in ("http", "hf"):
                url = base.replace("gcs://", "gs://", 1)
                return stores.from_url(url, config=config, credential_provider=provider, **settings)  # type: ignore[call-overload]
            if config:
                raise UnknownConfigurationKeyError(f"{next(iter(config))!r} is not known")
            return stores.HTTPStore(base, **settings)  # type: ignore[arg-type]
        except (BaseError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise OptionError(
                f"The storage_options do not suit {kind}:// ({reason}). Pass timeout, retries, "
                "headers, client_options, or the settings of obstore's store for this service."
            ) from None


def _aws_credentials(config: dict[str, Any]) -> Callable[[], dict[str, Any]] | None:
    """obstore reads no profiles, so botocore looks for the credentials unless keys are given."""
    profile = config.pop("profile", None)
    given = {name.removeprefix("aws_") for name, value in config.items() if value}
    keys_set = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys() and not profile
    if keys_set or given & {"access_key_id", "skip_signature"}:
        return None
    session = require("botocore.session", "remote").Session(profile=profile)
    try:
        credentials, settings = session.get_credentials(), session.get_scoped_config()
    except require("botocore.exceptions", "remote").BotoCoreError as error:
        raise StorageError(f"The AWS credentials cannot be loaded: {error}") from None
    if credentials is None:
        raise StorageError(
            "No AWS credentials were found. Set them up as for the AWS command line, or pass "
            'storage_options={"anon": True} for a public bucket.'
        )
    for ours, theirs, variables in (
        ("region", "region", {"AWS_REGION", "AWS_DEFAULT_REGION"}),
        ("endpoint", "endpoint_url", set(_ENDPOINTS[:3])),
    ):
        if theirs in settings and ours not in given and not variables & os.environ.keys():
            config[ours] = settings[theirs]

    def provide() -> dict[str, Any]:
        now = credentials.get_frozen_credentials()  # botocore renews them 15 minutes early.
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=10),
        }

    return provide
