"""Google Cloud Storage. google-auth finds the credentials, since obstore supports few kinds."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from obstore.store import GCSStore

from stoker.errors import StorageError, require
from stoker.storage.remote.failures import RequestError
from stoker.storage.remote.service import Service, is_set

_LOGINS = ("bearer_token", "service_account_key", "service_account", "application_credentials")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REMEDY = (
    "Check GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or pass "
    'storage_options={"anon": True} for a public bucket.'
)


class Google(Service):
    prefixes = ("google_",)
    aliases = {  # noqa: RUF012
        "endpoint_url": "base_url",
        "endpoint": "base_url",
        "service_account_path": "service_account",
    }
    own_hosts = (".googleapis.com",)
    version_parameter = "generation"

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        super().__init__(bucket, options)
        self.endpoint = self.setting("base_url")
        self._token, self._refresh_lock = "", threading.Lock()
        self._credentials: Any = None
        if path := os.environ.get("SERVICE_ACCOUNT"):
            self.variables.setdefault("service_account", path)
        has_explicit_login = not self.options.keys().isdisjoint(_LOGINS)
        if not is_set((self.options.get if has_explicit_login else self.setting)("skip_signature")):
            settings = self.options if has_explicit_login else self.variables
            source = next((name for name in _LOGINS if settings.get(name)), "")
            if source == "bearer_token":
                self._token = settings[source]
            else:
                self._load_credentials(source, settings.get(source, ""))
        self.sends_token = bool(self._token or self._credentials)

    def _load_credentials(self, source: str, value: str) -> None:
        auth = require("google.auth", "remote")
        with _loading_credentials():
            if not source:
                credentials, _ = auth.default()
            else:
                is_text = source == "service_account_key"
                info = json.loads(value if is_text else Path(value).expanduser().read_bytes())
                # These two entries are how obstore is pointed at an emulator.
                self.endpoint = self.endpoint or info.get("gcs_base_url")
                if info.get("disable_oauth"):
                    return
                credentials, _ = auth.load_credentials_from_dict(info)
        # The scopes are added last, or the calls above would also request the project's name.
        with_scopes = require("google.auth.credentials", "remote").with_scopes_if_required
        self._credentials = with_scopes(credentials, _SCOPES)

    def credentials(self) -> dict[str, Any]:
        if self._credentials is None:
            return {"token": self._token}
        request_class = require("google.auth.transport.requests", "remote").Request
        with self._refresh_lock, _loading_credentials():
            if not self._credentials.valid:
                self._credentials.refresh(request_class())
            return {"token": self._credentials.token}

    def store(self, **settings: Any) -> Any:
        config = {name: value for name, value in self.options.items() if name not in _LOGINS}
        config["skip_signature"] = not self.sends_token
        if self.endpoint:
            config["base_url"] = self.endpoint
        settings["credential_provider"] = self.provide_credentials
        return GCSStore(self.bucket, config=config, **settings)  # type: ignore[arg-type]

    def bucket_url(self) -> str:
        return f"{(self.endpoint or 'https://storage.googleapis.com').rstrip('/')}/{self.bucket}"

    def sign(self, method: str, url: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        token = self.credentials()["token"]
        return url, headers | ({"Authorization": f"Bearer {token}"} if token else {})


@contextmanager
def _loading_credentials() -> Iterator[None]:
    """Turns google-auth's errors into `RequestError` if they can be retried, or `StorageError`."""
    errors = require("google.auth.exceptions", "remote")
    try:
        yield
    except errors.GoogleAuthError as error:
        if error.retryable or isinstance(error, errors.TransportError):
            raise RequestError("no credentials could be obtained") from None
        missing = isinstance(error, errors.DefaultCredentialsError)
        problem = "No usable Google credentials were found" if missing else "Google gave no token"
        raise StorageError(f"{problem} ({type(error).__name__}). {_REMEDY}") from None
    except (OSError, json.JSONDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "they are not JSON"
        raise StorageError(f"The Google credentials cannot be read: {reason}. {_REMEDY}") from None
