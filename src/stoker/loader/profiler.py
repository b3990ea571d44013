"""Measures the time that a loader's threads spend in each stage."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias, get_args

from stoker.runtime import Stage

# One event of the trace: its name, the thread's ID, the start time and the end time.
Span: TypeAlias = tuple[str, int, float, float]

_MAX_SPANS = 20_000
_MIN_SPAN_SECONDS = 1e-4


class Profiler:
    """Sums each thread's time by stage. Time in an inner block counts for that block alone."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self.spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._local = threading.local()

    @property
    def stage(self) -> Stage | None:
        return getattr(self._local, "stage", None)

    @contextmanager
    def timed(self, stage: Stage | None) -> Iterator[None]:
        outer = self._switch_stage(stage)
        try:
            yield
        finally:
            self._switch_stage(outer)

    def add(self, seconds: Mapping[Stage, float]) -> None:
        """Adds the times that a profiler in another process measured."""
        for stage, spent in seconds.items():
            self.seconds[stage] += spent

    def record_span(self, name: str, start: float) -> float:
        """Adds a span from `start` until now to the trace, and returns its duration."""
        now = time.perf_counter()
        if now - start > _MIN_SPAN_SECONDS:
            self.spans.append((name, threading.get_native_id(), start, now))
        return now - start

    def _switch_stage(self, stage: Stage | None) -> Stage | None:
        if (previous := self.stage) is not None:
            spent = self.record_span(previous, self._local.since)
            self.seconds[previous] += spent
        self._local.stage, self._local.since = stage, time.perf_counter()
        return previous
