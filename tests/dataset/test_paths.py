"""Columns of paths, in every table format and at any depth."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import records
from arrow_tables import write_arrow
from hypothesis import given
from hypothesis import strategies as st
from pictures import jpeg
from recordings import sound_file, video_file

import stoker
from stoker import _native

from support import comparable, picture

CROP = stoker.Image(size=16, crop="random", flip=0.5)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(path, rows):
    return put(path, "".join(json.dumps(row) + "\n" for row in rows))


def shade(level, size=(8, 6)):
    PIL.Image.new("L", size, level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def levels(value):
    """Replaces each picture with the level of its first pixel."""
    if isinstance(value, dict):
        return {name: levels(item) for name, item in value.items()}
    if isinstance(value, list) or getattr(value, "ndim", 0) > 3:
        return [levels(item) for item in value]
    return int(value[0, 0, 0]) if isinstance(value, np.ndarray) else value


@pytest.fixture
def shades(tmp_path):
    """A folder in which images/N.png has the level N."""
    for level in range(6):
        put(tmp_path / "data" / "images" / f"{level}.png", shade(level))
    return tmp_path / "data"


def open_table(format, folder, paths):
    table = pa.table({"path": paths, "label": range(len(paths))})
    rows, path, options = table.to_pylist(), folder / f"table.{format}", {}
    match format:
        case "csv":
            put(path, "path,label\n" + "".join(f"{p},{n}\n" for n, p in enumerate(paths)))
        case "list":
            put(path, "".join(f"{p} {n}\r\n" for n, p in enumerate(paths)))
            options = {"format": "list"}
        case "json":
            put(path, json.dumps(rows))
        case "jsonl":
            jsonl(path, rows)
        case "parquet":
            pq.write_table(table, path)
        case "arrow":
            write_arrow(path, table)
        case "tfrecord":
            examples = ({"path": [p.encode()], "label": [n]} for n, p in enumerate(paths))
            records.write_tfrecord(path, map(records.example, examples))
        case "memory":
            return stoker.open(table, media_root=folder)
    return stoker.open(path, **options).select_columns(["path", "label"])


@pytest.mark.parametrize(
    "format", ["csv", "list", "json", "jsonl", "parquet", "arrow", "tfrecord", "memory"]
)
def test_paths_give_the_batches_of_the_files_themselves(format, tmp_path):
    files = [picture(seed) for seed in range(7)]
    paths = [f"air drumming/{number}.jpg" for number in range(7)]
    for path, file in zip(paths, files, strict=True):
        put(tmp_path / path, file)
    data = open_table(format, tmp_path, paths)
    embedded = stoker.open({"path": files, "label": range(7)})
    expected = comparable([*stoker.Loader(embedded.decode(path=CROP), 3, shuffle=True)])
    data = pickle.loads(pickle.dumps(data.decode(path=CROP)))
    assert comparable([*stoker.Loader(data, 3, shuffle=True)]) == expected
    assert data.decode(path=stoker.Text())["path"] == paths

    (tmp_path / paths[2]).unlink()
    with pytest.raises(stoker.DataError, match=r"\d\)?, field 'path': .*air drumming/2\.jpg"):
        data[:]
    (batch,) = stoker.Loader(data, 7, on_error="skip")
    assert batch["label"].tolist() == [0, 1, 3, 4, 5, 6]


def test_every_kind_of_media(tmp_path):
    files = {"image": picture(), "views": picture(), "audio": sound_file(), "video": video_file()}
    files |= {"mask": shade(3, (48, 32)), "part": sound_file()}
    for name, file in files.items():
        put(tmp_path / name, file)
    features = {
        "image": CROP,
        "views": stoker.Views([CROP, CROP]),
        "audio": stoker.Audio(8000),
        "part": stoker.Audio(start="offset", duration=0.5),
        "video": stoker.Video(),
        "mask": stoker.Mask(follow="image"),
    }
    table = jsonl(tmp_path / "a.jsonl", [{name: name for name in files} | {"offset": 1.5}])
    embedded = stoker.open([files | {"offset": 1.5}]).decode(features)
    data = stoker.open(table).decode(features)
    assert comparable(next(iter(stoker.Loader(data, 1)))) == comparable(
        next(iter(stoker.Loader(embedded, 1)))
    )


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_lists_dicts_and_nulls(suffix, shades):
    one, two, three = (f"images/{level}.png" for level in (1, 2, 3))
    rows = [
        {"one": one, "many": [two, None, three], "turns": [{"text": one, "image": two}]},
        {"one": None, "many": None, "turns": [{"text": "a", "image": None}]},
        {"one": three, "many": [], "turns": []},
        {"one": one, "many": [one], "turns": [{"text": "b", "image": "lost.png"}]},
    ]
    path = jsonl(shades / f"a.{suffix}", rows)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    image = stoker.Image()
    data = stoker.open(path).decode(one=image, many=image, turns={"image": image})
    assert levels(data[0]) == {"one": 1, "many": [2, None, 3], "turns": [{"text": one, "image": 2}]}
    assert levels(data[1]) == {"one": None, "many": None, "turns": [{"text": "a", "image": None}]}
    assert levels(data[:3]["one"]) == [1, None, 3]
    with pytest.raises(stoker.DataError, match=r"'turns': in item 0: in 'image': .*lost\.png"):
        data[3]


def test_llava_with_one_picture_several_or_none(shades):
    chat = [{"from": "human", "value": "<image>\nWhat is it?"}]
    rows = [
        {"id": "007", "image": "1.png", "conversations": chat},
        {"id": 8, "conversations": chat},
        {"id": 9, "image": ["2.png", "3.png"], "conversations": chat},
    ]
    data = stoker.open(put(shades / "a.json", json.dumps(rows)), media_root=shades / "images")
    as_lists = data.decode(image=stoker.Sequence(stoker.Image()))
    assert levels(as_lists["image"]) == [[1], None, [2, 3]]
    assert levels(data.decode(image=stoker.Image())[:2]["image"]) == [1, None]
    with pytest.raises(stoker.DataError, match=r"is not a path.*stoker\.Sequence"):
        data.decode(image=stoker.Image())[2]


def test_a_feature_of_the_user_can_ask_for_files(shades):
    class Size(stoker.extend.Feature):
        reads_files = True

        def decode(self, column, context):
            return column.lengths

    data = stoker.open({"x": ["images/1.png"]}, media_root=shades)
    assert data.decode(x=Size())[0]["x"] == len(shade(1))


def test_text_that_is_a_file_is_not_a_path(shades):
    data = stoker.open(
        jsonl(shades / "a.jsonl", [{"x": "P2\n1 1\n255\n9\n"}, {"x": "images/4.png"}])
    )
    assert levels(data.decode(x=stoker.Image())["x"]) == [9, 4]


def test_views_blends_and_maps_keep_each_tables_folder(tmp_path):
    for level, name in enumerate("ab"):
        put(tmp_path / name / "x.png", shade(level))
        put(tmp_path / name / "t.csv", "path,n\n" + f"x.png,{level}\n" * 3)
    image = stoker.Image()
    both = stoker.open(tmp_path / "*" / "t.csv")
    blended = stoker.blend([stoker.open(tmp_path / name / "t.csv") for name in "ab"])
    for data in (both, blended, both.select([5, 0, 3]), both.filter(lambda row: row["n"] == 1)):
        numbers = data["n"].tolist()
        assert levels(data.rename_columns({"path": "x"}).decode(x=image)["x"]) == numbers
        mapped = data.map(lambda row: {"x": row["path"], "all": [row["path"], None]})
        mapped = mapped.decode(x=image, all=stoker.Sequence(image))
        assert levels(mapped["x"]) == numbers
        assert levels(mapped["all"]) == [[number, None] for number in numbers]
        batched = data.map(lambda batch: {"x": np.array(batch["path"])}, batched=True)
        assert levels(batched.decode(x=image)["x"]) == numbers
    with pytest.raises(stoker.DataError, match=r"a/t\.csv, line 2.*outside.*media_root="):
        both.map(lambda row: {"x": "../b/x.png"}).decode(x=image)[0]


def test_a_mapped_path_of_a_join_is_confined_to_its_tables(shades, tmp_path):
    put(tmp_path / "7.png", shade(7))
    table = put(shades / "a.csv", f"n,x\n0,images/1.png\n1,{tmp_path}/7.png\n")
    for left in ({"n": [0, 1]}, put(tmp_path / "left" / "a.csv", "n,y\n0,0\n1,0\n")):
        data = stoker.open(left).join(stoker.open(table), on="n").map(lambda row: row)
        (batch,) = stoker.Loader(data.decode(x=stoker.Image()), 2, on_error="skip")
        assert levels(batch["x"]) == [1]


def test_a_mask_whose_path_comes_from_map_or_is_bytes(shades):
    data = stoker.open(put(shades / "a.csv", "n,m\n2,3\n"))
    data = data.map(lambda row: {name: shades / f"images/{row[name]}.png" for name in "nm"})
    row = data.decode(n=stoker.Image(), m=stoker.Mask(follow="n"))[0]
    assert (levels(row["n"]), row["m"].tolist()) == (2, [[3] * 8] * 6)
    data = stoker.open({"n": [shade(2)], "m": [b"images/3.png"]}, media_root=shades)
    assert data.decode(n=stoker.Image(), m=stoker.Mask(follow="n"))[0]["m"].max() == 3


def read(folder, path, **options):
    """Returns the level of the picture at a path, or the error's message."""
    table = jsonl(folder / "t.jsonl", [{"x": path}])
    try:
        return levels(stoker.open(table, **options).decode(x=stoker.Image())[0]["x"])
    except stoker.DataError as error:
        return str(error)


def test_paths_as_people_write_them(shades, tmp_path):
    (tmp_path / "alias").symlink_to(shades)
    (shades / "linked").symlink_to(shades / "images")
    put(shades / "back\\slash.png", shade(1))
    put(shades / "é 100%#?.png", shade(1))
    for path in [
        *(
            "./images/1.png",
            "images//1.png",
            "images\\1.png",
            ".\\images\\1.png",
            " images/1.png\n",
        ),
        *("images/../images/1.png", "../data/images/1.png", "back\\slash.png", "é 100%#?.png"),
        *(f"{shades}/images/1.png", f"file://{shades}/images/1.png", "linked/1.png"),
        *(f"{tmp_path}/alias/images/1.png", f"{tmp_path}/alias/linked/1.png"),
    ]:
        assert read(shades, path) == 1, path
    assert read(tmp_path / "alias", f"{shades}/images/1.png") == 1


def test_a_name_that_is_not_utf_8(shades):
    put(shades / os.fsdecode(b"caf\xe9.png"), shade(5))
    table = put(shades / "a.txt", b"caf\xe9.png 0\nth\xe9.png 1\n")
    data = stoker.open(table, format="list").decode(path=stoker.Image())
    assert levels(data[0]["path"]) == 5
    with pytest.raises(stoker.DataError, match=r"line 2.*th\\+xe9\.png"):
        data[1]


def test_a_mapped_path_that_joined_tables_disagree_on(tmp_path):
    for name, level in ("a", 1), ("b", 2):
        put(tmp_path / name / "both.png", shade(level))
        put(tmp_path / name / f"{name}.png", shade(level))
        paths = [f"{name}.png", "both.png"]
        jsonl(tmp_path / name / "t.jsonl", [{"k": k, name: path} for k, path in enumerate(paths)])
    joined = stoker.open(tmp_path / "a/t.jsonl").join(stoker.open(tmp_path / "b/t.jsonl"), on="k")
    images = {"a": stoker.Image(), "b": stoker.Image()}
    assert levels(joined.decode(**images).map(dict)[1]) == {"k": 1, "a": 1, "b": 2}
    assert levels(joined.map(dict).decode(**images)[0]) == {"k": 0, "a": 1, "b": 2}
    with pytest.raises(stoker.DataError, match=r"both\.png.*different files.*before map"):
        joined.map(dict).decode(**images)[1]


def test_paths_outside_the_folder_need_media_root(shades, tmp_path, monkeypatch):
    secret = put(tmp_path / "data-private" / "7.png", shade(7))
    (shades / "linked").symlink_to(secret.parent / "inner")
    (secret.parent / "inner").mkdir()
    relative = "../data-private/7.png"
    for path in [str(secret), f"file://{secret}", relative, relative.replace("/", "\\")]:
        assert "lies outside" in read(shades, path)
        assert "media_root=" in read(shades, path)
        assert read(shades, path, media_root=secret.parent) == 7
        assert read(shades, path, media_root="/") == 7
    assert "names no file" in read(shades, "linked/../7.png")
    message = read(shades, "http://me:word@127.0.0.1:1/7.png?sig=sesame", media_root="/")
    assert "'http://127.0.0.1:1/7.png' lies outside" in message
    assert "names no file" in read(shades, "images")
    monkeypatch.chdir(tmp_path)
    assert 'media_root="."' in read(shades, "data/images/1.png")
    assert "is empty" in read(shades, "")


def test_media_root_comes_first_and_can_replace_old_folders(shades, tmp_path):
    other = put(tmp_path / "other" / "images" / "1.png", shade(9)).parents[1]
    assert [read(shades, f"images/{n}.png", media_root=other) for n in (1, 2)] == [9, 2]
    assert read(shades, "1.png", media_root=[other, shades / "images"]) == 1
    moved = {"/old": shades, "/old/new": other, "D:\\sets": other}
    paths = ["/old/images/1.png", "/old/new/images/1.png", "D:\\sets\\images\\1.png"]
    assert [read(shades, path, media_root=moved) for path in paths] == [1, 9, 9]
    assert "outside" in read(shades, "/older/images/1.png", media_root=moved)
    assert "outside" in read(shades, "/old/../x.png", media_root=moved)
    for bad in [tmp_path / "lost", 3, "", "https://", "ftp://127.0.0.1/a", {"a": 3}]:
        with pytest.raises(ValueError, match=r"media_root|URL"):
            read(shades, "1.png", media_root=bad)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_files_in_a_zip_archive(compression, tmp_path):
    table = "x,sound\n" + "".join(f"{level}.png,a.wav\n" for level in range(4))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        for level in range(3):
            archive.writestr(f"top/{level}.png", shade(level))
        archive.writestr("top/a.wav", sound_file())
        archive.writestr("top/t.csv", table)
        damaged = archive.getinfo("top/1.png")
    content = bytearray((tmp_path / "a.zip").read_bytes())
    content[damaged.header_offset + 50] ^= 1
    put(tmp_path / "a.zip", content)
    segment = stoker.Audio(start=1, duration=0.1)
    expected = stoker.open({"sound": [sound_file()]}).decode(sound=segment)[0]["sound"]
    for data in (
        stoker.open(put(tmp_path / "t.csv", table), media_root=tmp_path / "a.zip"),
        stoker.open(tmp_path / "t.csv", files={"x": "a.zip/top/{x}", "sound": "a.zip/top/{sound}"}),
        stoker.open(tmp_path / "a.zip" / "top" / "t.csv"),
    ):
        data = pickle.loads(pickle.dumps(data.decode(x=stoker.Image(), sound=segment)))
        (batch,) = stoker.Loader(data, 4, on_error="skip")
        assert levels(batch["x"]) == [0, 2]
        assert comparable(batch["sound"][1]) == comparable(expected)


def test_an_opened_folder_is_allowed_but_not_what_listed_tables_share(shades):
    tables = [put(shades / name / "t.csv", "x,n\nimages/1.png,0\n") for name in ("train", "test")]
    data = stoker.open(shades, format="csv", split="train").decode(x=stoker.Image())
    assert levels(data["x"]) == [1]
    with pytest.raises(stoker.DataError, match="names no file"):
        stoker.open(tables).decode(x=stoker.Image())[0]


def test_a_table_in_memory_is_trusted(shades, monkeypatch):
    monkeypatch.chdir(shades / "images")
    data = stoker.open({"x": ["1.png", "../images/2.png", f"{shades}/images/3.png"]})
    monkeypatch.chdir("/")
    assert levels(data.decode(x=stoker.Image())["x"]) == [1, 2, 3]


@given(st.lists(st.sampled_from(["..", ".", "", "a", "data", "b\\..", "%2e%2e", " "]), max_size=7))
def test_no_candidate_leaves_its_folder(parts):
    paths = stoker.extend.Blobs.of(["/".join(parts), "/none/data/" + "/".join(parts)])
    rules = [b"s3://bucket/data/"], [], [], []
    data, offsets, _ = _native.path_candidates(paths, type(paths).of(["/none/data/"] * 2), rules)
    for full in map(bytes.decode, type(paths).packed(data, offsets)):
        local = full.replace("s3://bucket", "/none").replace("%2e", "." if "s3:" in full else "x")
        assert os.path.normpath(local).startswith("/none/data/")


def test_cached_sizes_notice_a_changed_file(shades, cache, monkeypatch):
    table = put(shades / "a.csv", "x,n\n" + "".join(f"images/{n}.png,{n}\n" for n in range(6)))

    def batches():
        data = stoker.open(table).decode(x=stoker.Image())
        return sorted(len(batch["n"]) for batch in stoker.Loader(data, stoker.Budget("x", 6 * 48)))

    assert batches() == batches() == [6]
    built = {path: path.stat().st_mtime_ns for path in cache.glob("indexes/lengths-*")}
    assert batches() == [6]
    assert built == {path: path.stat().st_mtime_ns for path in built} != {}
    put(shades / "images" / "2.png", shade(2, (24, 12)))
    assert batches() == [1, 5]


@pytest.mark.parametrize("form", ["text", "struct"])
def test_the_seek_index_covers_the_files_as_they_are_now(form, tmp_path, cache):
    for number in range(2):
        put(tmp_path / f"{number}.jpg", jpeg(400, 150, seed=number, noise=60, quality=95))
    paths = ["0.jpg", "1.jpg"]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    column = paths if form == "text" else pa.array([{"path": path} for path in paths], kind)
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")

    def indexed():
        data = stoker.open(tmp_path / "a.parquet").decode(x=stoker.Image(size=99, crop="center"))
        before = comparable(data[:])
        data.build_index(jpeg=True)
        assert comparable(data[:]) == before
        return set(stoker.open(tmp_path / "a.parquet")._node.seek().keys.tolist())

    old = indexed()
    put(tmp_path / "1.jpg", jpeg(400, 150, seed=5, noise=60, quality=95))
    assert (len(old), len(indexed() & old), len(indexed())) == (2, 1, 2)


def test_opening_and_saving_a_state_touch_no_file(shades, monkeypatch):
    table = put(shades / "a.csv", "x,n\n" + "images/1.png,0\n" * 20)
    with monkeypatch.context() as patch:
        patch.delattr(_native, "path_candidates")
        data = stoker.open(table, files={"y": "{x}"}).decode(x=stoker.Image())
        state = stoker.Loader(data, 4, shuffle=True).state_dict()
        assert data["n"].tolist() == [0] * 20
    moved = shades.rename(shades.with_name("moved"))
    data = stoker.open(moved / "a.csv", files={"y": "{x}"}).decode(x=stoker.Image())
    (loader := stoker.Loader(data, 4, shuffle=True)).load_state_dict(state)
    assert [levels(batch["y"]) for batch in loader] == [[1] * 4] * 5
