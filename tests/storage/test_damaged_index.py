"""An index that is damaged anywhere is built again, and gives the rows that the files hold."""

import pickle
import shutil

import numpy as np
import pytest
from cached import FORMATS, WORDS, entries, flipped, replace_bytes, words_of, write

import stoker
from stoker import _native
from stoker.storage import index_file
from stoker.storage.index import open_index
from stoker.storage.locate import locate

from support import comparable, write_tar

COUNT = 600_000  # The array is long enough to be checked block by block.


def build_squares(files, writer):
    writer.append("squares", np.arange(COUNT) ** 2)
    return {}


@pytest.fixture
def squares(tmp_path, cache):
    path = str(write(tmp_path, "txt"))
    return lambda: open_index("squares", 1, locate([path]), build_squares)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_flipped_bit_changes_no_row(tmp_path, cache, suffix):
    path = write(tmp_path, suffix)
    assert words_of(stoker.open(path), suffix) == WORDS
    (index,) = entries(cache / "indexes")
    intact = index.read_bytes()
    for offset in [*range(0, len(intact), len(intact) // 12), len(intact) - 1, len(intact) - 13]:
        replace_bytes(index, flipped(intact, offset))
        assert words_of(stoker.open(path), suffix) == WORDS


@pytest.mark.parametrize(
    "damage", [lambda b: b[64:], lambda b: b[:64] + b, lambda b: bytes(512) + b[512:]]
)
def test_moved_and_zeroed_bytes_change_no_row(tmp_path, cache, damage):
    stoker.open(path := write(tmp_path, "txt"))
    (index,) = entries(cache / "indexes")
    replace_bytes(index, damage(intact := index.read_bytes()))
    assert stoker.open(path)["text"] == WORDS and index.read_bytes() == intact


def test_damaged_lengths_and_pack_plans_change_no_pack(tmp_path, cache):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"t": {list(range(1 + n % 7))}}}\n' for n in range(1500)))
    expected = comparable(stoker.open(path).pack("t", 16)[:])
    derived = [path for path in entries(cache / "indexes") if not path.name.startswith("jsonl")]
    assert len(derived) == 2
    for offset in (0, 5000, 9000):
        for index in derived:
            replace_bytes(index, flipped(index.read_bytes(), offset))
        assert comparable(stoker.open(path).pack("t", 16)[:]) == expected


def test_only_the_blocks_in_use_are_checked_and_only_once(squares, monkeypatch):
    pickled, checked, checksums = pickle.dumps(squares()), [], _native.block_checksums
    monkeypatch.setattr(
        _native,
        "block_checksums",
        lambda data, blocks: checked.extend(blocks) or checksums(data, blocks),
    )
    index, positions = pickle.loads(pickled), np.array([[3, 300_000], [-1, 4]])
    for _ in range(2):
        assert index.take("squares", positions).tolist() == ((positions % COUNT) ** 2).tolist()
    assert index.length("squares") == COUNT and len(checked) == 3
    with pytest.raises(IndexError):
        index.take("squares", np.array([COUNT]))


@pytest.mark.parametrize("position", [1000, 511_999, COUNT - 1])
def test_damage_that_is_found_during_a_run_is_repaired(squares, position):
    path = squares().path
    replace_bytes(path, flipped(intact := path.read_bytes(), 64 + 8 * position))
    index = squares()
    assert index.take("squares", np.array([5, position])).tolist() == [25, position**2]
    assert path.read_bytes() == intact


def test_a_rebuild_from_changed_data_raises(squares, monkeypatch):
    path = squares().path
    replace_bytes(path, flipped(path.read_bytes(), 80_000))
    index = squares()
    monkeypatch.setitem(globals(), "COUNT", 10)
    with pytest.raises(stoker.StorageError, match="has changed since it was indexed"):
        index["squares"]


def test_a_shared_index_is_repaired_for_all_machines(tmp_path, cache):
    path, index_dir = write(tmp_path, "txt"), tmp_path / "shared"
    stoker.open(path, index_dir=index_dir)
    (entry,) = index_dir.iterdir()
    intact = entry.read_bytes()
    for offset in (0, 2000):
        shutil.rmtree(cache)
        replace_bytes(entry, flipped(intact, offset))
        assert stoker.open(path, index_dir=index_dir)["text"] == WORDS
        assert entry.read_bytes() == intact


def test_a_damaged_index_in_a_read_only_index_dir_is_rebuilt_once_per_machine(
    tmp_path, cache, monkeypatch
):
    path, index_dir = write(tmp_path, "tar"), tmp_path / "shared"
    stoker.open(path, index_dir=index_dir)
    (entry,) = index_dir.iterdir()
    shutil.rmtree(cache)
    replace_bytes(entry, flipped(entry.read_bytes(), 100))

    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(shutil, "copyfile", refuse)
    assert stoker.open(path, index_dir=index_dir)["txt"] == WORDS
    monkeypatch.delattr(_native, "scan_tar")
    assert stoker.open(path, index_dir=index_dir)["txt"] == WORDS


@pytest.mark.parametrize("max_download", [0, 1 << 30])
def test_a_damaged_index_in_a_bucket_is_rebuilt_and_replaced(
    s3, tmp_path, cache, monkeypatch, max_download
):
    monkeypatch.setattr("stoker.storage.index._MAX_DOWNLOAD_BYTES", max_download)
    members = {f"{n:04}.txt": b"%d" % n for n in range(800)}
    url, index_dir = s3.upload(write_tar(tmp_path / "a.tar", members)), s3.folder()
    index = s3.open(url, index_dir=index_dir)._node.source.index
    intact = index.path.read_bytes()
    name = f"{index.path.name}-{index._file.footer['stamp']}-{index_file.LAYOUT}"
    s3.put(f"{index_dir}/{name}", flipped(intact, 100))
    shutil.rmtree(cache)
    data = s3.open(url, index_dir=index_dir)
    assert data["txt"] == [str(n) for n in range(800)]
    shutil.rmtree(cache)
    monkeypatch.delattr(_native, "scan_tar")
    assert s3.open(url, index_dir=index_dir)["txt"] == data["txt"]
