"""Side files, parallel folders, paths, and the classes of tar files."""

import json
import pickle

import numpy as np
import pytest
from folder_files import captioned, described, levels, png, segmented, write_folder
from recordings import sound_file

import stoker

from support import comparable, write_tar


def mask(level):
    return png(level, "L")


def test_side_files_are_joined_by_stem(tmp_path, caplog):
    files = {
        **{"cat/a.b.png": 1, "cat/a.b.TXT": "\ufeffone\r\n", "cat/a.b.json": '{"n": 1}'},
        **{"cat/a.png": 2, "cat/a.png.json": '{"n": 2}', "cat/a.short.txt": "2"},
        **{"dog/a.png": 3, "dog/a.txt": "three\nlines\n", "dog/a.cls": "7"},
    }
    data = stoker.open(write_folder(tmp_path, files), include_paths=True)
    assert levels(data["image"]) == [1, 2, 3] and data["label"].tolist() == [0, 0, 1]
    assert data["txt"] == ["one", None, "three\nlines"]
    assert data["json"] == [{"n": 1}, {"n": 2}, None]
    assert data["short.txt"] == [None, "2", None] and data[2]["cls"] == 7
    assert data["path"] == ["cat/a.b.png", "cat/a.png", "dog/a.png"]
    assert not caplog.text
    assert comparable(pickle.loads(pickle.dumps(data))[:]) == comparable(data[:])


def test_side_files_can_be_chosen(tmp_path, caplog):
    write_folder(tmp_path, {"0.png": 0, "0.txt": "a", "0.cr2": b"raw", "lost.txt": "b"})
    assert [*stoker.open(tmp_path).features] == ["image", "txt"]
    assert "leaving out 2 other" in caplog.text
    assert [*stoker.open(tmp_path, side_files=False).features] == ["image"]
    assert stoker.open(tmp_path, side_files=[".CR2"])[0]["cr2"] == b"raw"
    with pytest.raises(ValueError, match="side_files is True, False or a list"):
        stoker.open(tmp_path, side_files="txt")


def test_side_files_that_are_larger_than_their_pictures_are_not_the_rows(tmp_path):
    files = {f"{n}.png": n for n in range(3)}
    files |= {f"{n}.json": json.dumps({"n": [n] * 500}) for n in range(3)}
    assert levels(stoker.open(write_folder(tmp_path / "a", files))["image"]) == [0, 1, 2]
    table = {"results.json": json.dumps([{"n": n} for n in range(99)]), "results.png": 0}
    assert len(stoker.open(write_folder(tmp_path / "b", table))) == 99


def test_a_bad_side_file_is_one_bad_sample(tmp_path):
    files = {"0.png": 0, "0.json": "{}", "1.png": 1, "1.json": "{"}
    data = stoker.open(write_folder(tmp_path, files))
    with pytest.raises(stoker.DataError, match=r"1\.png, field 'json'"):
        data[1]
    assert levels(next(iter(stoker.Loader(data, 2, on_error="skip")))["image"]) == [0]


def test_side_files_do_not_change_the_order_or_the_state(tmp_path):
    write_folder(tmp_path, captioned())
    plain, joined = (
        stoker.Loader(stoker.open(tmp_path, side_files=option), 4, shuffle=True)
        for option in (False, True)
    )
    batches = iter(plain)
    next(batches)
    joined.load_state_dict(plain.state_dict())
    assert [batch.ids.tolist() for batch in joined] == [batch.ids.tolist() for batch in batches]


@pytest.mark.parametrize(
    ("files", "reason"), [(segmented, "fields and not classes"), (described, "its metadata table")]
)
def test_a_released_state_for_other_rows_is_refused_with_the_reason(tmp_path, files, reason):
    loader = stoker.Loader(stoker.open(write_folder(tmp_path, files(4))), 2)
    order = {"format": 1, "algorithm": 1, "seed": 0, "shuffle": False, "lanes": 0, "epoch": 0}
    with pytest.raises(stoker.StateError, match=reason):
        loader.load_state_dict(order | {"position": 2, "rows": 8, "identity": "0" * 32})


def test_librispeech_transcripts(tmp_path):
    sound = sound_file()
    files = {f"dev-clean/{name}.wav": sound for name in ("19/8/19-8-0", "19/8/19-8-1", "7/2/7-2-0")}
    files["dev-clean/19/8/19-8.trans.txt"] = "\ufeff19-8-1 SECOND ONE \r\r19-8-0\tFIRST\r\n"
    data = stoker.open(write_folder(tmp_path, files))
    assert data["transcript"] == ["FIRST", "SECOND ONE", None]
    assert data.features["label"].names == ("19", "7")


@pytest.mark.parametrize(
    ("image", "other", "field"),
    [
        ("images/{}.png", "masks/{}.PNG", "mask"),
        ("set/JPEGImages/{}.png", "set/SegmentationClass/{}.png", "segmentationclass"),
        ("images/train/{}.png", "masks/train/{}.png", "mask"),
        ("train/images/{}.png", "train/masks/{}_mask.png", "mask"),
        ("train_images/img{}.png", "train_labels/label{}.png", "label"),
        ("train/{}.png", "train_masks/{}_mask.png", "mask"),
        ("images/images/{}.png", "Ground Truth/{}.png", "ground truth"),
        ("images/{}.png", "annotations/trimaps/{}.png", "trimap"),
        ("images/{}_training.png", "1st_manual/{}_manual1.png", "1st_manual"),
        ("images/{}.png", "edges/{}.png", "edge"),
    ],
)
def test_parallel_folders_are_fields(tmp_path, image, other, field):
    files = {image.format(n): n for n in (1, 2, 10)}
    files |= {other.format(n): mask(n + 100) for n in (2, 10)}
    data = stoker.open(write_folder(tmp_path, files))
    assert [*data.features] == ["image", field]
    pairs = sorted(zip(levels(data["image"]), levels(data[field]), strict=True))
    assert pairs == [(1, None), (2, 102), (10, 110)]


@pytest.mark.parametrize("pattern", ["{role}/{split}", "{split}/{role}", "{split}_{role}"])
def test_parallel_folders_have_splits_and_classes(tmp_path, pattern):
    files = {}
    for level, (split, name) in enumerate([("train", "cat"), ("train", "dog"), ("val", "dog")]):
        files[f"{pattern.format(role='images', split=split)}/{name}/0.png"] = level
        files[f"{pattern.format(role='masks', split=split)}/{name}/0.png"] = mask(level + 100)
    files[f"{pattern.format(role='images', split='test')}/cat/0.png"] = 3
    write_folder(tmp_path, files)
    with pytest.raises(ValueError, match="holds the splits"):
        stoker.open(tmp_path)
    val, test = stoker.open(tmp_path, split="val"), stoker.open(tmp_path, split="test")
    assert (levels(val["image"]), levels(val["mask"]), val["label"].tolist()) == ([2], [102], [1])
    assert levels(test["image"]) == [3] and [*test.features] == ["image", "label"]


def test_cityscapes_has_several_files_for_each_picture(tmp_path):
    files = {}
    for n in range(2):
        stem = f"train/ulm/ulm_00000{n}_000019"
        files[f"leftImg8bit/{stem}_leftImg8bit.png"] = n
        files[f"gtFine/{stem}_gtFine_labelIds.png"] = mask(n + 10)
        files[f"gtFine/{stem}_gtFine_color.png"] = n + 20
        files[f"gtFine/{stem}_gtFine_polygons.json"] = f"[{n}]"
    data = stoker.open(write_folder(tmp_path, files))
    assert levels(data["gtfine_labelIds"]) == [10, 11] and data["gtfine_polygons"] == [[0], [1]]
    assert data[1]["gtfine_color"].shape == (6, 8, 3)


def test_a_mask_follows_its_picture(tmp_path):
    data = stoker.open(write_folder(tmp_path, segmented(2))).decode(image=stoker.Image(size=4))
    assert data[1]["mask"].tolist() == np.full((4, 4), 101).tolist()


def test_transcripts_in_a_parallel_folder(tmp_path):
    files = {f"wav48/p{n}/a.wav": sound_file() for n in (1, 2)}
    files |= {f"txt/p{n}/a.txt": f"said {n}\n" for n in (1, 2)}
    data = stoker.open(write_folder(tmp_path, files))
    assert data["txt"] == ["said 1", "said 2"] and data.features["label"].names == ("p1", "p2")


@pytest.mark.parametrize(
    "names", [("cat", "dog"), ("mask", "no_mask"), ("frames", "clips"), ("images", "images_2")]
)
def test_classes_that_number_their_files_alike_stay_classes(tmp_path, names):
    files = {f"{name}/{n}.png": n for name in names for n in range(2)}
    assert stoker.open(write_folder(tmp_path, files)).features["label"].names == (*sorted(names),)


def test_parallel_folders_can_be_named_or_switched_off(tmp_path):
    files = {"noisy/0.png": 1, "clean/0.png": 2, "other/0.png": 3}
    data = stoker.open(write_folder(tmp_path / "a", files), parallel=["noisy", "clean"])
    assert (levels(data["image"]), levels(data["clean"])) == ([1], [2])
    with pytest.raises(ValueError, match="Did you mean 'clean'"):
        stoker.open(tmp_path / "a", parallel=["noisy", "claen"])
    write_folder(tmp_path / "b", segmented(2))
    for options in {"parallel": False}, {"classes": ["images", "masks"]}:
        assert stoker.open(tmp_path / "b", **options)["label"].tolist() == [0, 0, 1, 1]


def test_masks_that_cannot_be_paired_are_reported(tmp_path, caplog):
    with pytest.raises(ValueError, match=r"masks/b\.png, cannot be paired.*parallel=False"):
        stoker.open(write_folder(tmp_path / "a", {"images/a.png": 0, "masks/b.png": 1}))
    write_folder(tmp_path / "b", segmented(3) | {"masks/lost.png": 0})
    assert len(stoker.open(tmp_path / "b")) == 3 and "masks/lost.png" in caplog.text
    with pytest.raises(stoker.DataError, match="two counterparts"):
        stoker.open(write_folder(tmp_path / "b", {"masks/00.bmp": 0}))


@pytest.mark.parametrize("prefix", ["", "./", "pets/", "pets/train/"])
def test_a_tar_of_class_folders_has_labels(tmp_path, prefix):
    members = {f"{prefix}{name}.png": png(0) for name in ("dog/0", "dog/deep/1", "cat/0")}
    path = write_tar(tmp_path / "pets.tar", members)
    data = stoker.open(path)
    assert data.features["label"].names == ("cat", "dog") and data["label"].tolist() == [1, 1, 0]
    assert pickle.loads(pickle.dumps(data))[[2, 0]]["label"].tolist() == [0, 1]
    assert stoker.open(path, classes=["dog", "bird", "cat"])["label"].tolist() == [0, 0, 2]


def test_a_tar_with_splits_has_one_set_of_classes(tmp_path):
    members = {f"set/{name}/0.png": png(0) for name in ("train/cat", "train/dog", "val/dog")}
    assert stoker.open(write_tar(tmp_path / "a.tar", members))["label"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "shards",
    [
        [["a/0.png", "a/1.png"]],
        [["a/0.png", "a/0.cls", "b/1.png", "b/1.cls"]],
        [["images/0.png", "masks/0.png"]],
        [["train/0.png", "test/0.png"]],
        [["part0/0.png", "part0/1.png"], ["part1/0.png"]],
    ],
)
def test_other_folders_in_tars_are_not_classes(tmp_path, shards):
    for number, names in enumerate(shards):
        write_tar(tmp_path / f"{number}.tar", dict.fromkeys(names, b"1"))
    assert "label" not in stoker.open(tmp_path).features


def test_captions_in_utf_16(tmp_path):
    texts = ["é\r\n".encode("utf-16"), "é\n".encode(), "\ufeffé".encode("utf-16-be"), b"\xff\xfea"]
    files = {f"{n}.png": n for n in range(4)} | {f"{n}.txt": text for n, text in enumerate(texts)}
    data = stoker.open(write_folder(tmp_path, files))
    assert data[:3]["txt"] == ["é"] * 3
    with pytest.raises(stoker.DataError, match=r"3\.png, field 'txt'"):
        data[3]


def test_a_folder_that_could_be_a_class_is_paired_with_a_warning(tmp_path, caplog):
    write_folder(tmp_path, {"image/0.png": 1, "table/0.png": 2})
    assert "table" in stoker.open(tmp_path, parallel=["image", "table"]).features
    assert not caplog.text
    assert "table" in stoker.open(tmp_path).features
    assert "parallel=False" in caplog.text
