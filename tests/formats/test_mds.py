import io
import json
import pickle
import shutil
import struct

import numpy as np
import pytest
from PIL import Image
from token_files import FIXTURES, WRITTEN, lists, patch, write_mds

import stoker
from stoker import DataError

ENCODINGS, NESTED = FIXTURES / "mds/encodings", FIXTURES / "mds/nested"
TOKENS = [WRITTEN.token_sample(n)["tokens"].tolist() for n in range(24)]


def check_image(actual, expected, lossy):
    if isinstance(expected, Image.Image) and lossy:
        expected.save(file := io.BytesIO(), "JPEG")
        expected = file.getvalue()
    if isinstance(expected, bytes):
        expected = Image.open(io.BytesIO(expected))
    assert np.abs(actual - np.asarray(expected.convert("RGB"), int)).max() <= 4 * lossy


@pytest.mark.parametrize("number", [0, 1])
def test_every_encoding_of_mosaics_writer(number):
    data, expected = stoker.open(ENCODINGS, allow_pickle=True), WRITTEN.every_encoding(number)
    row, batch = data[number], data[:]
    assert row.keys() == expected.keys()
    for name, value in expected.items():
        for actual in row[name], batch[name][number], data.select_columns(name)[number][name]:
            if isinstance(value, list):
                for pair in zip(actual, value, strict=True):
                    check_image(*pair, "jpeg" in name)
            elif isinstance(value, Image.Image):
                check_image(actual, value, "jpeg" in name)
            elif isinstance(value, np.ndarray | np.generic):
                assert np.array_equal(actual, value) and actual.dtype == value.dtype
            else:
                assert actual == value


def test_pickles_stay_bytes_unless_they_are_allowed():
    assert pickle.loads(stoker.open(ENCODINGS)[1]["pkl"]) == {1, "set"}


def test_the_features_can_be_overridden():
    images = dict.fromkeys(["pil", "jpeg"], stoker.Image(size=2))
    batch = stoker.open(ENCODINGS).decode(**images)[:]
    assert batch["pil"].shape == batch["jpeg"].shape == (2, 2, 2, 3)
    padded = stoker.open(NESTED / "0").decode(tokens=stoker.Sequence(layout="padded"))[:2]
    assert padded["tokens"]["values"].tolist() == [[0, 0], [1, 2]]
    assert stoker.open(NESTED / "0").decode(tokens=stoker.Value("f4"))[1]["tokens"].dtype == "f4"


@pytest.mark.parametrize("name", ["", "index.json", "*/index.json", "*/shard.*", "{0..5}"])
def test_nested_folders_with_every_codec(name):
    data = pickle.loads(pickle.dumps(stoker.open(NESTED / name)))
    assert data["id"].tolist() == [*range(24)] and lists(data, "tokens") == TOKENS


def test_one_shard_and_packs():
    assert stoker.open(NESTED / "5/shard.00000.mds.zstd")["id"].tolist() == [20, 21, 22, 23]
    packs = stoker.open(NESTED).pack("tokens", 100)
    assert packs["tokens"].ravel().tolist() == [token for row in TOKENS for token in row]


def test_compressed_shards_on_s3(s3):
    url = s3.upload(NESTED).rstrip("/")
    assert lists(s3.open(url), "tokens") == TOKENS
    assert lists(s3.open(f"{url}/5/index.json"), "tokens") == TOKENS[20:]


def test_splits_and_a_folder_with_both_forms_of_a_shard(tmp_path):
    write_mds(tmp_path / "train", {"x": "str"}, [[b"a"]], [[b"b"]])
    write_mds(tmp_path / "train", {"x": "str"}, [[b"a"]], [[b"b"]], compressed=True)
    write_mds(tmp_path / "val", {"x": "str"}, [[b"c"]])
    assert stoker.open(tmp_path, split="train")["x"] == ["a", "b"]
    assert stoker.open(tmp_path / "train/*", format="mds")["x"] == ["a", "b"]
    assert stoker.open(tmp_path, split="all")["x"] == ["a", "b", "c"]
    write_mds(tmp_path / "val", {"y": "str"}, [[b"c"]])
    with pytest.raises(DataError, match=r"has the columns.*'y'"):
        stoker.open(tmp_path, split="all")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 10**12}, "cannot hold"),
        ({"samples": 1}, "sample 0.*does not match index.json"),
        ({"raw_data": {"basename": "shard.00000.mds", "bytes": 99}}, "says 99.*cut short"),
        ({"raw_data": {"basename": "other.mds", "bytes": 99}}, "other.mds, which is missing"),
        ({"raw_data": {"basename": "../shard.00000.mds", "bytes": 99}}, "outside its folder"),
        ({"raw_data": None}, "not a valid index"),
        ({"column_encodings": ["custom"]}, "column 'x' has the encoding 'custom'"),
        ({"column_encodings": ["ndarray:int8:99999,9999"]}, "too small for column 'x'"),
        ({"column_encodings": ["int"]}, "sample 0.*does not match index.json"),
    ],
)
def test_an_index_that_does_not_match_is_refused(tmp_path, change, message):
    path = write_mds(tmp_path, {"x": "str"}, [[b"a"], [b"b"]]) / "index.json"
    document = json.loads(path.read_text())
    document["shards"][0] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(DataError, match=message):
        stoker.open(tmp_path)[0]


def test_shards_without_an_index_are_refused(tmp_path):
    shutil.copy(NESTED / "0/shard.00000.mds", tmp_path)
    with pytest.raises(DataError, match=r"no index\.json in its folder"):
        stoker.open(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "good", "bad"),
    [
        ("ndarray", b"\x08\x04\x01a", [b"", b"\x07\x04\x01a", b"\x08\x04\x02a", b"\x08\xff"]),
        ("ndarray:uint16", b"\x04\x01ab", [b"", b"\x04\x01abc", b"\x07" + b"\xff" * 8]),
        ("pil", struct.pack("<3I", 1, 1, 1) + b"La", [b"", struct.pack("<3I", 9**9, 9, 1) + b"La"]),
        ("list[png]", bytes(8), [b"", bytes(4) + b"\xff" * 8, struct.pack("<3I", 0, 1, 9)]),
        ("str_int", b"1", [b"one"]),
        ("str_decimal", b"1.5", [b"one"]),
    ],
)
def test_a_damaged_value_is_one_bad_sample(tmp_path, encoding, good, bad):
    data = stoker.open(write_mds(tmp_path, {"x": encoding}, [[value] for value in [good, *bad]]))
    (batch,) = stoker.Loader(data, 9, on_error="skip", threads=1)
    assert len(batch["x"]) == 1
    for row in range(1, len(data)):
        with pytest.raises(DataError, match=f"mds, sample {row}.*field 'x'"):
            data[row]


def test_a_damaged_offset_spoils_only_its_two_samples(tmp_path):
    write_mds(tmp_path, {"x": "str", "y": "str"}, [[b"%d" % n, b"y"] for n in range(4)])
    patch(tmp_path / "shard.00000.mds", 12, b"\xff" * 4)
    for data in stoker.open(tmp_path), stoker.open(tmp_path).select_columns("x"):
        assert next(iter(stoker.Loader(data, 4, on_error="skip")))["x"] == ["0", "3"]
