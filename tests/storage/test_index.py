"""Where indexes are stored, how processes share them, and the errors of building one."""

import errno
import pickle
import shutil
import subprocess
import sys

import pytest

import stoker
from stoker import _native

from support import write_shards, write_tar


def indexes(cache):
    return [path for path in (cache / "indexes").iterdir() if not path.suffix]


def test_the_index_is_small_reused_and_never_beside_the_data(tmp_path, cache, monkeypatch):
    members = {f"{key:06}.{field}": b"" for key in range(1000) for field in ("a", "b", "c", "d")}
    path = write_tar(tmp_path / "x.tar", members)
    stoker.open(path)
    (index,) = indexes(cache)
    assert index.stat().st_size < 1000 * (64 + 6) and list(tmp_path.iterdir()) == [path]
    monkeypatch.delattr(_native, "scan_tar")
    assert stoker.open(path)[999]["__key__"] == "000999"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-30], lambda b: b.replace(b'"cls"', b'"cLs"')]
)
def test_a_damaged_index_is_built_again(tmp_path, cache, damage):
    stoker.open(write_shards(tmp_path))
    (index,) = indexes(cache)
    index.write_bytes(damage(index.read_bytes()))
    assert stoker.open(tmp_path)["cls"].tolist() == list(range(24))


def test_ranks_that_start_together_scan_once(tmp_path, cache):
    code = (
        "import sys; from stoker import _native, open\n"
        "scan = _native.scan_tar\n"
        "_native.scan_tar = lambda *arguments: print('scan') or scan(*arguments)\n"
        "print('ready', flush=True); input()\n"
        "print(len(open(sys.argv[1])))"
    )
    path = write_tar(tmp_path / "x.tgz", {f"{key}.txt": b"" for key in range(3000)}, mode="w:gz")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    ranks = [subprocess.Popen([sys.executable, "-c", code, path], **pipes) for _ in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4
    for rank in ranks:
        rank.stdin.write("\n")
    assert sorted(rank.communicate()[0] for rank in ranks) == ["3000\n"] * 3 + ["scan\n3000\n"]


def test_a_pickle_is_small_and_works_without_the_cache(tmp_path, cache):
    path = write_tar(tmp_path / "x.tgz", {f"{key}.txt": b"" for key in range(3000)}, mode="w:gz")
    pickled = pickle.dumps(stoker.open(path))
    shutil.rmtree(cache)
    assert len(pickled) < 4000 and pickle.loads(pickled)[-1] == {"__key__": "2999", "txt": ""}


def test_the_error_for_an_unwritable_cache_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(stoker.StorageError, match="set STOKER_CACHE"):
        stoker.open(write_shards(tmp_path))


def test_other_failures_are_not_blamed_on_the_cache(tmp_path, cache, monkeypatch):
    data = stoker.open(write_shards(tmp_path)).map(lambda _: {"t": open(tmp_path / "vocabulary")})  # noqa: SIM115
    with pytest.raises(FileNotFoundError, match="vocabulary"):
        data.pack("t", 8, key="tokens")

    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(_native, "scan_tar", fail)
    with pytest.raises(stoker.StorageError, match=r"train-001.tar cannot be read: Input/output"):
        stoker.open(tmp_path / "train-001.tar")


def test_an_index_that_another_machine_shared_meanwhile_is_left_alone(tmp_path, cache, monkeypatch):
    path, index_dir = write_tar(tmp_path / "x.tar", {"a.txt": b""}), tmp_path / "indexes"
    stoker.open(path, index_dir=index_dir)
    (entry,) = index_dir.iterdir()
    their_index, scan = entry.rename(tmp_path / "theirs"), _native.scan_tar
    shutil.rmtree(cache)

    def slow_scan(*arguments):
        entry.hardlink_to(their_index)
        return scan(*arguments)

    monkeypatch.setattr(_native, "scan_tar", slow_scan)
    assert len(stoker.open(path, index_dir=index_dir)) == 1 and entry.samefile(their_index)
