"""Processes that open the same files, and pause when they first do some of the work."""

import multiprocessing
import os
import threading
from contextlib import contextmanager

import stoker
from stoker.dataset.ops.pack import shared_counts
from stoker.formats.text import pieces
from stoker.storage import claims, scan_tasks, scans

_PRELOADED = [
    *("pytest", "filelock", "tqdm.auto", "platformdirs"),
    *("stoker.dataset.opening", "stoker.formats.text.csv", "stoker.loader.loader"),
]
# These make small files behave like large ones.
SMALL = [
    (scans, "MIN_STORED_WEIGHT", 0),
    (scans, "_MIN_PART_WEIGHT", 1),
    (pieces, "_CHUNK_BYTES", 450),
    (shared_counts, "_CLAIMED_BYTES", 1),
]


def summary(data):
    """Returns the rows of a shuffled epoch, and the state after it."""
    loader = stoker.Loader(data, 64, shuffle=True, prefetch=0)
    batches = [{name: [*column] for name, column in batch.items()} for batch in loader]
    return batches, loader.state_dict()


def _run(pipe, cache, is_own_machine, source, options, tokenizer):
    os.environ["STOKER_CACHE"] = str(cache)
    for module, name, value in SMALL:
        setattr(module, name, value)
    scans.scan_threads = lambda remote: 1
    if is_own_machine:
        claims._machine = lambda: os.getpid().to_bytes(16)
        claims._RENEW_SECONDS, claims._LEASE_SECONDS = 0.25, 0.75
    done, lock = [], threading.Lock()

    def pausing(work):
        def wrapper(*arguments):
            with lock:
                if not done:
                    pipe.send("working")
                    pipe.recv()
                done.append(arguments[1])
            return work(*arguments)

        return wrapper

    if tokenizer:
        shared_counts._count = pausing(shared_counts._count)
        packs = (
            stoker.open(source, **options).tokenize(tokenizer).pack("input_ids", 32, separator=0)
        )
        pipe.send((len(packs), done))
    else:
        scan_tasks.Scanner._scan_piece = pausing(scan_tasks.Scanner._scan_piece)
        pipe.send((summary(stoker.open(source, **options)), done))


@contextmanager
def paused_ranks(caches, source, tokenizer=None, **options):
    """Yields a process and a pipe for each cache folder, once all are at work.

    The first one builds the index. A rank goes on when it is sent anything, and then sends its
    result and the pieces of work that it did.
    """
    context, ranks = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(_PRELOADED)
    try:
        for cache in caches:
            ours, theirs = context.Pipe()
            arguments = theirs, cache, len({*caches}) > 1, source, options, tokenizer
            ranks.append((process := context.Process(target=_run, args=arguments), ours))
            process.start()
            theirs.close()
            assert ours.recv() == "working"
        yield ranks
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def finish(ranks):
    """Lets the ranks go on, and returns their results and their pieces of work."""
    for _, pipe in ranks:
        pipe.send("go on")
    return zip(*(pipe.recv() for _, pipe in ranks), strict=True)
