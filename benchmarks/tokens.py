"""Loads rows of 1,024 int32 tokens into int64 torch batches of 32, from Arrow and from Parquet."""

import os
import shutil
from functools import partial

import numpy as np

from benchmarks.harness import CORES, Contender, Workload

ROWS, WIDTH, BATCH = 50_000, 1024, 32
# This many copies of the Parquet file do not fit in the block cache, so the shuffle uses lanes.
COPIES = 6


def prepare(work):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    tokens = np.random.default_rng(0).integers(50_000, size=ROWS * WIDTH, dtype="i4")
    lists = pa.ListArray.from_arrays(np.arange(0, tokens.size + 1, WIDTH, dtype="i4"), tokens)
    table = pa.table({"input_ids": lists})
    datasets.Dataset(table).save_to_disk(work / "tokens")
    datasets.Dataset(table).to_parquet(work / "tokens.parquet")
    (work / "large").mkdir(exist_ok=True)
    pq.write_table(table, work / "large" / "0.parquet", row_group_size=5000)
    for copy in range(1, COPIES):
        shutil.copy(work / "large" / "0.parquet", work / "large" / f"{copy}.parquet")


def stoker_loader(name, shuffle, work, cold=False):
    import stoker
    from stoker.storage.blocks import BLOCK_CACHE

    loader = stoker.Loader(stoker.open(work / name).with_format("torch"), BATCH, shuffle=shuffle)

    def epoch():
        if cold:
            BLOCK_CACHE.clear()
            shutil.rmtree(f"{os.environ['STOKER_CACHE']}/decoded", ignore_errors=True)
        return (len(batch["input_ids"]) for batch in loader)

    return epoch


def huggingface(format, work):
    import datasets
    import torch

    if format == "stoker":
        import stoker  # noqa: F401
    dataset = datasets.load_from_disk(work / "tokens").with_format(format)
    batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), BATCH, False)
    return lambda: (len(dataset[rows]["input_ids"]) for rows in batches)


def huggingface_workers(work):
    import datasets
    import torch

    dataset = datasets.load_from_disk(work / "tokens").with_format("torch")
    batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), BATCH, False)
    loader = torch.utils.data.DataLoader(
        dataset, None, sampler=batches, num_workers=CORES, persistent_workers=True
    )
    return lambda: (len(batch["input_ids"]) for batch in loader)


def numpy_gather(work):
    """A bare gather from a matrix that is already in memory."""
    import torch

    tokens = np.random.default_rng(0).integers(50_000, size=(ROWS, WIDTH), dtype="i4")

    def epoch():
        order = np.random.permutation(ROWS)
        for start in range(0, ROWS, BATCH):
            yield len(torch.from_numpy(tokens[order[start : start + BATCH]].astype("i8")))

    return epoch


def pyarrow_ordered(name, work):
    import pyarrow.parquet as pq
    import torch

    paths = sorted((work / name).glob("*.parquet")) or [work / name]

    def epoch():
        for path in paths:
            for table in pq.ParquetFile(path).iter_batches(32 * BATCH):
                tokens = table["input_ids"].flatten().to_numpy().reshape(-1, WIDTH)
                for start in range(0, len(tokens), BATCH):
                    yield len(torch.from_numpy(tokens[start : start + BATCH].astype("i8")))

    return epoch


def parquet_contenders(name):
    """Every epoch starts with no decoded blocks, so that it includes decoding."""
    return {
        "shuffled": Contender(partial(stoker_loader, name, True, cold=True), "stoker"),
        "ordered": Contender(partial(stoker_loader, name, False, cold=True), "reference"),
        "pyarrow-ordered": Contender(partial(pyarrow_ordered, name), "reference"),
    }


WORKLOADS = [
    Workload(
        "tokens",
        "shuffled tokens from a save_to_disk folder",
        "rows",
        prepare,
        {
            "stoker": Contender(partial(stoker_loader, "tokens", True), "stoker"),
            "datasets": Contender(partial(huggingface, "torch")),
            "datasets-workers": Contender(huggingface_workers),
            "datasets-stoker-format": Contender(partial(huggingface, "stoker"), "reference"),
            "numpy-in-memory": Contender(numpy_gather, "reference"),
        },
    ),
    Workload(
        "parquet",
        "tokens from a Parquet file that fits the block cache",
        "rows",
        prepare,
        parquet_contenders("tokens.parquet"),
        folder="tokens",
    ),
    Workload(
        "parquet-lanes",
        "tokens from Parquet files too large for the block cache",
        "rows",
        prepare,
        parquet_contenders("large"),
        folder="tokens",
    ),
]
