"""The services other than S3, each against a mock on loopback."""

import base64
import json
import os

import pytest

import stoker
from stoker.errors import OptionError, SourceNotFoundError

from servers.mocks import Azure, Google, Hub, Mock, Web, WholeFiles
from support import comparable, write_shards

pytestmark = pytest.mark.usefixtures("cache", "offline")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Five shards as a dict of names and bytes, and the rows that they hold."""
    folder = tmp_path_factory.mktemp("shards")
    data = stoker.open(write_shards(folder, 10, 5)).select_columns(["__key__", "cls"])
    return {path.name: path.read_bytes() for path in folder.iterdir()}, comparable(data[:])


def under(folder, objects):
    return {f"{folder}/{name}": data for name, data in objects.items()}


def read(source, **storage_options):
    data = stoker.open(source, storage_options=storage_options)
    return comparable(data.select_columns(["__key__", "cls"])[:])


def test_google_cloud_storage(shards):
    with Mock(Google, under("a b", shards[0])) as server:
        options = {"endpoint_url": server.url, "bearer_token": "dummy"}
        for source in ("gs://bucket/a b", "gcs://bucket/a b/train-00{0..4}.tar", "gs://bucket/a*"):
            assert read(source, **options) == shards[1]
    assert {headers["Authorization"] for _, headers in server.log} == {"Bearer dummy"}


def test_azure_blob_storage(shards):
    with Mock(Azure, under("data", shards[0])) as server:
        options = {"endpoint": server.url, "account_name": "dummy"}
        key = base64.b64encode(b"dummy").decode()
        assert read("az://container/data/", account_key=key, **options) == shards[1]
        assert all(h["Authorization"].startswith("SharedKey dummy:") for _, h in server.log)
        assert read("az://container/data/tr*.tar", sas_token="sig=x", **options) == shards[1]
        assert "sig=x" in server.log[-1][0]


@pytest.mark.parametrize("handler", [Web, WholeFiles])
def test_web_servers_with_and_without_ranges(shards, handler):
    with Mock(handler, under("a b", shards[0]) | {"empty.tar": b""}) as server:
        source = f"{server.url}/a%20b/train-{{000..004}}.tar"
        assert read(source, headers={"X-Key": "1"}) == shards[1]
        assert {headers["X-Key"] for _, headers in server.log} == {"1"}
        server.log.clear()
        assert read(source) == shards[1]
        assert len(server.log) <= 10  # These requests only check the versions.
        with pytest.raises(SourceNotFoundError, match="cannot be listed, so name each"):
            read(f"{server.url}/a%20b/*.tar")
        with pytest.raises(stoker.DataError, match=r"empty\.tar"):
            read(f"{server.url}/empty.tar")


def test_signed_urls_and_passwords_work_and_are_never_shown(shards, cache):
    with Mock(Web, under("signed", shards[0]) | {"signed/bad.tar": b"x" * 600}) as server:
        root = server.url.replace("//", "//user:hunter2@") + "/signed"
        assert read(f"{root}/train-{{000..004}}.tar?sig=sesame") == shards[1]
        assert server.log[-1][1]["Authorization"] == "Basic dXNlcjpodW50ZXIy"
        texts = [str(path.read_bytes()) for path in cache.rglob("*") if path.is_file()]
        data = stoker.open(f"{root}/train-000.tar?sig=sesame")
        texts += [repr(data), str(data.config()), str(stoker.Loader(data, 1).state_dict())]
        for rest in ("bad.tar?", "none.tar?", "train-000.tar?x", "{bad.tar?"):
            with pytest.raises(stoker.StokerError, match=f"{server.url}/signed/") as caught:
                read(f"{root}/{rest}sig=sesame")
            texts.append(str(caught.value))
        for mark in "/?#":
            with pytest.raises(ValueError, match="In a password, write") as caught:
                read(f"{root.replace('hunter2', f'hunter2{mark}x')}/train-000.tar")
            texts.append(str(caught.value))
    assert not any("sesame" in text or "hunter2" in text for text in texts)


def test_files_that_differ_only_in_their_query_are_kept_apart(shards):
    with Mock(Web, shards[0]) as server:
        data = stoker.open(f"{server.url}/get?id=train-00{{0..4}}.tar", format="webdataset")
        assert data["cls"].tolist() == list(range(10))


def test_the_hugging_face_hub(shards, monkeypatch, tmp_path):
    old, new = "a" * 40, "b" * 40
    objects = under(f"{old}/data", shards[0]) | {f"{old}/README.md": b"hello"}
    objects[f"{new}/data/train-000.tar"] = shards[0]["train-004.tar"]
    with Mock(Hub, objects) as hub, Mock(Web, objects) as hub.cdn:
        hub.main = old
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        options, repo = {"endpoint": hub.url}, "hf://datasets/owner/name"
        for source in (repo, f"{repo}/data/*.tar", f"{repo}/data/train-{{000..004}}.tar"):
            assert read(source, **options) == shards[1]
        data = stoker.open(repo, storage_options=options)
        state = json.dumps(stoker.Loader(data, 1).state_dict())
        hub.main = new
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "another"))
        assert data["cls"].tolist() == list(range(10))
        assert read(repo, **options)["cls"][2] == [8, 9]
        assert read(f"{repo}@{old}/data", **options) == shards[1]
        with pytest.raises(stoker.StorageError, match="private or gated"):
            read(repo, token="hf_wrong", **options)
        with pytest.raises(SourceNotFoundError):
            read(f"{repo}/other", **options)
    assert "hf_dummy" not in state + str([dict(headers) for _, headers in hub.cdn.log])


def test_mistakes_in_urls_and_options_are_reported(s3):
    with pytest.raises(OptionError, match=r"Unknown URL scheme 's33'\. Did you mean 's3'"):
        s3.open("s33://bucket/a.tar")
    with pytest.raises(OptionError, match="regoin"):
        s3.open("s3://bucket/a.tar", {"regoin": "x"})
    with pytest.raises(OptionError, match="timeout"):
        s3.open("s3://bucket/a.tar", {"timeout": "long"})
    with pytest.raises(OptionError, match="not in the URL") as caught:
        s3.open("s3://key:hunter2@bucket/a.tar")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(SourceNotFoundError, match="s3://nothing/"):
        s3.open("s3://nothing/a.tar")
    assert not os.path.exists("s3:")
