"""The cache of token counts, which says where a pack starts without tokenising what precedes it.

It holds two int32 numbers for each row of a source: the document's length and its last token, which
tells whether a separator follows. They are stored in pages. A page is a run of one shard's rows, is
named after that shard alone, and may have gaps. Its file holds the numbers, then their CRC-32.

Writers merge a page with its stored copies, and take no lock. A count that is lost in a race is
simply worked out again.
"""

from __future__ import annotations

import atexit
import json
import logging
import os
import re
import threading
import time
import uuid
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from stoker.columns import Ints, groups, offsets_of, runs
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.linked_reads import linked_version
from stoker.dataset.ops.pack.documents import BAD, Documents, Tokens
from stoker.dataset.ops.pack.shared_counts import count_on_cluster, count_with_others
from stoker.dataset.ops.pack.tokens import stale_lengths_error
from stoker.errors import StorageError
from stoker.formats.base import locate_rows
from stoker.runtime import INLINE, WAKE_SECONDS, check_stopped, stopping_pool, wait_interruptibly
from stoker.storage.cache import cache_root, convert_write_errors, progress, usable_cores
from stoker.storage.cluster import current_cluster
from stoker.storage.files import digest
from stoker.storage.signatures import hash_of

log = logging.getLogger("stoker")

VERSION = 1
# The length of a document that has not been counted.
UNKNOWN = -2
# A row for the lengths, and one for the last tokens.
Counts: TypeAlias = NDArray[np.int32]

_PAGE_ROWS = 1 << 16
_CACHED_PAGE_BYTES = 32 << 20
# A local shard is told from an earlier one of the same size and time by a hash of all its bytes if
# it is small, and otherwise of a sample.
_FULLY_HASHED_BYTES, _SAMPLED_BYTES = 1 << 20, 64 << 10
# New counts are saved after this many seconds, or later if saving would take over a fiftieth of the
# time, or sooner if they pass this number.
_SAVE_SECONDS, _SAVE_COST_RATIO, _MAX_UNSAVED_ROWS = 60, 50, 1 << 20
# A thread tokenises at most about this much at a time.
_TASK_TOKENS, _TASK_BYTES = 1 << 18, 1 << 20
_SCAN_ROWS = 1 << 14
_UPLOAD_THREADS = 16


class Counted(NamedTuple):
    """The counts of some consecutive rows."""

    rows: Ints
    lengths: Ints  # A bad row has length 0.
    last_tokens: Ints
    errors: dict[int, Exception]  # By index.


class TokenCounts:
    """The counts of one dataset's documents. It is thread-safe."""

    def __init__(self, documents: Documents, settings: str | None = None) -> None:
        self.documents, fields = documents, documents.fields
        parts = documents.part_starts
        page_counts = -(-np.diff(parts) // _PAGE_ROWS)
        offsets = runs(np.zeros_like(page_counts), page_counts) * _PAGE_ROWS
        self._page_starts = np.append(parts[:-1].repeat(page_counts) + offsets, parts[-1])
        # The counts of tables in memory, and of a user's code without a key, are never stored.
        self._stored = fields.cacheable and bool(documents.leaf.source.files)
        self._folder, self._index_store = cache_root() / "indexes", fields.index_store
        # Memory addresses differ between runs, so they are removed from the `repr`.
        self.settings = settings or re.sub(r" at 0x[0-9a-f]+", "", repr(documents.settings()))
        if self._stored and settings is None:
            self.settings += linked_version(fields.node, list(fields.names))
        self._lock, self._is_saving = threading.Lock(), False
        self._pages: dict[int, Counts] | LRUCache[int, Counts] = {}
        if self._stored:
            self._pages = LRUCache(_CACHED_PAGE_BYTES, lambda page: page.nbytes + 256)
        self._shard_keys: dict[int, str] = {}
        self._unsaved: list[tuple[Ints, Counts]] = []
        self._unsaved_rows, self._saved_at, self._save_seconds = 0, time.monotonic(), 0.0
        self._rows_seen = self._tokens_seen = 0
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCounts, (self.documents, self.settings)

    @property
    def is_shared(self) -> bool:
        """Whether other machines see the counts that are saved."""
        return self._stored and self._index_store is not None

    @classmethod
    def of(cls, fields: FieldSelection) -> TokenCounts | None:
        """Returns None unless the fields come from `tokenize`."""
        documents = Documents.of(fields)
        return None if documents is None else cls(documents)

    def estimate_rows(self, tokens: int) -> int:
        """Estimates how many documents hold this many tokens, with a separator after each."""
        return tokens * self._rows_seen // max(self._tokens_seen + self._rows_seen, 1)

    def rows_for(self, tokens: int) -> int:
        """Returns how many documents to read for this many tokens. It is cautious at first."""
        return min(self.estimate_rows(tokens), 2 * self._rows_seen) + 1

    def observe(self, lengths: NDArray[np.int32] | Ints) -> None:
        """Improves `rows_for` with the lengths of some documents."""
        self._rows_seen += len(lengths)
        self._tokens_seen += max(int(lengths.sum()), 0)

    def find(self, rows: Ints) -> Counts:
        """Returns the saved counts of these rows of the dataset."""
        numbers, places = locate_rows(self._page_starts, self.documents.source_rows(rows))
        if len(rows) and (numbers == numbers[0]).all():
            return self._take(int(numbers[0]), places)
        counts = np.empty((2, len(rows)), np.int32)
        for number, indices in groups(numbers):
            counts[:, indices] = self._take(number, places[indices])
        return counts

    def _take(self, number: int, places: Ints) -> Counts:
        page = self._page(number)
        with self._lock:  # Otherwise a row could have its length but not yet its last token.
            return page.take(places, axis=1)

    def _put(self, number: int, places: Ints, counts: Counts) -> None:
        page = self._page(number)
        with self._lock:
            page[:, places] = counts

    def lacks_any(self, rows: Ints) -> bool:
        """Whether some of these rows have no count, after reading their pages again."""
        numbers = locate_rows(self._page_starts, self.documents.source_rows(rows))[0]
        with self._lock:
            for number in np.unique(numbers).tolist():
                self._pages.pop(number, None)
        return bool((self.find(rows)[0] == UNKNOWN).any())

    def check(self, rows: Ints, lengths: Ints) -> None:
        """Raises if a saved count differs from the length that a row has now."""
        saved = self.find(rows)[0]
        if (changed := (saved != lengths) & (saved != UNKNOWN)).any():
            record = self.documents.fields.node.describe(int(rows[changed][0]))
            finding = (
                f"{record} does not have as many tokens as when it was counted. If the file was "
                "edited in place, touch it"
            )
            raise stale_lengths_error(finding, "pack")

    def add(self, rows: Ints, tokens: Tokens) -> None:
        """Takes note of the counts of tokenised rows, which `save` stores."""
        self.put(rows, np.array([tokens.lengths, tokens.last_tokens], np.int32))

    def put(self, rows: Ints, counts: Counts) -> None:
        with self._lock:
            self.observe(counts[0])
            self._unsaved.append((rows, counts))
            # Each entry takes about as much memory as 16 rows.
            self._unsaved_rows += len(rows) + 16
            _unsaved_counts[self] = None

    def save_if_due(self, interval: float = _SAVE_SECONDS) -> None:
        """Saves many new counts at once, and a few if it is cheap and `interval` has passed."""
        wait = max(interval, _SAVE_COST_RATIO * self._save_seconds)
        if self._unsaved_rows > _MAX_UNSAVED_ROWS or time.monotonic() > self._saved_at + wait:
            self.save()

    def complete(self, rows: Ints, threads: int = 0) -> tuple[Counts, dict[int, Exception]]:
        """Returns the counts of these rows, and tokenises those that lack one.

        That takes all cores by default. The errors, by index, are those of the tokenised rows.
        """
        counts, errors = self.find(rows), {}
        is_missing = counts[0] == UNKNOWN
        self.observe(counts[0, ~is_missing])
        if not len(missing := np.flatnonzero(is_missing)):
            return counts, {}

        def count(indices: Ints) -> None:
            check_stopped()
            tokens = self.documents.tokenize(rows[indices], INLINE)
            self.add(rows[indices], tokens)
            counts[:, indices] = tokens.lengths, tokens.last_tokens
            errors.update({int(indices[index]): error for index, error in tokens.errors.items()})

        threads, running = threads or usable_cores(), deque[Future[None]]()
        offsets, start = offsets_of(self.documents.estimate_bytes(rows[missing])), 0
        with stopping_pool(threads, "stoker-count") as pool:
            while start < len(missing) or running:
                if start < len(missing) and len(running) < 2 * threads:
                    size = min(self.rows_for(_TASK_TOKENS), len(missing) // threads + 1)
                    stop = min(
                        start + size, int(offsets.searchsorted(offsets[start] + _TASK_BYTES))
                    )
                    running.append(pool.submit(count, missing[start:stop]))
                    start = stop
                else:
                    check_stopped()
                    wait_interruptibly(running.popleft()).result()
        # The next pass over a small corpus may need these counts before they are saved.
        numbers, places = locate_rows(self._page_starts, self.documents.source_rows(rows))
        for number, indices in groups(numbers):
            self._put(number, places[indices], counts[:, indices])
        return counts, errors

    def totals(self) -> Ints:
        """Counts all the rows, and returns the numbers of documents, tokens and bad documents."""
        if cluster := current_cluster():
            return count_on_cluster(self, cluster)
        chunks = self.scan("Counting tokens")
        return np.sum([(len(c.rows), c.lengths.sum(), len(c.errors)) for c in chunks], axis=0)

    def scan(
        self, description: str = "Counting tokens (`stoker index` can do this ahead)"
    ) -> Iterator[Counted]:
        """Yields the counts of all the rows in order, and saves those that were missing."""
        documents, total = self.documents, len(self.documents)
        if cluster := current_cluster():
            count_on_cluster(self, cluster)
        elif self.is_shared:
            count_with_others(self, description)
        if self.is_shared:
            with self._lock:
                self._pages.clear()  # Other processes may have filled their gaps.
        # If a `select` has scattered the rows, they are counted in the order of their files first.
        orders = [None] if documents.stored_order is None else [documents.stored_order, None]
        try:
            with progress(description, total, " rows") as bar:
                for order in orders:
                    start = 0
                    while start < total:
                        stop = min(start + min(self.rows_for(64 * _TASK_TOKENS), _SCAN_ROWS), total)
                        rows = np.arange(start, stop) if order is None else order[start:stop]
                        counts, errors = self.complete(rows)
                        self.save_if_due()
                        bar.update(len(rows) * (order is orders[0]))
                        start = stop
                        if order is None:
                            yield self._with_errors(rows, counts, errors)
                    self.save()
        finally:
            self.save()

    def _with_errors(self, rows: Ints, counts: Counts, errors: dict[int, Exception]) -> Counted:
        """Reads again the rows that are known to be bad, because their errors are not stored."""
        lengths, last_tokens = counts.astype(np.int64)
        known_bad = np.setdiff1d(np.flatnonzero(lengths == BAD), list(errors))
        if len(known_bad):
            tokens = self.documents.tokenize(rows[known_bad], INLINE)
            errors |= {int(known_bad[index]): error for index, error in tokens.errors.items()}
            lengths[known_bad], last_tokens[known_bad] = tokens.lengths, tokens.last_tokens
            self.add(rows[known_bad], tokens)
        return Counted(rows, np.maximum(lengths, 0), last_tokens, errors)

    def save(self) -> None:
        """Stores the new counts in the cache and the `index_dir`. A failure is only logged.

        It does nothing if a lock is not free, because the garbage collector can end a loop, and so
        call this, on a thread that holds one.
        """
        if not self._lock.acquire(timeout=WAKE_SECONDS):
            return
        try:
            if self._is_saving or not self._unsaved:
                return
            unsaved, self._unsaved, self._unsaved_rows = self._unsaved, [], 0
            self._is_saving, start = True, time.monotonic()
            _unsaved_counts.pop(self, None)
        finally:
            self._lock.release()
        try:
            rows, counts = (np.concatenate(arrays, -1) for arrays in zip(*unsaved, strict=True))
            self._save_rows(self.documents.source_rows(rows), counts)
        finally:
            self._saved_at, self._is_saving = time.monotonic(), False
            self._save_seconds = self._saved_at - start

    def _save_rows(self, source_rows: Ints, counts: Counts) -> None:
        numbers, places = locate_rows(self._page_starts, source_rows)

        def save_page(group: tuple[int, Ints]) -> None:
            self._save_page(group[0], places[group[1]], counts[:, group[1]])

        try:
            # No thread can be started once the main thread has ended.
            if self._stored and self._index_store and threading.main_thread().is_alive():
                with stopping_pool(_UPLOAD_THREADS, "stoker-counts") as pool:
                    list(pool.map(save_page, groups(numbers)))
            else:
                list(map(save_page, groups(numbers)))
        except (StorageError, OSError) as error:
            if not self._has_warned:
                log.warning("Token counts are not saved, so resuming will be slower. %s", error)
            self._has_warned = True

    def _save_page(self, number: int, places: Ints, counts: Counts) -> None:
        if not self._stored:
            self._put(number, places, counts)
            return
        path = self._path(number)
        local, shared = self._read_local(path, number), self._read_shared(path.name, number)
        page = _merged(local, shared)
        page[:, places] = counts
        with self._lock:
            self._pages[number] = page
        is_new = self._index_store is not None and not np.array_equal(page, shared)
        if is_new or not (np.array_equal(page, local) or np.array_equal(page, shared)):
            _write(path, page)
        if is_new and self._index_store is not None:
            self._index_store.publish(path.name, path, overwrite=True)

    def _page(self, number: int) -> Counts:
        with self._lock:
            if not self._stored and number not in self._pages:
                self._pages[number] = self._parse(b"", number)
            page = self._pages.get(number)
        if page is None:
            page = self._read_local(path := self._path(number), number)
            if self._index_store is not None and (page[0] == UNKNOWN).any():
                page = _merged(page, self._read_shared(path.name, number))
            with self._lock:
                self._pages[number] = page
        return page

    def _read_local(self, path: Path, number: int) -> Counts:
        with suppress(OSError):
            return self._parse(path.read_bytes(), number)
        return self._parse(b"", number)

    def _read_shared(self, name: str, number: int) -> Counts:
        # Another machine may replace the page while it is read.
        with suppress(StorageError, OSError):
            location = None if self._index_store is None else self._index_store.find(name)
            if isinstance(location, Path):
                return self._parse(location.read_bytes(), number)
            if location is not None:
                first = np.zeros(1, np.int64)
                data = location.store.peek(location, first, first, location.sizes)
                return self._parse(data.tobytes(), number)
        return self._parse(b"", number)

    def _parse(self, data: bytes, number: int) -> Counts:
        """Returns the page in a file's bytes. If they are damaged, every count is unknown."""
        size = int(self._page_starts[number + 1] - self._page_starts[number])
        if len(data) == 8 * size + 4 and _checksum(memoryview(data)[:-4]) == data[-4:]:
            return np.frombuffer(data, "<i4", 2 * size).reshape(2, size).copy()
        return np.full((2, size), UNKNOWN, np.int32)

    def _path(self, number: int) -> Path:
        start, stop = self._page_starts[number : number + 2].tolist()
        shard, first_row = -1, 0
        if (shards := self.documents.shard_starts) is not None:
            shard = int(shards.searchsorted(start, "right")) - 1
            first_row = int(shards[shard])
        if shard not in self._shard_keys:
            self._shard_keys[shard] = self._shard_key(shard)
        name = f"tokens-v{VERSION}-{self._shard_keys[shard]}-{start - first_row}-{stop - first_row}"
        return self._folder / name

    def _shard_key(self, shard: int) -> str:
        """Hashes the settings and a shard, or all the files if their rows are not known."""
        files, shards = self.documents.leaf.source.files, self.documents.shard_starts
        assert files is not None
        if shards is None:
            facts = [files.path_digest(), files.version_digest(), self.documents.leaf.identity()]
        else:
            label, size = files.label(shard), int(files.sizes[shard])
            limit = _FULLY_HASHED_BYTES if size <= _FULLY_HASHED_BYTES else _SAMPLED_BYTES
            content = hash_of(label, limit) if os.path.isabs(label) else 0
            rows = int(shards[shard + 1] - shards[shard])
            facts = [label, size, int(files.stamps[shard]), content, rows]
        return digest(json.dumps([self.settings, facts]).encode())


def _merged(first: Counts, second: Counts) -> Counts:
    return np.where(first[0] == UNKNOWN, second, first)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _write(path: Path, page: Counts) -> None:
    data, temporary = page.astype("<i4").tobytes(), Path(f"{path}.{uuid.uuid4().hex}.partial")
    with convert_write_errors(path):
        try:
            temporary.write_bytes(data + _checksum(data))
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


# The caches with counts that are not saved yet, as an ordered set.
_unsaved_counts: dict[TokenCounts, None] = {}
os.register_at_fork(after_in_child=_unsaved_counts.clear)


@atexit.register
def save_token_counts(only_if_cheap: bool = False) -> None:
    """Saves the new counts of every dataset in this process."""
    for counts in list(_unsaved_counts):
        if only_if_cheap:
            counts.save_if_due(0)
        else:
            counts.save()
