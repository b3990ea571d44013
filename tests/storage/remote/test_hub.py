"""The Hugging Face Hub: rate limits, kinds of repository and pinned commits."""

import shutil

import pytest

import stoker
from stoker.storage.locate import find_sibling, locate

from servers.mocks import Hub, Mock, Web

pytestmark = pytest.mark.usefixtures("offline")

OLD, NEW = "a" * 40, "b" * 40
REPO = "hf://datasets/owner/name"


@pytest.fixture
def hub():
    objects = {f"{OLD}/d/{name}.txt": f"{name}\n".encode() for name in "abc"}
    with Mock(Hub, objects) as server, Mock(Web, objects) as server.cdn:
        server.main = OLD
        server.options = {"endpoint": server.url, "token": "hf_dummy", "retries": 1}
        yield server


def test_a_file_is_resolved_once_until_its_signature_expires(hub, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "0")
    hub.objects[f"{OLD}/big"] = data = bytes(range(256)) * 8000
    files, starts = locate([f"{REPO}/big"], hub.options), range(1, len(data), 200_000)
    for resolves in (1, 1, 2):
        if resolves == 2:
            expired = hub.cdn.log[-1][0]
            hub.cdn.intercept = lambda request, old=expired: request.path == old and (403,)
        pieces = files.read([0] * len(starts), starts, [9] * len(starts))
        assert list(pieces) == [data[start:][:9] for start in starts]
        assert sum("/resolve/" in path for path, _ in hub.log) == resolves


@pytest.mark.parametrize(
    ("limited", "headers", "wait"),
    [
        ("/resolve/", {"RateLimit": '"resolvers";r=0;t=271'}, 271),
        ("cursor=", {"RateLimit": '"api";r=0;t=42'}, 42),
        ("expand=", {"Retry-After": "99999", "RateLimit": '"api";r=7;t=42'}, 600),
    ],
)
def test_a_rate_limit_is_waited_out(hub, fetcher_with, tmp_path, limited, headers, wait):
    fetcher_with(f"""
        import asyncio
        async def sleep(seconds, sleep=asyncio.sleep):
            if seconds > 1:
                open({str(tmp_path)!r} + f"/waited-{{int(seconds)}}", "w").close()
            await sleep(0)
        asyncio.sleep = sleep
    """)
    answers = iter([(429, headers)])
    hub.intercept = lambda request: limited in request.path and next(answers, None)
    assert stoker.open(REPO, storage_options=hub.options)["text"] == ["a", "b", "c"]
    assert [path.name for path in tmp_path.iterdir()] == [f"waited-{wait}"]


@pytest.mark.parametrize("kind", ["", "models/", "buckets/"])
def test_model_repositories_and_buckets_can_be_read(hub, kind):
    for path in ("", "/d", "/d/*.txt", "/d/{a,b,c}.txt"):
        data = stoker.open(f"hf://{kind}owner/name{path}", storage_options=hub.options)
        assert data["text"] == ["a", "b", "c"]
    assert all(path.startswith(f"/api/{kind or 'models/'}") for path, _ in hub.log if "api" in path)


def test_a_file_that_changes_in_a_bucket_is_an_error(hub, cache):
    files = locate(["hf://buckets/owner/name/d/a.txt"], hub.options)
    hub.objects[f"{OLD}/d/a.txt"] = b"z\n"
    with pytest.raises(stoker.StorageError, match="has changed since it was indexed"):
        files.read_bytes(0)
    shutil.rmtree(cache)
    assert locate(["hf://buckets/owner/name/d/a.txt"], hub.options).read_bytes(0) == b"z\n"


def test_a_file_that_was_not_listed_comes_from_the_same_commit(hub):
    files = locate([f"{REPO}/d/a.txt"], hub.options)
    hub.main = NEW
    hub.objects[f"{NEW}/d/b.txt"] = b"z\n"
    assert (
        find_sibling(files, "b.txt").read_bytes(0) == b"b\n"
        and find_sibling(files, "x.txt") is None
    )


def test_a_gated_repository_says_what_to_do(hub):
    hub.intercept = lambda r: "/resolve/" in r.path and (403, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(stoker.StorageError, match="Accept its terms"):
        stoker.open(REPO, storage_options=hub.options)
