"""Scans pieces of files in this process, in tasks that are large enough to be worth a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stoker.columns import Ints
from stoker.errors import StokerError
from stoker.runtime import WAKE_SECONDS, check_stopped, stopping_pool
from stoker.storage import parts
from stoker.storage.cache import cache_limit
from stoker.storage.expanded import ExpandedFiles, scan_threads
from stoker.storage.files import Files
from stoker.storage.local import convert_read_errors
from stoker.storage.parts import Piece, Result

# `scan(files, piece)` must be picklable. Its result may depend on the piece's file alone, and not
# on that file's number.
Scan: TypeAlias = Callable[[Files, Piece], Result]

# A weight is the number of bytes that could be scanned in the same time. Opening a file, reading
# only its metadata and expanding a byte weigh this much.
_LOCAL_FILE_WEIGHT, _REMOTE_FILE_WEIGHT, _METADATA_WEIGHT = 128 << 10, 2 << 20, 1 << 20
_COMPRESSED_BYTE_WEIGHT = 8
_TASK_WEIGHT = 2 << 20
# The expanded files that are being scanned take at most this fraction of the cache.
_EXPANDED_FRACTION = 0.5
# The name under which a result holds what was measured of a compressed file.
_MEASURED = "measured "


class Outcome(NamedTuple):
    """The results of some pieces, up to the first that failed, and that one's error."""

    results: Sequence[Result]
    error: Exception | None = None


def stored_bytes(files: Files, pieces: Sequence[Piece]) -> Ints:
    """Returns the size of each piece, before it is expanded."""
    sizes = files.originals.sizes.tolist()
    lengths = ((sizes[p.number] if p.stop is None else p.stop) - p.start for p in pieces)
    return np.fromiter(lengths, np.int64, len(pieces))


def weights_of(files: Files, numbers: Ints, lengths: Ints, only_metadata: bool = False) -> Ints:
    """Estimates the cost of scanning pieces of these lengths in these files."""
    if only_metadata:
        lengths = np.minimum(lengths, _METADATA_WEIGHT)
    elif files.expanded is not None:
        lengths = np.where(files.expanded[numbers], _COMPRESSED_BYTE_WEIGHT * lengths, lengths)
    return lengths + (_REMOTE_FILE_WEIGHT if files.originals.remote else _LOCAL_FILE_WEIGHT)


def divide(weights: Ints, size: int = _TASK_WEIGHT) -> list[slice]:
    """Divides items into runs that weigh about `size`, or that are one heavier item."""
    runs = (np.cumsum(weights) - weights) // size
    starts = np.flatnonzero(np.diff(runs, prepend=-1)).tolist()
    return [slice(*pair) for pair in pairwise([*starts, len(weights)])]


class Scanner:
    """Runs a scan on pieces of some files. It is thread-safe.

    With `expands`, each compressed file is expanded, and its result also holds its measurements.
    `file_count` is the number of files in the whole dataset.
    """

    def __init__(self, files: Files, scan: Scan, expands: bool, file_count: int) -> None:
        self._files, self._scan, self._expands, self._count = files, scan, expands, file_count
        is_measured = expands and isinstance(files, ExpandedFiles) and not files.is_declared
        self._expanded: Any = files if is_measured else None
        self._room = int(cache_limit() * _EXPANDED_FRACTION) if is_measured else 0
        self._in_use, self._freed = 0, threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scanner, (self._files, self._scan, self._expands, self._count)

    def only(self, pieces: Sequence[Piece]) -> tuple[Scanner, list[Piece]]:
        """Returns a scanner that knows only the files of these pieces, and the pieces for it."""
        numbers = {n: i for i, n in enumerate(dict.fromkeys(piece.number for piece in pieces))}
        scanner = Scanner(self._files.take(numbers), self._scan, self._expands, self._count)
        return scanner, [piece._replace(number=numbers[piece.number]) for piece in pieces]

    def run(self, pieces: Sequence[Piece]) -> Outcome:
        results = []
        try:
            for piece in pieces:
                check_stopped()
                with convert_read_errors(self._files, piece.number):
                    results.append(self._scan_piece(piece))
        except StokerError as error:
            return Outcome(results, error)
        return Outcome(results)

    def run_encoded(self, pieces: Sequence[Piece], weights: Ints) -> tuple[bytes, Exception | None]:
        """Like `run`, in a worker that has one core. Returns the results as a part's frame."""
        results: list[Result] = []
        threads = scan_threads(True) // 4 if self._files.originals.remote else 1
        with stopping_pool(threads, "stoker-scan") as pool:
            for outcome in pool.map(self.run, (pieces[task] for task in divide(weights))):
                results += outcome.results
                if outcome.error is not None:
                    break
        return parts.encode(results), outcome.error

    def _scan_piece(self, piece: Piece) -> Result:
        files, number = self._expanded, piece.number
        if files is None or not files.expanded[number]:
            return self._scan(self._files, piece)
        # The copy cannot be evicted while it is open.
        with self._reserved(files.copies.cautious_estimate(number)), files.open(number) as copy:
            measured = files.measure(number, copy, self._count)
            return self._scan(files, piece) | {_MEASURED + k: v for k, v in measured.items()}

    def adopt(self, piece: Piece, result: Result) -> Result:
        """Gives the files what a result has measured of them, and returns the rest of it."""
        if self._expanded is None or not self._expanded.expanded[piece.number]:
            return result
        measured = {k[len(_MEASURED) :]: v for k, v in result.items() if k.startswith(_MEASURED)}
        self._expanded.adopt(piece.number, **measured)
        return {k: v for k, v in result.items() if not k.startswith(_MEASURED)}

    @contextmanager
    def _reserved(self, size: int) -> Iterator[None]:
        with self._freed:
            while self._in_use and self._in_use + size > self._room:
                self._freed.wait(WAKE_SECONDS)
                check_stopped()
            self._in_use += size
        try:
            yield
        finally:
            with self._freed:
                self._in_use -= size
                self._freed.notify_all()
