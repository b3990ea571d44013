"""Views that leave values unchanged keep the fast paths, which give the general path's results."""

import json
import os
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.dataset.ops.blend.draws import Draws
from stoker.dataset.ops.blend.fused import FusedPacks
from stoker.dataset.ops.blend.schema import Member
from stoker.dataset.ops.exclude import bad_row_list
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.stack import Stack
from stoker.errors import FieldError, OptionError
from stoker.formats.resident import Together
from stoker.runtime import Runtime

from documents import documents, log_normal
from support import comparable, numbers


def open_excluding(path, rows):
    list_path = path.with_name("bad.json")
    list_path.write_text(
        json.dumps(bad_row_list(stoker.open(path)._node, dict.fromkeys(rows, "bad")))
    )
    return stoker.open(path, exclude=list_path)


def epoch(data, **options):
    """Returns a shuffled epoch's values, field order and sources, for comparison."""
    batches = stoker.Loader(data, 7, shuffle=True, **options)
    return [
        (comparable(b), list(b), comparable(b.sources), comparable(b.source_ids)) for b in batches
    ]


VIEWS = {
    "exclude": lambda data: data,
    "select_columns": lambda data: data.select_columns(["b", "c", "a"]),
    "select": lambda data: data.select([9, 3, 4, 20]).select_columns(["a", "b", "c"]),
    "rename": lambda data: data.rename_columns({"a": "b", "b": "a"}),
    "bucket": lambda data: data.bucket("c", window=8),
}
AFTERWARDS = {
    "nothing": lambda data, field: data,
    "select_columns": lambda data, field: data.select_columns([field]),
    "source_field": lambda data, field: stoker.blend([data, data], source_field="source"),
}


@pytest.mark.parametrize("after", AFTERWARDS.values(), ids=AFTERWARDS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_csv_is_parsed_into_the_matrix(tmp_path, monkeypatch, view, after):
    lines = [f"{n},{n / 4},{n % 5},{-n}" for n in range(30)]
    (path := tmp_path / "a.csv").write_text("\n".join(["a,b,c,d", *lines]))
    data = view(open_excluding(path, [0, 7, 8]))

    def stacked(data):
        data = data.stack("x", ["b", "a"]).stack("y", ["c"], "int32")
        return after(data.decode(x=stoker.Value("float64")), "x")

    expected = epoch(stacked(data.map(dict)))
    monkeypatch.setattr(Stack, "_as_matrix", None)
    assert epoch(pickle.loads(pickle.dumps(stacked(data)))) == expected


def test_config_shows_a_stack_after_exclude_as_one_view(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n3,4\n")
    config = open_excluding(path, [0]).stack("x", ["a", "b"]).config()
    assert [view["view"] for view in config["views"]] == ["exclude", "stack"]


@pytest.mark.parametrize("after", AFTERWARDS.values(), ids=AFTERWARDS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_tokens_are_copied_from_views_of_the_source(tmp_path, monkeypatch, view, after):
    lists = {name: [[n * ord(name)] * (n % 6 + 1) for n in range(30)] for name in "abcd"}
    pq.write_table(pa.table(lists), path := tmp_path / "a.parquet", 8)
    data = view(open_excluding(path, [0, 7, 8]))
    expected = epoch(after(data.map(dict).pack(["a", "b"], 4), "a"))
    monkeypatch.setattr(Pack, "_read_decoded", None)
    assert epoch(after(data.pack(["a", "b"], 4), "a")) == expected


PACK_VIEWS = {
    "none": lambda data: data,
    "select_columns": lambda data: data.select_columns(["mask", "tokens"]),
    "select": lambda data: data.select(slice(None, None, -2)).select([3, 0, 1, 5]),
    "rename": lambda data: data.rename_columns({"mask": "position_ids", "position_ids": "mask"}),
    "decode": lambda data: data.select_columns("tokens").decode(tokens=stoker.Value("float64")),
}


@pytest.mark.parametrize("source_field", [None, "source"])
@pytest.mark.parametrize("view", PACK_VIEWS.values(), ids=PACK_VIEWS)
def test_a_blend_writes_packs_straight_into_the_batch(monkeypatch, view, source_field):
    sources = [documents(log_normal(40, 5), source) for source in range(3)]
    packs = [view(source.pack("tokens", 16, pad=-n)) for n, source in enumerate(sources)]
    sources[1]._node.source.bad.append(7)

    def results():
        data = stoker.blend(packs, [3, 2, 1], source_field=source_field)
        selections = [data, data.select_columns("tokens")]
        if source_field:
            named = data.decode(source=stoker.ClassLabel(["a", "b", "c"]))
            selections += [
                data.select_columns("source"),
                named.select_columns(["source", "tokens"]),
            ]
        return [
            (epoch(selection, on_error="replace"), comparable(selection[:0]))
            for selection in selections
        ]

    with monkeypatch.context() as patch:
        patch.setattr(FusedPacks, "of", lambda sources: None)
        expected = results()
    monkeypatch.setattr(Member, "fetch", None)
    assert results() == expected


def test_a_blend_of_packs_still_checks_field_names():
    packs = documents([3, 4]).pack("tokens", 4)
    with pytest.raises(OptionError, match="another source_field"):
        stoker.blend([packs, packs], source_field="mask")[0]
    mapped = documents([3, 4]).map(dict).pack("tokens", 4)
    for misnamed in (mapped.select_columns(["tokens", "x"]), mapped.rename_columns({"x": "y"})):
        with pytest.raises(FieldError, match="'x'"):
            stoker.blend([misnamed, misnamed])[0]


def test_packs_and_merged_columns_use_the_runtimes_memory(monkeypatch):
    allocated = []

    def empty(runtime, shape, dtype):
        allocated.append(np.empty(shape, dtype))
        return allocated[-1]

    monkeypatch.setattr(Runtime, "empty", empty)
    packed = documents([3, 4]).pack("tokens", 4)["tokens"]
    merged = stoker.blend([numbers(3), numbers(4).decode(x=stoker.Value("int32"))])["x"]
    for column in (packed, merged):
        assert any(np.shares_memory(column, array) for array in allocated)


def write_source(folder, kind, number):
    """Writes 20 + `number` rows of tokens, each of which names its source and its row."""
    lists = [[1000 * number + row] * (row % 5 + 1) for row in range(20 + number)]
    table = pa.table({"input_ids": pa.array(lists, pa.list_(pa.int32()))})
    path = folder / f"{number}.{kind}"
    if kind == "parquet":
        pq.write_table(table, path, 6)
    elif kind == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 6)
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, table.to_pylist())))
    else:
        lengths = np.array([*map(len, lists)], np.int32)
        np.concatenate(lists, dtype=np.int32).tofile(path)
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lists), len(lists) + 1)
        arrays = lengths, (lengths.cumsum() - lengths) * 4, np.arange(len(lists) + 1)
        path.with_suffix(".idx").write_bytes(header + b"".join(a.tobytes() for a in arrays))
    return path


@pytest.mark.parametrize("memory", ["1GB", "3KB"])
@pytest.mark.parametrize("method", [None, "concat", "best_fit"])
@pytest.mark.parametrize("kinds", [["parquet", "arrow", "bin"], ["jsonl"]])
def test_sources_that_are_read_together_give_their_own_rows(
    tmp_path, monkeypatch, kinds, method, memory
):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", memory)
    sources = [stoker.open(write_source(tmp_path, kinds[n % len(kinds)], n)) for n in range(5)]
    sources[1], sources[2] = sources[1].select(range(1, 20, 2)), sources[2].select([9, 2, 17, 4])

    def blended(sources):
        if method:
            sources = [one.pack("input_ids", 8, method=method, separator=-1) for one in sources]
        return stoker.blend(sources, [1, 2, 3, 4, 5], length=60, source_field="source")

    for lanes in (0, 3):
        # A function hides its source, which then reads and decodes its rows by itself.
        expected = epoch(blended([one.map(dict) for one in sources]), lanes=lanes)
        assert epoch(pickle.loads(pickle.dumps(blended(sources))), lanes=lanes) == expected


@pytest.mark.parametrize("kind", ["parquet", "arrow", "bin"])
def test_blocks_in_memory_need_no_python_for_each_source(tmp_path, monkeypatch, kind):
    sources = [stoker.open(write_source(tmp_path, kind, number)) for number in range(3)]
    blends = [stoker.blend(sources), stoker.blend([one.pack("input_ids", 8) for one in sources])]
    expected = [*map(epoch, blends)]
    for owner, method in (Together, "_load"), (Draws, "routes"), (Leaf, "fetch"):
        monkeypatch.setattr(owner, method, lambda *_: pytest.fail("the slow path ran"))
    assert [*map(epoch, blends)] == expected


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["arrow", "bin"])
def test_a_blend_notices_that_a_mapped_file_was_cut(tmp_path, kind, packed):
    paths = [write_source(tmp_path, kind, number) for number in range(2)]
    sources = map(stoker.open, paths)
    data = stoker.blend([one.pack("input_ids", 8) if packed else one for one in sources])
    expected = comparable(data[:])
    paths[1].chmod(0o600)
    assert comparable(data[:]) == expected
    os.truncate(paths[1], 0)
    with pytest.raises(stoker.StorageError, match=f"1.{kind} has changed"):
        data[:]


def test_a_value_that_fails_to_decode_names_its_own_source(tmp_path):
    for name, values in {"a": ["1", "2", "3"], "b": ["4", "{", "6"]}.items():
        pq.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet")
    paths = sorted(tmp_path.glob("*.parquet"))
    data = stoker.blend([stoker.open(path).decode(x=json.loads) for path in paths])
    with pytest.raises(stoker.DataError, match=r"b\.parquet, row 1, field 'x'"):
        data[:]
    (batch,) = stoker.Loader(data, 6, on_error="skip")
    assert sorted(batch["x"]) == [1, 2, 3, 4, 6]
