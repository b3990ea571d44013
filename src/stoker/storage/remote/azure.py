"""Azure Blob Storage. Entra ID tokens, such as a managed identity's, are obtained by obstore."""

import base64
import hmac
from collections.abc import Mapping
from email.utils import formatdate
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from obstore.store import AzureStore

from stoker.storage.remote.service import Service, is_set

# The setting that selects each `credential_type`, in obstore's order of preference.
_CREDENTIAL_TYPES = {
    "token": "bearer_token",
    "account_key": "access_key",
    "federated_token_file": "workload_identity",
    "client_secret": "client_secret",
    "sas_key": "sas_token",
    "use_azure_cli": "azure_cli",
}
_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


class Azure(Service):
    prefixes = ("azure_storage_", "azure_")
    aliases = {  # noqa: RUF012
        "endpoint_url": "endpoint",
        "sas_token": "sas_key",
        "bearer_token": "token",
        "access_key": "account_key",
        "master_key": "account_key",
    }
    own_hosts = (".windows.net", ".microsoft.com", ".usgovcloudapi.net", ".chinacloudapi.cn")
    version_parameter = "versionid"

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        super().__init__(bucket, options)
        options = self.options
        if "endpoint" in options:
            options.setdefault("use_emulator", False)
        if explicit_type := _credential_type(options):
            options["credential_type"] = explicit_type
            options.setdefault("skip_signature", False)
        self._login_type = explicit_type or _credential_type(self.variables)
        if is_set(self.setting("skip_signature")):
            self._login_type = "none"
        self._container, _, self._host = bucket.partition("@")
        self._account = self._host.partition(".")[0] or self.setting("account_name")
        self.endpoint = self.setting("endpoint")
        emulated = is_set(self.setting("use_emulator"))
        self.sends_token = not emulated and self._login_type not in ("access_key", "none")
        is_fabric = "fabric" in self._host or is_set(self.setting("use_fabric_endpoint"))
        is_static = self._login_type in ("access_key", "bearer_token", "sas_token", "none")
        self.can_sign = is_static and not (emulated or is_fabric or self.setting("encryption_key"))

    def store(self, **settings: Any) -> Any:
        return AzureStore.from_url(f"abfs://{self.bucket}", config=self.options, **settings)  # type: ignore[arg-type]

    def bucket_url(self) -> str:
        endpoint = self.endpoint or f"https://{self._account}.blob.core.windows.net"
        return f"{endpoint.rstrip('/')}/{self._container}"

    def sign(self, method: str, url: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        headers = headers | {"x-ms-version": "2023-11-03", "x-ms-date": formatdate(usegmt=True)}
        if method == "PUT":
            headers["x-ms-blob-type"] = "BlockBlob"
        if self._login_type == "sas_token":
            url += ("&" if "?" in url else "?") + self._sas_query()
        elif self._login_type == "bearer_token":
            headers["Authorization"] = f"Bearer {self.setting('token')}"
        elif self._login_type == "access_key":
            signature = self._signature(method, url, {k.lower(): v for k, v in headers.items()})
            headers["Authorization"] = f"SharedKey {self._account}:{signature}"
        return url, headers

    def _sas_query(self) -> str:
        # The user's token may or may not have an escaped signature.
        return str(self.setting("sas_key")).lstrip("?").replace("+", "%2B")

    def _signature(self, method: str, url: str, headers: Mapping[str, str]) -> str:
        parts = urlsplit(url)
        lines = [method, *(headers.get(name, "") for name in _SIGNED_HEADERS)]
        lines += (f"{k}:{v}" for k, v in sorted(headers.items()) if k.startswith("x-ms-"))
        lines.append(f"/{self._account}{parts.path}")
        lines += (f"{k.lower()}:{v}" for k, v in sorted(parse_qsl(parts.query)))
        key = base64.b64decode(self.setting("account_key"))
        return base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()


def _credential_type(settings: Mapping[str, Any]) -> str | None:
    if (explicit_type := settings.get("credential_type", "auto")) != "auto":
        return str(explicit_type)
    present = (
        name for name in _CREDENTIAL_TYPES if settings.get(name) not in (None, "", False, "false")
    )
    return next(map(_CREDENTIAL_TYPES.get, present), None)
