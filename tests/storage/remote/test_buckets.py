"""The settings, permissions and odd replies of S3, Google Cloud Storage and Azure."""

import base64
import gzip
import json
from urllib.parse import parse_qsl, urlsplit

import pytest

import stoker
from stoker.storage.locate import find_sibling, locate

from servers.mocks import Azure, Google, Mock, Transcoding, Web
from servers.tls import use_tls

pytestmark = pytest.mark.usefixtures("offline")

KEYS = {"key": "given", "secret": "dummy"}
IMPERSONATION_PATH = (
    "/v1/projects/-/serviceAccounts/dummy@dummy.iam.gserviceaccount.com:generateAccessToken"
)
DENIED = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"


def read(source, **options):
    return stoker.open(source, storage_options={"retries": 0} | options)["text"]


def signed_for(headers):
    """Returns the key and the region of an S3 signature."""
    key, _, region, *_ = headers["Authorization"].partition("Credential=")[2].split("/")
    return key, region


@pytest.fixture
def bucket():
    with Mock(Google, {"d/a.txt": b"right\n"}) as server:
        yield server


@pytest.fixture
def keys_in_variables(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "variable")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_s3_options_override_environment_variables(
    bucket, monkeypatch, keys_in_variables, variable
):
    with Mock(Google, {"d/a.txt": b"other\n"}) as other:
        monkeypatch.setenv(variable, other.url)
        assert read("s3://bucket/d") == ["other"]
        assert {headers["x-amz-security-token"] for _, headers in other.log} == {"variable"}
        monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
        monkeypatch.setenv("AWS_REGION", "variable")
        for endpoint in (
            {"endpoint_url": bucket.url},
            {"client_kwargs": {"endpoint_url": bucket.url}},
        ):
            assert read("s3://bucket/d", region="eu-north-1", **KEYS, **endpoint) == ["right"]
    assert {signed_for(headers) for _, headers in bucket.log} == {("given", "eu-north-1")}
    assert not any("variable" in str(headers) for _, headers in bucket.log)


def test_google_and_azure_options_override_environment_variables(
    bucket, monkeypatch, outside_world
):
    for name in ("GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT", "AZURITE_BLOB_STORAGE_URL"):
        monkeypatch.setenv(name, outside_world.url)
    for name in ("GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_TOKEN"):
        monkeypatch.setenv(name, "variable")
    for name in ("GOOGLE_SKIP_SIGNATURE", "AZURE_STORAGE_USE_EMULATOR", "AZURE_SKIP_SIGNATURE"):
        monkeypatch.setenv(name, "true")
    assert read("gs://bucket/d", endpoint_url=bucket.url, bearer_token="given") == ["right"]
    assert {headers["Authorization"] for _, headers in bucket.log} == {"Bearer given"}
    with Mock(Azure, bucket.objects) as azure:
        options = {"account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()}
        assert read("az://container/d", endpoint=azure.url, **options) == ["right"]
    assert all(headers["Authorization"].startswith("SharedKey") for _, headers in azure.log)


def test_a_profile_gives_its_region_and_endpoint_to_keys_in_variables(
    bucket, tmp_path, monkeypatch, keys_in_variables
):
    config = "[default]\nregion = eu-west-3\nservices = own\n"
    (tmp_path / "config").write_text(f"{config}[services own]\ns3 =\n  endpoint_url = {bucket.url}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert read("s3://bucket/d") == ["right"]
    assert {signed_for(headers) for _, headers in bucket.log} == {("variable", "eu-west-3")}


@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("source", ["d/", "d/{a,b,c}.txt"])
def test_the_region_that_a_bucket_names_is_used(bucket, status, source):
    bucket.objects |= {"d/b.txt": b"b\n", "d/c.txt": b"c\n"}
    moved = status, {"x-amz-bucket-region": "ap-south-1"}
    bucket.intercept = lambda request: signed_for(request.headers)[1] != "ap-south-1" and moved
    assert read(f"s3://bucket/{source}", endpoint_url=bucket.url, **KEYS) == ["right", "b", "c"]
    assert "object_store" in bucket.log[-1][1]["User-Agent"]  # obstore is used again.


def test_a_region_that_never_works_is_an_error(bucket):
    bucket.intercept = lambda request: (301, {"x-amz-bucket-region": "ap-south-1"})
    with pytest.raises(stoker.StorageError, match="in another region"):
        read("s3://bucket/d/", endpoint_url=bucket.url, **KEYS)


def restrict_access(server, listable):
    """Denies listings outside a prefix and answers 403 for a missing key, as S3 does."""

    def intercept(request):
        parts = urlsplit(request.path)
        if "list-type" in (query := dict(parse_qsl(parts.query))):
            return not query.get("prefix", "").startswith(listable) and DENIED
        name = parts.path.removeprefix("/bucket/")
        return (name not in server.objects or "private" in name) and DENIED

    server.intercept = intercept


def test_a_folder_opens_under_a_policy_for_its_prefix(bucket):
    restrict_access(bucket, "d/")
    options = KEYS | {"endpoint_url": bucket.url}
    assert read("s3://bucket/d", **options) == read("s3://bucket/d/", **options) == ["right"]
    bucket.objects["d/private.idx"] = b"x"
    files = locate(["s3://bucket/d/a.txt"], options)
    assert find_sibling(files, "a.idx") is None
    with pytest.raises(stoker.StorageError, match=r"private\.idx cannot be read.*403"):
        find_sibling(files, "private.idx")


def test_many_named_objects_open_without_permission_to_list(bucket):
    bucket.objects |= {f"d/{n:02}.txt": b"x" * n for n in range(70)}
    restrict_access(bucket, ())
    options = KEYS | {"endpoint_url": bucket.url}
    files = locate(["s3://bucket/d/{00..69}.txt"], options)
    assert files.sizes.tolist() == list(range(70)) and find_sibling(files, "a.idx") is None
    with pytest.raises(stoker.StorageError, match=r"70\.txt cannot be read.*A missing object"):
        locate(["s3://bucket/d/{00..70}.txt"], options)
    with pytest.raises(stoker.StorageError, match=r"d/ cannot be listed.*403"):
        locate(["s3://bucket/d/*.txt"], options)
    bucket.intercept = lambda request: (403, {}, b"<Code>ExpiredToken</Code>")
    with pytest.raises(stoker.StorageError, match="ExpiredToken"):
        find_sibling(files, "a.idx")


@pytest.mark.parametrize(
    ("handler", "root"),
    [(Google, "s3://bucket"), (Google, "gs://bucket"), (Azure, "az://container")],
)
def test_objects_with_unusual_names_and_headers_are_read(handler, root):
    objects = {"d/a.txt": b"a\n", "d/b//c.txt": b"c\n", "d/b/../x.log": b"x", "d/e.txt": b"e\n"}
    with Mock(handler, objects) as server:
        options = {"endpoint_url": server.url, "anon": True}
        options |= {"account_name": "dummy"} if handler is Azure else {}
        assert read(f"{root}/d/*.txt", **options) == ["a", "e"]
        server.extra = {"Content-Disposition": 'attachment; filename="é.txt"'}
        assert read(f"{root}/d/e.txt", **options) == ["e"]
        assert read(f"{root}/d/b//c.txt", **options) == ["c"]


def test_gzip_encoded_google_objects_are_read_according_to_their_suffix():
    text = {name: f"{name}\n".encode() * 500 for name in ("a.txt", "b.txt", "c.txt.gz", "e.txt")}
    objects = {f"d/{name}": gzip.compress(data) for name, data in text.items()}
    with Mock(Transcoding, objects | {"d/b.txt": text["b.txt"]}) as server:
        options = {"endpoint_url": server.url, "anon": True}
        assert read("gs://bucket/d/a.txt", **options) == ["a.txt"] * 500
        assert read("gs://bucket/d", **options) == [name for name in text for _ in range(500)]
        server.objects["d/0.txt"] = b"plain\n"
        with pytest.raises(stoker.StorageError, match=r"a\.txt is stored with Content-Encoding"):
            read("gs://bucket/d/{0,a}*", **options)


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    """A mock of Google's token exchange and impersonation services."""
    answers = {
        "/sts": {"access_token": "federated", "expires_in": 3600},
        IMPERSONATION_PATH: {"accessToken": "acting", "expireTime": "2999-01-01T00:00:00Z"},
    }
    use_tls(server := Mock(Web, {}), tmp_path / "pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "pem"))
    with server:
        server.intercept = lambda request: (200, {}, json.dumps(answers[request.path]).encode())
        yield server


@pytest.mark.parametrize("token", ["federated", "acting"])
def test_federated_and_impersonated_google_credentials(
    bucket, tokens, tmp_path, monkeypatch, token
):
    (tmp_path / "subject").write_text("dummy")
    info = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{tokens.url}/sts",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    if token == "acting":
        info["service_account_impersonation_url"] = tokens.url + IMPERSONATION_PATH
    (path := tmp_path / "credentials.json").write_text(json.dumps(info))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    assert read("gs://bucket/d", endpoint_url=bucket.url) == ["right"]
    assert {headers["Authorization"] for _, headers in bucket.log} == {f"Bearer {token}"}
    assert read("gs://bucket/d", endpoint_url=bucket.url, anon=True) == ["right"]
    assert bucket.log[-1][1]["Authorization"] is None


def test_missing_google_credentials_are_reported(bucket, tmp_path):
    with pytest.raises(stoker.StorageError, match=r"No usable Google credentials.*anon"):
        read("gs://bucket/d", endpoint_url=bucket.url)
    with pytest.raises(stoker.StorageError, match="Google credentials cannot be read: No such"):
        read("gs://bucket/d", endpoint_url=bucket.url, service_account=str(tmp_path / "none"))
