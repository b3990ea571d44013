"""Credentials stay with the host that they were given for, and addresses are sent as written."""

import base64
import hmac
from urllib.parse import parse_qsl, urlsplit

import pytest

import stoker

from servers.mocks import Azure, Google, Hub, Mock, Web
from servers.tls import use_tls

pytestmark = pytest.mark.usefixtures("offline")

COMMIT = "c" * 40
LINES = ["one", "two"]
TEXT = b"one\ntwo\n"
AZURE_KEY = b"dummy"
AZURE = {"account_name": "dummy"}
S3 = {"key": "dummy", "secret": "dummy"}


def read(source, **options):
    return stoker.open(source, storage_options={"retries": 0} | options)["text"]


@pytest.fixture
def other():
    """Another host, which redirects once more to itself before it serves the file."""
    with Mock(Web, {"end": TEXT}) as server:
        server.intercept = lambda r: None if r.path == "/end" else (307, {"Location": "/end"})
        yield server


def redirect_to(other):
    def intercept(request):
        return (302, {"Location": f"{other.url}/start"}) if "a.txt" in request.path else None

    return intercept


def everything_sent_to(server):
    return str([(path, headers.items()) for path, headers in server.log]).lower()


def test_a_password_a_header_and_a_query_stay_on_their_web_server(other):
    with Mock(Web, {}) as first:
        first.intercept = redirect_to(other)
        url = first.url.replace("//", "//user:hush@") + "/a.txt?sig=hush"
        options = {"client_options": {"default_headers": {"Cookie": "hush"}}}
        assert read(url, headers={"X-Api-Key": "hush"}, **options) == LINES
    assert all(word in everything_sent_to(first) for word in ("basic", "x-api-key", "cookie"))
    assert not any(word in everything_sent_to(other) for word in ("hush", "authoriz", "referer"))


def test_credentials_follow_a_redirect_within_the_host_but_not_back_to_it():
    with Mock(Web, {"end": TEXT}) as first, Mock(Web, {}) as second:
        steps = {"/a.txt": "next", "/next": second.url}
        first.intercept = lambda r: r.path in steps and (301, {"Location": steps[r.path]})
        second.intercept = lambda r: (302, {"Location": f"{first.url}/end"})
        assert read(f"{first.url}/a.txt", headers={"X-Key": "1"}) == LINES
    sent = {(path, headers["X-Key"]) for path, headers in first.log}
    assert sent == {("/a.txt", "1"), ("/next", "1"), ("/end", None)}


def test_the_hubs_token_stays_on_the_hub(other):
    with Mock(Hub, {f"{COMMIT}/a.txt": TEXT}) as hub:
        hub.main, hub.cdn = COMMIT, other
        options = {"endpoint": hub.url, "token": "hf_dummy", "headers": {"X-Key": "hush"}}
        assert read("hf://datasets/owner/name/a.txt", **options) == LINES
        assert {headers["X-Key"] for _, headers in hub.log} == {"hush"}
        other.intercept = lambda request: (200, {}, b"[]")
        next_page = {"Link": f'<{other.url}/page>; rel="next"'}
        hub.intercept = lambda request: "/tree/" in request.path and (200, next_page, b"[]")
        with pytest.raises(stoker.StorageError):
            read("hf://datasets/owner/name", **options)
    assert "/page" in everything_sent_to(other)
    assert not any(word in everything_sent_to(other) for word in ("hush", "hf_dummy", "referer"))


@pytest.mark.parametrize(
    ("handler", "root", "options"),
    [
        (Google, "s3://bucket", S3 | {"token": "hush"}),
        (Google, "s3://bucket", S3 | {"headers": {"X-Key": "hush"}}),
        (Google, "gs://bucket", {"bearer_token": "hush"}),
        (Azure, "az://container", AZURE | {"sas_token": "sv=1&sig=hush"}),
        (Azure, "az://container", AZURE | {"token": "hush"}),
    ],
)
def test_a_buckets_credentials_stay_on_its_endpoint(other, handler, root, options):
    with Mock(handler, {"d/a.txt": TEXT}) as first:
        first.intercept = redirect_to(other)
        for source in (f"{root}/d/a.txt", f"{root}/d/"):
            assert read(source, endpoint_url=first.url, **options) == LINES
    assert all("hush" in path + str(headers) for path, headers in first.log)
    assert not any(word in everything_sent_to(other) for word in ("hush", "authoriz", "referer"))


def test_an_azure_identity_is_not_sent_to_a_third_party_endpoint(other):
    with pytest.raises(ValueError, match="could take a token or headers to another host"):
        read("az://container/a.txt", endpoint=other.url, **AZURE)
    assert other.log == []


def test_both_clients_sign_correctly_with_an_azure_key():
    def check(request):
        parts, headers = urlsplit(request.path), request.headers
        azure_headers = sorted(
            f"{k.lower()}:{v}" for k, v in headers.items() if k.startswith("x-ms-")
        )
        date = "" if headers["x-ms-date"] else headers["Date"]
        lines = [
            request.command,
            *[""] * 5,
            date,
            *[""] * 4,
            headers["Range"] or "",
            *azure_headers,
        ]
        lines += [f"/dummy{parts.path}", *map(":".join, sorted(parse_qsl(parts.query)))]
        signature = base64.b64encode(hmac.digest(AZURE_KEY, "\n".join(lines).encode(), "sha256"))
        return headers["Authorization"] != f"SharedKey dummy:{signature.decode()}" and (403,)

    with Mock(Azure, {f"é {n}/{k}.txt": TEXT for n in range(2) for k in "abc"}) as server:
        server.intercept = check
        options = AZURE | {
            "endpoint": server.url,
            "account_key": base64.b64encode(AZURE_KEY).decode(),
        }
        assert read("az://container/é 0", **options) == LINES * 3
        assert read("az://container/é 1", headers={"X-Key": "1"}, **options) == LINES * 3


def test_a_real_s3_server_accepts_the_signatures_of_both_clients(s3, tmp_path, monkeypatch):
    url, index_dir = s3.folder(), s3.folder()
    for name in ("a b+c=%20&.txt", "é/猫~*.txt"):
        s3.put(f"{url}/{name}", TEXT)
    options = {"headers": {"X-Key": "1", "X-Amz-Expected-Bucket-Owner": ""}, "requester_pays": True}
    assert s3.open(f"{url}/**/*.txt", options, index_dir=index_dir)["text"] == LINES * 2
    assert [seen.method for seen in s3.log].count("PUT") == 1
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path))
    assert s3.open(f"{url}/**/*.txt", index_dir=index_dir)["text"] == LINES * 2
    assert [seen.method for seen in s3.log].count("PUT") == 1


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Bb%3D%2f%7E+=.txt?s=%2B+%3d/", "/a%2Bb%3D%2f%7E+=.txt?s=%2B+%3d/"),
        ("/a//b/../c.txt", "/a//b/../c.txt"),
        ("/é 100%.txt", "/%C3%A9%20100%25.txt"),
    ],
)
def test_an_address_is_sent_as_it_was_written(written, sent):
    with Mock(Web, {}) as server:
        server.intercept = lambda request: (200, {"ETag": "1"}, TEXT)
        assert read(server.url + written) == LINES
    assert {path for path, _ in server.log} == {sent}


@pytest.mark.parametrize(
    ("location", "message"), [("/a.txt", "in a loop"), ("file:///a.txt", "no valid web address")]
)
def test_a_redirect_loop_or_an_invalid_location_is_reported(location, message):
    with Mock(Web, {}) as server, pytest.raises(stoker.StorageError, match=message):
        server.intercept = lambda request: (302, {"Location": location})
        read(f"{server.url}/a.txt")


def test_a_header_cannot_add_lines_to_a_request(other):
    with pytest.raises(ValueError, match="one line of text") as caught:
        read(f"{other.url}/a.txt", headers={"X-Key": "hush\r\nX-Other: 1"})
    assert "hush" not in str(caught.value) and other.log == []


def test_a_proxy_is_used_unless_the_host_is_excluded(other):
    with Mock(Web, {}) as proxy:
        proxy.intercept = lambda request: (200, {"ETag": "1"}, b"proxy\n")
        settings = {"proxy_url": proxy.url}
        assert read(f"{other.url}/a.txt", client_options=settings) == ["proxy"]
        settings["proxy_excludes"] = "127.0.0.1"
        assert read(f"{other.url}/a.txt", client_options=settings) == LINES


def test_tls_is_verified_and_a_redirect_cannot_downgrade_it(other, tmp_path):
    server = Mock(Web, {"b.txt": TEXT})
    trusting = {"root_certificate": use_tls(server, tmp_path / "pem")}
    server.intercept, url = redirect_to(other), server.url
    with server:
        with pytest.raises(stoker.StorageError, match="certificate is not trusted"):
            read(f"{url}/b.txt")
        assert read(f"{url}/b.txt", client_options=trusting) == LINES
        with pytest.raises(stoker.StorageError, match="from https to http"):
            read(f"{url}/a.txt", client_options=trusting)
        assert read(f"{url}/a.txt", client_options=trusting | {"allow_http": True}) == LINES
