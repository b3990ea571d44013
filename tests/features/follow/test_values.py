"""The forms in which masks, boxes and keypoints are stored, and those that are refused."""

import zlib

import numpy as np
import PIL.Image
import pytest
from pictures import encode

import stoker

from support import comparable

PICTURE = encode(np.zeros((40, 80), np.uint8), "PNG")
IDS = np.arange(40 * 80).reshape(40, 80) // 7 % 4
COLORS = np.array([(0, 0, 0), (128, 64, 128), (244, 35, 232), (70, 70, 70)], np.uint8)


def dataset(follower, values, image=None, **others):
    """Returns rows of `PICTURE` whose field "x" holds any Python values."""
    data = stoker.open({"image": [PICTURE] * len(values), "row": range(len(values)), **others})
    data = data.map(lambda row: {"x": values[row["row"]]})
    return data.decode(image=image or stoker.Image(), x=follower)


def follow(follower, value, image=None):
    """Returns the result for one value, which must be the same from a table and from `map`."""
    result = dataset(follower, [value], image)[0]["x"]
    table = stoker.open({"image": [PICTURE], "x": [value]})
    stored = table.decode(image=image or stoker.Image(), x=follower)[0]["x"]
    np.testing.assert_array_equal(stored, result, strict=True)
    return result


def palette_file(format="PNG", **options):
    image = PIL.Image.fromarray(IDS.astype(np.uint8)).convert("P")
    image.putpalette(COLORS.tobytes())
    return encode(image, format, **options)


def grey_file_of_two_bits():
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    packed = (IDS.reshape(40, 20, 4) << [6, 4, 2, 0]).sum(axis=2).astype(np.uint8)
    header = chunk(b"IHDR", (80).to_bytes(4) + (40).to_bytes(4) + bytes([2, 0, 0, 0, 0]))
    rows = chunk(b"IDAT", zlib.compress(np.pad(packed, [(0, 0), (1, 0)]).tobytes()))
    return PICTURE[:8] + header + rows + chunk(b"IEND", b"")


MASKS = {
    "palette": (palette_file(), {}, IDS),
    "palette with transparency": (palette_file(transparency=0), {}, IDS),
    "palette as colours": (palette_file(), {"colors": COLORS[::-1]}, 3 - IDS),
    "palette in a BMP": (palette_file("BMP"), {}, IDS),
    "grey": (encode(IDS.astype(np.uint8) * 80, "PNG"), {}, IDS * 80),
    "grey as RGB": (encode(np.dstack([IDS.astype(np.uint8)] * 3), "PNG"), {}, IDS),
    "one bit": (encode(IDS > 1, "PNG"), {}, IDS > 1),
    "two bits": (grey_file_of_two_bits(), {}, IDS),
    "16 bits": (encode(IDS.astype(np.uint16) * 20001, "PNG"), {}, IDS * 20001),
    "32 bits": (encode(IDS.astype(np.int32) * 10**8, "TIFF"), {}, IDS * 10**8),
    "colours": (encode(COLORS[IDS], "PNG"), {"colors": COLORS.tolist()}, IDS),
    "colours in an array": (
        COLORS[IDS],
        {"colors": dict(zip(map(tuple, COLORS), [-1, 9, 9, 700], strict=True))},
        np.array([-1, 9, 9, 700])[IDS],
    ),
    "panoptic": (encode(COLORS[IDS], "PNG"), {"colors": "panoptic"}, COLORS[IDS] @ [1, 256, 65536]),
    "array": (IDS * 1000, {}, IDS * 1000),
    "lists": (IDS.tolist(), {}, IDS),
    "depths": (IDS / 8, {"dtype": "float32"}, IDS / 8),
}


@pytest.mark.parametrize(("stored", "options", "ids"), MASKS.values(), ids=MASKS)
def test_masks_keep_their_ids(stored, options, ids):
    mask = follow(stoker.Mask("image", **options), stored, stoker.Image(size=(13, 27), flip=1))
    resized = PIL.Image.fromarray(np.arange(40 * 80, dtype=np.int32).reshape(40, 80))
    nearest = np.asarray(resized.resize((27, 13), PIL.Image.Resampling.NEAREST))
    assert mask.dtype == options.get("dtype", "int32")
    assert np.array_equal(mask, ids.flat[nearest][:, ::-1])


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({}, -100),
        ({"ignore": 255}, 255),
        ({"dtype": "uint8"}, 255),
        ({"dtype": np.uint16}, 65535),
        ({"dtype": "int16", "ignore": -1}, -1),
        ({"dtype": bool}, 0),
        ({"dtype": "float32"}, np.nan),
    ],
)
def test_padding_and_warps_add_the_ignored_id(options, padding):
    shrink = stoker.augment.Affine(scale=(0.5, 0.5))
    for image in (stoker.Image(size=16, fit="pad"), stoker.Image(size=16, augment=[shrink])):
        mask = follow(stoker.Mask("image", **options), np.ones((40, 80), np.uint8), image)
        np.testing.assert_array_equal(mask[:, 8], [padding] * 4 + [1] * 8 + [padding] * 4)


BOXES = {
    "xyxy": [20, 10, 60, 20],
    "xywh": [20, 10, 40, 10],
    "cxcywh": [40, 15, 40, 10],
    "yxyx": [10, 20, 20, 60],
}


@pytest.mark.parametrize("format", BOXES)
@pytest.mark.parametrize("output", BOXES)
def test_boxes_are_converted_between_formats(format, output):
    def fractions(name):
        return np.divide([BOXES[name]], [40, 80] * 2 if name == "yxyx" else [80, 40] * 2).tolist()

    boxes = stoker.Boxes("image", format, output_format=output, output_normalized=True)
    assert follow(boxes, [BOXES[format]], stoker.Image(size=9)).tolist() == fractions(output)
    boxes = stoker.Boxes(
        "image", format, normalized=True, output_format=output, output_normalized=False
    )
    assert follow(boxes, fractions(format)).tolist() == [BOXES[output]]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1]),
        ({"min_size": 0}, [0, 1, 2]),
        ({"min_size": 15}, [1]),
        ({"min_visibility": 0.6}, [0]),
    ],
)
def test_boxes_are_clipped_and_lost_ones_take_their_labels(options, kept):
    stored = [[5, 5, 15, 15], [20, -5, 60, 50], [39.5, 0, 70, 9], [40, 0, 70, 9], [9, 9, 9, 20]]
    clipped = np.array([[5, 5, 15, 15], [20, 0, 40, 40], [39.5, 0, 40, 9]])
    boxes = stoker.Boxes("image", labels=["ids", "names"], **options)
    image = stoker.Image(crop=(0, 0, 40, 40))
    row = dataset(boxes, [stored], image, ids=[[0, 1, 2, 3, 4]], names=[list("abcde")])[0]
    assert row["x"].tolist() == clipped[kept].tolist() and row["x"].dtype == np.float32
    assert row["ids"].tolist() == kept and row["names"] == ["abcde"[n] for n in kept]


def test_boxes_among_the_labels_are_moved_but_lose_no_object():
    row = {"image": PICTURE, "body": [[0, 0, 60, 30], [50, 0, 60, 9]], "head": [[45, 0, 55, 9]] * 2}
    data = stoker.open([row]).decode(
        image=stoker.Image(crop=(0, 0, 40, 40)),
        body=stoker.Boxes("image", labels="head"),
        head=stoker.Boxes("image"),
    )
    assert data[0]["body"].tolist() == [[0, 0, 40, 30]] and data["head"][0].tolist() == [[0] * 4]


@pytest.mark.parametrize(
    ("options", "stored", "expected"),
    [
        ({}, [[10, 5], [70, 5]], [[30, 5, 1], [0, 0, 0]]),
        ({}, [10, 5, 2, 20, 5, 0], [[30, 5, 2], [0, 0, 0]]),
        ({}, [[10, 5, 2, 20, 5, 1]], [[[30, 5, 2], [20, 5, 1]]]),
        ({}, [[[10.0, 5], [np.nan, np.nan]]], [[[30, 5, 1], [0, 0, 0]]]),
        ({"format": "xy"}, [10, 5, 20, 5, 25, 6], [[30, 5, 1], [20, 5, 1], [15, 6, 1]]),
        ({"instances": True}, [[10, 5], [20, 5]], [[[30, 5, 1]], [[20, 5, 1]]]),
        ({"pixel_indices": True}, [[0, 0], [39, 39]], [[39, 0, 1], [0, 39, 1]]),
        ({"normalized": True}, [[0.125, 0.5]], [[0.75, 0.5, 1]]),
        ({"normalized": True, "output_normalized": False}, [[0.125, 0.5]], [[30, 20, 1]]),
    ],
)
def test_the_forms_of_keypoints(options, stored, expected):
    image = stoker.Image(crop=(0, 0, 40, 40), flip=1)
    assert follow(stoker.Keypoints("image", **options), stored, image).tolist() == expected


GOOD = {stoker.Boxes: [[1, 2, 30, 20]], stoker.Keypoints: [[5, 5], [9, 9]], stoker.Mask: IDS}
BOX = stoker.Boxes("image")


@pytest.mark.parametrize(
    ("follower", "value", "cause"),
    [
        (BOX, [[1, 2, 3, 4], [0, np.nan, 5, 5]], r"box 1, \[0, nan, 5, 5\], holds a number"),
        (BOX, [[0, 0, np.inf, 5]], "not a coordinate"),
        (BOX, [[30, 2, 10, 20]], "negative size in format='xyxy'"),
        (stoker.Boxes("image", "xywh"), [[3, 2, -1, 20]], "negative size"),
        (BOX, [[1, 2, 3, 4, 5]], r"shape is \(1, 5\). Boxes are lists of four"),
        (BOX, [[1, 2, 3, 4], [1, 2, 3]], "lists differ in length"),
        (BOX, [[1, 2, 3, 4], None], "null"),
        (BOX, [[1, 2, None, 4]], "null"),
        (BOX, "1 2 3 4", "not made of numbers"),
        (BOX, [[90, 2, 99, 20]], "outside the picture, which is 80 wide and 40 high"),
        (BOX, [[0.1, 0.2, 0.5, 0.9]], "normalized=True"),
        (stoker.Keypoints("image"), [[1, 2, 3, 4]], r"shape is \(1, 4\)"),
        (stoker.Keypoints("image"), [5, 5, 9, 9, 7, 7], "format='xy'"),
        (stoker.Keypoints("image"), [[np.inf, 5]], "not a coordinate"),
        (stoker.Keypoints("image"), [[0.1, 0.2], [0.5, 0.9]], "normalized=True"),
        (stoker.Keypoints("image", count=2), [[5, 5]], "1 points, not count=2"),
        (stoker.Keypoints("image", flip_pairs=[(0, 1)]), [[5, 5]], "too few for flip_pairs"),
        (stoker.Mask("image"), IDS[:, 1:], "79 wide and 40 high, but its picture is 80 wide"),
        (stoker.Mask("image"), encode(IDS.astype(np.uint8).T, "PNG"), "40 wide and 80 high"),
        (stoker.Mask("image"), palette_file()[:-40], "truncated"),
        (stoker.Mask("image"), encode(COLORS[IDS], "PNG"), "in colour"),
        (stoker.Mask("image", colors=COLORS[:3]), palette_file(), r"colour \(70, 70, 70\)"),
        (stoker.Mask("image", dtype="uint8"), IDS * 100, "300, which does not fit uint8"),
        (stoker.Mask("image"), IDS / 2, "whole numbers"),
        (stoker.Mask("image"), np.stack([IDS] * 2), "instances=True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_annotation_is_one_bad_sample(follower, value, cause):
    good = GOOD[type(follower)]
    data = dataset(follower, [good, value, good], stoker.Image(size=20, flip=1))
    with pytest.raises(stoker.DataError, match=f"row 1, field 'x': .*{cause}"):
        data[:]
    (batch,) = stoker.Loader(data, 3, on_error="skip")
    assert comparable(dict(batch)) == comparable(data[[0, 2]])


def test_bad_rows_of_a_table_are_found_among_good_ones():
    box = [1.0, 2, 30, 20]
    boxes = [[box], [box, box[:3]], [box, box], [], None, [box], None, [box], [box], []]
    labels = [[1], [1, 2], [1], [], None, None, [1], [1], [1], []]
    pictures = [PICTURE] * 7 + [b"?", None, None]
    data = stoker.open({"image": pictures, "boxes": boxes, "labels": labels}).decode(
        image=stoker.Image(size=8), boxes=stoker.Boxes("image", labels="labels")
    )
    causes = {
        1: "differ in length",
        2: "2 boxes, but 'labels' has 1",
        5: "1 boxes, but 'labels' has 0",
    }
    causes |= {6: "0 boxes, but", 7: "field 'image': not an image", 8: "'image', is null"}
    for row, cause in causes.items():
        with pytest.raises(stoker.DataError, match=cause):
            data.select_columns("labels")[row]
    (batch,) = stoker.Loader(data, 10, on_error="skip")
    assert batch.ids.tolist() == [0, 3, 4, 9]
    assert [getattr(boxes, "shape", None) for boxes in batch["boxes"]] == [
        (1, 4),
        (0, 4),
        None,
        None,
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: stoker.Mask(stoker.Image()),
        lambda: stoker.Mask("image", frame="exif"),
        lambda: stoker.Mask("image", dtype="float64"),
        lambda: stoker.Mask("image", dtype="uint8", ignore=-100),
        lambda: stoker.Mask("image", colors="voc"),
        lambda: stoker.Mask("image", colors=[(0, 0, 0), (0, 0, 0)]),
        lambda: stoker.Mask("image", colors=[(0, 0, 300)]),
        lambda: stoker.Boxes("image", "coco"),
        lambda: stoker.Boxes("image", output_format="yolo"),
        lambda: stoker.Boxes("image", labels=[1]),
        lambda: stoker.Boxes("image", min_visibility=2),
        lambda: stoker.Keypoints("image", flip_pairs=[1, 0]),
        lambda: stoker.Keypoints("image", flip_pairs=[(0, 1), (1, 2)]),
        lambda: stoker.Keypoints("image", flip_pairs=[(0, 5)], count=3),
        lambda: stoker.Keypoints("image", normalized=True, pixel_indices=True),
    ],
)
def test_an_impossible_option_fails_at_once(make):
    with pytest.raises(ValueError):
        make()
