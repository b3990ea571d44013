import io
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stoker
from stoker.dataset import keys
from stoker.dataset.ops.join import pairs

from support import comparable, numbers, picture, values_of, write_noise, write_shards, write_tar


def table(**fields):
    return stoker.open(pa.table(fields))


def parquet(path, group=None, **fields):
    pq.write_table(pa.table(fields), path, row_group_size=group)
    return stoker.open(path)


KEYS = st.lists(st.sampled_from([None, "a", "A", "a ", "ab", "é", "0", "00"]), min_size=1)


@given(
    KEYS,
    KEYS,
    st.sampled_from(["error", "drop", "null"]),
    st.sampled_from(["error", "first", "last", "all"]),
    st.booleans(),
)
def test_pairs_equal_a_nested_loop(left, right, missing, duplicates, many_to_one):
    found = [[n for n, other in enumerate(right) if key and key == other] for key in left]
    matched = [key for key, rows in zip(left, found, strict=True) if rows]

    def join():
        first = table(key=pa.array(left, pa.string()), x=range(len(left)))
        other = table(key=pa.array(right, pa.string()), y=range(len(right)))
        return first.join(
            other, "key", missing=missing, duplicates=duplicates, many_to_one=many_to_one
        )

    if (
        (missing == "error" and not all(found))
        or (duplicates == "error" and max(map(len, found)) > 1)
        or (not many_to_one and len(set(matched)) < len(matched))
    ):
        with pytest.raises(stoker.DataError):
            join()
        return
    chosen = {"first": slice(1), "last": slice(-1, None)}.get(duplicates, slice(None))
    expected = [
        (x, y) for x, rows in enumerate(found) for y in rows[chosen] or [None] * (missing == "null")
    ]
    assert [(row["x"], row["y"]) for row in join()] == expected


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (["007", "0", "-3"], [-3, 0, 7]),
        (pa.array([7, 0, 2**63], pa.uint64()), [str(2**63), "0", "07"]),
        ([7.0, 0.0, 1e15], pa.array([10**15, 0, 7], pa.int64())),
        ([b"a", b"\xc3\xa9", b"c"], pa.array(["c", "é", "a"]).dictionary_encode()),
        (np.array([1, 2, 3], "M8[D]"), np.array([3, 2, 1], "M8[D]").astype("M8[ns]")),
    ],
)
def test_keys_of_different_types(left, right):
    assert table(a=left).join(table(b=right, y=[2, 1, 0]), "a", other_on="b")["y"].tolist() == [
        0,
        1,
        2,
    ]


def test_keys_of_several_fields_and_in_dicts(tmp_path):
    rows = [("ab", "c"), ("a", "bc"), ("a", None)]
    members = {f"{n}.json": json.dumps({"a": a, "b": b}).encode() for n, (a, b) in enumerate(rows)}
    write_tar(tmp_path / "a.tar", members | {"3.json": b"{}"})
    other = table(a=["a", "ab", "a"], b=["bc", "c", None], y=[1, 0, 9])
    data = stoker.open(tmp_path / "a.tar").join(
        other, ["json.a", "json.b"], other_on=["a", "b"], missing="null"
    )
    assert data["y"] == [0, 1, None, None]
    assert data.decode(y=stoker.Value("int8", fill=-1))["y"].tolist() == [0, 1, -1, -1]


def test_classes_match_by_name_or_by_number():
    pets = table(label=[1, 0, 1]).decode(label=stoker.ClassLabel(["cat", "dog"]))
    renumbered = table(label=[0, 1], y=[5, 6]).decode(label=stoker.ClassLabel(["dog", "cat"]))
    for other in renumbered, table(label=["dog", "cat"], y=[5, 6]), table(label=[1, 0], y=[5, 6]):
        assert pets.join(other, "label", many_to_one=True)["y"].tolist() == [5, 6, 5]


def test_long_keys_beyond_the_memory_limit(monkeypatch, cache):
    monkeypatch.setattr(keys, "_MEMORY_BYTES", 10_000)
    names = [f"{n:01000}" for n in range(3000)]
    data = table(key=names).join(table(key=names[::-1], y=range(3000)), "key")
    assert data["y"].tolist() == list(range(3000))[::-1]
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_errors_name_keys_and_records(tmp_path):
    for shard in "ab":
        write_tar(tmp_path / f"{shard}.tar", {"0.txt": b"old", f"{shard}.txt": b"old"})
    shards, one = stoker.open(f"{tmp_path}/*.tar"), stoker.open(tmp_path / "a.tar")
    other = parquet(tmp_path / "o.parquet", __key__=["0", "b", "a", "b"], y=range(4))
    with pytest.raises(stoker.DataError, match=r"(?s)'b', in .*row 1 and in .*row 3.*duplicates="):
        shards.join(other, "__key__")
    with pytest.raises(
        stoker.DataError, match=r"(?s)'0', in .*a.tar.* and in .*b.tar.*many_to_one"
    ):
        shards.join(other, "__key__", duplicates="first")
    with pytest.raises(
        stoker.DataError, match=r"(?s)1 of 2 rows.*'a', in .*a.tar.*is '0'.*missing="
    ):
        one.join(other.select([0]), "__key__")
    with pytest.raises(KeyError, match="other_on= with one of its fields: id"):
        one.join(table(id=["a"]), "__key__")
    for bad, message in (([0.5], "float"), ([2.0**53], "rounded"), ([[1]], "one text or number")):
        with pytest.raises(ValueError, match=message):
            one.join(table(__key__=bad), "__key__")


def test_warns_if_nothing_matches(caplog):
    assert not len(table(id=["a"]).join(table(id=["a.jpg"]), "id", missing="drop"))
    assert "'a'" in caplog.text and "'a.jpg'" in caplog.text


def test_clashing_names():
    old, new = table(id=[1, 2], txt=["a", "b"]), table(id=[2, 1], txt=["B", "A"])
    with pytest.raises(ValueError, match=r"'txt'.*replace=True"):
        old.join(new, "id")
    for left in old, old.map(lambda row: {}):
        assert values_of(left.join(new, "id", replace=True)) == {"id": [1, 2], "txt": ["A", "B"]}
    both = old.join(new, "id", suffix="_new").decode(txt_new=stoker.Raw())
    assert both[0] == {"id": 1, "txt": "a", "txt_new": b"A"}
    with pytest.raises(ValueError, match="another suffix"):
        both.join(new, "id", suffix="_new")


def test_the_cache_notices_either_side(tmp_path, cache, monkeypatch):
    builds, build = [], pairs._build
    monkeypatch.setattr(pairs, "_build", lambda *a, **k: builds.append(1) or build(*a, **k))
    left, right = tmp_path / "left.csv", tmp_path / "right.csv"

    def join(**features):
        return stoker.open(left).decode(features).join(stoker.open(right), "id")

    left.write_text("id,x\na,1\nb,2\n")
    right.write_text("id,y\na,1\nb,2\n")
    state = stoker.Loader(join(), 1).state_dict()
    assert join(x=stoker.Value("int8"))["y"].tolist() == [1, 2] and len(builds) == 1
    right.write_text("id,y\nb,1\na,2\n")
    assert join()["y"].tolist() == [2, 1]
    with pytest.raises(stoker.StateError):
        stoker.Loader(join(), 1).load_state_dict(state)
    left.write_text("id,x\nb,1\na,2\n")
    assert join()["y"].tolist() == [1, 2]
    for index in cache.glob("indexes/join-v1-" + "?" * 32):
        index.write_bytes(b"\xff" * 64 + index.read_bytes()[64:])
    assert join()["y"].tolist() == [1, 2] and len(builds) == 4


def test_filtering_by_scores_fetches_no_media(tmp_path, s3, cache):
    write_noise(tmp_path / "shards", 2, 8)
    shards = s3.open(s3.upload(tmp_path / "shards"))
    shutil.rmtree(cache / "chunks-v2", ignore_errors=True)
    scores = parquet(tmp_path / "s.parquet", __key__=shards["__key__"][::-1], score=range(16))
    s3.log.clear()
    best = shards.join(scores, "__key__").filter(lambda row: row["score"] < 3, ["score"])
    assert len(best) == 3 and not s3.downloads
    assert best["bin"] == stoker.open(tmp_path / "shards")[-3:]["bin"] and s3.downloads


def test_the_left_side_keeps_its_order_in_lanes(tmp_path):
    left = parquet(tmp_path / "l.parquet", 10, x=range(200))
    right = parquet(tmp_path / "r.parquet", 10, x=np.arange(0, 200, 2)[::-1], y=range(100))

    def order(data):
        return [x for b in stoker.Loader(data, 50, shuffle=True, lanes=4) for x in b["x"].tolist()]

    assert order(left.join(right, "x", missing="null")) == order(left)
    assert order(left.join(right, "x", missing="drop")) == order(left.select(range(0, 200, 2)))


def test_a_right_side_too_large_for_the_cache(caplog):
    right, ids = numbers(4096, block=64).rename_columns({"x": "id"}), np.arange(4096)
    right = right.map(lambda batch: {"y": batch["id"]}, batched=True)
    for order, has_lanes in (ids, True), (ids * 67 % 4096, False):

        class Local(stoker.extend.Source):
            features = {"id": stoker.Value("int64")}  # noqa: RUF012

            def __len__(self):
                return 4096

            def read(self, rows, fields, reading, order=order):
                return dict.fromkeys(fields, order[rows])

            def blocks(self, fields):
                return stoker.extend.Blocks(np.arange(0, 4097, 64), 1, 1, in_memory=False)

        loader = stoker.Loader(stoker.open(Local()).join(right, "id"), 8, shuffle=True)
        assert bool(loader.state_dict()["lanes"]) == has_lanes
        assert ("may not fit in the cache" in caplog.text) != has_lanes


def test_bad_rows_on_either_side(tmp_path):
    (tmp_path / "l.jsonl").write_text("".join(f'{{"id": "{n}"}}\n' for n in [0, "x", 2, 3, 4]))
    left = stoker.open(tmp_path / "l.jsonl").decode(id=stoker.Value("int64"))
    right = table(id=[4, 3, 2, 0], y=[b"4", b"\xff", None, b"0"]).decode(y=stoker.Text())
    data = left.join(right, "id")
    (batch,) = stoker.Loader(data, 5, on_error="skip")
    assert batch["id"].tolist() == [0, 2, 4] and batch["y"] == ["0", None, "4"]
    with pytest.raises(stoker.DataError, match=r"l.jsonl.*field 'id'"):
        data.select_columns("y")[1]
    with pytest.raises(stoker.DataError, match=r"l.jsonl.*row 1, field 'y'"):
        data[3]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_annotations_follow_a_picture_on_the_other_side():
    rng = np.random.default_rng(0)
    fields = {
        "image": [picture(n) for n in range(6)],
        "points": [[[9.0, 9.0]]] * 6,
        "mask": [png(rng.integers(3, size=(32, 48), dtype=np.uint8)) for _ in range(6)],
        "boxes": [[[0.0, 0.0, 3.0, 3.0], [10.0, 5.0, 40.0, 30.0]]] * 6,
        "classes": [[n, n + 1] for n in range(6)],
    }
    first = {
        "image": stoker.Image(size=16, crop="random", flip=0.5),
        "points": stoker.Keypoints(follow="image"),
    }
    second = {
        "mask": stoker.Mask(follow="image"),
        "boxes": stoker.Boxes(follow="image", format="xyxy", labels="classes", unrelated="points"),
    }
    whole = table(id=range(6), **fields)
    left = whole.select_columns(["id", "image", "points"])
    right = whole.select_columns(["id", "mask", "boxes", "classes"]).select(range(5, -1, -1))

    def epoch(data):
        return [comparable(batch) for batch in stoker.Loader(data, 3, shuffle=True)]

    expected = epoch(whole.decode(first | second))
    joined = left.join(right, "id")
    assert epoch(joined.decode(first | second)) == expected
    assert epoch(joined.decode(second).decode(first)) == expected
    assert epoch(right.join(left, "id").select(range(5, -1, -1)).decode(first | second)) == expected
    data = left.decode(first).join(right, "id").decode(second)
    assert epoch(pickle.loads(pickle.dumps(data))) == expected
    assert data.decode(mask=stoker.Raw())["mask"] == fields["mask"]


def test_batches_of_one_shape_from_either_side():
    sizes = [(48, 32), (32, 48)]
    pictures = table(id=range(8), image=[picture(n, sizes[n % 3 == 0]) for n in range(8)])
    pictures = pictures.decode(image=stoker.Image(size=stoker.AspectSizes(sizes)))
    other = table(id=[7, 6, 3, 2, 1, 0])
    for data in other.join(pictures, "id"), pictures.join(other, "id", missing="drop"):
        batches = list(stoker.Loader(data, 3, shuffle=True))
        assert sorted(sorted(batch["id"].tolist()) for batch in batches) == [[0, 3, 6], [1, 2, 7]]


def test_blends_maps_and_config(tmp_path):
    shards = stoker.open(write_shards(tmp_path, 6))
    extra = parquet(tmp_path / "e.parquet", cls=range(6), y=range(10, 16))
    mixed = stoker.blend([shards.select(range(2)), shards.select(range(2, 6))])
    data = mixed.join(extra.map(lambda row: {"z": -row["y"]}), "cls")
    (batch,) = stoker.Loader(data.select_columns(["cls", "z"]), 6, shuffle=True)
    assert sorted(batch["cls"]) == list(range(6)) and (batch["z"] == -10 - batch["cls"]).all()
    with pytest.raises(ValueError, match="Call join on the sources"):
        stoker.blend([shards], length=3).join(extra, "cls")
    view = json.loads(json.dumps(shards.join(extra, "cls").config()))["views"][-1]
    assert (view["view"], view["on"]) == ("join", ["cls"])
    assert view["other"]["source"]["format"] == "parquet"
