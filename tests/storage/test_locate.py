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
def test_patterns(folder, monkeypatch, source, keys):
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
def test_a_missing_file_is_never_passed_over(folder, source, message):
    with pytest.raises(FileNotFoundError, match=message):
        stoker.open(folder / source)


def test_a_pipe_is_read_once(folder):
    os.mkfifo(pipe := folder / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[(folder / "s-08.tar").read_bytes()])
    writer.start()
    data = stoker.open(pipe, format="webdataset")
    writer.join()
    assert data["__key__"] == data["__key__"] == ["08"]
