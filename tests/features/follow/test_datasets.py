"""Annotations stay with their pictures in every layout, view, format and executor."""

import io
import json
from itertools import islice

import numpy as np
import pytest
from annotated import SHAPES, painted, write_scenes

import stoker
from stoker import augment

from support import comparable, write_tar

ROWS = [painted(seed, (48, 40), seed % 4) for seed in range(12)]
IMAGE = stoker.Image(
    size=32,
    crop=stoker.RandomCrop(area=(0.08, 0.4)),
    flip=0.5,
    interpolation="nearest",
    augment=[augment.Affine(degrees=30, p=0.5)],
)
LABELS = ["classes", "points", "instances"]


def followers(picture="image"):
    return {
        "mask": stoker.Mask(picture, ignore=0),
        "instances": stoker.Mask(picture),
        "points": stoker.Keypoints(picture, count=2),
        "boxes": stoker.Boxes(picture, labels=LABELS),
    }


def flat():
    return stoker.open(ROWS).decode(image=IMAGE, **followers())


def first_batch(data, size=12, **options):
    return next(iter(stoker.Loader(data, size, seed=3, **options)))


def assert_in_place(batch, picture="image"):
    assert np.array_equal(batch["mask"], batch[picture][..., 0])
    for red, *objects in zip(batch["mask"], *(batch[n] for n in ["boxes", *LABELS]), strict=True):
        for _, number, _, instance in zip(*objects, strict=True):
            assert np.array_equal(instance, red >> int(number) + 1 & 1)


@pytest.fixture(scope="module")
def expected():
    batch = first_batch(flat())
    assert_in_place(batch)
    assert 4 < sum(map(len, batch["boxes"])) < sum(len(row["boxes"]) for row in ROWS)
    return batch


def test_annotations_change_no_picture_and_need_no_other_field(expected):
    assert np.array_equal(
        first_batch(stoker.open(ROWS).decode(image=IMAGE))["image"], expected["image"]
    )
    for name in expected:
        alone = first_batch(flat().select_columns(name))
        assert comparable(dict(alone)) == comparable({name: expected[name]})
    ones = list(stoker.Loader(flat(), 1, seed=3))
    assert comparable([one["boxes"][0] for one in ones]) == comparable(expected["boxes"])
    assert flat()[:0]["mask"].shape == (0, 32, 32) and flat()[:0]["boxes"] == []


def test_the_order_of_decode_and_rename_does_not_matter(expected):
    names = {"image": "jpg", "classes": "ids", "mask": "image"}
    rows = [{names.get(name, name): value for name, value in row.items()} for row in ROWS]
    back, stored = {new: old for old, new in names.items()}, stoker.open(rows)
    early = followers("jpg") | {"boxes": stoker.Boxes("jpg", labels=["ids", *LABELS[1:]])}
    early["image"] = early.pop("mask")
    for data in (
        stoker.open(ROWS).decode(followers()).decode(image=IMAGE),
        stoker.open(ROWS).decode(image=stoker.Image(size=5), **followers()).decode(image=IMAGE),
        stored.rename_columns(back).decode(image=IMAGE, **followers()),
        stored.decode(jpg=IMAGE, **early).rename_columns(back),
        stored.decode(early).rename_columns(back).decode(image=IMAGE, mask=followers()["mask"]),
        flat().decode(mask=stoker.Raw(), boxes=stoker.Raw()).decode(followers()),
    ):
        assert comparable(first_batch(data)) == comparable(expected)
        assert data.features["boxes"] == followers()["boxes"]


def test_map_filter_select_and_blend_keep_annotations_in_place():
    before = stoker.open(ROWS).map(lambda row: row).decode(image=IMAGE, **followers())
    others = stoker.open(ROWS[::-1]).rename_columns({"image": "jpg"})
    others = others.decode(jpg=IMAGE, **followers("jpg")).rename_columns({"jpg": "image"})
    for data in (
        before,
        before.map(lambda row: row),
        flat().map(lambda batch: batch, batched=True),
        flat().filter(lambda row: len(row["classes"]) > 0, ["classes"]).select([2, 1, 0]),
        stoker.blend([flat(), others, before]),
        stoker.blend([stoker.open(ROWS), stoker.open(ROWS)]).decode(image=IMAGE, **followers()),
    ):
        assert_in_place(first_batch(data, shuffle=True))
        assert all(isinstance(data[[1, 1]][name], list) for name in ["boxes", *LABELS])


def test_a_source_of_a_blend_may_lack_annotations_but_not_differ_in_format():
    plain = stoker.open(ROWS).select_columns("image").decode(image=IMAGE)
    batch = first_batch(stoker.blend([flat(), plain]))
    assert (
        sum(mask is None for mask in batch["mask"]) == sum(b is None for b in batch["boxes"]) == 6
    )
    with pytest.raises(ValueError, match="same output_format"):
        stoker.blend([flat(), flat().decode(boxes=stoker.Boxes("image", "xywh", LABELS))])[0]
    fractions = stoker.Keypoints("image", count=2, output_normalized=True)
    with pytest.raises(ValueError, match="Keypoints in different forms"):
        stoker.blend([flat(), flat().decode(points=fractions)])[0]


def objects_of(row):
    return {name: row[name] for name in ["boxes", *LABELS]}


def as_dicts(objects):
    return [dict(zip(objects, item, strict=True)) for item in zip(*objects.values(), strict=True)]


def assert_same_objects(rows, expected, names):
    for row, objects in enumerate(rows):
        for name in names:
            values = (
                [item[name] for item in objects] if isinstance(objects, list) else objects[name]
            )
            assert np.asarray(values).tolist() == expected[name][row].tolist()


@pytest.mark.parametrize("arrange", [dict, as_dicts])
def test_objects_may_be_a_dict_of_lists_or_a_list_of_dicts(expected, arrange):
    rows = [{"image": row["image"], "objects": arrange(objects_of(row))} for row in ROWS]
    nested = followers() | {"boxes": stoker.Boxes("image")}  # Their labels need not be named.
    del nested["mask"]
    data = stoker.open(rows).decode(image=IMAGE, objects=nested)
    assert_same_objects(first_batch(data)["objects"], expected, ["boxes", *LABELS])
    assert_same_objects(first_batch(data.select_columns("objects"))["objects"], expected, LABELS)
    assert data[:0]["objects"] == []
    rows[1]["objects"], rows[2]["image"] = None, b""
    batch = first_batch(stoker.open(rows).decode(image=IMAGE, objects=nested), on_error="skip")
    assert len(batch.ids) == 11 and batch["objects"][1] is None


def test_a_list_that_is_not_about_the_boxes_must_be_declared():
    row = {"image": ROWS[1]["image"], "about": {"boxes": ROWS[1]["boxes"], "words": ["a", "cat"]}}
    data = stoker.open([row]).decode(image=IMAGE)
    with pytest.raises(stoker.DataError, match=r"'about\.words' has 2 items.*unrelated="):
        data.decode(about={"boxes": stoker.Boxes("image")})[0]
    boxes = stoker.Boxes("image", unrelated="words")
    assert data.decode(about={"boxes": boxes})[0]["about"]["words"] == ["a", "cat"]


def test_a_list_that_could_fall_out_of_step_is_refused_on_any_row(tmp_path):
    rows = [{"image": r["image"], "boxes": r["boxes"], "kinds": r["classes"]} for r in ROWS]
    data, boxes = stoker.open(rows), stoker.Boxes("image")
    np.save(file := io.BytesIO(), ROWS[1]["boxes"])
    members = {"0.png": ROWS[1]["image"], "0.npy": file.getvalue(), "0.json": b'{"kinds": [0]}'}
    shard = stoker.open(write_tar(tmp_path / "0.tar", members)).rename_columns({"png": "image"})
    nested = data.map(lambda row: {"about": {name: row[name] for name in ("boxes", "kinds")}})
    for refused in (
        data.decode(image=IMAGE, boxes=boxes),
        data.decode(image=IMAGE, boxes=boxes, kinds=stoker.Keypoints("image")),
        nested.decode(image=IMAGE, about={"boxes": boxes}),
        shard.decode(image=IMAGE, npy=boxes),
    ):
        with pytest.raises(ValueError, match=r"kinds'\] are read with the boxes"):
            first_batch(refused, 1, on_error="skip")
    assert data.decode(image=IMAGE, boxes=boxes).select_columns("boxes")[0]["boxes"].shape == (0, 4)
    kept = data.decode(image=IMAGE, boxes=stoker.Boxes("image", unrelated="kinds"))
    assert kept[3]["kinds"].tolist() == [0, 1, 2]
    assert shard.decode(npy=stoker.Boxes("image", labels="json.kinds"))[0]["json"]["kinds"] == [0]


def test_lists_below_and_outside_the_dict_of_the_boxes_stay_in_step(expected):
    rows = [
        {
            "image": row["image"],
            "instances": row["instances"],
            "objects": {"boxes": row["boxes"], "more": {"classes": row["classes"]}},
        }
        for row in ROWS
    ]
    data = stoker.open(rows).decode(image=IMAGE, instances=stoker.Mask("image"))
    with pytest.raises(ValueError, match=r"\['instances'\] are read with the boxes"):
        data.decode(objects={"boxes": stoker.Boxes("image")})[0]
    batch = first_batch(data.decode(objects={"boxes": stoker.Boxes("image", labels="instances")}))
    assert comparable(batch["instances"]) == comparable(expected["instances"])
    assert_same_objects([row["more"] for row in batch["objects"]], expected, ["classes"])


def test_a_mask_that_is_only_in_the_alpha_channel_is_a_bad_sample():
    layers = np.zeros((40, 48, 4), np.uint8)
    layers[:9, :, 3] = 255
    data = stoker.open({"image": [ROWS[0]["image"]], "mask": [layers]})
    with pytest.raises(stoker.DataError, match="only in the alpha channel"):
        data.decode(image=IMAGE, mask=stoker.Mask("image"))[0]


def test_annotations_that_fit_only_the_other_frame_or_format_are_bad_samples():
    row = {"image": painted(0, (60, 30), 0, orientation=6)["image"], "box": [[5, 20, 25, 55]]}
    data = stoker.open([row | {"point": [[10, 50]], "flat": [0.5] * 6}]).decode(image=IMAGE)
    for name, feature in (("box", stoker.Boxes), ("point", stoker.Keypoints)):
        with pytest.raises(stoker.DataError, match="pass frame='upright'"):
            data.decode({name: feature("image")})[name]
        assert len(data.decode({name: feature("image", frame="upright")})[name]) == 1
    with pytest.raises(stoker.DataError, match="Pass format='xy'"):
        data.decode(flat=stoker.Keypoints("image", normalized=True))["flat"]


@pytest.mark.parametrize("arrange", [dict, as_dicts])
def test_json_and_arrays_in_tar_shards(tmp_path, expected, arrange):
    members = {}
    for number, row in enumerate(ROWS):
        objects = {name: row[name] for name in ("boxes", "classes", "points")}
        np.save(file := io.BytesIO(), np.reshape(row["boxes"], (-1, 4)))
        members |= {f"{number}.png": row["image"], f"{number}.mask.png": row["mask"]}
        members[f"{number}.json"] = json.dumps({"id": number, "in": arrange(objects)}).encode()
        members[f"{number}.npy"] = file.getvalue()
        members[f"{number}.ids.json"] = json.dumps(row["classes"]).encode()
    data = stoker.open(write_tar(tmp_path / "0.tar", members)).rename_columns({"png": "image"})
    top = stoker.Boxes("image", labels="ids.json", unrelated="json")
    inner = {"boxes": stoker.Boxes("image", labels=LABELS[:2]), "points": followers()["points"]}
    data = data.decode(
        {"mask.png": followers()["mask"], "npy": top},
        image=IMAGE,
        json={"in": inner},
    )
    batch = first_batch(data)
    assert [document["id"] for document in batch["json"]] == list(range(12))
    objects = [document["in"] for document in batch["json"]]
    assert_same_objects(objects, expected, ["boxes", "classes", "points"])
    for name, flat_name in (("mask.png", "mask"), ("npy", "boxes"), ("ids.json", "classes")):
        assert comparable(batch[name]) == comparable(expected[flat_name])
    with pytest.raises(stoker.DataError, match=r"Unknown entry 'box'\. Did you mean 'boxes'"):
        data.decode(json={"in": {"box": stoker.Boxes("image")}})[1]


def test_a_hugging_face_table_agrees_with_a_shard_and_keeps_its_class_names(tmp_path):
    write_scenes(tmp_path, 6, (64, 48))
    boxes = stoker.Boxes("image", "xywh", labels="category")
    table = stoker.open(tmp_path / "shapes.parquet")
    table = table.decode(image=IMAGE, mask=stoker.Mask("image"), objects={"bbox": boxes})
    shard = stoker.open(tmp_path / "shapes.tar").rename_columns(
        {"jpg": "image", "mask.png": "mask"}
    )
    boxes = stoker.Boxes("image", "xywh", labels=["category", "area", "keypoints"])
    shard = shard.decode(image=IMAGE, mask=stoker.Mask("image"), json={"bbox": boxes})
    from_table, from_shard = first_batch(table), first_batch(shard)
    assert np.array_equal(from_table["mask"], from_shard["mask"])
    for objects, document in zip(from_table["objects"], from_shard["json"], strict=True):
        assert all(np.array_equal(objects[name], document[name]) for name in ("bbox", "category"))
        assert len(objects["area"]) == len(objects["bbox"])
    assert table.features["objects"]["category"].feature.names == tuple(SHAPES)
    json.dumps([table.config(), shard.config()])


def test_a_picture_may_be_nested_and_two_pictures_have_their_own_annotations():
    rows = [
        {"left": {"rgb": r["image"], "ids": r["mask"]}, "image": r["image"], "mask": r["mask"]}
        for r in ROWS
    ]
    left = {"rgb": IMAGE, "ids": stoker.Mask("left.rgb", ignore=0)}
    data = stoker.open(rows).decode(left=left, image=IMAGE, mask=followers()["mask"])
    batch = first_batch(data.rename_columns({"left": "other"}))
    assert np.array_equal(batch["mask"], batch["image"][..., 0])
    assert all(np.array_equal(side["ids"], side["rgb"][..., 0]) for side in batch["other"])
    assert not np.array_equal(batch["mask"], [side["ids"] for side in batch["other"]])


def test_padded_layouts_give_fixed_shapes(expected):
    padded = stoker.Sequence(layout="padded", length=3)
    batch = first_batch(flat().decode(dict.fromkeys(["boxes", *LABELS], padded)))
    for name in ["boxes", *LABELS]:
        values, lengths = batch[name]["values"], batch[name]["lengths"]
        rows = [row[:length] for row, length in zip(values, lengths, strict=True)]
        assert values.shape[:2] == (12, 3) and comparable(rows) == comparable(expected[name])
    short = stoker.Sequence(followers()["boxes"], layout="padded", length=2)
    with pytest.raises(stoker.DataError, match="longer than length=2"):
        flat().decode(boxes=short)[3]


@pytest.mark.parametrize("format", ["torch", "jax"])
def test_lists_of_equal_length_stay_lists_of_tensors(format):
    data = flat().decode(image=stoker.Image(size=16)).select([1, 5]).with_format(format)
    tensor = type(data[0]["image"])
    for view in (data, data.map(lambda row: row), data.map(lambda batch: batch, batched=True)):
        batch = first_batch(view)
        assert batch["mask"].shape == (2, 16, 16) and batch["instances"][0].shape == (1, 16, 16)
        for name in ["boxes", *LABELS]:
            assert isinstance(batch[name], list) and isinstance(batch[name][0], tensor)
    if format == "torch":
        dtypes = [str(batch[name][0].dtype) for name in ("mask", "instances", "boxes", "classes")]
        assert dtypes == ["torch.int64", "torch.uint8", "torch.float32", "torch.int64"]


def test_executors_give_the_same_bytes_and_resume_exactly():
    rows = [*ROWS, ROWS[3] | {"classes": [0]}]
    data = stoker.open(rows).decode(image=IMAGE, **followers())

    def loader(**options):
        return stoker.Loader(data, 4, shuffle=True, on_error="replace", **options)

    whole = list(loader(threads=1))
    for batch in whole:
        assert_in_place(batch)
    with loader(executor="processes", threads=1) as other:
        assert comparable(list(other)) == comparable(whole)
    first, second = loader(threads=3), loader()
    head = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert comparable([*head, *second]) == comparable(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.decode(mask=stoker.Mask("imgae")), "Did you mean 'image'"),
        (lambda data: data.decode(mask=stoker.Mask("classes")), "not a picture"),
        (lambda data: data.decode(mask=stoker.Mask("mask")), "not a picture"),
        (lambda data: data.decode(boxes=stoker.Boxes("image", labels="class")), "'classes'"),
        (lambda data: data.decode(image=stoker.Views([IMAGE] * 2)), "several geometries"),
        (lambda data: data.rename_columns({"image": "x"}).decode(followers()), "'image'"),
        (lambda data: data.map(dict).decode(followers()), "decoded before map"),
        (lambda data: data.decode(image=stoker.Raw())[1], "not decoded as a picture"),
        (lambda data: data.map(dict).decode(image=IMAGE), "decoded before map"),
        (
            lambda data: data.decode(image=stoker.Raw()).map(dict).decode(image=stoker.Image())[1],
            "no map between",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused(change, message):
    with pytest.raises((ValueError, KeyError), match=message):
        change(flat())
