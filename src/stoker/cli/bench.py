"""The `stoker bench` command, which measures how fast a dataset loads."""

import logging
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import click

import stoker
from stoker.cli.source import SourceArgs, report, with_source_args
from stoker.storage.cache import progress


@click.command(short_help="Time loading, stage by stage.")
@with_source_args
@click.option("--batch-size", type=click.IntRange(1), default=64, help="Samples per batch.")
@click.option("--seconds", type=click.FloatRange(0), default=10.0, help="How long to run.")
@click.option("--shuffle/--no-shuffle", default=True)
@click.option("--threads", type=click.IntRange(1), help="By default, one for each core.")
@click.option("--executor", type=click.Choice(["threads", "processes"]), default="threads")
def bench(source: SourceArgs, as_json: bool, seconds: float, **settings: Any) -> None:
    """Load as fast as possible, and show the rate, the memory and the time in each stage."""
    start = time.perf_counter()
    data = source.open()
    open_seconds = time.perf_counter() - start
    loader = stoker.Loader(data, on_error="skip", rank=0, world_size=1, **settings)
    with loader, _deduplicate_warnings(), progress("Loading", None, " samples") as bar:
        next(iter(loader))
        first_batch_seconds = time.perf_counter() - start - open_seconds
        start, samples = time.perf_counter(), 0
        for batch in chain.from_iterable(repeat(loader)):
            samples += len(batch.ids)
            bar.update(len(batch.ids))
            if (elapsed := time.perf_counter() - start) >= seconds:
                break
    stats = loader.stats()
    rss_unit = 1 if sys.platform == "darwin" else 1024
    result = {
        "samples_per_second": samples / elapsed,
        "open_seconds": open_seconds,
        "first_batch_seconds": first_batch_seconds,
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit,
        **{key: stats[key] for key in ("stage_seconds", "left_out", "bottleneck")},
    }
    stages = stats["stage_seconds"]
    lines = [
        f"Rate         {result['samples_per_second']:,.0f} samples/s",
        f"Open         {open_seconds:.2f} s",
        f"First batch  {first_batch_seconds:.2f} s",
        f"Peak memory  {result['peak_memory_bytes'] / 1e6:,.0f} MB in this process",
        *(
            f"{stage.capitalize():12} {spent / sum(stages.values()):4.0%} "
            f"{spent / stats['samples'] * 1e6:12,.2f} µs per sample"
            for stage, spent in stages.items()
        ),
        *([stats["advice"]] if stats["bottleneck"] else []),
    ]
    report(as_json, result, "\n".join(lines))


@contextmanager
def _deduplicate_warnings() -> Iterator[None]:
    """Logs each warning once. A small dataset is read many times, with the same bad samples."""
    log, seen = logging.getLogger("stoker"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        unseen = record.getMessage() not in seen
        seen.add(record.getMessage())
        return unseen

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
