"""Hugging Face's folders, files and live datasets, with `datasets` itself as the oracle."""

import io
import json
import pickle

import av
import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from arrow_tables import INTEGERS, python
from datasets import Features, List, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import sound_file, video_file

import stoker
from stoker.errors import OptionError
from stoker.features.image import pillow

from support import comparable, picture, run_python

datasets.disable_progress_bars()
STORAGES = ["live", "saved", "parquet"]


def opened(dataset, storage, folder, **options):
    if storage == "live":
        return stoker.open(dataset)
    if storage == "saved":
        dataset.save_to_disk(folder, num_shards=min(len(dataset), 2))
    else:
        dataset.to_parquet(folder / "data" / "train-00000-of-00001.parquet", batch_size=3)
    return stoker.open(folder, **options)


SCALARS = st.sampled_from([*INTEGERS[:-1], "float16", "float32", "float64", "bool"]).map(Value)
NODES = st.recursive(
    st.one_of(SCALARS, st.just(Value("string")), st.just(datasets.ClassLabel(names=["a", "b"]))),
    lambda inner: st.one_of(
        inner.map(List),
        inner.map(lambda item: List(item, 2)),
        inner.map(datasets.LargeList),
        st.fixed_dictionaries({"p": inner, "q": inner}),
    ),
    max_leaves=3,
)
COLUMNS = st.one_of(
    NODES,
    NODES,
    st.sampled_from(
        [
            datasets.Array2D((2, 3), "int16"),
            datasets.Array3D((None, 2, 1), "float64"),
            datasets.Array4D((1, 2, 1, 2), "uint8"),
            datasets.Array5D((2, 1, 1, 1, 2), "float32"),
            datasets.Translation(["de", "en"]),
            datasets.Image(),
            List(datasets.Image(mode="RGB")),
        ]
    ),
)


def random_value(node, random):
    if isinstance(node, dict):
        return {name: random_value(part, random) for name, part in node.items()}
    if isinstance(node, List | datasets.LargeList):
        count = node.length if getattr(node, "length", -1) > 0 else random.integers(1, 3)
        return [random_value(node.feature, random) for _ in range(count)]
    if isinstance(node, datasets.Translation):
        return {"de": "ja", "en": f"yes {random.integers(9)}"}
    if isinstance(node, datasets.ClassLabel):
        return int(random.integers(-1, 2))
    if isinstance(node, datasets.Image):
        image = PIL.Image.open(io.BytesIO(picture(random.integers(9), (8, random.integers(5, 7)))))
        file = io.BytesIO()
        image.convert(random.choice(["RGB", "L"])).save(file, random.choice(["JPEG", "PNG"]))
        return {"bytes": file.getvalue(), "path": None}
    if node.dtype == "string":
        return str(random.choice(["", "007", "żółw"]))
    shape = [size or random.integers(1, 3) for size in getattr(node, "shape", ())]
    quarters = random.integers(500, size=shape) / 4
    return np.asarray(quarters > 60 if node.dtype == "bool" else quarters).astype(node.dtype)[()]


@settings(max_examples=60)
@given(
    st.lists(COLUMNS, min_size=1, max_size=2),
    st.sampled_from(STORAGES),
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.sampled_from([{}, {}, {"dtype": torch.float64}]),
    st.integers(0, 99),
)
def test_rows_columns_and_batches_match_the_torch_format(
    tmp_path_factory, nodes, storage, rows, options, seed
):
    features = Features({f"c{i}": node for i, node in enumerate(nodes)})
    random = np.random.default_rng(seed)
    values = [random_value(features, random) for _ in range(5)]
    dataset = datasets.Dataset.from_list(values, features)
    theirs = dataset.with_format("torch", **options)
    ours = opened(dataset, storage, tmp_path_factory.mktemp("hub")).with_format("torch", **options)
    for view in (ours, dataset.with_format("stoker", **options)):
        assert comparable(view[rows[0]]) == comparable(theirs[rows[0]])
        assert comparable(view[rows]) == comparable(theirs[rows])
        assert comparable(view[1:4]) == comparable(theirs[1:4])
        assert comparable(view["c0"][:]) == comparable(theirs["c0"][:])


def test_real_datasets(shared):
    folder = shared / "huggingface"
    pairs = [
        (stoker.open(folder / "kzgov/dataset"), datasets.load_from_disk(folder / "kzgov/dataset"))
    ]
    for split, dataset in datasets.load_from_disk(folder / "qlora-dataset-dict").items():
        pairs.append((stoker.open(folder / "qlora-dataset-dict", split=split), dataset))
    for path in folder.glob("**/*.parquet"):
        pairs.append((stoker.open(path), datasets.Dataset(pq.read_table(path))))
    for path in folder.glob("**/*.arrow"):
        open_arrow = pa.ipc.open_file if "fms" in str(path) else pa.ipc.open_stream
        pairs.append((stoker.open(path), datasets.Dataset(open_arrow(str(path)).read_all())))
    assert len(pairs) == 12
    for ours, theirs in pairs:
        assert [python(row) for row in ours] == theirs.to_list()
        assert comparable(ours.with_format("torch")[:]) == comparable(
            theirs.with_format("torch")[:]
        )


def test_splits(tmp_path):
    parts = {"train": [1, 2, 3], "held_out": [4]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_dict({"x": v}) for k, v in parts.items()})
    both.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"x": 0})  # Leaves a cache file.
    for source in (tmp_path, both):
        assert stoker.open(source, split="train")["x"].tolist() == [1, 2, 3]
        assert stoker.open(source, split="all")["x"].tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="holds the splits train, held_out"):
            stoker.open(source)
        with pytest.raises(ValueError, match="Did you mean 'train'"):
            stoker.open(source, split="Train")
    assert len(stoker.open(tmp_path / "held_out")) == 1
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"train/data-.* is missing"):
        stoker.open(tmp_path, split="train")
    (tmp_path / "train" / "state.json").write_text("{}")
    with pytest.raises(stoker.DataError, match=r"state\.json is damaged"):
        stoker.open(tmp_path, split="train")


def test_splits_of_a_hub_repository(tmp_path):
    for split, values in {"train": [1, 2], "test": [3]}.items():
        path = tmp_path / "data" / f"{split}-00000-of-00001.parquet"
        datasets.Dataset.from_dict({"x": values}).to_parquet(path)
    (tmp_path / "README.md").write_text("# A dataset\n" * 1000)
    assert stoker.open(tmp_path, split="test")["x"].tolist() == [3]
    with pytest.raises(ValueError, match="holds the splits"):
        stoker.open(tmp_path)


def test_a_live_dataset_keeps_its_order_and_stays_on_disk(tmp_path):
    datasets.Dataset.from_dict({"x": range(50_000), "y": range(50_000)}).save_to_disk(tmp_path)
    full_dataset = datasets.load_from_disk(tmp_path).remove_columns("y").rename_column("x", "z")
    chosen = full_dataset.select([9, 3, 3, 40_000]).shuffle(seed=1)
    pickled = pickle.dumps(stoker.open(chosen))
    assert len(pickled) < 20_000
    assert pickle.loads(pickled)["z"].tolist() == chosen["z"][:]
    assert len(stoker.open(full_dataset.filter(lambda b: [False] * len(b["z"]), batched=True))) == 0
    state = stoker.Loader(stoker.open(chosen), 2).state_dict()
    with pytest.raises(stoker.StateError):
        stoker.Loader(stoker.open(full_dataset.select([1, 5, 2, 0])), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="no random access"):
        stoker.open(full_dataset.to_iterable_dataset())


def test_old_and_wrong_metadata(caplog):
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    table = pa.table({"a": [{"n": [1]}], "b": [[{"n": 0}]], "c": ["yes"], "d": [1], "e": [[1]]})
    nodes = {
        "a": {"_type": "Sequence", "feature": {"n": label}},
        "b": [{"n": label}],
        "c": label,
        "d": {"_type": "Image"},
        "e": {"_type": "Sequence", "feature": label},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": nodes}})}
    features = stoker.open(table.replace_schema_metadata(metadata)).features
    classes = stoker.ClassLabel(("no", "yes"))
    assert features["a"]["n"] == features["e"] == stoker.Sequence(classes)
    assert features["b"].feature["n"] == classes
    assert (features["c"], features["d"]) == (stoker.Text(), stoker.Value("int64"))
    assert stoker.open(table.replace_schema_metadata({"huggingface": "{"}))[0]["d"] == 1
    assert "metadata of a table is damaged" in caplog.text


@pytest.mark.parametrize("storage", STORAGES)
def test_images_are_decoded_without_pillow(storage, tmp_path, monkeypatch):
    files = [picture(seed, (40 + seed, 40)) for seed in range(4)]
    (tmp_path / "3.jpg").write_bytes(files[3])
    values = [*({"bytes": file, "path": None} for file in files[:3]), str(tmp_path / "3.jpg"), None]
    dataset = datasets.Dataset.from_dict({"image": values}, Features(image=datasets.Image()))
    data = opened(dataset, storage, tmp_path / "hub", media_root=tmp_path)
    monkeypatch.setattr(pillow, "read", None)
    expected = [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]
    assert comparable(data["image"]) == comparable([*expected, None])
    assert data.decode(image=stoker.Raw())["image"] == [*files, None]
    center_crop = stoker.Image(size=16, crop="center")
    assert comparable(data.decode(image=center_crop)[:4]) == comparable(
        stoker.open({"image": files}).decode(image=center_crop)[:]
    )


def test_image_paths_are_relative_to_the_table(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "a.jpg").write_bytes(picture())
    paths = [["photos/a.jpg"], ["photos/a.jpg", "photos/lost.jpg"], []]
    dataset = datasets.Dataset.from_dict({"all": paths}, Features(all=List(datasets.Image())))
    pq.write_table(dataset.data.table, tmp_path / "t.parquet")
    data = stoker.open(tmp_path / "t.parquet")
    assert data[0]["all"].shape == (1, 32, 48, 3)
    with pytest.raises(stoker.DataError, match=r"row 1, field 'all': in item 1: .*lost\.jpg"):
        data[1]
    assert next(iter(stoker.Loader(data, 3, on_error="skip"))).ids.tolist() == [0, 2]


@pytest.mark.parametrize("path", ["{}/own.txt", "file://{}/own.txt", "../own.txt", "own.txt"])
def test_paths_outside_the_folder_need_media_root(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.txt").write_text("mine")
    (table := tmp_path / "own" / "t.parquet").parent.mkdir()
    stored = pa.array([{"path": path.format(tmp_path)}], datasets.Image()())
    pq.write_table(pa.table({"x": stored}), table)
    with pytest.raises(stoker.DataError, match=r"row 0, field 'x'.*own\.txt.*media_root="):
        stoker.open(table).decode(x=stoker.Text())[0]
    assert stoker.open(table, media_root=tmp_path).decode(x=stoker.Text())[0] == {"x": "mine"}


def test_files_must_agree_on_their_classes(tmp_path):
    for number, names in enumerate([["cat", "dog"], ["cat", "dog"], ["dog", "cat"]]):
        features = Features(pets=List({"kind": datasets.ClassLabel(names=names)}))
        dataset = datasets.Dataset.from_dict({"pets": [[{"kind": 0}]]}, features)
        dataset.to_parquet(tmp_path / f"{number}.parquet")
    assert len(stoker.open(tmp_path / "{0,1}.parquet")) == 2
    with pytest.raises(stoker.DataError, match=r"2\.parquet numbers the classes of 'pets\.kind'"):
        stoker.open(tmp_path)


def test_a_file_column_that_is_not_declared(tmp_path):
    (tmp_path / "b.jpg").write_bytes(picture())
    stored = [{"bytes": picture(), "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}, None]
    pq.write_table(pa.table({"image": stored}), tmp_path / "t.parquet")
    data = stoker.open(tmp_path / "t.parquet")
    assert data["image"] == stored
    first, second, third = data.decode(image=stoker.Image(size=8))["image"]
    assert (first.shape, comparable(second), third) == ((8, 8, 3), comparable(first), None)


def test_audio_and_video(tmp_path):
    sound, video = sound_file(), video_file()
    table = pa.table(
        {name: [{"bytes": file, "path": "x"}] for name, file in {"a": sound, "v": video}.items()}
    )
    nodes = {"a": {"_type": "Audio", "sampling_rate": 8000}, "v": {"_type": "Video"}}
    metadata = {"huggingface": json.dumps({"info": {"features": nodes}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "t.parquet")
    from_bytes = stoker.open({"a": [sound], "v": [video]}).decode(
        a=stoker.Audio(8000), v=stoker.Video()
    )
    assert comparable(stoker.open(tmp_path / "t.parquet")[0]) == comparable(from_bytes[0])
    live = datasets.Dataset(pq.read_table(tmp_path / "t.parquet")).with_format("stoker")
    assert comparable(live[0]) == comparable(from_bytes.with_format("torch")[0])


def test_the_format_on_iterable_datasets():
    dataset = datasets.Dataset.from_dict({"x": [[1, 2], [3, 4]], "s": ["a", "b"]})
    lazy = datasets.IterableDataset.from_generator(lambda: iter(dataset.to_list()))
    for stream in (dataset.to_iterable_dataset(), lazy):
        assert comparable(list(stream.with_format("stoker"))) == comparable(
            list(stream.with_format("torch"))
        )


@pytest.mark.parametrize("first", ["stoker", "datasets"])
def test_the_format_is_registered_in_either_import_order(first):
    code = f"""
        import sys, {first}
        print(sorted({{"datasets", "torch", "pyarrow"}} & set(sys.modules)) == [])
        import stoker, datasets
        print(datasets.Dataset.from_dict({{"x": [0.5]}}).with_format("stoker", keep_dtypes=True)[0])
    """
    no_heavy_imports, row = run_python(code).splitlines()
    assert no_heavy_imports == str(first == "stoker")
    assert row == "{'x': tensor(0.5000, dtype=torch.float64)}"


@pytest.mark.parametrize("storage", STORAGES)
def test_json_that_is_declared_as_not_decoded(storage, tmp_path):
    kinds = {"plain": datasets.Json(), "text": datasets.Json(decode=False)}
    kinds["texts"] = List(datasets.Json(decode=False))
    value = {"a": [1, "b"]}
    values = {"plain": [value] * 2, "text": [value] * 2, "texts": [[value]] * 2}
    dataset = datasets.Dataset.from_dict(values, Features(kinds))
    row = opened(dataset, storage, tmp_path)[0]
    assert row == dataset[0] and isinstance(row["text"], str)


def declared(file, node):
    table = pa.table({"x": [{"bytes": file, "path": "a"}], "n": [1]})
    metadata = json.dumps({"info": {"features": {"x": node}}})
    return stoker.open(table.replace_schema_metadata({"huggingface": metadata}))


def test_the_declared_stream_and_channels():
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        videos = [container.add_stream("ffv1", 5, width=size, height=16) for size in (48, 32)]
        sounds = [container.add_stream("pcm_s16le", rate, layout="mono") for rate in (16000, 8000)]
        frames = [av.VideoFrame(video.width, 16, "yuv420p") for video in videos]
        for sound in sounds:
            frames.append(
                av.AudioFrame.from_ndarray(np.zeros((1, sound.rate), "i2"), layout="mono")
            )
            frames[-1].sample_rate = sound.rate
        for stream, frame in zip(videos + sounds, frames, strict=True):
            frame.pts = 0
            container.mux([*stream.encode(frame), *stream.encode()])

    def shape(feature):
        return declared(file.getvalue(), Features(x=feature).to_dict()["x"])[0]["x"].shape

    assert [shape(datasets.Video(stream_index=n))[2] for n in (0, 1)] == [48, 32]
    assert shape(datasets.Audio(stream_index=2)) == (1, 16000)
    assert shape(datasets.Audio(stream_index=3, num_channels=2)) == (2, 8000)


def test_an_unsupported_image_mode_is_an_error():
    data = declared(picture(0, (8, 8)), {"_type": "Image", "mode": "YCbCr"})
    with pytest.raises(OptionError, match=r"YCbCr.*stoker\.Image\(\)"):
        list(stoker.Loader(data, 1, on_error="skip"))
    assert data["n"].tolist() == [1]
    assert data.decode(x=stoker.Image())[0]["x"].shape == (8, 8, 3)


def test_a_transform_is_not_dropped_silently():
    dataset = datasets.Dataset.from_dict({"x": [1]}).with_transform(lambda batch: {"x": [2]})
    with pytest.raises(OptionError, match=r"with_format\(None\)"):
        stoker.open(dataset)
    assert stoker.open(dataset.with_format(None))["x"].tolist() == [1]
