"""The pass over a dataset's files that builds its index.

A format gives a function that scans one piece, and puts the results together in order. This module
decides where each result comes from: a stored part, this process's threads, another process that
opens the same files, or a cluster. The pieces depend on the files alone, so the source of a result
makes no difference.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from stoker.runtime import stopping_pool
from stoker.storage import part_store, parts
from stoker.storage.cache import progress
from stoker.storage.claims import State
from stoker.storage.cluster import current_cluster
from stoker.storage.expanded import scan_threads
from stoker.storage.files import Files, digest
from stoker.storage.index_file import HelpEnded, HelperWriter, IndexWriter
from stoker.storage.parallel import result_of
from stoker.storage.part_store import PartStore, Stored
from stoker.storage.parts import Piece as Piece
from stoker.storage.parts import Result as Result
from stoker.storage.scan_tasks import Outcome, Scan, Scanner, divide, stored_bytes, weights_of

# A scan that weighs less than this is quicker to repeat than to store or to share.
MIN_STORED_WEIGHT = 32 << 20
# A scan is divided into this many parts, within the limits for a part's weight.
_PARTS, _MIN_PART_WEIGHT, _MAX_PART_WEIGHT = 256, 64 << 20, 1 << 30


def is_worth_sharing(files: Files) -> bool:
    weights = weights_of(files, np.arange(len(files)), files.originals.sizes)
    return int(weights.sum()) >= MIN_STORED_WEIGHT


def scan_shards(
    files: Files,
    writer: IndexWriter,
    scan: Callable[..., Result],
    *arguments: Any,
    only_metadata: bool = False,
) -> Iterator[Result]:
    """Yields `scan(files, number, *arguments)` for each file, in order.

    `scan` is a function of a module, and the `repr` of the arguments must tell them apart. See
    `scan_pieces` for the rest.
    """
    pieces = [*map(Piece, range(len(files)))]
    whole = partial(_scan_whole, scan, arguments)
    return scan_pieces(files, writer, whole, (scan.__name__, arguments), pieces, only_metadata)


def _scan_whole(
    scan: Callable[..., Result], arguments: tuple[Any, ...], files: Files, piece: Piece
) -> Result:
    return scan(files, piece.number, *arguments)


def scan_pieces(
    files: Files,
    writer: IndexWriter,
    scan: Scan,
    settings: Any,
    pieces: Sequence[Piece],
    only_metadata: bool = False,
    is_last: bool = True,
) -> Iterator[Result]:
    """Yields `scan(files, piece)` for each piece, in order. The first failure is raised in turn.

    The `repr` of `settings` stands for whatever the results depend on besides the pieces. Results
    are reused only by indexes of the writer's kind and version. `only_metadata` says that a scan
    reads little of a file, and does not expand it. A process that helps with another one's index
    leaves the build at the scan that `is_last`.
    """
    name = f"{writer.kind}-{parts.VERSION}-{digest(ascii(settings).encode())}"
    job = writer.cleanup.enter_context(closing(_Job(files, name, scan, pieces, only_metadata)))
    if isinstance(writer, HelperWriter):
        job.help(writer.is_finished)
        if is_last or writer.is_finished():
            raise HelpEnded
    return writer.cleanup.enter_context(closing(job.results()))


@dataclass
class _Group:
    """Consecutive pieces. Those that have no stored result become one new part."""

    pieces: range
    missing: Sequence[int]
    tasks: list[slice] = field(default_factory=list)  # They divide `missing`.
    name: str = ""  # That of the new part.


class _Job:
    """One scan. A worker thread runs a task, and a manager thread sees to one part."""

    def __init__(
        self, files: Files, name: str, scan: Scan, pieces: Sequence[Piece], only_metadata: bool
    ) -> None:
        self._scanner, self._pieces = Scanner(files, scan, not only_metadata, len(files)), pieces
        self._sizes = stored_bytes(files, pieces)
        numbers = np.fromiter((piece.number for piece in pieces), np.int64, len(pieces))
        self._weights = weights_of(files, numbers, self._sizes, only_metadata)
        total = int(self._weights.sum())
        part_weight = min(max(total // _PARTS, _MIN_PART_WEIGHT), _MAX_PART_WEIGHT)
        spans = (range(len(pieces))[run] for run in divide(self._weights, part_weight))
        self._groups = [_Group(span, span) for span in spans]
        self._places: dict[int, tuple[Stored, int]] = {}
        self._store = PartStore(files, name) if total >= MIN_STORED_WEIGHT else None
        self._cluster = current_cluster() if self._store else None
        self._threads = scan_threads(files.originals.remote)
        self._stack = ExitStack()
        if self._store:
            self._find_stored(files, self._store)
            self._stack.enter_context(self._store.claims)
        for group in self._groups:
            group.tasks = divide(self._weights[group.missing])

    def close(self) -> None:
        self._stack.close()

    def _find_stored(self, files: Files, store: PartStore) -> None:
        paths = [files.prefix + name for name in files.names]
        self._keys = keys = parts.keys_of(files, paths, self._pieces)

        def name_of(chosen: Sequence[int]) -> str:
            chosen_paths = [paths[self._pieces[i].number] for i in chosen]
            return parts.name_of(chosen_paths, [keys[i] for i in chosen])

        for group in self._groups:
            group.name = name_of(group.pieces)
        wanted = {
            group.name: keys[group.pieces.start : group.pieces.stop] for group in self._groups
        }
        if found := store.locate(paths, {**wanted}):
            self._places = {i: found[key] for i, key in enumerate(keys) if key in found}
            for group in self._groups:
                group.missing = [i for i in group.pieces if i not in self._places]
                group.name = name_of(group.missing) if group.missing else ""

    def help(self, is_finished: Callable[[], bool]) -> None:
        """Makes the parts that no other process has claimed, until one fails."""
        if (store := self._store) is None or self._cluster:
            return
        # In a random order, two processes seldom reach for the same part at once.
        groups = [group for group in self._groups if group.missing]
        random.SystemRandom().shuffle(groups)
        failures: list[bool] = []

        def manage(group: _Group) -> None:
            if failures or group.name in store.listing() or is_finished():
                return
            if store.claims.claim(group.name) is State.MINE:
                failures.extend([True] * (not self._save(group, self._submit(group, workers))))

        tasks_in_part = sum(len(group.tasks) for group in groups) // max(len(groups), 1)
        with (
            progress("Indexing", len(groups), " parts") as bar,
            stopping_pool(self._threads // max(tasks_in_part, 1) + 1, "stoker-parts") as managers,
            stopping_pool(self._threads, "stoker-scan") as workers,
        ):
            for future in [managers.submit(manage, group) for group in groups]:
                result_of(future)
                bar.update()
        if failures:
            raise HelpEnded  # The process that builds the index reports the first error.

    def results(self) -> Generator[Result]:
        with progress("Indexing", int(self._sizes.sum())) as bar:
            for i, result in enumerate(self._stack.enter_context(closing(self._each_result()))):
                yield self._scanner.adopt(self._pieces[i], result)
                bar.update(int(self._sizes[i]))
        self.close()

    def _each_result(self) -> Generator[Result]:
        if self._store is None and sum(len(group.tasks) for group in self._groups) <= 1:
            yield from _unpack(self._scanner.run(self._pieces))
            return
        slots = self._cluster.slots if self._cluster else self._threads
        last_use = {part: i for i, (part, _) in self._places.items()}
        loads: dict[Stored, Future[list[Result] | None]] = {}
        window: deque[tuple[_Group, Future[list[Future[Outcome]]]]] = deque()
        managed, upcoming, load = [], deque(self._groups), 0

        def size_of(group: _Group) -> int:
            return 1 if self._cluster else max(len(group.tasks), 1)

        with (
            stopping_pool(2 * slots + 4, "stoker-parts") as managers,
            stopping_pool(self._threads, "stoker-scan") as workers,
        ):
            while upcoming or window:
                while upcoming and (not window or load - size_of(window[0][0]) < 2 * slots):
                    window.append((group := upcoming.popleft(), started := Future[Any]()))
                    load += size_of(group)
                    stored = (self._places[i][0] for i in group.pieces if i in self._places)
                    for part in {*stored} - loads.keys():
                        loads[part] = managers.submit(part_store.load, part)
                    if group.missing:
                        managed.append(managers.submit(self._manage, group, started, workers))
                group, started = window.popleft()
                load -= size_of(group)
                new = _new_results(started)
                for i in group.pieces:
                    if i not in self._places:
                        yield next(new)
                        continue
                    part, position = self._places[i]
                    results = result_of(loads.pop(part) if last_use[part] == i else loads[part])
                    if results is None:
                        yield from _unpack(self._scanner.run([self._pieces[i]]))
                    else:
                        yield results[position]
            for future in managed:
                result_of(future)

    def _manage(
        self, group: _Group, started: Future[list[Future[Outcome]]], workers: ThreadPoolExecutor
    ) -> None:
        """Gives `started` the outcomes of a group's missing pieces, and stores the new ones."""
        try:
            outcome = self._from_cluster(group) if self._cluster else self._from_others(group)
            futures = self._submit(group, workers) if outcome is None else [Future()]
            if outcome is not None:
                futures[0].set_result(outcome)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(futures)
        if outcome is None:
            self._save(group, futures)

    def _from_others(self, group: _Group) -> Outcome | None:
        """Waits for the process that has claimed a part. Returns None if this one must make it."""
        if (store := self._store) is None:
            return None
        while (state := store.claims.claim(group.name)) is State.BUSY:
            store.listing()  # This starts to time all the claims.
            store.claims.wait(group.name)
        results = store.load_new(group.name) if state is State.DONE else None
        return None if results is None else Outcome(results)

    def _from_cluster(self, group: _Group) -> Outcome:
        assert self._cluster and self._store
        scanner, pieces = self._scanner.only([self._pieces[i] for i in group.missing])
        frame, error = self._cluster.call(scanner.run_encoded, pieces, self._weights[group.missing])
        if error is None:
            self._store.save(group.name, [self._keys[i] for i in group.missing], frame)
        return Outcome(parts.decode(frame) or [], error)

    def _submit(self, group: _Group, workers: ThreadPoolExecutor) -> list[Future[Outcome]]:
        pieces = [self._pieces[i] for i in group.missing]
        return [workers.submit(self._scanner.run, pieces[task]) for task in group.tasks]

    def _save(self, group: _Group, futures: Sequence[Future[Outcome]]) -> bool:
        """Waits for a group's tasks, and stores their part. Returns false if one has failed."""
        outcomes = [future.result() for future in futures]
        if any(outcome.error for outcome in outcomes):
            return False
        if self._store:
            frame = parts.encode(chain.from_iterable(outcome.results for outcome in outcomes))
            self._store.save(group.name, [self._keys[i] for i in group.missing], frame)
        return True


def _new_results(started: Future[list[Future[Outcome]]]) -> Iterator[Result]:
    for future in result_of(started):
        yield from _unpack(result_of(future))


def _unpack(outcome: Outcome) -> Iterator[Result]:
    yield from outcome.results
    if outcome.error is not None:
        raise outcome.error
