"""python -m benchmarks.shuffle LAYOUT: measures the shuffle on large data that is sorted by class.

The mode `epoch` compares a shuffled epoch with an ordered one, and with other loaders. `resume`
continues a run on another number of ranks. `cache` reads five times the size of the disk cache.
Tars, and all layouts in the mode `resume`, come from a web server on loopback.

Each run is a new process, with the index built and nothing else in the cache or the page cache.
The data is written first and removed at the end.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import shuffle_data
from benchmarks.harness import CORES, ROOT
from benchmarks.shuffle_data import CLASSES, ROW_BYTES

BATCH = 256
RESUMES = ((8, 7), (8, 2), (8, 16), (1, 16))
# Together, the peers' shuffle buffers take the memory that Stoker has for decoded blocks.
PEER_BUFFER_ROWS = (1 << 30) // ROW_BYTES // CORES
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


@dataclass
class Data:
    """The shards of one layout."""

    layout: str
    rows: int
    paths: list[Path]
    sources: list[str]  # Their paths or URLs.
    work: Path

    def open(self):
        import stoker

        data = stoker.open(self.sources, index_dir=self.work / "indexes")
        return data.select_columns(["bin", "cls"])


@dataclass
class Run:
    """The measurements of one process."""

    rows: int
    seconds: float
    cpu_seconds: float
    first_batch: float
    classes: float  # The mean number in a full batch.
    lanes: int | None = None
    memory: int = 0  # The peak resident size of the largest process.
    total_memory: int = 0  # The peak of all processes together.
    disk: int = 0  # The peak size of the cache.


def cpu_seconds():
    import psutil

    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(True)))


def consume(labels, max_seconds=None):
    """Times an iterator over the labels of each batch."""
    start, cpu_start, first_batch, batches = time.perf_counter(), cpu_seconds(), None, []
    for batch in labels:
        seconds = time.perf_counter() - start
        first_batch = first_batch or seconds
        batches.append((len(batch), len(set(np.asarray(batch).tolist()))))
        if max_seconds and seconds > first_batch + max_seconds:
            break
    sizes, classes = np.array(batches).T
    mean_classes = classes[sizes == sizes.max()].mean()
    return Run(sizes.sum(), seconds, cpu_seconds() - cpu_start, first_batch, mean_classes)


def stoker_epoch(data, shuffle=True, rank=0, world_size=1, state=None):
    import stoker

    options = {"shuffle": shuffle, "rank": rank, "world_size": world_size}
    with stoker.Loader(data.open(), round(BATCH / world_size), **options) as loader:
        if state:
            loader.load_state_dict(state)
        lanes = loader.state_dict()["lanes"]
        run = consume(batch["cls"] for batch in loader)
        run.lanes = lanes
        return run


def stoker_state(data, world_size):
    """Builds the index, and returns the state of a run that is a tenth through its epoch."""
    import stoker

    loader = stoker.Loader(
        data.open(), BATCH // world_size, shuffle=True, rank=0, world_size=world_size
    )
    loader.skip(len(loader) // 10)
    return loader.state_dict()


def collate(samples):
    return [sample["bin"] for sample in samples], [int(sample["cls"]) for sample in samples]


def peer_epoch(dataset, max_seconds):
    import torch

    loader = torch.utils.data.DataLoader(
        dataset, BATCH, num_workers=CORES, collate_fn=collate, multiprocessing_context="fork"
    )
    return consume((labels for _, labels in loader), max_seconds)


def huggingface_epoch(data, max_seconds):
    import datasets

    # It stays offline, and then refuses URLs, so it reads the local files.
    builder = {"tar": "webdataset", "jsonl-zst": "json"}.get(data.layout, "parquet")
    paths = [*map(str, data.paths)]
    dataset = datasets.load_dataset(builder, data_files=paths, split="train", streaming=True)
    return peer_epoch(dataset.shuffle(seed=0, buffer_size=PEER_BUFFER_ROWS), max_seconds)


def webdataset_epoch(data, max_seconds):
    import webdataset

    dataset = webdataset.WebDataset(data.sources, shardshuffle=len(data.sources))
    return peer_epoch(dataset.shuffle(PEER_BUFFER_ROWS, initial=PEER_BUFFER_ROWS), max_seconds)


def _reply(connection, function, arguments):
    connection.send(function(*arguments))


def folder_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_blocks * 512
    return total


def in_process(function, data, *arguments, disk_seconds=5.0):
    """Returns `function(data, *arguments)` from a new process with an empty cache."""
    import psutil

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_reply, args=(theirs, function, (data, *arguments)))
    process.start()
    theirs.close()
    cache, memory, total_memory, disk, next_scan = data.work / "cache", 0, 0, 0, 0.0
    while not ours.poll(0.05):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            sizes = [member.memory_info().rss for member in (parent, *parent.children(True))]
            memory, total_memory = max(memory, *sizes), max(total_memory, sum(sizes))
        if time.monotonic() >= next_scan:
            disk, next_scan = max(disk, folder_bytes(cache)), time.monotonic() + disk_seconds
    try:
        result = ours.recv()
    finally:
        process.join()
        disk = max(disk, folder_bytes(cache))
        shutil.rmtree(cache, ignore_errors=True)
    if isinstance(result, Run):
        result.memory, result.total_memory, result.disk = memory, total_memory, disk
    return result


def true_classes(rows, batch):
    """Returns the mean number of classes in a batch of a true shuffle."""
    others = rows - rows / CLASSES - np.arange(batch)
    return CLASSES * (1 - np.prod(others / (rows - np.arange(batch))))


def print_row(*cells, header=False):
    print(f"| {' | '.join(map(str, cells))} |" + header * f"\n{'|---' * len(cells)}|", flush=True)


def epoch_mode(data, options, server):
    ideal = true_classes(data.rows, BATCH)
    print(f"A true shuffle has {ideal:.0f} classes in a batch of {BATCH}.\n")
    print_row(
        *("Loader", "Lanes", "Classes", "Of a true shuffle", "Rows/s", "Of ordered"),
        *("First batch, s", "CPU, s", "Largest process, MB", "All processes, MB", "Cache, MB"),
        header=True,
    )
    runs = {"Stoker, ordered": (stoker_epoch, False), "Stoker, shuffled": (stoker_epoch, True)}
    if options.peer_seconds:
        runs["Hugging Face streaming"] = huggingface_epoch, options.peer_seconds
        if data.layout == "tar":
            runs["WebDataset"] = webdataset_epoch, options.peer_seconds
    ordered_rate = None
    for name, (function, argument) in runs.items():
        shuffle_data.drop_from_page_cache(data.paths)
        try:
            run = in_process(function, data, argument)
        except EOFError:
            print_row(name, "did not run")
            continue
        ordered_rate = ordered_rate or run.rows / run.seconds
        print_row(
            *(name, run.lanes or "", f"{run.classes:.0f}", f"{run.classes / ideal:.0%}"),
            *(f"{run.rows / run.seconds:,.0f}", f"{run.rows / run.seconds / ordered_rate:.2f}"),
            *(f"{run.first_batch:.1f}", f"{run.cpu_seconds:.1f}"),
            *(f"{size / 1e6:,.0f}" for size in (run.memory, run.total_memory, run.disk)),
        )


def resume_mode(data, options, server):
    stored_bytes = sum(path.stat().st_size for path in data.paths)

    def run_ranks(world_size, state=None):
        """Returns the worst rank's mixing, the CPU for a sample, and the share downloaded."""
        server.sent.clear()
        runs = [
            in_process(stoker_epoch, data, True, rank, world_size, state)
            for rank in range(world_size)
        ]
        ideal = true_classes(data.rows, round(BATCH / world_size))
        cpu = sum(run.cpu_seconds for run in runs) / sum(run.rows for run in runs)
        return min(run.classes for run in runs) / ideal, cpu, sum(server.sent) / stored_bytes

    print("A run resumes after a tenth of its epoch. Each rank has a cache of its own.\n")
    print_row(
        *("Ranks", "Classes of a true shuffle, worst rank", "CPU per sample, µs"),
        *("Of a fresh start", "Downloads, of the data's size"),
        header=True,
    )
    fresh_cpu = {}
    for before, after in RESUMES:
        starts = {f"{before} to {after}": in_process(stoker_state, data, before)}
        if after not in fresh_cpu:
            starts = {f"fresh on {after}": None, **starts}
        for name, state in starts.items():
            mixing, cpu, downloads = run_ranks(after, state)
            ratio = cpu / fresh_cpu.setdefault(after, cpu)
            print_row(name, f"{mixing:.0%}", f"{cpu * 1e6:.0f}", f"{ratio:.2f}", f"{downloads:.2f}")


def cache_mode(data, options, server):
    limit = data.rows * ROW_BYTES // 5
    os.environ["STOKER_CACHE_SIZE"] = str(limit)
    print_row("Epoch", "Lanes", "Rows/s", "STOKER_CACHE_SIZE, MB", "Peak, MB", header=True)
    for name, shuffle in (("ordered", False), ("shuffled", True)):
        run = in_process(stoker_epoch, data, shuffle, disk_seconds=0)
        assert run.rows == data.rows
        sizes = (f"{size / 1e6:,.0f}" for size in (limit, run.disk))
        print_row(name, run.lanes or "", f"{run.rows / run.seconds:,.0f}", *sizes)


# The function of each mode, and its default size in gigabytes.
MODES = {"epoch": (epoch_mode, 20), "resume": (resume_mode, 3), "cache": (cache_mode, 5)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=shuffle_data.LAYOUTS)
    parser.add_argument("--mode", choices=MODES, default="epoch")
    parser.add_argument("--gigabytes", type=float, help="by default 20, 3 or 5, by the mode")
    parser.add_argument("--shard-megabytes", type=float, default=130)
    parser.add_argument("--peer-seconds", type=float, default=10, help="0 leaves the peers out")
    parser.add_argument("--work", type=Path, default=ROOT / "target" / "benchmarks")
    options = parser.parse_args()
    mode, gigabytes = MODES[options.mode]
    rows = round((options.gigabytes or gigabytes) * 1e9 / ROW_BYTES)
    sys.path.insert(0, str(ROOT / "tests"))
    from servers.files import FileServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The data is still removed.
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work.absolute()) as folder:
        work, start = Path(folder), time.perf_counter()
        os.environ.update(ENVIRONMENT, STOKER_CACHE=f"{work}/cache", HF_HOME=f"{work}/cache/hf")
        shard_rows = round(options.shard_megabytes * 1e6 / ROW_BYTES)
        paths = shuffle_data.write(options.layout, work / "data", rows, shard_rows)
        written = time.perf_counter()
        with FileServer(work / "data") as server:
            remote = options.layout == "tar" or options.mode == "resume"
            sources = [f"{server.url}/{path.name}" if remote else str(path) for path in paths]
            data = Data(options.layout, rows, paths, sources, work)
            in_process(stoker_state, data, 1)
            print(
                f"{options.layout}: {rows:,} rows in {len(paths)} {'remote' * remote or 'local'} "
                f"files ({CORES} cores), written in {written - start:.0f} s and indexed in "
                f"{time.perf_counter() - written:.0f} s."
            )
            mode(data, options, server)


if __name__ == "__main__":
    main()
