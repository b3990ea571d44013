"""The order of shuffled packs."""

import pickle
import zlib
from collections import Counter
from itertools import chain, islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import _native
from stoker.dataset.ops.pack import best_fit, blended
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.windows import window_of
from stoker.errors import OptionError
from stoker.order import pack_windows

from documents import ROW, SOURCE, documents, log_normal, tokens_of
from support import comparable, cut_into, ranks, sequence_of, steps_of

METHODS = pytest.mark.parametrize("method", ["concat", "best_fit"])
LENGTHS = st.lists(st.integers(0, 30), min_size=1, max_size=150).filter(any)
LANES = st.sampled_from([0, 1, 3, 16, 22, 64, 256])


def packs_of(data, epoch=0, **options):
    """Returns the tokens of each pack in a shuffled epoch, without the padding."""
    data = data.select_columns(["tokens", "mask"])
    sequence = sequence_of(data, epoch, shuffle=True, **options)
    return [tokens[: sum(mask)] for _, tokens, mask in sequence]


def rows_in(tokens):
    return set((np.asarray(tokens) // ROW).tolist())


def use_small_windows(patch):
    patch.setattr(pack_windows, "WINDOW_ROWS", 16)
    patch.setattr(pack_windows, "_MAX_SINGLE_ROWS", 100)
    patch.setattr(pack_windows, "_LANE_ROWS", 3)
    patch.setattr(best_fit, "WINDOW_ROWS", 16)
    patch.setattr(best_fit, "_LANE_PACKS", 2)


@settings(max_examples=30)
@given(LENGTHS, st.integers(2, 40), st.integers(1, 20), LANES, st.booleans(), st.data())
def test_an_epoch_holds_each_token_once(lengths, length, block, lanes, small_windows, draw):
    method, overlap = draw.draw(st.sampled_from([("concat", 0), ("concat", 1), ("best_fit", 0)]))
    with pytest.MonkeyPatch.context() as patch:
        if small_windows:
            use_small_windows(patch)
        data = documents(lengths, block=block).pack(
            "tokens", length, method=method, overlong="split", overlap=overlap
        )
        packs = packs_of(data, draw.draw(st.integers(0, 3)), lanes=lanes)
    rows = tokens_of(lengths)
    assert len(packs) == len(data) and all(packs)
    if method == "concat":
        assert sum(len(pack) < length for pack in packs) <= 1
        for pack in packs:  # A document is cut only where a pack ends.
            cuts = [(a, b) for a, b in pairwise(pack) if b != a + 1]
            assert all(a == rows[a // ROW][-1] and b % ROW == 1 for a, b in cuts)
    if overlap:
        targets = [b for pack in packs for a, b in pairwise(pack) if b == a + 1]
        assert sorted(targets) == [token for row in rows for token in row[1:]]
        assert sum(map(len, packs)) == sum(lengths) + len(packs) - 1
    else:
        assert sorted(chain(*packs)) == list(chain(*rows))


def blended_documents(lengths=(9, 4), **options):
    sources = [
        documents(log_normal(n, m), s, block=25)
        for s, (n, m) in enumerate(zip((400, 30), lengths, strict=True))
    ]
    return stoker.blend(sources, **options)


PACKS = {
    "concat": lambda: documents(log_normal(200, 6), block=9).pack("tokens", 16, overlap=1),
    "best fit": lambda: documents(log_normal(200, 6), block=9).pack(
        "tokens", 16, method="best_fit", overlong="split"
    ),
    "blend, then concat": lambda: blended_documents(weights=[2, 1], length=150).pack("tokens", 16),
    "blend, then best fit": lambda: blended_documents(weights=[2, 1], length=150).pack(
        "tokens", 16, method="best_fit", overlong="truncate"
    ),
    "packs, then blend": lambda: stoker.blend([PACKS["concat"](), PACKS["best fit"]()], [1, 3]),
}


@pytest.mark.parametrize("kind", PACKS)
@pytest.mark.parametrize("lanes", [0, 18])
def test_any_ranks_take_equal_steps_and_resume_the_same_sequence(kind, lanes):
    numbers = np.random.default_rng([lanes, len(kind)]).integers(2, 8, 5).tolist()
    data = PACKS[kind]().select_columns("tokens")
    batch_size, world_size, new_batch_size, new_world_size, epoch = numbers
    before = ranks(data, batch_size, world_size, shuffle=True, lanes=lanes, threads=1)
    for loader in before:
        loader.set_epoch(epoch)
    steps = steps_of(before, 1)
    after = ranks(pickle.loads(pickle.dumps(data)), new_batch_size, new_world_size, threads=1)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    steps += steps_of(after)
    assert steps == cut_into(sequence_of(data, epoch, shuffle=True, lanes=lanes), steps)


@METHODS
@pytest.mark.parametrize(("lanes", "topics"), [(0, 10), (256, 5)])
def test_packs_of_sorted_documents_mix_topics_and_change(method, lanes, topics):
    lengths = np.random.default_rng(0).integers(1, 4, 40_000)
    data = documents(lengths, block=50).pack("tokens", 32, method=method)
    first, second = ([rows_in(pack) for pack in packs_of(data, e, lanes=lanes)] for e in (0, 1))
    assert np.mean([len({row // 400 for row in rows}) for rows in first]) > topics
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 0.01 * len(data)


def test_best_fit_changes_even_if_no_two_rows_have_the_same_length():
    lengths = np.random.default_rng(0).permutation(300) + 1
    data = documents(lengths).pack("tokens", 1000, method="best_fit")
    first, second = ({frozenset(rows_in(pack)) for pack in packs_of(data, e)} for e in (0, 1))
    assert len(first & second) < 0.3 * len(data)


def test_ids_are_places_and_records_name_the_documents():
    loader = stoker.Loader(documents([2] * 50).pack("tokens", 4), 5, shuffle=True)
    batch = next(iter(loader))
    assert batch.ids.tolist() == [0, 1, 2, 3, 4]
    for tokens, records in zip(batch["tokens"], loader.records(0), strict=True):
        assert set(records.split("; ")) == {f"row {row}" for row in rows_in(tokens)}


@pytest.mark.parametrize(("world_size", "blend"), [(7, False), (16, False), (7, True)])
def test_ranks_read_separate_blocks_of_concatenated_packs(world_size, blend, monkeypatch):
    monkeypatch.setattr(blended, "_WINDOW_EPOCHS", 1)
    data = documents(log_normal(40_000, 2, 0.3), block=40)
    data = (stoker.blend([data], length=39_999) if blend else data).pack("tokens", 16)
    blocks = 0
    for loader in ranks(data, 64, world_size, shuffle=True, lanes=256, threads=1):
        tokens = np.concatenate([batch["tokens"][batch["mask"]] for batch in loader])
        blocks += len(np.unique(tokens // ROW // 40))
    assert blocks < (1.5 if blend else 1.3) * 1000


@pytest.mark.parametrize("lanes", [0, 16])
def test_a_batch_looks_up_few_lengths_in_a_large_corpus(lanes, monkeypatch):
    monkeypatch.setattr(pack_windows, "WINDOW_ROWS", 512)
    monkeypatch.setattr(pack_windows, "_LANE_ROWS", 512)
    data = documents(np.full(60_000, 3), block=1000).pack("tokens", 10)
    lengths, looked_up = type(data._node.plan.sizes.lengths), []
    at = lengths.at
    monkeypatch.setattr(lengths, "at", lambda *args: looked_up.append(len(args[1])) or at(*args))
    stoker.Loader(data, 2, shuffle=True, lanes=lanes).rebuild(8000, epoch=7)
    assert 0 < sum(looked_up) < 5000


@METHODS
def test_a_blend_of_whole_passes_is_packed_exactly(method):
    data = blended_documents(repetitions=[1, 3])
    packed = data.pack("tokens", 64, method=method, overlong="split")
    for epoch, lanes in enumerate([0, 4]):
        tokens = chain(*packs_of(packed, epoch, lanes=lanes))
        assert sorted(tokens) == sorted(chain(*data["tokens"]))


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_packed_blend_continues_the_blends_sequence(overlap):
    data = blended_documents(weights=[1, 1], length=100)
    packed = data.pack("tokens", 32, separator=7, overlap=overlap)
    data = data.select_columns("tokens")
    rows = (sequence_of(data, epoch, shuffle=True, lanes=0) for epoch in range(12))
    stream = [token for _, tokens in chain(*rows) for token in [*tokens, 7]]
    expected = (stream[start : start + 32] for start in range(0, len(stream), 32 - overlap))
    for epoch in range(6):
        assert sorted(packs_of(packed, epoch, lanes=0)) == sorted(islice(expected, len(packed)))


@pytest.mark.parametrize(("method", "lanes"), [("concat", 4), ("best_fit", 0)])
def test_a_packed_blend_draws_all_rows_equally_often(method, lanes, monkeypatch):
    # Many windows end, each of which leaves out or repeats a few rows.
    monkeypatch.setattr(blended, "_WINDOW_EPOCHS", 2 + lanes)
    data = blended_documents(weights=[1, 1], length=600).pack(
        "tokens", 128, method=method, overlong="truncate"
    )
    tokens = np.concatenate([*chain(*(packs_of(data, epoch, lanes=lanes) for epoch in range(16)))])
    draws = Counter(tokens[tokens % ROW == 1].tolist())
    counts = [draws[row * ROW + 1] for row in range(400)]
    assert np.mean(counts) - 4 < min(counts) <= max(counts) < np.mean(counts) + 4
    assert abs(2 * sum(counts) / draws.total() - 1) < 0.03
    assert len(rows_in(tokens[tokens >= SOURCE])) == 30


def test_a_late_epoch_of_a_packed_blend_needs_no_earlier_one():
    data = blended_documents(weights=[1, 1], length=100).pack("tokens", 32)
    assert [len(pack) for pack in packs_of(data, 10**9, lanes=4)] == [32] * len(data)


def test_phases_are_not_packed():
    phase = stoker.blend({"a": documents([1, 2])}, length=3)
    with pytest.raises(OptionError, match="Pack each source"):
        stoker.phases([phase, phase]).pack("tokens", 4)


def test_a_selection_of_packs_keeps_its_contents():
    data = PACKS["concat"]().select(range(5, 25))
    for selection in (data, stoker.blend([data])):
        assert sorted(packs_of(selection, 3)) == sorted(data["tokens"].tolist())


def test_a_blend_gives_each_pass_over_its_packs_a_shuffle():
    sources = [documents(log_normal(40, 5), source).pack("tokens", 16) for source in range(2)]
    fused = stoker.blend(sources, repetitions=[2, 1])
    merged = stoker.blend([source.map(dict) for source in sources], repetitions=[2, 1])
    assert comparable(packs := packs_of(fused)) == comparable(packs_of(merged))
    assert len({*map(tuple, packs)}) > 0.9 * len(packs)
    assert sorted(chain(*packs)) == sorted(
        chain(*tokens_of(log_normal(40, 5)) * 2, *tokens_of(log_normal(40, 5), 1))
    )


def many_documents(count, **options):
    return documents(np.arange(count) ** 2 % 11 + 1, **options)


GOLDEN_PACKS = {
    "concat": lambda: many_documents(70_000, block=700).pack("tokens", 64, overlap=1),
    "best fit": lambda: many_documents(70_000, block=700).pack("tokens", 64, method="best_fit"),
    "blend, then concat": lambda: stoker.blend(
        [many_documents(9000, block=70), many_documents(500, source=1)], [3, 1], 5000
    ).pack("tokens", 64),
    "blend, then best fit": lambda: stoker.blend(
        [many_documents(9000, block=70), many_documents(500, source=1)], [3, 1], 5000
    ).pack("tokens", 64, method="best_fit"),
}
# The CRC-32 of two batches, for 0, 6, 64 and 256 lanes. Saved states depend on these.
GOLDEN = {
    "concat": [3915802497, 3064313910, 2875965194, 3057958226],
    "best fit": [2225779672, 749392738, 1757732376, 386599343],
    "blend, then concat": [4123702917, 652439875, 243955984, 4182149248],
    "blend, then best fit": [4159873430, 4169560566, 1034245085, 325858268],
}


def golden_values(kind):
    data, values = GOLDEN_PACKS[kind](), []
    for lanes in (0, 6, 64, 256):
        loader = stoker.Loader(data, 3, shuffle=True, seed=5, lanes=lanes)
        batches = [loader.rebuild(step, epoch=2)["tokens"] for step in (0, len(loader) - 2)]
        values.append(zlib.crc32(np.array(batches, "<i8").tobytes()))
    return values


@pytest.mark.parametrize("kind", GOLDEN)
def test_the_order_of_packs_is_frozen(kind):
    assert golden_values(kind) == GOLDEN[kind]


def test_the_windows_of_a_billion_documents_are_frozen():
    rows = pack_windows.sample_rows(12_345, 10**9)
    assert (len(rows), zlib.crc32(rows.astype("<i8").tobytes())) == (32768, 2173916507)


def test_blocks_that_are_read_forwards_have_a_frozen_order():
    starts = np.arange(0, 60_001, 60)
    chunks = pack_windows.Chunks(np.full(50, 20), starts, np.arange(1000) % 7 + 900, 120, True)
    order = pack_windows.LaneWindows(chunks, 9030, 100, 16, 1, in_sequence=True)
    # Each window is one entry, so a pack's first piece gives its place in the joined windows.
    epoch = order.order(100, lambda n: window_of(order.offsets[n : n + 2], np.array([n]), 0))
    layout = Layout(*_native.lay_out_packs([epoch], None, *[np.arange(9030)] * 2))
    packs = (order.offsets[layout.rows] + layout.starts)[layout.segments == 1] // 100
    values = np.concatenate([packs, order.offsets, order.rows(9)])
    assert zlib.crc32(values.astype("<i8").tobytes()) == 2698689149
