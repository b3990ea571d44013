"""Each command's output, options and exit codes."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from recordings import sound_file, video_file

import stoker
from stoker.cli.main import main

from support import numbers, picture, write_shards, write_tar


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def images(self):
        import base64
        import io

        sources = (attributes["src"] for tag, attributes in self.tags if tag == "img")
        files = (
            base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in sources
        )
        return [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "train")


def test_inspect_lists_splits_and_fields_and_its_python_runs(tmp_path, shards):
    write_shards(tmp_path / "val", count=6)
    output = run_json("inspect", tmp_path)
    assert (output["format"], output["splits"], output["rows"]) == (
        "webdataset",
        {"train": 24, "val": 6},
        24,
    )
    assert [(field["name"], field["value"]) for field in output["fields"]] == [
        ("__key__", "str"),
        ("jpg", "uint8[32, 48, 3]"),
        ("cls", "int64"),
    ]
    exec(output["python"], names := {})
    assert next(iter(names["loader"]))["jpg"].shape == (24, 3, 224, 224)
    assert "Splits  train (24), val (6)" in run("inspect", tmp_path).stdout


def test_options_reach_open_and_control_characters_are_escaped(tmp_path):
    (path := tmp_path / "x.dat").write_text("a|\x1b[2Jb\n1|2\n")
    shown = run("inspect", path, "--format", "csv", "-O", "delimiter=|").stdout
    assert "\x1b" not in shown and r"\x1b[2Jb" in shown and "delimiter='|'" in shown


def test_the_preview_shows_a_loaders_first_samples_with_normalisation_undone(tmp_path, shards):
    script = tmp_path / "job.py"
    script.write_text(
        f"import stoker\nplain = stoker.open({shards!r})\n"
        "image = stoker.Image(size=130, crop='random', flip=0.5, mean=0.4, std=0.2)\n"
        "train = plain.decode(jpg=image).with_format('torch')\n"
    )
    run("preview", f"{script}:train", "-o", tmp_path / "x.html", "-n", 5, "--seed", 3)
    data = stoker.open(shards).decode(jpg=stoker.Image(size=130, crop="random", flip=0.5))
    batch = next(iter(stoker.Loader(data, 5, shuffle=True, seed=3)))
    assert np.array_equal(Page((tmp_path / "x.html").read_text()).images(), batch["jpg"])
    flags = "--size", 130, "--crop", "random", "--flip", 0.5, "--seed", 3
    assert (
        run_json("preview", shards, "-o", tmp_path / "x.png", "-n", 5, *flags)["rows"]
        == batch.ids.tolist()
    )
    assert np.array_equal(
        np.asarray(PIL.Image.open(tmp_path / "x.png"))[14:144, 14:144], batch["jpg"][0]
    )


@pytest.mark.parametrize("visual", [True, False])
def test_markup_in_captions_is_escaped(tmp_path, visual):
    markup = '</p></td><script>alert(1)</script><img src=x onerror="alert(2)">'
    members = {'"><u>k.<i>.txt': markup.encode(), '"><s>bad.cls': b"<script>"}
    path = write_tar(tmp_path / "x.tar", members | ({"z.jpg": picture()} if visual else {}))
    run("preview", path, "-o", tmp_path / "<i>.html")
    for text in ((tmp_path / "<i>.html").read_text(), stoker.open(path)._repr_html_()):
        page = Page(text)
        assert markup in page.text and "is not an integer" in page.text
        assert not {"script", "u", "i", "s"} & {tag for tag, _ in page.tags}
        assert len(page.images()) == visual


def test_audio_and_video_become_thumbnails(tmp_path):
    path = write_tar(tmp_path / "x.tar", {"a.wav": sound_file(), "a.mp4": video_file()})
    run("preview", path, "-o", tmp_path / "x.html", "--frames", 4, "--size", 64)
    waveform, frames = Page((tmp_path / "x.html").read_text()).images()
    assert waveform.shape[1] == 256 and waveform.std() > 10
    assert np.array_equal(
        frames[:64, :64], stoker.open(path).decode(mp4=stoker.Video(4, 64))[0]["mp4"][0]
    )


def test_check_writes_a_bad_row_list_that_open_can_exclude(tmp_path, shards):
    assert "0 of 24 rows are bad" in run("check", shards).stdout
    write_shards(tmp_path / "train", bad=[0, 13, 14, 23])
    bad_row_file = tmp_path / "bad.json"
    lines = run("check", shards, "-o", bad_row_file, code=1).stdout.splitlines()
    assert re.search(r"train-001.tar, key '00013', field 'jpg': .*truncated", lines[1])
    assert run_json("check", shards, "-o", bad_row_file, code=1) == json.loads(
        bad_row_file.read_text()
    )
    (batch,) = stoker.Loader(stoker.open(shards, exclude=bad_row_file), 24, shuffle=True)
    assert sorted(batch["cls"]) == [*range(1, 13), *range(15, 23)]
    run("check", shards, "-O", f"exclude={bad_row_file}")
    with pytest.raises(stoker.DataError, match="rows of other data"):
        stoker.open(write_shards(tmp_path / "other"), exclude=bad_row_file)
    bad_row_file.write_text("[1, 2]")
    with pytest.raises(stoker.DataError, match="not a list that"):
        stoker.open(shards, exclude=bad_row_file)


def test_excluding_keeps_the_lane_shuffle(tmp_path):
    from stoker.dataset.ops.exclude import bad_row_list

    data = numbers(40, block=10)
    (path := tmp_path / "bad.json").write_text(
        json.dumps(bad_row_list(data._node, dict.fromkeys([3, *range(10, 21)], "")))
    )
    (batch,) = stoker.Loader(
        stoker.open(data._node.source, exclude=path), 40, shuffle=True, lanes=1
    )
    assert sorted(batch["x"]) == [0, 1, 2, *range(4, 10), *range(21, 40)]
    assert np.count_nonzero(np.diff(batch["x"] // 10)) == 2


def test_index_and_cache(shards, cache):
    (cache / "mine.txt").write_text("keep")
    assert run_json("index", shards)["rows"] == 24
    index_bytes = run_json("cache")["bytes"]["indexes"]
    run("index", shards, "--jpeg")
    assert run_json("cache", "--clear=expanded")["bytes"]["indexes"] > index_bytes > 0
    assert set(json.loads(run("cache", "--json", "--clear").stdout)["bytes"].values()) == {0}
    assert [path.name for path in cache.iterdir()] == ["mine.txt"]


def test_bench(shards):
    output = run_json("bench", shards, "--size", 16, "--seconds", 0, "--batch-size", 4)
    assert output["samples_per_second"] > 0 and output["peak_memory_bytes"] > 10**7
    assert list(output["stage_seconds"]) == ["read", "decode", "function", "transfer"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("inspect trian", 2, r"Did you mean .*train\?"),
        ("inspect . --split trian", 2, "Did you mean 'train'"),
        ("check train --columns jpeg", 2, "Did you mean 'jpg'"),
        ("bench train -O allow_pickel=true", 2, "Did you mean 'allow_pickle'"),
        ("index train --format webdatset", 2, "Did you mean 'webdataset'"),
        ("inspect train --splt train", 2, "--split"),
        ("inspct train", 2, "inspect"),
        ("inspect job.py", 2, "job.py:train"),
        ("inspect train -O source=x", 2, "not an option"),
        ("inspect train/train-000.tar --format images -O classes=cat,dog", 2, "a list of names"),
        ("--verison", 2, "--version"),
        ("train", 2, "stoker --help"),
        ("preview train", 2, "--output.*stoker preview --help"),
        ("inspect train --encoding cp1252", 2, "-O NAME=VALUE"),
        ("check train -o train/train-000.tar", 2, "is not a list of bad rows"),
        ("preview train -o x.jpg", 2, ".png or .html"),
        ("preview train --columns cls --size 9 -o x.png", 2, "applies to no field"),
        ("preview train -o absent/x.png", 3, "absent/x.png"),
        ("inspect cut.tar", 1, "cut.tar"),
    ],
)
def test_an_error_is_one_line_and_an_exit_code(
    tmp_path, shards, monkeypatch, arguments, code, message
):
    monkeypatch.chdir(tmp_path)
    if "cut.tar" in arguments:
        (tmp_path / "cut.tar").write_bytes(b"")
    (line,) = run(*arguments.split(), code=code).output.splitlines()
    assert re.search(message, line)


def test_error_messages_suggest_flags_instead_of_keywords(tmp_path):
    (path := tmp_path / "day_0").write_text("5,3\n1,2\n")
    assert "Pass --format with" in run("inspect", path, code=2).output
    assert "Pass -O header=None" in run("inspect", path, "--format", "csv", code=1).output
    assert run_json("inspect", path, "--format", "csv", "-O", "header=None")["rows"] == 2


def test_backslash_t_in_an_option_means_a_tab(tmp_path):
    (path := tmp_path / "x.csv").write_text("a,b\tc\nx,y\tz\n")
    output = run_json("inspect", path, "-O", r"delimiter=\t")
    assert [field["name"] for field in output["fields"]] == ["a,b", "c"]


def test_inspect_looks_inside_lists_of_dicts(tmp_path):
    (path := tmp_path / "x.jsonl").write_text('{"turns": [{"role": "user", "n": 1}]}\n')
    output = {field["name"]: field["value"] for field in run_json("inspect", path)["fields"]}
    assert output == {"turns[].role": "str", "turns[].n": "int64"}


def test_a_bad_sample_is_mentioned_once(tmp_path, caplog):
    shards = write_shards(tmp_path, count=4, bad=[0])
    assert run("inspect", shards).stderr.count("key '00000'") == 1
    assert run_json("bench", shards, "--seconds", 0)["left_out"] == 2
    assert caplog.text.count("key '00000'") == 1


def test_the_printed_python_runs_for_tfds_images():
    prepared = Path(__file__).parents[1] / "fixtures" / "tfds" / "tfrecord"
    exec(run_json("inspect", prepared, "--columns", "images,steps")["python"], names := {})
    assert next(iter(names["loader"]))["images"]["jpeg"].shape[1:] == (3, 224, 224)


REAL_SOURCES = [
    "audio/lhotse",
    "csv/seaborn/titanic.csv",
    "huggingface/kzgov/dataset",
    "huggingface/qlora-dataset-dict --split train",
    "images/pillow/png",
    "parquet/nested/nullable.impala.parquet",
    "recordio/mxnet-detection",
    "recordio/sagemaker-xgboost/sparse_edge_cases/diagonal.pbr",
    "tfds/bridge_dataset/1.0.0 --split val",
    "tfrecord/torchdata/sequence_example.tfrecord",
    "video/decord",
    "webdataset/cc12m",
]


@pytest.mark.parametrize("source", REAL_SOURCES)
def test_every_command_on_every_kind_of_real_source(shared, tmp_path, source):
    path, *flags = source.split()
    source = [shared / path, *flags]
    output = run_json("inspect", *source)
    exec(output["python"], names := {})
    assert len(next(iter(names["loader"])).ids) == min(output["rows"], 32)
    assert (
        run_json("index", *source)["rows"] == run_json("check", *source)["rows"] == output["rows"]
    )
    assert run_json("bench", *source, "--seconds", 0, "--batch-size", 2)["left_out"] == 0
    for name in ("x.png", "x.html"):
        assert run_json("preview", *source, "-n", 3, "-o", tmp_path / name)["bad"] == 0


def test_inspect_says_how_well_the_shuffle_mixes(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(100_000)}), path := tmp_path / "x.parquet", 100)
    assert "A true shuffle" in run("inspect", path).stdout
    monkeypatch.setattr("stoker.order.lanes.LANE_BUDGET_BYTES", 1000)
    one_rank, _ = run_json("inspect", path)["shuffle"]
    assert one_rank["lanes"] == 256 and 215 < one_rank["true_shuffle_classes"] < 235
    monkeypatch.setenv("STOKER_CACHE_SIZE", "16kB")
    assert "in a true shuffle (8 lanes" in run("inspect", path).stdout
