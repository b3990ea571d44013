"""A loader's statistics: whether training waits for data, the slowest stage, and what to change."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from stoker.dataset.node import Node, View
from stoker.dataset.ops.blend.node import blend_of
from stoker.dataset.ops.pack.node import Pack
from stoker.loader.profiler import Profiler, Span
from stoker.loader.sampler import Sampler
from stoker.loader.state import Cursor

# Training that spends less than this share of its time waiting is not held up by its data.
_MAX_WAIT_SHARE = 0.05

_ADVICE = {
    "read": (
        "Reading is slow. Leave out unused fields with select_columns; for a network file system "
        "raise threads, and for a bucket give the cache room for the data."
    ),
    "decode": (
        "Decoding is slow. Give each rank more cores, and leave out unused fields with "
        "select_columns."
    ),
    "function": (
        "The function given to map is slow. Use batched=True, move the work into a feature, or, "
        "if it is mostly Python, use executor='processes'."
    ),
    "transfer": (
        "Making tensors and copying them is slow. Send less: pass keep_dtypes=True, and use "
        "fixed shapes in place of lists."
    ),
}
_PICTURE_ADVICE = {
    "decode": (
        " Let stoker.Image or stoker.Video resize the pictures, and for JPEGs call "
        "build_index(jpeg=True) once or use decoder='gpu'."
    ),
    "transfer": " For pictures, pass normalize_on_device=True.",
}


@dataclass
class Counters:
    """The counts that the training loop's thread keeps. The field names are keys of `Stats`."""

    batches: int = 0
    samples: int = 0
    left_out: int = 0
    startup_seconds: float = 0.0
    wait_seconds: float = 0.0
    step_seconds: float = 0.0


def source_stats(node: Node, sampler: Sampler, cursor: Cursor) -> dict[str, Any]:
    """Counts what all ranks have drawn from each source of a blend before the cursor."""
    if (blend := blend_of(node)) is None:
        return {}
    epoch, position = cursor.epoch, sampler.rows_before(cursor)
    shuffle = cursor.order.shuffle_of(epoch)
    # Every unshuffled epoch has the same draws.
    repeated = blend.drawn(len(blend), None) if epoch and shuffle is None else {}
    result = {}
    for name, rows in blend.drawn(position, shuffle).items():
        rows += epoch * repeated.get(name, 0)
        member = blend.names.index(name)
        source = inner = blend.sources[member]
        while isinstance(inner, View):
            inner = inner.child
        passes = rows / len(source)
        if count_passes := getattr(inner, "passes", None):  # An endless stream has no real `len`.
            passes = count_passes(rows, shuffle and blend.pass_shuffle(member, 0, shuffle))
        tokens = rows * inner.length if isinstance(inner, Pack) else None
        result[str(name)] = {"rows": rows, "tokens": tokens, "passes": passes}
    return result


class Stats(dict[str, Any]):
    """A snapshot of a loader's statistics, as `Loader.stats` returns it.

    It is a dict of JSON data, and covers the time since the loader was created. Printing it gives
    a short report.

    | Key | Meaning |
    |---|---|
    | `batches`, `samples`, `samples_per_second` | What was delivered, and at what rate. |
    | `left_out` | The number of bad samples that were skipped or replaced. |
    | `startup_seconds` | The time spent waiting for the first batch of each loop. |
    | `wait_seconds` | The time spent waiting for all other batches. |
    | `step_seconds` | The time spent in the body of your loop. |
    | `wait_share` | `wait_seconds / (wait_seconds + step_seconds)`. |
    | `stage_seconds` | The workers' time in `read`, `decode`, `function` and `transfer`. |
    | `bottleneck` | The slowest stage if `wait_share` is over 5%, and otherwise None. |
    | `advice` | What to change to speed up that stage. |
    | `sources` | For each source of a blend, the `rows`, `tokens` and `passes` of the whole run. |

    Example:
        >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
        >>> batches = list(loader)
        >>> list(loader.stats()["stage_seconds"])
        ['read', 'decode', 'function', 'transfer']
    """

    def __init__(
        self, counters: Counters, profiler: Profiler, sources: dict[str, Any], has_pictures: bool
    ) -> None:
        loop_seconds = counters.wait_seconds + counters.step_seconds
        wait_share = counters.wait_seconds / loop_seconds if loop_seconds else 0.0
        stages = dict(profiler.seconds)
        slowest = max(stages, key=stages.__getitem__) if wait_share > _MAX_WAIT_SHARE else None
        total = loop_seconds + counters.startup_seconds
        advice = _ADVICE[slowest] if slowest else "Training does not wait for data."
        if slowest and has_pictures:
            advice += _PICTURE_ADVICE.get(slowest, "")
        super().__init__(
            vars(counters),
            samples_per_second=counters.samples / total if total else 0.0,
            wait_share=wait_share,
            stage_seconds=stages,
            bottleneck=slowest,
            advice=advice,
            sources=sources,
        )
        self._spans = profiler.spans.copy()

    def __str__(self) -> str:
        stages = self["stage_seconds"]
        total = sum(stages.values()) or 1
        shares = ", ".join(f"{stage} {spent / total:.0%}" for stage, spent in stages.items())
        return (
            f"{self['samples']:,} samples in {self['batches']:,} batches, "
            f"{self['samples_per_second']:,.0f} per second; {self['left_out']:,} left out.\n"
            f"Training waited for data {self['wait_share']:.0%} of the time. Work: {shares}.\n"
            f"{self['advice']}"
        ) + "".join(_source_line(name, **counts) for name, counts in self["sources"].items())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the loader's work, which ui.perfetto.dev can open.

        The trace holds the latest 20,000 spans from the threads of this process.

        Args:
            path: The JSON file to write. An existing file is replaced.

        Raises:
            OSError: If the file cannot be written.

        Example:
            >>> loader = stoker.Loader(stoker.open("imagenet/train-*.tar"), batch_size=16)
            >>> batches = list(loader)
            >>> loader.stats().save_trace("trace.json")
        """
        with open(path, "w") as file:
            json.dump({"traceEvents": list(map(_trace_event, self._spans))}, file)


def _source_line(name: str, rows: int, tokens: int | None, passes: float | None) -> str:
    amount = f"{rows:,} rows" if tokens is None else f"{tokens:,} tokens"
    return f"\nSource {name!r}: {amount}" + ("." if passes is None else f", {passes:.2f} passes.")


def _trace_event(span: Span) -> dict[str, Any]:
    name, thread, start, stop = span
    times = {"ts": start * 1e6, "dur": (stop - start) * 1e6}
    return {"name": name, "ph": "X", "pid": os.getpid(), "tid": thread, **times}
