import gzip
import io
import json
import os
import pickle
import tarfile

import cbor2
import msgpack
import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import stoker

from support import comparable, picture, write_shards, write_tar


@pytest.fixture
def open_members(tmp_path):
    return lambda members, **options: stoker.open(write_tar(tmp_path / "x.tar", members), **options)


def raw_rows(data):
    data = data.decode({name: stoker.Raw() for name in data.features if name != "__key__"})
    return [{name: value for name, value in row.items() if value is not None} for row in data]


def webdataset_rows(path, *decoders):
    dataset = wds.WebDataset(str(path), shardshuffle=False, empty_check=False)
    rows = dataset.decode(*filter(None, decoders)) if decoders else dataset
    return [
        {k: v for k, v in row.items() if k not in ("__url__", "__local_path__")} for row in rows
    ]


def test_the_key_ends_at_the_first_dot_of_the_last_component(open_members):
    data = open_members({"v2.0/a.left.PNG": picture(format="PNG"), "v2.0/a.json": b"[1]"})
    assert len(data) == 1 and list(data.features) == ["__key__", "left.png", "json"]
    assert (data[0]["__key__"], data[0]["left.png"].shape, data[0]["json"]) == (
        "v2.0/a",
        (32, 48, 3),
        [1],
    )


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize(
    ("suffix", "mode"), [("tar", "w"), ("TGZ", "w:gz"), ("tar.bz2", "w:bz2"), ("tar.xz", "w:xz")]
)
def test_every_dialect_gives_the_same_samples(tmp_path, format, suffix, mode):
    keys = ["a", "d" * 120 + "/" + "n" * 90, "größe/猫", "caf\udce9"]
    path = write_tar(tmp_path / f"x.{suffix}", {f"{key}.txt": b"hi" for key in keys}, format, mode)
    assert stoker.open(path)[:] == {"__key__": keys, "txt": ["hi"] * 4}


NAMES = st.tuples(
    st.sampled_from(["a", "b", "d.e/a", "./c", "x" * 130]), st.sampled_from(["p", "q.r", "s"])
)


@given(st.dictionaries(NAMES, st.sampled_from([0, 1, 511, 512, 513, 5000, 70_000])))
def test_members_are_grouped_in_any_order(tmp_path_factory, members):
    expected = {}
    for (key, field), size in members.items():
        expected.setdefault(key, {"__key__": key})[field] = os.urandom(size)
    contents = {f"{key}.{field}": expected[key][field] for key, field in members}
    path = write_tar(tmp_path_factory.mktemp("tar") / "x.tar", contents)
    assert raw_rows(stoker.open(path)) == list(expected.values())


def test_a_member_name_may_repeat_across_shards_but_not_within_one(tmp_path, open_members):
    for shard in "ab":
        write_tar(tmp_path / f"{shard}.tar", {"x.jpg": picture()})
    assert stoker.open(tmp_path / "{a,b}.tar")["__key__"] == ["x", "x"]
    with pytest.raises(stoker.DataError, match=r"x.tar: member 'x.jpg' occurs twice"):
        open_members([("x.jpg", b""), ("y.jpg", b""), ("x.jpg", b"")])


def test_a_field_that_some_samples_lack_is_none(open_members):
    data = open_members({"a.cls": b"7", "a.jpg": picture(), "b.txt": b"hi", "c.cls": b" 8\r\n"})
    assert data["cls"] == [7, None, 8] and data["txt"] == [None, "hi", None]
    assert [image is None for image in data["jpg"]] == [False, True, True]
    assert data[[0, 2]]["cls"].tolist() == [7, 8] and data[1]["jpg"] is None


def test_merge_reads_several_extensions_as_one_field(open_members):
    kinds = {"a.jpg": "JPEG", "b.JPEG": "JPEG", "c.png": "PNG", "d.webp": "WEBP"}
    members = {name: picture(format=kind) for name, kind in kinds.items()} | {"a.png": b"second"}
    data = open_members(members, merge={"image": ["jpg", "jpeg", "png", "webp", "gif"]})
    assert list(data.features) == ["__key__", "image"] and data["image"].shape == (4, 32, 48, 3)
    with pytest.raises(KeyError, match="Did you mean 'webp'"):
        open_members(members, merge={"image": "webb"})


def to_bytes(save, *values, **named):
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def test_default_decoders_agree_with_webdataset(open_members, tmp_path):
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    document = {"a": [1, 2.5, None]}
    members = {
        "k.transcript": "é".encode(),
        "k.id": b"-12",
        "k.jsn": json.dumps(document).encode(),
        "k.npy": to_bytes(np.save, np.asfortranarray(array)),
        "k.npz": to_bytes(np.savez_compressed, x=array),
        "k.mp": msgpack.packb(document),
        "k.ten": bytes(wds.tenbin.encode_buffer([array, array.astype("f4")])),
        "k.json.gz": gzip.compress(b"[3]"),
        "k.pkl": pickle.dumps(document),
        "k.pth": to_bytes(lambda file: torch.save(torch.ones(2), file)),
        "k.other": b"\xff",
    }
    (expected,) = webdataset_rows(write_tar(tmp_path / "y.tar", members), None)
    row = open_members(members, allow_pickle=True)[0]
    assert comparable(row | {"id": int(row["id"])}) == comparable(expected)
    assert open_members({"k.cbor": cbor2.dumps(document)})["cbor"] == [document]


def test_pickles_load_only_on_request(open_members):
    objects = to_bytes(np.save, np.array([{}], object))
    data = open_members({"k.pkl": pickle.dumps(1), "k.pth": b"x", "k.npy": objects})
    assert (data["pkl"], data["pth"]) == ([pickle.dumps(1)], [b"x"])
    with pytest.raises(stoker.DataError, match="field 'npy'"):
        data[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cls", b"cat"),
        ("txt", b"\xff"),
        ("json", b"{"),
        ("json", b"[" * 100_000),
        (
            "npy",
            to_bytes(np.save, np.zeros(3)).replace(
                b"(3,), }" + b" " * 14, b"(999999999999999,), }"
            ),
        ),
        ("npy", to_bytes(np.save, np.zeros(300))[:200]),
        ("npz", b"PK"),
        ("ten", b"~TenBin~" + b"\xff" * 8),
        ("txt.gz", gzip.compress(b"hello")[:-4]),
        ("jpg", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_a_damaged_member(open_members, name, content):
    with pytest.raises(stoker.DataError, match=rf"x.tar, key 'k', field '{name}': \S"):
        open_members({f"k.{name}": content})[0]


def test_truncation_anywhere_before_the_end_marker_is_an_error(tmp_path):
    members = {"a.txt": b"1" * 600, "n" * 120 + ".txt": b"2" * 512}
    intact = write_tar(tmp_path / "whole.tar", members).read_bytes()
    end = len(intact.rstrip(b"\0"))
    for size in [*range(0, end + 1, 256), end - 1, end + 100]:
        (path := tmp_path / f"{size}.tar").write_bytes(intact[:size])
        with pytest.raises(stoker.DataError, match=f"{size}.tar: "):
            stoker.open(path)
    with pytest.raises(stoker.DataError, match=r"inside member 'a.txt'"):
        stoker.open(tmp_path / "768.tar", allow_missing_end=True)
    with pytest.raises(stoker.DataError, match=r"after member 'a.txt'.*allow_missing_end"):
        stoker.open(tmp_path / "1536.tar")
    assert stoker.open(tmp_path / "1536.tar", allow_missing_end=True)["__key__"] == ["a"]


def test_damaged_and_mislabelled_archives(tmp_path):
    intact = write_tar(tmp_path / "x.tar", {"a.txt": b"1", "b.txt": b"2"}).read_bytes()
    cases = {
        "flip.tar": (intact[:1030] + b"?" + intact[1031:], "byte 1024, after member 'a.txt'"),
        "zipped.tar": (gzip.compress(intact), "compression="),
        "cut.tgz": (gzip.compress(intact)[:-20], "not a whole gzip file"),
    }
    for name, (content, message) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(stoker.DataError, match=f"{name}.*{message}"):
            stoker.open(tmp_path / name)
    assert len(stoker.open(tmp_path / "zipped.tar", compression="gzip")) == 2


def test_concatenated_archives_and_links_are_read_and_skipped_members_are_logged(tmp_path, caplog):
    path = write_tar(tmp_path / "x.tar", {"a.txt": b"1", "README": b"", "d/._a.txt": b""})
    with tarfile.open(path, "a") as tar:
        for name, kind in (
            ("b.txt", tarfile.LNKTYPE),
            ("c.txt", tarfile.SYMTYPE),
            ("d.e", tarfile.DIRTYPE),
        ):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, "a.txt"
            tar.addfile(info)
    path.write_bytes(
        path.read_bytes() + write_tar(tmp_path / "y.tar", {"z.txt": b"2"}).read_bytes()
    )
    assert stoker.open(path)[:] == {"__key__": ["a", "b", "c", "z"], "txt": [*"1112"]}
    assert "Left out 1 tar member" in caplog.text and "'README'" in caplog.text


def test_dots_in_keys_can_exceed_the_field_limit(open_members):
    with pytest.raises(stoker.DataError, match="keep dots out of the keys"):
        open_members({f"img.{number}.txt": b"" for number in range(4097)})


def test_a_shard_that_changes_is_an_error_until_it_is_opened_again(tmp_path):
    data = stoker.open(write_shards(tmp_path))
    write_tar(tmp_path / "train-001.tar", {"new.cls": b"5"})
    assert data[0]["cls"] == 0
    with pytest.raises(stoker.StorageError, match=r"train-001.tar has changed.*key '00012'"):
        data[10:14]
    assert stoker.open(tmp_path)["cls"].tolist() == [*range(12), 5]


def test_real_shards_agree_with_webdataset(shared):
    paths = sorted((shared / "webdataset").glob("*/*"))
    assert len(paths) == 6
    for path in paths:
        assert raw_rows(stoker.open(path)) == webdataset_rows(path)
        for ours, expected in zip(
            stoker.open(path, image_decode="rgb8"), webdataset_rows(path, "rgb8"), strict=True
        ):
            assert all(np.array_equal(ours[name], value) for name, value in expected.items())


def with_links(path, members, links):
    """Writes a tar of `links`, each a name, a target and a type, followed by `members`."""
    with tarfile.open(path, "w") as tar:
        for name, target, kind in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    path.write_bytes(path.read_bytes() + write_tar(path.with_name("rest"), members).read_bytes())
    return path


def test_symbolic_links_read_as_tarfile_reads_them(tmp_path):
    targets = {"v/a.txt": "../w/./c.txt", "v/b.txt": "a.txt"}
    links = [(name, target, tarfile.SYMTYPE) for name, target in targets.items()]
    path = with_links(tmp_path / "x.tar", {"w/c.txt": b"far", "w/d.txt": b"near"}, links)
    with tarfile.open(path, ignore_zeros=True) as tar:
        expected = [tar.extractfile(member).read().decode() for member in tar.getmembers()]
    assert stoker.open(path)["txt"] == expected == ["far", "far", "far", "near"]


@pytest.mark.parametrize("target", ["/b.txt", "../b.txt", "gone.txt", "a.txt"])
@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_whose_target_is_not_in_the_shard_is_refused(tmp_path, target, kind):
    path = with_links(tmp_path / "x.tar", {"b.txt": b""}, [("a.txt", target, kind)])
    with pytest.raises(stoker.DataError, match=r"'a.txt' is a link.*--dereference"):
        stoker.open(path)


DOTTED_KEYS = {
    "numbered": [f"{animal}.{n}" for animal in ("cat", "dog") for n in range(20)],
    "hashes": [f"img{n}_jpg.rf.{n * 7919:x}0" for n in range(5)],
    "one title": ["harbour", "St. Ives", "kite"],
    "names": [f"ann{n}.{letter}ay" for n, letter in enumerate("bdfghjkl")],
    "times": [f"17000{n:03}.{n * 7 % 20}" for n in range(60)],
}


@pytest.mark.parametrize("kind", DOTTED_KEYS)
def test_dots_in_keys_are_refused_unless_naming_is_passed(open_members, kind):
    keys = DOTTED_KEYS[kind]
    members = {}
    for key in keys:
        members |= {f"{key}.txt": key.encode(), f"{key}.json.gz": gzip.compress(b"1")}
    with pytest.raises(stoker.DataError, match=r"x.tar: .*dots in their keys.*last_dot"):
        open_members(members)
    expected = {"__key__": keys, "txt": keys, "json.gz": [1] * len(keys)}
    assert open_members(members, naming="last_dot")[:] == expected
    assert len(open_members(members, naming="webdataset")) == len(
        {key.split(".")[0] for key in keys}
    )


def test_dotted_fields_that_are_roles_or_frames_open(open_members):
    frames = {f"c{c}.{n:03}.txt": b"" for c in range(6) for n in range(10 + c)}
    labelled = {f"c0.{n}.txt": b"" for n in range(40)} | {"c0.cls": b"1"}
    rare = {"a.txt": b"", "b.txt": b"", "b.mask2.txt": b"", "c.json.gz": b"", "d.left.txt": b""}
    assert [len(open_members(members)) for members in (frames, labelled, rare)] == [6, 1, 4]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "TGZ"])
def test_a_tar_of_tars_is_refused(open_members, suffix):
    members = {f"n{n}.{suffix}": b"" for n in range(3)} | {"README.txt": b""}
    with pytest.raises(stoker.DataError, match=r"holds other tars.*Extract"):
        open_members(members)
    assert len(open_members(members, naming="webdataset")) == 4
    assert len(open_members({f"paper.{suffix}": b"", "paper.json": b"1"})) == 1


@pytest.mark.parametrize("name", ["photo{}", "__all__/{}.txt"])
def test_a_shard_of_members_that_belong_to_no_sample_is_refused(open_members, name):
    with pytest.raises(stoker.DataError, match="most members belong to no sample"):
        open_members({name.format(n): b"" for n in range(4)} | {"notes.txt": b""})
