"""Any nesting of blends, packs and buckets gives one order, on any ranks and after a resume."""

import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.dataset.request import Request, Shuffle
from stoker.loader.released import in_released_order
from stoker.storage.files import digest

from documents import ROW, SOURCE, documents
from support import comparable, cut_into, ranks, sequence_of, steps_of


def add_first_token(row):
    return {"first": int(row["tokens"][0])}


def add_noise(row, rng):
    return {"noise": rng.integers(1 << 30)}


def every_other(data):
    with suppress(ValueError):  # A blend that reads only part of a source refuses.
        return data.select(slice(None, None, -2))
    return data


@st.composite
def sources(draw):
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=25))
    return documents(lengths, draw(st.integers(0, 9)), block=draw(st.sampled_from([None, 3])))


@st.composite
def blends(draw, inner):
    parts = draw(st.lists(inner, min_size=1, max_size=3))
    amounts = [draw(st.sampled_from([1, 1.5, 2])) for _ in parts]
    if draw(st.booleans()):
        return stoker.blend(parts, repetitions=amounts)
    return stoker.blend(parts, amounts, draw(st.integers(5, 150)))


@st.composite
def packs(draw, inner):
    method = draw(st.sampled_from(["concat", "best_fit"]))
    return draw(inner).pack("tokens", draw(st.integers(3, 16)), method=method, overlong="split")


@st.composite
def buckets(draw, inner):
    window, group = draw(st.integers(1, 40)), draw(st.sampled_from([None, 4]))
    return draw(inner).bucket("tokens", window=window, group=group)


@st.composite
def nestings(draw, depth=3):
    if not depth:
        return draw(sources())
    inner = nestings(draw(st.integers(0, depth - 1)))
    data = draw(st.one_of(blends(inner), packs(inner), buckets(inner)))
    view = draw(st.sampled_from([None, None, every_other, lambda data: data.map(add_first_token)]))
    return view(data) if view else data


ORDERS = st.fixed_dictionaries(
    {"shuffle": st.booleans(), "seed": st.integers(0, 9), "lanes": st.sampled_from([0, 1, 3, 4])}
)
SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 4))  # The batch size and the world size.


@settings(max_examples=80)
@given(nestings(), ORDERS, SHAPES, SHAPES, st.integers(0, 6), st.sampled_from(["short", "pad"]))
def test_one_sequence_on_any_ranks_and_across_a_resume(data, order, before, after, steps, last):
    data = data.map(add_noise, random=True)
    expected = sequence_of(data, 1, **order)
    assert sorted(row[0] for row in expected) == list(range(len(data)))

    loaders = ranks(data, *before, last=last, threads=2, **order)
    for loader in loaders:
        loader.set_epoch(1)
    before_resume = steps_of(loaders, min(steps, len(loaders[0]) - 1))
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}

    loaders = ranks(pickle.loads(pickle.dumps(data)), *after, last=last, threads=1)
    for loader in loaders:
        loader.load_state_dict(json.loads(state))
    all_steps = before_resume + steps_of(loaders)
    assert all_steps == cut_into(expected, all_steps)


@given(nestings(), st.sampled_from([None, Shuffle.of(1, 2, 0), Shuffle.of(1, 2, 3)]))
def test_planned_reads_name_the_rows_that_are_read(data, shuffle):
    rows = np.arange(len(data))[::2].copy()
    request = Request(rows, np.zeros(len(rows), np.uint64), ["tokens"], shuffle)
    planned = {
        (read.source.first // SOURCE, row)
        for read in data._node.planned_reads(request)
        for row in read.rows.tolist()
    }
    tokens = np.concatenate(list(data._node.fetch_decoded(request).batch()["tokens"]))
    assert {(t // SOURCE, t % SOURCE // ROW) for t in tokens.tolist() if t} <= planned


@given(nestings())
def test_indexing_agrees_with_the_unshuffled_loader(data):
    data = data.select_columns("tokens")
    for batch in stoker.Loader(data, 16, threads=1):
        assert comparable(dict(batch)) == comparable(data[batch.ids])


def golden_dataset(name):
    first, second = (
        documents(np.arange(count) * 37 % 23 + 1, source, block=50)
        for source, count in enumerate([3000, 700])
    )
    blend = stoker.blend([first, second, second.select([4, 1, 9])], [0.3, 0.6, 0.1], 2000)
    return {
        "blend": lambda: blend,
        "repetitions": lambda: stoker.blend([blend, second], repetitions=[0.4, 2.3]),
        "concat": lambda: first.pack("tokens", 16, separator=5),
        "best fit": lambda: first.pack("tokens", 25, method="best_fit"),
        "packed blend": lambda: blend.pack("tokens", 32),
        "bucket": lambda: first.bucket("tokens", window=500),
        "groups": lambda: blend.bucket("tokens", window=500, group=12),
    }[name]().select_columns("tokens")


# Saved states depend on these permanently. If a test fails, fix the code and not these tables.
# Release 0.1.0 gave this one: the identity, and then a hash for each of `GOLDEN_ORDERS`.
RELEASED = {
    "blend": ["070daab93444", "3926d6bf1a09", "11dc54890fb2", "d3c79911aa03"],
    "repetitions": ["887d4443b1ea", "f681691927ec", "7993a06fcc48", "86385bb6099d"],
    "concat": ["d9c35ff2c102", "f36e11349460", "bc72ef1301fc", "7f5c97abb062"],
    "best fit": ["b43ded3999c0", "996d7b605e3d", "b6a6734c4dc5", "cde851576358"],
    "packed blend": ["46c3d726d596", "d8db3d23adac", "e481844ad165", "af99411e17b2"],
    "bucket": ["704b4cd52807", "fa78e6641297", "f3fd3a023498", "a46e9f8aafb7"],
    "groups": ["14f441bcc549", "7a8ab8b4adfd", "52574b63a325", "0e69dbd1c804"],
}
GOLDEN = {
    "blend": ["c7dd77d52ec2", "62c5d0022ffb", "c69b772d19b8"],
    "repetitions": ["3089875fcb87", "89af3ac94c38", "97ad2fb3be38"],
    "bucket": ["fa78e6641297", "f3fd3a023498", "3ccf50c7c2d3"],
    "groups": ["1775569387d1", "0a2c6b73d872", "ae80fca0943d"],
}
GOLDEN_ORDERS = [
    {"shuffle": False, "lanes": 0},
    {"shuffle": True, "lanes": 0},
    {"shuffle": True, "lanes": 6},
]


def hash_from(data, state):
    loader = stoker.Loader(data, 10**6)
    loader.load_state_dict(state | {"seed": 7, "epoch": 3, "position": 0})
    tokens = np.concatenate(list(next(iter(loader))["tokens"]))
    return digest(tokens.astype("<i8").tobytes())[:12]


@pytest.mark.parametrize("name", GOLDEN)
def test_the_order_is_frozen(name):
    data = golden_dataset(name)
    state = stoker.Loader(data, 1).state_dict()
    assert [hash_from(data, state | order) for order in GOLDEN_ORDERS] == GOLDEN[name]


@pytest.mark.parametrize("name", RELEASED)
def test_released_states_keep_their_identity_and_order(name):
    data = golden_dataset(name)
    node = in_released_order(data._node)
    state = {"format": 1, "algorithm": 1, "rows": len(node), "identity": node.digest()}
    hashes = [hash_from(data, state | order) for order in GOLDEN_ORDERS]
    assert [node.digest()[:12], *hashes] == RELEASED[name]
