import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.storage.blocks import BLOCK_CACHE, BlockCache


def test_the_least_recently_used_value_is_evicted_first(monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "30")
    cache = BlockCache()
    for key in "abcad":
        assert cache.get(key, lambda key=key: (key.upper(), 10)) == key.upper()
    assert [*filter(cache.lacks, "abcd")] == ["b"]
    cache.get("huge", lambda: ("H", 99))
    assert ([*filter(cache.lacks, ["d", "huge"])], cache.nbytes) == (["d"], 99)


@pytest.mark.parametrize("fails", [False, True])
def test_threads_share_one_load_but_not_its_failure(fails):
    cache, loads, barrier = BlockCache(), [], threading.Barrier(4)

    def load():
        loads.append(None)
        threading.Event().wait(0.05)
        if fails and len(loads) == 1:
            raise OSError
        return "value", 1

    def get():
        barrier.wait()
        return cache.get("key", load)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(get) for _ in range(4)]
    assert [f.result() for f in futures if not f.exception()] == ["value"] * (4 - fails)
    assert len(loads) == 1 + fails


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_a_load_in_its_parent():
    started, done = threading.Event(), threading.Event()
    key = object()
    thread = threading.Thread(
        target=BLOCK_CACHE.get, args=(key, lambda: (started.set(), done.wait()))
    )
    thread.start()
    started.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(BLOCK_CACHE.get(key, lambda: (7, 1)))
    done.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
