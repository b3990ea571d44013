"""What was found in each shard is kept, and processes that open the same files share the work."""

import gzip
import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import records
from cached import FORMATS, WORDS, flipped, overwrite, words_of
from click.testing import CliRunner
from index_ranks import SMALL, finish, paused_ranks, summary
from tokenizers import Tokenizer, models

import stoker
from stoker.cli.main import main
from stoker.storage import expanded, parts, scan_tasks, scans, shard_copies

from ray_cluster import ray_cluster
from support import comparable, write_tar

WRITERS = {suffix: write for suffix, (_, write) in FORMATS.items()} | {
    "rec": lambda path, words: records.write_recordio(
        path, [records.image_record(b"", len(word)) for word in words]
    ),
    "json": lambda path, words: path.write_text(json.dumps([{"word": w} for w in words], indent=1)),
}


@pytest.fixture
def scanned(cache, monkeypatch):
    """Makes small scans worth storing, and lists the names of the files that are scanned."""
    monkeypatch.setattr(scans, "MIN_STORED_WEIGHT", 0)
    names, scan_piece = set(), scan_tasks.Scanner._scan_piece

    def recording(self, piece):
        names.add(self._files.name(piece.number))
        return scan_piece(self, piece)

    monkeypatch.setattr(scan_tasks.Scanner, "_scan_piece", recording)
    return names


@pytest.fixture
def small(scanned, monkeypatch):
    for setting in SMALL:
        monkeypatch.setattr(*setting)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return folder


def write_shard(folder, number, suffix):
    plain_suffix = suffix.removesuffix(".gz")
    WRITERS[plain_suffix](path := folder / f"{number}.{suffix}", WORDS[number * 30 :][:30])
    if suffix != plain_suffix:
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def index_of(data):
    """Returns what the rows and the saved states of a dataset depend on."""
    source = data._node.source
    index = getattr(source, "records", source).index
    return index._file.checksum, index.meta, stoker.Loader(data, 4).state_dict()


def part_files(folder):
    return sorted(path for path in folder.glob("**/parts/*/*") if path.is_file())


@pytest.mark.parametrize("suffix", [*WRITERS, "csv.gz", "tar.gz"])
def test_added_shards_cost_only_themselves(folder, cache, scanned, suffix):
    for number in (1, 2, 4):
        write_shard(folder, number, suffix)
    stoker.open(folder)
    scanned.clear()
    added = {write_shard(folder, number, suffix).name for number in (0, 3, 5)}
    grown = index_of(stoker.open(folder))
    assert scanned == added
    scanned.clear()
    assert len(stoker.open([folder / f"4.{suffix}", folder / f"0.{suffix}"])) == 60 and not scanned
    shutil.rmtree(cache)
    assert index_of(stoker.open(folder)) == grown


def test_old_compressed_shards_are_not_expanded_again(folder, cache, scanned, monkeypatch):
    monkeypatch.setattr(expanded, "TOTAL_BYTES", 8 << 10)
    monkeypatch.setattr(expanded, "SOURCE_BYTES", 4 << 10)
    expansions, plain_chunks = [], shard_copies.plain_chunks

    def counted(files, number, *arguments):
        expansions.append(files.name(number))
        return plain_chunks(files, number, *arguments)

    monkeypatch.setattr(shard_copies, "plain_chunks", counted)
    for number in range(5):
        text = np.random.default_rng(number).bytes(5000).hex("\n", 20)
        (folder / f"{number}.txt.gz").write_bytes(gzip.compress(text.encode()))
        if number == 3:
            stoker.open(folder)
            shutil.rmtree(cache / "expanded")
            expansions.clear()
    data = stoker.open(folder)
    assert expansions == ["4.txt.gz"]
    grown = index_of(data)
    shutil.rmtree(cache)
    assert index_of(stoker.open(folder)) == grown


def test_a_changed_shard_is_scanned_again_and_its_part_removed(folder, cache, small, scanned):
    paths = [write_shard(folder, number, "txt") for number in range(3)]
    stoker.open(folder)
    scanned.clear()
    overwrite(paths[1], "".join(f"{word}\n" for word in WORDS[59:29:-1]).encode())
    assert stoker.open(folder)["text"] == [*WORDS[:30], *WORDS[59:29:-1], *WORDS[60:90]]
    assert scanned == {"1.txt"} and len(part_files(cache)) == 3


@pytest.mark.parametrize("offset", [0, 80, -1])
def test_a_damaged_part_changes_no_row(folder, cache, scanned, offset):
    for number in range(3):
        write_shard(folder, number, "csv")
    stoker.open(folder)
    (part,) = part_files(cache)
    part.write_bytes(flipped(content := part.read_bytes(), offset % len(content)))
    write_shard(folder, 3, "csv")
    assert words_of(stoker.open(folder), "csv") == WORDS[:120]


def test_many_small_shards_share_a_small_part(folder, cache):
    for number in range(300):
        (folder / f"{number:03}.txt").write_text("\n".join(WORDS))
    stoker.open(folder)
    (part,), (index,) = part_files(cache), cache.glob("indexes/text-*[0-9a-f]")
    assert part.stat().st_size < index.stat().st_size / 10


def test_results_come_back_as_they_were_stored():
    numbers = np.random.default_rng(0).integers(1 << 20, size=300)
    arrays = [numbers, numbers.cumsum(), -numbers, numbers.astype("u4").reshape(3, -1), numbers[:0]]
    results = [{"array": array, "text": "\udc80", "none": None} for array in arrays]
    assert comparable(parts.decode(parts.encode(results))) == comparable(results)


def test_the_first_error_is_raised_and_leaves_no_claim(folder, cache, small, scanned, tmp_path):
    paths = [write_shard(folder, number, "tar") for number in range(8)]
    for number in (3, 4, 7):
        os.truncate(paths[number], 700)
    with pytest.raises(stoker.DataError, match=r"3\.tar"):
        stoker.open(folder, index_dir=tmp_path / "shared")
    sizes = [path.stat().st_size for path in (tmp_path / "shared").rglob("*") if path.is_file()]
    assert len(sizes) >= 3 and min(sizes) > 100


def test_an_index_dir_that_cannot_be_written_keeps_parts_here(folder, scanned, tmp_path, caplog):
    (index_dir := tmp_path / "file").touch()
    for number in range(2):
        scanned.clear()
        write_shard(folder, number, "txt")
        assert len(stoker.open(folder, index_dir=index_dir)) == 30 * (number + 1)
        assert scanned == {f"{number}.txt"} and "on this machine only" in caplog.text


def write_table(folder):
    """Writes CSV with quoted line breaks. Under `small`, each file has several pieces."""
    for number in range(2):
        lines = (
            f'{number * 200 + n},"{word}\nand more, {n}"\n' for n, word in enumerate(WORDS[:200])
        )
        (folder / f"{number}.csv").write_text("n,text\n" + "".join(lines))
    return folder


def test_four_ranks_on_one_machine_scan_each_piece_once(folder, cache, small, tmp_path):
    expected = summary(stoker.open(write_table(folder)))
    with paused_ranks([tmp_path / "cache"] * 4, folder) as ranks:
        results, pieces = finish(ranks)
    assert results == (expected,) * 4
    assert all(pieces) and sum(map(len, pieces)) == len(part_files(cache))


@pytest.mark.parametrize("place", ["cache", "folder", "bucket"])
def test_ranks_survive_the_death_of_the_builder_and_a_helper(
    folder, cache, small, tmp_path, request, place
):
    source, options = write_table(folder), {"index_dir": tmp_path / "shared"}
    caches = [tmp_path / f"machine-{rank}" for rank in range(4)]
    if place == "cache":
        caches, options = caches[:1] * 4, {}
    elif place == "bucket":
        s3 = request.getfixturevalue("s3")
        source, options = (
            s3.upload(folder),
            {"index_dir": s3.folder(), "storage_options": s3.options},
        )
    expected = summary(stoker.open(folder))
    with paused_ranks(caches, source, **options) as ranks:
        for process, _ in ranks[:2]:
            process.kill()
            process.join()
        assert next(finish(ranks[2:])) == (expected,) * 2


def write_corpus(folder, tmp_path):
    for number in range(6):
        (folder / f"{number}.txt").write_text("\n".join(WORDS[number * 50 :][:50]))
    vocabulary = {letter: n for n, letter in enumerate("$wx0123456789")}
    Tokenizer(models.BPE(vocabulary, [])).save(path := str(tmp_path / "tokenizer.json"))
    return path


def test_machines_share_the_counting_of_tokens(folder, tmp_path):
    tokenizer, caches = write_corpus(folder, tmp_path), [tmp_path / "first", tmp_path / "second"]
    stoker.open(folder, index_dir=tmp_path / "shared")
    with paused_ranks(caches, folder, tokenizer, index_dir=tmp_path / "shared") as ranks:
        lengths, tasks = finish(ranks)
    assert lengths == (-(-sum(len(word) + 1 for word in WORDS) // 32),) * 2
    assert all(tasks) and {*tasks[0], *tasks[1]} == {range(n, n + 50) for n in range(0, 300, 50)}


def index(*arguments):
    result = CliRunner().invoke(main, ["index", *map(str, arguments), "--executor=ray", "--json"])
    return json.loads(result.stdout) if result.exit_code == 0 else result.output


def test_the_ray_executor_needs_a_cluster(folder, monkeypatch):
    def init(address):
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=bool, init=init))
    assert "set RAY_ADDRESS" in index(folder)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster():
        yield


@pytest.mark.peer
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    @pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "tar", "tfrecord", "parquet"])
    def test_the_index_is_that_of_one_process(self, folder, cache, small, scanned, suffix):
        for number in range(4):
            write_shard(folder, number, suffix)
        assert index(folder)["rows"] == 120
        from_ray = index_of(data := stoker.open(folder)), summary(data)
        assert not scanned
        shutil.rmtree(cache)
        data = stoker.open(folder)
        assert (index_of(data), summary(data)) == from_ray

    def test_large_files_are_divided(self, folder, cache, scanned, monkeypatch):
        monkeypatch.setattr(scans, "_MIN_PART_WEIGHT", 1)
        rows = "".join(f'{n},"{word}\nand more, {n}"\n' for n, word in enumerate(WORDS))
        (folder / "a.csv").write_text("n,text\n" + rows * 3200)
        assert index(folder)["rows"] == 300 * 3200 and len(part_files(cache)) == 3
        from_ray = index_of(stoker.open(folder))
        assert not scanned
        shutil.rmtree(cache)
        assert index_of(stoker.open(folder)) == from_ray

    def test_an_error_is_that_of_one_process(self, folder, small):
        for path in [write_shard(folder, number, "tar") for number in range(4)][1::2]:
            os.truncate(path, 700)
        message = index(folder)
        with pytest.raises(stoker.DataError, match=r"1\.tar") as error:
            stoker.open(folder)
        assert str(error.value) in message

    @pytest.mark.parametrize("shared", [False, True])
    def test_tokens_are_counted(self, folder, cache, tmp_path, monkeypatch, shared):
        tokenizer, options = (
            write_corpus(folder, tmp_path),
            {"index_dir": tmp_path / "i"} if shared else {},
        )
        monkeypatch.setattr("stoker.dataset.ops.pack.documents.Documents.tokenize", None)
        flags = [f"-O{name}={value}" for name, value in options.items()]
        assert index(folder, "--tokenizer", tokenizer, *flags)["tokens"] == sum(map(len, WORDS))
        packs = (
            stoker.open(folder, **options).tokenize(tokenizer).pack("input_ids", 32, separator=0)
        )
        assert len(packs) == -(-sum(len(word) + 1 for word in WORDS) // 32)

    def test_the_seek_index_is_that_of_one_process(self, folder, cache, monkeypatch):
        from pictures import jpeg

        write_tar(folder / "a.tar", {f"{n}.jpg": jpeg(400, 150 + n, noise=60) for n in range(9)})
        stoker.open(folder).build_index(jpeg=True)
        (path,) = cache.glob("indexes/jpeg-seek-*[0-9a-f]")
        expected = path.read_bytes()
        path.unlink()
        monkeypatch.delattr(stoker._native, "seek_records")
        assert index(folder, "--jpeg")["rows"] == 9 and path.read_bytes() == expected
        assert len(expected) > 2000
