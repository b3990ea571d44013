"""Many threads share Stoker's caches and pools. This matters most on free-threaded Python."""

import sys
import sysconfig
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.features.base import walk_features

from support import comparable, numbers, run_python, write_shards


def crops(folder):
    image = stoker.Image(size=12, crop="random", augment=[stoker.augment.RandAugment()])
    return stoker.open(write_shards(folder, count=64)).decode(jpg=image)


def blended_packs(folder):
    random = np.random.default_rng(0)
    for name in "abc":
        lists = [random.integers(99, size=size) for size in random.integers(1, 50, 200)]
        pq.write_table(pa.table({"ids": lists}), folder / f"{name}.parquet", row_group_size=10)
    return stoker.blend([stoker.open(folder / f"{name}.parquet").pack("ids", 64) for name in "abc"])


def text(folder):
    (folder / "a.jsonl").write_text("".join(f'{{"text": "é{"x" * n}"}}\n' for n in range(400)))
    return stoker.open(folder / "a.jsonl")


@pytest.mark.parametrize("make", [crops, blended_packs, text])
def test_loaders_that_run_at_once_give_the_batches_of_one_thread(make, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "20kB")
    data = make(tmp_path)

    def epochs(threads):
        loader = stoker.Loader(data, 4, shuffle=True, threads=threads)
        return comparable([*loader, *loader])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(epochs, [8] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert results == [epochs(1)] * 4


def test_a_feature_can_cache_a_property_while_it_is_walked():
    feature = stoker.Sequence(stoker.Text())
    for number, _ in enumerate(walk_features(feature)):
        vars(feature)[f"cached_{number}"] = None
    assert number == 1


def test_idle_threads_keep_no_batch_alive():
    data = numbers(8).map(lambda batch: {"y": batch["x"] + 1}, batched=True)
    batches = iter(stoker.Loader(data, 2, threads=4, prefetch=0))
    first = weakref.ref(owner_of(next(batches)["y"]))
    next(batches)
    for _ in range(1000):
        if first() is not None:
            time.sleep(0.01)
    assert first() is None


def owner_of(array):
    return array if array.base is None else array.base


def test_closing_a_loader_ends_the_wait_of_another_thread():
    started, closed = threading.Event(), threading.Event()

    def stall(row):
        started.set()
        closed.wait()
        return row

    loader = stoker.Loader(numbers(8).map(stall), 1, threads=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, loader)
        started.wait()
        loader.close()
        closed.set()
        with pytest.raises(CancelledError):
            waiting.result()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_loading_leaves_the_gil_switched_off(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "a.parquet")
    code = """
import sys, stoker
for path in sys.argv[1:]:
    assert len(list(stoker.Loader(stoker.open(path), 1))) > 1
assert not sys._is_gil_enabled()
"""
    (tmp_path / "shards").mkdir()
    run_python(code, tmp_path / "a.parquet", write_shards(tmp_path / "shards"))
