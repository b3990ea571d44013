"""Measures the time that a loader's threads spend in each stage."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias, get_args

from stoker.runtime import Stage

# One event of the trace: its name, the thread's ID, the start time and the end time.
Span: TypeAlias = tuple[str, int, float, float]

_STAGES: tuple[Stage, ...] = get_args(Stage)
_MAX_SPANS = 20_000
_MIN_SPAN_SECONDS = 1e-4


class Profiler:
    """Sums each thread's time by stage. Time in an inner block counts for that block alone."""

    def __init__(self) -> None:
        self.spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._local = threading.local()
        # A thread borrows one of these totals to add to it. A lock could be left held by a fork, or
        # deadlock when the garbage collector ends a loop.
        self._totals: list[dict[Stage, float]] = []
        self._free_totals: deque[dict[Stage, float]] = deque()

    @property
    def seconds(self) -> dict[Stage, float]:
        return {stage: sum((part[stage] for part in self._totals), 0.0) for stage in _STAGES}

    @property
    def stage(self) -> Stage | None:
        return getattr(self._local, "stage", None)

    def timed(self, stage: Stage | None) -> AbstractContextManager[None]:
        return _Timed(self, stage)

    def add(self, seconds: Mapping[Stage, float]) -> None:
        """Adds the times that a profiler in another process measured."""
        try:
            totals = self._free_totals.pop()
        except IndexError:
            self._totals.append(totals := dict.fromkeys(_STAGES, 0.0))
        for stage, spent in seconds.items():
            totals[stage] += spent
        self._free_totals.append(totals)

    def record_span(self, name: str, start: float) -> float:
        """Adds a span from `start` until now to the trace, and returns its duration."""
        now = time.perf_counter()
        if now - start > _MIN_SPAN_SECONDS:
            self.spans.append((name, threading.current_thread().native_id or 0, start, now))
        return now - start

    def switch_stage(self, stage: Stage | None) -> Stage | None:
        """Puts this thread into a stage, and returns the one that it was in."""
        if (previous := self.stage) != stage:
            if previous is not None:
                self.add({previous: self.record_span(previous, self._local.since)})
            self._local.stage, self._local.since = stage, time.perf_counter()
        return previous


class _Timed:
    """A block in a stage. Every batch enters several, and a generator would cost thrice as much."""

    def __init__(self, profiler: Profiler, stage: Stage | None) -> None:
        self._profiler, self._stage = profiler, stage

    def __enter__(self) -> None:
        self._outer = self._profiler.switch_stage(self._stage)

    def __exit__(self, *exc_info: object) -> None:
        self._profiler.switch_stage(self._outer)
