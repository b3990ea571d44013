import os
import threading

import pytest

import stoker

from support import write_tar


@pytest.fixture
def folder(tmp_path):
    for name in ("s-08", "s-09", "s-10", "deep/er/s-11"):
        write_tar(tmp_path / f"{name}.tar", {f"{name[-2:]}.txt": b""})
    return tmp_path


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        (".", "08 09 10 11"),
        ("s-{08..10}.tar", "08 09 10"),
        ("s-{10,08}.tar", "10 08"),
        ("s-0?.tar", "08 09"),
        ("**/s-1*", "11 10"),
        ("**", "11 08 09 10"),
        (["deep", "s-08.tar", "s-08.tar"], "11 08 08"),
    ],
)
def test_patterns_give_their_files_in_order(folder, monkeypatch, source, keys):
    monkeypatch.chdir(folder)
    data = stoker.open(source)
    monkeypatch.chdir("/")
    assert data["__key__"] == keys.split()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s-{08..11}.tar", r"No file matches .*s-11.tar"),
        ("s-08.tra", r"Did you mean .*s-08.tar\?"),
        ("deeep/er/*.tar", r"Did you mean .*deep\?"),
        ("pipe:cat s-08.tar", "No file matches"),
    ],
)
def test_a_missing_file_is_an_error(folder, source, message):
    with pytest.raises(FileNotFoundError, match=message):
        stoker.open(folder / source)


def test_a_pipe_is_read_once(folder):
    os.mkfifo(pipe := folder / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[(folder / "s-08.tar").read_bytes()])
    writer.start()
    data = stoker.open(pipe, format="webdataset")
    writer.join()
    assert data["__key__"] == data["__key__"] == ["08"]


def test_hidden_folders_are_read_only_when_named_explicitly(folder):
    for name in (".cache/s-12", "deep/.checkpoints/s-13", "deep/._s-14"):
        write_tar(folder / f"{name}.tar", {f"{name[-2:]}.txt": b""})
    for format in (None, "webdataset"):
        for cached in (".cache", ".cache/s-12.tar", ".cache/*.tar"):
            data = stoker.open([folder / cached, folder / "deep"], format=format)
            assert data["__key__"] == ["12", "11"]
        assert stoker.open(folder, format=format)["__key__"] == ["08", "09", "10", "11"]


@pytest.mark.parametrize("name", ["run[1]", "run{a,b}", "run{"])
def test_the_working_directory_is_not_treated_as_a_pattern(tmp_path, monkeypatch, name):
    write_tar(tmp_path / name / "s-1.tar", {"1.txt": b""})
    monkeypatch.chdir(tmp_path / name)
    assert len(stoker.open("s-{1..1}*.tar")) == 1


def test_a_glob_gives_each_file_once(folder):
    assert stoker.open(folder / "**/**/s-11.tar")["__key__"] == ["11"]


@pytest.mark.parametrize(
    "index_dir", ["s3://me:hush@127.0.0.1:9/x", "http://me:hush@127.0.0.1:9/x"]
)
def test_an_index_dir_with_a_secret_is_refused_without_quoting_it(folder, index_dir):
    options = {"endpoint_url": "http://127.0.0.1:9", "key": "dummy", "secret": "dummy"}
    with pytest.raises(ValueError, match="storage_options") as caught:
        stoker.open(folder, index_dir=index_dir, storage_options=options)
    assert "hush" not in str(caught.value)
