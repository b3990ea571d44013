"""Where a loader's time goes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import get_args

from stoker.runtime import Stage


class Clock:
    """Sums each thread's time by stage. Time in an inner block counts for that block alone."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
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

    def _switch(self, stage: Stage | None) -> Stage | None:
        now, old = time.perf_counter(), self.stage
        if old is not None:
            self.seconds[old] += now - self._local.since
        self._local.stage, self._local.since = stage, now
        return old
