"""Reading from a real S3 server, through a proxy that injects faults."""

import os
import pickle
import random

import numpy as np
import pytest

import stoker
from stoker.storage.locate import locate

from servers.proxy import FAULTS
from servers.s3 import KEY, SECRET
from support import comparable, picture, ranks, write_noise, write_shards, write_tar

MIB = 1 << 20


def epoch(data, batch_size=8, **options):
    with stoker.Loader(data, batch_size, **{"shuffle": True, **options}) as loader:
        return [comparable(batch) for batch in loader]


@pytest.fixture(scope="module")
def noise(tmp_path_factory, s3_server):
    """24 MB in three shards: the local folder, and its URL."""
    folder = write_noise(tmp_path_factory.mktemp("noise"), shards=3, count=80)
    return folder, s3_server.upload(folder)


def test_shards_equal_their_local_copies(s3, tmp_path):
    local = stoker.open(write_shards(tmp_path, 8, 4))
    url = s3.upload(tmp_path)
    for source in (url, f"{url}/", f"{url}/train-*.tar", f"{url}/train-{{000..003}}.tar"):
        assert epoch(s3.open(source)) == epoch(local)
    assert comparable(s3.open(f"{url}/train-001.tar")[1]) == comparable(local[3])


def test_an_image_folder_equals_its_local_copy(s3, tmp_path):
    names = ["a/1.jpg", "a/x y+z%20&=.jpg", "a-b/é猫.jpg", "a/sub/[2].jpg", "b/#1?.jpg", "b/0.jpg"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(picture(number))
    assert epoch(s3.open(s3.upload(tmp_path)), 2) == epoch(stoker.open(tmp_path), 2)


def test_local_compressed_and_remote_files_can_be_mixed(s3, tmp_path):
    paths = [
        write_tar(tmp_path / name, {f"{name[0]}.txt": name.encode()}, mode=mode)
        for name, mode in (("a.tar", "w"), ("b.tar.gz", "w:gz"), ("c.tar", "w"))
    ]
    data = s3.open([paths[0], s3.upload(paths[1]), s3.upload(paths[2])])
    assert epoch(data, 1) == epoch(stoker.open(paths), 1)
    assert comparable(pickle.loads(pickle.dumps(data))[:]) == comparable(data[:])


def test_random_ranges_and_seeks_give_the_right_bytes(s3, noise):
    folder, url = noise
    files, rng = locate([url], s3.options), np.random.default_rng(0)
    contents = [path.read_bytes() for path in sorted(folder.iterdir())]
    numbers = rng.integers(3, size=200)
    starts = rng.integers(5, size=200) * MIB + rng.integers(2, size=200) * (MIB - 1)
    lengths = rng.choice([0, 1, 2, 999, MIB], 200)
    expected = [contents[n][s : s + k] for n, s, k in zip(numbers, starts, lengths, strict=True)]
    assert files.store.peek(files, numbers, starts, lengths).tobytes() == b"".join(expected)
    assert list(files.read(numbers, starts, lengths)) == expected
    with files.open(1) as file:
        assert file.seek(-5, os.SEEK_END) == len(contents[1]) - 5
        assert (file.read(9), file.read(1)) == (contents[1][-5:], b"")
        file.seek(MIB - 3)
        assert file.read() == contents[1][MIB - 3 :]
    with open(files.local_path(2), "rb") as copy:
        assert copy.read() == contents[2]


@pytest.mark.parametrize("lanes", [0, 3])
def test_faults_on_one_request_in_twenty_change_no_byte(s3, tmp_path, noise, lanes):
    for number in range(100):
        write_tar(tmp_path / f"{number:03}.tar", {f"{number}.bin": os.urandom(3000)})
    url, counter = s3.upload(tmp_path), iter(range(10**6))

    def fault(seen):
        kind, rest = divmod(next(counter), 20)
        return None if rest else FAULTS[kind % len(FAULTS)]

    s3.fault = fault
    data = s3.open([url, noise[1]], {"timeout": 0.5})
    assert epoch(data, lanes=lanes) == epoch(stoker.open([tmp_path, noise[0]]), lanes=lanes)
    assert {seen.fault for seen in s3.log} == {None, *FAULTS}


def test_faults_while_training_change_no_byte(s3, noise, empty_chunks):
    data = s3.open(noise[1], {"timeout": 0.5})
    empty_chunks()
    rng, s3.log = random.Random(0), []

    def fault(seen):
        attempts = sum((old.path, old.range) == (seen.path, seen.range) for old in s3.log)
        return rng.choice(FAULTS) if attempts <= 3 and rng.random() < 0.4 else None

    s3.fault = fault
    assert epoch(data, lanes=2) == epoch(stoker.open(noise[0]), lanes=2)
    assert any(seen.fault for seen in s3.log)


def test_an_interrupted_read_resumes_inside_a_member(s3, tmp_path):
    member = os.urandom(8 * MIB)
    url = s3.upload(write_tar(tmp_path / "a.tar", {"a.bin": member, "b.bin": b"b"}))
    data = s3.open(url)
    s3.log, cuts = [], iter(["cut"])
    s3.fault = lambda seen: next(cuts, None)
    assert data["bin"] == [member, b"b"]
    first, second = s3.downloads
    start, resumed = (int(seen.range[6:].split("-")[0]) for seen in (first, second))
    assert start < resumed <= start + first.sent
    assert data["bin"] == [member, b"b"] and len(s3.downloads) == 2


@pytest.mark.parametrize("fault", ["503", "drop", "cut", "stall"])
def test_a_persistent_failure_is_raised_and_never_skipped(s3, tmp_path, empty_chunks, fault):
    write_shards(tmp_path, 4, 1)
    data = s3.open(s3.upload(tmp_path), {"retries": 1, "timeout": 2 if fault == "stall" else 60})
    empty_chunks()
    s3.fault = lambda seen: fault
    with pytest.raises(stoker.StorageError, match=r"train-000.tar cannot be read after 2 att.*key"):
        epoch(data, on_error="skip")
    s3.fault = lambda seen: None
    assert comparable(data[:]) == comparable(stoker.open(tmp_path)[:])


@pytest.mark.parametrize("change", ["same size", "shorter", "gone"])
def test_an_object_that_changes_during_a_run_is_an_error(s3, tmp_path, empty_chunks, change):
    shard = write_tar(tmp_path / "a.tar", {"a.bin": bytes(2 * MIB), "b.bin": b"old"})
    data = s3.open(url := s3.upload(shard))
    empty_chunks()
    new = {"a.bin": bytes(2 * MIB if change == "same size" else 1), "b.bin": b"new"}
    s3.delete(url) if change == "gone" else s3.put(url, write_tar(shard, new).read_bytes())
    with pytest.raises(stoker.StorageError, match=r"a\.tar has changed since it was indexed"):
        data[1]
    if change != "gone":
        assert s3.open(url)[1]["bin"] == b"new"


def test_a_state_moves_between_the_bucket_and_a_local_copy(s3, noise):
    remote = ranks(s3.open(noise[1]), 4, 2, shuffle=True)[0]
    all_batches = [comparable(batch) for batch in remote]
    state = remote.state_dict() | {"epoch": 0, "position": 24}
    local = ranks(stoker.open(noise[0]), 4, 2, shuffle=True)[0]
    assert (state["lanes"] > 0, local.state_dict()["lanes"]) == (True, 0)
    local.load_state_dict(state)
    assert [comparable(batch) for batch in local] == all_batches[3:]


def test_credentials_stay_out_of_messages_indexes_and_states(s3, tmp_path, cache, caplog):
    write_shards(tmp_path / "data")
    url = s3.upload(tmp_path / "data")
    data = s3.open(url, index_dir=tmp_path / "indexes")
    texts = [repr(data), repr(data._node.source.files), str(stoker.Loader(data, 2).state_dict())]
    for options in ({"secret_acces_key": SECRET}, {"retries": 0, "endpoint_url": s3.url + "/x"}):
        with pytest.raises(stoker.StokerError) as caught:
            s3.open(url, options)
        texts.append(repr(caught.value) + repr(caught.value.__cause__))
    for folder in (cache, tmp_path / "indexes"):
        texts += [str(path.read_bytes()) for path in folder.rglob("*") if path.is_file()]
    assert not any(word in text for word in (KEY, SECRET) for text in [*texts, caplog.text])


def test_wrong_credentials_fail_without_a_retry(s3, s3_server, noise):
    if s3_server.kind == "moto":
        pytest.skip("moto's server accepts any credentials")
    with pytest.raises(stoker.StorageError, match=r"403.*Check the .*credentials") as caught:
        s3.open(noise[1] + "/", {"secret": "wrong-secret"})
    assert len(s3.log) == 1 and KEY not in str(caught.value)


def test_standard_credentials_are_found(s3, noise, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "META" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    with pytest.raises(stoker.StorageError, match="No AWS credentials were found"):
        stoker.open(noise[1])
    keys = f"[work]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(keys)
    assert len(stoker.open(noise[1], storage_options={"profile": "work"})) == 240
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert len(stoker.open(noise[1])) == 240
