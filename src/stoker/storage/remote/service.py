"""The base class for what differs between bucket services: endpoints, settings and signing."""

import asyncio
import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

# Credentials are checked this often, so the libraries renew them before they expire.
_CHECK_SECONDS = 30
# obstore asks again for credentials that have less than five minutes left.
_CREDENTIALS_LIFETIME = timedelta(minutes=5, seconds=_CHECK_SECONDS)


class Service:
    """The settings of one bucket, taken from `storage_options` and the environment."""

    prefixes: tuple[str, ...]  # The prefixes of settings, as in `aws_region` or AWS_REGION.
    aliases: Mapping[str, str]  # Maps other names of settings to obstore's.
    own_hosts: tuple[str, ...]  # The provider's domains, which never redirect to a third party.
    version_parameter: str  # The query parameter that selects a version of an object.

    endpoint: str | None = None  # The endpoint that the user has set, if any.
    sends_token = False  # Whether requests carry a reusable secret, and not just a signature.
    can_sign = True  # Whether `sign` works with these credentials.

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.bucket = bucket
        self.options = {self._canonical_name(k): v for k, v in options.items() if v is not None}
        self.variables = {
            self._canonical_name(name): value
            for name, value in os.environ.items()
            if value and name.startswith(self.prefixes[-1].upper())
        }
        self._check_lock, self._checked_at = asyncio.Lock(), -float("inf")

    def _canonical_name(self, name: str) -> str:
        name = str(name).lower()
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        return "skip_signature" if name == "anon" else self.aliases.get(name, name)

    def setting(self, name: str) -> Any:
        """Returns a setting from the options, or else from its environment variable."""
        return self.options.get(name, self.variables.get(name))

    @property
    def is_third_party(self) -> bool:
        return bool(self.endpoint) and not str(urlsplit(self.endpoint).hostname).endswith(
            self.own_hosts
        )

    def store(self, **settings: Any) -> Any:
        """Returns obstore's client for the bucket."""
        raise NotImplementedError

    def bucket_url(self) -> str:
        raise NotImplementedError

    def sign(self, method: str, url: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        """Returns the URL and the headers with the credentials added."""
        raise NotImplementedError

    def credentials(self) -> dict[str, Any]:
        """Returns the current credentials under obstore's names. It blocks to renew them."""
        return {}

    def switch_region(self, region: str) -> bool:
        """Switches to the region that the service has named, and returns whether it is new."""
        return False

    def provide_credentials(self) -> dict[str, Any]:
        """Returns the credentials with an expiry time, as obstore's `credential_provider`."""
        return self.credentials() | {"expires_at": datetime.now(UTC) + _CREDENTIALS_LIFETIME}

    async def check_credentials(self) -> None:
        """Renews the credentials outside obstore, which would hide the cause of a failure."""
        async with self._check_lock:
            if time.monotonic() > self._checked_at + _CHECK_SECONDS:
                await asyncio.to_thread(self.credentials)
                self._checked_at = time.monotonic()


def is_set(flag: Any) -> bool:
    """Whether a setting is true. "requester" is the true value of S3's `request_payer`."""
    return str(flag).lower() in ("true", "1", "on", "yes", "y", "requester")
