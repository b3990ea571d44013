import gzip
import json
import os
import pickle
import struct

import numpy as np
import pytest
from token_files import FIXTURES, WRITTEN, lists, patch, write_megatron

import stoker
from stoker import DataError

PAIRS = FIXTURES / "megatron"
DOCUMENTS = [[token for part in document for token in part] for document in WRITTEN.DOCUMENTS]
SEQUENCES = [sequence for document in WRITTEN.DOCUMENTS for sequence in document]


@pytest.mark.parametrize("dtype", WRITTEN.DTYPES)
def test_every_dtype_of_megatrons_builder(dtype):
    data = stoker.open(PAIRS / dtype)
    assert lists(data) == DOCUMENTS and data[0]["input_ids"].dtype == dtype
    assert lists(stoker.open(PAIRS / dtype, rows="sequences")) == SEQUENCES


def test_the_tests_writer_agrees_with_megatrons(tmp_path):
    write_megatron(tmp_path / "a", WRITTEN.DOCUMENTS, "int32")
    for suffix in "bin", "idx":
        assert (tmp_path / f"a.{suffix}").read_bytes() == (PAIRS / f"int32.{suffix}").read_bytes()


def test_merged_pairs_and_sequences_outside_documents():
    assert lists(stoker.open(PAIRS / "merged")) == DOCUMENTS * 2
    assert lists(stoker.open(PAIRS / "no-documents")) == SEQUENCES


def test_a_multimodal_index_gives_each_token_its_mode():
    data = stoker.open([PAIRS / "multimodal", PAIRS / "uint16"])
    assert lists(data) == DOCUMENTS * 2
    modes = [[0, 0, 0, 2, 2], [], [1], [2, 2, 1, 1, 1, 1]]
    assert lists(data, "modes") == modes + [[0] * len(document) for document in DOCUMENTS]
    assert data.pack(["input_ids", "modes"], 6)[0]["modes"].tolist() == [0, 0, 0, 2, 2, 1]


@pytest.fixture
def corpus(tmp_path):
    """Three pairs with random documents, of which one is empty, beside Megatron's other files."""
    rng, documents = np.random.default_rng(0), []
    for shard, count in enumerate([9, 0, 14]):
        sizes = [rng.integers(0, 9, rng.integers(0, 3)) for _ in range(count)]
        part = [[rng.integers(1, 60000, size).tolist() for size in row] for row in sizes]
        write_megatron(tmp_path / f"web_{shard}", part)
        documents += [[token for sequence in row for token in sequence] for row in part]
    np.save(tmp_path / "0f3a-GPTDataset-train-shuffle_index.npy", np.arange(999))
    (tmp_path / "config.json").write_text(json.dumps({"vocabulary": 60000}))
    return documents


@pytest.mark.parametrize(
    "name", ["", "web_*", "*.bin", "*.idx", "web_{0..2}", "web_{0..2}.bin", "web_{0..2}.{bin,idx}"]
)
def test_every_way_to_name_the_pairs(tmp_path, corpus, name):
    assert lists(stoker.open(tmp_path / name)) == corpus
    assert lists(stoker.open(tmp_path / name, format="megatron")) == corpus


def test_prefixes_and_halves_of_pairs_on_s3(s3, tmp_path, corpus):
    url = s3.upload(tmp_path).rstrip("/")
    for name in "web_0", "web_0.bin", "web_0.idx":
        assert lists(s3.open(f"{url}/{name}")) == corpus[:9]
    remote, local = s3.open(f"{url}/*.bin"), stoker.open(tmp_path)
    assert lists(remote.pack("input_ids", 7)) == lists(local.pack("input_ids", 7))


def test_lengths_come_from_the_index(tmp_path, corpus):
    lengths = stoker.open(tmp_path)._node.source.list_lengths("input_ids")
    assert lengths.at(np.arange(23)).tolist() == [*map(len, corpus)]
    assert lengths.at(np.arange(22, 0, -2)).tolist() == [*map(len, corpus[:0:-2])]
    assert lengths.before(np.arange(24)).tolist() == np.cumsum([0, *map(len, corpus)]).tolist()


def test_packs_are_megatrons_samples(tmp_path, corpus):
    tokens = np.concatenate(corpus)
    packs = pickle.loads(pickle.dumps(stoker.open(tmp_path).pack("input_ids", 9, overlap=1)))
    expected = [tokens[start : start + 9].tolist() for start in range(0, len(tokens) - 8, 8)]
    assert lists(packs)[: len(expected)] == expected


@pytest.mark.peer
def test_packs_equal_the_samples_of_gpt_dataset(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES.parents[2])
    from benchmarks import token_files as benchmark

    monkeypatch.setattr(benchmark, "DOCUMENTS", 100)
    benchmark.prepare(tmp_path)
    theirs = benchmark.gpt_dataset(tmp_path)
    documents = stoker.open(tmp_path / "web").select(theirs.document_index)
    packs = documents.pack("input_ids", benchmark.LENGTH + 1, overlap=1)["input_ids"]
    assert len(packs) - 1 == len(theirs) > 20  # Megatron drops the last, partial sample.
    for number, place in enumerate(theirs.shuffle_index):
        assert theirs[number]["tokens"].tolist() == packs[place, :-1].tolist()
        assert theirs[number]["labels"].tolist() == packs[place, 1:].tolist()
    assert sum(benchmark.megatron(2, tmp_path)()) == len(theirs) * benchmark.LENGTH


def test_splits_and_compressed_pairs(tmp_path):
    write_megatron(tmp_path / "train_text_document", [[[1, 2]], [[3]]])
    write_megatron(tmp_path / "valid_text_document", [[[4]]])
    for path in [*tmp_path.glob("valid*")]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert lists(stoker.open(tmp_path, split="train")) == [[1, 2], [3]]
    assert lists(stoker.open(tmp_path, split="valid").pack("input_ids", 1)) == [[4]]


def test_a_billion_documents_open_without_being_read(tmp_path):
    count, size = 10**9, 2 * 10**12
    with open(tmp_path / "a.idx", "wb") as file:  # Both files are sparse.
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        ends = [(4, struct.pack("<i", 2)), (12, struct.pack("<q", size - 4))]
        for width, data in ends:
            os.pwrite(file.fileno(), data, 34 + width * count - len(data))
        os.pwrite(file.fileno(), struct.pack("<2q", count - 1, count), 34 + 20 * count - 8)
    with open(tmp_path / "a.bin", "wb") as file:
        os.pwrite(file.fileno(), struct.pack("<2H", 7, 8), size - 4)
    data = stoker.open(tmp_path / "a")
    assert len(data) == count and data[-1]["input_ids"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("bin", lambda data: data[:-2], r"a.bin has 6 bytes.*a.idx describes 8.*cut short"),
        ("bin", lambda data: data * 2, "different runs"),
        ("idx", lambda data: data[:-8], "a.idx has .* cut short"),
        ("idx", lambda data: data[:20], "a.idx is cut short"),
        ("idx", lambda data: b"", "a.idx is cut short"),
        ("idx", lambda data: b"TNTIDX" + data, "a.idx is not a Megatron index"),
        ("idx", lambda data: data[:17] + b"\x63" + data[18:], "dtype code 99"),
        ("idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "its header describes"),
        ("idx", lambda data: data[:-8] + b"\x7f" * 8, "do not match its 2 sequences"),
    ],
)
def test_a_damaged_pair_is_refused(tmp_path, suffix, change, message):
    path = write_megatron(tmp_path / "a", [[[1, 2, 3]], [[4]]]).with_suffix(f".{suffix}")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        stoker.open(tmp_path)


@pytest.mark.parametrize("missing", ["web_2.bin", "web_2.idx"])
def test_half_a_pair_is_refused(tmp_path, corpus, missing):
    (tmp_path / missing).unlink()
    with pytest.raises(DataError, match=f"{missing} is missing"):
        stoker.open(tmp_path)


def test_other_mistakes(tmp_path):
    with pytest.raises(DataError, match=r"int32.bin|int32.idx holds int32, but .*uint16"):
        stoker.open([PAIRS / "int32", PAIRS / "uint16"])
    with pytest.raises(ValueError, match="the tokens are int32"):
        stoker.open(PAIRS / "int32", dtype="uint16")
    with pytest.raises(FileNotFoundError, match=r"absent\.( |$)"):
        stoker.open(tmp_path / "absent")


def test_no_damaged_entry_gives_wrong_tokens(tmp_path):
    documents = [[[n] * (n % 3 + 1)] for n in range(6)]
    rng = np.random.default_rng(1)
    for offset in [*range(34, 34 + 20, 4), *range(34 + 32, 34 + 64, 8), *range(34 + 80, 154, 8)]:
        path = write_megatron(tmp_path / f"a{offset}", documents)
        patch(path.with_suffix(".idx"), offset + rng.integers(4), b"\x90")
        batches = stoker.Loader(stoker.open(path), 6, on_error="skip", threads=1)
        rows = [[row.tolist()] for batch in batches for row in batch["input_ids"]]
        assert 4 <= len(rows) < 6 and all(row in documents for row in rows)
    with pytest.raises(DataError, match=r"bin, document \d: its entry in the .idx file is damaged"):
        stoker.open(path)[:]


def test_a_file_that_is_truncated_while_it_is_mapped_raises(tmp_path):
    packs = stoker.open(write_megatron(tmp_path / "a", [[[1] * 9000]])).pack("input_ids", 3000)
    assert packs[2]["input_ids"].sum() == 3000
    os.truncate(tmp_path / "a.bin", 0)
    with pytest.raises(stoker.StorageError, match="has changed"):
        packs[2]
