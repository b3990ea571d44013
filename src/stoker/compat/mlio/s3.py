"""Objects in S3, read through Stoker's remote storage and its cache."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from stoker.compat.mlio.stores import (
    CompressibleStore,
    Compression,
    Predicate,
    as_list,
    filter_and_sort,
)
from stoker.compat.mlio.streams import FileStream, InputStream
from stoker.errors import OptionError, SourceNotFoundError
from stoker.storage.locate import collect
from stoker.storage.remote.listing import Lister


def supports_s3() -> bool:
    """Returns whether S3 can be read, which needs Stoker's `remote` extra."""
    return find_spec("obstore") is not None


def initialize_aws_sdk() -> None:
    """Does nothing, because the client starts when it is first used."""


def deallocate_aws_sdk() -> None:
    """Does nothing, because the client ends with the process."""


class S3Client:
    """The credentials and settings for reading from S3.

    Without keys, credentials are looked up in the same way as by the AWS command line.

    Args:
        access_key_id: The access key ID.
        secret_key: The secret access key.
        session_token: The token of temporary credentials.
        profile: The name of an AWS profile.
        region: The region of the buckets.
        use_https: Whether to use HTTPS, unless the endpoint names its own scheme.
        endpoint_url: The address of an S3-compatible service. The default comes from
            `AWS_ENDPOINT_URL_S3` or `AWS_ENDPOINT_URL`.
    """

    def __init__(
        self,
        access_key_id: str = "",
        secret_key: str = "",
        session_token: str = "",
        profile: str = "",
        region: str = "",
        use_https: bool = True,
        *,
        endpoint_url: str = "",
    ) -> None:
        endpoint = (
            endpoint_url or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL") or ""
        )
        if not (endpoint or use_https):
            endpoint = f"s3.{region or os.getenv('AWS_REGION') or 'us-east-1'}.amazonaws.com"
        if endpoint and "://" not in endpoint:
            endpoint = f"{'https' if use_https else 'http'}://{endpoint}"
        options = {
            "key": access_key_id,
            "secret": secret_key,
            "session_token": session_token,
            "profile": profile,
            "region": region,
            "endpoint_url": endpoint,
        }
        self._options = {name: value for name, value in options.items() if value}

    def _lister(self, **extra_options: Any) -> Lister:
        return Lister(self._options | extra_options)


class S3Object(CompressibleStore):
    """An object in S3, which is read through Stoker's download cache.

    Args:
        client: The credentials and settings.
        uri: The object's address, as `s3://bucket/key`.
        version_id: The version to read. The default is the latest.
        compression: How the object is compressed. The default infers it from the suffix.

    Raises:
        ValueError: If `uri` is not an S3 URI.

    Example:
        >>> from stoker.compat import mlio
        >>> client = mlio.S3Client("key", "secret", endpoint_url="http://127.0.0.1:9000")
        >>> mlio.S3Object(client, "s3://bucket/train.csv")
        <S3Object s3://bucket/train.csv>
    """

    def __init__(
        self,
        client: S3Client,
        uri: str,
        version_id: str = "",
        compression: Compression = Compression.INFER,
    ) -> None:
        super().__init__(f"{uri}@{version_id}" if version_id else uri, compression, uri)
        self._client, self._uri = client, _normalized_uri(uri)
        self._version = {"version_id": version_id} if version_id else {}

    def _open(self) -> InputStream:
        store = self._client._lister(**self._version).store
        if (entry := store.find(self._uri)) is None:
            raise SourceNotFoundError(f"{self.id} does not exist.")
        return FileStream(collect(store, [entry], None).open(0))


def list_s3_objects(
    client: S3Client,
    uris: str | Sequence[str] | None = None,
    pattern: str | None = "",
    predicate: Predicate | None = None,
    compression: Compression = Compression.INFER,
    *,
    uri: str | None = None,
) -> list[S3Object]:
    """Lists the objects whose URIs start with the given prefixes.

    Args:
        client: The credentials and settings.
        uris: One prefix, such as `s3://bucket/train/`, or a list of them.
        pattern: A glob that the whole URI must match.
        predicate: A function of the URI that returns whether to keep the object.
        compression: The compression of every object.
        uri: Another name for `uris`.

    Returns:
        The objects under each prefix in turn, in natural order.

    Raises:
        ValueError: If a prefix is not an S3 URI, or unless exactly one of `uris` and `uri` is
            given.
    """
    prefixes = [*map(_normalized_uri, as_list("uris", uris, uri))]
    listings = map(client._lister().starting_with, prefixes)
    object_uris = (
        name for names in listings for name in filter_and_sort(names, pattern, predicate)
    )
    return [S3Object(client, name, compression=compression) for name in object_uris]


def _normalized_uri(uri: str) -> str:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    if not uri.startswith("s3://") or not bucket or ":" in bucket:
        raise OptionError("An S3 URI has the form s3://bucket/key.")
    return f"s3://{bucket}/{key}"
