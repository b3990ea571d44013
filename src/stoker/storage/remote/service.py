"""What Stoker must know about a bucket's service: where it is, and how requests are signed."""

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
_LIFETIME = timedelta(minutes=5, seconds=_CHECK_SECONDS)


class Service:
    prefixes: tuple[str, ...]  # Of the variables that hold settings.
    spellings: Mapping[str, str]  # Other names for settings.
    own_hosts: tuple[str, ...]  # The provider's domains, which redirect to no other party.
    version_parameter: str

    endpoint: str | None = None  # A custom one.
    sends_token = False  # Whether requests carry a secret, beyond a signature of their own.
    can_sign = True  # Whether `sign` works with these credentials.

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.bucket = bucket
        self.options = {self._spelt(k): v for k, v in options.items() if v is not None}
        self.variables = {
            self._spelt(name): value
            for name, value in os.environ.items()
            if value and name.startswith(self.prefixes[-1].upper())
        }
        self._checking, self._checked = asyncio.Lock(), -float("inf")

    def _spelt(self, name: str) -> str:
        name = str(name).lower()
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        return "skip_signature" if name == "anon" else self.spellings.get(name, name)

    def setting(self, name: str) -> Any:
        """An option, or else its variable."""
        return self.options.get(name, self.variables.get(name))

    @property
    def is_third_party(self) -> bool:
        return bool(self.endpoint) and not str(urlsplit(self.endpoint).hostname).endswith(
            self.own_hosts
        )

    def store(self, **settings: Any) -> Any:
        """obstore's client for the bucket."""
        raise NotImplementedError

    def bucket_url(self) -> str:
        raise NotImplementedError

    def sign(self, method: str, url: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        """The URL and the headers with their credentials."""
        raise NotImplementedError

    def credentials(self) -> dict[str, Any]:
        """The current credentials, by obstore's names. This blocks while they are renewed."""
        return {}

    def move_to(self, region: str) -> bool:
        """Takes up the region that the service has named, and returns whether it is new."""
        return False

    def provide(self) -> dict[str, Any]:
        return self.credentials() | {"expires_at": datetime.now(UTC) + _LIFETIME}

    async def check_credentials(self) -> None:
        """Renews them outside of obstore, which would hide the cause of a failure."""
        async with self._checking:
            if time.monotonic() > self._checked + _CHECK_SECONDS:
                await asyncio.to_thread(self.credentials)
                self._checked = time.monotonic()


def is_set(flag: Any) -> bool:
    return str(flag).lower() in ("true", "1", "on", "yes", "y", "requester")
