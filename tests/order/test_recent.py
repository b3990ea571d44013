import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.order.recent import Recent


def test_threads_share_one_value():
    cache, made, barrier = Recent(2), [], threading.Barrier(4)

    def make(key):
        made.append(key)
        threading.Event().wait(0.02)
        return object()

    def get(_):
        barrier.wait()
        return cache.get("key", make)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(get, range(4)))) == 1
    assert made == ["key"]


def test_old_values_and_failures_are_not_kept():
    cache = Recent(2)
    with pytest.raises(ValueError, match="literal"):
        cache.get("c", int)
    assert [cache.get(key, str.upper) for key in "abc"] == ["A", "B", "C"]
    assert [cache.get(key, str) for key in "cba"] == ["C", "B", "a"]
    assert pickle.loads(pickle.dumps(cache)).get("a", len) == 1
