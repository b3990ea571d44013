import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker

from support import cut_into, picture, ranks, sequence_of, steps_of, write_tar


def table(labels, **fields):
    return stoker.open(pa.table({"x": range(len(labels)), "label": labels, **fields}))


def epoch_of(data, epoch=0, **options):
    return np.array([row[1] for row in sequence_of(data, epoch, shuffle=True, **options)])


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=6),
    st.sampled_from([0, 0.5, 1]),
    st.integers(1, 50),
    st.sampled_from([0, 4090]),
)
def test_classes_get_their_shares_and_use_every_row(sizes, power, length, first_epoch):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    data = table(labels).balance("label", power=power, length=length)
    shares = np.power(sizes, power) / np.power(sizes, power).sum() * length
    uses = np.zeros(len(labels), int)
    for epoch in range(8):
        rows = epoch_of(data, first_epoch + epoch)
        assert (abs(np.bincount(labels[rows], minlength=len(sizes)) - shares) < 1.001).all()
        np.add.at(uses, rows, 1)
        spreads = [np.ptp(uses[labels == label]) for label in range(len(sizes))]
        assert max(spreads) <= (2 if first_epoch else 1)
    assert (abs(np.bincount(labels, uses) - 8 * shares) < 2.5).all()


def test_many_classes():
    labels = np.append(np.arange(100_000), np.zeros(50_000, int))
    data = table(labels).balance("label")
    counts = np.bincount(data["label"])
    assert (counts.min(), counts.max(), len(counts)) == (1, 2, 100_000)


def test_weights_by_name_or_number():
    data = table([0] * 8 + [1, 2]).decode(label=stoker.ClassLabel(["a", "b", "c", "d"]))
    for weights in {"a": 0, "c": 4, "d": 1}, {0: 0, 2: 4}:
        assert np.bincount(data.balance("label", weights=weights)["label"]).tolist() == [0, 2, 8]
    assert table(["cat", "dog"]).balance("label", weights={"cat": 0})["label"] == ["dog"] * 2
    with pytest.raises(ValueError, match="Did you mean 'cat'"):
        table(["cat", "dog"]).balance("label", weights={"cats": 1})
    json.dumps(data.balance("label", weights={np.int64(0): np.float32(2)}).config())


def test_rows_without_a_label():
    data = table([0, -1, None, 1]).decode(label=stoker.ClassLabel(["a", "b"]))
    with pytest.raises(stoker.DataError, match=r"2 row.*row 1.*on_error"):
        data.balance("label")
    assert sorted(data.balance("label", on_error="skip")["x"]) == [0, 0, 3, 3]


@pytest.mark.parametrize("format", ["parquet", "tar"])
def test_lanes_draw_the_same_rows_and_resume_on_other_ranks(tmp_path, format):
    labels = (np.arange(200) % 10 == 0).astype(int)
    if format == "parquet":
        pq.write_table(pa.table({"x": range(200), "label": labels}), tmp_path / "a.parquet", 20)
        data = stoker.open(tmp_path)
    else:
        for shard in range(10):
            fields = [(x, {"id": x, "cls": labels[x]}) for x in range(shard * 20, shard * 20 + 20)]
            members = {f"{x}.{name}": b"%d" % row[name] for x, row in fields for name in row}
            write_tar(tmp_path / f"{shard}.tar", members)
        data = stoker.open(tmp_path).rename_columns({"id": "x", "cls": "label"})
    data = data.select_columns(["x", "label"]).select(np.arange(200) * 7 % 200).balance("label")
    rows = epoch_of(data, 1, lanes=2)
    assert sorted(rows) == sorted(epoch_of(data, 1, lanes=0))
    assert len({x // 20 for x in rows[:16] if not labels[x]}) <= 4
    loaders = ranks(data, 8, 2, shuffle=True, lanes=2, threads=1)
    steps = steps_of(loaders, 5)
    resumed = ranks(data, 7, 3, shuffle=True, threads=1)
    for loader in resumed:
        loader.load_state_dict(loaders[0].state_dict())
    steps += steps_of(resumed)
    assert steps == cut_into(sequence_of(data, shuffle=True, lanes=2), steps)


def test_a_blend_continues_the_passes():
    data = stoker.blend([table([0] * 9 + [1] * 3).balance("label", length=6)], length=18)
    assert np.bincount(epoch_of(data)).tolist() == [1] * 9 + [3] * 3


def test_batches_follow_the_sizes_of_the_drawn_rows():
    texts, shapes = ["a" * (n % 9 + 1) for n in range(40)], [(48, 32), (32, 48)]
    images = [picture(0, shapes[n % 3 == 0]) for n in range(40)]
    data = table([0] * 36 + [1] * 4, text=texts, image=images).balance("label")
    for batch in stoker.Loader(data, stoker.Budget("text", 20), shuffle=True):
        assert max(map(len, batch["text"])) * len(batch.ids) <= 20
        assert (batch.source_ids == batch["x"]).all()
    (batch,) = stoker.Loader(data.bucket("text"), 40, shuffle=True)
    assert batch["text"] == sorted(batch["text"], reverse=True)
    data = data.decode(image=stoker.Image(size=stoker.AspectSizes(shapes)))
    assert all(batch["image"].ndim == 4 for batch in stoker.Loader(data, 4, shuffle=True))


def test_operations_that_would_fix_one_epoch_are_refused():
    data = table([0, 0, 1], ids=[[1]] * 3).balance("label").map(lambda row: {})
    for operation in (
        lambda: data.split(1),
        lambda: data.select([0]),
        lambda: data.filter(bool),
        lambda: data.join(table([0]), "x"),
        lambda: data.pack("ids", 2),
        lambda: data.balance("label"),
    ):
        with pytest.raises(ValueError, match="balance"):
            operation()
