"""The threads executor: its threads' lifetime, prefetching, forks and the loader's arguments."""

import gc
import threading

import numpy as np
import pytest

import stoker

from support import comparable, numbers, run_python, write_shards


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name == "stoker"}


def test_threads_start_and_end_with_the_loop():
    others = loader_threads()
    loader = stoker.Loader(numbers(100), 2, threads=3)
    assert not loader_threads() - others
    for ending in (list, lambda batches: loader.close(), lambda batches: None):
        batches = iter(loader)
        next(batches)
        started = loader_threads() - others
        assert len(started) == 3
        ending(batches)
        del batches
        gc.collect()
        for thread in started:
            thread.join(60)
        assert not loader_threads() - others


def test_a_loop_continues_after_close():
    loader = stoker.Loader(numbers(6), 1)
    assert [(loader.close(), int(batch.ids[0]))[1] for batch in loader] == list(range(6))


@pytest.mark.parametrize(("prefetch", "max_batches_ahead"), [(0, 1), (2, 4)])
def test_prefetch_is_bounded(prefetch, max_batches_ahead):
    calls = []
    data = numbers(500).map(lambda row: calls.append(row) or {})
    for step, _ in enumerate(stoker.Loader(data, 5, prefetch=prefetch, threads=2)):
        assert len(calls) <= (step + max_batches_ahead) * 5
    assert len(calls) == 500


def test_one_batch_is_shared_among_threads():
    barrier = threading.Barrier(3, timeout=120)

    def wait_for_other_threads(row):
        if row["x"] % 8 == 0:
            barrier.wait()
        return {}

    (batch,) = stoker.Loader(numbers(24).map(wait_for_other_threads), 24, threads=3)
    assert batch["x"].tolist() == list(range(24))


def test_batches_can_be_kept_and_modified(tmp_path):
    data = stoker.open(write_shards(tmp_path)).decode(jpg=stoker.Image(size=8))
    loader = stoker.Loader(data, 2)
    held = [(batch, comparable(batch)) for batch in loader]
    for batch, copy in zip(loader, [copy for _, copy in held], strict=True):
        assert comparable(batch) == copy
        batch["jpg"][:] = batch["cls"][:] = 0
    assert all(comparable(batch) == copy for batch, copy in held)


def test_a_forked_child_continues_from_the_middle_of_a_loop(tmp_path):
    code = """
        import os, sys, stoker
        batches = iter(stoker.Loader(stoker.open(sys.argv[1]), 4))
        next(batches)
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print([int(batch.ids[0]) for batch in batches])
    """
    assert run_python(code, write_shards(tmp_path)) == "[4, 8, 12, 16, 20]\n" * 2


def test_interrupt_and_exit_do_not_wait_for_a_stuck_function(tmp_path):
    code = """
        import os, signal, sys, threading, stoker

        def stuck(row):
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = stoker.open(sys.argv[1])
        try:
            next(iter(stoker.Loader(data.map(stuck), 2, threads=1)))
        except KeyboardInterrupt:
            print("interrupted")
        left_open = iter(stoker.Loader(data, 2))
        next(left_open)
    """
    assert run_python(code, write_shards(tmp_path)) == "interrupted\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"last": "padd"}, "Did you mean 'pad'"),
        ({"on_error": "ignore"}, "Valid: raise, skip, replace"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"batch_size": 9, "last": "drop"}, "leaves no step"),
        ({"threads": 0}, "threads"),
        ({"executor": "thread"}, "Did you mean 'threads'"),
        ({"device": "cpu"}, "with_format"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        stoker.Loader(numbers(8), **{"batch_size": 2} | options)


def test_numpy_integers_serve_as_arguments():
    loader = stoker.Loader(numbers(8), np.int64(2), seed=np.uint64(2**63), shuffle=np.True_)
    assert len(list(loader)) == 4 and type(loader.state_dict()["seed"]) is int
