"""Shuffle, equal steps, resume and `on_error` hold for the sources and views that name files.

Sample n is a ramp from 10n to 10n + 9, of which one random point is taken. So a value says which
sample it is, and also depends on the sample's random key.
"""

import gzip
import io
import json
import zipfile

import numpy as np
import PIL.Image
import pytest
import soundfile
from detection_files import write_files
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker

from support import comparable, cut_into, ranks, sequence_of, steps_of, write_tar

COUNT, RATE, DAMAGED = 18, 1000, {2, 3, 11}
RAMPS = np.arange(10 * COUNT).reshape(COUNT, 10)
POINT = stoker.Image(size=1, crop=stoker.FixedCrop(), mode="L")
CLIP = {"clips": 1, "clip_duration": 1 / RATE, "random": True}


def pictures(damaged, name="{n:02}.png"):
    files = {}
    for n, ramp in enumerate(RAMPS):
        PIL.Image.fromarray(ramp[None].astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        files[name.format(n=n, half=n // 9)] = b"damaged" if n in damaged else file.getvalue()
    return files


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def manifest(folder, damaged):
    """A missing file makes a bad sample too."""
    files = {name: data for name, data in pictures(damaged).items() if data != b"damaged"}
    table = "image,id,label\n" + "".join(f"{n:02}.png,{n},{n % 3 // 2}\n" for n in range(COUNT))
    return stoker.open(write_files(folder, files | {"train.csv": table}) / "train.csv")


def template(folder, damaged):
    files = pictures(damaged) | {"ids.jsonl": lines({"id": n} for n in range(COUNT))}
    return stoker.open(write_files(folder, files) / "ids.jsonl", files={"image": "{id:02}.png"})


def side_files(folder, damaged):
    captions = {f"{n:02}.txt": f"number {n}" for n in range(COUNT)}
    return stoker.open(write_files(folder, pictures(damaged) | captions))


def metadata(folder, damaged):
    rows = lines({"file_name": f"{n:02}.png", "text": str(n)} for n in range(COUNT))
    return stoker.open(write_files(folder, pictures(damaged) | {"metadata.jsonl": rows}))


def parallel_folders(folder, damaged):
    files = pictures(damaged, "images/{n:02}.png") | pictures((), "masks/{n:02}.png")
    return stoker.open(write_files(folder, files))


def zip_archive(folder, damaged):
    with zipfile.ZipFile(folder / "pictures.zip", "w") as archive:
        for n, (name, data) in enumerate(pictures(damaged, "c{half}/{n:02}.png").items()):
            archive.writestr(name, data, zipfile.ZIP_DEFLATED if n % 2 else zipfile.ZIP_STORED)
    return stoker.open(folder / "pictures.zip")


def class_tar(folder, damaged):
    data = stoker.open(write_tar(folder / "a.tar", pictures(damaged, "c{half}/{n:02}.png")))
    return data.rename_columns({"png": "image"})


def coco(folder, damaged):
    images = [{"id": n, "file_name": f"{n:02}.png", "width": 10, "height": 1} for n in range(COUNT)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [0, 0, 9, 1]} for n in range(COUNT)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "ramp"}]}
    return stoker.open(
        write_files(folder, pictures(damaged) | {"_annotations.coco.json": document})
    )


def yolo(folder, damaged):
    files = pictures(damaged, "images/train/{n:02}.png")
    files |= {f"labels/train/{n:02}.txt": "0 0.5 0.5 1 1\n" for n in range(COUNT)}
    files["data.yaml"] = "train: images/train\nnames: [ramp]\n"
    return stoker.open(write_files(folder, files), split="train")


def join(folder, damaged):
    return stoker.open({"id": np.arange(COUNT)}).join(manifest(folder, damaged), on="id")


def split(folder, damaged):
    return manifest(folder, damaged).split(0.2, seed=1, stratify="label")[0]


def balance(folder, damaged):
    return manifest(folder, damaged).balance("label")


def segment_times(folder, damaged):
    """Writes one recording of all the ramps. A damaged row starts after its end."""
    soundfile.write(folder / "talk.flac", RAMPS.ravel().astype(np.int16), RATE)
    return [(n, 99.0 if n in damaged else 10 * n / RATE, 10 / RATE) for n in range(COUNT)]


def segments(folder, damaged):
    times = segment_times(folder, damaged)
    rows = lines({"audio": "talk.flac", "at": start, "for": length} for _, start, length in times)
    data = stoker.open(write_files(folder, {"talk.jsonl": rows}) / "talk.jsonl")
    return data.decode(audio=stoker.Audio(start="at", duration="for", **CLIP))


def lhotse(folder, damaged):
    recording = {
        "id": "talk",
        "sources": [{"type": "file", "channels": [0], "source": "talk.flac"}],
        "sampling_rate": RATE,
        "num_samples": RAMPS.size,
        "duration": RAMPS.size / RATE,
    }
    common = {"channel": 0, "supervisions": [], "recording": recording, "type": "MonoCut"}
    times = segment_times(folder, damaged)
    cuts = lines({"id": str(n), "start": at, "duration": size} | common for n, at, size in times)
    (folder / "cuts.jsonl.gz").write_bytes(gzip.compress(cuts.encode()))
    return stoker.open(folder / "cuts.jsonl.gz").decode(audio=stoker.Audio(**CLIP))


LAYOUTS = [manifest, template, side_files, metadata, parallel_folders, zip_archive, class_tar]
LAYOUTS += [coco, yolo, join, split, balance, segments, lhotse]


@pytest.fixture(scope="module", params=LAYOUTS)
def both(request, tmp_path_factory):
    """A dataset of one field, and the same with some damaged rows."""

    def build(damaged):
        data = request.param(tmp_path_factory.mktemp("source"), damaged)
        if "audio" in data.features:
            return data.select_columns("audio")
        return data.decode(image=POINT).select_columns("image")

    return build(()), build(DAMAGED)


def numbers_in(batch):
    (values,) = batch.values()
    values = np.ravel(values)
    return (values * 32768 if values.dtype.kind == "f" else values).astype(int) // 10


SIZES = st.tuples(st.integers(1, 7), st.integers(1, 4))
LANES = st.none() | st.integers(0, 5)


@settings(max_examples=6)
@given(SIZES, SIZES, LANES, st.sampled_from(["short", "pad"]), st.data())
def test_ranks_take_equal_steps_and_resume_on_any_number(both, old, new, lanes, last, draw):
    data = both[0]
    first = ranks(data, *old, shuffle=True, seed=3, last=last, lanes=lanes)
    order = {"shuffle": True, "seed": 3, "lanes": first[0].state_dict()["lanes"]}
    before = steps_of(first, draw.draw(st.integers(0, len(first[0]) - 1)))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    second = ranks(data, *new, threads=1, last=last)
    for loader in second:
        loader.load_state_dict(json.loads(state))
    for epoch, steps in enumerate([before + steps_of(second), steps_of(second)]):
        assert steps == cut_into(sequence_of(data, epoch, **order), steps)


def test_each_epoch_has_the_rows_in_a_new_order(both):
    data = both[0]
    loader = stoker.Loader(data, len(data), shuffle=True)
    (first,), (second,) = loader, loader
    assert numbers_in(first).tolist() != numbers_in(second).tolist()
    for batch in first, second:
        if batch.source_ids is None:
            assert (numbers_in(batch) == numbers_in(data[:])[batch.ids]).all()
            assert len({*numbers_in(batch)}) == len(data) > 0.7 * COUNT
        else:  # `balance` repeats the rows of the small class.
            assert (numbers_in(batch) == batch.source_ids).all()


@settings(max_examples=4)
@given(SIZES, st.sampled_from(["skip", "replace"]), st.sampled_from(["short", "pad"]))
def test_bad_rows_are_left_out_and_change_no_other(both, sizes, on_error, last):
    options = {"shuffle": True, "last": last}
    clean = [list(loader) for loader in ranks(both[0], *sizes, **options)]
    epochs = [list(loader) for loader in ranks(both[1], *sizes, on_error=on_error, **options)]
    for epoch, clean_epoch in zip(epochs, clean, strict=True):
        for batch, clean_batch in zip(epoch, clean_epoch, strict=True):
            is_good = clean_batch.valid & ~np.isin(numbers_in(clean_batch), [*DAMAGED])
            (values,), (clean_values,) = batch.values(), clean_batch.values()
            assert comparable(values[batch.valid]) == comparable(clean_values[is_good])
            assert not DAMAGED & {*numbers_in(batch)}
            assert len(batch.ids) == len(clean_batch.ids) or on_error == "skip"


def test_a_bad_row_raises_by_default_and_names_its_file(both):
    with pytest.raises(stoker.DataError, match=r"\.(png|tar|flac|json)"):
        list(stoker.Loader(both[1], 4))
