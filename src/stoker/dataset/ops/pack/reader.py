"""Cuts packs from endless streams of documents, which it tokenises a few at a time.

A stream is its documents' tokens and separators, one after another. To reach a token, the reader
starts from the nearest place that it knows, skips the documents whose counts are cached, and
tokenises from there. What it keeps in memory affects only the time that this takes.

A bad document has no tokens, so it shifts nothing. It makes the pack in which it would start bad.
"""

from __future__ import annotations

import logging
from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of, runs
from stoker.dataset.ops.pack.counts import UNKNOWN, TokenCounts
from stoker.dataset.ops.pack.documents import BAD, Documents, Tokens
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.pool import POOL
from stoker.dataset.ops.pack.recount_progress import RECOUNT
from stoker.dataset.ops.pack.stream_state import Chunk, Mark, Stream, Text
from stoker.dataset.request import Shuffle
from stoker.errors import DataError
from stoker.formats.base import ListViews
from stoker.order.streams import Corpus, DocumentOrder, locate_packs
from stoker.runtime import INLINE, WAKE_SECONDS, Runtime, check_stopped

log = logging.getLogger("stoker")

# A thread takes streams until it needs this many tokens from them, and leaves the rest to others.
_BATCH_TOKENS = 1 << 18
# A stream is tokenised ahead by a fraction of what it has given, so that a short run wastes little.
_AHEAD_DIVISOR, _MAX_AHEAD_TOKENS = 16, 1 << 15
# Documents further than this from the wanted pack are only counted, on all cores.
_RECOUNT_TOKENS = 1 << 19
# Wanted packs that are at most this many packs apart are tokenised in one call.
_MAX_HOLE_PACKS = 8
_MAX_SKIP_ROWS = 1 << 16
_MAX_WARNINGS = 20
# A stream is given up after this many passes over its share of the documents without a token.
_MAX_EMPTY_PASSES = 16


@dataclass(eq=False, slots=True)
class _Job:
    """The packs that a request wants from one stream."""

    stream: Stream
    packs: list[tuple[int, int]]  # Each one's number and index in the request, last pack first.
    filled: int = 0  # The tokens that have been found for the next pack.
    # The chunk that was tokenised last, which is held here so that it cannot be evicted unused.
    newest: tuple[Chunk, Text] | None = None
    empty_rows: int = 0  # The number of consecutive documents that have given no token.

    def chunk_at(self, offset: int) -> tuple[Chunk, Text] | None:
        if self.newest and self.newest[0].start <= offset < self.newest[0].stop:
            return self.newest
        for chunk in reversed(self.stream.chunks):
            if chunk.start <= offset < chunk.stop and (text := chunk.value) is not None:
                return chunk, text
        return None


@dataclass(eq=False, slots=True)
class _Found:
    """What has been found for a request."""

    texts: list[Text] = field(default_factory=list)
    # Four numbers for each run of tokens that goes from one chunk into one pack: the pack's index
    # in the request, the chunk's in `texts`, and where the run starts and stops in the chunk.
    runs: list[int] = field(default_factory=list)
    bad_rows: dict[int, int] = field(default_factory=dict)  # By the pack's index.
    uses: list[tuple[Chunk, int]] = field(default_factory=list)  # For `TokenPool.use`.


class StreamReader:
    """Reads the packs of one dataset, under any shuffle. It is thread-safe."""

    def __init__(self, documents: Documents, options: PackOptions) -> None:
        self._documents, self._options = documents, options
        self.counts = TokenCounts(documents)
        self._length, self._stride = options.length, options.length - options.overlap
        self._end_token = options.end_token
        self._streams: dict[tuple[int | None, int, int], Stream] = {}
        self._whole = Corpus.whole(len(documents))
        self._warnings = 0

    def _jobs(self, packs: Ints, shuffle: Shuffle | None) -> list[_Job]:
        """Divides the packs of a request among their streams."""
        key, lanes = (shuffle.key, shuffle.lanes) if shuffle else (None, 0)
        corpus = self._documents.corpus if lanes else self._whole
        streams = corpus.stream_count(lanes or 1)
        located = (array.tolist() for array in locate_packs(packs, lanes or 1, streams))
        wanted: dict[int, list[tuple[int, int]]] = {}
        for index, (number, pack) in enumerate(zip(*located, strict=True)):
            wanted.setdefault(number, []).append((pack, index))
        jobs = []
        for number, stream_packs in wanted.items():
            if (stream := self._streams.get((key, lanes, number))) is None:
                order = DocumentOrder(corpus, key, lanes or 1, number)
                passes = _MAX_EMPTY_PASSES if streams > 1 else 2
                limit = passes * max(order.pass_length, min(len(corpus), 64))
                stream = Stream(order, self._documents.stored_order if lanes else None, limit)
                stream = self._streams.setdefault((key, lanes, number), stream)
            jobs.append(_Job(stream, sorted(stream_packs, reverse=True)))
        return jobs

    def read(
        self, packs: Ints, slots: Ints, shuffle: Shuffle | None, runtime: Runtime, use: bool = True
    ) -> tuple[list[ListViews], Layout, dict[int, int]]:
        """Returns each field's tokens, the good packs' layout, and each bad pack's row by slot.

        With `use`, tokens that have gone into a pack are not kept for another request.
        """
        jobs, found = self._jobs(packs, shuffle), _Found()
        while jobs:
            with self._some_locked(jobs) as held:
                while held := [job for job in held if not self._collect(job, found)]:
                    check_stopped()
                    self._tokenize(held, runtime)
        if use:
            POOL.use(found.uses)
        self.counts.save_if_due()
        bad_rows = {int(slots[index]): row for index, row in found.bad_rows.items()}
        return *self._lay_out(found, slots), bad_rows

    @contextmanager
    def _some_locked(self, jobs: list[_Job]) -> Iterator[list[_Job]]:
        """Removes some jobs from the list, and holds the locks of their streams.

        Threads that want the same streams each take those that are free, so they work in parallel.
        """
        held: list[_Job] = []
        try:
            tokens, left = 0, []
            for job in jobs:
                if tokens < _BATCH_TOKENS and job.stream.lock.acquire(blocking=False):
                    held.append(job)
                    tokens += len(job.packs) * self._length
                else:
                    left.append(job)
            if not held:
                check_stopped()
                if left[-1].stream.lock.acquire(timeout=WAKE_SECONDS):
                    held.append(left.pop())
            jobs[:] = left
            yield held
        finally:
            for job in held:
                job.stream.lock.release()

    def _collect(self, job: _Job, found: _Found) -> bool:
        """Finds the job's tokens in the stream's chunks, and returns whether all of them were."""
        stream, packs, length, stride = job.stream, job.packs, self._length, self._stride
        start = stop = 0  # The offsets of the chunk that is being read.
        while packs:
            number, index = packs[-1]
            if number in stream.bad_rows:
                found.bad_rows[index] = stream.bad_rows[number]
            elif job.filled < length:
                offset = number * stride + job.filled
                if not start <= offset < stop:
                    if (located := job.chunk_at(offset)) is None:
                        return False
                    chunk, start, stop = located[0], located[0].start, located[0].stop
                    found.texts.append(located[1])
                size = min(length - job.filled, stop - offset)
                found.runs += index, len(found.texts) - 1, offset - start, offset - start + size
                # A pack shares at most one token with each of its neighbours.
                edges = (job.filled == 0) + (job.filled + size == length)
                found.uses.append((chunk, 2 * size - edges * (length - stride)))
                job.filled += size
                if job.filled < length:
                    continue
            stream.tokens_given += stride
            job.filled = 0
            packs.pop()
        return True

    def _tokenize(self, jobs: list[_Job], runtime: Runtime) -> None:
        """Adds a chunk to each job's stream, with one call to the tokenizer."""
        marks, skipped = self._seek(jobs)
        ahead = min(POOL.fair_bytes() // 16, _MAX_AHEAD_TOKENS)
        wanted = [
            self._rows_to_tokenize(job, mark, 0 if has_skipped else ahead)
            for job, mark, has_skipped in zip(jobs, marks, skipped, strict=True)
        ]
        rows, bounds = np.concatenate(wanted), offsets_of([len(part) for part in wanted]).tolist()
        tokens = self._documents.tokenize(rows, runtime)
        self.counts.add(rows, tokens)
        self._warn_of_bad_rows(tokens)
        sizes = self._sizes(tokens.lengths, tokens.last_tokens)
        table, offsets = np.array([rows, tokens.starts, tokens.lengths, sizes]), offsets_of(sizes)
        has_empty_rows, chunks = not sizes.all(), []
        for index, (job, mark) in enumerate(zip(jobs, marks, strict=True)):
            first, stop = bounds[index : index + 2]
            part, size = table[:, first:stop], int(offsets[stop] - offsets[first])
            if skipped[index]:
                self.counts.check(part[0], part[2])
            if has_empty_rows:
                starts = offsets[first:stop] - offsets[first] + mark.offset
                self._note_bad_rows(job.stream, part[0], part[2], starts)
                self._check_progress(job, part[0], size)
                part = part[:, part[3] > 0]
            if size:
                job.empty_rows = 0
                chunks.append(self._add_chunk(job, mark, size, part, tokens))
            job.stream.add_mark(Mark(mark.offset + size, mark.number + stop - first))
            job.stream.observe(stop - first, size)
        POOL.add(chunks)

    def _add_chunk(self, job: _Job, mark: Mark, size: int, table: Ints, tokens: Tokens) -> Chunk:
        # The tokens are copied, so that one stream does not keep those of the others in memory.
        table, start, stop = table.copy(), int(table[1, 0]), int(table[1, -1] + table[2, -1])
        table[1] -= start
        text = Text(table, [array[start:stop].copy().view(np.uint8) for array in tokens.fields])
        nbytes = table.nbytes + len(text.fields) * text.fields[0].nbytes + 1024
        chunk = Chunk(text, 2 * size, nbytes, mark.offset, mark.offset + size, mark.number)
        stream, job.newest = job.stream, (chunk, text)
        stream.chunks = [other for other in stream.chunks if other.value is not None]
        insort(stream.chunks, chunk, key=attrgetter("start"))
        return chunk

    def _sizes(self, lengths: Any, last_tokens: Any) -> Ints:
        """Returns the tokens that each document adds to its stream, including a separator."""
        sizes = np.maximum(lengths, 0, dtype=np.int64)
        if self._end_token is not None:
            sizes += (lengths > 0) & (last_tokens != self._end_token)
        return sizes

    def _next_offset(self, job: _Job) -> int:
        return job.packs[-1][0] * self._stride + job.filled

    def _rows_to_tokenize(self, job: _Job, mark: Mark, max_ahead: int) -> Ints:
        """Returns the rows from a mark that will probably fill the job's next packs."""
        stream, last = job.stream, job.packs[-1][0]
        for number, _ in reversed(job.packs):
            if number - last > _MAX_HOLE_PACKS:
                break
            last = number
        tokens = min(last * self._stride + self._length - mark.offset, _RECOUNT_TOKENS)
        count = stream.rows_for(tokens + min(stream.tokens_given // _AHEAD_DIVISOR, max_ahead))
        for chunk in stream.chunks:
            if chunk.first_number > mark.number and chunk.value is not None:
                count = min(count, chunk.first_number - mark.number)
                break
        return stream.rows(stream.order.documents(mark.number, min(count, stream.max_empty_rows)))

    def _seek(self, jobs: list[_Job]) -> tuple[list[Mark], list[bool]]:
        """Returns a mark shortly before each job's next token, and whether counts led to it."""
        targets = [self._next_offset(job) for job in jobs]
        starts = [job.stream.mark_before(t) for job, t in zip(jobs, targets, strict=True)]
        marks = list(starts)
        for index, (job, target) in enumerate(zip(jobs, targets, strict=True)):
            if target - starts[index].offset > self._length:
                marks[index] = self._skip(job, starts[index], target, recount=False)
        gaps = [target - mark.offset for mark, target in zip(marks, targets, strict=True)]
        if far := [index for index, gap in enumerate(gaps) if gap > _RECOUNT_TOKENS]:
            with RECOUNT.showing(sum(gaps[index] for index in far)):
                for index in far:
                    marks[index] = self._skip(jobs[index], marks[index], targets[index], True)
        for job, mark, start in zip(jobs, marks, starts, strict=True):
            if mark != start:
                job.stream.add_mark(mark)
        return marks, [mark != start for mark, start in zip(marks, starts, strict=True)]

    def _skip(self, job: _Job, mark: Mark, target: int, recount: bool) -> Mark:
        """Moves a mark towards the target, past documents with cached counts.

        With `recount`, it also counts documents, until the target is near.
        """
        stream, counts, pass_rows = job.stream, self.counts, len(self._documents)
        jumped_to = -1
        while True:
            check_stopped()
            if stream.order.is_only_stream and mark.offset and not mark.number % pass_rows:
                # Every pass has the same tokens. A jump does not see the bad documents just before
                # its end, so it is always followed by some counted tokens.
                pass_tokens = mark.offset // (mark.number // pass_rows)
                if (passes := (target - mark.offset) // pass_tokens - 1) > 0:
                    jumped_to = mark.offset + passes * pass_tokens
                    mark = Mark(jumped_to, mark.number + passes * pass_rows)
            gap = target - mark.offset
            if mark.offset == jumped_to or (recount and gap > _RECOUNT_TOKENS // 2):
                limit = min(counts.rows_for(min(gap // 2, 16 * _RECOUNT_TOKENS)), _MAX_SKIP_ROWS)
                rows = stream.rows(stream.order.within_part(mark.number, limit))
                lengths, last_tokens = counts.complete(rows)[0]
                counts.save_if_due()
            else:
                limit = min(2 * counts.rows_for(gap) + 256, _MAX_SKIP_ROWS)
                rows = stream.rows(stream.order.within_part(mark.number, limit))
                lengths, last_tokens = counts.find(rows)
            is_unknown = lengths == UNKNOWN
            known = int(is_unknown.argmax()) if is_unknown.any() else len(rows)
            if not known:
                return mark
            counts.observe(lengths[:known])
            offsets = mark.offset + offsets_of(self._sizes(lengths[:known], last_tokens[:known]))
            count = int(offsets.searchsorted(target, "right")) - 1
            # Earlier bad documents are seen again by whichever request needs their packs.
            near = slice(int(offsets.searchsorted(offsets[count])), count)
            self._note_bad_rows(stream, rows[near], lengths[near], offsets[near])
            advance = int(offsets[count]) - mark.offset
            mark = Mark(mark.offset + advance, mark.number + count)
            if recount:
                RECOUNT.advance(advance)
            if count < len(rows):
                return mark
            self._check_progress(job, rows, advance)

    def _note_bad_rows(self, stream: Stream, rows: Ints, lengths: Any, offsets: Ints) -> None:
        if self._options.on_error == "raise" and (is_bad := lengths == BAD).any():
            packs, firsts = np.unique(offsets[is_bad] // self._stride, return_index=True)
            for number, row in zip(packs.tolist(), rows[is_bad][firsts].tolist(), strict=True):
                stream.bad_rows.setdefault(number, row)

    def _warn_of_bad_rows(self, tokens: Tokens) -> None:
        for error in tokens.errors.values() if self._options.on_error == "skip" else ():
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS:
                log.warning("Left a bad document out of the packs: %s", error)
            elif self._warnings.bit_count() == 1:
                log.warning("Left out %d bad documents so far. The last: %s", self._warnings, error)

    def _check_progress(self, job: _Job, rows: Ints, tokens: int) -> None:
        """Raises if a stream's documents give no tokens, because it would never fill a pack."""
        job.empty_rows = 0 if tokens else job.empty_rows + len(rows)
        if job.empty_rows >= job.stream.max_empty_rows:
            record = self._documents.fields.node.describe(int(rows[0]))
            reason = self._documents.tokenize(rows[:1], INLINE).errors.get(0, f"{record} is empty.")
            raise DataError(
                f"There is nothing to pack: {job.empty_rows:,} documents in a row gave no token. "
                f"For example, {reason}"
            )

    def _lay_out(self, found: _Found, slots: Ints) -> tuple[list[ListViews], Layout]:
        """Divides runs of tokens into the pieces that come from each document."""
        texts, token_runs = found.texts, np.array(found.runs, np.int64).reshape(-1, 4)
        if found.bad_rows:
            token_runs = token_runs[~np.isin(token_runs[:, 0], list(found.bad_rows))]
        indices, which, starts, stops = token_runs[token_runs[:, 0].argsort(kind="stable")].T
        # The chunks' documents are laid end to end, so that one search serves all the runs.
        table = np.concatenate([np.empty((4, 0), np.int64), *(t.table for t in texts)], axis=1)
        offsets = offsets_of(table[3])
        bases = offsets[offsets_of([text.table.shape[1] for text in texts])[which]]
        starts, stops = starts + bases, stops + bases
        firsts = offsets.searchsorted(starts, "right") - 1
        counts = offsets.searchsorted(stops) - firsts
        documents = runs(firsts, counts)
        rows, token_starts, lengths, _ = table.take(documents, axis=1)
        starts = np.maximum(starts.repeat(counts), offsets[documents])
        sizes = np.minimum(stops.repeat(counts), offsets[documents + 1]) - starts
        pieces = rows, starts - offsets[documents], sizes, lengths
        per_pack = np.bincount(indices, counts, len(slots)).astype(np.int64)
        which, dtype = which.repeat(counts), np.dtype(np.int32)
        lists = [
            ListViews([text.fields[n] for text in texts], dtype, which, token_starts, lengths)
            for n in range(len(self._documents.outputs))
        ]
        return lists, Layout.of(slots, per_pack, self._length, pieces)

    def likely_rows(self, packs: Ints, shuffle: Shuffle | None) -> Ints:
        """Estimates the rows that these packs read, up to a pass ahead, for early downloads."""
        parts = [np.empty(0, np.int64)]
        for job in self._jobs(packs, shuffle):
            stream, (first, index), (last, _) = job.stream, job.packs[-1], job.packs[0]
            if len(stream.marks) == 1:  # An estimate needs a known place near the packs.
                self.read(packs[[index]], np.zeros(1, np.int64), shuffle, INLINE, use=False)
            start, tokens = first * self._stride, (last - first) * self._stride + self._length
            with stream.lock:
                mark, order = stream.mark_before(start), stream.order.copy()
            # A range starts where the previous one ended, because the estimates change.
            number = mark.number + self.counts.estimate_rows(start - mark.offset)
            number = max(min(number, stream.planned_until), mark.number)
            stop = mark.number + self.counts.estimate_rows(start + tokens - mark.offset) + 1
            stream.planned_until = stop = min(stop, mark.number + order.pass_length)
            if number < stop:
                parts.append(stream.rows(order.documents(number, stop - number)))
        return np.concatenate(parts)

    def passes(self, packs: int) -> float | None:
        """Estimates the passes that this many packs make, from the documents seen so far."""
        if not self._streams:
            return None
        return self.counts.estimate_rows(packs * self._stride) / len(self._documents)
