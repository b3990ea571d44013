"""Divides the counting of all a dataset's tokens among machines."""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from stoker.columns import Ints
from stoker.dataset.ops.pack.documents import BAD, Documents
from stoker.storage.cache import progress
from stoker.storage.claims import Claims, State
from stoker.storage.cluster import Cluster
from stoker.storage.files import digest
from stoker.storage.part_folders import shared_folder
from stoker.storage.part_store import FOLDER
from stoker.storage.scan_tasks import divide

# A task has whole parts of about this many bytes, so that two tasks do not write the same page.
_TASK_BYTES = 16 << 20
# The same for a task that a process claims, which costs some requests and uses all its cores.
_CLAIMED_BYTES = 64 << 20
_ROWS_PER_STEP = 1 << 14


class Counts(Protocol):
    """The part of `counts.TokenCounts` that is used here."""

    documents: Documents
    settings: str

    @property
    def is_shared(self) -> bool: ...
    def lacks_any(self, rows: Ints) -> bool: ...
    def complete(self, rows: Ints, threads: int = 0) -> tuple[Any, Any]: ...
    def put(self, rows: Ints, counts: Any) -> None: ...
    def save_if_due(self) -> None: ...
    def save(self) -> None: ...


def count_on_cluster(counts: Counts, cluster: Cluster) -> Ints:
    """Counts and saves all the rows. Returns the numbers of documents, tokens and bad documents."""
    documents, totals = counts.documents, np.zeros(3, np.int64)
    tasks = _tasks(documents, min(documents.corpus.total_bytes // cluster.slots + 1, _TASK_BYTES))
    try:
        with progress("Counting tokens", len(documents), " rows") as bar:
            for task, found in zip(
                tasks, cluster.map(_count_in_worker, counts, tasks), strict=True
            ):
                totals += len(task), found[0].clip(0).sum(), (found[0] == BAD).sum()
                if not counts.is_shared:
                    counts.put(_rows(documents, task), found)
                    counts.save_if_due()
                bar.update(len(task))
    finally:
        counts.save()
    return totals


def count_with_others(counts: Counts, description: str) -> None:
    """Counts a share of the rows, while other machines may do the same, and waits for theirs."""
    documents = counts.documents
    files, tasks = documents.leaf.source.files, _tasks(documents, _CLAIMED_BYTES)
    if files is None or len(tasks) < 2:
        return
    job = digest(counts.settings.encode(), documents.fields.path_digest().encode())
    if (folder := shared_folder(files, f"{FOLDER}/tokens-{job}")) is None:
        return
    random.SystemRandom().shuffle(tasks)
    with Claims(folder) as claims, progress(description, len(documents), " rows") as bar:
        while tasks:
            busy = []
            for task in tasks:
                if counts.lacks_any(_rows(documents, task)):
                    if claims.claim(name := f"{task.start}.claim") is State.BUSY:
                        busy.append(task)
                        continue
                    _count(counts, task, 0)
                    claims.release(name)
                bar.update(len(task))
            for task in (tasks := busy)[:1]:
                with suppress(OSError):
                    claims.observe(folder.entries())
                claims.wait(f"{task.start}.claim")


def _tasks(documents: Documents, size: int) -> list[range]:
    """Divides the positions of the documents, in the order of their files."""
    starts = documents.corpus.starts.tolist()
    runs = divide(np.diff(documents.corpus.byte_ranges.starts), size)
    return [range(starts[run.start], starts[run.stop]) for run in runs]


def _rows(documents: Documents, task: range) -> Ints:
    order = documents.stored_order
    return np.arange(task.start, task.stop) if order is None else order[task.start : task.stop]


def _count(counts: Counts, task: range, threads: int) -> Any:
    rows = _rows(counts.documents, task)
    steps: Sequence[Ints] = np.split(rows, range(_ROWS_PER_STEP, len(rows), _ROWS_PER_STEP))
    try:
        return np.concatenate([counts.complete(step, threads)[0] for step in steps], axis=1)
    finally:
        counts.save()


def _count_in_worker(counts: Counts, task: range) -> Any:
    return _count(counts, task, 1)
