"""python -m benchmarks.scale: simulates one rank of a job with a billion samples in a bucket.

Listing runs against a mock server with 30 ms of latency. The sample order, the tar source and the
read-ahead are Stoker's real code. The index's entries are computed instead of stored, and downloads
are counted instead of made. A figure for the job is this rank's figure times the number of ranks.

No state is saved, so the figures exclude the one-time reads for the data's fingerprint.
"""

import argparse
import bisect
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import ROOT

SAMPLE_BYTES = 110_592  # ImageNet's mean, including tar's headers and padding.
LATENCY = 0.03
BATCH = 256
PAGE = 4096
MB = 1e6


class ComputedIndex:
    """An index of equal shards of `cls` and `jpg`, which records the pages that would be read."""

    def __init__(self, shards, shard_rows):
        self.meta = {"fields": ["cls", "jpg"], "skipped": 0, "misnamed": None}
        self._shards, self.touched = np.arange(shards + 1) * shard_rows, []
        self._arrays = {
            "members": (np.int64, lambda row: 2 * row),
            "key_ends": (np.int64, lambda row: 9 * row),
            "keys": (np.uint8, lambda at: 48 + at % 10),
            "field": (np.uint16, lambda at: at % 2),
            "block": (
                np.uint32,
                lambda at: at // 2 % shard_rows * SAMPLE_BYTES // 512 + 1 + at % 2 * 2,
            ),
            "size": (np.uint32, lambda at: np.where(at % 2, SAMPLE_BYTES - 1536, 3)),
        }

    def __getitem__(self, name):
        return {"shards": self._shards}[name]

    def take(self, name, places):
        dtype, values = self._arrays[name]
        offsets = places * np.dtype(dtype).itemsize + ([*self._arrays].index(name) << 40)
        self.touched.append(np.unique(offsets // PAGE))
        return values(places).astype(dtype)


def index_bytes_per_sample(folder):
    import stoker

    from support import write_tar

    names = (f"{row:09}.{field}" for row in range(2000) for field in ("cls", "jpg"))
    data = stoker.open(write_tar(folder / "real.tar", dict.fromkeys(names, b"1")))
    return data._node.source.index.path.stat().st_size / len(data)


def bucket(shards, size):
    from servers.mocks import Google, Mock

    names = [f"data/{number:07}.tar" for number in range(shards)]

    class Listing(Google):
        def page(self, prefix, after):
            time.sleep(LATENCY)
            at = bisect.bisect_right(names, after)
            return names[at : at + 1000], names[at + 999] if at + 1000 < shards else ""

        def describe(self, name):
            return size, name

    return Mock(Listing, {})


def simulate(samples, shards, ranks, rate, folder):
    import psutil

    import stoker
    from stoker.loader.read_ahead import Planner
    from stoker.storage.remote.protocol import CHUNK
    from stoker.storage.remote.store import Prefetch

    shard_rows, process = samples // shards, psutil.Process()
    index, entry_bytes = ComputedIndex(shards, shard_rows), index_bytes_per_sample(folder)
    memory, requests, chunks = process.memory_info().rss, [], set()

    def count_requests(self, options, spans):
        for target, first, stop in spans:  # Like the fetcher, skip the chunks that are cached.
            new = [(target.url, n) not in chunks for n in range(first, stop)]
            requests.append(int(np.sum(np.diff(new, prepend=0) == 1)))
            chunks.update((target.url, n) for n in range(first, stop))

    with (
        bucket(shards, shard_rows * SAMPLE_BYTES + 1024) as server,
        mock.patch("stoker.formats.tar.open_index", return_value=index),
        mock.patch.object(Prefetch, "_send", count_requests),
    ):
        start = time.perf_counter()
        options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        data = stoker.open(
            f"s3://bucket/data/{{0000000..{shards - 1:07}}}.tar", storage_options=options
        )
        opened = time.perf_counter()
        loader = stoker.Loader(data, BATCH, shuffle=True, rank=ranks // 2, world_size=ranks)
        planner = Planner(loader._builder, loader._cursor)
        planner.advance(0)
        planned, memory = time.perf_counter(), process.memory_info().rss - memory
        first_chunks = len(np.unique(np.concatenate(index.touched) * PAGE // CHUNK))
        cpu = time.process_time()
        for step in range(len(loader)):
            planner.advance(step * BATCH * ranks)
        cpu = time.process_time() - cpu

    rank_samples = len(data) / ranks
    seconds, pages = rank_samples / rate, np.unique(np.concatenate(index.touched))
    index_chunks = len(np.unique(pages * PAGE // CHUNK))
    amplification = len(chunks) * CHUNK / (rank_samples * SAMPLE_BYTES)
    return {
        "Lanes": f"{loader._cursor.order.lanes:,}",
        "Open: seconds": f"{opened - start:.1f}",
        "Open: listing requests per rank": f"{len(server.log):,}",
        "Loader and first plan: seconds": f"{planned - opened:.1f}",
        "Memory per rank, MB": f"{memory / MB:,.0f}",
        "Index, MB": f"{entry_bytes * len(data) / MB:,.0f}",
        "Index in a shared folder: read per rank and epoch, MB": f"{len(pages) * PAGE / MB:,.0f}",
        "Index in a bucket: downloaded for the first plan, MB": f"{first_chunks * CHUNK / MB:,.0f}",
        "Index in a bucket: downloaded per rank and epoch, MB": f"{index_chunks * CHUNK / MB:,.0f}",
        "Data a rank trains on in an epoch, MB": f"{rank_samples * SAMPLE_BYTES / MB:,.0f}",
        "Data downloaded, as a multiple of that": f"{amplification:.2f}",
        "Mean data request, MB": f"{len(chunks) * CHUNK / sum(requests) / MB:.1f}",
        "Data requests per second, one rank": f"{sum(requests) / seconds:,.0f}",
        "Data requests per second, whole job": f"{sum(requests) / seconds * ranks:,.0f}",
        "Planning, share of a core": f"{cpu / seconds:.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10**9)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--rate", type=int, default=1000, help="samples per second on each rank")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "tests"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STOKER_CACHE=folder, STOKER_CACHE_SIZE="200GB")
        figures = simulate(**vars(options), folder=Path(folder))
    print(", ".join(f"{name} {value:,}" for name, value in vars(options).items()))
    print("\n| Figure | Value |\n| --- | --- |")
    for name, value in figures.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    main()
