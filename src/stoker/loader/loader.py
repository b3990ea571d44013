"""`Loader`: a cursor over epochs, and the batches at it."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Self, get_args

from stoker.dataset.dataset import Dataset
from stoker.dataset.node import Node, decoders
from stoker.dataset.ops.mapping import Map
from stoker.dataset.request import Request
from stoker.errors import DataError, OptionError, StateError, check_choice, check_count
from stoker.loader.batch import Batch
from stoker.loader.builder import BatchBuilder, OnError, RawBatch, Task
from stoker.loader.copies import Copies
from stoker.loader.cores import default_threads
from stoker.loader.executors.base import executor_class
from stoker.loader.prefetch import Prefetcher
from stoker.loader.profiler import Profiler
from stoker.loader.ranks import RankResolver, data_worker
from stoker.loader.sampler import FixedBatchSampler, Last
from stoker.loader.state import Cursor, Order, States
from stoker.loader.stats import Counters, Stats
from stoker.loader.transfer import DeviceTransfer, defer_floats, gpu_decoded
from stoker.order.lanes import choose_lanes
from stoker.runtime import INLINE
from stoker.storage.remote.connection import end_fetcher

log = logging.getLogger("stoker")


class Loader:
    """Batches of a dataset. Each loop runs to the end of an epoch, from where the last one left.

    `batch_size` is per rank, and every rank takes the same number of steps.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        last: Last = "short",
        on_error: OnError = "raise",
        max_errors: int = 1000,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        threads: int | None = None,
        prefetch: int = 2,
        device: Any = None,
        normalize_on_device: bool = False,
        executor: str = "threads",
    ) -> None:
        if not isinstance(data, Dataset):
            raise OptionError(f"Pass a dataset from stoker.open, not a {type(data).__name__}.")
        check_choice("last", last, get_args(Last))
        check_choice("on_error", on_error, get_args(OnError))
        if not hasattr(seed, "__index__"):
            raise OptionError(f"seed must be a whole number, the same on all ranks, not {seed!r}.")
        self._seat = RankResolver.of(rank, world_size, process_group).refreshed()
        self._free_lanes = lanes is None and bool(shuffle)
        order = Order(int(seed), bool(shuffle), check_count("lanes", lanes or 0, 0))
        node, floats = defer_floats(data._node) if normalize_on_device else (data._node, {})
        self._executor_class = executor_class(executor)
        self._delivery = DeviceTransfer(
            data._formatter, device, floats, gpu_decoded(node, executor)
        )
        self._cursor = Cursor(order)
        self._states, self._copies = States(data._node), Copies()
        steps = FixedBatchSampler(
            len(data), check_count("batch_size", batch_size), *self._seat.place, last
        )
        formatter = data._formatter
        self._builder = BatchBuilder(
            node, steps, on_error, formatter.channels_first, formatter.widens
        )
        self._max_errors = check_count("max_errors", max_errors, 0)
        self._prefetch = check_count("prefetch", prefetch, 0)
        self._threads = None if threads is None else check_count("threads", threads)
        self._clock = Profiler()
        self._feeds: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._bad: set[str] = set()
        self._tally = Counters()
        self._equip(steps)

    def _equip(self, steps: FixedBatchSampler) -> None:
        """Sets up all that depends on the rank and the world size."""
        if not steps.count():
            raise OptionError(
                f'last="drop" leaves no step: one takes {steps.stride:,} rows, of {steps.rows:,}.'
                if steps.rows
                else "The dataset has no rows."
            )
        uneven = None
        if steps.last == "short":
            uneven = 'last="short" can end an epoch unevenly. Pass last="pad" or "drop"'
        elif self._builder.on_error == "skip":
            uneven = 'on_error="skip" leaves rows out. Pass on_error="replace"'
        self._delivery.join(steps.world_size, uneven)
        self._steps, self._builder = steps, replace(self._builder, steps=steps)
        if self._free_lanes and not self._tally.batches:
            lanes = choose_lanes(self._builder.node.blocks_in_use(), steps.world_size)
            self._cursor = replace(self._cursor, order=replace(self._cursor.order, lanes=lanes))
        self._cursor = self._settled(self._cursor)
        self._workers = self._threads or default_threads()
        self._executor = self._executor_class(
            self._builder, self._delivery, self._workers, self._clock
        )

    def _follow_job(self) -> None:
        """Takes up the rank in a job that has formed since the loader was made."""
        self._seat = self._seat.refreshed()
        steps = replace(self._steps, **self._seat.place._asdict())
        if steps != self._steps:
            self.close()
            self._equip(steps)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same position, with no work under way."""
        self._follow_job()
        idle = {"_clock": None, "_executor": None, "_feeds": None}
        return {**vars(self), **idle, "_copies": self._copies.for_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _clock=Profiler(), _feeds=weakref.WeakSet())
        self._tally = replace(self._tally)
        self._equip(self._steps)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        self._follow_job()
        return self._steps.count()

    def __repr__(self) -> str:
        steps, cursor = self._steps, self._cursor
        order = f"shuffled with seed {cursor.order.seed}" if cursor.order.shuffle else "in order"
        return (
            f"Loader of {steps.rows:,} rows {order}, in {steps.count():,} steps of "
            f"{steps.batch_size:,} on rank {steps.rank} of {steps.world_size}, "
            f"at position {cursor.position:,} of epoch {cursor.epoch}"
        )

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless it is the current one."""
        same = check_count("epoch", epoch, 0) == self._cursor.epoch
        self._set(self._cursor if same else Cursor(self._cursor.order, int(epoch)))

    def _restart(self, epoch: int) -> None:
        """Goes to the start of an epoch, even of the current one."""
        self._set(Cursor(self._cursor.order, epoch))

    def _set(self, cursor: Cursor) -> None:
        if self._copies.inherited and (worker := data_worker()):
            self._follow_job()
            self._copies.start(self._cursor, self._seat.process_rank, worker.rank)
        self._cursor, self._copies = cursor, self._copies.set(cursor)

    @property
    def _steps_left(self) -> int:
        """The steps from the position to the end of the epoch."""
        self._follow_job()
        return self._steps.count(self._cursor.position)

    def _check_copy(self) -> None:
        """Refuses a loop in a child process that would repeat the epoch of an earlier child."""
        copies, worker = self._copies, data_worker()
        if not copies.inherited:
            if worker and not copies.settings and self._epochs_differ():
                raise StateError(
                    "A loader that is made in a DataLoader worker starts at epoch 0 in every new "
                    "worker, and would repeat its order and random values. Call set_epoch(epoch) "
                    "on it in the worker, or loop over the loader without a DataLoader."
                )
        elif copies.first_loop():
            reader = self._cursor, self._seat.process_rank, worker.rank if worker else None
            if copies.started(*reader) and self._epochs_differ():
                raise StateError(
                    f"Another process has read epoch {self.epoch} from its copy of this loader, "
                    "which did not move the original, so this copy would repeat the same order "
                    "and random values. Call set_epoch(epoch) on the original before each loop "
                    "over the DataLoader or each new process, or loop over the loader directly. "
                    "To repeat an epoch on purpose, call set_epoch on the copy."
                )
            copies.start(*reader)
        elif worker and (cursor := copies.later_setting()):
            # This is a persistent worker. It keeps the lanes that it chose for its number of ranks.
            own = self._cursor.order
            keeps = self._free_lanes and replace(cursor.order, lanes=own.lanes) == own
            self._cursor = self._settled(replace(cursor, order=own) if keeps else cursor)
            copies.start(cursor, self._seat.process_rank, worker.rank)

    def _epochs_differ(self) -> bool:
        node = self._builder.node
        draws = _maps_at_random(node) or any(feature.is_random for feature in decoders(node))
        return self._cursor.order.shuffle or draws

    def __iter__(self) -> Iterator[Batch]:
        self._follow_job()
        self._check_copy()
        feed, expected, tally = None, None, self._tally
        try:
            while True:
                start, first = time.perf_counter(), feed is None
                # The cursor may have been moved from outside, or the process forked.
                if feed is None or self._cursor is not expected or not feed.alive:
                    if feed is not None:
                        feed.close()
                    feed = self._feed(self._cursor, self._prefetch)
                batch = self._batch(self._counted(feed.next()))
                cursor = self._cursor
                position = cursor.position + self._steps.stride
                expected = self._cursor = self._settled(
                    Cursor(cursor.order, cursor.epoch, position)
                )
                if first:
                    tally.startup_seconds += self._clock.note("start", start)
                else:
                    tally.wait_seconds += self._clock.note("wait", start)
                start = time.perf_counter()
                yield batch
                del batch
                tally.step_seconds += self._clock.note("step", start)
                if expected.epoch != cursor.epoch:
                    return
        finally:
            if feed is not None:
                feed.close()

    def _feed(self, cursor: Cursor, prefetch: int) -> Prefetcher:
        self._delivery.begin()
        feed = Prefetcher(self._executor.start(), self._builder, cursor, prefetch, self._workers)
        self._feeds.add(feed)
        return feed

    def _settled(self, cursor: Cursor) -> Cursor:
        """The end of an epoch is the start of the next, so no loop is ever empty."""
        return (
            cursor if self._steps.count(cursor.position) else Cursor(cursor.order, cursor.epoch + 1)
        )

    def _counted(self, made: RawBatch) -> RawBatch:
        for reason in made.left_out:
            self._bad.add(reason)
            if len(self._bad) > self._max_errors:
                raise DataError(
                    f"More than max_errors={self._max_errors} samples are bad. Mend the data, or "
                    f"raise max_errors. The last one: {reason}"
                )
            log.warning("Left out a bad sample: %s", reason)
        self._tally.batches += 1
        self._tally.samples += len(made.ids)
        self._tally.left_out += len(made.left_out)
        return made

    def _batch(self, made: RawBatch) -> Batch:
        self._delivery.hand_over(made)
        batch = Batch(made.values)
        batch.ids, batch.valid = made.ids, made.valid
        if made.origins is not None:
            batch.sources, batch.source_ids = made.origins
        return batch

    def rebuild(self, step: int, *, epoch: int = 0, start: int = 0) -> Batch:
        """This rank's batch at a step of an epoch, exactly as it was. The loader does not move.

        Steps count from position `start`, which matters if the epoch was resumed with another
        batch size or world size.
        """
        with closing(self._feed(self._cursor_at(step, epoch, start), prefetch=0)) as feed:
            return self._batch(feed.next())

    def records(self, step: int, *, epoch: int = 0, start: int = 0) -> list[str]:
        """The file and record of each sample that this rank drew at a step, bad ones included."""
        request = self._request(step, epoch, start)
        return [self._builder.node.describe(row, request.shuffle) for row in request.rows.tolist()]

    def _request(self, step: int, epoch: int, start: int) -> Request:
        cursor = self._cursor_at(step, epoch, start)
        task = Task(cursor.order, cursor.epoch, cursor.position, 1)
        return self._builder.request(task, self._steps.positions(task.start, 1)[0], INLINE)

    def _cursor_at(self, step: int, epoch: int, start: int) -> Cursor:
        self._follow_job()
        count = self._steps.count(check_count("start", start, 0))
        if check_count("step", step, 0) >= count:
            raise OptionError(f"There is no step {step}: the epoch has {count:,}, counted from 0.")
        position = int(start) + int(step) * self._steps.stride
        return Cursor(self._cursor.order, check_count("epoch", epoch, 0), position)

    def state_dict(self) -> dict[str, Any]:
        """What was delivered so far, as small JSON. It is the same on every rank."""
        self._follow_job()
        if not data_worker() and self._copies.started(self._cursor, self._seat.process_rank, 0):
            raise StateError(
                "The workers of a DataLoader read copies of this loader, so it does not know what "
                "was delivered. Loop over the loader without a DataLoader, or call set_epoch with "
                "the next epoch before taking the state."
            )
        return self._states.save(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, on any number of ranks. Its seed, shuffle and lanes win."""
        self._follow_job()
        self._set(self._settled(self._states.load(state)))
        self._free_lanes = False

    def stats(self) -> Stats:
        """Whether training has waited for data so far, which stage is to blame, and the cure."""
        return Stats(self._tally, self._clock)

    def close(self) -> None:
        """Stops all background work. A later loop starts it again, at the same position."""
        for feed in list(self._feeds):
            feed.close()
        self._executor.close()
        end_fetcher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _maps_at_random(node: Node) -> bool:
    return (isinstance(node, Map) and node.random) or any(map(_maps_at_random, node.children))
