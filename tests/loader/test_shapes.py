"""Batches of one shape for `AspectSizes`, and budgets of pixels for `NativeSize`."""

import json
import pickle
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import AspectSizes, Image, Loader, NativeSize

from support import picture, ranks, write_tar

SIZES = [(8, 4), (6, 6), (4, 8)]
IMAGE = Image(size=AspectSizes(SIZES))
KINDS = [0, 1, 1, 2, 1, 2, 0, 1, 2, 2, 1, 1, 0, 1, 2, 1, 1]


@cache
def file_of(kind):
    return picture(kind, (3 * SIZES[kind][1], 3 * SIZES[kind][0] + 1))


def photos(kinds, image=IMAGE):
    files = [file_of(kind) if isinstance(kind, int) else kind for kind in kinds]
    return stoker.open({"x": files, "n": np.arange(len(files))}).decode(x=image)


def valid_rows(batches):
    return sorted(row for batch in batches for row in batch.ids[batch.valid].tolist())


def steps_of(loaders, count=None):
    epochs = [list(islice(loader, count)) for loader in loaders]
    return [
        sorted(batch.ids[batch.valid].tolist() for batch in step if batch.valid.any())
        for step in zip(*epochs, strict=True)
    ]


def queued(rows, kinds, size):
    """Lets each row wait with those of its kind, until they fill a batch."""
    waiting, batches = {}, []
    for row in rows:
        waiting.setdefault(kinds[row], []).append(row)
        if len(waiting[kinds[row]]) == size:
            batches.append(waiting.pop(kinds[row]))
    return batches + list(waiting.values())


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=40),
    st.integers(1, 6),
    st.fixed_dictionaries({"shuffle": st.booleans(), "lanes": st.sampled_from([0, 4, 6])}),
    st.tuples(st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from(["short", "pad"]),
    st.data(),
)
def test_one_sequence_of_batches_on_any_ranks(kinds, size, order, worlds, last, draw):
    data, order = photos(kinds), order | {"prefetch": 0, "threads": 1}
    batches = list(Loader(data, size, **order))
    assert valid_rows(batches) == list(range(len(kinds)))
    for batch in batches:
        assert {(len(batch.ids), *SIZES[kinds[row]], 3) for row in batch.ids} == {batch["x"].shape}
    assert len(batches) == sum(-(-count // size) for count in Counter(kinds).values())

    expected = [batch.ids.tolist() for batch in batches]
    first = ranks(data, size, worlds[0], last=last, **order)
    assert {len(loader) for loader in first} == {-(-len(expected) // worlds[0])}
    steps = steps_of(first, draw.draw(st.integers(0, len(first[0]) - 1)))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    second = pickle.loads(pickle.dumps(ranks(data, size, worlds[1], last=last, threads=1)))
    for loader in second:
        loader.load_state_dict(json.loads(state))
    for step in steps + steps_of(second):
        assert step == sorted(expected[: len(step)])
        del expected[: len(step)]
    assert not expected


def test_rows_are_batched_in_the_order_of_the_shuffle_across_windows():
    kinds = np.random.default_rng(0).choice(3, 4500, p=[0.002, 0.6, 0.398]).tolist()
    loader = Loader(photos(kinds), 16, shuffle=True)
    (shuffled,) = Loader(photos(kinds).select_columns("n"), len(kinds), shuffle=True)
    assert [batch.ids.tolist() for batch in loader] == queued(shuffled.ids.tolist(), kinds, 16)


def test_short_batches_are_padded_or_dropped():
    padded = [list(one) for one in ranks(photos(KINDS), 4, 4, last="pad", shuffle=True)]
    assert {batch["x"].shape[0] for batches in padded for batch in batches} == {4}
    assert valid_rows(batch for batches in padded for batch in batches) == list(range(17))
    dropped = [batch.ids.tolist() for batch in Loader(photos(KINDS), 4, last="drop")]
    assert dropped == queued(range(17), KINDS, 4)[:3]


@pytest.mark.parametrize("mapped", [False, True])
def test_bad_rows_are_replaced_by_the_same_shape(mapped):
    cut = file_of(0)[:-10]
    data = photos([1, 1, b"junk", 2, 2, 1, 2, file_of(2)[:-10], cut, cut, cut, cut])
    data = data.map(lambda batch: {}, batched=True) if mapped else data
    batches = list(Loader(data, 4, on_error="replace"))
    assert valid_rows(batches) == [0, 1, 3, 4, 5, 6]
    assert all(batch["x"].shape[0] == len(batch.ids) for batch in batches)
    assert sum(len(batch.ids) for batch in batches) == 12
    assert valid_rows(Loader(data, 4, on_error="skip")) == [0, 1, 3, 4, 5, 6]
    with pytest.raises(stoker.DataError):
        list(Loader(data, 4))


def test_nulls_and_turned_pictures_find_their_batches():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = [picture(0, (12, 24), kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    batches = list(Loader(photos([0, None, *turned, 2, None, 0]), 5))
    assert [batch.ids.tolist() for batch in batches] == [[2, 3, 4, 5, 6], [0, 8], [1, 7]]
    assert batches[0]["x"].shape == (5, 4, 8, 3)


def halved(row, rng):
    return {"y": row["x"][::2]}


def raw(kinds):
    return photos(kinds, stoker.Raw())


@pytest.mark.parametrize(
    "make",
    [
        lambda: photos(KINDS).select([16, 3, 0, 5, 6, 9, 1]).rename_columns({"x": "y"}),
        lambda: photos(KINDS).map(halved, random=True).select(range(1, 17, 2)),
        lambda: photos(KINDS).bucket("n", window=4).rename_columns({"x": "y"}),
        lambda: raw(KINDS).map(lambda row: {"y": row["x"]}).decode(y=IMAGE),
        lambda: (
            stoker.blend([raw(KINDS), raw([0, 2])], [1, 1])
            .map(lambda row: {"y": row["x"]})
            .decode(y=IMAGE)
        ),
        lambda: stoker.blend(
            [
                photos(KINDS),
                photos([0, 2], Image(size=AspectSizes([(2, 4)]))),
                photos([1], Image()),
            ],
            [3, 1, 1],
        ).map(halved, random=True),
        lambda: (
            stoker.blend([photos(KINDS), photos([0, 2])])
            .select(range(2, 18))
            .rename_columns({"x": "y"})
        ),
    ],
)
def test_shapes_are_found_through_other_operations(make):
    loader = Loader(data := make(), 3, shuffle=True)
    for _ in range(2):
        batches = list(loader)
        assert all(isinstance(batch["y"], np.ndarray) for batch in batches)
        assert valid_rows(batches) == list(range(len(data)))


def test_several_pictures_in_a_row_each_keep_one_shape():
    data = stoker.open({"a": [*map(file_of, KINDS)], "b": [*map(file_of, KINDS[::-1])]})
    for batch in Loader(data.decode(a=IMAGE, b=stoker.Views([Image(size=4), IMAGE])), 2):
        assert batch["a"].ndim == batch["b"][1].ndim == 4


def test_pictures_in_the_structs_of_hugging_face_are_measured(tmp_path):
    files = [{"bytes": file_of(kind), "path": "a.jpg"} for kind in KINDS]
    pq.write_table(pa.table({"x": files}), tmp_path / "a.parquet")
    data = stoker.open(tmp_path / "a.parquet")
    assert [batch.ids.tolist() for batch in Loader(data.decode(x=IMAGE), 4)] == queued(
        range(17), KINDS, 4
    )
    native = data.decode(x=Image(size=NativeSize(16, 4)))
    assert [len(batch.ids) for batch in Loader(native, stoker.Budget("x", 160))] == [10, 7]


def test_fields_decoded_before_and_after_a_map_each_keep_one_shape():
    files = [file_of(kind) for kind in KINDS]
    data = stoker.open({"x": files, "y": files[::-1]}).decode(x=IMAGE).map(dict).decode(y=IMAGE)
    for batch in Loader(data, 2, shuffle=True):
        assert batch["x"].ndim == batch["y"].ndim == 4


def test_a_budget_counts_the_pixels_of_all_views():
    data = photos(KINDS[:4], stoker.Views([Image(size=16), Image(size=8, return_crop=True)]))
    assert [len(batch.ids) for batch in Loader(data, stoker.Budget("x", 3 * 320))] == [3, 1]


def test_a_budget_counts_the_pixels_of_a_video_with_timestamps():
    file = b"YUV4MPEG2 W16 H12 F25:1\n" + (b"FRAME\n" + bytes(288)) * 2
    data = photos([file] * 4, stoker.Video(return_timestamps=True))
    assert [len(batch.ids) for batch in Loader(data, stoker.Budget("x", 3 * 384))] == [3, 1]


def test_grouping_can_be_turned_off():
    (batch,) = Loader(photos(KINDS), 17, group_by_shape=False)
    assert [image.shape[:2] for image in batch["x"]] == [SIZES[kind] for kind in KINDS]
    with pytest.raises(ValueError, match="group_by_shape=False"):
        Loader(raw(KINDS).map(lambda row, rng: {}, random=True).decode(x=IMAGE), 2)


def test_an_epoch_goes_on_only_with_the_same_batches():
    loader = Loader(photos(KINDS), 4)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(stoker.StateError, match="batches of 4 pictures of one shape"):
        loader.batch_size = 2
    with pytest.raises(stoker.StateError, match="other sizes"):
        Loader(photos(KINDS, Image(size=AspectSizes(SIZES[:2]))), 4).load_state_dict(state)
    with pytest.raises(stoker.StateError, match="a batch size in rows"):
        Loader(photos(KINDS, Image(size=4)), 4).load_state_dict(state)
    list(loader)
    loader.batch_size = 2
    assert len(loader) == 10


def test_sizes_are_cached_for_any_other_options(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", {f"{n}.jpg": file_of(k) for n, k in enumerate(KINDS)})
    Loader(stoker.open(path).decode(jpg=IMAGE), 4)
    monkeypatch.delattr(Image, "draws")  # It reads the headers.
    image = Image(size=AspectSizes(pixels=64, multiple=2), flip=0.5)
    assert all(batch["jpg"].ndim == 4 for batch in Loader(stoker.open(path).decode(jpg=image), 4))


@pytest.mark.parametrize("blended", [False, True])
def test_a_budget_counts_the_output_pixels_of_native_sizes(blended):
    image = Image(size=NativeSize(64, 4), flip=0.5, return_crop=True)
    data = photos([picture(0, size) for size in [(90, 90)] * 3 + [(5, 5)] * 8] + [b"junk"], image)
    data = stoker.blend([data]) if blended else data
    batches = list(Loader(data, stoker.Budget("x", 128), on_error="skip"))
    assert [len(batch.ids) for batch in batches] == [2, 2, 7]
    assert batches[0]["x"]["image"].shape == (2, 8, 8, 3)
