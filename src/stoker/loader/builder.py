"""Batches as a pure function of a task, so that any thread, process or machine can make them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints
from stoker.dataset.merge import merge
from stoker.dataset.node import Node, describe_error
from stoker.dataset.request import Request, Shuffle, Table
from stoker.errors import DataError
from stoker.features.base import Feature, to_batch
from stoker.loader.sampler import FixedBatchSampler
from stoker.loader.state import Order
from stoker.order.keys import key_of, mix, permute, salted
from stoker.runtime import Runtime

OnError: TypeAlias = Literal["raise", "skip", "replace"]
_MOST_SUBSTITUTES = 256


@dataclass(frozen=True)
class Task:
    """`count` consecutive steps, the first of which starts at position `start`."""

    order: Order
    epoch: int
    start: int
    count: int

    @property
    def shuffle(self) -> Shuffle | None:
        order = self.order
        return Shuffle.of(order.seed, self.epoch, order.lanes) if order.shuffle else None


@dataclass
class RawBatch:
    """One step's batch."""

    values: dict[str, Any]
    features: dict[str, Feature]
    ids: Ints
    valid: NDArray[np.bool_]
    left_out: list[str] = field(default_factory=list)  # Why, for each bad sample.
    origins: Ints | None = None  # Of a blend: the samples' sources, and their rows there.


@dataclass(frozen=True)
class BatchBuilder:
    node: Node
    steps: FixedBatchSampler
    on_error: OnError
    channels_first: bool
    widens: bool = False  # Whether the format will turn integers into int64.

    def request(self, task: Task, positions: Ints, runtime: Runtime) -> Request:
        shuffle = task.shuffle
        rows = self.node.rows_at(positions % self.steps.rows, shuffle)
        keys = mix(key_of("sample", task.order.seed, task.epoch), positions)
        return Request(rows, keys, None, shuffle, self.channels_first, runtime)

    def make(self, task: Task, runtime: Runtime) -> list[RawBatch | Exception]:
        """The task's batches. An error takes the place of its step, and ends the list."""
        try:
            return [*self._make(task, runtime)]
        except Exception as error:
            if task.count == 1:
                return [error]
        made: list[RawBatch | Exception] = []
        for step in range(task.count):
            start = task.start + step * self.steps.stride
            made += self.make(replace(task, start=start, count=1), runtime)
            if isinstance(made[-1], Exception):
                break
        return made

    def _make(self, task: Task, runtime: Runtime) -> list[RawBatch]:
        positions, offsets = self.steps.positions(task.start, task.count)
        request = self.request(task, positions, runtime)
        table = self.node.fetch_decoded(request)
        if self.on_error == "raise":
            table.raise_first_error()
        real = positions < self.steps.rows
        if not table.errors:
            with runtime.timed("decode"):
                return list(self._cut(table, request.rows, real, offsets, runtime))
        cuts = np.searchsorted(table.slots, offsets).tolist()
        made = []
        with runtime.timed("decode"):
            for (start, stop), cut in zip(pairwise(offsets.tolist()), pairwise(cuts), strict=True):
                part = Table(
                    columns.take(table.columns, slice(*cut)),
                    table.features,
                    table.slots[slice(*cut)],
                )
                if table.origins is not None:
                    part.origins = table.origins[:, start:stop]
                ids, valid = request.rows[start:stop], real[start:stop]
                if len(part.slots) == stop - start:
                    made.append(RawBatch(part.batch(), part.features, ids, valid, [], part.origins))
                    continue
                part.slots = part.slots - start
                part.errors = {s - start: f for s, f in table.errors.items() if start <= s < stop}
                step = replace(request, rows=ids.copy(), keys=request.keys[start:stop])
                made.append(self._handle_bad_rows(part, step, positions[start:stop], valid))
        return made

    def _cut(
        self, table: Table, ids: Ints, valid: NDArray[np.bool_], offsets: Ints, runtime: Runtime
    ) -> Iterator[RawBatch]:
        """The batches of a table with no bad rows. Most cost only one slice for each field."""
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
            sources = None if origins is None else origins[:, step]
            yield RawBatch(values, features, ids[step], valid[step], [], sources)

    def _stacked(self, feature: Feature, column: Column, runtime: Runtime) -> NDArray[Any] | None:
        array = feature.stacked(column)
        if array is None or not self.widens or feature.kind != "numbers":
            return array
        if array.dtype.kind not in "iu" or array.itemsize == 8:
            return array
        # One cast for the whole task gives up the GIL once, instead of once a batch.
        wide = runtime.empty(array.shape, np.int64)
        np.copyto(wide, array)
        return wide

    def _handle_bad_rows(
        self, table: Table, request: Request, positions: Ints, real: NDArray[np.bool_]
    ) -> RawBatch:
        """A batch from a table with bad rows. Substitutes are written into `request.rows`."""
        bad = np.array(sorted(table.errors))
        left_out = [describe_error(table.errors[slot]) for slot in bad.tolist() if real[slot]]
        valid = real.copy()
        valid[bad] = False
        if self.on_error == "replace" or not len(table.slots):
            wanted = bad if self.on_error == "replace" else bad[:1]
            parts = self._substitutes(request, positions, wanted, table.errors[bad[0]])
            table = merge([(table, np.arange(len(valid))), *parts])
            if self.node.batchwise and self.on_error == "replace":
                table = self.node.fetch_decoded(request)
        slots = table.slots
        ids = request.rows[slots]
        origins = None if table.origins is None else table.origins[:, slots]
        return RawBatch(table.batch(), table.features, ids, valid[slots], left_out, origins)

    def _substitutes(
        self, request: Request, positions: Ints, wanted: Ints, fault: Exception
    ) -> list[tuple[Table, Ints]]:
        """A good row for each wanted slot, which depends on nothing but the slot's position."""
        count, shuffle = self.steps.rows, request.shuffle
        parts = []
        for attempt in range(-1 if shuffle and shuffle.lanes else 0, min(count, _MOST_SUBSTITUTES)):
            keys = request.keys[wanted]
            if shuffle and attempt < 0:  # The next row of the lane is likely in memory already.
                chosen = (positions[wanted] + shuffle.lanes) % count
            else:
                chosen = permute(np.full(len(wanted), attempt), count, salted(keys, "substitute"))
            request.rows[wanted] = self.node.rows_at(chosen, shuffle)
            table = self.node.fetch_decoded(replace(request, rows=request.rows[wanted], keys=keys))
            parts.append((table, wanted))
            wanted = wanted[sorted(table.errors)]
            if not len(wanted):
                return parts
        raise DataError(
            f"No good sample was found to stand in for a bad one: {describe_error(fault)}"
        )
