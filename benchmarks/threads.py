"""python -m benchmarks.threads [JOB ...]: what a sample costs on few and on many threads.

Each job is shuffled, and runs in a new process for each number of threads. After one epoch that is
not measured, whole epochs run until they have taken some seconds of CPU time. A profiling timer
notes at each tick of CPU time whether the running thread holds the GIL, so neither figure depends
on the number of cores. Only one thread can hold the GIL, so no machine can exceed one sample for
each GIL-held time. That is the ceiling. It needs Linux 6.3 or newer, and a C compiler.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, prepared
from benchmarks.thread_jobs import JOBS

_MEASURE = "import sys, benchmarks.threads as t; t.measure(*sys.argv[1:])"


def measure(name: str, folder: str, threads: str, seconds: str, library: str) -> None:
    """Prints the CPU seconds for each sample, and the share of them with the GIL held."""
    import stoker

    job, sampler = JOBS[name], ctypes.CDLL(library)
    data = job.dataset(Path(folder))
    loader = stoker.Loader(data, job.batch_size, shuffle=True, threads=int(threads))

    def epoch() -> int:
        return sum(len(batch.ids) for batch in loader)

    epoch()
    sampler.start()
    start, samples = time.process_time(), 0
    while time.process_time() - start < float(seconds):
        samples += epoch()
    sampler.stop()
    released, held = (ctypes.c_long * 2).in_dll(sampler, "ticks")
    print(json.dumps([(time.process_time() - start) / samples, held / (released + held)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], help=", ".join(JOBS))
    parser.add_argument("--threads", default="1,2,16,64")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", default="3", help="the least CPU time of a measurement")
    parser.add_argument("--work", type=Path, default=ROOT / "target" / "benchmarks")
    options = parser.parse_args()
    print("| Job | Threads | CPU, µs | GIL, µs | GIL share | Ceiling, samples/s |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        library, source = f"{scratch}/gil_samples.so", Path(__file__).with_name("gil_samples.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O2", "-o", library, source], check=True)
        environment = os.environ | {"STOKER_CACHE": scratch}
        for name in options.jobs:
            folder = prepared(options.work / JOBS[name].folder, JOBS[name].prepare)
            results = {threads: [] for threads in options.threads.split(",")}
            for threads in [*results] * options.rounds:
                arguments = name, folder, threads, options.seconds, library
                command = sys.executable, "-c", _MEASURE, *arguments
                reply = subprocess.check_output(command, cwd=ROOT, env=environment)
                results[threads].append(json.loads(reply))
            for threads, rounds in results.items():
                cpu, share = map(statistics.median, zip(*rounds, strict=True))
                ceiling = f"{1 / (cpu * share):,.0f}" if share else "none"
                figures = f"{cpu * 1e6:,.1f} | {cpu * share * 1e6:,.2f} | {share:.1%} | {ceiling}"
                print(f"| `{name}` | {threads} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
