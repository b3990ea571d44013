import numpy as np
import pytest

import stoker
from stoker import extend
from stoker.formats import registry

from support import picture


def write(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture(seed, format="PNG" if "png" in name.lower() else "JPEG"))
    return root


def test_a_folder_agrees_with_torchvision(tmp_path):
    from torchvision.datasets import ImageFolder

    write(
        tmp_path,
        "dog/b.JPG",
        "dog/a/deep.png",
        "dog/c.jpeg",
        "Zebra/1.jpg",
        "cat/10.jpg",
        "cat/9.PNG",
    )
    (tmp_path / "linked").symlink_to(tmp_path / "cat")
    data, expected = stoker.open(tmp_path), ImageFolder(tmp_path)
    assert list(data.features["label"].names) == expected.classes
    for row, (image, label) in zip(data, expected, strict=True):
        assert np.array_equal(row["image"], image) and row["label"] == label


def test_files_that_are_not_images_are_left_out_with_a_warning(tmp_path, caplog):
    write(
        tmp_path,
        "cat/a.jpg",
        "cat/._a.jpg",
        ".ipynb_checkpoints/a.jpg",
        "README.md",
        "cat/Thumbs.db",
    )
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert stoker.open(tmp_path).features["label"].names == ("cat",) and not caplog.text
    (tmp_path / "cat/b.xmp").write_text("<x/>")
    assert len(stoker.open(tmp_path)) == 1 and "cat/b.xmp" in caplog.text
    (tmp_path / "cat" / "lost.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(stoker.StorageError, match=r"lost.jpg"):
        stoker.open(tmp_path)


def test_labels_for_files_patterns_and_given_classes(tmp_path):
    write(tmp_path, "cat/a.jpg", "dog/b.jpg", "loose[1].jpg")
    assert list(stoker.open(tmp_path / "loose[1].jpg").features) == ["image"]
    assert list(stoker.open(tmp_path / "cat").features) == ["image"]
    assert stoker.open(tmp_path)["label"] == [None, 0, 1]
    assert stoker.open(tmp_path / "*/*.jpg")["label"].tolist() == [0, 1]
    assert stoker.open(tmp_path / "*/*.jpg", classes=["dog", "emu", "cat"])["label"].tolist() == [
        2,
        0,
    ]
    with pytest.raises(ValueError, match="Did you mean 'cats'"):
        stoker.open(tmp_path, classes=["cats", "dog"])


def test_splits_are_never_mistaken_for_classes(tmp_path):
    write(tmp_path, "train/cat/a.jpg", "train/dog/b.jpg", "val/cat/c.jpg")
    assert stoker.open(tmp_path, split="train").features["label"].names == ("cat", "dog")
    with pytest.raises(ValueError, match="holds the splits train, val"):
        stoker.open(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        stoker.open(tmp_path, split="trian")


def test_a_stray_file_does_not_hide_the_splits(tmp_path):
    write(tmp_path / "a", "train/cat/a.jpg", "val/cat/b.jpg", "preview.jpg")
    write(tmp_path / "b", "train.jpg", "test.jpg", "unsupervised.jpg")
    for folder in "ab":
        with pytest.raises(ValueError, match="holds the splits"):
            stoker.open(tmp_path / folder)
        assert len(stoker.open(tmp_path / folder, split="train")) == 1
        assert len(stoker.open(tmp_path / folder, split="all")) == 3
    assert len(stoker.open(tmp_path / "b", split="unsupervised")) == 1


def test_a_class_is_never_mistaken_for_a_split(tmp_path):
    write(tmp_path, "bus/train_0.jpg", "train/train_1.jpg")
    assert stoker.open(tmp_path)["label"].tolist() == [0, 1]
    write(tmp_path, "bus/test_2.jpg", "train/test_3.jpg", "train/test_4.jpg")
    assert stoker.open(tmp_path, split="train")["label"].tolist() == [0, 1]
    assert stoker.open(tmp_path, split="test")["label"].tolist() == [0, 1, 1]


def test_errors_name_a_changed_or_empty_file(tmp_path):
    data = stoker.open(write(tmp_path, "a.jpg", "b.jpg"))
    (tmp_path / "b.jpg").write_bytes(b"")
    with pytest.raises(stoker.StorageError, match=r"b.jpg has changed"):
        data[1]
    with pytest.raises(stoker.DataError, match=r"b.jpg, field 'image'"):
        stoker.open(tmp_path)[1]


def test_mistyped_formats_and_options(tmp_path):
    write(tmp_path, "a.jpg", "b.unknown")
    (tmp_path / "c.unknown").write_text("words")
    for source, options, message in [
        (tmp_path, {"format": "image"}, "Did you mean 'images'"),
        (tmp_path, {"image_decoder": "rgb"}, "Did you mean 'image_decode'. Valid: image_decode"),
        (tmp_path / "c.unknown", {}, "Pass format="),
        (3, {}, "cannot be opened"),
    ]:
        with pytest.raises(ValueError, match=message):
            stoker.open(source, **options)
    assert stoker.open(tmp_path / "b.unknown", format="images")[0]["image"].shape == (32, 48, 3)


def test_a_registered_format(tmp_path, monkeypatch):
    class WholeFiles(extend.Source):
        def __init__(self, files, *, field="body"):
            self.files, self.features = files, {field: stoker.Text()}

        def __len__(self):
            return len(self.files)

        def read(self, rows, fields, reading):
            return dict.fromkeys(fields, self.files.read_whole(rows))

    monkeypatch.setattr(registry, "FORMATS", dict(registry.FORMATS))
    extend.register_format("notes", WholeFiles, suffixes=[".note"])
    (tmp_path / "a.note").write_text("hello")
    assert stoker.open(tmp_path, field="note")[:] == {"note": ["hello"]}


def test_a_hub_card_keeps_configurations_apart(tmp_path):
    write(tmp_path, "day/a.jpg", "night/b.jpg")
    configs = "".join(f"- config_name: {n}\n  data_files: {n}/*.jpg\n" for n in ("day", "night"))
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    with pytest.raises(ValueError, match="holds the configurations day"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path / "day")) == 1


def test_splits_in_deeper_folders_are_not_mixed(tmp_path):
    for number, name in enumerate(["train/cat", "train/dog", "test/dog"]):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        (folder / "0.jpg").write_bytes(picture(number))
    with pytest.raises(ValueError, match="holds the splits test, train"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, split="train").features["label"].names == ("cat", "dog")
