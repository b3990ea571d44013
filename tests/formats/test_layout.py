"""Which files of a folder are read, in which format, split and class."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import write_tfrecord

import stoker
from stoker.errors import OptionError, SplitError

from support import picture, write_tar

JPEG = picture(size=(8, 8))
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a1' * 32}\nsize 9000000\n"


def write(root, names, content=None):
    """Writes an image for each .jpg name, and otherwise a JSON row that holds the file's name."""
    for name in names.split() if isinstance(names, str) else names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        default_content = (
            JPEG if name.endswith(".jpg") else json.dumps({"name": name}).encode() + b"\n"
        )
        path.write_bytes(
            content or (gzip.compress(default_content) if name.endswith(".gz") else default_content)
        )
    return root


def pictures(root, folders):
    return write(root, [f"{folder}/0.jpg" for folder in folders.split()])


def classes(data):
    """The names of the classes, and the label of each row."""
    if "label" not in data.features:
        return None
    return " ".join(data.features["label"].names), [*data["label"]]


# Splits


@pytest.mark.parametrize(
    ("names", "train"),
    [
        ("train/a test/b", "train/a"),
        ("train/a train_extra/b val/c", "train/a"),
        ("train-100/a train-500/b dev-clean/c", "train-100/a train-500/b"),
        ("trainset/a testset/b", None),
        ("raw/train/train_0 raw/val/train_1", "raw/train/train_0"),
        ("train/a test/b more/c more/d more/e", "train/a"),
        ("train train_val val", "train"),
        ("train test a b c d e f g", "train"),
        ("eval_train eval_test", "eval_train"),
        ("train_1 train_2 test sample", "train_1 train_2"),
        ("train-00000-of-00001 train.hard-00000-of-00001", "train-00000-of-00001"),
        ("train-00000-of-00001 unsupervised-00000-of-00001", "train-00000-of-00001"),
        ("train_sft-00000-of-00001 test_sft-00000-of-00001", "train_sft-00000-of-00001"),
    ],
)
def test_splits_are_kept_apart(tmp_path, names, train):
    write(tmp_path, [f"{name}.jsonl" for name in names.split()])
    with pytest.raises(SplitError) as caught:
        stoker.open(tmp_path)
    names_by_split = [stoker.open(tmp_path, split=split)["name"] for split in caught.value.splits]
    all_names = [name for part in names_by_split for name in part]
    assert len(set(all_names)) == len(all_names)
    assert len(stoker.open(tmp_path, split="all")) == len(names.split())
    if train:
        assert stoker.open(tmp_path, split="train")["name"] == [f"{n}.jsonl" for n in train.split()]


@pytest.mark.parametrize(
    "names",
    [
        ["steam_train.jpg", "eye_test.jpg", "kite.jpg"],
        ["train station.jpg", "test tube.jpg"],
        ["night_train_01.jpg", "crash_test_01.jpg", "kite_01.jpg"],
        ["bullet_train/0.jpg", "test_tube/0.jpg", "cab/0.jpg"],
        ["train/0.jpg", "train_station/0.jpg", "bus/0.jpg"],
        ["train/0.jpg", "test/0.jpg", "bus/0.jpg", "exam/0.jpg", "road/0.jpg"],
        ["en-00000-of-00001.jsonl", "de-00000-of-00001.jsonl"],
        ["train_a-00000-of-00001.jsonl", "train_b-00000-of-00001.jsonl"],
        ["split=train/0.jsonl", "split=test/0.jsonl"],
    ],
)
def test_split_words_in_ordinary_names_are_not_splits(tmp_path, names):
    assert len(stoker.open(write(tmp_path, names))) == len(names)


# Classes


@pytest.mark.parametrize(
    ("folders", "split", "expected"),
    [
        ("Train/a Train/b Test/b", "Test", ("a b", [1])),
        ("train2017/a train2017/b val2017/b", "val", ("a b", [1])),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/b", "test", ("a b", [1])),
        ("x/a/train x/b/train x/b/test", "test", ("a b", [1])),
        ("bus/train train/train train/test", "test", ("bus train", [1])),
        ("train/A train/B train/\xc9 val/b val/e\u0301", "val", ("A B \xc9", [1, 2])),
        ("train/A train/a val/a", "val", ("A a", [1])),
        ("train/n1/images train/n2/images val/images", "train", ("n1 n2", [0, 1])),
        ("train/n1/images train/n2/images val/images", "val", None),
        ("train/unknown train/yes val/unknown", "val", ("unknown yes", [0])),
        ("train/b train/c val/c demo/a", "train", ("b c", [0, 1])),
        ("train/b train/c val/c demo/a", "all", ("b c a", [2, 0, 1, 1])),
        ("train/b train/c test", "all", ("b c", [None, 0, 1])),
        ("train test", "all", None),
        ("fold1/a fold1/b fold2/b", "fold2", ("a b", [1])),
        ("images/a images/b", None, ("a b", [0, 1])),
        ("images", None, ("images", [0])),
    ],
)
def test_classes(tmp_path, folders, split, expected):
    assert classes(stoker.open(pictures(tmp_path, folders), split=split)) == expected


@settings(max_examples=15)
@given(st.dictionaries(st.sampled_from(["train", "val", "test"]), st.sets(st.sampled_from("abcd"))))
def test_a_class_has_one_number_however_its_split_is_opened(tmp_path_factory, splits):
    splits = {split: sorted({"m", "n", *split_classes}) for split, split_classes in splits.items()}
    root = tmp_path_factory.mktemp("photos")
    write(
        root,
        [
            f"{split}/{name}/0.jpg"
            for split, split_classes in splits.items()
            for name in split_classes
        ],
    )
    names = sorted({name for split_classes in splits.values() for name in split_classes})
    for split, split_classes in splits.items():
        expected = " ".join(names), [names.index(name) for name in split_classes]
        assert classes(stoker.open(root, split=split)) == expected
        assert classes(stoker.open(root / split)) == expected
        assert classes(stoker.open(root / split / "*/*.jpg")) == expected
        if len(splits) > 1:
            assert classes(stoker.open(root / "*/*/*.jpg", split=split)) == expected


def test_class_numbers_include_the_splits_beside_the_opened_one(tmp_path, s3):
    pictures(tmp_path, "train_x/data/a train_x/data/b train_x/data/c val_x/data/c test_x/data/0")
    write(tmp_path, "train_x/data/b0/a.json train_x/data/.trash/0.jpg train_x/data/@eaDir/0.jpg")
    assert classes(stoker.open(tmp_path / "val_x")) == ("a b c", [2])
    assert classes(s3.open(s3.upload(tmp_path) + "/val_x")) == ("a b c", [2])
    assert classes(stoker.open(tmp_path / "train_x/data/[bc]/*")) == ("b c", [0, 1])


def test_a_subset_of_files_keeps_the_class_numbers_of_its_folder(tmp_path):
    write(tmp_path, "a/0.jpg b/0.jpg b/1.jpg c/0.jpg c/1.jpg")
    for part in ("*/1.jpg", ["b/0.jpg", "c/1.jpg"]):
        source = tmp_path / part if isinstance(part, str) else [tmp_path / name for name in part]
        assert classes(stoker.open(source)) == ("a b c", [1, 2])
    assert classes(stoker.open(tmp_path / "{b,c}/*")) == ("b c", [0, 0, 1, 1])


def test_given_classes_can_be_named_like_splits(tmp_path):
    pictures(tmp_path, "train test_tube")
    data = stoker.open(tmp_path, split="all", classes=["train", "test_tube"])
    assert classes(data) == ("train test_tube", [1, 0])


def test_only_renumbered_classes_are_a_correction(tmp_path):
    pictures(tmp_path, "train/a train/b train/c val/a val/c test/a test/b")

    def corrected(split, **options):
        return bool(stoker.open(tmp_path, split=split, **options)._node.source.corrections())

    assert [*map(corrected, ("train", "test", "val", "all"))] == [False, False, True, True]
    assert not corrected("val", classes=["a", "b", "c"])


# Sets of shards


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("p-1-of-1.jsonl p-1-of-2.jsonl p-2-of-2.jsonl", "set of 1 shards.*set of 2"),
        ("p.jsonl-000-of-001 p.jsonl-000-of-002", "set of 1 shards.*set of 2"),
        (f"p-00-of-01-{'a' * 16}.jsonl p-00-of-01-{'b' * 16}.jsonl", "two copies"),
        ("a.jsonl a.jsonl.gz", "two copies"),
        ("p-000-of-003.jsonl p-002-of-003.jsonl", "2 of the 3 shards.*number 1 is missing"),
        ("p_2_of_3.jsonl p_3_of_3.jsonl", "number 1 is missing"),
        ("en/p-0-of-2.jsonl en/p-1-of-2.jsonl de/p-0-of-2.jsonl", "number 1 is missing"),
        ("a.jsonl b.jsonl.crdownload", "unfinished"),
        ("part-1.jsonl part-2.jsonl part-3.csv", "part-3.csv seems to be more of the same"),
    ],
)
def test_duplicate_and_missing_shards_are_refused(tmp_path, names, message):
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open(write(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        "a-0-of-1.jsonl b-0-of-2.jsonl b-1-of-2.jsonl",
        "en/p-0-of-1.jsonl de/p-0-of-2.jsonl de/p-1-of-2.jsonl",
        "0/p-0-of-2.jsonl 1/p-1-of-2.jsonl",
        "p-1-of-2.jsonl p-2-of-2.jsonl",
        "page-1-of-9.jpg page-1-of-3.jpg",
        "week_1_of_2020.jsonl week_2_of_2020.jsonl week_1_of_2021.jsonl",
        "2020_of_50_states.jsonl",
    ],
)
def test_complete_sets_open(tmp_path, names):
    assert len(stoker.open(write(tmp_path, names))) == len(names.split())


def test_part_of_a_set_opens_by_the_pattern_that_the_error_gives(tmp_path):
    write(tmp_path, "d/train-00001-of-00009.jsonl.gz d/test-00000-of-00001.jsonl.gz")
    assert len(stoker.open(tmp_path, split="test")) == 1
    with pytest.raises(stoker.DataError) as caught:
        stoker.open(tmp_path, split="train")
    assert len(stoker.open(str(caught.value).split("the pattern ")[1].split()[0])) == 1


# Several formats in one folder


def write_tables(root, names):
    """Each file has rows in the format that its suffix names. The first is the largest."""
    for number, name in enumerate(names.split()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        rows = [{"x": n} for n in range(2 if number else 400)]
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif name.endswith(".tfrecord"):
            write_tfrecord(path, rows)
        elif name.endswith(".tar"):
            write_tar(path, {f"{row['x']}.cls": b"1" for row in rows})
        elif name.endswith(".json"):
            path.write_text(json.dumps(rows, indent=1))
        elif name.endswith(".jsonl"):
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            path.write_text("x\n" + "".join(f"{row['x']}\n" for row in rows))
    return root


@pytest.mark.parametrize(
    "names",
    [
        "b.parquet a.csv",
        "north.csv south.jsonl",
        "train/a.jsonl val/a.json",
        "train.parquet test.csv",
        "sales.2020.parquet sales.2021.csv",
        "a.tar b.tfrecord",
    ],
)
def test_data_in_two_formats_is_refused_until_one_is_named(tmp_path, names):
    first, second = names.split()
    with pytest.raises(OptionError, match=rf"{first}.*{second}.*Pass format=") as caught:
        stoker.open(write_tables(tmp_path, names))
    formats = re.findall(r"format='(\w+)'", str(caught.value))
    assert [len(stoker.open(tmp_path, format=format)) for format in formats] == [400, 2]
    with pytest.raises(OptionError, match="two formats"):
        stoker.open(tmp_path / "**/*.*")


@pytest.mark.parametrize(
    "names",
    [
        "a.parquet labels.csv class_names.json words.txt sample_submission.csv",
        "a.snappy.parquet a.csv",
        "data/all-00000-of-00001.parquet all.csv",
        "00000.tar 00000.parquet 00000_stats.json captions.csv",
        "a.tfrecord a.tfrecord.idx",
    ],
)
def test_side_files_of_tables_are_left_out_with_a_warning(tmp_path, names, caplog):
    (tmp_path / "run.json").write_text(json.dumps({"seed": 1, "mean": {"x": 0.5}}, indent=1))
    assert len(stoker.open(write_tables(tmp_path, names))) == 400
    assert "leaving out" in caplog.text


def test_a_large_file_is_data_whatever_its_name(tmp_path):
    write(tmp_path, "a.csv", b"x\n" + b"1\n" * 700_000)
    with pytest.raises(OptionError, match=r"a.csv.*notes.txt"):
        stoker.open(write(tmp_path, "notes.txt", b"1\n" * 600_000))


def test_another_format_matters_only_in_the_split_that_is_read(tmp_path):
    write_tables(tmp_path, "train.parquet test.csv stores.csv")
    assert len(stoker.open(tmp_path, split="train")) == 400
    for split in ("test", "all"):
        with pytest.raises(OptionError, match="two formats"):
            stoker.open(tmp_path, split=split)


def test_tables_beside_images_are_side_files(tmp_path):
    assert len(stoker.open(write(tmp_path, "a.jpg b.jpg boxes.jsonl people.json"))) == 2


# Leftovers, pointers and other tools


def test_leftovers_of_other_programs(tmp_path, caplog):
    write(tmp_path, "a.json ~$a.json dataset_infos.json @eaDir/a.json x_$folder$")
    assert stoker.open(tmp_path)["name"] == stoker.open(tmp_path / "*")["name"] == ["a.json"]
    assert not caplog.text


def test_hugging_face_cache_files_are_read_only_when_selected(tmp_path):
    names = ["data", f"cache-{'0f' * 8}", f"cache-{'1e' * 8}_00000_of_00001"]
    for number, name in enumerate(names):
        with pa.ipc.new_stream(tmp_path / f"{name}.arrow", pa.schema({"n": pa.int8()})) as writer:
            writer.write(pa.table({"n": pa.array([number], pa.int8())}))
    for source, rows in [("", [0]), ("*.arrow", [0]), ("cache-*", [1, 2])]:
        assert stoker.open(tmp_path / source)["n"].tolist() == rows
    assert len(stoker.open([tmp_path / f"{name}.arrow" for name in names])) == 3


@pytest.mark.parametrize("suffix", ["txt", "jsonl.gz", "jpg", "wav", "tsv"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_pointer_among_real_files(tmp_path, suffix, end):
    write(tmp_path, [f"train/{n}.{suffix}" for n in range(5)], b"x" * 130)
    write(tmp_path, [f"train/3.{suffix}"], POINTER.replace("\n", end).encode())
    with pytest.raises(stoker.DataError, match=rf"3.{suffix} is a Git LFS pointer.*git lfs pull"):
        stoker.open(tmp_path)


def test_pointers_count_with_their_real_size_and_only_in_their_split(tmp_path, s3):
    write(tmp_path, "test.jsonl odd/x.bin", POINTER.encode())
    write(tmp_path, "train.jsonl")
    write(tmp_path, "notes.txt", b"long\n" * 999)
    for root, open in ((tmp_path, stoker.open), (s3.upload(tmp_path), s3.open)):
        assert open(root, split="train")["name"] == ["train.jsonl"]
        for source, split in ((root, "test"), (f"{root}/odd", None)):
            with pytest.raises(stoker.DataError, match="LFS"):
                open(source, split=split)


def test_a_pointer_in_a_folder_with_markers(tmp_path):
    write(tmp_path, "dataset_info.json state.json", POINTER.encode())
    with pytest.raises(stoker.DataError, match="LFS"):
        stoker.open(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("index.json chunk-0-0.bin", "LitData"),
        ("zarr.json x/c/0", "Zarr"),
        ("data.mdb lock.mdb", "LMDB"),
        ("data/0.lance _versions/1.manifest", "Lance"),
    ],
)
def test_an_unsupported_dataset_is_refused_with_the_name_of_its_format(tmp_path, names, message):
    with pytest.raises(OptionError, match=f"{message}.*does not read"):
        stoker.open(write(tmp_path, names))


def test_metadata_is_not_read_in_place_of_data_in_an_unknown_format(tmp_path):
    write(write(tmp_path, "meta.jsonl"), "a.h5 b.h5", bytes(999))
    with pytest.raises(OptionError, match=r"unknown format, such as a.h5.*format='jsonl'"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, format="jsonl")) == 1


# Unknown suffixes


def test_formats_are_detected_by_their_first_bytes(tmp_path):
    table = pa.table({"x": [1]})
    pq.write_table(table, tmp_path / "parquet")
    for name, new in (("arrow.1", pa.ipc.new_stream), ("arrow.2", pa.ipc.new_file)):
        with new(tmp_path / name, table.schema) as writer:
            writer.write(table)
    write_tar(tmp_path / "webdataset.shard", {"a.txt": b""})
    (tmp_path / "images.php").write_bytes(JPEG)
    for path in tmp_path.iterdir():
        assert stoker.open(path).config()["source"]["format"] == path.stem


def test_real_files_are_detected_by_their_first_bytes(tmp_path, shared):
    for number, (name, format) in enumerate(
        {
            "tfrecord/torchdata/example.tfrecord": "tfrecord",
            "recordio/ml-io/test.pbr": "recordio",
            "audio/lhotse/stereo.sph": "audio",
            "audio/spotlight/gs-16b-1c-44100hz.m4a": "audio",
            "video/torchcodec/av1_video.mkv": "videos",
            "images/torchcodec/gradient.avif": "images",
        }.items()
    ):
        (path := tmp_path / f"{number}.odd").symlink_to(shared / name)
        assert stoker.open(path).config()["source"]["format"] == format


def test_pictures_without_a_suffix_are_rows_but_backups_are_not(tmp_path):
    write(tmp_path, "cat/a.jpg cat/a.jpg.bak cat/b dog/c dog/c.bak", JPEG)
    assert stoker.open(tmp_path)["label"].tolist() == [0, 0, 1]


def test_sounds_in_a_video_container_are_not_dropped(tmp_path):
    write(tmp_path, "yes/a.wav yes/b.wav yes/a.mp4")
    assert len(stoker.open(tmp_path)) == 2
    with pytest.raises(OptionError, match=r"c.webm seems to be more.*format='audio'"):
        stoker.open(write(tmp_path, "yes/b2.wav yes/c.webm"))


def test_per_sample_folders_do_not_affect_classes(tmp_path):
    class_folders = [
        "fit/images/a",
        "fit/images/b",
        "x/train/data/b",
        "x/val/data/b",
        "x/train/data/a",
    ]
    write(tmp_path, [f"{folder}/{n}/0.jpg" for folder in class_folders for n in range(510)], b"-")
    assert classes(stoker.open(tmp_path / "fit")) == ("a b", [0] * 510 + [1] * 510)
    assert classes(stoker.open(tmp_path / "x", split="val")) == ("a b", [1] * 510)
    assert len(stoker.open(tmp_path, split="fit/images/b")) == 510
