"""python -m benchmarks.text_index [FOLDER]: times indexing text on one core and on more.

Each format is indexed as one large file and as many shards, from the page cache. Every timing runs
in a process that may use only the given cores, with an empty cache. It needs Linux.
"""

import argparse
import csv
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, ROOT, prepared

SHARDS, SHARD_BYTES = 64, 8 << 20


def words(random, count):
    return " ".join(f"w{n}" for n in random.zipf(1.3, count) % 50_000)


def json_line(random):
    scores = random.random(4).round(4).tolist()
    row = {"id": int(random.integers(10**9)), "text": words(random, random.integers(20, 400))}
    return json.dumps(row | {"meta": {"language": "en", "scores": scores}}) + "\n"


def csv_line(random):
    text = "\n".join(words(random, 12) for _ in range(random.integers(1, 4)))
    csv.writer(file := io.StringIO()).writerow([*random.normal(size=8).astype("f4"), text])
    return file.getvalue()


FORMATS = {
    "txt": ("", lambda random: words(random, random.integers(5, 100)) + "\n"),
    "jsonl": ("", json_line),
    "csv": ("a,b,c,d,e,f,g,h,text\n", csv_line),
}


def prepare(folder):
    """Writes each format as one file, and as shards that have the same rows."""
    for suffix, (header, line) in FORMATS.items():
        random = np.random.default_rng(0)
        rows = "".join(line(random) for _ in range(3000)).encode()
        shard = rows * (SHARD_BYTES // len(rows))
        (folder / suffix).mkdir(parents=True, exist_ok=True)
        with (folder / f"large.{suffix}").open("wb") as large:
            large.write(header.encode())
            for number in range(SHARDS):
                large.write(shard)
                (folder / suffix / f"{number:03}.{suffix}").write_bytes(header.encode() + shard)


def serve(cores):
    """Indexes each source that is named on standard input, and prints the seconds."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import stoker

    for source in sys.stdin:
        with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
            start = time.perf_counter()
            data = stoker.open(source.strip())
            print(time.perf_counter() - start, flush=True)
            del data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "target/benchmarks/text")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    prepared(options.folder, prepare)
    counts = sorted({min(count, CORES) for count in (1, 2, 8, 32)})
    code = "import sys; from benchmarks.text_index import serve; serve(int(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    servers = [subprocess.Popen([sys.executable, "-c", code, str(n)], **pipes) for n in counts]

    def seconds(server, source):
        print(source, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    print("| Data | MB/s on 1 core |", *(f"Speed-up on {count} |" for count in counts[1:]))
    print("|---" * (len(counts) + 1) + "|")
    for suffix in FORMATS:
        large = options.folder.absolute() / f"large.{suffix}"
        for title, source in ("one file", large), (f"{SHARDS} shards", large.with_name(suffix)):
            # The first round imports modules and fills the page cache.
            rounds = [[seconds(s, source) for s in servers] for _ in range(options.rounds + 1)][1:]
            rate = large.stat().st_size / 1e6 / statistics.median(one for one, *_ in rounds)
            ratios = np.median([[one / other for other in others] for one, *others in rounds], 0)
            print(
                f"| {suffix}, {title} | {rate:,.0f} |", *(f"{r:.2f} |" for r in ratios), flush=True
            )
    for server in servers:
        server.communicate()


if __name__ == "__main__":
    main()
