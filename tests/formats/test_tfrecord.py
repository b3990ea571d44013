import base64
import gzip
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from records import entry, example, feature, nested, numbers, tfrecord_frame, write_tfrecord

import stoker
from stoker import Raw, Sequence, Tensor, Text, Value

from support import comparable, picture


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def flat(value):
    value = as_lists(value)
    return [] if value is None else value if isinstance(value, list) else [value]


@pytest.fixture
def open_records(tmp_path):
    def open_records(records, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tfrecord"
        return stoker.open(write_tfrecord(path, records), **options)

    return open_records


KINDS = {
    "i": st.integers(-(2**63), 2**63 - 1),
    "f": st.floats(width=32, allow_nan=False),
    "b": st.binary(max_size=200),
}
NAMES = ["i", "f", "b", "i2", "f/é", "b" * 9, "i" * 17, "f" * 130]
RECORD = st.permutations(NAMES).flatmap(
    lambda names: st.fixed_dictionaries(
        {"n": st.just([1])}, optional={n: st.lists(KINDS[n[0]], max_size=3) for n in names}
    )
)


@given(st.lists(st.tuples(RECORD, st.booleans()), min_size=1, max_size=6))
def test_random_examples_round_trip(tmp_path_factory, written):
    path = tmp_path_factory.mktemp("any") / "x.tfrecord"
    data = stoker.open(
        write_tfrecord(path, [example(values, packed=packed) for values, packed in written])
    )
    assert set(data.features) == {name for record, _ in written for name in record}
    for row, (record, _) in zip(data, written, strict=True):
        assert {name: flat(row[name]) for name in row} == {n: record.get(n, []) for n in row}


def test_irregular_records_among_records_with_one_layout(open_records):
    edges = [0, -1, -(2**63), *(2**bits - less for bits in range(7, 63, 7) for less in (0, 1))]
    rows = [{"f": n / 4, "i": edges[n % 19], "a longer name": edges[n % 17]} for n in range(400)]
    rows[70] = dict(reversed(rows[70].items()))
    rows[71] = {"f": 1.0, "j": 2, "a longer name": 3}
    rows[200] = {**rows[200], "i": [1, 2], "more": 1}
    for row, written in zip(open_records(rows).__getitems__(range(400)), rows, strict=True):
        assert {n: flat(row[n]) for n in row} == {n: flat(written.get(n)) for n in row}


def test_a_corrupted_record_reads_the_same_alone_and_after_a_valid_one(open_records):
    good = example({"f": 1.0, "int": 300, "unwanted": 2, "last": 2**60})
    changed = [
        good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :]
        for at in range(len(good))
        for bit in (1, 8, 128)
    ]
    schema = {"f": Sequence("float32"), "int": Sequence("int64"), "last": Sequence("int64")}
    data = open_records([good, *changed], schema=schema)

    def last(rows):
        try:
            return comparable(data.__getitems__(rows)[-1])
        except stoker.DataError as error:
            return str(error)

    for row in range(1, len(data)):
        assert last([0, row]) == last([row])


def test_inferred_features(open_records):
    first = {"one": 1, "three": [1.0, 2.0, 3.0], "some": [1], "name": b"a", "tags": [b"x", b"y"]}
    data = open_records([first, {**first, "some": [2, 3], "late": 2**53 + 1}])
    assert data.features == {
        "late": Tensor("int64", optional=True),
        "name": Raw(),
        "one": Value("int64"),
        "some": Sequence(Value("int64")),
        "tags": Sequence(Raw()),
        "three": Value("float32", (3,)),
    }
    batch = data[:]
    assert batch["late"] == [None, 2**53 + 1]
    assert comparable(batch["three"]) == ("float32", (2, 3), [[1, 2, 3]] * 2)
    assert data.decode(late=Value(fill=-1))["late"].tolist() == [-1, 2**53 + 1]


def test_a_key_in_only_the_last_record_of_the_last_file_is_kept(tmp_path):
    write_tfrecord(tmp_path / "a.tfrecord", [{"x": n} for n in range(3000)])
    write_tfrecord(tmp_path / "b.tfrecord", [])
    write_tfrecord(tmp_path / "c.tfrecord", [{"x": 0}] * 500 + [{"x": 1, "rare": b"here"}])
    data = stoker.open(tmp_path)
    assert len(data) == 3501
    assert data[[0, 3000, -1]]["rare"] == [None, None, b"here"]


def test_a_schema_gives_shapes_dtypes_defaults_and_decoders(open_records):
    full = {
        "image": picture(),
        "box/xy": [1.0, 2.0, 3.0, 4.0],
        "box/kind": [1, 0],
        "grid": [1, 2, 3, 4],
        "big": -1,
        "name": "é".encode(),
        "pair": [5.0, 6.0],
        "weight": 2.0,
        "unwanted": 1,
    }
    schema = {
        "image": stoker.Image(size=8),
        "box": Sequence({"xy": Value("float32", (2,)), "kind": Value("bool")}),
        "grid": Value("uint8", (2, 2)),
        "big": "uint64",
        "name": Tensor("str", default="nobody"),
        "pair": Tensor("float64", (2,), default=[0, -1]),
        "weight": Value("float32", fill=1),
        "never": Tensor("bytes", optional=True),
    }
    data = open_records([{n: full[n] for n in ("image", "grid", "big")}, full], schema=schema)
    batch = data[:]
    assert batch.pop("image").shape == (2, 8, 8, 3)
    assert comparable(batch) == {
        "box": {
            "xy": [("float32", (0, 2), []), ("float32", (2, 2), [[1, 2], [3, 4]])],
            "kind": [("bool", (0,), []), ("bool", (2,), [True, False])],
        },
        "grid": ("uint8", (2, 2, 2), [[[1, 2], [3, 4]]] * 2),
        "big": ("uint64", (2,), [2**64 - 1] * 2),
        "name": ["nobody", "é"],
        "pair": ("float64", (2, 2), [[0, -1], [5, 6]]),
        "weight": ("float32", (2,), [1, 2]),
        "never": [None, None],
    }


@pytest.mark.parametrize(
    ("record", "kind", "message"),
    [
        ({"y": 1}, Value("int64"), "nothing under the key 'x'.*default="),
        ({"x": [1, 2]}, Value("int64"), r"2 value\(s\).*shape \(\)"),
        ({"x": 1.5}, Value("int64"), "holds float32 values, not int64"),
        ({"x": 256}, Value("uint8"), "256 .* does not fit uint8"),
        ({"x": [1, 256]}, Sequence(Value("uint8")), "256 .* does not fit uint8"),
        ({"x": [1, 2]}, Sequence(Value("int64"), length=1), r"shape \(1,\)"),
    ],
)
def test_a_record_that_does_not_fit_is_one_bad_sample(open_records, record, kind, message):
    data = open_records([{"x": 1}, record, {"x": 3}], schema={"x": kind})
    with pytest.raises(stoker.DataError, match=f"record 1 at byte 30, field 'x'.*{message}"):
        data[:]
    (batch,) = stoker.Loader(data, 3, on_error="skip")
    assert np.ravel(batch["x"]).tolist() == [1, 3]


def test_a_batch_of_only_bad_records_is_replaced(open_records):
    data = open_records([b"\xff", {"x": b"text"}, {"x": 5}, {"x": 5}])
    batches = stoker.Loader(data, 2, on_error="replace")
    assert [(b["x"].tolist(), b.valid.sum()) for b in batches] == [([5, 5], 0), ([5, 5], 2)]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"x": Value()}, "needs a dtype"),
        ({"x": "int63"}, "Did you mean 'int"),
        ({"x": Value("int64", (None, None))}, "encoding"),
        ({"x": Tensor("int64", (2,), default=[1, 2, 3])}, "cannot be the default"),
        ({"x": stoker.Image}, "not its class"),
        (["x"], "schema is a dict"),
    ],
)
def test_unusable_schemas(open_records, schema, message):
    with pytest.raises(ValueError, match=message):
        open_records([{"x": 1}], schema=schema)


def test_unusual_but_valid_protobuf_encodings(open_records):
    mixed = nested(3, numbers(1, [1, 2], "v"), numbers(1, [-3], "v", packed=False))
    backwards = nested(1, nested(2, feature(7)), nested(1, b"turned"))
    unknown = numbers(9, [1.0], "d", packed=False)
    record = nested(1, entry("twice", feature([8, 8])), entry("mixed", mixed + unknown), backwards)
    data = open_records([record + unknown + example({"twice": 9})] * 2)
    assert as_lists(data[1]) == {"mixed": [1, 2, -3], "turned": 7, "twice": 9}


@pytest.mark.parametrize("packed", [True, False])
def test_sequence_examples(open_records, packed):
    first = {"x": [[1.0, 2.0], [3.0, 4.0]], "words": [[b"a"], [], [b"b", b"c"]], "n": [1, 2]}
    records = [example({"n": 5}, first, packed), example({"n": 6}, {"x": []}, packed)]
    data = open_records(records)
    assert as_lists(data[0]) == {**first, "n": 5, "feature_lists/n": [1, 2]}
    assert comparable(data[1]["x"]) == ("float32", (0, 2), [])
    assert comparable(open_records(records, schema=dict(data.features))[:]) == comparable(data[:])
    schema = {"words": Sequence(Sequence(Text())), "x": Sequence(Value("float32", (None,)))}
    assert as_lists(open_records(records, schema=schema)[0]) == {
        "words": [["a"], [], ["b", "c"]],
        "x": first["x"],
    }
    with pytest.raises(stoker.DataError, match=r"2 value\(s\)"):
        open_records(records, schema={"x": Sequence(Value("float32"))})[0]


@pytest.mark.parametrize("name", ["x.tfrecord", "x.tfrecord-00000-of-00001", "x.TFRecords.gz"])
@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compression_is_detected_whatever_the_name(tmp_path, name, compress):
    (tmp_path / name).write_bytes(compress(tfrecord_frame(example({"x": 7})) * 3))
    assert stoker.open(tmp_path / name)["x"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("size", [0x8B1F, 0x9C78])
def test_a_record_length_is_not_mistaken_for_a_compression_header(open_records, size):
    assert open_records([bytes(size)], raw=True)["record"] == [bytes(size)]


def test_raw_records_of_any_size(open_records):
    records = [bytes([n]) * size for n, size in enumerate([0, 1, 70_000, 40_000, 5, 4_080, 9_000])]
    data = open_records(records, raw=True)
    assert data[::-1]["record"] == records[::-1]
    with pytest.raises(stoker.DataError, match="raw=True"):
        open_records(records)


def test_any_flipped_byte_gives_an_error_that_names_its_record(tmp_path):
    frame = tfrecord_frame(example({"x": 1}))
    for at in range(len(frame)):
        path = tmp_path / f"{at}.tfrecord"
        path.write_bytes(frame + frame[:at] + bytes([frame[at] ^ 4]) + frame[at + 1 :] + frame)
        with pytest.raises(stoker.DataError, match=f"{at}.tfrecord, record 1 at byte 30: .*CRC"):
            stoker.open(path)[:]
    assert stoker.open(path, check_crc=False)["x"].tolist() == [1, 1, 1]
    (batch,) = stoker.Loader(stoker.open(path), 3, on_error="skip")
    assert batch.ids.tolist() == [0, 2]


@pytest.mark.parametrize("options", [{}, {"raw": True}])
def test_truncation_and_impossible_lengths_give_the_byte_offset(tmp_path, options):
    frame = tfrecord_frame(example({"x": 1}))
    tails = [frame[:size] for size in range(1, len(frame))]
    tails += [tfrecord_frame(b"", length) for length in (1, 2**40, 2**63, 2**64 - 1)]
    for number, tail in enumerate(tails):
        (path := tmp_path / f"{number}.tfrecord").write_bytes(frame + tail)
        with pytest.raises(stoker.DataError, match=rf"{number}.tfrecord, record 1 at byte 30.*cut"):
            stoker.open(path, **options)


def test_too_many_keys_are_refused_unless_a_schema_selects_some(open_records):
    records = [{f"key{n}": n for n in range(17_000)}]
    with pytest.raises(stoker.DataError, match="limit of 16,384"):
        open_records(records)
    assert open_records(records, schema={"key16999": "int64"})[0] == {"key16999": 16_999}


def test_a_pickled_dataset_shuffles_all_rows(tmp_path):
    for shard in range(3):
        write_tfrecord(tmp_path / f"{shard}.tfrecord", [{"x": shard * 20 + n} for n in range(20)])
    data = pickle.loads(pickle.dumps(stoker.open(tmp_path)))
    batches = list(stoker.Loader(data, 7, shuffle=True))
    assert all((batch["x"] == batch.ids).all() for batch in batches)
    assert sorted(np.concatenate([batch["x"] for batch in batches])) == list(range(60))


class TestRealFiles:
    @pytest.mark.parametrize("name", ["example", "sequence_example"])
    def test_torchdata(self, shared, name):
        data = stoker.open(shared / f"tfrecord/torchdata/{name}.tfrecord")
        assert len(data) == 4
        for i, row in enumerate(data):
            floats = np.arange(10 * i, 10 * i + 10)
            expected = {"x_float": floats, "x_int": floats * 10, "x_byte": b"test str"}
            if name == "sequence_example":
                expected |= {f"{key}_seq": [value] * (2 * i + 3) for key, value in expected.items()}
            assert as_lists(row) == as_lists(expected)

    def test_grain(self, shared):
        path = shared / "tfrecord/grain/morris_sequence_first_5.tfrecord"
        expected = [b"1", b"1 1", b"2 1", b"1 2 1 1", b"1 1 1 2 2 1"]
        assert stoker.open(path, raw=True)["record"] == expected
        with pytest.raises(stoker.DataError, match="raw=True"):
            stoker.open(path)

    def test_tfrecorder(self, shared):
        data = stoker.open(shared / "tfrecord/tfrecorder")
        assert (len(data), len(data.features)) == (2, 7)
        for row in data:
            size = row["image_height"] * row["image_width"] * row["image_channels"]
            assert len(base64.urlsafe_b64decode(row["image"])) == size

    def test_deepconsensus(self, shared):
        data = stoker.open(shared / "tfrecord/deepconsensus/eval.tfrecord.gz")
        shape = tuple(data[0]["subreads/shape"].tolist())
        arrays = data.decode({"subreads/encoded": Tensor("float32", shape, encoding="bytes")})
        assert arrays["subreads/encoded"].shape == (65, *shape)
        assert arrays["subreads/encoded"].tobytes() == b"".join(data["subreads/encoded"])

    def test_detection(self, shared):
        data = stoker.open(shared / "tfrecord/tf-detection-api", split="all")
        test, *others = data.decode({"image/encoded": stoker.Image()})
        assert flat(test["image/object/bbox/xmin"]) == []
        assert [bool(flat(row["image/object/bbox/xmin"])) for row in others] == [True, True]
        for row in (test, *others):
            assert row["image/encoded"].shape == (row["image/height"], row["image/width"], 3)
