"""Runs each contender in its own process. In a round, they take turns to run one epoch.

A machine's speed drifts from minute to minute, so contenders are compared within a round, and the
median of those ratios is reported. The first epoch is not timed, which excludes start-up costs.
A separate run with an empty cache measures the time to the first batch, including imports, and the
peak memory.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("STOKER_TEST_DATA", ROOT.parent / "shared" / "data"))
BASELINE_SUFFIX = "@baseline"

# The program that runs a contender. It finds the workload by its position in its module, so that it
# also works in a baseline checkout that gives the workload another name.
_SERVE = """
import importlib, pathlib, sys
from benchmarks.harness import serve
module, index, contender, folder = sys.argv[1:]
workload = importlib.import_module(module).WORKLOADS[int(index)]
serve(workload.contenders[contender], pathlib.Path(folder))
"""

# Runs one epoch, yielding the number of items in each batch as it arrives.
Epoch = Callable[[], Iterable[int]]


@dataclass(frozen=True)
class Contender:
    """One way to load a workload: Stoker with some options, or another loader."""

    # Takes the workload's data folder, imports the loader and sets it up.
    build: Callable[[Path], Epoch]
    # A "peer" is another loader. A "reference", such as a hand-written loop, is shown for context.
    role: Literal["stoker", "peer", "reference"] = "peer"
    tensorflow: bool = False  # Runs in TensorFlow's own environment.


@dataclass(frozen=True)
class Workload:
    """A data set, and the contenders that load it."""

    name: str
    title: str
    unit: str
    # Writes the data into a folder; it is called once for that folder.
    prepare: Callable[[Path], None]
    contenders: dict[str, Contender]
    folder: str | None = None  # Workloads that name the same folder share their data.
    # A context that is active for the whole run, for example to start a server.
    context: Callable[[Path], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # The module that defines it, and its index in `WORKLOADS` there. `__main__` sets this.
    location: tuple[str, int] | None = None


@dataclass
class Score:
    """The measurements of one contender."""

    role: str
    first_batch: float  # In seconds.
    memory: int  # The peak, in bytes.
    rates: list[float] = field(default_factory=list)


def prepared(folder: Path, prepare: Callable[[Path], None]) -> Path:
    """Writes a benchmark's data into the folder, unless it is there already."""
    folder = folder.absolute()
    if not (ready := folder / "prepared").exists():
        folder.mkdir(parents=True, exist_ok=True)
        prepare(folder)
        ready.touch()
    return folder


def tensorflow_python() -> str:
    return os.environ.get("STOKER_TF_PYTHON", str(ROOT / ".venv-tf" / "bin" / "python"))


def without_autotune(data):
    """Turns off a tf.data pipeline's autotuner.

    It sleeps at the end of an epoch, which can double the epoch's time. The pipelines here set
    their own parallelism.
    """
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


def serve(contender: Contender, folder: Path) -> None:
    """Runs one epoch immediately, then another for each line of input.

    After each epoch it prints the items per second and the seconds to the first batch, as JSON.
    """
    # Keep stdout for the replies. Whatever the loader prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    start = time.perf_counter()
    epoch = contender.build(folder)
    while True:
        first_batch_seconds, items = None, 0
        for count in epoch():
            first_batch_seconds = first_batch_seconds or time.perf_counter() - start
            items += count
        print(
            json.dumps([items / (time.perf_counter() - start), first_batch_seconds]), file=replies
        )
        if not sys.stdin.readline():
            return
        start = time.perf_counter()


class ContenderProcess:
    """The parent's handle on a process that runs `serve`."""

    def __init__(self, workload: Workload, name: str, folder: Path, baseline: Path | None) -> None:
        contender_name = name.removesuffix(BASELINE_SUFFIX)
        contender = workload.contenders[contender_name]
        root = baseline if name.endswith(BASELINE_SUFFIX) else ROOT
        cache = folder / f"cache-{workload.name}-{name}"
        python = tensorflow_python() if contender.tensorflow else sys.executable
        self.log = folder / f"{workload.name}-{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-c", _SERVE, *map(str, workload.location), contender_name, folder],
                cwd=root,
                env=os.environ | {"STOKER_CACHE": str(cache), "PYTHONPATH": str(root / "src")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def read_reply(self) -> list[float]:
        """Waits for an epoch to end, and returns its rate and the seconds to its first batch."""
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"see {self.log}")
        return json.loads(line)

    def run_epoch(self) -> float:
        """Runs one epoch, and returns its rate in items per second."""
        print(file=self.process.stdin, flush=True)
        return self.read_reply()[0]

    def peak_memory_in_epoch(self) -> int:
        """Returns the peak proportional set size of the process and its workers in an epoch."""
        import select

        import psutil

        print(file=self.process.stdin, flush=True)
        parent, peak = psutil.Process(self.process.pid), 0
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [member.memory_full_info() for member in (parent, *parent.children(True))]
                peak = max(peak, sum(getattr(size, "pss", size.uss) for size in sizes))
            if select.select([self.process.stdout], [], [], 0.02)[0]:
                self.read_reply()
                return peak

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()


def measure(
    workload: Workload, names: list[str], folder: Path, rounds: int, baseline: Path | None = None
) -> dict[str, Score]:
    """Runs the named contenders for `rounds` rounds, and returns their scores.

    If `baseline` names another built checkout, each contender also runs from that one.
    """
    scores, processes = {}, {}
    roles = {name: workload.contenders[name].role for name in names}
    if baseline:
        roles = {
            name + suffix: role
            for name in names
            for suffix, role in (("", "stoker"), (BASELINE_SUFFIX, "peer"))
        }
    with workload.context(folder), contextlib.ExitStack() as stack:
        # Memory is measured for one contender at a time. Processes that ran together would share
        # the pages of their libraries, and each would seem smaller.
        for name, role in roles.items():
            try:
                process = ContenderProcess(workload, name, folder, baseline)
                with contextlib.closing(process):
                    first_batch = process.read_reply()[1]
                    memory = process.peak_memory_in_epoch()
                scores[name] = Score(role, first_batch, memory)
            except (RuntimeError, OSError) as error:
                print(f"{name} did not run: {error}", file=sys.stderr)
        for name in scores:
            process = ContenderProcess(workload, name, folder, baseline)
            processes[name] = stack.enter_context(contextlib.closing(process))
        for process in processes.values():
            process.read_reply()
        for _ in range(rounds):
            for name, process in processes.items():
                time.sleep(0.2)  # Wait for the previous contender's prefetching to finish.
                scores[name].rates.append(process.run_epoch())
    return scores


def report(workload: Workload, scores: dict[str, Score]) -> str:
    """Formats the scores as a Markdown table, with the fastest contender first."""

    def ratio(ours: Score, theirs: Score) -> str:
        pairs = zip(ours.rates, theirs.rates, strict=True)
        return f"{statistics.median(a / b for a, b in pairs):.2f}"

    stoker_scores = {name: score for name, score in scores.items() if score.role == "stoker"}
    header = ["Contender", "Role", f"{workload.unit}/s", "Range", "Memory, MB", "First batch, s"]
    rows = [
        header + [f"{name} / this" for name in stoker_scores],
        ["---"] * (len(header) + len(stoker_scores)),
    ]
    for name, score in sorted(scores.items(), key=lambda item: -statistics.median(item[1].rates)):
        digits = 1 if max(score.rates) < 100 else 0
        low, rate, high = (
            f"{pick(score.rates):,.{digits}f}" for pick in (min, statistics.median, max)
        )
        cells = [name, score.role, rate, f"{low} to {high}", f"{score.memory / 1e6:,.0f}"]
        rows.append(
            [
                *cells,
                f"{score.first_batch:.2f}",
                *(ratio(ours, score) for ours in stoker_scores.values()),
            ]
        )
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{workload.name}: {workload.title} ({CORES} cores)\n\n{table}\n"
