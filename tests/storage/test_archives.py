"""Zip archives read as the folders that they were made from."""

import gzip
import io
import pickle
import struct
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from folder_files import captioned, files_under, levels, png, segmented, write_folder, write_zip
from token_files import write_megatron

import stoker
from stoker import extend
from stoker.formats import registry
from stoker.storage.locate import locate

from support import comparable, write_shards

METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, "mixed"
CENTRAL = b"PK\x01\x02"


def patch(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
    return path


def patch_entry(path, offset, layout, value):
    """Overwrites a number in the last entry of the central directory."""
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.rindex(CENTRAL) + offset, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("method", METHODS)
def test_an_archive_gives_the_rows_of_its_folder(tmp_path, method):
    files = captioned(12) | {"a/deep/0.png": 50, "a-b/0.png": 51, "a/é.png": 52, "a/empty.txt": ""}
    expected = comparable(
        stoker.open(write_folder(tmp_path / "pets", files), include_paths=True)[:]
    )
    members = {f"pets/{name}": value for name, value in reversed(files.items())}
    members |= {"pets/a/": b"", "__MACOSX/pets/a/._00.png": b"x", ".DS_Store": b"x"}
    data = stoker.open(write_zip(tmp_path / "pets.ZIP", members, method), include_paths=True)
    assert comparable(data[:]) == comparable(pickle.loads(pickle.dumps(data))[:]) == expected


@pytest.mark.parametrize("method", METHODS)
def test_any_range_of_any_member_can_be_read(tmp_path, method):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 100, 70_000, 1_200_000, 1_100_000]
    contents = [(rng.bytes(3001) * 400)[:size] for size in sizes]
    members = {f"{n}.bin": content for n, content in enumerate(contents)}
    files = locate([str(write_zip(tmp_path / "a.zip", members, method))])
    assert [*files.read_whole(np.arange(len(sizes)))] == contents
    numbers = rng.integers(len(sizes), size=20)
    starts, stops = np.sort(rng.integers(files.sizes[numbers] + 1, size=(2, 20)), axis=0)
    stops[::3] = files.sizes[numbers[::3]]
    expected = [contents[n][a:b] for n, a, b in zip(numbers, starts, stops, strict=True)]
    assert [*files.read(numbers, starts, stops - starts)] == expected
    with files.open(5) as file:
        for start in 1_000_000, 5, 400_000, 1_099_990:
            file.seek(start)
            assert file.read(99_999) == contents[5][start : start + 99_999]


def write_tables(folder, kind):
    folder.mkdir()
    for part in range(2):
        table = pa.table({"x": range(part * 5, part * 5 + 5), "y": ["text"] * 5})
        lines = "".join(f'{{"x": {x}}}\n' for x in table["x"]).encode()
        path = folder / f"{part}.{kind}"
        if kind == "parquet":
            pq.write_table(table, path)
        elif kind == "arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
        elif kind == "npy":
            np.save(path, np.outer(table["x"], [1, 2]))
        elif kind == "bin":
            write_megatron(path, [[[x, x]] for x in table["x"].to_pylist()])
        elif kind == "csv":
            path.write_text("x,y\n" + "".join(f"{x},a\n" for x in table["x"]))
        else:
            path.write_bytes(gzip.compress(lines) if kind.endswith("gz") else lines)


@pytest.mark.parametrize(
    "kind", ["csv", "jsonl", "jsonl.gz", "parquet", "arrow", "npy", "bin", "tar"]
)
def test_an_archive_of_tables(tmp_path, kind):
    folder = tmp_path / "data"
    write_shards(folder, 4) if kind == "tar" else write_tables(folder, kind)
    expected = comparable(stoker.open(folder)[:])
    for method in METHODS:
        data = stoker.open(write_zip(tmp_path / f"{method}.zip", files_under(folder), method))
        assert comparable(data[:]) == comparable(pickle.loads(pickle.dumps(data))[:]) == expected


def test_a_path_can_run_through_an_archive(tmp_path):
    files = {"a/0.png": 0, "a/1.png": 1, "a/b/2.png": 2, "c/3.png": 3, "t.csv": "x,y\n1,2\n"}
    path = write_zip(tmp_path / "all.zip", files)
    cases = {"a": [0, 1, 2], "a/*.png": [0, 1], "**/[23].png": [2, 3], "{c/3,a/0}.png": [3, 0]}
    for pattern, expected in cases.items():
        assert levels(stoker.open(path / pattern)["image"]) == expected
    assert stoker.open(path / "t.csv")["y"].tolist() == [2]
    with pytest.raises(FileNotFoundError, match=r"No file matches .*all\.zip/d.*such as"):
        stoker.open(path / "d")
    assert len(stoker.open(write_folder(tmp_path / "folder.zip", {"a/0.png": 0}) / "a")) == 1


def test_a_manifest_names_files_in_an_archive(tmp_path):
    files = {"images/0.png": 0, "images/1.png": 1, "train.csv": "id,n\n1,5\n0,6\n"}
    path, template = write_zip(tmp_path / "a.zip", files), {"image": "images/{id}.png"}
    write_folder(tmp_path, {"train.csv": files["train.csv"]})
    for data in (
        stoker.open(path, files=template),
        stoker.open(path / "train.csv", files=template),
        stoker.open(tmp_path / "train.csv", files=template, media_root=path),
    ):
        assert levels(data["image"]) == [1, 0]


def test_several_archives(tmp_path):
    def folder(name, archives):
        for archive, files in archives.items():
            write_zip(tmp_path / name / f"{archive}.zip", files)
        return write_folder(tmp_path / name, {"README.md": "About"})

    parts = folder("parts", {"p-1": {"dog/0.png": 0}, "p-2": {"cat/0.png": 1, "dog/1.png": 2}})
    assert stoker.open(parts)["label"].tolist() == [1, 0, 1]
    assert levels(stoker.open([parts / "p-2.zip", parts / "p-1.zip"])["image"]) == [1, 2, 0]
    assert levels(stoker.open(parts / "*.zip/dog/*.png")["image"]) == [0, 2]
    classes = folder("classes", {"cat": {"0.png": 0}, "dog": {"dog/0.png": 1}})
    assert stoker.open(classes / "*.zip").features["label"].names == ("cat", "dog")
    splits = folder("splits", {"train": {"a/0.png": 0, "b/0.png": 1}, "val": {"val/b/0.png": 2}})
    assert stoker.open(splits, split="val")["label"].tolist() == [1]
    roles = folder("roles", {"images": {"0.png": 0}, "masks": {"masks/0.png": png(7, "L")}})
    assert levels(stoker.open(roles)["mask"]) == [7]


def test_an_archive_beside_other_data_is_left_out(tmp_path):
    write_zip(write_folder(tmp_path / "a", captioned(4)) / "pets.zip", captioned(4))
    assert len(stoker.open(tmp_path / "a")) == 4
    for name in "train", "test":
        write_zip(tmp_path / "b" / f"{name}.zip", captioned(4))
    with pytest.raises(ValueError, match="media_root= with the archive"):
        stoker.open(write_folder(tmp_path / "b", {"train.csv": "id\n1\n"}))


def test_a_nested_archive_is_refused(tmp_path):
    inner = write_zip(tmp_path / "inner.zip", {"0.png": 0}).read_bytes()
    with pytest.raises(ValueError, match=r"a\.zip/inner\.zip is a nested archive"):
        stoker.open(write_zip(tmp_path / "a.zip", {"inner.zip": inner}))


def test_a_registered_format_for_zip_files_gets_the_archives(tmp_path, monkeypatch):
    class Sizes(extend.Source):
        features = {"size": stoker.Value("int64")}  # noqa: RUF012

        def __init__(self, files):
            self.files = files

        def __len__(self):
            return len(self.files)

        def read(self, rows, fields, reading):
            return {"size": self.files.sizes[rows]}

    monkeypatch.setattr(registry, "FORMATS", dict(registry.FORMATS))
    extend.register_format("sizes", Sizes, suffixes=["zip"])
    path = write_zip(tmp_path / "a.zip", captioned(4))
    assert stoker.open(path)["size"].tolist() == [path.stat().st_size]


def test_zip64_streaming_writers_prefixes_and_comments(tmp_path, monkeypatch):
    class Pipe(io.BytesIO):
        def seek(self, *arguments):
            raise OSError

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = b"PK\x05\x06" + b"\xff" * 30
        for level in range(3):
            with archive.open(f"{level}.png", "w", force_zip64=True) as member:
                member.write(png(level))
    assert b"PK\x06\x06" in pipe.getvalue() and b"PK\x07\x08" in pipe.getvalue()
    write_folder(tmp_path, {"a.zip": b"#!/bin/sh\n" + pipe.getvalue()})
    assert levels(stoker.open(tmp_path / "a.zip")["image"]) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_names_as_other_writers_store_them(tmp_path):
    names = ["a\\0.png", "/a/1.png", "../../a/./2.png", "a/cafX.png", "a/naYYve.png", "a/0.png"]
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for level, name in enumerate(names):
            archive.writestr(name, png(level))
        info, text = zipfile.ZipInfo("b/__.png"), "b/猫.png".encode()
        info.extra = struct.pack("<HHBI", 0x7075, len(text) + 5, 1, zlib.crc32(b"b/__.png")) + text
        archive.writestr(info, png(6))
    patch(patch(path, b"cafX", "café".encode("cp437")), b"naYY", "naï".encode())
    data = stoker.open(path, include_paths=True)
    assert data["path"] == [
        f"{name}.png" for name in ("a/0", "a/1", "a/2", "a/café", "a/naïve", "b/猫")
    ]
    assert levels(data["image"]) == [5, 1, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: patch_entry(path, 8, "<H", 1), r'"1\.png" is encrypted'),
        (lambda path: patch_entry(path, 10, "<H", 9), "compressed with Deflate64"),
        (lambda path: patch_entry(path, 24, "<I", 1 << 30), "impossible size"),
        (lambda path: patch_entry(path, 42, "<I", 0), "overlaps"),
        (lambda path: patch(path, CENTRAL, b"PK\0\0"), "invalid entry"),
        (lambda path: patch(path, b"PK\x05\x06\0", b"PK\x05\x06\1"), "split zip"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "its end is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    ],
)
def test_archives_that_cannot_be_read_are_refused(tmp_path, damage, message):
    damage(path := write_zip(tmp_path / "a.zip", {"0.png": 0, "1.png": 1}))
    with pytest.raises(stoker.DataError, match=rf"a\.zip.*{message}"):
        stoker.open(path)


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(("offset", "value"), [(16, 1), (42, None)])
def test_a_damaged_member_is_one_bad_sample(tmp_path, method, offset, value):
    path = write_zip(
        tmp_path / "a.zip", {f"{n}.png": png(n) + bytes(200) for n in range(40)}, method
    )
    if value is None:
        data = path.read_bytes()
        at = data.rindex(b"PK\x03\x04")
        path.write_bytes(data[:at] + b"XX" + data[at + 2 :])
    else:
        patch_entry(path, offset, "<I", value)
    data = stoker.open(path)
    with pytest.raises(stoker.DataError, match=r"a\.zip/39\.png.*damaged"):
        data[:]
    batches = stoker.Loader(data, 16, on_error="skip")
    assert sorted(level for batch in batches for level in levels(batch["image"])) == [*range(39)]


def test_a_damaged_table_is_refused(tmp_path):
    path = patch_entry(
        write_zip(tmp_path / "a.zip", {"t.csv": "x,y\n" + "1,2\n" * 99}), 16, "<I", 1
    )
    with pytest.raises(stoker.DataError, match=r"t\.csv.*damaged"):
        stoker.open(path)


def test_a_bomb_is_not_expanded_in_memory(tmp_path):
    path = write_zip(
        tmp_path / "a.zip", {"0.png": 0, "1.png": np.random.default_rng(0).bytes(1 << 20)}
    )
    data = stoker.open(patch_entry(path, 24, "<I", 1 << 29))
    with pytest.raises(stoker.DataError, match="more than 100 times its size"):
        data[1]
    assert levels([data[0]["image"]]) == [0]


def test_a_changed_archive_is_noticed(tmp_path):
    data = stoker.open(path := write_zip(tmp_path / "a.zip", {"0.png": 0}))
    state = stoker.Loader(data, 1).state_dict()
    write_zip(path, {"0.png": 200})
    with pytest.raises(stoker.StorageError, match="has changed"):
        data[0]
    assert levels(stoker.open(path)["image"]) == [200]
    with pytest.raises(stoker.StateError):
        stoker.Loader(stoker.open(path), 1).load_state_dict(state)


def test_archives_and_folders_in_object_storage(s3, tmp_path):
    write_tables(tmp_path / "tables", "parquet")
    files = segmented(6) | {f"images/0{n}.txt": str(n) for n in range(4)}
    write_folder(tmp_path / "plain", files)
    write_zip(tmp_path / "a.zip", files, "mixed")
    write_zip(tmp_path / "b.zip", files_under(tmp_path / "tables") | {"t.csv": "x\n1\n"}, "mixed")
    url = s3.upload(tmp_path).rstrip("/")
    for name in "plain", "b.zip/*.parquet", "b.zip/t.csv":
        remote, local = s3.open(f"{url}/{name}"), stoker.open(tmp_path / name)
        assert comparable(remote[:]) == comparable(local[:])
    remote, local = (
        stoker.Loader(data, 4, shuffle=True)
        for data in (s3.open(f"{url}/a.zip"), stoker.open(tmp_path / "a.zip"))
    )
    assert [*map(comparable, remote)] == [*map(comparable, local)]
    assert remote.state_dict() == local.state_dict()
