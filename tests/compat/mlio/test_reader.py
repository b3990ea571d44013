import dataclasses
import gc
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.compat import mlio

from mlio_support import ChunkedStore, batches, covers, lines, params, values
from support import picture, run_python

Last, Bad = mlio.LastExampleHandling, mlio.BadExampleHandling


def numbered_lines(count, start=0):
    return "".join(f"{number}\n" for number in range(start, start + count))


def csv_reader(stores, batch_size=100, **options):
    return mlio.CsvReader(
        params(stores, batch_size, **options), mlio.CsvParams(header_row_index=None)
    )


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("stoker-mlio")}


def test_every_parameter_has_a_test_of_its_effect():
    tested = {
        field
        for path in Path(__file__).parent.glob("test_*.py")
        for name, test in runpy.run_path(str(path)).items()
        if name.startswith("test_")
        for field in getattr(test, "fields", ())
    }
    classes = [getattr(mlio, name) for name in mlio.__all__ if name.endswith("Params")]
    assert len(classes) == 4
    assert tested == {field.name for cls in classes for field in dataclasses.fields(cls)}


@covers("dataset", "batch_size")
def test_batches_run_across_stores():
    stores = [numbered_lines(3), "", numbered_lines(4, 3)]
    assert batches(csv_reader(stores, 2)) == [[0, 1], [2, 3], [4, 5], [6]]
    assert batches(csv_reader(stores, 5)) == [[0, 1, 2, 3, 4], [5, 6]]


def test_peek_read_schema_and_reset():
    reader = csv_reader(numbered_lines(3), 2)
    assert reader.read_schema() == mlio.Schema([mlio.Attribute("1", mlio.DataType.INT64, (2, 1))])
    assert reader.num_bytes_read == 0
    first = reader.peek_example()
    assert reader.peek_example() is first and reader.read_example() is first
    assert reader.num_bytes_read == 4
    assert batches(reader) == [[2]] and reader.num_bytes_read == 6
    assert reader.read_example() is None and reader.peek_example() is None and batches(reader) == []
    reader.reset()
    assert reader.num_bytes_read == 0 and reader.peek_example()
    reader.reset()
    assert values(reader) == [0, 1, 2]


def test_an_empty_dataset_has_no_schema_and_no_examples():
    for stores in ([], [""]):
        assert (
            csv_reader(stores).read_schema() is None and csv_reader(stores).read_example() is None
        )


@covers("last_example_handling")
@pytest.mark.parametrize("handling", Last)
def test_the_last_example(handling, caplog):
    reader = csv_reader(numbered_lines(4, 1), 3, last_example_handling=handling)
    tails = {"NONE": [([4], 0)], "DROP": [], "PAD": [([4, 0, 0], 2)]}
    actual = [(np.ravel(example[0]).tolist(), example.padding) for example in reader]
    assert actual == [([1, 2, 3], 0), *tails[handling.name.removesuffix("_WARN")]]
    assert len(caplog.records) == handling.name.endswith("WARN")


@covers("bad_example_handling")
@pytest.mark.parametrize("handling", list(Bad)[1:])
def test_bad_examples(handling, caplog):
    reader = csv_reader("1\nx\n3\n4\n5\n6\n", 3, bad_example_handling=handling)
    first = [] if handling.name.startswith("SKIP") else [([1, 3, 0], 1)]
    actual = [(np.ravel(example[0]).tolist(), example.padding) for example in reader]
    assert actual == [*first, ([4, 5, 6], 0)]
    assert len(caplog.records) == handling.name.endswith("WARN")


def test_a_bad_instance_is_named_and_raised_until_a_reset(tmp_path):
    (tmp_path / "a.csv").write_text("1\n\nx\n3\n")
    reader = csv_reader(mlio.File(tmp_path / "a.csv"), 1)
    for _ in range(2):
        assert reader.read_example()[0].item() == 1
        for _ in range(2):
            with pytest.raises(mlio.InvalidInstanceError, match=r"a\.csv, line 3: in column '1'"):
                reader.read_example()
        reader.reset()


def test_both_kinds_of_padding_add_up():
    options = {"bad_example_handling": Bad.PAD, "last_example_handling": Last.PAD}
    example = csv_reader("1,a\nx,b\n", 4, **options).read_example()
    assert example.padding == 3 and np.ravel(example[1]).tolist() == ["a", "", "", ""]


@covers("warn_bad_instances")
@pytest.mark.parametrize("warn", [False, True])
def test_warnings_for_each_bad_instance(warn, caplog):
    values(csv_reader("1\nx\ny\n", bad_example_handling=Bad.PAD, warn_bad_instances=warn))
    assert [("line 2" in m, "line 3" in m) for m in caplog.messages] == warn * [(1, 0), (0, 1)]


@covers(
    "num_instances_to_skip", "num_instances_to_read", "shard_index", "num_shards", "sample_ratio"
)
@given(
    skip=st.integers(0, 120),
    limit=st.none() | st.integers(0, 500),
    shards=st.integers(0, 3),
    index=st.integers(0, 2),
    percent=st.none() | st.sampled_from([1, 29, 50, 99]),
    step=st.sampled_from([37, 500, 5000]),
    size=st.integers(20, 150),
)
def test_the_order_is_skip_limit_shard_sample(skip, limit, shards, index, percent, step, size):
    index %= max(shards, 1)
    expected = list(range(470))[skip:][:limit][index :: max(shards, 1)]
    if percent:
        blocks = [expected[start : start + 100] for start in range(0, len(expected), 100)]
        expected = [row for block in blocks for row in block[: percent * len(block) // 100]]
    reader = csv_reader(
        [
            ChunkedStore(numbered_lines(70).encode(), step),
            ChunkedStore(numbered_lines(400, 70).encode(), step),
        ],
        size,
        num_instances_to_skip=skip,
        num_instances_to_read=limit,
        shard_index=index,
        num_shards=shards,
        sample_ratio=percent and percent / 100,
    )
    assert batches(reader) == [
        expected[start : start + size] for start in range(0, len(expected), size)
    ]


@covers("shuffle_instances", "shuffle_seed")
def test_shuffling_comes_after_sharding_and_follows_the_seed():
    def order(**options):
        return values(csv_reader(numbered_lines(200), num_shards=2, **options))

    seeded = order(shuffle_instances=True, shuffle_seed=1)
    assert sorted(seeded) == order(shuffle_seed=1) == list(range(0, 200, 2))
    assert seeded == order(shuffle_instances=True, shuffle_seed=1)
    assert seeded != order(shuffle_instances=True, shuffle_seed=2)
    assert order(shuffle_instances=True) != order(shuffle_instances=True)


@covers("shuffle_window")
@pytest.mark.parametrize("window", [0, 1, 2, 10, 299, 300, 1000])
def test_the_window_bounds_how_early_a_row_can_come(window):
    options = {"shuffle_instances": True, "shuffle_window": window, "shuffle_seed": 3}
    stores = (ChunkedStore(numbered_lines(300).encode(), step) for step in (11, 200, 10_000))
    order, *others = (values(csv_reader(store, **options)) for store in stores)
    assert others == [order, order] and sorted(order) == list(range(300))
    max_advance = max(row - position for position, row in enumerate(order))
    assert max_advance == window - 1 if 0 < window <= 10 else max_advance > 200


@covers("reshuffle_each_epoch")
@pytest.mark.parametrize("reshuffle", [False, True])
def test_reshuffling(reshuffle):
    reader = csv_reader(numbered_lines(50), shuffle_instances=True, reshuffle_each_epoch=reshuffle)
    first = values(reader)
    reader.reset()
    assert (values(reader) != first) == reshuffle


def image_reader(on_open, count, **options):
    stores = [ChunkedStore(picture(), 10_000, on_open) for _ in range(count)]
    dimensions = mlio.ImageReaderParams(image_dimensions=(3, 8, 8))
    return mlio.ImageReader(params(stores, 1, **options), dimensions)


@covers("num_prefetched_examples")
@pytest.mark.parametrize("depth", [1, 5])
def test_examples_are_prefetched_up_to_the_depth(depth):
    opened = threading.Semaphore(0)
    reader = image_reader(opened.release, 20, num_prefetched_examples=depth)
    reader.read_example()
    assert all(opened.acquire(timeout=60) for _ in range(1 + depth))
    assert not opened.acquire(timeout=0.1)


@covers("num_parallel_reads")
@pytest.mark.parametrize("count", [1, 3])
def test_num_parallel_reads_sets_the_number_of_concurrent_reads(count):
    barrier, seen = threading.Barrier(count, timeout=60), set()

    def on_open():
        seen.add(threading.get_ident())
        barrier.wait()

    reader = image_reader(on_open, 12, num_prefetched_examples=6, num_parallel_reads=count)
    assert len(list(reader)) == 12 and len(seen) == count


@pytest.mark.parametrize(
    "text", [numbered_lines(100), "1\nx\n" + numbered_lines(100)], ids=["good", "bad"]
)
def test_threads_end_with_their_reader(text):
    before, reader = reader_threads(), csv_reader(text, 1)
    reader.read_example()
    started = reader_threads() - before
    if "x" in text:
        with pytest.raises(mlio.InvalidInstanceError):
            reader.read_example()
    del reader
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started and not started & reader_threads()


def test_a_program_can_fork_and_exit_while_reading():
    run_python(
        "import os\n"
        "from stoker.compat import mlio\n"
        "store = mlio.InMemoryStore(b'a\\n' * 1000)\n"
        "reader = mlio.TextLineReader(mlio.DataReaderParams([store], 10))\n"
        "reader.read_example()\n"
        "if not os.fork():\n"
        "    try:\n"
        "        reader.read_example()\n"
        "    except mlio.DataReaderError:\n"
        "        reader.reset()\n"
        "        os._exit(len(list(reader)))\n"
        "assert os.waitstatus_to_exitcode(os.wait()[1]) == 100\n"
    )


def test_params_are_copied_and_checked_when_a_reader_is_made():
    settings = params(numbered_lines(4), 2)
    first = mlio.TextLineReader(settings)
    settings.batch_size = 4
    assert [len(list(reader)) for reader in (first, mlio.TextLineReader(settings))] == [2, 1]
    for invalid in (
        {"batch_size": 0},
        {"sample_ratio": 1.0},
        {"shard_index": 2, "num_shards": 2},
        {"num_instances_to_skip": -1},
        {"bad_example_handling": "skip"},
    ):
        with pytest.raises(ValueError, match=next(iter(invalid))):
            csv_reader("1\n", **invalid)


def test_text_lines():
    assert lines(['a,b\r\n\n"c\rd', "é\n".encode("utf-16")]) == ["a,b", "", '"c', "d", "é"]
    assert lines(b"ok\n\xff\n", bad_example_handling=Bad.PAD) == ["ok", ""]


def test_a_custom_reader():
    schema = mlio.Schema([mlio.Attribute("n", mlio.DataType.INT64, [1])])

    class Countdown(mlio.DataReader):
        left = 3

        def read_example(self):
            self.left -= 1
            tensor = mlio.DenseTensor([1], np.array([self.left]))
            return mlio.Example(schema, [tensor]) if self.left >= 0 else None

    assert values(Countdown(), "n") == [2, 1, 0]
