import gzip
import io
import pickle

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from records import (
    MAGIC,
    image_record,
    recordio_frame,
    recordio_part,
    sagemaker_record,
    tensor,
    write_recordio,
)

import stoker
from stoker import Sequence, Sparse, Text, Value

from support import comparable, picture

PIECES = st.lists(st.sampled_from([MAGIC, b"x", b"four", b"\0\0"]), max_size=8).map(b"".join)


@given(st.lists(PIECES, min_size=1, max_size=5))
def test_records_that_contain_the_magic_number_round_trip(tmp_path_factory, records):
    path = write_recordio(tmp_path_factory.mktemp("split") / "x.rec", records)
    assert stoker.open(path, payload="raw")[::-1]["record"] == records[::-1]


def test_large_records_in_parts(tmp_path):
    records = [bytes(50_000), bytes(40_000) + MAGIC + bytes(90_000) + MAGIC, MAGIC * 9_000, b"end"]
    path = write_recordio(tmp_path / "x.rec", records)
    assert stoker.open(path, payload="raw")["record"] == records


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (recordio_frame(b"12345")[:-4], "cut short"),
        (recordio_frame(b"12345")[:5], "cut short"),
        (MAGIC + b"\xff\xff\xff\x1f", "536,870,920 bytes"),
        (recordio_part(1, b"half"), "cut short"),
        (recordio_part(3, b"last"), "not flagged"),
        (recordio_part(1, b"half") + recordio_part(0, b"more"), "not flagged"),
        (b"not a record", "magic number"),
    ],
)
def test_errors_give_the_byte_offset_of_the_damage(tmp_path, tail, message):
    (tmp_path / "x.rec").write_bytes(recordio_frame(b"good") + tail)
    with pytest.raises(stoker.DataError, match=f"x.rec, record 1 at byte 12: .*{message}"):
        stoker.open(tmp_path / "x.rec")


class TestImages:
    def test_images_labels_and_ids(self, tmp_path):
        records = [image_record(picture(n), n / 2, 2**63 + n, n) for n in range(3)]
        data = pickle.loads(pickle.dumps(stoker.open(write_recordio(tmp_path / "x.rec", records))))
        batch = data[[2, 0]]
        assert (batch.pop("image")[0] == np.asarray(PIL.Image.open(io.BytesIO(picture(2))))).all()
        assert comparable(batch) == {
            "label": ("float32", (2,), [1, 0]),
            "id": ("uint64", (2,), [2**63 + 2, 2**63]),
            "id2": ("uint64", (2,), [2, 0]),
        }

    def test_one_label_vector_makes_all_labels_vectors(self, tmp_path):
        files = [bytes(40_000), b"b" + MAGIC * 2, MAGIC, bytes(50_000)]
        labels = [1.0, 2.0, 3.0, [4.0, 5.0]]
        path = write_recordio(tmp_path / "x.rec", map(image_record, files, labels))
        batch = stoker.open(path).decode(image=stoker.Raw())[:]
        assert batch["image"] == files
        assert [label.tolist() for label in batch["label"]] == [[1], [2], [3], [4, 5]]

    @pytest.mark.parametrize("bad", [b"short", image_record(b"", [1.0] * 9)[:30]])
    def test_a_truncated_header_is_one_bad_sample(self, tmp_path, bad):
        good = [image_record(picture(), n) for n in (1, 2)]
        data = stoker.open(write_recordio(tmp_path / "x.rec", [good[0], bad, good[1]]))
        with pytest.raises(stoker.DataError, match=r"record 1 .*too few"):
            data[1]
        (batch,) = stoker.Loader(data, 3, on_error="skip")
        assert np.ravel(batch["label"]).tolist() == [1, 2]

    @pytest.mark.parametrize("source", ["", "*.rec", "a.rec"])
    def test_idx_gives_keys(self, tmp_path, source):
        records = [image_record(picture())] * 3
        write_recordio(tmp_path / "a.rec", records, keys=[30, 10])
        write_recordio(tmp_path / "b.rec", records, keys=[7, 8, 9])
        keys = stoker.open(tmp_path / source)["key"]
        assert keys == [30, 10, None, 7, 8, 9][: 3 if source == "a.rec" else 6]

    @pytest.mark.parametrize(("text", "message"), [("0\t4\n", "byte 4"), ("a\n", "integer key")])
    def test_an_idx_that_does_not_match_the_records_is_refused(self, tmp_path, text, message):
        path = write_recordio(tmp_path / "a.rec", [image_record(picture())])
        (tmp_path / "a.idx").write_text(text)
        with pytest.raises(stoker.DataError, match=f"a.idx.*{message}.*idx=False"):
            stoker.open(path)
        assert "key" not in stoker.open(path, idx=False).features


class TestSageMaker:
    @pytest.fixture
    def open_records(self, tmp_path):
        return lambda records: stoker.open(write_recordio(tmp_path / "x.pbr", records))

    @pytest.mark.parametrize("packed", [True, False])
    def test_dense(self, open_records, packed):
        features = {
            "grid": tensor([1, -2, 3, 4], "int32", shape=[2, 2], packed=packed),
            "exact": tensor([1e300], "float64", packed=packed),
            "words": tensor([b"a", b"b"], "bytes"),
        }
        labels = {"values": tensor([0.5], packed=packed)}
        data = open_records(
            [
                sagemaker_record({**features, "list": tensor([1.0])}, labels),
                sagemaker_record(
                    {**features, "list": tensor([]), "late": tensor([2])}, labels, "é"
                ),
            ]
        )
        assert next(iter(data.features)) == "label_values"
        assert (data.features["list"], data.features["uid"]) == (Sequence(Value("float32")), Text())
        assert comparable(data[:]) == {
            "label_values": ("float32", (2, 1), [[0.5]] * 2),
            "exact": ("float64", (2, 1), [[1e300]] * 2),
            "grid": ("int32", (2, 2, 2), [[[1, -2], [3, 4]]] * 2),
            "late": [None, ("float32", (1,), [2])],
            "list": [("float32", (1,), [1]), ("float32", (0,), [])],
            "words": [[b"a", b"b"]] * 2,
            "uid": [None, "é"],
        }

    @pytest.mark.parametrize("shape", [(6,), (2, 3)])
    def test_sparse(self, open_records, shape):
        values = [([1, 2], [5, 1]), ([], []), (range(6), [])]
        data = open_records(
            [sagemaker_record({"x": tensor(v, "int32", k, shape)}) for v, k in values]
        )
        expected = np.array([[0, 2, 0, 0, 0, 1], [0] * 6, range(6)]).reshape(3, *shape)
        assert data.features["x"] == Sparse("int32", shape)
        assert data["x"].format == ("csr" if len(shape) == 1 else "coo")
        assert (data["x"].toarray() == expected).all()
        assert (data[0]["x"].toarray() == expected[0]).all()
        assert comparable(data.decode(x=Sparse(dense=True))["x"]) == comparable(
            expected.astype("int32")
        )
        (batch,) = stoker.Loader(data.with_format("torch"), 3)
        assert batch["x"].is_sparse
        assert batch["x"].to_dense().tolist() == expected.tolist()

    def test_a_huge_sparse_shape_takes_no_memory(self, open_records):
        data = open_records([sagemaker_record({"x": tensor([3], keys=[2**50], shape=[2**51])})])
        assert data["x"].indices.tolist() == [2**50]
        with pytest.raises(stoker.DataError, match="too large"):
            open_records([sagemaker_record({"x": tensor([], shape=[2**40, 2**40])})])

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (tensor([1], keys=[4], shape=[4]), "index 4, outside"),
            (tensor([1], keys=[2**63], shape=[4]), "outside"),
            (tensor([1, 2], keys=[0], shape=[4]), r"2 value\(s\), not 1"),
            (tensor([1], keys=[0], shape=[5]), r"shape .* is not \(4,\)"),
            (tensor([1], keys=[0], shape=[2, 2]), r"shape .* is not \(4,\)"),
            (tensor([1], "int32", keys=[0], shape=[4]), "holds int32"),
            (tensor([1])[:-1], "not a well-formed"),
        ],
    )
    def test_a_record_of_another_shape_is_one_bad_sample(self, open_records, value, message):
        good = sagemaker_record({"x": tensor([1], keys=[0], shape=[4])})
        data = open_records([good, sagemaker_record({"x": value}), good])
        with pytest.raises(stoker.DataError, match=f"record 1 .*{message}"):
            data[:]
        (batch,) = stoker.Loader(data, 3, on_error="skip")
        assert batch["x"].toarray().tolist() == [[1, 0, 0, 0]] * 2

    def test_gzip(self, tmp_path):
        frame = recordio_frame(sagemaker_record({"values": tensor([1, 2])}))
        (tmp_path / "x.pbr.gz").write_bytes(gzip.compress(frame))
        assert stoker.open(tmp_path)["values"].tolist() == [[1, 2]]


class TestRealFiles:
    def test_mxnet_classification(self, shared):
        batch = stoker.open(shared / "recordio/mxnet-classification")[:]
        labels = set(batch["label"].tolist())
        assert (len(batch["image"]), len(labels), min(labels), max(labels)) == (392, 20, 2, 34)
        assert (batch["label"][0], batch["id"][0]) == (23, 1)

    def test_mxnet_detection(self, shared):
        folder = shared / "recordio/mxnet-detection"
        batch = stoker.open(folder / "val.rec")[:]
        listed = np.loadtxt(folder / "val.lst", np.float32, usecols=range(20))
        assert (batch["label"] == listed[:, 1:]).all()
        assert batch["key"].tolist() == [0, 1, 2, 3]
        assert batch["image"].shape == (4, 576, 768, 3)

    def test_mlio(self, shared):
        folder = shared / "recordio/ml-io"
        image = stoker.Image(size=100, resize=100, crop="center")
        batch = stoker.open(folder / "test_image_0.rec").decode(image=image)[:]
        assert (batch["image"].shape, batch["label"].tolist()) == ((1, 100, 100, 3), [0])
        assert stoker.open(folder / "test.pbr")["label_values"].tolist() == [[1], [1], [0]]
        complete = stoker.open(folder / "complete_records.pr")[:]
        assert complete["label_values"][:3].tolist() == [[1], [2], [3]]
        assert complete["values"].shape == (5, 3)
        assert comparable(stoker.open(folder / "split_records.pr")[:]) == comparable(complete)
        for _ in range(2):
            with pytest.raises(stoker.DataError, match=r"at byte \d+: its parts"):
                stoker.open(folder / "corrupted_split_records.pr")

    def test_xgboost(self, shared):
        folder = shared / "recordio/sagemaker-xgboost"
        assert stoker.open(folder / "train.pb")["values"].shape == (5, 5)
        assert stoker.open(folder / "single_feature_label.pb")["values"].shape == (1, 1)
        cases = {"diagonal": np.eye(3), "dense_as_sparse": np.ones((3, 3))}
        for n, place in enumerate(["top_left", "center", "bot_right"]):
            cases[f"single_value_{place}"] = np.diag(np.arange(3) == n)
        for name, expected in cases.items():
            values = stoker.open(folder / "sparse_edge_cases" / f"{name}.pbr")["values"]
            assert (values.toarray() == expected).all(), name
