"""Flat streams of tokens and their packs, and what else a folder with such files opens as."""

import gzip
import json
import os
import pickle

import numpy as np
import pytest
from token_files import lists, write_llmc

import stoker
from stoker import DataError

from support import picture, ranks, write_tar

TOKENS = np.arange(60000, 65000, dtype="uint16")


@pytest.mark.parametrize("name", ["train.bin", "part-0.npy"])
def test_a_file_without_a_header_needs_a_dtype(tmp_path, name):
    TOKENS.tofile(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} has no header.*dtype="):
        stoker.open(tmp_path)
    data = stoker.open(tmp_path / name, dtype=np.uint16)
    assert [*map(len, lists(data))] == [2048, 2048, 904]
    assert np.array_equal(np.concatenate(data["input_ids"]), TOKENS)
    assert stoker.open(tmp_path, dtype="uint16", length=100)["input_ids"].shape == (50, 100)
    os.truncate(tmp_path / name, 9999)
    with pytest.raises(DataError, match="not a whole number of uint16"):
        stoker.open(tmp_path, dtype="uint16")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_the_header_of_llmc(tmp_path, dtype):
    path = write_llmc(tmp_path / "fineweb_train_000001.bin", [5, 6, 7], dtype)
    write_llmc(tmp_path / "fineweb_val_000000.bin", [8], dtype)
    data = stoker.open(tmp_path, split="train")
    assert lists(data) == [[5, 6, 7]] and data[0]["input_ids"].dtype == dtype
    assert lists(stoker.open(tmp_path, split="val", dtype=dtype).pack("input_ids", 2)) == [[8, 0]]
    with pytest.raises(ValueError, match=f"holds {dtype}"):
        stoker.open(path, dtype="int64")
    os.truncate(path, 1028)
    with pytest.raises(DataError, match="cut short"):
        stoker.open(path)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", ">i4"])
def test_packs_are_nanogpts_samples(tmp_path, dtype):
    np.save(tmp_path / "a.npy", TOKENS.astype(dtype))
    packs = stoker.open(tmp_path).pack("input_ids", 1001, overlap=1)[:4]
    assert packs["input_ids"].tolist() == [TOKENS[n * 1000 :][:1001].tolist() for n in range(4)]
    assert (packs["segment_ids"] == 1).all() and (packs["position_ids"] == np.arange(1001)).all()


@pytest.mark.parametrize("seed", range(25))
def test_packs_of_files_equal_packs_of_documents(tmp_path, seed):
    rng = np.random.default_rng(seed)
    files = [rng.integers(1, 4, size) for size in [*rng.choice([0, 1, 2, 7, 30], 4), 9]]
    for number, tokens in enumerate(files):
        np.save(tmp_path / f"{number}.npy", tokens)
    data = stoker.open(tmp_path, length=4).rename_columns({"input_ids": "t"})
    rows = [(n, tokens[i : i + 4]) for n, tokens in enumerate(files) for i in range(0, 30, 4)]
    rows = [(number, tokens) for number, tokens in rows if len(tokens)]
    assert lists(data, "t") == [tokens.tolist() for _, tokens in rows]
    before = data._node.child.source.before(np.arange(len(rows) + 1))
    assert np.diff(before).tolist() == [len(tokens) for _, tokens in rows]
    if seed % 2:
        chosen = slice(*np.sort(rng.choice(len(rows) + 1, 2, replace=False)))
        data, rows = data.select(chosen), rows[chosen]
    documents = [[int(t) for n, tokens in rows if n == file for t in tokens] for file in range(5)]
    separator, length = [None, 3][seed % 3 > 0], int(rng.integers(2, 12))
    if separator:
        documents = [d + [3] * (d[-1:] not in ([], [3])) for d in documents]
    options = {"overlap": int(rng.integers(2))}
    expected = stoker.open({"t": documents}).pack("t", length, **options)[:]
    packs = pickle.loads(pickle.dumps(data.pack("t", length, separator=separator, **options)))
    assert {name: column.tolist() for name, column in packs[:].items()} == {
        name: column.tolist() for name, column in expected.items()
    }


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: data.map(lambda row: row).pack("input_ids", 4096),
        lambda data: data.select([0, 2]).pack("input_ids", 4096, separator=1),
        lambda data: stoker.blend([data, data]).pack("input_ids", 4096),
        lambda data: data.pack("input_ids", 4096, method="best_fit"),
    ],
)
def test_the_rows_of_a_stream_are_not_taken_for_documents(tmp_path, pack):
    np.save(path := tmp_path / "a.npy", TOKENS)
    with pytest.raises(ValueError, match=r"a.npy is one stream .* pass length="):
        pack(stoker.open(path))
    assert pack(stoker.open(path, length=2048))[0]["segment_ids"].max() > 1
    for name in "abc":  # Each of these files is one row, and so one document.
        np.save(tmp_path / name, TOKENS[:9])
    assert pack(stoker.open(tmp_path))[0]["segment_ids"].max() > 1


@pytest.mark.parametrize("lanes", [0, 4])
def test_a_shuffled_epoch_has_each_window_once(tmp_path, lanes):
    for number, part in enumerate(np.split(TOKENS[:4801], [10, 3000])):
        part.tofile(tmp_path / f"{number}.bin")
    packs = stoker.open(tmp_path, dtype="uint16").pack("input_ids", 101, overlap=1)
    loaders = ranks(packs, 4, 2, shuffle=True, lanes=lanes)
    firsts = [int(t) for loader in loaders for batch in loader for t in batch["input_ids"][:, 0]]
    assert firsts != sorted(firsts) == TOKENS[:4800:100].tolist()


def test_packs_resume_from_s3(s3, tmp_path):
    for number, part in enumerate(np.split(TOKENS, [10, 3000])):
        write_llmc(tmp_path / f"{number}.bin", part)
    first, second = (
        stoker.Loader(data.pack("input_ids", 99, separator=1), 8, shuffle=True, lanes=4)
        for data in (stoker.open(tmp_path), s3.open(s3.upload(tmp_path)))
    )
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert [*map(lists, second)] == [*map(lists, batches)]


def test_a_trillion_tokens_are_packed_without_an_index(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:  # The file is sparse.
        os.pwrite(file.fileno(), np.array([7, 8], "<u2"), 2 * 10**12 - 2)
    packs = stoker.open(tmp_path, dtype="uint16").pack("input_ids", 1001, overlap=1)
    assert len(packs) == 10**9 and packs[-1]["input_ids"][-3:].tolist() == [0, 7, 8]


def test_a_state_is_refused_under_another_dtype(tmp_path):
    TOKENS.tofile(tmp_path / "a.bin")
    first, second = (stoker.Loader(stoker.open(tmp_path, dtype=d), 1) for d in ("u2", "i2"))
    with pytest.raises(ValueError):
        second.load_state_dict(first.state_dict())


def test_more_shards_than_detection_samples(tmp_path):
    for number in range(20):
        write_llmc(tmp_path / f"{number:02}.bin", [number])
    assert stoker.open(tmp_path / "*.bin")["input_ids"].ravel().tolist() == [*range(20)]


def test_compressed_streams(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(TOKENS.tobytes()))
    packs = stoker.open(tmp_path, dtype="uint16").pack("input_ids", 1000)
    assert np.array_equal(packs["input_ids"].ravel(), TOKENS)


def test_a_folder_as_nanogpt_or_olmo_leaves_it(tmp_path):
    TOKENS.tofile(tmp_path / "train.bin")
    TOKENS[:9].tofile(tmp_path / "val.bin")
    for name in "meta.pkl", "prepare.py", "input.txt":
        (tmp_path / name).write_text("text\n" * 999)
    assert len(stoker.open(tmp_path, split="val", dtype="uint16")[0]["input_ids"]) == 9
    (olmo := tmp_path / "olmo").mkdir()
    TOKENS.tofile(olmo / "part-0.npy")
    (olmo / "part-0.csv.gz").write_bytes(gzip.compress(b"0,5000,id,source,1\n"))
    assert len(stoker.open(olmo, dtype="uint16")) == 3


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jpg", picture(), "image"),
        ("labels.csv", b"x,y\n1,2\n", "x"),
        ("metadata.json", json.dumps([{"x": 1}]).encode(), "x"),
        ("columns.json", json.dumps({"x": [1, 2], "y": [3, 4]}).encode(), "x"),
        ("tokenizer.json", json.dumps({"x": 1}).encode(), "input_ids"),
    ],
)
def test_an_array_does_not_displace_the_data_beside_it(tmp_path, name, content, field):
    np.save(tmp_path / "embeddings.npy", TOKENS)
    (tmp_path / name).write_bytes(content)
    assert field in stoker.open(tmp_path).features
    assert "input_ids" in stoker.open(tmp_path, format="npy").features


def test_many_arrays_beside_a_table_need_a_format(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, TOKENS)
    (tmp_path / "labels.csv").write_text("path,y\na.npy,1\nb.npy,0\n")
    with pytest.raises(ValueError, match="format='npy' or format='csv'"):
        stoker.open(tmp_path)


def test_a_bin_file_of_another_format_keeps_it(tmp_path):
    write_tar(tmp_path / "a.bin", {"k.txt": b"text"})
    assert stoker.open(tmp_path)[0]["txt"] == "text"
    (tmp_path / "a.bin").write_text("x,y\n1,2\n")
    assert stoker.open(tmp_path, format="csv")[0] == {"x": 1, "y": 2}
