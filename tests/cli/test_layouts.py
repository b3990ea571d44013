"""Every command on datasets as people keep them. The Python that `inspect` prints is run."""

import io
import json
import zipfile

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner
from detection_files import coco_files, write_files, yolo_files
from pictures import encode
from recordings import melody, sound_file, video_file

import stoker
from stoker.cli.main import main

IDS = [7, 12, 345, 1000]
# Each picture is flat, and its level is its row's number.
PICTURES = [encode(np.full((20, 30, 3), n, np.uint8), "PNG") for n in range(4)]
MASK = encode(np.full((20, 30), 9, np.uint8), "PNG")
SOUND = sound_file(samples=melody(2, channels=1))


def named(template, contents=PICTURES):
    return {template.format(id=IDS[n], n=n): content for n, content in enumerate(contents)}


def lines(template, header=""):
    return header + "".join(template.format(id=IDS[n], n=n) + "\n" for n in range(4))


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def run(*arguments, code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def first_batch(source):
    """Runs the printed code but for its last line, which needs torch."""
    exec((code := run("inspect", source)["python"]).rpartition("\n")[0], names := {})
    return next(iter(stoker.Loader(names["data"], 4))), code


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_commands_work(source, *flags):
    assert run("check", source, *flags)["bad"] == []
    assert run("preview", source, *flags, "-n", 2, "-o", "x.html")["bad"] == 0
    assert (
        run("bench", source, *flags, "--seconds", 0, "--batch-size", 4, "--threads", 1)["left_out"]
        == 0
    )


KAGGLE = {"train.csv": lines("{id},{n}", "image_id,label\n")}
KAGGLE |= named("train_images/{id}.png") | named("test_images/{id}.png", [MASK] * 4)
PICTURE_LAYOUTS = {
    "paths": ("a.csv", {"a.csv": lines("p/{id}.png,{n}", "image,y\n")} | named("p/{id}.png")),
    "bare names": ("a.csv", {"a.csv": lines("{id}.png,{n}", "image,y\n")} | named("p/q/{id}.png")),
    "moved": ("a.jsonl", {"a.jsonl": lines('{{"image": "/old/{id}.png"}}')} | named("p/{id}.png")),
    "ids": ("train.csv", KAGGLE),
    "padded ids and classes": (
        "a.csv",
        {"a.csv": lines("{id},c{n}", "id,kind\n")} | named("c{n}/img_{id:04}.png"),
    ),
    "list": ("a.txt", {"a.txt": lines("p/{id}.png {n}")} | named("p/{id}.png")),
    "list named as CSV": ("a.csv", {"a.csv": lines("p/{id}.png {n}")} | named("p/{id}.png")),
    "side files": ("p", named("p/{n}.png") | named("p/{n}.txt", ["a cat"] * 4)),
    "metadata": (
        "p",
        {"p/metadata.csv": lines("{n}.png,a", "file_name,text\n")} | named("p/{n}.png"),
    ),
    "zip": ("a.zip", {"a.zip": zipped(named("cat/{n}.png"))}),
    "table in a zip": ("a.zip/train.csv", {"a.zip": zipped(KAGGLE)}),
}


@pytest.mark.parametrize("layout", PICTURE_LAYOUTS)
def test_pictures(tmp_path, layout):
    source, files = PICTURE_LAYOUTS[layout]
    write_files(tmp_path, files)
    batch, _ = first_batch(source)
    assert batch["image"].shape == (4, 224, 224, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    if layout in ("paths", "ids", "list", "metadata", "zip"):
        assert_commands_work(source, "--size", 16)


@pytest.mark.parametrize("source", ["d", "d/a.csv"])
def test_masks_follow_their_pictures(tmp_path, source):
    files = named("d/images/{n}.png") | named("d/masks/{n}.png", [MASK] * 4)
    files |= {source: lines("{n}.png,{n}.png", "image,mask\n")} if "csv" in source else {}
    write_files(tmp_path, files)
    batch, _ = first_batch(source)
    assert batch["image"][:, 320, 0, 0].tolist() == [0, 1, 2, 3]
    assert np.unique(batch["mask"]).tolist() == [-100, 9]
    assert_commands_work(source, "--size", 16)


@pytest.mark.parametrize("files", [coco_files(4), yolo_files(4, "poses")], ids=["coco", "yolo"])
def test_detection(tmp_path, files):
    batch, code = first_batch(write_files(tmp_path / "d", files))
    assert batch["image"].shape == (4, 640, 640, 3) and "split='train" in code
    assert batch["objects"][0]["keypoints"].shape[1:] == (2, 3)
    assert_commands_work("d", "--split", "val", "--size", 64, "--flip", 1)


def test_pictures_in_colour_and_unknown_boxes_are_not_moved_apart(tmp_path):
    colour = encode(np.full((20, 30, 3), (1, 2, 3), np.uint8), "PNG")
    files = {"a.csv": lines("0.png,gt.png", "image,gt\n"), "0.png": MASK, "gt.png": colour}
    write_files(tmp_path, files | {"b.json": [{"image": "0.png", "bbox": [1, 2, 3, 4]}]})
    batch, code = first_batch("a.csv")
    assert batch["gt"].shape == (4, 224, 224, 3) and "random" not in code
    batch, code = first_batch("b.json")
    assert batch["image"].shape == (1, 20, 30, 3) and "--boxes" in code


def test_speech(tmp_path):
    row = '{{"audio_filepath": "a.wav", "offset": 0.{n}, "duration": 0.5, "text": "hi"}}'
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    recording = {"id": "a", "sources": [source], "sampling_rate": 16000, "num_samples": 32000}
    cut = {"duration": 0.5, "channel": 0, "supervisions": [], "type": "MonoCut"}
    cuts = [cut | {"id": str(n), "start": n / 10, "recording": recording} for n in range(4)]
    files = {"a.wav": SOUND, "a.jsonl": lines(row), "cuts.jsonl": "\n".join(map(json.dumps, cuts))}
    whole = stoker.open(write_files(tmp_path, files) / "a.wav")[0]["audio"].ravel()
    for source, name in (("a.jsonl", "audio_filepath"), ("cuts.jsonl", "audio")):
        values = first_batch(source)[0][name]["values"].reshape(4, -1)
        assert np.array_equal(values, [whole[1600 * n :][:8000] for n in range(4)])
        assert_commands_work(source)


@pytest.mark.parametrize("pad", [False, True])
def test_a_spectrogram_is_drawn_with_its_low_bands_at_the_bottom(tmp_path, pad):
    tone = np.sin(np.arange(8000, dtype=np.float32) / 10)[None] / 2
    audio = f"stoker.Audio(16000, mono=True, spectrogram=stoker.LogMel(80), pad={pad})"
    script = f"import stoker\ndata = stoker.open('a.wav').decode(audio={audio})"
    write_files(tmp_path, {"a.wav": sound_file(samples=tone), "job.py": script})
    run("preview", "job.py:data", "-o", "x.png")
    column = np.asarray(PIL.Image.open("x.png"))[14:142, 100, 0]
    assert column.argmax() > 105 and np.median(column) < 50


def test_clips_named_after_their_times_are_not_cut_again(tmp_path):
    files = {"val.csv": lines("run,a_{id}x,{id},9999", "label,youtube_id,time_start,time_end\n")}
    write_files(
        tmp_path, files | named("val/a_{id}x_{id:06}_009999.mp4", [video_file(count=2)] * 4)
    )
    code = run("inspect", "val.csv")["python"]
    assert "'val/{youtube_id}_{time_start:06d}_{time_end:06d}.mp4'" in code and "start=" not in code
    assert run("check", "val.csv")["bad"] == []


def test_names_from_the_data_stay_text(tmp_path):
    name = "x') Image(\n\"\\"
    rows = [{name: f"it's Raw(/{n}.png", "n": {name: "\nraise 1 #.png!"}} for n in range(4)]
    write_files(tmp_path, {"a.json": rows} | named("it's Raw(/{n}.png"))
    assert first_batch("a.json")[0][name].shape == (4, 224, 224, 3)


def test_only_the_user_allows_files_outside_the_folder(tmp_path):
    write_files(tmp_path, {"t/a.csv": lines("../p/{n}.png,1", "image,y\n")} | named("p/{n}.png"))
    batch, code = first_batch("t/a.csv")
    assert batch["image"].ndim == 4 and "only if you trust it" in code
    run("preview", "t/a.csv", "-o", "x.html")
    assert "<img" not in (tmp_path / "x.html").read_text()


def test_check_finds_a_missing_file_and_its_list_excludes_it(tmp_path):
    files = {"a.csv": "id,y\n" + "".join(f"{n},0\n" for n in range(10))}
    write_files(tmp_path, files | {f"p/{n}.png": MASK for n in range(9)})
    assert run("check", "a.csv", "--no-guess")["bad"] == []
    (bad,) = run("check", "a.csv", "-o", "bad.json", code=1)["bad"]
    assert "p/9.png" in bad["error"]
    assert len(stoker.open("a.csv", files={"image": "p/{id}.png"}, exclude="bad.json")) == 9
