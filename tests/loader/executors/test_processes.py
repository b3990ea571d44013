"""Worker processes and their shared memory are released as soon as nothing needs them."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker.loader.memory_file import memory_file

from support import in_own_process, numbers, run_python

TESTS = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def make_loader(count=8):
    data = numbers(count).map(lambda row: {"pid": os.getpid(), "big": np.full(1 << 15, row["x"])})
    return stoker.Loader(data, 1, executor="processes", threads=2)


def pids(batches):
    return {int(batch["pid"][0]) for batch in batches}


def resources_in_use():
    gc.collect()
    return (
        {child.pid for child in psutil.Process().children()},
        set(threading.enumerate()),
        len(os.listdir("/proc/self/fd")),
        Path("/proc/self/maps").read_text().count("memfd:stoker"),
    )


@in_own_process
def test_workers_serve_many_epochs_and_end_with_close():
    before = resources_in_use()
    with make_loader() as loader:
        assert resources_in_use() == before
        first = pids(loader)
        assert len(first) == 2 and os.getpid() not in first
        assert pids(loader) == first
    assert resources_in_use() == before
    assert pids(loader).isdisjoint(first)
    del loader
    assert resources_in_use() == before


@in_own_process
def test_break_ends_the_workers():
    before, loader = resources_in_use(), make_loader(50)
    for _batch in loader:
        break
    del _batch
    assert resources_in_use() == before


@in_own_process
def test_kept_batches_are_shared_memory_and_hold_no_descriptor():
    before = resources_in_use()
    with make_loader(50) as loader:
        batches = list(loader)
    assert resources_in_use() == (*before[:3], before[3] + 50)
    assert all((batch["big"] == row).all() for row, batch in enumerate(batches))
    labels = [batch["x"] for batch in batches]
    del batches
    assert resources_in_use() == before
    assert np.concatenate(labels).tolist() == list(range(50))


def test_workers_outlive_the_thread_that_first_used_them():
    with make_loader() as loader:
        seen = []
        thread = threading.Thread(target=lambda: seen.append(pids(loader)))
        thread.start()
        thread.join()
        assert pids(loader) == seen[0]


def test_a_fork_starts_its_own_workers_and_leaves_the_parents_running():
    run_python(
        """
        import os, sys, stoker
        from support import numbers

        data = numbers(4).map(lambda row: {"pid": os.getpid()})
        loader = stoker.Loader(data, 1, executor="processes", threads=1)
        pids = lambda: {int(batch["pid"][0]) for batch in loader}
        first = pids()
        if not (child := os.fork()):
            sys.exit(pids() == first)
        assert os.waitpid(child, 0)[1] == 0 and pids() == first
        """,
        cwd=TESTS,
    )


STUCK = """
    import signal, sys, threading, time, numpy, psutil, stoker
    from support import extend_shutdown_timeout, numbers

    def stall(row):
        if row["x"] > 0:
            sum(range(10**15))  # Never returns, and never releases the GIL.
        return {"big": numpy.zeros(1 << 20)}

    extend_shutdown_timeout()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = stoker.Loader(numbers(9).map(stall), 1, executor="processes", threads=2)
    batches = iter(loader)
    next(batches)
    try:
        print("running", flush=True)
        if sys.argv[1] == "wait":
            next(batches)
        sys.stdin.readline()
    except KeyboardInterrupt:
        batches.close()
        mapped = "memfd:stoker" in open("/proc/self/maps").read()
        print(psutil.Process().children(), threading.active_count(), mapped)
"""


@pytest.mark.parametrize("end", ["ctrl-c", "kill", "terminate", "exit"])
def test_nothing_outlives_the_trainer(end):
    command = [sys.executable, "-c", textwrap.dedent(STUCK), "" if end == "exit" else "wait"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=TESTS, text=True, start_new_session=True, **pipes
    ) as trainer:
        assert trainer.stdout.readline() == "running\n"
        workers = psutil.Process(trainer.pid).children(recursive=True)
        assert len(workers) == 2
        if end == "ctrl-c":
            os.killpg(trainer.pid, signal.SIGINT)
        elif end != "exit":
            getattr(trainer, end)()
        # The workers share these pipes, so this returns only when they have all ended.
        printed = trainer.communicate(timeout=60)
    assert printed == ("[] 1 False\n" if end == "ctrl-c" else "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd_create")
def test_memory_files_work_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with memory_file() as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:stoker")
        assert not os.get_inheritable(file.fileno())
