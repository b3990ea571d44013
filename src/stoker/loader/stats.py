"""Whether training waits for data, which stage is to blame, and what to change."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from stoker.loader.profiler import Profiler, Span

# Training that spends less than this share of its time waiting is not held up by its data.
_TOLERABLE_WAIT = 0.05

_ADVICE = {
    "read": (
        "Reading is slow. Leave out unused fields with select_columns; for a network file system "
        "raise threads, and for a bucket give the cache room for the data."
    ),
    "decode": (
        "Decoding is slow. Give each rank more cores, and leave out unused fields with "
        "select_columns. If there are pictures, let stoker.Image or stoker.Video resize them, and "
        "for JPEGs call build_index(jpeg=True) once or use decoder='nvjpeg'."
    ),
    "function": (
        "The function given to map is slow. Use batched=True, move the work into a feature, or, "
        "if it is mostly Python, use executor='processes'."
    ),
    "transfer": (
        "Making tensors and copying them is slow. Send less: normalize_on_device=True for images, "
        "keep_dtypes=True for tables, and fixed shapes in place of lists."
    ),
}


@dataclass
class Counters:
    """What the trainer's side of a loader counts."""

    batches: int = 0
    samples: int = 0
    left_out: int = 0
    startup_seconds: float = 0.0  # Waiting for the first batch of each loop.
    wait_seconds: float = 0.0  # Waiting for the others.
    step_seconds: float = 0.0  # In the body of the user's loop.


class Stats(dict[str, Any]):
    """Plain numbers, fit for a log. `print` gives a short report."""

    def __init__(self, tally: Counters, clock: Profiler) -> None:
        busy = tally.wait_seconds + tally.step_seconds
        share = tally.wait_seconds / busy if busy else 0.0
        stages = dict(clock.seconds)
        slowest = max(stages, key=stages.__getitem__) if share > _TOLERABLE_WAIT else None
        total = busy + tally.startup_seconds
        super().__init__(
            vars(tally),
            samples_per_second=tally.samples / total if total else 0.0,
            wait_share=share,
            stage_seconds=stages,
            bottleneck=slowest,
            advice=_ADVICE[slowest] if slowest else "Training does not wait for data.",
        )
        self._spans = clock.spans.copy()

    def __str__(self) -> str:
        stages = self["stage_seconds"]
        total = sum(stages.values()) or 1
        shares = ", ".join(f"{stage} {spent / total:.0%}" for stage, spent in stages.items())
        return (
            f"{self['samples']:,} samples in {self['batches']:,} batches, "
            f"{self['samples_per_second']:,.0f} a second; {self['left_out']:,} left out.\n"
            f"Training waited for data {self['wait_share']:.0%} of the time. Work: {shares}.\n"
            f"{self['advice']}"
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the latest work of each thread as JSON that ui.perfetto.dev opens."""
        with open(path, "w") as file:
            json.dump({"traceEvents": list(map(_event, self._spans))}, file)


def _event(span: Span) -> dict[str, Any]:
    name, thread, start, stop = span
    times = {"ts": start * 1e6, "dur": (stop - start) * 1e6}
    return {"name": name, "ph": "X", "pid": os.getpid(), "tid": thread, **times}
