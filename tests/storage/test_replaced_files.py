"""Files whose content changes while their size and modification time stay the same."""

import gzip
import os
import pickle
import shutil

import pytest
from cached import FORMATS, WORDS, overwrite, words_of, write

import stoker
from stoker import _native
from stoker.storage import signatures

OTHER_WORDS = WORDS[::-1]


def other_bytes(path, suffix):
    (folder := path.parent / "other").mkdir()
    content = write(folder, suffix, OTHER_WORDS).read_bytes()
    assert len(content) == path.stat().st_size
    return content


def rename_over(path, content):
    (new := path.with_name("new")).write_bytes(content)
    shutil.copystat(path, new)
    new.replace(path)


@pytest.fixture
def sampled(monkeypatch):
    """Makes small files behave like large ones, of which only some bytes are hashed."""
    monkeypatch.setattr(signatures, "_HASH_BYTES_TOTAL", 256)
    monkeypatch.setattr(signatures, "_MIN_HASH_BYTES_PER_FILE", 256)


@pytest.mark.parametrize("change", [rename_over, overwrite])
@pytest.mark.parametrize("suffix", FORMATS)
def test_the_next_open_reads_the_new_rows(tmp_path, cache, suffix, change):
    before = stoker.open(path := write(tmp_path, suffix))
    assert words_of(before, suffix) == WORDS
    change(path, other_bytes(path, suffix))
    assert words_of(stoker.open(path), suffix) == OTHER_WORDS


@pytest.mark.parametrize("shared", [False, True])
def test_a_change_outside_the_hashed_bytes_is_detected(tmp_path, cache, sampled, shared):
    path, options = write(tmp_path, "txt"), {"index_dir": tmp_path / "shared"} if shared else {}
    stoker.open(path, **options)
    words = [*WORDS[:150], WORDS[151], WORDS[150], *WORDS[152:]]
    overwrite(path, "".join(f"{word}\n" for word in words).encode())
    assert stoker.open(path, **options)["text"] == words


def test_a_link_that_is_pointed_at_another_file_gives_the_new_rows(tmp_path, cache):
    other_bytes(first := write(tmp_path, "txt"), "txt")
    for target, words in (first, WORDS), (tmp_path / "other" / "data.txt", OTHER_WORDS):
        (link := tmp_path / "latest.txt").unlink(missing_ok=True)
        link.symlink_to(target)
        assert stoker.open(link)["text"] == words


def test_a_compressed_file_is_expanded_again(tmp_path, cache):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress("\n".join(WORDS).encode(), 0))
    assert stoker.open(path)["text"] == WORDS
    overwrite(path, gzip.compress("\n".join(OTHER_WORDS).encode(), 0))
    assert stoker.open(path)["text"] == OTHER_WORDS


def test_the_row_lengths_for_packing_are_measured_again(tmp_path, cache, sampled):
    def content(counts):
        return "".join(f'{{"t": {[1] * count}}}\n' for count in counts).encode()

    counts = [1 + n % 5 for n in range(400)]
    (path := tmp_path / "a.jsonl").write_bytes(content(counts))
    stoker.open(path).pack("t", 8)
    counts[111:113] = counts[112], counts[111]
    overwrite(path, content(counts))
    (tmp_path / "b.jsonl").write_bytes(content(counts))
    replaced, fresh = (
        stoker.open(tmp_path / name).pack("t", 8)[:] for name in ("a.jsonl", "b.jsonl")
    )
    assert all((replaced[name] == fresh[name]).all() for name in fresh)


@pytest.mark.parametrize("change", [rename_over, overwrite])
@pytest.mark.parametrize("suffix", ["txt", "tar", "arrow"])
def test_a_change_during_a_run_raises_in_every_process(tmp_path, cache, suffix, change):
    data = stoker.open(path := write(tmp_path, suffix))
    pickled = pickle.dumps(data)
    change(path, other_bytes(path, suffix))
    for clear in (False, True):
        if clear:
            shutil.rmtree(cache)
        for get in (lambda: data, lambda: pickle.loads(pickled)):
            with pytest.raises(stoker.StorageError, match=r"data\.\w+.* has changed"):
                get()[:]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_run_survives_changes_to_metadata_only(tmp_path, cache, sampled, suffix):
    path = write(tmp_path, suffix)
    for touch in (
        lambda: path.chmod(0o440),
        lambda: os.link(path, tmp_path / "backup"),
        lambda: rename_over(path, path.read_bytes()),
    ):
        data = stoker.open(path)
        touch()
        assert words_of(data, suffix) == words_of(pickle.loads(pickle.dumps(data)), suffix) == WORDS


def test_machines_with_their_own_copies_share_an_index(tmp_path, sampled, monkeypatch):
    path, index_dir = write(tmp_path, "tar"), tmp_path / "shared"

    def open_on_machine(name):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / name))
        return stoker.open(path, index_dir=index_dir)

    open_on_machine("first")
    rename_over(path, path.read_bytes())
    with monkeypatch.context() as patch:
        patch.delattr(_native, "scan_tar")
        assert open_on_machine("second")["txt"] == WORDS
        patch.delattr(_native, "file_hashes")  # The comparison is made once.
        assert open_on_machine("second")["txt"] == WORDS
    rename_over(path, other_bytes(path, "tar"))
    assert open_on_machine("third")["txt"] == OTHER_WORDS
