"""Click logs and photos in TFRecord files, and a dataset that TFDS prepared."""

import shutil
from pathlib import Path

from records import example, write_tfrecord

from support import picture


def set_up(folder, monkeypatch):
    rows = [{"user": n, "scores": [0.5, 1.5], "tags": [b"new"] * (n % 3)} for n in range(8)]
    write_tfrecord(folder / "clicks.tfrecord", [*rows, {**rows[0], "price": 9.5}])
    photo = {"image/encoded": picture(), "image/label": 3, "boxes": [0.0, 0.0, 1.0, 1.0]}
    write_tfrecord(folder / "train-00000-of-00001", [photo] * 4)
    frames = {"rgb": [[1.0, 2.0]] * 3}
    write_tfrecord(folder / "clips.tfrecord", [example({"id": b"a"}, frames)])
    prepared = Path(__file__).parents[1] / "fixtures" / "tfds" / "tfrecord"
    shutil.copytree(prepared, folder / "tensorflow_datasets" / "every_kind" / "1.0.0")
    yield
