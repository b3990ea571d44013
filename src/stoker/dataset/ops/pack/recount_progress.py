"""Tells the user that a rank is counting earlier tokens, and how to avoid that."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stoker.storage.cache import progress

log = logging.getLogger("stoker")

_LOGGED_TOKENS = 1 << 26
_REMEDY = "run `stoker index --tokenizer` with an index_dir to avoid this"


class _RecountProgress:
    """One progress bar for all the threads that count documents in order to resume."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock, self._users, self._tokens = threading.Lock(), 0, 0
        self._bar: Any = None

    @contextmanager
    def showing(self, tokens: int) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._bar = progress(f"Counting earlier tokens ({_REMEDY})", 0, " tokens")
            self._users += 1
            self._bar.total += tokens
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._bar.close()

    def advance(self, tokens: int) -> None:
        with self._lock:
            self._bar.update(tokens)
            # A job's log shows no progress bar, so it gets one message.
            if self._tokens < _LOGGED_TOKENS <= self._tokens + tokens and self._bar.disable:
                log.warning("Counting the tokens before this position; %s.", _REMEDY)
            self._tokens += tokens


RECOUNT = _RecountProgress()
os.register_at_fork(after_in_child=RECOUNT.clear)
