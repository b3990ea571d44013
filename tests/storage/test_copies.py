"""Expanded, recoded and spooled copies: damage, a cleared cache, and limits."""

import bz2
import gzip
import lzma
import os
import shutil
import threading

import pyarrow as pa
import pytest
from cached import WORDS, entries, flipped, overwrite, replace_bytes, words_of, write
from click.testing import CliRunner

import stoker
from stoker.cli.main import main
from stoker.storage import decompression
from stoker.storage.cache import atomic_write, lock_entry

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
DAMAGES = [
    lambda content: content[: len(content) // 2],
    lambda content: flipped(content, len(content) // 3),
    lambda content: content + content[:100],
    lambda content: bytes(len(content)),
]


def compressed(folder, suffix, codec="gz"):
    plain = write(folder, suffix)
    (path := folder / f"{plain.name}.{codec}").write_bytes(CODECS[codec](plain.read_bytes()))
    plain.unlink()
    return path


@pytest.mark.parametrize("suffix", ["csv", "tar", "arrow", "tfrecord"])
def test_a_damaged_copy_is_expanded_again(tmp_path, cache, suffix):
    data = stoker.open(path := compressed(tmp_path, suffix))
    (copy,) = entries(cache / "expanded")
    intact = copy.read_bytes()
    for damage in DAMAGES:
        overwrite(copy, damage(intact))
        assert words_of(data, suffix) == WORDS
        replace_bytes(copy, damage(intact))
        assert words_of(stoker.open(path), suffix) == WORDS and copy.read_bytes() == intact


def test_a_recoded_copy_and_its_record_are_checked_too(tmp_path, cache):
    (path := tmp_path / "a.txt").write_text("\n".join(WORDS), "utf-16")
    stoker.open(path, encoding="utf-16")
    for target in (*entries(cache / "expanded"), *cache.glob("expanded/*.json")):
        for damage in DAMAGES:
            overwrite(target, damage(target.read_bytes()))
            assert stoker.open(path, encoding="utf-16")["text"] == WORDS


def test_a_moved_cache_and_a_touched_original_need_no_expansion(tmp_path, cache, monkeypatch):
    stoker.open(path := compressed(tmp_path, "txt"))
    monkeypatch.setenv("STOKER_CACHE", str(shutil.copytree(cache, tmp_path / "moved")))
    monkeypatch.delattr(decompression, "decompress")
    path.chmod(0o444)
    assert stoker.open(path)["text"] == WORDS


def test_a_new_version_replaces_its_copy_without_listing_the_cache(tmp_path, cache, monkeypatch):
    stoker.open(path := compressed(tmp_path, "txt"))
    path.write_bytes(gzip.compress(b"new\n"))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(str(folder)) or scandir(folder))
    assert stoker.open(path)["text"] == ["new"] and str(cache / "expanded") not in listed
    assert len(entries(cache / "expanded")) == 1


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_run_survives_clearing_the_cache(tmp_path, cache, executor):
    parts = [compressed(tmp_path, "jsonl"), write(tmp_path, "jsonl")]
    data, words = stoker.open(parts), []
    shutil.rmtree(cache)
    with stoker.Loader(data, 20, shuffle=True, executor=executor, threads=2) as loader:
        for batch in loader:
            words += batch["word"]
            if len(words) % 100 == 0:
                assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert sorted(words) == sorted(WORDS * 2)


def test_the_cache_can_be_cleared_while_entries_are_written(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(decompression, "check_stopped", lambda: shutil.rmtree(cache, True))
    assert stoker.open(compressed(tmp_path, "tar"))["txt"] == WORDS


def test_a_writer_whose_lock_was_cleared_publishes_only_its_own_bytes(cache):
    path = cache / "folder" / "entry"
    with lock_entry(path):
        first = atomic_write(path)
        first.__enter__().write(b"first")
    shutil.rmtree(path.parent)
    with lock_entry(path), atomic_write(path) as second:
        second.write(b"sec")
        first.__exit__(None, None, None)
        assert path.read_bytes() == b"first"
        second.write(b"ond")
    assert path.read_bytes() == b"second"


def test_a_copy_is_not_restored_from_a_changed_original(tmp_path, cache):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\nbb\n", 0))
    data = stoker.open(path)
    overwrite(path, gzip.compress(b"bb\na\n", 0))
    shutil.rmtree(cache)
    with pytest.raises(stoker.StorageError, match=r"a\.txt\.gz has changed"):
        data[:]


def test_the_copy_of_a_pipe_survives_clearing_and_is_replaced_if_damaged(tmp_path, cache):
    os.mkfifo(pipe := tmp_path / "pipe")

    def open_pipe():
        threading.Thread(target=pipe.write_text, args=["\n".join(WORDS)]).start()
        return stoker.open(pipe, format="text")

    data = open_pipe()
    (unused := cache / "pipes" / "of-an-ended-run").touch()
    assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert data["text"] == WORDS and not unused.exists()
    (copy,) = entries(cache / "pipes")
    overwrite(copy, flipped(copy.read_bytes(), 50))
    assert open_pipe()["text"] == WORDS


@pytest.mark.parametrize("codec", ["bz2", "xz", "zst"])
def test_a_decompression_bomb_is_refused_early_and_leaves_no_files(
    tmp_path, cache, monkeypatch, codec
):
    monkeypatch.setattr(decompression, "MAX_EXCESS", 1 << 20)
    chunks = []
    monkeypatch.setattr(decompression, "check_stopped", lambda: chunks.append(1))
    (path := tmp_path / f"a.txt.{codec}").write_bytes(CODECS[codec](bytes(4 << 20)) * 20)
    with pytest.raises(stoker.DataError, match=r"a\.txt\.\w+ exceeds the limit.* 1,000 times"):
        stoker.open(path)
    assert len(chunks) < 30 and not any(p.stat().st_size for p in cache.glob("expanded/*"))


def test_files_that_are_opened_together_share_the_expansion_limit(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(decompression, "MAX_EXCESS", 3 << 20)
    for number in range(6):
        (tmp_path / f"{number}.txt.zst").write_bytes(CODECS["zst"](b"a" * (1 << 20)))
    with pytest.raises(stoker.DataError, match="exceeds the limit"):
        stoker.open(tmp_path)
    assert sum(path.stat().st_size for path in entries(cache / "expanded")) == 0
    assert len(stoker.open(tmp_path / "0.txt.zst")) == 1


def test_zstd_with_long_windows_and_skippable_frames(tmp_path, cache):
    def frame(text, window_log):
        """Returns a zstd frame with the given window size and one uncompressed block."""
        block = (len(text) << 3 | 1).to_bytes(3, "little") + text
        return b"\x28\xb5\x2f\xfd\x00" + bytes([window_log - 10 << 3]) + block

    skippable = b"\x50\x2a\x4d\x18\x02\x00\x00\x00hi"
    content = skippable + frame(b"a\n", 28) + frame(b"b\n", 31) + skippable
    (path := tmp_path / "a.txt.zst").write_bytes(content)
    assert stoker.open(path)["text"] == ["a", "b"]
    (empty_zstd := tmp_path / "b.txt.zst").touch()
    (empty_gzip := tmp_path / "c.txt.gz").write_bytes(gzip.compress(b""))
    assert stoker.open([path, empty_zstd, empty_gzip])["text"] == ["a", "b"]
    for broken in (content[:-12], content + b"trailing bytes"):
        path.write_bytes(broken)
        with pytest.raises(stoker.DataError, match="not a whole zstd file"):
            stoker.open(path)
