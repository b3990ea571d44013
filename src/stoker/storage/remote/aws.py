"""Amazon S3 and compatible services.

A setting is taken from `storage_options`, or else from the environment, or else from the profile.
"""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from obstore.store import S3Store

from stoker.errors import OptionError, StorageError, require
from stoker.storage.remote.failures import RequestError
from stoker.storage.remote.service import Service, is_set

_CREDENTIAL_NAMES = ("access_key_id", "secret_access_key", "token")
# These options are resolved in this module, and are not passed to obstore as they are.
_RESOLVED_HERE = (*_CREDENTIAL_NAMES, "profile", "endpoint", "endpoint_url_s3", "default_region")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_PROFILE_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}


class Amazon(Service):
    prefixes = ("aws_",)
    aliases = {  # noqa: RUF012
        "key": "access_key_id",
        "secret": "secret_access_key",
        "session_token": "token",
        "endpoint_url": "endpoint",
        "region_name": "region",
        "requester_pays": "request_payer",
    }
    own_hosts = (".amazonaws.com", ".amazonaws.com.cn")
    version_parameter = "versionId"

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        super().__init__(bucket, options)
        options, variables = self.options, self.variables
        has_explicit_login = options.get("access_key_id") or options.get("profile")
        self._anonymous = is_set(
            options.get("skip_signature") if has_explicit_login else self.setting("skip_signature")
        )
        self._keys = None if self._anonymous else self._given_keys()
        needs_lookup = not (self._anonymous or self._keys)
        profile: dict[str, Any] = {}
        # botocore takes a quarter of a second to import, so it is imported only when needed.
        if needs_lookup or any(
            os.path.exists(_profile_file_path(*file)) for file in _PROFILE_FILES.items()
        ):
            profile = self._read_profile(needs_lookup)
        endpoints = [options.get("endpoint_url_s3"), options.get("endpoint")]
        endpoints += map(os.environ.get, _ENDPOINT_VARIABLES)
        if not (self._anonymous or options.get("access_key_id")):
            endpoints.append(profile.get("endpoint_url"))
        self.endpoint = next(filter(None, endpoints), None)
        sources = options, variables, profile
        regions = (source.get(name) for source in sources for name in ("region", "default_region"))
        self._regions = [next(filter(None, regions), "us-east-1")]
        self.sends_token = bool(
            self.credentials()["token"] or self.setting("sse_customer_key_base64")
        )
        self.can_sign = not is_set(self.setting("s3_express"))

    def _given_keys(self) -> dict[str, Any] | None:
        """Returns the keys from the options or the environment, or None to look them up."""
        key = self.options.get("access_key_id")
        if not key and (self.options.get("profile") or "access_key_id" not in self.variables):
            return None
        keys = {name: self.setting(name) or None for name in _CREDENTIAL_NAMES}
        if keys["access_key_id"] != self.variables.get("access_key_id"):
            # A token in the environment belongs to the key in the environment.
            keys["token"] = self.options.get("token") or None
        if not keys["secret_access_key"]:
            raise OptionError('An AWS key needs its secret. Pass "secret" in storage_options.')
        return keys

    def _read_profile(self, with_credentials: bool) -> dict[str, Any]:
        """Returns the profile's settings, and loads its credentials if `with_credentials`."""
        session = require("botocore.session", "remote").Session(profile=self.options.get("profile"))
        try:
            with _loading_credentials():
                profile = dict(session.get_scoped_config())
        except StorageError:
            if with_credentials or self.options.get("profile"):
                raise
            return {}  # The keys that were given do not depend on a profile.
        if with_credentials:
            with _loading_credentials():
                self._botocore_credentials = session.get_credentials()
            if self._botocore_credentials is None:
                raise StorageError(
                    "No AWS credentials were found. Set them up as for the AWS command line, or "
                    'pass storage_options={"anon": True} for a public bucket.'
                )
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        return profile | dict(services.get("s3", {}))

    def credentials(self) -> dict[str, Any]:
        if self._anonymous:
            return dict.fromkeys(_CREDENTIAL_NAMES, "")
        if self._keys:
            return self._keys
        with _loading_credentials():
            keys = self._botocore_credentials.get_frozen_credentials()
        return dict(zip(_CREDENTIAL_NAMES, keys, strict=False))

    def switch_region(self, region: str) -> bool:
        if region in self._regions or not re.fullmatch(r"[a-z0-9-]+", region):
            return False
        self._regions.append(region)
        return True

    def store(self, **settings: Any) -> Any:
        config = {name: value for name, value in self.options.items() if name not in _RESOLVED_HERE}
        config |= {"region": self._regions[-1], "skip_signature": self._anonymous}
        if self.endpoint:  # obstore gives this name priority, so no variable can override it.
            config["aws_endpoint_url_s3"] = self.endpoint
        settings["credential_provider"] = self.provide_credentials
        return S3Store(self.bucket, config=config, **settings)  # type: ignore[arg-type]

    def bucket_url(self) -> str:
        virtual = is_set(self.setting("virtual_hosted_style_request"))
        if self.endpoint:
            return self.endpoint.rstrip("/") + ("" if virtual else f"/{self.bucket}")
        host = f"s3.{self._regions[-1]}.amazonaws.com"
        return f"https://{self.bucket}.{host}" if virtual else f"https://{host}/{self.bucket}"

    def sign(self, method: str, url: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        if self._anonymous:
            return url, headers
        auth, awsrequest, config, credentials = (
            require(f"botocore.{name}", "remote")
            for name in ("auth", "awsrequest", "config", "credentials")
        )
        # Proxies may rewrite other headers, so only Amazon's own are signed.
        amazon_headers = {k: v for k, v in headers.items() if k.lower().startswith("x-amz-")}
        if is_set(self.setting("request_payer")):
            amazon_headers["x-amz-request-payer"] = "requester"
        if "list-type=" not in url:
            amazon_headers |= self._encryption_headers(writing=method == "PUT")
        request = awsrequest.AWSRequest(method, url, amazon_headers)
        request.context["client_config"] = config.Config(s3={"payload_signing_enabled": False})
        keys = credentials.Credentials(*map(self.credentials().get, _CREDENTIAL_NAMES))
        auth.S3SigV4Auth(keys, "s3", self._regions[-1]).add_auth(request)
        other_headers = {k: v for k, v in headers.items() if k not in request.headers}
        return url, other_headers | dict(request.headers)

    def _encryption_headers(self, writing: bool) -> dict[str, str]:
        prefix = "x-amz-server-side-encryption"
        if key := self.setting("sse_customer_key_base64"):
            digest = hashlib.md5(base64.b64decode(key), usedforsecurity=False).digest()
            return {
                f"{prefix}-customer-algorithm": "AES256",
                f"{prefix}-customer-key": key,
                f"{prefix}-customer-key-MD5": base64.b64encode(digest).decode(),
            }
        setting_names = {
            prefix: "server_side_encryption",
            f"{prefix}-aws-kms-key-id": "sse_kms_key_id",
        }
        return {
            header: self.setting(setting)
            for header, setting in setting_names.items()
            if writing and self.setting(setting)
        }


def _profile_file_path(variable: str, default: str) -> str:
    return os.path.expanduser(os.path.expandvars(os.environ.get(variable, default)))


@contextmanager
def _loading_credentials() -> Iterator[None]:
    """Turns botocore's errors into `RequestError` if they can be retried, or `StorageError`."""
    errors = require("botocore.exceptions", "remote")
    try:
        yield
    except (errors.ConnectionError, errors.HTTPClientError, errors.MetadataRetrievalError):
        raise RequestError("no credentials could be obtained") from None
    except (errors.BotoCoreError, errors.ClientError) as error:
        raise StorageError(f"The AWS credentials cannot be loaded: {error}") from None
