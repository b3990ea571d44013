"""Packs of raw text: endless streams in a blend, exact epochs alone, and the cache of counts."""

import csv
import gzip
import hashlib
import io
import json
import pickle
import re
import shutil
import tarfile
import threading
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import stoker
from stoker.cli.main import main
from stoker.dataset.ops.pack import documents as documents_module
from stoker.dataset.ops.pack import reader, recount_progress
from stoker.dataset.ops.pack.counts import save_token_counts
from stoker.dataset.ops.pack.pool import POOL
from stoker.dataset.ops.tokenize import Tokenize
from stoker.order import lanes as lanes_module
from stoker.order.streams import Corpus, DocumentOrder, locate_packs

# One token for each character, so that a pack can be read as text. The separator is "$".
ALPHABET = "$0123456789abc"
TOKENIZER = Tokenizer(models.BPE({letter: n for n, letter in enumerate(ALPHABET)}, []))
ENDLESS = 10**9


def texts_of(count, seed=0, letter="a"):
    """Returns documents that each start with their number. Some end in the separator."""
    lengths = np.random.default_rng(seed).lognormal(2, 1, count).astype(int) + 1
    return [f"{n}{letter * length}{'$' * (n % 7 == 0)}" for n, length in enumerate(lengths)]


def as_text(ids):
    return np.frombuffer(ALPHABET.encode(), np.uint8)[ids].tobytes().decode()


def ended(texts):
    return [text.removesuffix("$") + "$" for text in texts]


def whole_documents(text):
    return re.findall(r"[^$]*\$", text)


def packs_of(data, length=64, **options):
    data = data if isinstance(data, stoker.Dataset) else stoker.open(data)
    return data.tokenize(TOKENIZER).pack("input_ids", length, separator=0, **options)


def endless(packs, length=ENDLESS):
    return stoker.blend([packs], [1], length)


def take(loader, steps, field="input_ids"):
    return np.concatenate([batch[field] for batch in islice(loader, steps)])


def by_position(data, count, world_size=1, batch_size=4, state=None, **options):
    """Reads the next `count` packs with all the ranks of a job, and returns them by position."""
    packs = {}
    for rank in range(world_size):
        options = {"prefetch": 0, **options, "rank": rank, "world_size": world_size}
        loader = stoker.Loader(data, batch_size, **options)
        if state is not None:
            loader.load_state_dict(state)
        for batch in islice(loader, -(-count // (batch_size * world_size))):
            ids = batch["input_ids"][batch.valid]
            packs |= dict(zip(batch.ids[batch.valid].tolist(), map(as_text, ids), strict=True))
    return packs


def write_parquet(path, texts):
    table = pa.table({"text": pa.array(texts, pa.string())})
    pq.write_table(table, path, row_group_size=50, write_statistics=False)


def write_arrow(path, texts):
    pyarrow.feather.write_feather(pa.table({"text": texts}), path, "zstd", chunksize=50)


def write_jsonl(path, texts):
    data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def write_csv(path, texts):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(texts)])


def write_lines(path, texts):
    path.write_text("\n".join(texts))


def write_tar(path, texts):
    with tarfile.open(path, "w") as tar:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.text")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))


WRITERS = {
    "parquet": write_parquet,
    "arrow": write_arrow,
    "jsonl": write_jsonl,
    "jsonl.gz": write_jsonl,
    "csv": write_csv,
    "txt": write_lines,
    "tar": write_tar,
}


def write_shards(folder, texts, suffix="parquet", cuts=(0.1, 0.15, 0.6)):
    folder.mkdir(exist_ok=True)
    bounds = [0, *(int(cut * len(texts)) for cut in cuts), len(texts)]
    for number in range(len(bounds) - 1):
        WRITERS[suffix](folder / f"{number}.{suffix}", texts[bounds[number] : bounds[number + 1]])
    return folder


@pytest.fixture
def tokenized(monkeypatch):
    """Counts how often each row is tokenised."""
    counter, fetch = Counter(), Tokenize.fetch

    def counting_fetch(self, request):
        counter.update(request.rows.tolist())
        return fetch(self, request)

    monkeypatch.setattr(Tokenize, "fetch", counting_fetch)
    return counter


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    texts = texts_of(1100)
    return texts, write_shards(tmp_path_factory.mktemp("text"), texts)


def first_passes(data, texts, lanes=4):
    """Returns each lane's documents, for about two passes."""
    turns = 2 * sum(map(len, texts)) // (64 * lanes)
    loader = stoker.Loader(endless(packs_of(data)), lanes * turns, shuffle=True, lanes=lanes)
    packs = loader.rebuild(0)["input_ids"]
    return [whole_documents(as_text(packs[lane::lanes])) for lane in range(lanes)]


def assert_lanes_divide(by_lane, texts):
    """Checks that the lanes have all the texts, and none twice in the first half of a pass."""
    assert {text for documents in by_lane for text in documents} == set(ended(texts))
    heads = [text for documents in by_lane for text in documents[: len(texts) // 8]]
    assert len(set(heads)) == len(heads)


@pytest.mark.parametrize("suffix", WRITERS)
def test_lanes_divide_the_documents_of_every_format(tmp_path, suffix):
    texts = texts_of(1030)
    data = stoker.open(write_shards(tmp_path, texts, suffix))
    if suffix == "tar":
        data = data.decode(text=stoker.Text())
    assert_lanes_divide(first_passes(data, texts), texts)


@pytest.mark.parametrize("view", ["memory", "filter", "scattered", "reversed", "map"])
def test_lanes_divide_the_documents_under_views(tmp_path, view):
    texts = texts_of(1400)
    data = stoker.open({"text": texts} if view == "memory" else write_shards(tmp_path, texts))
    if view == "filter":
        data = data.filter(lambda row: "77" not in row["text"])
    elif view == "scattered":
        data = data.select(np.random.default_rng(0).permutation(1400)[:1100])
    elif view == "reversed":
        data = data.select(slice(1200, 100, -1))
    elif view == "map":
        data = data.map(lambda row: {"text": row["text"].replace("a", "bc")})
    assert_lanes_divide(first_passes(data, kept := data["text"]), kept)


@settings(max_examples=15)
@given(st.data())
def test_every_pass_gives_each_document_to_one_stream(data):
    counts = np.array(data.draw(st.lists(st.integers(1, 900), min_size=1, max_size=6)))
    sizes = [data.draw(st.sampled_from([1, 1000, 1 << 22, 1 << 40])) for _ in counts]
    starts = np.cumsum([0, *counts])
    blocks = np.union1d(starts, np.arange(0, starts[-1], 130))
    corpus = Corpus.of(starts, np.array(sizes), blocks, data.draw(st.sampled_from([0, 1, 37])))
    lanes = data.draw(st.integers(1, 12))
    streams = corpus.stream_count(lanes)
    passes = [[], []]
    for stream in range(streams):
        order, start = DocumentOrder(corpus, 5, lanes, stream), 0
        for number, found in enumerate(passes):
            if count := order._planned(number).offsets[-1]:
                found += order.documents(start, count).tolist()
            start += count
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(starts[-1]))
    # Lanes that share a stream take each of its packs once.
    stream_numbers, packs = locate_packs(np.arange(3 * lanes), lanes, streams)
    for stream in range(streams):
        taken = packs[stream_numbers == stream]
        assert taken.tolist() == list(range(len(taken))) != []


@pytest.mark.parametrize("overlap", [0, 1])
def test_an_unshuffled_stream_repeats_the_documents_in_order(overlap):
    texts = [*texts_of(30), "", "9" * 500]
    data = endless(packs_of({"text": texts}, 50, overlap=overlap))
    batch = next(iter(stoker.Loader(data, 60)))
    expected = "".join(ended(filter(None, texts))) * 5
    starts = range(0, 60 * (50 - overlap), 50 - overlap)
    assert [as_text(ids) for ids in batch["input_ids"]] == [expected[n : n + 50] for n in starts]
    for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        pieces = re.findall(r"[^$]*\$|[^$]+", as_text(ids))
        assert positions.tolist() == [n for piece in pieces for n in range(len(piece))]


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_corpus_with_fewer_documents_than_lanes_is_repeated_evenly(count):
    texts = texts_of(count)
    loader = stoker.Loader(endless(packs_of({"text": texts})), 8, shuffle=True, lanes=64)
    seen = Counter(whole_documents(as_text(take(loader, 8))))
    assert seen.keys() == set(ended(texts))
    assert max(seen.values()) - min(seen.values()) <= 1


def test_a_late_pack_of_a_tiny_corpus_is_found_at_once(tokenized):
    text = "".join(ended(texts := texts_of(5)))
    position = ENDLESS - 1
    start = position * 64 % len(text)
    assert (
        as_text(endless(packs_of({"text": texts}))[position]["input_ids"])
        == (text * 9)[start:][:64]
    )
    assert tokenized.total() < 200


def test_nothing_is_tokenised_before_it_is_needed(corpus, cache, tokenized):
    packs = packs_of(corpus[1])
    loader = stoker.Loader(endless(packs), 2, shuffle=True, prefetch=0)
    loader.state_dict(), len(loader), repr(packs), packs.features
    assert not tokenized
    next(iter(loader))
    assert 0 < tokenized.total() < 60


@pytest.mark.parametrize("counted", [False, True])
def test_long_documents_are_tokenised_once_by_any_number_of_threads(
    tmp_path, tokenized, counted, monkeypatch
):
    # Large tasks would prefetch the next pass over this small corpus.
    monkeypatch.setattr("stoker.loader.prefetch._MAX_STEPS_PER_TASK", 4)
    texts = [text * (150 if n % 100 == 1 else 1) for n, text in enumerate(texts_of(1100))]
    packs = packs_of(write_shards(tmp_path, texts), 128)
    steps = sum(map(len, texts)) // 128 // 2 // 2
    if counted:
        steps = len(packs)
        tokenized.clear()
    take(stoker.Loader(packs if counted else endless(packs), 2, shuffle=True, threads=4), steps)
    assert tokenized.total() <= 1.05 * len(tokenized)
    assert max(tokenized[row] for row in range(1, 1100, 100)) <= 1 + (not counted)


def test_each_rank_tokenises_only_its_own_lanes(corpus, cache, tokenized):
    rows = []
    for rank in range(2):
        tokenized.clear()
        options = {"shuffle": True, "lanes": 4, "rank": rank, "world_size": 2, "prefetch": 0}
        take(stoker.Loader(endless(packs_of(corpus[1])), 2, **options), 20)
        rows.append(set(tokenized))
    assert min(map(len, rows)) > 100
    assert not rows[0] & rows[1]


def test_a_small_memory_limit_changes_no_pack(corpus, monkeypatch):
    expected = by_position(endless(packs_of(corpus[1])), 64, shuffle=True)
    POOL.clear()
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "8kB")
    assert by_position(endless(packs_of(corpus[1])), 64, shuffle=True) == expected
    assert POOL.nbytes < 4000


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "lanes": 0}])
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_an_epoch_holds_each_documents_reference_ids_once(tmp_path, method, options):
    # No word occurs twice, so every piece of a pack shows where it comes from.
    bounds = np.cumsum([1, *np.random.default_rng(0).lognormal(2, 1.2, 200).astype(int) + 1])
    texts = [" ".join(map(str, range(*pair))) for pair in pairwise(bounds)]
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(bounds[-1])}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    data = stoker.open(write_shards(tmp_path, texts)).tokenize(tokenizer)
    packs = data.pack("input_ids", 50, separator=0, method=method, overlong="split")
    pieces = [
        ids[segments == segment].tolist()
        for batch in stoker.Loader(packs, 16, **options)
        for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for segment in range(1, segments.max() + 1)
    ]
    found = [token for piece in sorted(pieces) for token in piece]
    assert [token for token in found if token] == [
        n for t in texts for n in tokenizer.encode(t).ids
    ]
    assert found.count(0) == len(texts)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_one_pass_of_tokens_reaches_nearly_all_documents_of_uneven_shards(
    tmp_path, monkeypatch, suffix
):
    # The parts and blocks are scaled down with the corpus, which is sorted by length.
    monkeypatch.setattr(documents_module, "_PART_BYTES", 4096)
    monkeypatch.setattr(lanes_module, "_BLOCK_BYTES", 4096)
    chance = np.random.default_rng(0)
    lengths = np.sort(chance.lognormal(3.5, 0.8, 4100).astype(int) + 1)
    letters = np.array(list("abc"))
    texts = [
        f"{n}{''.join(letters[chance.integers(3, size=size)])}" for n, size in enumerate(lengths)
    ]
    packs = packs_of(write_shards(tmp_path, texts, suffix, (0.002, 0.01, 0.9)), 256)
    loader = stoker.Loader(
        endless(packs), sum(map(len, ended(texts))) // 256, shuffle=True, lanes=8
    )
    ids = loader.rebuild(0)["input_ids"]
    seen = {text for lane in range(8) for text in whole_documents(as_text(ids[lane::8]))}
    assert len(seen) > 0.95 * len(texts)


def two_sources(folders, length=ENDLESS, weights=(2, 1), **options):
    packs = {name: packs_of(stoker.open(path, **options)) for name, path in folders.items()}
    return stoker.blend(packs, list(weights), length)


@pytest.fixture(scope="module")
def folders(corpus, tmp_path_factory):
    small = write_shards(tmp_path_factory.mktemp("small"), texts_of(90, 1, "b"), "jsonl")
    return {"web": corpus[1], "math": small}


def state_at(data, position, **options):
    return stoker.Loader(data, 1, **options).state_dict() | {"position": position}


ORDERS = [{}, {"shuffle": True, "lanes": 0}, {"shuffle": True, "lanes": 6}, {"shuffle": True}]


@pytest.mark.parametrize("order", ORDERS)
def test_resuming_is_exact_on_any_world_size_with_a_warm_or_an_empty_cache(
    folders, tmp_path_factory, monkeypatch, order
):
    monkeypatch.setattr(reader, "_RECOUNT_TOKENS", 2000)
    expected = by_position(two_sources(folders), 540, batch_size=270, **order)
    save_token_counts()

    @settings(max_examples=4)
    @given(st.integers(0, 510), st.integers(1, 3), st.integers(1, 4), st.booleans())
    def check(position, world_size, batch_size, empty):
        with pytest.MonkeyPatch.context() as patch:
            if empty:
                patch.setenv("STOKER_CACHE", str(tmp_path_factory.mktemp("cache")))
            data = two_sources(folders)
            state = state_at(data, position, **order)
            resumed = by_position(data, 6, world_size, batch_size, state)
        assert resumed == {n: expected[n] for n in range(position, position + len(resumed))}

    check()


@settings(max_examples=6)
@given(st.integers(1, 60), st.sampled_from([0, 30]), st.integers(1, 3), st.sampled_from(ORDERS[:3]))
def test_sources_go_on_across_phases_that_are_edited(folders, position, extra, world_size, order):
    def run(first_length, last_weights):
        stages = [two_sources(folders, first_length), two_sources(folders, 90, last_weights)]
        return stoker.phases(stages)

    state = state_at(run(63, (1, 1)), position, **order)
    length = max(position, 3) + extra  # The first phase is cut short or lengthened.
    expected = by_position(run(length, (9, 1)), length + 90, batch_size=200, **order)
    resumed = by_position(run(length, (9, 1)), 60, world_size, 30, state)
    assert resumed == {n: expected[n] for n in range(position, position + len(resumed))}
    # The larger source has not finished a pass, so no document of it has come twice.
    numbers = re.findall(r"\$(\d+)a", " ".join(expected.values()))
    assert len(set(numbers)) == len(numbers) > 200


def test_counts_are_shared_through_the_index_dir(folders, tmp_path, monkeypatch, tokenized):
    def on_a_new_machine(name):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / name))
        tokenized.clear()
        return two_sources(folders, index_dir=tmp_path / "shared")

    loader = stoker.Loader(on_a_new_machine("first"), 20, shuffle=True, lanes=4)
    take(loader, 15)
    state = loader.state_dict()
    expected = take(loader, 1)
    assert len(json.dumps(state)) < 1000
    for damaged in (False, True):
        resumed = stoker.Loader(on_a_new_machine(f"damaged-{damaged}"), 20, prefetch=0)
        resumed.load_state_dict(state)
        np.testing.assert_array_equal(take(resumed, 1), expected)
        assert (tokenized.total() > 600) if damaged else (tokenized.total() < 250)
        for path in (tmp_path / "shared").glob("tokens-v1-*"):
            path.write_bytes(b"\x07" + path.read_bytes()[1:])


def test_a_recount_runs_on_its_own_threads_and_names_the_remedy(corpus, cache, monkeypatch, caplog):
    monkeypatch.setattr(reader, "_RECOUNT_TOKENS", 1000)
    monkeypatch.setattr(recount_progress, "_LOGGED_TOKENS", 5000)
    recount_progress.RECOUNT.clear()
    rows_by_thread, fetch = Counter(), Tokenize.fetch

    def counting_fetch(self, request):
        rows_by_thread[threading.current_thread().name.partition("_")[0]] += len(request.rows)
        return fetch(self, request)

    monkeypatch.setattr(Tokenize, "fetch", counting_fetch)
    assert as_text(endless(packs_of(corpus[1]))[200]["input_ids"]) in "".join(ended(corpus[0]))
    assert rows_by_thread["stoker-count"] > 0.9 * rows_by_thread.total()
    assert "stoker index --tokenizer" in caplog.text


def test_index_counts_ahead_and_a_new_shard_costs_only_itself(tmp_path, cache, tokenized):
    texts = texts_of(300)
    folder = write_shards(tmp_path / "text", texts[:200], "jsonl")
    TOKENIZER.save(str(path := tmp_path / "tokenizer.json"))
    result = CliRunner().invoke(main, ["index", str(folder), "--tokenizer", str(path), "--json"])
    assert json.loads(result.output)["tokens"] == sum(map(len, texts[:200]))
    assert tokenized.total() == 200
    write_jsonl(folder / "00.jsonl", texts[200:])
    tokenized.clear()
    assert len(packs_of(folder)) == -(-sum(map(len, ended(texts))) // 64)
    assert tokenized.total() == 100
    tokenized.clear()
    data = stoker.open(folder).select(range(0, 300, 2)).tokenize(TOKENIZER)
    data.bucket("input_ids")
    len(data.rename_columns({"input_ids": "x"}).pack("x", 999, method="best_fit"))
    assert not tokenized


def test_index_counts_the_sources_of_a_script(tmp_path, corpus, cache):
    TOKENIZER.save(str(path := tmp_path / "tokenizer.json"))
    (tmp_path / "job.py").write_text(
        "import stoker\n"
        f"text = stoker.open({str(corpus[1])!r}).tokenize({str(path)!r})\n"
        "train = stoker.blend([text.pack('input_ids', 64)], [1], 1000)\n"
    )
    result = CliRunner().invoke(main, ["index", f"{tmp_path}/job.py:train"])
    assert f"1,100 documents have {sum(map(len, corpus[0])):,} tokens" in result.output


def test_counts_are_not_used_for_another_tokenizer_or_changed_text(tmp_path, cache):
    def count(tokenizer):
        return stoker.open(path).tokenize(tokenizer).pack("input_ids", 1)["mask"].sum()

    write_lines(path := tmp_path / "a.txt", ["aaaa", "abab"])
    assert count(TOKENIZER) == 8
    merging = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    assert count(merging) == 6
    shutil.copy2(path, tmp_path / "before")
    write_lines(path, ["abab", "abab"])
    shutil.copystat(tmp_path / "before", path)
    assert count(merging) == 4


def test_a_changed_function_under_the_same_key_is_refused(corpus, cache):
    def data(function):
        return endless(packs_of(stoker.open(corpus[1]).map(function), key="v1"))

    data(lambda row: row)[200]
    save_token_counts()
    with pytest.raises(ValueError, match=r"parquet, row \d+ does not have as many tokens.*new key"):
        data(lambda row: {"text": row["text"] + "b"})[100]


@pytest.mark.parametrize("order", [{}, {"shuffle": True, "lanes": 4}])
def test_a_bad_document_is_one_bad_sample_and_shifts_nothing(tmp_path, cache, caplog, order):
    texts = [None if n % 150 == 20 else text for n, text in enumerate(texts_of(1100))]
    folder = write_shards(tmp_path, texts, cuts=())
    left_out = by_position(endless(packs_of(folder, on_error="skip")), 200, batch_size=50, **order)
    assert re.search(
        r"Left a bad document out of the packs: .*0.parquet, row \d*[27]0", caplog.text
    )
    with pytest.raises(stoker.DataError, match=r"0.parquet, row \d*[27]0, field 'text'"):
        by_position(endless(packs_of(folder)), 200, **order)
    good = by_position(endless(packs_of(folder)), 200, 2, 10, on_error="skip", **order)
    bad = sorted(left_out.keys() - good.keys())
    assert 3 <= len(bad) <= 8
    assert good.items() <= left_out.items()
    save_token_counts()
    for position in (bad[-1], bad[-1] + 1):
        data = endless(packs_of(folder))
        state = state_at(data, position, **order)
        resumed = by_position(data, 1, 1, 1, state, on_error="replace")
        assert resumed == ({} if position in bad else {position: left_out[position]})


@pytest.mark.parametrize("text", ["", None])
def test_a_corpus_without_tokens_is_refused(text):
    data = endless(packs_of(pa.table({"text": pa.array([text] * 9, pa.string())}), on_error="skip"))
    with pytest.raises(stoker.DataError, match=r"nothing to pack.*row \d"):
        next(iter(stoker.Loader(data, 2, shuffle=True)))


def test_chats_keep_their_labels():
    template = "{% for m in messages %}{{ m.content }}${% endfor %}"
    chats = [
        [{"role": "user", "content": f"{n}a"}, {"role": "assistant", "content": "b" * (n % 5 + 1)}]
        for n in range(40)
    ]
    data = stoker.open({"messages": chats}).tokenize(TOKENIZER, "messages", template=template)
    packs = data.pack(["input_ids", "labels"], 32, separator=0)
    batch = next(iter(stoker.Loader(endless(packs), 20, shuffle=True)))
    ids, labels = batch["input_ids"], batch["labels"]
    is_answer = (ids == ALPHABET.index("b")) & (batch["position_ids"] > 0)
    assert is_answer.any()
    assert (labels[is_answer] == ids[is_answer]).all()
    assert (labels[(ids != 0) & ~is_answer] == -100).all()


def test_records_name_the_documents_and_a_copy_gives_the_same_packs(corpus):
    texts, folder = corpus
    loader = stoker.Loader(endless(packs_of(folder, 16)), 4, shuffle=True, lanes=4)
    copy = pickle.loads(pickle.dumps(loader))
    packs = take(loader, 3)
    np.testing.assert_array_equal(take(copy, 3), packs)
    for record, ids in zip(loader.records(0), packs, strict=False):
        shard, row = map(int, re.match(r".*?(\d)\.parquet, row (\d+)", record).groups())
        text = ended(texts)[[0, 110, 165, 660][shard] + row]
        assert as_text(ids).startswith(text[:16])


def test_remote_text_gives_the_same_packs_and_shares_its_counts(
    s3, corpus, tmp_path, monkeypatch, tokenized
):
    url, index_dir = s3.upload(corpus[1]), s3.folder()
    expected = by_position(endless(packs_of(corpus[1])), 200, batch_size=200, shuffle=True)
    for position, count in ((0, 200), (190, 4)):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / str(position)))
        tokenized.clear()
        data = endless(packs_of(s3.open(url, index_dir=index_dir)), 200)
        state = state_at(data, position, shuffle=True)
        packs = by_position(data, count, 1, min(count, 50), state, prefetch=2 * (not position))
        assert packs == {n: expected[n] for n in range(position, position + count)}
        save_token_counts()
    assert tokenized.total() < 100


GOLDEN = {
    ("jsonl", 6): "d9178947b89d5f8c",
    ("jsonl.gz", 2): "6afa9c2424fed65c",
    ("tar", 4): "90c4b29a51c6c08f",
    ("csv", 0): "9fc6d70d3762d0ca",
}


@pytest.mark.parametrize(("suffix", "lanes"), GOLDEN)
def test_the_order_is_frozen(tmp_path, monkeypatch, suffix, lanes):
    """Saved states depend on these values. The shards are scaled down, with several parts each."""
    monkeypatch.setattr(documents_module, "_PART_BYTES", 4096)
    monkeypatch.setattr(lanes_module, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(lanes_module, "_WINDOW_BYTES", 1024)
    texts = [f"{n}{'a' * (n * 7919 % 23)}" for n in range(1100)]
    data = stoker.open(write_shards(tmp_path, texts, suffix))
    data = data.decode(text=stoker.Text()) if suffix == "tar" else data
    loader = stoker.Loader(endless(packs_of(data)), 400, shuffle=True, seed=7, lanes=lanes)
    ids = loader.rebuild(0)["input_ids"].astype("<i4")
    assert hashlib.sha256(ids.tobytes()).hexdigest()[:16] == GOLDEN[suffix, lanes]


def test_the_constants_of_the_order_are_frozen():
    assert (documents_module._PART_BYTES, documents_module._MAX_MEASURED_PARTS) == (
        1 << 24,
        1 << 15,
    )
    counts = [
        Corpus.whole(n, size).stream_count(96)
        for n, size in [(511, 1), (9000, 1), (9, 1 << 25), (10**6, 1)]
    ]
    assert counts == [1, 32, 8, 96]
    starts = np.array([0, 300, 310, 1200])
    corpus = Corpus.of(starts, np.array([500, 700, 900]), np.union1d(starts, [100, 700]))
    firsts = [DocumentOrder(corpus, 7, 6, stream).documents(190, 3).tolist() for stream in range(4)]
    assert firsts == [[1116, 880, 1095], [1136, 1018, 1052], [718, 775, 782], [277, 163, 123]]


def test_parquet_parts_weigh_the_bytes_of_their_row_groups(tmp_path, monkeypatch):
    """A file's bytes depend on the version of its writer, so no packs of Parquet are frozen."""
    monkeypatch.setattr(documents_module, "_PART_BYTES", 1)
    write_parquet(path := tmp_path / "a.parquet", sorted(texts_of(200), key=len))
    metadata = pq.read_metadata(path)
    offsets = [metadata.row_group(n).column(0).dictionary_page_offset for n in range(1, 4)]
    corpus = packs_of(path)._node.plan.documents.corpus
    assert corpus.starts.tolist() == [0, 50, 100, 150, 200]
    assert corpus.byte_ranges.starts.tolist() == [0, *offsets, path.stat().st_size]
