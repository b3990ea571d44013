import io

import numpy as np
import pytest
from pictures import encode, scene
from PIL import Image
from records import MAGIC, image_record, recordio_frame, sagemaker_record, tensor

import stoker
from stoker.compat import mlio
from stoker.compat.mlio.integ.scipy import to_coo_matrix

from mlio_support import ChunkedStore, covers, params, values

PAD = {"bad_example_handling": mlio.BadExampleHandling.PAD}


def framed(*features, **others):
    return b"".join(recordio_frame(sagemaker_record(record, **others)) for record in features)


def protobuf(stores, batch_size=100, **options):
    return mlio.RecordIOProtobufReader(params(stores, batch_size, **options))


def images(stores, dimensions, reading=(), **options):
    settings = mlio.ImageReaderParams(image_dimensions=dimensions, **options)
    return np.array(mlio.ImageReader(params(stores, **dict(reading)), settings).read_example()[0])


def opened(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert(mode)


@pytest.mark.parametrize("step", [1, 50, 10_000])
def test_dense_records(step):
    magic = np.frombuffer(MAGIC, "<f4")[0]
    rows = [{"values": tensor([n, magic, 2, 3], shape=[2, 2])} for n in range(3)]
    data = framed(*rows, labels={"y": tensor([7], "int32")}, uid="u")
    example = protobuf(ChunkedStore(data, step), 4).read_example()
    assert example.schema.attributes == [
        mlio.Attribute("label_y", mlio.DataType.INT32, (4, 1)),
        mlio.Attribute("values", mlio.DataType.FLOAT32, (4, 2, 2)),
    ]
    assert example["label_y"].tolist() == [[7]] * 3
    assert example["values"].tolist() == [[[n, magic], [2, 3]] for n in range(3)]


def test_sparse_records_with_padding():
    rows = [tensor([], shape=[3]), tensor([1, 2, 3]), tensor([5, 6], keys=[0, 2], shape=[3])]
    example = protobuf(framed(*({"v": row} for row in rows)), **PAD).read_example()
    assert example.schema.attributes[0].sparse and example.padding == 1
    assert to_coo_matrix(example["v"]).toarray().tolist() == [[0, 0, 0], [5, 0, 6], [0, 0, 0]]


@pytest.mark.parametrize(
    "other",
    [
        {"w": tensor([1])},
        {"v": tensor([1]), "w": tensor([1])},
        {"v": tensor([1], "float64")},
        {"v": tensor([1, 2])},
        {"v": tensor([1], keys=[0], shape=[1])},
    ],
    ids=["name", "extra", "dtype", "shape", "sparse"],
)
def test_the_first_record_fixes_the_schema(other):
    data = framed({"v": tensor([4])}, other, {"v": tensor([5])})
    assert values(protobuf(data, **PAD)) == [4, 5, 0]
    assert values(protobuf(data, 1, **PAD)) == [4, 0, 5]
    with pytest.raises(mlio.InvalidInstanceError, match=r"record at byte [1-9]"):
        values(protobuf(data))


def test_records_that_give_no_schema():
    with pytest.raises(mlio.NotSupportedError, match="bytes"):
        protobuf(framed({"v": tensor([b"x"], "bytes")})).read_schema()
    with pytest.raises(mlio.SchemaError):
        protobuf(recordio_frame(b"\xff" * 9)).read_schema()


@pytest.mark.parametrize("tail", [b"not a frame", MAGIC + b"\xff\xff\xff\x1f", MAGIC[:2]])
def test_damaged_framing_raises_after_the_good_records(tail):
    good = framed({"v": tensor([4])})
    reader = protobuf(good + tail, 1, **PAD)
    assert reader.read_example()["v"].item() == 4
    with pytest.raises(mlio.CorruptRecordError, match=f"byte {len(good)}"):
        reader.read_example()


@covers("image_dimensions")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_centre_crop_rounds_its_offsets_down(format):
    data = encode(scene(43, 27), format)
    actual = images([data, data], (3, 20, 32), to_rgb=True)
    assert actual.dtype == np.uint8
    assert np.array_equal(actual, [np.array(opened(data))[3:23, 5:37]] * 2)
    grey = images(data, (1, 20, 32))[0, :, :, 0]
    assert np.abs(grey - np.array(opened(data, "L"), int)[3:23, 5:37]).max() <= 2
    with pytest.raises(mlio.InvalidInstanceError, match="image_dimensions"):
        images(data, (3, 28, 32))
    with pytest.raises(ValueError, match="image_dimensions"):
        images(data, None)


@covers("resize")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_resize_scales_the_shorter_edge(format):
    data = encode(scene(67, 40), format)
    expected = np.array(opened(data).resize((33, 20), Image.BILINEAR), int)[1:18, 7:25]
    assert np.abs(images(data, (3, 17, 18), resize=20, to_rgb=True)[0] - expected).max() <= 2


@covers("to_rgb")
def test_channels_are_bgr_unless_to_rgb_is_set():
    pixels = np.full((2, 2, 4), (10, 20, 30, 40), np.uint8)
    data = encode(pixels, "PNG")
    assert images(data, (3, 1, 1)).ravel().tolist() == [30, 20, 10]
    assert images(data, (4, 1, 1)).ravel().tolist() == [30, 20, 10, 40]
    assert images(data, (4, 1, 1), to_rgb=True).ravel().tolist() == [10, 20, 30, 40]
    others = [encode(pixels[..., :3], format) for format in ("PNG", "JPEG")]
    assert images([*others, b"", data], (4, 1, 1), PAD)[:, 0, 0, 0].tolist() == [30, 0, 0, 0]


@covers("image_frame")
def test_image_records():
    data = encode(scene(16, 16), "JPEG")
    records = [image_record(data, 1.0), b"short", image_record(data, [1.0, 2.0])]
    frames = b"".join(map(recordio_frame, records))
    actual = images(frames, (3, 16, 16), PAD, image_frame=mlio.ImageFrame.RECORDIO)
    image = images(data, (3, 16, 16))[0]
    assert np.array_equal(actual, [image, image, image * 0])
    with pytest.raises(mlio.InvalidInstanceError):
        images(frames, (3, 16, 16))


def test_real_images(shared):
    options = {"resize": 100, "to_rgb": True}
    for name in ("test_image_0.jpg", "test_image_0.png", "test_image_1.jpg"):
        path = shared / "images/ml-io" / name
        assert images(mlio.File(path), (3, 100, 100), **options).shape == (1, 100, 100, 3)
    png = shared / "images/ml-io/test_image_0.png"
    assert np.array_equal(images(mlio.File(png), (4, 113, 112), to_rgb=True)[0], Image.open(png))
    record = mlio.File(shared / "recordio/ml-io/test_image_0.rec")
    actual = images(record, (3, 100, 100), image_frame=mlio.ImageFrame.RECORDIO, **options)
    assert actual.shape == (1, 100, 100, 3) and actual.any()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("ml-io/test.pbr", 3),
        ("ml-io/complete_records.pr", 5),
        ("ml-io/split_records.pr", 5),
        ("sagemaker-xgboost/train.pb", 5),
        ("sagemaker-xgboost/single_feature_label.pb", 1),
    ],
)
def test_real_records_read_to_the_end_twice(shared, name, count):
    reader = protobuf(mlio.File(shared / "recordio" / name), 1)
    assert len(list(reader)) == count
    reader.reset()
    assert len(list(reader)) == count


def test_real_sparse_records(shared):
    stores = mlio.list_files(shared / "recordio/sagemaker-xgboost", "*/sparse_edge_cases/*")
    assert len(stores) == 5
    for store in stores:
        actual = to_coo_matrix(protobuf(store).read_example()["values"]).toarray()
        expected = stoker.open(store.id, format="recordio")[:]["values"].toarray()
        assert len(actual) == 3 and np.array_equal(actual, expected)


def test_a_real_corrupt_file_raises_every_time(shared):
    reader = protobuf(mlio.File(shared / "recordio/ml-io/corrupted_split_records.pr"), 1)
    for _ in range(2):
        with pytest.raises(mlio.CorruptRecordError):
            list(reader)
        with pytest.raises(mlio.CorruptRecordError):
            reader.read_example()
        reader.reset()
