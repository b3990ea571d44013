"""Parses CSV into float32 matrices.

`python -m benchmarks.csv_tables` compares the peak memory on a file and on one ten times its size.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import CORES, ROOT, Contender, Workload, without_autotune

BATCH = 4096
FEATURES = [f"x{i}" for i in range(28)]


def prepare(work):
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(0)
    columns = {name: random.normal(size=500_000).astype("f4") for name in FEATURES}
    table = pa.table({"label": random.integers(2, size=500_000), **columns})
    pyarrow.csv.write_csv(table, work / "table.csv")


def stoker_loader(work, **options):
    import stoker

    loader = stoker.Loader(stoker.open(work / "table.csv").stack("x", FEATURES), BATCH, **options)
    return lambda: (len(batch["x"]) for batch in loader)


def stoker_with_indexing(work):
    def epoch():
        shutil.rmtree(os.environ["STOKER_CACHE"], ignore_errors=True)
        return stoker_loader(work)()

    return epoch


def pandas(work):
    import pandas as pd

    def epoch():
        types = dict.fromkeys(FEATURES, "f4")
        for chunk in pd.read_csv(work / "table.csv", chunksize=BATCH, dtype=types):
            yield len(np.ascontiguousarray(chunk[FEATURES].to_numpy()))

    return epoch


def arrow(work):
    """Reads the file in one call, because only then does Arrow use several threads."""
    import pyarrow
    import pyarrow.csv

    pyarrow.set_cpu_count(CORES)
    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(FEATURES, "float32"))

    def epoch():
        for batch in pyarrow.csv.read_csv(work / "table.csv", convert_options=types).to_batches(
            BATCH
        ):
            yield len(batch.select(FEATURES).to_tensor().to_numpy())

    return epoch


def polars(work):
    import polars as pl

    def epoch():
        types = dict.fromkeys(FEATURES, pl.Float32)
        frame = pl.read_csv(work / "table.csv", schema_overrides=types)
        matrix, labels = frame.select(FEATURES).to_numpy(order="c"), frame["label"].to_numpy()
        return (len(labels[start : start + BATCH]) for start in range(0, len(matrix), BATCH))

    return epoch


def tfdata(work):
    import tensorflow as tf

    def parse(lines):
        label, *columns = tf.io.decode_csv(lines, [0] + [0.0] * len(FEATURES))
        return tf.stack(columns, 1), label

    data = tf.data.TextLineDataset(str(work / "table.csv")).skip(1).batch(BATCH)
    data = without_autotune(data.map(parse, num_parallel_calls=CORES).prefetch(2))
    return lambda: (len(label) for _, label in data)


WORKLOADS = [
    Workload(
        "csv",
        "CSV of 28 decimals and a label, in order, float32 batches of 4,096",
        "Rows",
        prepare,
        {
            "stoker": Contender(stoker_loader, "stoker"),
            # Every epoch opens the file with an empty cache, so it includes indexing.
            "stoker_with_indexing": Contender(stoker_with_indexing, "stoker"),
            "stoker_shuffled": Contender(partial(stoker_loader, shuffle=True), "reference"),
            "polars": Contender(polars),
            "pyarrow": Contender(arrow),
            "pandas": Contender(pandas),
            "tfdata": Contender(tfdata, tensorflow=True),
        },
    )
]


def peak_memory(work):
    """Returns the peak memory, excluding mapped files, of indexing and reading one epoch."""
    import psutil

    code = "from benchmarks.csv_tables import *; sum(stoker_loader(Path(sys.argv[1]))())"
    shutil.rmtree(work / "cache", ignore_errors=True)
    environment = os.environ | {"STOKER_CACHE": str(work / "cache")}
    child = subprocess.Popen([sys.executable, "-c", code, work], cwd=ROOT, env=environment)
    process, peak = psutil.Process(child.pid), 0
    while child.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.005)
    if child.returncode:
        raise RuntimeError("the epoch failed")
    return peak


def compare_memory():
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        small.mkdir()
        large.mkdir()
        prepare(small)
        header, rows = (small / "table.csv").read_bytes().split(b"\n", 1)
        with (large / "table.csv").open("wb") as file:
            file.writelines([header + b"\n", *[rows] * 10])
        peaks = [median(peak_memory(work) for _ in range(5)) for work in (small, large)]
        for work, peak in zip((small, large), peaks, strict=True):
            size = (work / "table.csv").stat().st_size
            print(f"A file of {size / 1e6:,.0f} MB: {peak / 1e6:,.1f} MB of memory")
        print(f"Ratio: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    compare_memory()
