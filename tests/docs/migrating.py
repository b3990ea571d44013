"""Datasets in the layouts of Energon, Hugging Face and TFDS, and a click log."""

import shutil
from pathlib import Path

import datasets
from prepared import CAPTIONS, captioned, prepare


def set_up(folder, monkeypatch):
    prepare(folder / "coco", {"0.tar": captioned(range(16))}, CAPTIONS, {"train": ["0.tar"]})
    reviews = datasets.Dataset.from_dict({"text": ["good", "bad"] * 2, "label": [1, 0] * 2})
    datasets.DatasetDict(train=reviews, test=reviews).save_to_disk(folder / "reviews")
    prepared = Path(__file__).parents[1] / "fixtures" / "tfds" / "tfrecord"
    shutil.copytree(prepared, folder / "tensorflow_datasets" / "every_kind" / "1.0.0")
    (folder / "clicks").mkdir()
    (folder / "clicks" / "0.csv").write_text("age,spend,clicked\n31,12.5,1\n45,3.25,0\n")
    yield
