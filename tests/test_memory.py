"""The buffer pool reuses memory, but never memory that something still refers to."""

import gc

import numpy as np
import pytest
import torch

import stoker
from stoker import memory


@pytest.fixture
def empty_pool(monkeypatch):
    gc.collect()  # Otherwise the batches of earlier tests may be released during this one.
    memory._idle.clear()
    monkeypatch.setattr(memory, "_threads", 0)


def idle_sizes():
    return [len(idle.buffer) for buffers in memory._idle.values() for idle in buffers]


@pytest.mark.parametrize(
    "hold",
    [lambda a: a[5:9].T, lambda a: torch.from_numpy(a)[1], lambda a: a.view(np.uint8).data],
)
def test_memory_is_reused_only_when_nothing_refers_to_it(hold, empty_pool):
    array = memory.empty((512, 512), np.int32)
    address, held = array.ctypes.data, hold(array)
    assert address % 64 == 0
    del array
    others = [memory.empty((512, 512), np.int32) for _ in range(200)]
    assert address not in [other.ctypes.data for other in others]
    del held
    assert memory.empty((512, 512), np.float32).ctypes.data == address
    del others
    assert sum(idle_sizes()) <= memory._MAX_IDLE_BYTES


def test_a_buffer_that_stays_idle_is_freed(monkeypatch, empty_pool):
    monkeypatch.setattr(memory, "_STALE_SECONDS", -1)
    memory.empty((8 << 20,), np.uint8)
    kept = []
    for _ in range(memory._STALE_RELEASES + 1):
        memory.empty((1 << 20,), np.uint8)
        kept.append(8 << 20 in idle_sizes())
    assert kept[0] and not kept[-1]


def test_a_batch_of_several_large_arrays_is_reused_whole(monkeypatch, empty_pool):
    monkeypatch.setattr(memory, "_MAX_IDLE_BYTES", 0)
    monkeypatch.setattr(memory, "_in_use", {})
    batches = [[memory.empty((1 << 20,), np.uint8) for _ in range(5)] for _ in range(3)]
    batches.pop()
    assert len(idle_sizes()) == 5
    batches.clear()
    assert len(idle_sizes()) == memory._MAX_IDLE_MULTIPLE


def test_the_pool_grows_with_the_threads_of_a_loader(empty_pool):
    stoker.Loader(stoker.open({"x": [1]}), 1, threads=16).rebuild(0)
    arrays = [memory.empty((8 << 20,), np.uint8) for _ in range(48)]
    arrays.clear()
    assert len(idle_sizes()) == 48


def test_kept_batches_are_never_overwritten():
    tokens = np.arange(4096 * 512, dtype=np.int32).reshape(4096, 512)
    loader = stoker.Loader(stoker.open({"x": tokens}).with_format("torch"), 64, shuffle=True)
    kept = [batch for _ in range(3) for step, batch in enumerate(loader) if step % 20 == 0]
    assert all((batch["x"].numpy() == tokens[batch.ids]).all() for batch in kept)
