"""A shuffled blend of four packed Parquet sources, compared with one source read in order.

Every epoch starts with no row group in memory, as it would on a corpus larger than memory.
"""

import os
import shutil
from functools import partial

import numpy as np

from benchmarks.harness import Contender, Workload

SOURCES, DOCUMENTS, GROUP_ROWS = 4, 40_000, 1000
LENGTH, BATCH = 2048, 64


def prepare(work):
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    for source in range(SOURCES):
        lengths = random.lognormal(np.log(400), 1.0, DOCUMENTS).astype(np.int32) + 1
        # Token frequencies roughly follow Zipf's law, as in real text.
        tokens = (50_000 ** random.random(lengths.sum(), np.float32)).astype(np.int32)
        lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens)
        pq.write_table(pa.table({"tokens": lists}), work / f"{source}.parquet", GROUP_ROWS)


def cold_epochs(loader, count):
    from stoker.storage.blocks import BLOCK_CACHE
    from stoker.storage.cache import cache_root

    def epoch():
        BLOCK_CACHE.clear()
        shutil.rmtree(cache_root() / "decoded", ignore_errors=True)
        return map(count, loader)

    return epoch


def packed_tokens(batch):
    return int(np.count_nonzero(batch["mask"]))


def blend(work, method="concat", memory=None):
    import stoker
    from stoker.order import lanes

    if memory:
        lanes.LANE_BUDGET_BYTES = memory
        os.environ["STOKER_MEMORY_SIZE"] = str(memory)
    sources = [
        stoker.open(path).pack("tokens", LENGTH, method=method, overlong="split")
        for path in sorted(work.glob("*.parquet"))
    ]
    # No source is repeated, since a second pass would find its row groups decoded.
    return cold_epochs(stoker.Loader(stoker.blend(sources), BATCH, shuffle=True), packed_tokens)


def one_packed(work):
    import stoker

    data = stoker.open(work / "0.parquet").pack("tokens", LENGTH)
    return cold_epochs(stoker.Loader(data, BATCH), packed_tokens)


def one_unpacked(work):
    import stoker

    data = stoker.open(work / "0.parquet").decode(tokens=stoker.Sequence(layout="offsets"))
    # A batch of 200 documents has about as many tokens as a batch of packs.
    return cold_epochs(stoker.Loader(data, 200), lambda batch: len(batch["tokens"]["values"]))


def pyarrow_scan(work):
    import pyarrow.dataset

    data = pyarrow.dataset.dataset(work / "0.parquet")
    return lambda: (len(batch["tokens"].flatten()) for batch in data.to_batches())


WORKLOADS = [
    Workload(
        "blend",
        f"a shuffled blend of {SOURCES} Parquet sources, packed to {LENGTH} tokens",
        "tokens",
        prepare,
        {
            "blend": Contender(blend, "stoker"),
            "blend-best-fit": Contender(partial(blend, method="best_fit"), "stoker"),
            # This is half the decoded size, so the shuffle uses lanes and row groups are evicted.
            "blend-in-200MB": Contender(partial(blend, memory=200 << 20), "stoker"),
            "one-packed-in-order": Contender(one_packed, "reference"),
            "one-unpacked-in-order": Contender(one_unpacked, "reference"),
            "pyarrow-in-order": Contender(pyarrow_scan, "reference"),
        },
    )
]
