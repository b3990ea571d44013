"""python -m benchmarks.join [FOLDER [ROWS]]: times join, split and balance on 10 million rows.

Each step runs in a process of its own, whose peak memory includes Python and the open datasets.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

ROWS, CLASSES, GROUP_ROWS, BATCH_SIZE = 10_000_000, 100_000, 100_000, 256


def write_tables(folder, rows):
    """Writes two tables with the same keys of 32 characters, in different orders."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)

    def text(letters):
        return pa.array(np.ascontiguousarray(letters).view(f"S{letters.shape[1]}")[:, 0]).cast(
            "str"
        )

    def left(ids):
        labels = (rng.random(len(ids)) ** 3 * CLASSES).astype(np.int64)
        return {"label": labels, "pair": labels % 2, "user": ids // 20}

    def right(ids):
        letters = digits[rng.integers(16, size=(len(ids), 96), dtype=np.uint8)]
        return {"score": rng.random(len(ids), np.float32), "caption": text(letters)}

    keys = digits[rng.integers(16, size=(rows, 32), dtype=np.uint8)]
    for fields, order in (left, np.arange(rows)), (right, rng.permutation(rows)):
        groups = np.split(order, range(GROUP_ROWS, rows, GROUP_ROWS))
        tables = (pa.table({"uid": text(keys[ids]), "id": ids, **fields(ids)}) for ids in groups)
        first = next(tables)
        with pq.ParquetWriter(folder / f"{fields.__name__}.parquet", first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def read(data):
    """Returns the rate of a true shuffle, after the first batches."""
    import stoker

    batches = iter(stoker.Loader(data, BATCH_SIZE, shuffle=True, lanes=0))
    for _ in range(200):
        next(batches)
    start = time.perf_counter()
    rows = sum(len(batch.ids) for _, batch in zip(range(2000), batches, strict=False))
    return f"{rows / (time.perf_counter() - start):,.0f} rows/s"


def on_text(left, right):
    return left.join(right.select_columns(["uid", "score", "caption"]), "uid")


STEPS = {
    "join on text": on_text,
    "join on text, cached": on_text,
    "join on integers": lambda left, right: left.join(right, "id", suffix="_right"),
    "read shuffled captions": lambda *sides: read(on_text(*sides).select_columns("caption")),
    "split": lambda left, _: left.split(0.1),
    "split, stratified": lambda left, _: left.split(0.1, stratify="label"),
    "split, stratified and grouped": lambda left, _: left.split(
        0.1, stratify="label", group="user"
    ),
    "read 2 balanced classes": lambda left, _: read(left.balance("pair").select_columns("id")),
    "read 100,000 balanced classes": lambda left, _: read(
        left.balance("label").select_columns("id")
    ),
}


def run_step(folder, name):
    import pyarrow.parquet  # noqa: F401  Imports are not timed.

    import stoker.dataset.opening

    start, cpu = time.perf_counter(), time.process_time()
    result = STEPS[name](*(stoker.open(f"{folder}/{side}.parquet") for side in ("left", "right")))
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    rate = result if isinstance(result, str) else ""
    print(f"| {name} | {seconds:.2f} | {cpu:.2f} | {peak / 1e6:,.0f} | {rate} |")


def call(function, *arguments, **variables):
    code = f"from benchmarks.join import *; {function}(*{arguments!r})"
    subprocess.run(
        [sys.executable, "-c", code], check=True, cwd=harness.ROOT, env=os.environ | variables
    )


def prepare(folder, rows):
    harness.prepared(Path(folder), lambda folder: write_tables(folder, rows))


def main(work=harness.ROOT / "target" / "benchmarks", rows=ROWS):
    folder = str(Path(work, f"join-{rows}").absolute())
    call("prepare", folder, int(rows))  # A child's peak memory starts at that of its parent.
    print("| Step | Seconds | CPU seconds | Peak, MB | Rate |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        for name in STEPS:
            call("run_step", folder, name, STOKER_CACHE=cache)


if __name__ == "__main__":
    main(*sys.argv[1:])
