"""Builds batches as a pure function of a task, so that any thread, process or machine can do it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints
from stoker.dataset.merge import merge
from stoker.dataset.node import Node, describe_error
from stoker.dataset.ops.limit import Limit
from stoker.dataset.ops.mixup import rejects_after_mixup
from stoker.dataset.request import Request, Shuffle, Table
from stoker.errors import DataError
from stoker.features.base import Feature, to_batch
from stoker.loader.deferred_text import DeferText
from stoker.loader.sampler import FixedBatchSampler, Sampler
from stoker.loader.state import Cursor, Order
from stoker.order.keys import key_of, mix, permute, salted
from stoker.runtime import Runtime

OnError: TypeAlias = Literal["raise", "skip", "replace"]
_MAX_REPLACEMENT_ATTEMPTS = 256


@dataclass(frozen=True)
class Task:
    """A unit of work: `count` consecutive steps of an epoch, beginning at position `start`."""

    order: Order
    epoch: int
    start: int
    count: int

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.order, self.epoch, self.start)

    @property
    def shuffle(self) -> Shuffle | None:
        return self.order.shuffle_of(self.epoch)


@dataclass
class RawBatch:
    """One step's batch, before it is handed to the user as a `Batch`."""

    values: dict[str, Any]
    features: dict[str, Feature]
    ids: Ints
    valid: NDArray[np.bool_]
    bad_sample_errors: list[str] = field(default_factory=list)  # One for each row left out.
    origins: Ints | None = None  # In a blend, each sample's source and its row in that source.


@dataclass(frozen=True)
class BatchBuilder:
    """Reads and decodes the rows of a task, handles bad rows, and splits the rest into batches."""

    node: Node
    sampler: Sampler
    on_error: OnError
    channels_first: bool
    widens_integers: bool = False  # Whether the tensor format will turn integers into int64.
    defers_text: bool = False  # Whether `finish_text` is left to the consumer.

    @property
    def has_budget(self) -> bool:
        return isinstance(self.node, Limit)

    @cached_property
    def _is_streamed(self) -> bool:
        return any(blocks.streamed for blocks in self.node.blocks_in_use())

    @cached_property
    def _rejects_after_mixup(self) -> bool:
        return rejects_after_mixup(self.node)

    def positions(self, task: Task) -> tuple[Ints, Ints]:
        """Returns this rank's positions in the task's steps, and the offset of each step."""
        lanes, shuffle = task.order.lanes, task.shuffle
        first_lane = self.node.first_position(shuffle) % lanes if shuffle and lanes else 0
        return self.sampler.positions(task.cursor, task.count, first_lane)

    def request(self, task: Task, positions: Ints, runtime: Runtime) -> Request:
        """Returns the request for the rows at these positions, with a random key for each."""
        shuffle = task.shuffle
        rows = self.node.rows_at(positions % self.sampler.rows, shuffle)
        keys = mix(key_of("sample", task.order.seed, task.epoch), positions)
        fillers = tuple(keys[positions >= self.sampler.rows].tolist())
        return Request(rows, keys, None, shuffle, self.channels_first, runtime, fillers=fillers)

    def build(self, task: Task, runtime: Runtime) -> list[RawBatch | Exception]:
        """Returns the task's batches. If a step fails, its error is the last item of the list."""
        try:
            return [*self._build(task, runtime)]
        except Exception as error:
            if task.count == 1:
                return [error]
        # Build the steps one at a time, to find the one that fails.
        batches: list[RawBatch | Exception] = []
        for step in range(task.count):
            start = task.start + step * self.sampler.stride
            batches += self.build(replace(task, start=start, count=1), runtime)
            if isinstance(batches[-1], Exception):
                break
        return batches

    def _build(self, task: Task, runtime: Runtime) -> list[RawBatch]:
        positions, offsets = self.positions(task)
        request = self.request(task, positions, runtime)
        table = self._fetch(request)
        with runtime.timed("decode"):
            if table.errors:
                return list(self._split_with_bad_rows(table, request, positions, offsets))
            valid = positions < self.sampler.rows
            return list(self._split(table, request.rows, valid, offsets, runtime))

    def _fetch(self, request: Request) -> Table:
        """Reads and decodes rows, so that no bad one has been mixed into a good one."""
        table = (DeferText(self.node) if self.defers_text else self.node).fetch_decoded(request)
        if self.on_error == "raise":
            table.raise_first_error()
        errors: dict[int, Exception] = {}
        while self._rejects_after_mixup and table.errors.keys() - errors.keys():
            errors = table.errors | errors
            table = self.node.fetch_decoded(request.with_fillers([*errors]))
            # A row stays bad, even if it failed only because of what it was mixed with.
            slots = enumerate(table.slots.tolist())
            table.drop({index: errors[slot] for index, slot in slots if slot in errors})
        return table

    def _split_with_bad_rows(
        self, table: Table, request: Request, positions: Ints, offsets: Ints
    ) -> Iterator[RawBatch]:
        """Splits a table that has bad rows into batches.

        The table's columns hold only the good rows. `table.slots` gives their places in `request`.
        """
        not_filler = positions < self.sampler.rows
        good_slices = starmap(slice, pairwise(np.searchsorted(table.slots, offsets).tolist()))
        for (start, stop), good in zip(pairwise(offsets.tolist()), good_slices, strict=True):
            part = Table(columns.take(table.columns, good), table.features, table.slots[good])
            if table.origins is not None:
                part.origins = table.origins[:, start:stop]
            ids, valid = request.rows[start:stop], not_filler[start:stop]
            if len(part.slots) == stop - start:
                yield RawBatch(part.batch(), part.features, ids, valid, [], part.origins)
                continue
            part.slots = part.slots - start
            part.errors = {
                slot - start: error for slot, error in table.errors.items() if start <= slot < stop
            }
            step_request = replace(request, rows=ids.copy(), keys=request.keys[start:stop])
            yield self._handle_bad_rows(part, step_request, positions[start:stop], valid)

    def _split(
        self, table: Table, ids: Ints, valid: NDArray[np.bool_], offsets: Ints, runtime: Runtime
    ) -> Iterator[RawBatch]:
        """Splits a table without bad rows into batches, usually by one slice for each field."""
        features, origins = table.features, table.origins
        fields = [
            (name, column, self._stacked(features[name], column, runtime))
            for name, column in table.columns.items()
        ]
        for step in starmap(slice, pairwise(offsets.tolist())):
            values = {
                name: to_batch(features[name], columns.take(column, step))
                if stacked is None
                else stacked[step]
                for name, column, stacked in fields
            }
            step_origins = None if origins is None else origins[:, step]
            yield RawBatch(values, features, ids[step], valid[step], [], step_origins)

    def _stacked(self, feature: Feature, column: Column, runtime: Runtime) -> NDArray[Any] | None:
        """Returns the column as one array that can be sliced into batches, if it has that form."""
        array = feature.stacked(column)
        if array is None or not self.widens_integers or feature.kind != "numbers":
            return array
        if array.dtype.kind not in "iu" or array.itemsize == 8:
            return array
        # Casting the whole task releases the GIL once, instead of once for each batch.
        widened = runtime.empty(array.shape, np.int64)
        np.copyto(widened, array)
        return widened

    def _handle_bad_rows(
        self, table: Table, request: Request, positions: Ints, not_filler: NDArray[np.bool_]
    ) -> RawBatch:
        """Skips or replaces the bad rows of one step. Replacements go into `request.rows`."""
        bad = np.array(sorted(table.errors))
        bad_sample_errors = [
            describe_error(table.errors[slot]) for slot in bad.tolist() if not_filler[slot]
        ]
        valid = not_filler.copy()
        valid[bad] = False
        request = request.with_fillers(bad)
        if self.on_error == "replace" or not len(table.slots):
            # A batch is never empty, so "skip" replaces one row if all of them are bad.
            bad_slots = bad if self.on_error == "replace" else bad[:1]
            parts = self._refill(table, request, positions, bad_slots)
            table = merge([(table, np.arange(len(valid))), *parts], request.runtime)
            if (
                self.node.depends_on_batch
                and self.on_error == "replace"
                and len(table.slots) == len(valid)
            ):
                table = self._fetch(request)
        slots = table.slots
        ids = request.rows[slots]
        origins = None if table.origins is None else table.origins[:, slots]
        return RawBatch(
            table.batch(), table.features, ids, valid[slots], bad_sample_errors, origins
        )

    def _refill(
        self, table: Table, request: Request, positions: Ints, bad_slots: Ints
    ) -> list[tuple[Table, Ints]]:
        """Returns tables of good rows, each with the bad slots that it fills."""
        error = table.errors[bad_slots[0]]
        if isinstance(self.sampler, FixedBatchSampler):
            return self._fetch_replacements(request, positions, bad_slots, error)
        # Only a row of the same batch is sure to have its shape, or to keep within its budget.
        parts, good = [], table.slots[:1]
        if not len(good):
            good, bad_slots = bad_slots[:1], bad_slots[:0] if self.has_budget else bad_slots[1:]
            parts = self._fetch_replacements(request, positions, good, error)
        if len(bad_slots):
            good = np.full_like(bad_slots, good[0])
            request.rows[bad_slots] = request.rows[good]
            copies = replace(request, rows=request.rows[good], keys=request.keys[good])
            parts.append((self.node.fetch_decoded(copies.with_fillers([0])), bad_slots))
        return parts

    def _fetch_replacements(
        self, request: Request, positions: Ints, bad_slots: Ints, error: Exception
    ) -> list[tuple[Table, Ints]]:
        """Finds a good row for each slot. The choice depends only on the slot's position."""
        num_rows, shuffle = self.sampler.rows, request.shuffle
        parts = []
        # In a block shuffle, attempt -1 tries the next row of the lane, which is likely in memory.
        lanes = shuffle.lanes if shuffle else 0
        first_attempt = -1 if lanes else 0
        # A stream keeps to its lane, because reaching a far position means reading all before it.
        streamed = self._is_streamed
        for attempt in range(first_attempt, min(num_rows, _MAX_REPLACEMENT_ATTEMPTS)):
            keys = request.keys[bad_slots]
            if streamed or attempt < 0:
                step = (attempt - first_attempt + 1) * max(lanes, 1)
                candidates = (positions[bad_slots] + step) % num_rows
            else:
                candidates = permute(
                    np.full(len(bad_slots), attempt), num_rows, salted(keys, "substitute")
                )
            request.rows[bad_slots] = self.node.rows_at(candidates, shuffle)
            table = self.node.fetch_decoded(
                replace(request, rows=request.rows[bad_slots], keys=keys)
            )
            parts.append((table, bad_slots))
            bad_slots = bad_slots[sorted(table.errors)]
            if not len(bad_slots):
                return parts
        raise DataError(f"No good sample was found to replace a bad one: {describe_error(error)}")
