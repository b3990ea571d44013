"""YOLO datasets, against the rectangles that are painted in their pictures."""

import pickle
import zipfile

import numpy as np
import pytest
from annotated import painted
from detection_files import CLASSES, write_files, yolo_files
from pictures import encode

import stoker

from support import comparable

ROWS = [painted(seed) for seed in range(12)]


def assert_boxes(data, rows=ROWS):
    objects = data.decode(objects={"bbox": stoker.Boxes("image", "xyxy")})["objects"]
    for found, row in zip(objects, rows, strict=True):
        assert np.allclose(found["bbox"], np.reshape(row["boxes"], (-1, 4)), atol=1e-4)
        assert found["category"].tolist() == row["classes"]


def one_picture(folder, text, settings="names: [a, b]", picture=None, **options):
    files = {"images/0.png": picture or painted(0, (40, 20))["image"], "labels/0.txt": text}
    write_files(folder, files | {"data.yaml": f"train: images\n{settings}"})
    return stoker.open(folder, **options)


@pytest.mark.parametrize("task", ["boxes", "polygons", "poses"])
def test_objects_follow_the_picture(tmp_path, task):
    data = stoker.open(write_files(tmp_path, yolo_files(task=task)), split="train")
    assert data.features["objects"]["category"].feature.names == tuple(CLASSES)
    assert_boxes(data.decode(objects=stoker.Raw()))
    image = stoker.Image(size=128, fit="pad", flip=1, interpolation="nearest")
    for row in data.decode(image=image):
        objects = row["objects"]
        assert ("mask" in objects, "keypoints" in objects) == (task == "polygons", task == "poses")
        for n, box in enumerate(objects["bbox"] * 128):
            y, x = np.nonzero(bits := row["image"][:, :, 0] >> (n + 1) & 1)
            low, high = np.array([x.min(), y.min()]), np.array([x.max(), y.max()]) + 1
            assert np.allclose(box, [*(low + high) / 2, *(high - low)], atol=1.01)
            if task == "polygons":
                assert np.array_equal(objects["mask"][n], bits)
            if task == "poses":  # The mirrored bottom right corner has become the first point.
                (x, y, _), (other_x, other_y, _) = objects["keypoints"][n] * 128
                assert bits[int(y), int(x)] and x < other_x and y > other_y


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ("{split}/{kind}/", {"train": "../train/images", "val": "../val/images"}),
        ("{kind}/{split}/", {"path": "../datasets/mine", "test": None}),
        ("{kind}/{split}/", {"train": r"C:\data\images\train", "names": CLASSES, "nc": 3}),
        ("{split}/", {"path": "/content/drive", "train": ["train"]}),
    ],
)
def test_paths_in_the_settings(tmp_path, place, settings):
    write_files(tmp_path, yolo_files(place=place, **settings))
    assert_boxes(stoker.open(tmp_path / "data.yaml", split="train"))
    assert len(stoker.open(tmp_path, split="all")) == 16


@pytest.mark.parametrize("place", ["{kind}/{split}/", "{split}/{kind}/", "{split}/"])
def test_without_settings(tmp_path, place):
    files = yolo_files(place=place)
    del files["data.yaml"]
    assert_boxes(stoker.open(write_files(tmp_path, files), split="train"))
    write_files(tmp_path, {"classes.txt": "\ufeffno\r\nhot dog\r\n7\r\n\r\n"})
    data = stoker.open(tmp_path, split="val")
    assert data.features["objects"]["category"].feature.names == ("no", "hot dog", "7")
    with pytest.raises(ValueError, match="splits train, val"):
        stoker.open(tmp_path)


def test_list_files(tmp_path):
    lines = ["./images/train/03.png", "", "/old/images/train/01.png", "images\\train\\99.png"]
    files = yolo_files(train="train.txt") | {"train.txt": "\r\n".join(lines)}
    data = stoker.open(write_files(tmp_path, files), split="train")
    assert_boxes(data.select([0, 1]), [ROWS[3], ROWS[1]])
    with pytest.raises(stoker.DataError, match=r"train/99\.png.*not under"):
        data[2]
    (tmp_path / "data.yaml").unlink()
    assert stoker.open(tmp_path)["file_name"] == data["file_name"]


def test_settings_are_confined_and_never_run(tmp_path):
    files = yolo_files(path=str(tmp_path / "data"), download=f"open('{tmp_path}/ran', 'w')")
    write_files(tmp_path / "settings", {"data.yaml": files.pop("data.yaml")})
    write_files(tmp_path / "data", files)
    with pytest.raises(ValueError, match=r"names 'images/train/'.*media_root="):
        stoker.open(tmp_path / "settings/data.yaml", split="train")
    assert_boxes(stoker.open(tmp_path / "settings/data.yaml", split="train", media_root=tmp_path))
    assert not (tmp_path / "ran").exists()


def test_zip_and_object_storage(tmp_path, s3):
    files = yolo_files(task="polygons")
    expected = comparable(list(stoker.open(write_files(tmp_path / "a", files), split="val")))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    remote = s3.open(s3.upload(tmp_path / "a"), split="val")
    for data in (stoker.open(tmp_path / "a.zip", split="val"), remote):
        assert comparable(list(pickle.loads(pickle.dumps(data)))) == expected


def test_untidy_lines_and_changed_files(tmp_path):
    text = "\ufeff1.0\t.5 5e-1  0.5 0.5 \r\n\r\n0 0 0 .5 0 .5 1 0 1"
    objects = one_picture(tmp_path, text, "names: [no, 010]")[0]["objects"]
    assert objects["bbox"].tolist() == [[0.5] * 4, [0.25, 0.5, 0.5, 1]]
    assert objects["mask"].sum(axis=(1, 2)).tolist() == [0, 400]
    assert stoker.open(tmp_path).features["objects"]["category"].feature.names == ("no", "010")
    write_files(tmp_path, {"data.yaml": "train: images\rnames: [c, d]".encode("utf-16")})
    assert stoker.open(tmp_path).features["objects"]["category"].feature.names == ("c", "d")
    assert one_picture(tmp_path, "")[0]["objects"]["bbox"].shape == (0, 4)


def test_points_without_visibility_and_turned_pictures(tmp_path):
    picture = encode(np.zeros((20, 40, 3), np.uint8), "PNG", 6)
    data = one_picture(tmp_path, "0 .5 .5 1 1 .25 .75 -1 -1", "nc: 1\nkpt_shape: [2, 2]", picture)
    in_pixels = data.decode(objects={"keypoints": stoker.Keypoints("image")})
    assert in_pixels[0]["objects"]["keypoints"].tolist() == [[[5, 30, 1], [0, 0, 0]]]
    with pytest.raises(ValueError, match="flip_pairs="):
        data.decode(image=stoker.Image(flip=0.5))[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat .5 .5 .1 .1", "not a number"),
        ("0 0,5 0,5 0,1 0,1", "not a number"),
        ("-1 .5 .5 .1 .1", "does not start with a class number"),
        ("2 .5 .5 .1 .1", "has the class 2, but the 2 classes count from 0"),
        ("0 .5 .5 .1 .1 .9", "is not a class with a box"),
        ("0 10 10 30 30", "not fractions"),
    ],
)
def test_a_bad_line_is_a_bad_sample(tmp_path, line, message):
    with pytest.raises(stoker.DataError, match=rf"line 3 of .*labels/0\.txt .*{message}"):
        one_picture(tmp_path, f"0 .5 .5 .1 .1\r\n\n{line}")[0]


def test_captions_are_not_labels_and_no_labels_are_reported(tmp_path, caplog):
    write_files(tmp_path, {"0.png": ROWS[0]["image"], "0.txt": "2 cats"})
    assert "objects" not in stoker.open(tmp_path).features
    (tmp_path / "0.txt").unlink()
    assert stoker.open(tmp_path, format="yolo")[0]["objects"]["bbox"].shape == (0, 4)
    assert "all count as backgrounds" in caplog.text
