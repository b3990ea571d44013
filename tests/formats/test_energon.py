import json
import pickle
from collections import Counter

import numpy as np
import PIL.Image
import pytest
import torch
from prepared import CAPTIONS, CRUDE, captioned, metadataset, prepare, write_yaml
from recordings import melody, reference_audio, reference_frames, sound_file, video_file

import stoker

from support import comparable, picture

THREE_SHARDS = {f"parts/data-{n}.tar": captioned(range(4 * n, 4 * n + 4)) for n in range(3)}
with_and_without_tar_idx = pytest.mark.parametrize("use_tar_idx", [True, False])


def numbers(data):
    return [int(key) for key in data["__key__"]]


@with_and_without_tar_idx
def test_fields_and_defaults(tmp_path, use_tar_idx):
    prepare(tmp_path, THREE_SHARDS, CAPTIONS | {"subflavors": {"language": "en", "weight": 2}})
    data = stoker.open(tmp_path, use_tar_idx=use_tar_idx)
    assert list(data.features) == ["__key__", "image", "caption", "__subflavors__"]
    row = data.with_format("torch")[5]
    assert (row["__key__"], row["caption"]) == ("005", "caption 5")
    assert row["__subflavors__"] == {"language": "en", "weight": 2}
    assert row["image"].dtype == torch.float32 and row["image"].shape == (3, 32, 48)
    resized = data.decode(image=stoker.Image(size=8))[[7, 7, 0]]
    assert resized["image"].shape == (3, 8, 8, 3) and resized["caption"][1] == "caption 7"
    assert data[0:0]["caption"] == []
    assert comparable(pickle.loads(pickle.dumps(data))[3]) == comparable(data[3])


def test_tar_idx_avoids_the_scan_and_gives_the_same_rows(tmp_path, cache):
    data = stoker.open(prepare(tmp_path, THREE_SHARDS))
    rows = comparable(data[:])
    assert not list(cache.rglob("tar-*"))
    for index in tmp_path.rglob("*.idx"):
        index.unlink()
    scanned = stoker.open(tmp_path)
    assert comparable(scanned[:]) == rows
    assert stoker.Loader(scanned, 2).state_dict() == stoker.Loader(data, 2).state_dict()


@with_and_without_tar_idx
def test_splits_and_excludes(tmp_path, use_tar_idx):
    splits = {"train": ["parts/data-{0..2}.tar"], "val": ["parts/data-1.tar"], "test": []}
    exclude = ["parts/data-1.tar", "parts/data-0.tar/00{0,2}", "parts/data-2.tar/011"]
    prepare(tmp_path, THREE_SHARDS, splits=splits, exclude=exclude)
    data = stoker.open(tmp_path, split="train", use_tar_idx=use_tar_idx)
    assert numbers(data) == [1, 3, 8, 9, 10]
    loader = stoker.Loader(data, 2, shuffle=True)
    assert sorted(number for batch in loader for number in numbers(batch)) == [1, 3, 8, 9, 10]
    for split, message in [(None, "train, val"), ("trian", "Did you mean"), ("val", "no shards")]:
        with pytest.raises(ValueError, match=message):
            stoker.open(tmp_path, split=split)


def test_old_metadata_files_and_custom_config_names(tmp_path):
    meta = prepare(tmp_path, THREE_SHARDS) / ".nv-meta"
    write_yaml(meta / ".info.yaml", json.loads((meta / ".info.json").read_text()))
    (meta / "split.json").write_text('{"split_parts": {"train": ["parts/data-2.tar"]}}')
    (meta / ".info.json").unlink()
    (meta / "split.yaml").rename(meta / "all.yaml")
    old = {"__module__": "megatron.energon", "__class__": "TextWebdataset", "subflavor": "old"}
    write_yaml(meta / "text.yaml", old | {"field_map": {"text": "txt"}})
    assert numbers(stoker.open(tmp_path)) == [8, 9, 10, 11]
    row = stoker.open(tmp_path, split_config="all.yaml", dataset_config="text.yaml")[0]
    assert (row["text"], row["__subflavor__"]) == ("caption 0", "old")


@with_and_without_tar_idx
def test_field_map_expressions(tmp_path, use_tar_idx):
    members = captioned(range(2)) | {"002.PNG": picture(2, format="PNG"), "002.txt": b"only"}
    field_map = {"image": "PNG,jpg", "context": "json[qa][0],txt", "choices": "json[qa],__key__"}
    kind = {"__module__": "megatron.energon", "__class__": "MultiChoiceVQASample"}
    prepare(tmp_path, {"a.tar": members}, {"sample_type": kind, "field_map": field_map})
    batch = stoker.open(tmp_path, image_decode="rgb8", use_tar_idx=use_tar_idx)[:]
    assert batch["image"].shape == (3, 32, 48, 3)
    assert batch["context"] == ["q0", "q1", "only"] and batch["choices"] == [["q0"], ["q1"], "002"]
    assert batch["correct_choice_idx"].tolist() == [0, 0, 0]
    for name, expression in [("label", "json[label]"), ("photo", "jpg")]:
        data = stoker.open(tmp_path, field_map={name: expression}, use_tar_idx=use_tar_idx)
        assert len(data[:2][name]) == 2
        with pytest.raises(stoker.DataError, match=f"a.tar.*field '{name}': it has no"):
            data[2]


def test_unmapped_optional_fields_are_none(tmp_path):
    kind = {"__module__": "megatron.energon", "__class__": "ImageClassificationSample"}
    config = {"sample_type": kind, "field_map": {"image": "jpg", "label": "json[label]"}}
    batch = stoker.open(prepare(tmp_path, THREE_SHARDS, config)).with_format("torch")[1:3]
    assert batch["label"].tolist() == [1, 2] and batch["label_name"] == [None, None]


def test_crude_samples_and_undecoded_parts(tmp_path):
    prepare(tmp_path, THREE_SHARDS, CRUDE | {"part_filter": ["txt", "json"]})
    row = stoker.open(tmp_path)[1]
    assert (row["txt"], row["json"]["label"], "jpg" in row) == ("caption 1", 1, False)
    assert stoker.open(tmp_path, auto_decode=False)[1]["txt"] == b"caption 1"


def test_dataset_yaml_sets_decoder_options_that_the_caller_does_not_pass(tmp_path):
    prepare(tmp_path, THREE_SHARDS, CAPTIONS | {"image_decode": "pil"})
    assert isinstance(stoker.open(tmp_path)[0]["image"], PIL.Image.Image)
    assert stoker.open(tmp_path, image_decode="l8")[0]["image"].shape == (32, 48)


@pytest.mark.parametrize("module", ["megatron.energon", "a_module_that_is_never_imported"])
def test_python_files_run_only_on_request(tmp_path, module):
    config = {
        "sample_type": {"__module__": module, "__class__": "CaptioningSample"},
        "sample_loader": "loader.py:sample_loader",
        "part_filter": "loader.py:part_filter",
    }
    prepare(tmp_path, THREE_SHARDS, config)
    (tmp_path / ".nv-meta/loader.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "def part_filter(part):\n    return part in ('jpg', 'json')\n"
        "def sample_loader(raw):\n    assert 'txt' not in raw\n"
        "    return dict(image=raw['jpg'], caption=str(12 // (raw['json']['label'] - 6)))\n"
    )
    with pytest.raises(ValueError, match="allow_code=True"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, field_map={"text": "txt"})[0]["text"] == "caption 0"
    assert not (tmp_path / "ran").exists()
    data = pickle.loads(pickle.dumps(stoker.open(tmp_path, allow_code=True)))
    assert data[:2]["image"].shape == (2, 3, 32, 48) and data[8]["caption"] == "6"
    with pytest.raises(stoker.DataError, match=r"data-1.tar, sample 2.*ZeroDivisionError"):
        data[6]


def test_pickles_load_only_on_request(tmp_path):
    prepare(tmp_path, {"a.tar": {"0.pkl": pickle.dumps({"a": 1})}}, CRUDE)
    assert isinstance(stoker.open(tmp_path)[0]["pkl"], bytes)
    assert stoker.open(tmp_path, allow_pickle=True)[0]["pkl"] == {"a": 1}


def test_decoder_errors_can_be_ignored(tmp_path, caplog):
    prepare(tmp_path, {"a.tar": captioned(range(3)) | {"001.jpg": b"no picture"}})
    with pytest.raises(stoker.DataError, match="field 'image'"):
        stoker.open(tmp_path)[1]
    data = stoker.open(tmp_path, ignore_decoder_errors=True)
    assert [image is None for image in data[:]["image"]] == [False, True, False]
    assert data[1]["image"] is None and data[1]["caption"] == "caption 1"
    assert data[[0, 2]]["image"].shape == (2, 3, 32, 48) and "is None" in caplog.text


def test_audio_and_video_options(tmp_path):
    video, sound = video_file(sound=melody(2)), sound_file("flac", "flac")
    members = {"0.mp4": video, "0.flac": sound, "1.mp4": video, "1.flac": sound}
    prepare(tmp_path, {"a.tar": members}, CRUDE)
    samples = reference_audio(sound)[0]
    row = stoker.open(tmp_path)[0]
    assert row["mp4"]["frames"].shape == (64, 3, 224, 224) and row["mp4"]["aframes"] is None
    assert row["mp4"]["info"] == {"video_fps": 25.0, "audio_fps": 16000}
    assert row["flac"]["frames"] is None and row["flac"]["info"] == {"audio_fps": 16000}
    assert np.array_equal(row["flac"]["aframes"], samples[None])

    options = {"audio_num_clips": 2, "audio_clip_duration": 2, "video_decode_audio": True}
    data = stoker.open(tmp_path, video_num_frames=3, video_out_frame_size=(40, 20), **options)
    batch = data.with_format("torch")[:]
    assert batch["mp4"]["frames"].shape == (2, 3, 3, 20, 40)
    assert batch["mp4"]["frames"].dtype == torch.uint8
    assert batch["mp4"]["aframes"].shape == (2, 2, 2, 32000)
    assert np.array_equal(batch["flac"]["aframes"][1], [samples[:, :32000], samples[:, 16000:]])

    lazy = stoker.open(tmp_path, video_decode="AVData")[0]
    frames = lazy["mp4"].get_frames(video_num_frames=-1, video_out_frame_size=None)["frames"]
    assert np.array_equal(frames.permute(0, 2, 3, 1), reference_frames(video)[0])
    assert np.array_equal(lazy["flac"].audio(1, 2), samples[:, 16000:32000])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (".nv-meta/dataset.yaml", "field_map: [", "dataset.yaml cannot be parsed"),
        (".nv-meta/dataset.yaml", "a: !!python/name:os.getcwd ''", "cannot be parsed"),
        (".nv-meta/dataset.yaml", "fieldmap: {}", "Did you mean 'field_map'"),
        (".nv-meta/dataset.yaml", "subflavors: &a {b: *a}", "exceeds the limits"),
        (".nv-meta/dataset.yaml", "[" * 5000, "exceeds the limits"),
        (".nv-meta/dataset.yaml", json.dumps(CAPTIONS | {"field_map": {"image": "a"}}), "lacks"),
        (".nv-meta/split.yaml", "split_parts: {train: [gone.tar]}", "count of gone.tar"),
        (".nv-meta/.info.json", '{"shard_counts": {"a.tar": 3}}', "2 samples, but .nv-meta says 3"),
        ("a.tar.idx", "\xff" * 12, "a.tar.idx is damaged"),
        ("a.tar", "cut", "shorter than its .idx"),
    ],
    ids=lambda value: value[:20].encode("unicode_escape").decode(),
)
def test_damaged_metadata_gives_a_clear_error(tmp_path, name, content, message):
    prepare(tmp_path, {"a.tar": captioned(range(2))})
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(stoker.DataError, match=message):
        stoker.open(tmp_path)


def test_a_stale_tar_idx_never_gives_a_wrong_sample(tmp_path):
    index = prepare(tmp_path, {"a.tar": captioned(range(3))}) / "a.tar.idx"
    offsets = np.fromfile(index, np.uint64)
    offsets[1] += 1024
    offsets.tofile(index)
    data = stoker.open(tmp_path)
    assert data[2]["caption"] == "caption 2"
    for row in (0, 1):
        with pytest.raises(stoker.DataError, match="energon prepare"):
            data[row]


@pytest.fixture
def folder(tmp_path):
    for position, name in enumerate("abc"):
        shards = {
            "x.tar": captioned(range(100 * position, 100 * position + 20)),
            "y.tar": captioned([999]),
        }
        config = CAPTIONS | {"subflavors": {"name": name, "level": "dataset"}}
        prepare(tmp_path / name, shards, config, {"train": ["x.tar"], "val": ["y.tar"]})
    return tmp_path


def counts(data):
    return Counter(flavors["name"] for flavors in data["__subflavors__"])


def test_nested_weights_multiply_and_outer_subflavors_win(folder):
    inner = [{"path": "../b", "subflavors": {"level": "inner"}}, {"path": "../c", "weight": 2}]
    metadataset(folder / "more/inner.yaml", "Metadataset", train={"datasets": inner})
    outer = [
        {"path": "./a", "weight": 1},
        {"path": "more/inner.yaml", "weight": 3, "subflavors": {"level": "outer"}},
    ]
    path = metadataset(folder / "m.yaml", train={"blend": outer}, val={"path": "c"})
    data = stoker.open(path, split="train", image_decode="rgb8")
    assert counts(data) == {"a": 15, "b": 15, "c": 30}
    levels = {flavors["name"]: flavors["level"] for flavors in data["__subflavors__"]}
    assert levels == {"a": "dataset", "b": "outer", "c": "outer"}
    assert numbers(stoker.open(path, split="val")) == [999]

    loader = stoker.Loader(data, 7, shuffle=True)
    next(iter(loader))
    resumed = stoker.Loader(stoker.open(path, split="train", image_decode="rgb8"), 7)
    resumed.load_state_dict(loader.state_dict())
    assert [*map(comparable, resumed)] == [*map(comparable, loader)]


def test_repetitions_subsets_and_split_parts(folder):
    entries = [
        {"path": "a", "repetitions": 2.5},
        {"path": "b", "subset": {"range": ["25%", "75%"]}},
        {"path": "c", "split_part": "val", "repetitions": 3},
    ]
    data = stoker.open(metadataset(folder / "m.yaml", train={"blend_epochized": entries}))
    occurrences = Counter(numbers(data))
    assert counts(data) == {"a": 50, "b": 10, "c": 3} and occurrences[999] == 3
    assert {occurrences[n] for n in range(20)} == {2, 3} and all(
        occurrences[n] == 1 for n in range(105, 115)
    )

    metadataset(folder / "inner.yaml", train={"path": "a", "subset": {"range": [10, "end"]}})
    half = {"path": "inner.yaml", "subset": {"range": ["50%", "100%"]}}
    assert numbers(stoker.open(metadataset(folder / "o.yaml", train=half))) == [*range(15, 20)]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "m.yaml"}, "includes itself"),
        ({"path": "nowhere"}, "No file matches"),
        ({"blend": [{"path": "a", "wieght": 2}]}, "Unknown key 'wieght'"),
        ({"blend": [{"path": "a", "weight": -1}]}, "0 or more"),
        ({"blend": []}, "above 0"),
        ({"blend": [{"path": "epochs.yaml"}]}, "cannot be nested in each other"),
        ({"join": [], "joiner": {}}, "join is not supported"),
        ({"path": "a", "subset": {"range": [5, 50]}}, "outside its 20 rows"),
        ({"path": "a", "subset": {"range": ["5%", 9]}}, "a subset is written"),
    ],
)
def test_an_invalid_metadataset_gives_a_clear_error(folder, entry, message):
    metadataset(folder / "epochs.yaml", train={"blend_epochized": [{"path": "a"}]})
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open(metadataset(folder / "m.yaml", train=entry))


def test_a_metadataset_in_an_object_store(folder, s3):
    metadataset(folder / "m.yaml", train={"blend": [{"path": "./a"}, {"path": "b", "weight": 3}]})
    metadataset(folder / "other_service.yaml", train={"path": "http://127.0.0.1:9/a"})
    url = s3.upload(folder).rstrip("/")
    remote, local = s3.open(f"{url}/m.yaml"), stoker.open(folder / "m.yaml")
    batches = [[*map(comparable, stoker.Loader(data, 8))] for data in (remote, local)]
    assert batches[0] == batches[1] and "secret" not in json.dumps(remote.config())
    with pytest.raises(stoker.DataError, match="another service"):
        s3.open(f"{url}/other_service.yaml")
