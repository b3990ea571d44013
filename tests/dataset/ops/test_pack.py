"""`Dataset.pack`."""

import io
import pickle
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.dataset.ops.pack import index as packing
from stoker.errors import FieldError, OptionError
from stoker.extend import Feature
from stoker.formats.arrow import parquet

from documents import ROW, documents, log_normal, tokens_of
from support import comparable, numbers, ranks, write_shards, write_tar

LENGTHS = st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any)


def segments(data, field="tokens"):
    """Returns the segments of each pack, after checking its added fields and its padding."""
    packs = []
    for row in data:
        ids = row["segment_ids"]
        pieces = [row[field][ids == number].tolist() for number in range(1, ids.max() + 1)]
        padding = [0] * (len(ids) - sum(map(len, pieces)))
        assert ids.tolist() == [n + 1 for n, piece in enumerate(pieces) for _ in piece] + padding
        assert row["position_ids"].tolist() == [k for p in pieces for k in range(len(p))] + padding
        assert (row["mask"] == (ids > 0)).all() and not row[field][ids == 0].any()
        assert all(pieces)
        packs.append(pieces)
    return packs


@given(LENGTHS, st.integers(1, 25), st.sampled_from([None, 7]))
def test_concat_cuts_the_stream_of_all_tokens(lengths, length, separator):
    rows = [row + [separator] * bool(separator) for row in tokens_of(lengths) if row]
    stream = [(number, token) for number, row in enumerate(rows) for token in row]
    expected = []
    for start in range(0, len(stream), length):
        pack = {}
        for number, token in stream[start : start + length]:
            pack.setdefault(number, []).append(token)
        expected.append(list(pack.values()))
    assert segments(documents(lengths).pack("tokens", length, separator=separator)) == expected


@given(LENGTHS, st.integers(1, 25), st.sampled_from(["split", "truncate", "drop"]))
def test_best_fit_matches_a_simple_best_fit_decreasing(lengths, length, overlong):
    rows = tokens_of([*lengths, 1])
    pieces = {
        "split": [row[k : k + length] for row in rows for k in range(0, len(row), length)],
        "truncate": [row[:length] for row in rows if row],
        "drop": [row for row in rows if 0 < len(row) <= length],
    }[overlong]
    packs = []
    for piece in sorted(pieces, key=len, reverse=True):
        fitting = [pack for pack in packs if sum(map(len, pack)) + len(piece) <= length]
        if not fitting:
            packs.append([])
        max(fitting or packs[-1:], key=lambda pack: sum(map(len, pack))).append(piece)
    data = documents([*lengths, 1]).pack("tokens", length, method="best_fit", overlong=overlong)
    assert segments(data) == sorted(map(sorted, packs))


@pytest.mark.parametrize(
    ("median", "sigma", "length"), [(400, 1.0, 2048), (600, 1.3, 4096), (60, 0.6, 8192)]
)
@pytest.mark.parametrize("overlong", ["split", "drop"])
def test_best_fit_wastes_under_two_percent(median, sigma, length, overlong):
    lengths = log_normal(20_000, median, sigma)
    data = documents(lengths).pack("tokens", length, method="best_fit", overlong=overlong)
    kept = lengths[(lengths <= length) | (overlong == "split")].sum()
    assert data["mask"].sum() == kept
    assert 1 - kept / (len(data) * length) < 0.02


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_the_plan_does_not_depend_on_its_chunks(method, monkeypatch):
    def packs():
        source = documents(np.arange(3000) * 7 % 13 * (np.arange(3000) % 100 > 20))
        data = source.pack("tokens", 8, method=method, overlong="split")
        return comparable(data[:]), stoker.Loader(data, 1).state_dict()

    in_one_chunk = packs()
    monkeypatch.setattr(packing, "_CHUNK_ROWS", 17)
    assert packs() == in_one_chunk


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_resume_in_a_packed_epoch_repeats_and_loses_no_token(method):
    lengths = log_normal(300, 20)
    data = documents(lengths).pack("tokens", 64, method=method, overlong="split")
    before = ranks(data, 4, 3, shuffle=True)
    batches = [batch for loader in before for batch in islice(loader, 5)]
    for loader in ranks(data, 7, 2):
        loader.load_state_dict(before[0].state_dict())
        batches += loader
    seen = np.concatenate([b["tokens"][b.valid][b["mask"][b.valid]] for b in batches])
    assert sorted(seen) == list(chain(*tokens_of(lengths)))


def test_over_long_rows_are_refused_or_reported(caplog):
    data = documents([3, 9, 12])
    with pytest.raises(stoker.DataError, match=r"row 1, field 'tokens': its 9 tokens.*overlong="):
        data.pack("tokens", 8, method="best_fit")
    data.pack("tokens", 8, method="best_fit", overlong="drop")
    assert "2 over-long rows are left out" in caplog.text
    assert data.pack("tokens", 8, overlong="truncate")["mask"].sum() == 19
    assert "2 over-long rows are truncated" in caplog.text


def test_several_fields_have_pads_and_separators_of_their_own():
    def label(row):
        tokens = (row["tokens"] % ROW).astype(np.uint16)
        return {"tokens": tokens, "labels": tokens, "pairs": np.stack([tokens, tokens], 1) / 2}

    fields = ["tokens", "labels", "pairs"]
    data = documents([2, 1]).map(label)
    row = data.pack(fields, 6, pad={"labels": -100}, separator={"tokens": 9})[0]
    assert comparable(row["tokens"]) == ("uint16", (6,), [1, 2, 9, 1, 9, 0])
    assert comparable(row["labels"]) == ("int32", (6,), [-100, 2, 9, -100, 9, -100])
    assert row["pairs"].tolist() == [[value] * 2 for value in (0.5, 1, 0, 0.5, 0, 0)]
    uneven = data.map(lambda row: {"labels": row["labels"][:1]})
    with pytest.raises(stoker.DataError, match="row 0, field 'labels': its length is not that"):
        uneven.pack(fields, 6)


def test_nulls_and_empty_lists_give_no_tokens(caplog):
    values = [None, [], [1, 2], None, [3]] + [[]] * 40
    data = numbers(len(values)).map(lambda row: {"tokens": values[row["x"]]})
    assert segments(data.pack("tokens", 2)) == [[[1, 2]], [[3]]]
    assert "2 rows are null" in caplog.text


def arrays(path, lengths):
    """Writes a tar with one .npy array of each length, and opens it."""
    members = {}
    for row, tokens in enumerate(tokens_of(lengths)):
        np.save(file := io.BytesIO(), np.array(tokens))
        members[f"{row}.npy"] = file.getvalue()
    return stoker.open(write_tar(path, members))


def test_lengths_are_measured_once_until_the_file_changes(tmp_path, cache, monkeypatch):
    data = arrays(tmp_path / "a.tar", [3, 4])
    assert len(data.pack("npy", 2)) == 4
    with monkeypatch.context() as patch:
        patch.setattr("stoker.dataset.ops.lengths.scan", None)
        again = stoker.open(tmp_path / "a.tar").pack("npy", 4, method="best_fit")
        assert segments(pickle.loads(pickle.dumps(again)), "npy") == [
            [r] for r in tokens_of([3, 4])
        ]
    assert len(arrays(tmp_path / "a.tar", [5, 4]).pack("npy", 2)) == 5
    assert len(stoker.open(tmp_path / "a.tar").select([1]).pack("npy", 2)) == 2


def test_a_pickled_pack_plans_again_where_the_cache_is_empty(tmp_path, monkeypatch):
    data = arrays(tmp_path / "a.tar", [3, 4]).pack("npy", 2)
    saved = pickle.dumps(data)
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "elsewhere"))
    assert comparable(pickle.loads(saved)[:]) == comparable(data[:])


def test_lengths_after_a_function_are_cached_only_under_a_key(tmp_path, cache):
    source, calls = arrays(tmp_path / "a.tar", [3, 4]), []

    def repeated(times, key):
        def repeat(row):
            calls.append(row)
            return {"npy": np.repeat(row["npy"], times)}

        calls.clear()
        return source.map(repeat).pack("npy", 7, key=key)

    assert [len(repeated(times, None)) for times in (1, 2)] == [1, 2]
    assert len(repeated(2, "v1")) == 2 and len(calls) == 4
    assert len(repeated(2, "v1")) == 2 and len(calls) == 2  # Only to check the key.
    with pytest.raises(OptionError, match="give pack a new key"):
        list(stoker.Loader(repeated(3, "v1"), 1, on_error="skip"))
    assert len(repeated(3, "v2")) == 3
    for count in (2, 4):
        data = source.decode(npy=lambda _, count=count: np.ones(count))
        assert len(data.pack("npy", 1)) == 2 * count


def test_a_bad_row_raises_during_planning_unless_it_is_skipped(caplog):
    data = documents([2, 3, 4], bad=[1])
    with pytest.raises(stoker.DataError, match="row 1"):
        data.pack("tokens", 4)
    packed = data.pack("tokens", 6, on_error="skip")
    assert segments(packed) == [tokens_of([2, 0, 4])[::2]]
    assert "1 bad rows are left out. The first: row 1" in caplog.text
    with pytest.raises(KeyError, match="typo"):
        documents([2, 3]).map(lambda row: row["typo"]).pack("tokens", 4, on_error="skip")


def test_a_row_that_becomes_bad_later_makes_its_packs_bad():
    source = documents([4, 6, 2, 4])
    data = source.pack("tokens", 4)
    intact_tokens = data[:]["tokens"]
    source._node.source.bad.append(1)
    for batch_size in (1, 4):
        batches = list(stoker.Loader(data, batch_size, on_error="skip"))
        assert [i for batch in batches for i in batch.ids[batch.valid]] == [0, 3]
        assert all((batch["tokens"] == intact_tokens[batch.ids]).all() for batch in batches)
    with pytest.raises(stoker.DataError, match="row 1"):
        data[2]


def test_packs_are_a_dataset_like_any_other():
    torch = pytest.importorskip("torch")
    data = documents([3, 4, 5]).pack("tokens", 4)
    assert data.features["tokens"] == stoker.Value("int64", (4,))
    assert data[:0]["tokens"].shape == (0, 4)
    assert data.decode(mask=stoker.Value("float32"))[0]["mask"].dtype == np.float32
    assert len(data.filter(lambda row: row["segment_ids"].max() > 1, ["segment_ids"])) == 2
    assert (data.pack("tokens", 6)["tokens"].ravel() == data["tokens"].ravel()).all()
    after_torch_map = (
        documents([3, 4, 5]).with_format("torch").map(lambda row: row).pack("tokens", 4)
    )
    assert torch.equal(after_torch_map[:]["tokens"], torch.from_numpy(data["tokens"]))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_with_lanes_a_rank_packs_mostly_its_own_blocks(method, monkeypatch):
    monkeypatch.setattr("stoker.dataset.ops.pack.plan._BLOCK_TOKENS", 1 << 15)
    data = documents(log_normal(100_000, 6, 0.3), block=500).pack(
        "tokens", 16, method=method, overlong="split"
    )
    for loader in ranks(data, 256, 4, shuffle=True, lanes=4):
        batches = [set((batch["tokens"][batch["mask"]] // ROW // 500).tolist()) for batch in loader]
        assert len(set().union(*batches)) < 1.6 * 200 / 4
        assert max(len(previous | current) for previous, current in pairwise(batches)) < 40


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.pack("token", 4), FieldError, "Did you mean 'tokens'"),
        (lambda d: d.pack("x", 4), OptionError, "lists of numbers"),
        (lambda d: d.map(lambda _: {"t": "abc"}).pack("t", 4), OptionError, "tokens with tokenize"),
        (lambda d: d.pack("tokens", 0), OptionError, "at least 1"),
        (lambda d: d.pack("tokens", 2**40), OptionError, "at most"),
        (lambda d: d.pack("tokens", 4, method="bestfit"), OptionError, "Did you mean 'best_fit'"),
        (lambda d: d.pack("tokens", 4, pad=0.5), OptionError, "whole number"),
        (lambda d: d.pack("tokens", 4, pad=None), OptionError, "must be a number"),
        (lambda d: d.pack("tokens", 1, overlong="drop"), OptionError, "nothing to pack"),
        (lambda d: d.select([]).pack("tokens", 4), OptionError, "no rows"),
        (lambda d: d.pack("tokens", 4).pack("mask", 4), OptionError, "none named"),
        (lambda d: d.map(min, random=True).pack("tokens", 4), OptionError, "after pack"),
    ],
)
def test_bad_options_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(documents([2, 3]))


@pytest.mark.parametrize("fields", [["tokens", "position_ids", "segment_ids", "mask"], ["mask"]])
def test_a_blend_of_packs_holds_the_packs_of_its_sources(fields):
    raw = [documents(log_normal(60, 5), source) for source in range(2)]
    sources = [
        raw[0].pack("tokens", 16, pad=-1, separator=3),
        raw[1].pack("tokens", 16, pad=-2, method="best_fit", overlong="split"),
    ]
    expected = [source[:] for source in sources]
    raw[1]._node.source.bad.append(7)
    data = stoker.blend(sources).select_columns(fields)
    batches = list(stoker.Loader(data, 9, on_error="replace"))
    assert sum(batch.valid.sum() for batch in batches) == len(data) - ("tokens" in fields)
    for batch in batches:
        for i, (source, row) in enumerate(zip(batch.sources, batch.source_ids, strict=True)):
            assert all((batch[name][i] == expected[source][name][row]).all() for name in fields)


@pytest.mark.parametrize("options", [{}, {"method": "best_fit", "separator": 1, "pad": -1}])
@pytest.mark.parametrize("kind", ["int32", "uint8", "nulls"])
def test_tokens_read_in_place_equal_decoded_ones(options, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_STEP_BYTES", 256)
    rows = [None if kind == "nulls" and n == 50 else [n] * (n % 13) for n in range(200)]
    lists = pa.array(rows, pa.list_(pa.uint8() if kind == "uint8" else pa.int32()))
    pq.write_table(pa.table({"a": lists, "b": lists}), tmp_path / "a.parquet", 70)
    data = stoker.open(tmp_path).select(range(199, 5, -2)).rename_columns({"a": "tokens"})
    direct, decoded = (
        source.pack(["b", "tokens"], 16, **options) for source in (data, data.map(dict))
    )
    order = np.random.default_rng(0).permutation(len(direct))
    for chosen in (order, order[:1], slice(2, 9)):
        assert comparable(direct[chosen]) == comparable(decoded[chosen])


@pytest.fixture
def letters(tmp_path):
    """Ten rows of 1 to 10 letters."""
    members = {f"{row}.txt": b"x" * (row + 1) for row in range(10)}
    return stoker.open(write_tar(tmp_path / "letters.tar", members))


def count_tokens(packs):
    return int(packs[:]["mask"].sum())


def test_one_key_can_be_shared_by_sources_and_fields_that_differ_only_in_functions(letters):
    def sized(times):
        return letters.map(lambda row: {"t": [1] * times * len(row["txt"])})

    assert count_tokens(stoker.blend([sized(1), sized(2)]).pack("t", 16, key="v1")) == 165
    both = letters.map(lambda row: {"a": [1] * len(row["txt"]), "b": [2, 2]})
    for name, count in {"a": 55, "b": 20}.items():
        assert count_tokens(both.rename_columns({name: "t"}).pack("t", 16, key="v1")) == count


@pytest.mark.parametrize("kind", ["function", "decoder", "feature"])
def test_a_plan_is_not_cached_if_user_code_decodes_the_field(letters, kind):
    class Tokenizer:
        def __init__(self, min_length):
            self.min_length = min_length

        def decode_example(self, text):
            return np.ones(len(text) * (len(text) >= self.min_length), np.int32)

    @dataclass(frozen=True)
    class Tokens(Feature):
        tokenizer: Tokenizer

        def decode(self, column, context):
            return context.each(column, self.tokenizer.decode_example)

    for min_length, count in {6: 40, 0: 55}.items():
        tokenizer = Tokenizer(min_length)
        override = {
            "function": tokenizer.decode_example,
            "decoder": tokenizer,
            "feature": Tokens(tokenizer),
        }[kind]
        data = letters.decode(txt=override).rename_columns({"txt": "t"})
        assert count_tokens(data.pack("t", 16)) == count


def test_random_decoding_before_pack_is_refused(tmp_path):
    data = stoker.open(write_shards(tmp_path, 4)).decode(jpg=stoker.Image(size=4, flip=0.5))
    patches = data.map(lambda row: {"t": row["jpg"].reshape(4, -1)})
    for random_data in (patches, stoker.blend([patches, patches])):
        with pytest.raises(OptionError, match="would not be random"):
            random_data.pack("t", 8)
    labels = data.select_columns("cls").map(lambda row: {"t": [row["cls"]] * 2})
    assert count_tokens(labels.pack("t", 8)) == 8


@dataclass(frozen=True)
class RandomTokens(Feature):
    def decode(self, column, context):
        return [np.full(3, key % 1000) for key in context.keys().tolist()]


@pytest.mark.parametrize("options", [{}, {"key": "v1", "on_error": "skip"}])
def test_a_users_feature_that_asks_for_keys_is_refused_before_pack(letters, options):
    data = letters.decode(txt=RandomTokens())
    nested = stoker.open({"s": [{"t": b"a"}]}).decode(s={"t": RandomTokens()})
    for random_data in (
        data,
        stoker.blend([data, data]),
        nested.map(lambda r: {"txt": r["s"]["t"]}),
    ):
        with pytest.raises(OptionError, match=r"RandomTokens.* would not be random"):
            random_data.pack("txt", 8, **options)
    assert len(data.bucket("txt")) == 10
    loader = stoker.Loader(documents([3, 4]).pack("tokens", 3).decode(tokens=RandomTokens()), 3)
    assert comparable(list(loader)) != comparable(list(loader))
