"""Stopping while requests hang, forking, and pickling. Each runs in a process of its own."""

import textwrap
from pathlib import Path

import pytest

import stoker

from support import checksums, run_python, write_noise

TESTS = Path(__file__).parents[2]
PREAMBLE = """
    import gc, os, pickle, shutil, signal, sys, threading, time
    import psutil, stoker, support

    support.extend_shutdown_timeout()

    def still_running():
        if interrupter.is_alive():
            interrupter.join()
        return threading.enumerate()[1:], psutil.Process().children(recursive=True)

    def opened():
        return stoker.open(sys.argv[1], storage_options={options!r})

    def delete_chunks():
        shutil.rmtree(os.environ["STOKER_CACHE"] + "/chunks-v2")

    def interrupt_once_stalled():
        while not os.path.exists(sys.argv[2]):
            time.sleep(0.02)
        time.sleep(0.5)  # More requests pile up.
        os.kill(os.getpid(), signal.SIGINT)

    interrupter = threading.Thread(target=interrupt_once_stalled, daemon=True)
"""


@pytest.fixture
def script(s3, tmp_path):
    """Runs code on two shards. A request that stalls would hang for longer than any test."""
    url = s3.upload(write_noise(tmp_path, shards=2, count=30))
    stall_marker = tmp_path / "stalled"
    preamble = textwrap.dedent(PREAMBLE.format(options=s3.options | {"timeout": 3600}))

    def run(code):
        return run_python(preamble + textwrap.dedent(code), url, stall_marker, cwd=TESTS).strip()

    run.url, run.stall = url, lambda fault="stall": stall_marker.touch() or fault
    return run


def test_ctrl_c_and_close_end_a_loader_whose_requests_stall(s3, script):
    s3.open(script.url)
    s3.fault = lambda seen: script.stall() if seen.range and "noise-001" in seen.path else None
    code = """
        data = opened()
        delete_chunks()
        interrupter.start()
        try:
            for batch in stoker.Loader(data, 8, shuffle=True):
                pass
        except KeyboardInterrupt:
            print(still_running())
        loader = stoker.Loader(data, 4)
        next(batches := iter(loader))
        loader.close()
        print(still_running())
    """
    assert script(code).split("\n") == ["([], [])"] * 2
    assert any(seen.fault for seen in s3.log)


def test_ctrl_c_ends_indexing_whose_requests_stall(s3, script):
    s3.fault = lambda seen: seen.range and script.stall("stall in body")
    code = """
        interrupter.start()
        try:
            opened()
        except KeyboardInterrupt:
            print(still_running()[0])
    """
    assert script(code) == "[]"


def test_the_fetcher_ends_with_a_parent_that_is_killed(script):
    code = """
        data = opened()
        reader, writer = os.pipe()
        if not (child := os.fork()):
            delete_chunks()
            data[0]
            os.write(writer, b"%d" % still_running()[1][0].pid)
            os.kill(os.getpid(), signal.SIGKILL)
        pid = int(os.read(reader, 20))
        try:
            while psutil.Process(pid).status() != "zombie":
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            pass
        print("ended")
    """
    assert script(code) == "ended"


def test_a_forked_child_and_a_pickled_copy_download_for_themselves(script):
    code = """
        data = opened()
        rows = data[:]["bin"]
        batches = iter(stoker.Loader(data, 6))
        first = next(batches)["bin"]
        if not (child := os.fork()):
            os.environ["STOKER_CACHE"] += "/child"
            copy = pickle.loads(pickle.dumps(data))
            rest = [row for batch in batches for row in batch["bin"]]
            sys.exit(copy[:]["bin"] != rows or first + rest != rows)
        rest = [row for batch in batches for row in batch["bin"]]
        status = os.waitpid(child, 0)[1]
        delete_chunks()
        print(status, first + rest == rows == data[:]["bin"])
    """
    assert script(code) == "0 True"


def test_worker_processes_give_the_bytes_that_threads_give(s3, script, empty_chunks):
    data = s3.open(script.url)
    expected = checksums(stoker.Loader(data, 8, shuffle=True))
    empty_chunks()
    with stoker.Loader(data, 8, shuffle=True, executor="processes", threads=2) as loader:
        assert checksums(loader) == expected
