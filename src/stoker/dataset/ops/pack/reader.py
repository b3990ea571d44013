"""Cuts packs from endless streams of documents, which it tokenises a few at a time.

A stream is its documents' tokens and separators, one after another. To reach a token, the reader
starts from the nearest place that it knows, skips the documents whose counts are cached, and
tokenises from there. What it keeps in memory affects only the time that this takes.
`_native.Streams` holds that, and cuts the packs.

A bad document has no tokens, so it shifts nothing. It makes the pack in which it would start bad.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker import _native, memory
from stoker.columns import Ints, groups, offsets_of
from stoker.dataset.ops.pack.counts import UNKNOWN, TokenCounts
from stoker.dataset.ops.pack.documents import BAD, Documents, Tokens
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.pool import POOL
from stoker.dataset.ops.pack.recount_progress import RECOUNT
from stoker.dataset.request import Shuffle
from stoker.errors import DataError
from stoker.formats.base import ListViews
from stoker.order.streams import Corpus, DocumentOrder, locate_packs
from stoker.runtime import INLINE, WAKE_SECONDS, Runtime, check_stopped

log = logging.getLogger("stoker")

_MAX_AHEAD_TOKENS = 1 << 15
# A stream's rows are worked out this far ahead, because each look-up has a fixed cost.
_AHEAD_ROWS = 256
# Documents further than this from the wanted pack are only counted, on all cores.
_RECOUNT_TOKENS = 1 << 19
_MAX_SKIP_ROWS = 1 << 16
_MAX_WARNINGS = 20
# A stream is given up after this many passes over its share of the documents without a token.
_MAX_EMPTY_PASSES = 16


class _Mark(NamedTuple):
    """A known place in a stream."""

    offset: int  # The number of tokens before it.
    number: int  # The number of documents before it.


class _Streams:
    """The streams of one shuffle. Only the request that has claimed a stream uses its order."""

    def __init__(self, documents: Documents, key: int | None, lanes: int) -> None:
        self._corpus = corpus = documents.corpus if lanes else Corpus.whole(len(documents))
        self._stored_order = documents.stored_order if lanes else None
        self._key, self._lanes = key, lanes or 1
        self._count = count = corpus.stream_count(self._lanes)
        self._orders: dict[int, DocumentOrder] = {}
        passes = _MAX_EMPTY_PASSES if count > 1 else 2
        self.max_empty_rows = passes * max(-(-len(corpus) // count), min(len(corpus), 64))
        self.tokens = _native.Streams()
        # By stream, the end of the documents that `likely_rows` gave last.
        self.planned_until: dict[int, int] = {}

    def locate(self, packs: Ints) -> tuple[Ints, Ints]:
        numbers, packs = locate_packs(packs, self._lanes, self._count)
        return np.ascontiguousarray(numbers), packs

    def order(self, stream: int) -> DocumentOrder:
        if (order := self._orders.get(stream)) is None:
            order = DocumentOrder(self._corpus, self._key, self._lanes, stream)
        return self._orders.setdefault(stream, order)

    def rows(self, documents: Ints) -> Ints:
        return documents if self._stored_order is None else self._stored_order[documents]


@dataclass(eq=False, slots=True)
class _Job:
    """One call of `StreamReader.read`."""

    streams: _Streams
    request: _native.StreamRequest
    out: Any  # The tokens of all the packs, for each field in turn.
    # By stream, the number of consecutive documents that have given no token, if there are any.
    empty_rows: dict[int, int] = field(default_factory=dict)


class StreamReader:
    """Reads the packs of one dataset, under any shuffle. It is thread-safe."""

    def __init__(self, documents: Documents, options: PackOptions) -> None:
        self._documents, self._options = documents, options
        self.counts = TokenCounts(documents)
        self._length, self._stride = options.length, options.length - options.overlap
        self._end_token = options.end_token
        self._shuffles: dict[tuple[int | None, int], _Streams] = {}
        self._warnings = 0

    def _streams(self, shuffle: Shuffle | None) -> _Streams:
        key = (shuffle.key, shuffle.lanes) if shuffle else (None, 0)
        known = self._shuffles
        return known.get(key) or known.setdefault(key, _Streams(self._documents, *key))

    def read(
        self, packs: Ints, slots: Ints, shuffle: Shuffle | None, runtime: Runtime, use: bool = True
    ) -> tuple[list[ListViews], Layout, dict[int, int]]:
        """Returns each field's tokens, the good packs' layout, and each bad pack's row by slot.

        With `use`, tokens that have gone into a pack are not kept for another request.
        """
        streams, cuts = self._streams(shuffle), (self._length, self._stride)
        fields = memory.empty((len(self._documents.outputs), len(packs) * self._length), np.int32)
        request = _native.StreamRequest(streams.tokens, *streams.locate(packs), cuts, use)
        try:
            job = _Job(streams, request, fields.reshape(-1))
            while (claims := request.claim(job.out, WAKE_SECONDS)) is not None:
                check_stopped()
                if claims.size:
                    self._tokenize(job, claims, runtime)
        finally:
            (indices, row_starts, rows, starts, sizes, lengths), bad_rows = request.close()
            POOL.add([streams.tokens])
        self.counts.save_if_due()
        # Only the pieces were copied, so the rest of each row lies outside them and is never read.
        which = np.zeros(len(rows), np.int64)
        lists = [
            ListViews([tokens.view(np.uint8)], tokens.dtype, which, row_starts, lengths)
            for tokens in fields
        ]
        counts = np.bincount(indices, minlength=len(slots))
        layout = Layout.of(slots, counts, self._length, (rows, starts, sizes, lengths))
        return lists, layout, {int(slots[index]): row for index, row in bad_rows.items()}

    def _tokenize(self, job: _Job, claims: Ints, runtime: Runtime) -> None:
        """Adds a chunk to each claimed stream, with one call to the tokenizer."""
        streams, request = job.streams, job.request
        numbers, _, offsets, firsts, _ = claims
        skipped = self._seek(job, claims)
        ahead = min(POOL.fair_bytes() // 16, _MAX_AHEAD_TOKENS)
        counts = request.plan(offsets, firsts, (ahead, _RECOUNT_TOKENS, streams.max_empty_rows))
        rows, unknown = request.rows()
        for index in unknown:
            stream, first, count = int(numbers[index]), int(firsts[index]), counts[index]
            documents = (order := streams.order(stream)).within_part(first, count + _AHEAD_ROWS)
            documents = documents if len(documents) >= count else order.documents(first, count)
            streams.tokens.set_rows(stream, first, streams.rows(documents))
        rows = request.rows()[0] if unknown else rows
        tokens = self._documents.tokenize(rows, runtime)
        self.counts.add(rows, tokens)
        self._warn_of_bad_rows(tokens)
        sizes = self._sizes(tokens.lengths, tokens.last_tokens)
        if skipped:
            is_checked = np.isin(np.arange(len(counts)), skipped).repeat(counts)
            self.counts.check(rows[is_checked], tokens.lengths[is_checked])
        if job.empty_rows or not sizes.all():
            bounds, before = offsets_of(counts), offsets_of(sizes)
            has_empty_rows = np.minimum.reduceat(sizes, bounds[:-1]) == 0
            for index in np.flatnonzero(has_empty_rows | bool(job.empty_rows)).tolist():
                stream, part = int(numbers[index]), slice(*bounds[index : index + 2])
                starts = before[part] - before[part.start] + offsets[index]
                self._note_bad_rows(streams, stream, rows[part], tokens.lengths[part], starts)
                self._check_progress(job, stream, rows[part], int(sizes[part].sum()))
        request.add((rows, tokens.starts, tokens.lengths, sizes), tokens.fields, job.out)
        POOL.add([streams.tokens])

    def _sizes(self, lengths: Any, last_tokens: Any) -> Ints:
        """Returns the tokens that each document adds to its stream, including a separator."""
        sizes = np.maximum(lengths, 0, dtype=np.int64)
        if self._end_token is not None:
            sizes += (lengths > 0) & (last_tokens != self._end_token)
        return sizes

    def _seek(self, job: _Job, claims: Ints) -> list[int]:
        """Moves each claim's mark to shortly before its target. Returns those that have moved."""
        _, targets, offsets, firsts, is_far = claims
        if not len(far := np.flatnonzero(is_far | (targets - offsets > _RECOUNT_TOKENS))):
            return []
        before = firsts.copy()

        def skip(indices: Ints, recount: bool) -> None:
            for index in indices.tolist():
                stream, target, *mark, _ = claims[:, index].tolist()
                claims[2:4, index] = self._skip(job, stream, _Mark(*mark), target, recount)

        skip(far, recount=False)
        gaps = targets - offsets
        if len(far := np.flatnonzero(gaps > _RECOUNT_TOKENS)):
            with RECOUNT.showing(int(gaps[far].sum())):
                skip(far, recount=True)
        return np.flatnonzero(firsts != before).tolist()

    def _skip(self, job: _Job, stream: int, mark: _Mark, target: int, recount: bool) -> _Mark:
        """Moves a mark towards the target, past documents with cached counts.

        With `recount`, it also counts documents, until the target is near.
        """
        streams, counts, pass_rows = job.streams, self.counts, len(self._documents)
        order, jumped_to = streams.order(stream), -1
        while True:
            check_stopped()
            if order.is_only_stream and mark.offset and not mark.number % pass_rows:
                # Every pass has the same tokens. A jump does not see the bad documents just before
                # its end, so it is always followed by some counted tokens.
                pass_tokens = mark.offset // (mark.number // pass_rows)
                if (passes := (target - mark.offset) // pass_tokens - 1) > 0:
                    jumped_to = mark.offset + passes * pass_tokens
                    mark = _Mark(jumped_to, mark.number + passes * pass_rows)
            gap = target - mark.offset
            if mark.offset == jumped_to or (recount and gap > _RECOUNT_TOKENS // 2):
                limit = min(counts.rows_for(min(gap // 2, 16 * _RECOUNT_TOKENS)), _MAX_SKIP_ROWS)
                rows = streams.rows(order.within_part(mark.number, limit))
                lengths, last_tokens = counts.complete(rows)[0]
                counts.save_if_due()
            else:
                limit = min(2 * counts.rows_for(gap) + 256, _MAX_SKIP_ROWS)
                rows = streams.rows(order.within_part(mark.number, limit))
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
            self._note_bad_rows(streams, stream, rows[near], lengths[near], offsets[near])
            advance = int(offsets[count]) - mark.offset
            mark = _Mark(mark.offset + advance, mark.number + count)
            if recount:
                RECOUNT.advance(advance)
            if count < len(rows):
                return mark
            self._check_progress(job, stream, rows, advance)

    def _note_bad_rows(
        self, streams: _Streams, stream: int, rows: Ints, lengths: Any, offsets: Ints
    ) -> None:
        if self._options.on_error == "raise" and (is_bad := lengths == BAD).any():
            packs, firsts = np.unique(offsets[is_bad] // self._stride, return_index=True)
            for number, row in zip(packs.tolist(), rows[is_bad][firsts].tolist(), strict=True):
                streams.tokens.add_bad_row(stream, number, row)

    def _warn_of_bad_rows(self, tokens: Tokens) -> None:
        for error in tokens.errors.values() if self._options.on_error == "skip" else ():
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS:
                log.warning("Left a bad document out of the packs: %s", error)
            elif self._warnings.bit_count() == 1:
                log.warning("Left out %d bad documents so far. The last: %s", self._warnings, error)

    def _check_progress(self, job: _Job, stream: int, rows: Ints, tokens: int) -> None:
        """Raises if a stream's documents give no tokens, because it would never fill a pack."""
        empty_rows = job.empty_rows.pop(stream, 0) + len(rows)
        if tokens:
            return
        job.empty_rows[stream] = empty_rows
        if empty_rows >= job.streams.max_empty_rows:
            record = self._documents.fields.node.describe(int(rows[0]))
            reason = self._documents.tokenize(rows[:1], INLINE).errors.get(0, f"{record} is empty.")
            raise DataError(
                f"There is nothing to pack: {empty_rows:,} documents in a row gave no token. "
                f"For example, {reason}"
            )

    def likely_rows(self, packs: Ints, shuffle: Shuffle | None) -> Ints:
        """Estimates the rows that these packs read, up to a pass ahead, for early downloads."""
        streams, parts = self._streams(shuffle), [np.empty(0, np.int64)]
        stream_numbers, pack_numbers = streams.locate(packs)
        for stream, indices in groups(stream_numbers):
            offsets = pack_numbers[indices] * self._stride
            start, end = int(offsets.min()), int(offsets.max()) + self._length
            if (
                streams.tokens.mark_before(stream, start) is None
            ):  # An estimate needs a mark nearby.
                first = packs[indices[[offsets.argmin()]]]
                self.read(first, np.zeros(1, np.int64), shuffle, INLINE, use=False)
            mark = _Mark(*streams.tokens.mark_before(stream, start) or (0, 0))
            order = streams.order(stream).copy()
            # A range starts where the previous one ended, because the estimates change.
            number = mark.number + self.counts.estimate_rows(start - mark.offset)
            number = max(min(number, streams.planned_until.get(stream, 0)), mark.number)
            stop = mark.number + self.counts.estimate_rows(end - mark.offset) + 1
            streams.planned_until[stream] = stop = min(stop, mark.number + order.pass_length)
            if number < stop:
                parts.append(streams.rows(order.documents(number, stop - number)))
        return np.concatenate(parts)

    def passes(self, packs: int) -> float | None:
        """Estimates the passes that this many packs make, from the documents seen so far."""
        if not self._shuffles:
            return None
        return self.counts.estimate_rows(packs * self._stride) / len(self._documents)
