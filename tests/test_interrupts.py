"""Ctrl-C ends a wait even if the signal is delivered to a thread other than the main one."""

import textwrap
from pathlib import Path

import pytest

from support import run_python, write_shards

PRELUDE = """
    import os, signal, sys, threading, time, stoker, support
    from stoker.runtime import check_stopped

    def stuck(*_):
        if once.acquire(blocking=False):
            entered.set()
            time.sleep(0.3)  # The main thread begins to wait.
            signal.raise_signal(signal.SIGINT)
        while True:
            check_stopped()
            time.sleep(0.01)

    once, entered = threading.Lock(), threading.Event()
"""
WAITS = {
    "loader": "list(stoker.Loader(support.numbers(4).map(stuck), 2))",
    "indexing": """
        from stoker.storage.locate import locate
        from stoker.storage.parallel import map_in_order
        list(map_in_order(locate([sys.argv[1]], {}), stuck))
    """,
    "block": """
        from stoker.storage.blocks import BLOCK_CACHE
        threading.Thread(target=BLOCK_CACHE.get, args=("key", stuck), daemon=True).start()
        entered.wait()
        BLOCK_CACHE.get("key", stuck)
    """,
    "check": """
        from stoker.cli.check import _find_bad_rows
        _find_bad_rows(support.numbers(4).decode(x=stuck)._node)
    """,
    "mlio task": """
        from stoker.compat.mlio.prefetch import OrderedPrefetcher
        OrderedPrefetcher(stuck, (stuck for _ in "a"), 1, 1).take()
    """,
    "mlio stream": """
        from stoker.compat.mlio.prefetch import OrderedPrefetcher
        OrderedPrefetcher(stuck, (stuck() for _ in "a"), 1, 1).take()
    """,
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_to_another_thread_is_not_lost(wait, tmp_path):
    code = f"""
try:
    exec({textwrap.dedent(WAITS[wait])!r})
except KeyboardInterrupt:
    print("interrupted", flush=True)
    os._exit(0)
"""
    script, shards = textwrap.dedent(PRELUDE) + code, write_shards(tmp_path)
    assert run_python(script, shards, cwd=Path(__file__).parent) == "interrupted\n"
