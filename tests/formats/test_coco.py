"""COCO's annotations, against stored masks of the same objects and against pycocotools."""

import gzip
import json
import pickle
import zipfile

import numpy as np
import pytest
from annotated import painted
from detection_files import CLASSES, coco_document, coco_files, pictures, run_lengths, write_files
from pictures import encode

import stoker
from stoker import augment
from stoker.formats.coco import document as pieces

from support import comparable

ROWS = [painted(seed) for seed in range(12)]


def open_document(folder, document, rows=ROWS, **options):
    write_files(folder, {"a.json": document, **pictures(rows)})
    return stoker.open(folder / "a.json", **options)


def one_mask(folder, segmentation, size=(8, 6)):
    row = painted(0, size, 1)
    document = coco_document([row])
    document["annotations"][0]["segmentation"] = segmentation
    return open_document(folder, document, [row])[0]["objects"]["mask"][0]


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("coco"), coco_files())


@pytest.fixture(scope="module")
def expected(official):
    return comparable(list(stoker.open(official, split="train")))


def test_values(official):
    data, document = stoker.open(official, split="train"), coco_document(ROWS)
    assert data.features["objects"]["category"].feature.names == tuple(CLASSES)
    assert {len(row["boxes"]) for row in ROWS} == {0, 1, 2, 3}
    for row, image in zip(data, document["images"], strict=True):
        own = [one for one in document["annotations"] if one["image_id"] == image["id"]]
        objects = row["objects"]
        assert (row["image_id"], row["file_name"]) == (image["id"], image["file_name"])
        assert row["image"].shape == (row["height"], row["width"], 3)
        for name in ("bbox", "category_id", "id", "iscrowd"):
            assert objects[name].tolist() == [one[name] for one in own]
        assert objects["original_area"].tolist() == [one["area"] for one in own]
        assert objects["category"].tolist() == [1, 0, 2][: len(own)]
        assert objects["keypoints"].reshape(-1, 6).tolist() == [one["keypoints"] for one in own]
        painted_bits = row["image"][:, :, 0] >> np.arange(1, len(own) + 1)[:, None, None] & 1
        assert np.array_equal(objects["mask"], painted_bits)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (stoker.Image(size=40, fit="pad", flip=0.5), stoker.Mask("image")),
        (stoker.Image(size=17, crop="random", vflip=0.5), stoker.Mask("image", dtype="bool")),
        (
            stoker.Image(size=32, crop=stoker.ScaleJitter((0.5, 3)), augment=[augment.Affine(30)]),
            stoker.Mask("image", dtype="int16", ignore=-1),
        ),
    ],
)
def test_objects_move_as_stored_annotations_do(official, image, mask):
    table = stoker.open(ROWS).select_columns(["image", "boxes", "instances", "points"])
    table = table.decode(
        image=image,
        boxes=stoker.Boxes("image", labels=["instances", "points"]),
        instances=mask,
        points=stoker.Keypoints("image", flip_pairs=[(0, 1)], count=2),
    )
    data = stoker.open(official, split="train").decode(
        image=image, objects={"bbox": stoker.Boxes("image"), "mask": mask}
    )
    (batch,), (reference,) = stoker.Loader(data, 12), stoker.Loader(table, 12)
    assert np.array_equal(batch["image"], reference["image"])
    for n, objects in enumerate(batch["objects"]):
        assert np.allclose(objects["bbox"], reference["boxes"][n], atol=1e-4)
        assert comparable(objects["mask"]) == comparable(reference["instances"][n])
        assert np.allclose(objects["keypoints"][..., :2], reference["points"][n][..., :2])
        assert {len(values) for values in objects.values()} == {len(objects["bbox"])}


def test_polygons_and_compressed_counts_equal_recorded_masks(tmp_path):
    # pycocotools 2.0.11 gave these counts.
    counts, compressed = [1, 2, 4, 4, 2, 5, 1, 5, 1, 4, 2, 4, 4, 2, 5, 1, 1], "1242N1O00O102N1OL"
    polygons = [[-1.3, 0.4, 6.6, 1.2, 3.1, 7.9], [2.2, 2.4, 7.7, 3.5, 7.4, 5.6, 4.5, 4.5]]
    assert run_lengths(one_mask(tmp_path, polygons)) == counts
    assert run_lengths(one_mask(tmp_path, {"size": [6, 8], "counts": compressed})) == counts


def test_more_objects_than_one_canvas_holds(tmp_path):
    row = painted(0, (24, 8), 1)
    document = coco_document([row])
    document["annotations"] = [
        document["annotations"][0] | {"segmentation": [x, 0, x + 1, 0, x + 1, 8, x, 8]}
        for x in range(19)
    ]
    masks = open_document(tmp_path, document, [row])[0]["objects"]["mask"]
    assert np.array_equal(masks, np.eye(19, 24)[:, None].repeat(8, axis=1))


@pytest.mark.parametrize(
    ("annotations", "folder", "opened", "options"),
    [
        ("train/_annotations.coco.json", "train/", "", {}),
        ("annotations/instances_default.json", "images/default/", "", {}),
        ("labels.json", "data/", "", {}),
        ("result.json", "images/", "result.json", {}),
        ("annotations/train.json", "images/train/", "annotations/train.json", {}),
        ("meta/a.json", "elsewhere/", "meta/a.json", {"media_root": "elsewhere"}),
        ("a.json.gz", "", "a.json.gz", {}),
    ],
)
def test_layouts(tmp_path, monkeypatch, expected, annotations, folder, opened, options):
    text = json.dumps(coco_document(ROWS)).encode()
    text = gzip.compress(text) if annotations.endswith("gz") else text
    monkeypatch.chdir(write_files(tmp_path, {annotations: text, **pictures(ROWS, folder)}))
    assert comparable(list(stoker.open(tmp_path / opened, **options))) == expected


def test_splits_zip_and_object_storage(official, expected, tmp_path, s3):
    with pytest.raises(ValueError, match="splits train2017, val2017"):
        stoker.open(official)
    both, val = stoker.open(official, split="all"), stoker.open(official, split="val")
    rows = [*expected, *comparable(list(val))]
    assert comparable(list(both.select([13, 2, 12, 0]))) == [rows[n] for n in (13, 2, 12, 0)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in coco_files().items():
            archive.writestr(f"coco/{name}", content)
    assert comparable(list(stoker.open(tmp_path / "a.zip", split="train"))) == expected
    files = coco_files()
    for name in ("annotations", "train2017"):  # As COCO is downloaded.
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for member in (member for member in files if member.startswith(name)):
                archive.writestr(member, files[member])
    options = {"split": "train", "media_root": tmp_path / "train2017.zip"}
    assert comparable(list(stoker.open(tmp_path / "annotations.zip", **options))) == expected
    remote = s3.open(s3.upload(official), split="train")
    assert comparable(list(pickle.loads(pickle.dumps(remote)))) == expected


def test_files_as_other_tools_write_them(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 61)
    document = coco_document(ROWS)
    for one in document["annotations"]:
        one |= {"image_id": str(one["image_id"]), "category_id": float(one["category_id"])}
        one |= {"bbox": [*map(str, one["bbox"])], "iscrowd": bool(one["iscrowd"]), "a": {"id": 1}}
    extras = {"year": 2020, "note": 'a "}" \\', "info": {"images": [1]}, "licenses": []}
    text = "\ufeff" + json.dumps(extras | dict(reversed(document.items())), indent="\t")
    assert comparable(list(open_document(tmp_path, text.replace("\n", "\r\n")))) == expected


def test_text_ids_and_captions(tmp_path, caplog):
    images = [{"id": f"p{n}", "file_name": f"{n}.png"} for n in range(3)]
    texts = [("p2", "a caf\u00e9"), ("p0", "one\nline"), ("p2", "two"), ("p9", "lost")]
    captions = [{"image_id": key, "caption": text} for key, text in texts]
    files = {"annotations/captions_val.json": {"images": images, "annotations": captions}}
    files["annotations/instances_val.json"] = coco_document(ROWS)
    write_files(tmp_path, files | pictures(ROWS, "val/"))
    data = stoker.open(tmp_path, annotations="captions")
    assert list(data.features) == ["image", "image_id", "file_name", "captions"]
    assert data["captions"] == [["one\nline"], [], ["a caf\u00e9", "two"]]
    assert data["image_id"] == ["p0", "p1", "p2"] and "1 annotations have no image" in caplog.text
    assert "objects" in stoker.open(tmp_path).features
    with pytest.raises(ValueError, match="Did you mean 'captions'"):
        stoker.open(tmp_path, annotations="caption")


def test_classes_are_numbered_across_splits(tmp_path):
    rows = [painted(0, count=1)]
    val = coco_document(rows)
    del val["categories"][1]
    files = {"train.json": coco_document(ROWS), "val.json": val, **pictures(rows, "val/")}
    write_files(tmp_path, files)
    assert stoker.open(tmp_path, split="val")[0]["objects"]["category"].tolist() == [1]
    data = stoker.open(tmp_path / "val.json", classes=["dog", "cat", "bird"])
    assert data[0]["objects"]["category"].tolist() == [2]
    with pytest.raises(ValueError, match="'bird', which is not in classes="):
        stoker.open(tmp_path / "val.json", classes=["dog"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, "annotation 0 has a bbox that is not four numbers"),
        ({"bbox": [500, 2, 3, 4]}, "lies outside the picture"),
        ({"category_id": 8}, "category_id that is not among"),
        ({"keypoints": [1, 2]}, "has keypoints that are not"),
        ({"segmentation": [[1, 2, "x", 4, 5, 6]]}, "object 0 is not made of lists of x and y"),
        ({"segmentation": [[1, 2, 1e300, 4, 5, 6]]}, "not made of lists"),
        ({"segmentation": {"size": [9, 8], "counts": [72]}}, "size that is not the picture's"),
        ({"segmentation": {"size": [8, 9], "counts": [70, 2**70]}}, "do not add up"),
        ({"segmentation": {"size": [8, 9], "counts": "ooooooooooooooo"}}, "damaged counts"),
    ],
)
def test_a_bad_annotation_is_one_bad_sample(tmp_path, change, message):
    rows = [painted(seed, (9, 8), 1) for seed in range(3)]
    document = coco_document(rows)
    document["annotations"][0] |= change
    data = open_document(tmp_path, document, rows)
    with pytest.raises(stoker.DataError, match=rf"a\.json, image 109.*{message}"):
        data[0]
    (batch,) = stoker.Loader(data, 3, on_error="skip")
    assert batch["image_id"].tolist() == [106, 103]


def test_damaged_files_are_refused(tmp_path):
    text = json.dumps(coco_document(ROWS))
    with pytest.raises(stoker.DataError, match="cut short"):
        open_document(tmp_path, text[:-40])
    with pytest.raises(stoker.DataError, match="'annotations', item 0, is not a JSON object"):
        open_document(tmp_path, text.replace('"iscrowd": 0', '"iscrowd" 0', 1))
    with pytest.raises(stoker.DataError, match="have the same id"):
        open_document(tmp_path, text.replace('"id": 133', '"id": 136'))


def test_pictures_are_confined(tmp_path):
    document = coco_document(ROWS[:2])
    document["images"][1]["file_name"] = "../private/1.png"
    files = {"annotations/val.json": document} | pictures(ROWS, "val/") | pictures(ROWS, "private/")
    data = stoker.open(write_files(tmp_path, files) / "annotations/val.json")
    assert data[0]["image"].ndim == 3
    with pytest.raises(stoker.DataError, match=r"lies outside.*media_root="):
        data[1]


def test_the_stated_size_shows_the_frame(tmp_path):
    stored = painted(3, (30, 20), 2, orientation=6)
    document = coco_document([stored])
    with pytest.raises(
        stoker.DataError, match=r"30 wide and 20 high.*frame='stored' to stoker.open"
    ):
        open_document(tmp_path, document, [stored])[0]
    row = stoker.open(tmp_path / "a.json", frame="stored")[0]
    assert np.array_equal(row["objects"]["mask"][1], row["image"][:, :, 0] >> 2 & 1)

    upright = painted(3, (30, 20), 2)
    pixels = stoker.open([upright]).decode(image=stoker.Image())[0]["image"]
    turned = {"image": encode(np.rot90(pixels), "PNG", 6)}
    row = open_document(tmp_path, document, [turned])[0]
    assert np.array_equal(row["objects"]["mask"][1], row["image"][:, :, 0] >> 2 & 1)
    with pytest.raises(stoker.DataError, match="but it is 60 wide and 40 high"):
        open_document(tmp_path, document, [painted(0, (60, 40))])[0]


def test_nothing_moves_without_its_annotations(official, tmp_path):
    data = stoker.open(official, split="train")
    raw = data.decode(image=stoker.Raw())
    assert comparable(raw["objects"]) == comparable(data["objects"])
    with pytest.raises(ValueError, match="decoded before map"):
        raw.map(dict).decode(image=stoker.Image(size=8))
    views = data.decode(image=stoker.Views([stoker.Image(size=8)] * 2))
    assert len(views.select_columns(["image"])[0]["image"]) == 2
    with pytest.raises(ValueError, match="not decoded as a picture"):
        views[0]
    document = coco_document(ROWS)
    for category in document["categories"]:
        category["keypoints"] = ["1", "2"]
    with pytest.raises(ValueError, match="Pass flip_pairs="):
        open_document(tmp_path, document).decode(image=stoker.Image(flip=0.5))[0]
    flipped = stoker.open(tmp_path / "a.json", flip_pairs=[(0, 1)], masks=False)
    reference = data.decode(image=stoker.Image(flip=1))[0]["objects"]
    del reference["mask"]
    objects = flipped.decode(image=stoker.Image(flip=1))[0]["objects"]
    assert comparable(objects) == comparable(reference)


def test_plain_json_opens_as_before(tmp_path):
    document = coco_document(ROWS)
    table = open_document(tmp_path, document, field="annotations")
    assert table["id"].tolist() == [one["id"] for one in document["annotations"]]
    assert open_document(tmp_path, {"images": document["images"]})[0] == document["images"][0]
    assert len(open_document(tmp_path, f"{json.dumps(document)}\n" * 2)) == 2
    assert list(stoker.open(tmp_path, format="images").features) == ["image"]


@pytest.mark.peer
def test_masks_equal_pycocotools(tmp_path):
    from pycocotools import mask as encoder
    from pycocotools.coco import COCO

    rng = np.random.default_rng(0)
    rows = [painted(seed, tuple(rng.integers(5, 200, 2).tolist()), 1) for seed in range(100)]
    document = coco_document(rows)
    template, document["annotations"] = document["annotations"], []
    for image, annotation in zip(document["images"], template, strict=True):
        size = np.array([image["width"], image["height"]])
        for _ in range(60):
            spread, digits = rng.choice([0.05, 0.3, 2]), rng.integers(3)
            segmentation = [
                (rng.normal(rng.random(2), spread, (count, 2)) * size)
                .round(digits)
                .ravel()
                .tolist()
                for count in rng.integers(3, 12, rng.integers(1, 4))
            ]
            if (form := rng.integers(6)) < 2:
                runs = encoder.merge(encoder.frPyObjects(segmentation, *size[::-1]))
                counts = runs["counts"].decode() if form else run_lengths(encoder.decode(runs))
                segmentation = {"size": [*map(int, runs["size"])], "counts": counts}
            number = len(document["annotations"])
            document["annotations"].append(
                annotation | {"id": number, "segmentation": segmentation}
            )
    rng.shuffle(document["annotations"])
    data, coco = open_document(tmp_path, document, rows), COCO(tmp_path / "a.json")
    for row in data:
        own = coco.loadAnns(coco.getAnnIds(int(row["image_id"])))
        assert row["objects"]["id"].tolist() == [one["id"] for one in own]
        assert row["objects"]["bbox"].tolist() == [one["bbox"] for one in own]
        assert np.array_equal(row["objects"]["mask"], [coco.annToMask(one) for one in own])
