"""Where the time of a loader's threads goes."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias, get_args

from stoker.runtime import Stage

# What a thread did, the thread, and from when to when.
Span: TypeAlias = tuple[str, int, float, float]

_MOST_SPANS = 20_000
_SHORTEST_SPAN = 1e-4


class Profiler:
    """Sums each thread's time by stage. Time in an inner block counts for that block alone."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self.spans: deque[Span] = deque(maxlen=_MOST_SPANS)
        self._local = threading.local()

    @property
    def stage(self) -> Stage | None:
        return getattr(self._local, "stage", None)

    @contextmanager
    def timed(self, stage: Stage | None) -> Iterator[None]:
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    def add(self, seconds: Mapping[Stage, float]) -> None:
        """Counts what a clock in another process measured."""
        for stage, spent in seconds.items():
            self.seconds[stage] += spent

    def note(self, name: str, start: float) -> float:
        """Puts what this thread did since `start` into the trace, and gives its length."""
        now = time.perf_counter()
        if now - start > _SHORTEST_SPAN:
            self.spans.append((name, threading.get_native_id(), start, now))
        return now - start

    def _switch(self, stage: Stage | None) -> Stage | None:
        if (old := self.stage) is not None:
            spent = self.note(old, self._local.since)
            self.seconds[old] += spent
        self._local.stage, self._local.since = stage, time.perf_counter()
        return old
