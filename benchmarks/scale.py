"""python -m benchmarks.scale: one rank of a job with a billion samples in a bucket.

Listing runs for real, against a mock with 30 ms of latency. The order, the tar source and the
read-ahead are the real ones too, over an index whose entries are computed instead of stored and
with downloads counted instead of made. Figures for the job are this rank's times the ranks.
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

SAMPLE_BYTES = 110_592  # With tar's headers and padding: ImageNet's mean.
LATENCY = 0.03
BATCH = 256
PAGE = 4096
MB = 1e6


class ComputedIndex:
    """The index of equal shards of `cls` and `jpg`. It notes which bytes of it would be read."""

    def __init__(self, shards, each):
        self.meta = {"fields": ["cls", "jpg"], "skipped": 0}
        self._shards, self.touched = np.arange(shards + 1) * each, []
        self._arrays = {
            "members": (np.int64, lambda row: 2 * row),
            "key_ends": (np.int64, lambda row: 9 * row),
            "keys": (np.uint8, lambda at: 48 + at % 10),
            "field": (np.uint16, lambda at: at % 2),
            "block": (np.uint32, lambda at: at // 2 % each * SAMPLE_BYTES // 512 + 1 + at % 2 * 2),
            "size": (np.uint32, lambda at: np.where(at % 2, SAMPLE_BYTES - 1536, 3)),
        }

    def __getitem__(self, name):
        return {"shards": self._shards}[name]

    def take(self, name, places):
        dtype, values = self._arrays[name]
        offsets = places * np.dtype(dtype).itemsize + ([*self._arrays].index(name) << 40)
        self.touched.append(np.unique(offsets // PAGE))
        return values(places).astype(dtype)


def index_bytes_a_sample(folder):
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

    each, process = samples // shards, psutil.Process()
    index, entry_bytes = ComputedIndex(shards, each), index_bytes_a_sample(folder)
    memory, requests, chunks = process.memory_info().rss, [], set()

    def count(self, options, spans):
        for target, first, stop in spans:  # The fetcher leaves out what is cached.
            new = [(target.url, n) not in chunks for n in range(first, stop)]
            requests.append(int(np.sum(np.diff(new, prepend=0) == 1)))
            chunks.update((target.url, n) for n in range(first, stop))

    with (
        bucket(shards, each * SAMPLE_BYTES + 1024) as server,
        mock.patch("stoker.formats.tar.open_index", return_value=index),
        mock.patch.object(Prefetch, "_send", count),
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
        first_pieces = len(np.unique(np.concatenate(index.touched) * PAGE // CHUNK))
        cpu = time.process_time()
        for step in range(len(loader)):
            planner.advance(step * BATCH * ranks)
        cpu = time.process_time() - cpu

    mine = len(data) / ranks
    seconds, pages = mine / rate, np.unique(np.concatenate(index.touched))
    pieces = len(np.unique(pages * PAGE // CHUNK))
    return {
        "Lanes": f"{loader._cursor.order.lanes:,}",
        "Open: seconds": f"{opened - start:.1f}",
        "Open: listing requests a rank": f"{len(server.log):,}",
        "Loader and first plan: seconds": f"{planned - opened:.1f}",
        "Memory a rank, MB": f"{memory / MB:,.0f}",
        "Index, MB": f"{entry_bytes * len(data) / MB:,.0f}",
        "Index in a shared folder: read a rank-epoch, MB": f"{len(pages) * PAGE / MB:,.0f}",
        "Index in a bucket: downloaded for the first plan, MB": f"{first_pieces * CHUNK / MB:,.0f}",
        "Index in a bucket: downloaded a rank-epoch, MB": f"{pieces * CHUNK / MB:,.0f}",
        "Data a rank trains on in an epoch, MB": f"{mine * SAMPLE_BYTES / MB:,.0f}",
        "Data downloaded, times that": f"{len(chunks) * CHUNK / (mine * SAMPLE_BYTES):.2f}",
        "Mean data request, MB": f"{len(chunks) * CHUNK / sum(requests) / MB:.1f}",
        "Data requests a second, a rank": f"{sum(requests) / seconds:,.0f}",
        "Data requests a second, the job": f"{sum(requests) / seconds * ranks:,.0f}",
        "Planning, share of a core": f"{cpu / seconds:.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10**9)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--rate", type=int, default=1000, help="samples a second on each rank")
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
