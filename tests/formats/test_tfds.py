"""Prepared datasets, against what tensorflow-datasets reads from them. See fixtures/tfds."""

import base64
import gzip
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from records import example, write_array_record, write_tfds

import stoker
from stoker import ClassLabel, Features, Raw, Sequence, Struct, Tensor, Text, Value

from support import TF_PYTHON, comparable, optional, picture

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tfds"
PREFIX = "tensorflow_datasets.core.features."
# TensorFlow decodes JPEG with the fast and less accurate inverse DCT.
JPEG_TOLERANCE = 6


@pytest.fixture(scope="module", params=["committed", pytest.param("fresh", marks=pytest.mark.peer)])
def prepared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    if request.param == "committed":
        shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    else:
        result = subprocess.run(
            [TF_PYTHON, FIXTURES / "make.py", folder, "50", "2"], capture_output=True
        )
        assert result.returncode == 0, result.stderr.decode()
    shutil.unpack_archive(folder / "array_record.tar.gz", folder / "array_record", filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(prepared):
    def value(node):
        if "$" not in node:
            return node
        data = base64.b64decode(node["data"])
        return (
            data if node["$"] == "bytes" else np.frombuffer(data, node["$"]).reshape(node["shape"])
        )

    return json.loads(
        gzip.decompress((prepared / "expected.json.gz").read_bytes()), object_hook=value
    )


@pytest.fixture(params=["tfrecord", "array_record"])
def container(request):
    if request.param == "array_record":
        optional("array_record")
    return request.param


@pytest.fixture
def train():
    return stoker.open(FIXTURES / "tfrecord", split="train")


def assert_same(ours, theirs, path=""):
    """Lists stand for TensorFlow's ragged tensors, nested datasets and arrays of strings."""
    if isinstance(theirs, dict):
        assert sorted(ours) == sorted(theirs), path
        for name in theirs:
            assert_same(ours[name], theirs[name], f"{path}/{name}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), path
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_same(our_item, their_item, path)
    elif isinstance(theirs, bytes):
        assert (ours.encode() if isinstance(ours, str) else ours) == theirs, path
    elif ours is None:
        assert (theirs == np.iinfo(theirs.dtype).min).all(), path  # TensorFlow's placeholder.
    else:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        if path.endswith("jpeg"):
            assert np.abs(ours.astype(int) - theirs).max() <= JPEG_TOLERANCE
        else:
            assert ours.tobytes() == theirs.tobytes(), path


class TestAgainstTensorFlow:
    def test_every_kind(self, prepared, expected, container):
        data = pickle.loads(pickle.dumps(stoker.open(prepared / container, split="train")))
        assert_same(list(data), expected["decoded"])
        assert_same([data[row] for row in range(len(data))], expected["decoded"])

    def test_raw_features_give_the_parsed_values(self, prepared, expected):
        data = stoker.open(prepared / "tfrecord", split="train", stack_steps=True)
        assert_same(list(data.decode(dict.fromkeys(data.features, Raw()))), expected["parsed"])

    def test_decode_example(self, prepared, expected):
        features = Features.load(prepared / "tfrecord")
        records = stoker.open(prepared / "tfrecord", split="train", raw=True)["record"]
        assert_same([features.decode_example(record) for record in records], expected["decoded"])
        parsed = expected["parsed"]
        assert_same([features.decode_example(record) for record in parsed], expected["decoded"])

    def test_splits(self, prepared, expected, container):
        for split, ids in expected["splits"].items():
            assert stoker.open(prepared / container, split=split)["id"].tolist() == ids, split

    def test_the_second_form_of_features_json(self, prepared):
        shutil.copy(
            prepared / "second_generation.json",
            older := prepared / "tfrecord" / "older.json",
        )
        assert Features.load(older) == Features.load(prepared / "tfrecord" / "features.json")


def test_declared_features(train):
    features = train.features
    assert features == dict(features) == Features.load(FIXTURES / "tfrecord")
    assert features["label"] == ClassLabel(["cat", "dog", "émeu"])
    assert features["unnamed"].num_classes == 5
    assert features["objects"]["kind/name"].feature.names == ("car", "bus")
    assert features["images"]["mask"].names == ("sky", "land")
    assert features["audio"].sample_rate == 8000
    assert isinstance(features["images"]["jpeg"], stoker.Image)


def test_the_oldest_form_of_features_json(tmp_path):
    def node(kind, **content):
        return {"type": PREFIX + kind, "content": content}

    number = node("feature.Tensor", shape=[None], dtype="int32")
    in_string = {
        "type": "theirs.Subclass",
        "proto_cls": "tensorflow_datasets.TensorFeature",
        "content": json.dumps({"shape": {"dimensions": ["2"]}, "dtype": "bool"}),
    }
    wrapped = {"json": json.dumps({"num_classes": 3})}
    fields = {
        "camelCase": node(
            "sequence_feature.Sequence", feature=node("text_feature.Text"), length=None
        ),
        "number": number,
        "image": node("image_feature.Image", shape=[None, None, 1], dtype="uint8"),
        "box": node("bounding_boxes.BBoxFeature"),
        "tokens": node("text_feature.Text", use_encoder=True),
        "pair": node("translation_feature.Translation", languages=["en"]),
        "flags": in_string,
        "label": {"pythonClassName": PREFIX + "x.ClassLabel", "jsonFeature": wrapped},
    }
    (tmp_path / "features.json").write_text(
        json.dumps(node("features_dict.FeaturesDict", **fields))
    )
    features = dict(Features.load(tmp_path))
    assert features.pop("image").mode == "L"
    assert features == {
        "camelCase": Sequence(Text()),
        "number": Value("int32", (None,)),
        "box": Value("float32", (4,)),
        "tokens": Value("int64", (None,)),
        "pair": Struct({"en": Text()}),
        "flags": Value("bool", (2,)),
        "label": ClassLabel(num_classes=3),
    }


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_an_empty_sequence_of_images_batches_with_the_rest(train, format):
    """Covers the case reported in tensorflow/datasets#2616."""
    data = train.select_columns(["id", "objects"]).with_format(format)
    crop_shape = (4, 4, 3) if format == "numpy" else (3, 4, 4)
    ids = data["id"].tolist()
    empty_crops = data[ids.index(0)]["objects"]["crop"]
    (batch,) = stoker.Loader(data, len(data))
    assert (tuple(empty_crops.shape), str(empty_crops.dtype)[-5:]) == ((0, *crop_shape), "uint8")
    assert [tuple(crops.shape) for crops in batch["objects"]["crop"]] == [
        (i % 4, *crop_shape) for i in ids
    ]
    assert {crops.dtype for crops in batch["objects"]["crop"]} == {empty_crops.dtype}
    padded = data.decode(objects={"crop": Sequence(layout="padded")})[:]["objects"]["crop"]
    assert tuple(padded["values"].shape) == (len(ids), 3, *crop_shape)


def test_every_kind_goes_through_a_loader_as_tensors(train):
    batches = list(stoker.Loader(train.with_format("torch", keep_dtypes=True), 3, shuffle=True))
    assert sorted(number for batch in batches for number in batch["id"].tolist()) == [*range(7)]
    assert batches[0]["images"]["jpeg"].shape == (3, 3, 8, 8)
    assert batches[0]["images"]["depth"][0].shape[0] == 1


def test_media_overrides(train):
    data = train.decode(
        images={"jpeg": stoker.Image(size=5, crop="random")},
        video=stoker.Video(frames=2, size=3),
        audio=stoker.Audio(),
        wav=stoker.Audio(),
    )
    assert (data[:]["images"]["jpeg"].shape, data["video"].shape) == ((7, 5, 5, 3), (7, 2, 3, 3, 3))
    for name in ("audio", "wav"):
        assert (data[1][name] * 32768 == train[1][name][None]).all()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (None, "holds the splits train, test"),
        ("trian", "Did you mean 'train'"),
        ("train[:8]", "outside the split's 7 records"),
        ("train[:101%]", "outside"),
        ("train[3shard]", "outside the split's 3 shards"),
        ("train[1.5:]", "fraction"),
        *(
            (bad, "is not a valid split")
            for bad in ["train[3]", "train[::2]", "train[1%:1shard]", "train+"]
        ),
        *((bad, "is not a valid split") for bad in ["all[:2]", "train[]", "train[a:b]", ""]),
    ],
)
def test_bad_splits(split, message):
    with pytest.raises(ValueError, match=message):
        stoker.open(FIXTURES / "tfrecord", split=split)


def test_an_empty_slice(train):
    data = stoker.open(FIXTURES / "tfrecord", split="train[3:3]")
    assert (len(data), data[:].keys()) == (0, train[:].keys())


def test_a_state_is_refused_on_another_slice():
    first, second = (
        stoker.Loader(stoker.open(FIXTURES / "tfrecord", split=split), 1)
        for split in ("train[0:1]", "train[1:2]")
    )
    with pytest.raises(stoker.StateError):
        second.load_state_dict(first.state_dict())


def test_a_dataset_folder_opens_its_newest_version(tmp_path):
    for version in ("1.9.0", "1.10.0", "2.0.0.incompleteX"):
        shutil.copytree(FIXTURES / "tfrecord", tmp_path / "small" / version)
    (tmp_path / "small/1.10.0/label.labels.txt").write_text("new\r\ner\r\nest\r\n")
    assert stoker.open(tmp_path, split="test").features["label"].names == ("new", "er", "est")
    shutil.copytree(FIXTURES / "tfrecord", tmp_path / "large" / "1.0.0")
    with pytest.raises(ValueError, match="several datasets"):
        stoker.open(tmp_path, split="test")


def test_missing_shards_and_records_are_errors(tmp_path):
    shutil.copytree(FIXTURES / "tfrecord", tmp_path, dirs_exist_ok=True)
    _, second, third = sorted(tmp_path.glob("*-train.*"))
    second.write_bytes(b"")
    third.unlink()
    assert len(stoker.open(tmp_path, split="train[0shard]")) == 2
    with pytest.raises(stoker.DataError, match=f"{second.name} has 0 records"):
        stoker.open(tmp_path, split="train[1shard]")
    with pytest.raises(FileNotFoundError, match=third.name):
        stoker.open(tmp_path, split="train")


def test_a_custom_feature_class_needs_a_schema(tmp_path):
    fields = {
        "own": {"pythonClassName": "theirs.Graph", "jsonFeature": {"json": "{}"}},
        "nothing": {"pythonClassName": "FeaturesDict", "featuresDict": {}},
    }
    write_tfds(tmp_path, fields, [{"own/edges": [1, 2]}])
    with pytest.raises(stoker.DataError, match=r"feature 'own'.*Graph.*schema="):
        stoker.open(tmp_path)
    data = stoker.open(tmp_path, schema={"own": {"edges": Sequence(Value("int64"))}})
    assert comparable(data[0]) == {"nothing": {}, "own": {"edges": ("int64", (2,), [1, 2])}}
    with pytest.raises(KeyError, match="Did you mean 'own'"):
        stoker.open(tmp_path, schema={"own": Raw(), "owm": Raw()})


@pytest.mark.parametrize("text", ["", "[1]", "{}", '{"type": 3}', "[" * 100_000])
def test_errors_name_a_damaged_features_file(tmp_path, text):
    (write_tfds(tmp_path, {}, []) / "features.json").write_text(text)
    with pytest.raises(stoker.DataError, match=r"features\.json"):
        stoker.open(tmp_path)


def test_plain_array_record_files(tmp_path):
    rows = [{"x": number, "image": picture(number)} for number in range(3)]
    path = write_array_record(tmp_path / "x.array_record", rows, "group_size:1,uncompressed")
    assert stoker.open(path)[[2, 0, 2]]["x"].tolist() == [2, 0, 2]
    path.write_bytes(path.read_bytes().replace(picture(1), picture(1)[::-1]))
    data = stoker.open(path, schema={"x": Tensor("int64")})
    with pytest.raises(stoker.DataError, match=r"x\.array_record, record 1"):
        data[:]
    assert [batch["x"].tolist() for batch in stoker.Loader(data, 3, on_error="skip")] == [[0, 2]]
    path.write_bytes(path.read_bytes()[:70_000])
    with pytest.raises(stoker.DataError, match=r"x\.array_record is not a valid"):
        stoker.open(path)


class TestRealFiles:
    @pytest.mark.parametrize("split", ["train", "val"])
    def test_robot_episodes(self, shared, split):
        folder = shared / "tfds/bridge_dataset"
        assert sum(map(len, stoker.open(folder, split=split, raw=True)["record"])) == 3474742
        episodes = stoker.open(folder, split=split)[:]["steps"]
        assert len(episodes) == 25
        for step in (step for steps in episodes for step in steps):
            observation = step["observation"]
            assert {observation[f"image_{n}"].shape for n in range(4)} == {(64, 64, 3)}
            sizes = [
                len(vector)
                for vector in (step["action"], observation["state"], step["language_embedding"])
            ]
            assert sizes == [7, 7, 512]
            assert isinstance(step["language_instruction"], str)
        stacked = stoker.open(folder, split=split, stack_steps=True)[3]["steps"]
        assert stacked["action"].tolist() == [step["action"].tolist() for step in episodes[3]]
        assert stacked["is_first"].tolist() == [True] + [False] * (len(episodes[3]) - 1)

    def test_schemas(self, shared):
        def load(name):
            return Features.load(next((shared / "tfds/schemas-only" / name).rglob("features.json")))

        assert load("voc")["objects"]["bbox"] == Sequence(Value("float32", (4,)))
        assert load("voc")["image/filename"] == Text()
        assert load("librispeech")["speech"].sample_rate == 16000
        clip = load("ucf101").decode_example(example({"label": 100, "video": [picture()] * 2}))
        assert (clip["label"], clip["video"].shape) == (100, (2, 32, 48, 3))
        record = dict.fromkeys(["context", "title", "question", "id", "answers/text"], b"a")
        answers = load("squad").decode_example(example({**record, "answers/answer_start": 4}))
        assert comparable(answers["answers"]) == {
            "answer_start": ("int32", (1,), [4]),
            "text": ["a"],
        }
