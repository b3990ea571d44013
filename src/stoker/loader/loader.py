"""`Loader`, which iterates over a dataset in batches and keeps track of its position."""

from __future__ import annotations

import logging
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Self, get_args

from stoker.dataset.dataset import Dataset
from stoker.dataset.node import Node, features_used
from stoker.dataset.ops.pack.counts import save_token_counts
from stoker.dataset.request import Request
from stoker.errors import DataError, OptionError, check_choice, check_count
from stoker.loader.batch import Batch
from stoker.loader.budget import Budget, BudgetSampler
from stoker.loader.builder import BatchBuilder, OnError, RawBatch, Task
from stoker.loader.copy_tracker import CopyTracker
from stoker.loader.cores import default_threads
from stoker.loader.executors.registry import executor_class
from stoker.loader.lanes import default_lanes, warn_if_over_budget
from stoker.loader.planned import with_batching
from stoker.loader.prefetch import Prefetcher
from stoker.loader.profiler import Profiler
from stoker.loader.ranks import RankResolver
from stoker.loader.sampler import Last
from stoker.loader.state import Cursor, Order, StateSerializer
from stoker.loader.stats import Counters, Stats, source_stats
from stoker.loader.steps import (
    AnySampler,
    advance,
    check_has_steps,
    new_sampler,
    roll_over,
    uneven_reason,
)
from stoker.loader.task_size import TaskSize
from stoker.loader.transfer import DeviceTransfer, check_gpu_decoding, defer_normalization
from stoker.order.lanes import MAX_LANES
from stoker.runtime import INLINE
from stoker.storage.remote.connection import end_fetcher

log = logging.getLogger("stoker")


class Loader:
    """Iterates over a dataset in batches, which background workers prepare ahead.

    Each loop over a loader yields a `Batch` for every step up to the end of an epoch, and the next
    loop is the next epoch. A loop that follows a `break` continues where that one stopped.
    `len(loader)` is the number of steps in a complete epoch, and is the same on every rank.

    For a given seed and number of lanes, the sequence of samples, with every random crop, is the
    same for any batch size, number of ranks, number of threads and executor. A loader is also a
    context manager, which calls `close` on exit.

    Args:
        data: The dataset, from `stoker.open` or `stoker.blend`.
        batch_size: The number of samples in a step on each rank, or a `Budget`.
        shuffle: Whether to shuffle the rows in each epoch.
        seed: The seed of the shuffle, random crops and random `map` functions. Use the same seed
            on all ranks.
        last: What to do with the rows at the end of an epoch that do not fill a step. `"short"`
            divides them among the ranks, and gives one filler to a rank that would get none.
            `"pad"` fills every batch with fillers, and `"drop"` leaves the rows out. A filler is a
            repeated row that is false in `batch.valid`.
        on_error: What to do with a sample that cannot be decoded, or on which a `map` function
            raises. `"raise"` raises the error at that step. `"skip"` shortens the batch.
            `"replace"` puts a good row in its place, which is false in `batch.valid`. A failure to
            read is always raised.
        max_errors: How many different bad samples may be skipped or replaced before the loop
            raises `DataError`.
        lanes: For data that is read in blocks, such as Parquet row groups, the number of blocks
            that the shuffle draws from at a time. `0` forces a true shuffle. By default, the
            shuffle is a true one if the blocks fit in memory, and otherwise there are about 256
            lanes, depending on the world size, the batch size and `STOKER_CACHE_SIZE`.
        rank: This process's rank. By default it is detected from `torch.distributed`, JAX or the
            launcher's environment variables, even if the job forms after the loader is created.
        world_size: The number of ranks that divide the data. It is detected like `rank`. Pass `1`
            to read all the data on every rank.
        process_group: A torch process group or one-dimensional device mesh of the ranks that need
            different data. Pass it instead of `rank` and `world_size`.
        threads: The number of workers. The default is this rank's share of the cores.
        prefetch: The number of tasks to prepare ahead. A task is one batch, or several small ones.
            The loader adds tasks to keep all workers busy. With `0`, batches are built on demand.
        device: The device to which batches are copied. This needs the torch or JAX format.
        normalize_on_device: Whether to copy float images as uint8, and convert and normalize them
            on the device. This needs the torch format, and a dataset without `map`.
        executor: Where the workers run: `"threads"`, `"processes"` or `"ray"`. Choose processes
            if a `map` function spends most of its time in Python.
        group_by_shape: Whether rows are batched with others of their shape, if pictures are decoded
            with `AspectSizes`. The sizes are read once, and cached. The sequence of samples then
            depends on the batch size, which can change only at the start of an epoch.

    Raises:
        ValueError: If an argument is invalid, or an epoch would have no steps.
        DataError: During a loop, if a sample is bad and `on_error` or `max_errors` forbids it.
        StorageError: During a loop, if the data cannot be read.
        StateError: During a loop in a child process, such as a torch `DataLoader` worker, if it
            would repeat the order or the random values of an earlier epoch. Call `set_epoch`.

    Example:
        >>> data = stoker.open("imagenet/train-*.tar")
        >>> data = data.decode(jpg=stoker.Image(size=32, crop="random"))
        >>> loader = stoker.Loader(data, batch_size=16, shuffle=True)
        >>> for epoch in range(2):
        ...     for batch in loader:
        ...         images, labels = batch["jpg"], batch["cls"]
        >>> images.shape, len(loader), loader.epoch
        ((16, 32, 32, 3), 4, 2)
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int | Budget,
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
        group_by_shape: bool = True,
    ) -> None:
        if not isinstance(data, Dataset):
            raise OptionError(f"Pass a dataset from stoker.open, not a {type(data).__name__}.")
        check_choice("last", last, get_args(Last))
        check_choice("on_error", on_error, get_args(OnError))
        if not hasattr(seed, "__index__"):
            raise OptionError(f"seed must be a whole number, the same on all ranks, not {seed!r}.")
        self._rank_resolver = RankResolver.from_arguments(
            rank, world_size, process_group
        ).refreshed()
        self._auto_lanes = lanes is None and bool(shuffle)
        order = Order(int(seed), bool(shuffle), check_count("lanes", lanes or 0, 0))
        if order.lanes > MAX_LANES:
            raise OptionError(f"lanes must be at most {MAX_LANES:,}, not {lanes:,}.")
        self._normalize_on_device, self._last = normalize_on_device, last
        self._group_by_shape = group_by_shape
        node, float_images = self._deferring_normalization(data._node)
        self._executor_class = executor_class(executor)
        self._transfer = DeviceTransfer(
            data._formatter, device, float_images, check_gpu_decoding(node, executor)
        )
        self._serializer, self._copy_tracker = StateSerializer(data._node), CopyTracker()
        self._max_errors = check_count("max_errors", max_errors, 0)
        self._prefetch = check_count("prefetch", prefetch, 0)
        self._threads = None if threads is None else check_count("threads", threads)
        self._profiler = Profiler()
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._distinct_errors: set[str] = set()
        self._counters = Counters()
        self._epochs_cut_short = 0  # How often `skip` or a new batch size has ended an epoch.
        sampler, formatter = self._new_sampler(batch_size, order), data._formatter
        self._executor: Any = None
        self._builder = BatchBuilder(
            node, sampler, on_error, formatter.channels_first, formatter.widens_integers
        )
        self._configure(sampler, Cursor(order))

    def _deferring_normalization(self, node: Node) -> tuple[Node, Any]:
        return defer_normalization(node) if self._normalize_on_device else (node, {})

    def _new_sampler(self, size: int | Budget, order: Order) -> AnySampler:
        node, rank_info = self._serializer.node_for(order), self._rank_resolver.rank_info
        return new_sampler(node, size, rank_info, self._last, self._group_by_shape)

    def _configure(self, sampler: AnySampler, cursor: Cursor, from_state: bool = False) -> None:
        """Sets up everything that depends on the ranks, the batch size or the order's version."""
        order, world_size = cursor.order, sampler.world_size
        node, _ = self._deferring_normalization(
            sampler.node if isinstance(sampler, BudgetSampler) else self._serializer.node_for(order)
        )
        has_begun = from_state or self._counters.batches or cursor.position
        if chooses_lanes := self._auto_lanes and not has_begun:
            lanes = default_lanes(node, world_size, sampler.batch_size)
            cursor = replace(cursor, order=replace(order, lanes=lanes, budget=None))
        cursor = with_batching(cursor, sampler, world_size if chooses_lanes else 1)
        check_has_steps(sampler, cursor)
        self._transfer.set_world_size(world_size, uneven_reason(sampler, self._builder.on_error))
        if self._executor is not None:
            self.close()
        self._sampler, self._builder = sampler, replace(self._builder, node=node, sampler=sampler)
        self._cursor = roll_over(sampler, cursor)
        self._num_workers, self._task_size = self._threads or default_threads(), TaskSize(node)
        self._executor = self._executor_class(
            self._builder, self._transfer, self._num_workers, self._profiler
        )

    def _adopt(self, cursor: Cursor) -> Cursor:
        """Prepares for a cursor from a state, and returns the cursor to go on from."""
        if cursor.order.algorithm != self._cursor.order.algorithm:
            sampler = self._new_sampler(self.batch_size, cursor.order)
            self._configure(sampler, cursor, from_state=True)
        return roll_over(self._sampler, with_batching(cursor, self._sampler, 1))

    def _refresh_rank(self) -> None:
        """Reconfigures the loader if a distributed job has formed since it was created."""
        self._rank_resolver = self._rank_resolver.refreshed()
        sampler, (rank, world_size) = self._sampler, self._rank_resolver.rank_info
        if (rank, world_size) != (sampler.rank, sampler.world_size):
            self._configure(replace(sampler, rank=rank, world_size=world_size), self._cursor)

    def __getstate__(self) -> dict[str, Any]:
        """Copies the settings and the position, but not the workers or the prefetched batches."""
        self._refresh_rank()
        unpicklable = {"_profiler": None, "_executor": None, "_prefetchers": None}
        return {**vars(self), **unpicklable, "_copy_tracker": self._copy_tracker.for_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _profiler=Profiler(), _prefetchers=weakref.WeakSet())
        self._counters = replace(self._counters)
        self._configure(self._sampler, self._cursor)

    def __len__(self) -> int:
        """Returns the number of steps in a complete epoch, which with a `Budget` is this one."""
        self._refresh_rank()
        return self._sampler.count(replace(self._cursor, position=0))

    def __repr__(self) -> str:
        sampler, cursor = self._sampler, self._cursor
        order = f"shuffled with seed {cursor.order.seed}" if cursor.order.shuffle else "in order"
        steps = (
            f"batches of up to {budget.limit:,.15g} in {budget.column!r}"
            if (budget := cursor.order.budget) and budget.column
            else f"batches of {sampler.batch_size:,} of one shape"
            if budget
            else f"{sampler.count(Cursor(cursor.order)):,} steps of {sampler.batch_size:,}"
        )
        return (
            f"Loader of {sampler.rows:,} rows {order}, in {steps} "
            f"on rank {sampler.rank} of {sampler.world_size}, "
            f"at position {cursor.position:,} of epoch {cursor.epoch}"
        )

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0.

        It advances as the last batch of an epoch is delivered. An outer loop that is written as
        `while loader.epoch < epochs:` therefore resumes correctly from any saved state.
        """
        return self._cursor.epoch

    @property
    def batch_size(self) -> int | Budget:
        """The number of samples in a step on each rank, or the `Budget`.

        Set it between steps, to the same value on every rank, and the next batch has that size.
        The sequence of samples stays the same. A `Budget`, or the size of batches of one shape,
        can change only at the start of an epoch.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(7)}), batch_size=1)
            >>> for batch in loader:
            ...     print(batch["x"])
            ...     loader.batch_size *= 2
            [0]
            [1 2]
            [3 4 5 6]
        """
        sampler = self._sampler
        return sampler.budget if isinstance(sampler, BudgetSampler) else sampler.batch_size

    @batch_size.setter
    def batch_size(self, size: int | Budget) -> None:
        self._refresh_rank()
        if size != self.batch_size:
            cursor = self._cursor
            self._configure(self._new_sampler(size, cursor.order), cursor)
            self._epochs_cut_short += self._cursor.epoch != cursor.epoch

    def skip(self, steps: int) -> None:
        """Moves forward by some steps without reading them, for example past a loss spike.

        Call it with the same number on every rank. It can cross the end of an epoch, which also
        ends a loop that is in progress.

        Args:
            steps: The number of steps to leave out.

        Raises:
            ValueError: If `steps` is not an integer of at least 0.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> loader.skip(2)
            >>> next(iter(loader))["x"]
            array([8, 9])
        """
        self._refresh_rank()
        cursor = advance(self._sampler, self._cursor, check_count("steps", steps, 0))
        self._epochs_cut_short += cursor.epoch != self._cursor.epoch
        self._seek(cursor)

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch, unless it is already the current epoch.

        Epochs advance by themselves, so most programs need not call this. Calling it before every
        epoch is harmless, and does not undo `load_state_dict`.

        Args:
            epoch: The epoch, counted from 0.

        Raises:
            ValueError: If `epoch` is not an integer of at least 0.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> loader.set_epoch(3)
            >>> loader.epoch
            3
        """
        is_current = check_count("epoch", epoch, 0) == self._cursor.epoch
        self._seek(self._cursor if is_current else Cursor(self._cursor.order, int(epoch)))

    def _restart(self, epoch: int) -> None:
        """Moves to the start of an epoch, even if it is the current one."""
        self._seek(Cursor(self._cursor.order, epoch))

    def _seek(self, cursor: Cursor) -> None:
        if self._copy_tracker.is_in_worker:
            self._refresh_rank()
            self._copy_tracker.record_start(self._cursor, self._rank_resolver.process_rank)
        self._cursor, self._copy_tracker = cursor, self._copy_tracker.record_seek(cursor)

    @property
    def _steps_left(self) -> int:
        """The number of steps from the current position to the end of the epoch."""
        self._refresh_rank()
        return self._sampler.count(self._cursor)

    def _follow_original(self) -> None:
        """In a child process, checks that the epoch is new and follows the original's seek."""
        own, rank = self._cursor, self._rank_resolver.process_rank
        if (cursor := self._copy_tracker.begin_loop(own, rank, self._builder.node)) is None:
            return
        # At the start of an epoch, a worker keeps the lanes that it chose for its own world size.
        # Any other position was counted in the original's lanes.
        with_own_lanes = replace(cursor.order, lanes=own.order.lanes, budget=own.order.budget)
        keeps_lanes = self._auto_lanes and not cursor.position and with_own_lanes == own.order
        self._cursor = self._adopt(replace(cursor, order=own.order) if keeps_lanes else cursor)

    def __iter__(self) -> Iterator[Batch]:
        self._refresh_rank()
        self._follow_original()
        check_has_steps(self._sampler, self._cursor)  # With a budget, epochs differ in length.
        prefetcher, expected_cursor, counters = None, None, self._counters
        try:
            while True:
                start, is_first_batch = time.perf_counter(), prefetcher is None
                # The body of the loop may have moved the cursor, closed the loader or forked.
                if (
                    prefetcher is None
                    or self._cursor is not expected_cursor
                    or not prefetcher.alive
                ):
                    if prefetcher is not None:
                        prefetcher.close()
                    prefetcher = self._start_prefetcher(self._cursor, self._prefetch)
                batch = self._to_batch(self._record_batch(prefetcher.next()))
                cursor = self._cursor
                position = cursor.position + self._sampler.stride
                expected_cursor = self._cursor = roll_over(
                    self._sampler, Cursor(cursor.order, cursor.epoch, position)
                )
                if is_first_batch:
                    counters.startup_seconds += self._profiler.record_span("start", start)
                else:
                    counters.wait_seconds += self._profiler.record_span("wait", start)
                start = time.perf_counter()
                cut_short = self._epochs_cut_short
                yield batch
                del batch
                counters.step_seconds += self._profiler.record_span("step", start)
                if expected_cursor.epoch != cursor.epoch or cut_short != self._epochs_cut_short:
                    return
        finally:
            if prefetcher is not None:
                prefetcher.close()

    def _start_prefetcher(self, cursor: Cursor, prefetch: int) -> Prefetcher:
        self._transfer.select_device()
        session, workers = self._executor.start(), self._num_workers
        prefetcher = Prefetcher(session, self._builder, cursor, prefetch, workers, self._task_size)
        self._prefetchers.add(prefetcher)
        return prefetcher

    def _record_batch(self, raw: RawBatch) -> RawBatch:
        """Adds a batch to the statistics, logs its bad samples and enforces `max_errors`."""
        for reason in raw.bad_sample_errors:
            self._distinct_errors.add(reason)
            if len(self._distinct_errors) > self._max_errors:
                raise DataError(
                    f"More than max_errors={self._max_errors} samples are bad. Fix the data, or "
                    f"raise max_errors. The last one: {reason}"
                )
            log.warning("Left out a bad sample: %s", reason)
        self._counters.batches += 1
        self._counters.samples += len(raw.ids)
        self._counters.left_out += len(raw.bad_sample_errors)
        return raw

    def _to_batch(self, raw: RawBatch) -> Batch:
        self._transfer.record_stream(raw)
        batch = Batch(raw.values)
        batch.ids, batch.valid = raw.ids, raw.valid
        if raw.origins is not None:
            batch.sources, batch.source_ids = raw.origins
        return batch

    def rebuild(self, step: int, *, epoch: int = 0, start: int = 0) -> Batch:
        """Builds this rank's batch for any step of any epoch, with the same random values.

        Use it to look at the batch behind a loss spike. The loader's position does not change.

        Args:
            step: The step in the epoch, counted from 0.
            epoch: The epoch.
            start: The position from which steps are counted. If the epoch was resumed with another
                batch size or world size, pass the `"position"` of that state.

        Returns:
            The batch that a loop yields at that step.

        Raises:
            ValueError: If the epoch has no such step.
            DataError: If a sample is bad and `on_error` is `"raise"`.
            StorageError: If the data cannot be read.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> loader.rebuild(1)["x"]
            array([4, 5, 6, 7])
        """
        with closing(
            self._start_prefetcher(self._cursor_at(step, epoch, start), prefetch=0)
        ) as prefetcher:
            return self._to_batch(prefetcher.next())

    def records(self, step: int, *, epoch: int = 0, start: int = 0) -> list[str]:
        """Names the file and record of each sample that this rank draws at a step.

        Bad samples are listed too, and their replacements are not. The position does not change.

        Args:
            step: The step in the epoch, counted from 0.
            epoch: The epoch.
            start: The position from which steps are counted, as for `rebuild`.

        Returns:
            One description for each sample, in the order of the batch. That of a pack names all
            its documents.

        Raises:
            ValueError: If the epoch has no such step.

        Example:
            >>> loader = stoker.Loader(stoker.open("imagenet/train-*.tar"), batch_size=16)
            >>> loader.records(2)[0].rpartition("/")[2]
            "train-002.tar, key '00032'"
        """
        request = self._request(step, epoch, start)
        node = self._builder.node
        return [node.describe(row, request.shuffle, sys.maxsize) for row in request.rows.tolist()]

    def _request(self, step: int, epoch: int, start: int) -> Request:
        cursor = self._cursor_at(step, epoch, start)
        task = Task(cursor.order, cursor.epoch, cursor.position, 1)
        return self._builder.request(task, self._builder.positions(task)[0], INLINE)

    def _cursor_at(self, step: int, epoch: int, start: int) -> Cursor:
        self._refresh_rank()
        epoch, step = check_count("epoch", epoch, 0), check_count("step", step, 0)
        first = Cursor(self._cursor.order, epoch, check_count("start", start, 0))
        if step >= (steps := self._sampler.count(first, step + 1)):
            raise OptionError(f"There is no step {step}: the epoch has {steps:,}, counted from 0.")
        return replace(first, position=first.position + step * self._sampler.stride)

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's position, to save with a checkpoint.

        The state counts the batches that your loop has received, and not those that were only
        prefetched. The first call hashes the files, or samples of them if they are large.

        Returns:
            A small dict of JSON data, which is the same on every rank.

        Raises:
            StateError: If the workers of a torch `DataLoader` have read from copies of this
                loader, because its own position is then out of date.
            StorageError: If the files cannot be read.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> batch = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["position"]
            (0, 4)
        """
        self._refresh_rank()
        self._copy_tracker.check_unread(self._cursor, self._rank_resolver.process_rank)
        save_token_counts(only_if_cheap=True)
        return self._serializer.save(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at the next sample of a saved state, without replaying any batch.

        The batch size and the number of ranks may differ from those of the loader that saved the
        state. The state's `seed`, `shuffle` and `lanes` override this loader's own. A blend may
        differ from the saved one in everything that has not been delivered; see `phases`.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateError: If the state is damaged, was saved on other data, was saved within an epoch
                with another `Budget` or other batches of one shape, or is in a later release's
                format.
            StorageError: If the files cannot be read.

        Example:
            >>> data = stoker.open({"x": np.arange(10)})
            >>> loader = stoker.Loader(data, batch_size=4)
            >>> batch = next(iter(loader))
            >>> resumed = stoker.Loader(data, batch_size=3)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"].tolist() for batch in resumed]
            [[4, 5, 6], [7, 8, 9]]
        """
        self._refresh_rank()
        self._seek(self._adopt(self._serializer.load(state)))
        self._auto_lanes = False
        if (order := self._cursor.order).shuffle:
            blocks = self._builder.node.blocks_in_use()
            warn_if_over_budget(blocks, order.lanes, self._sampler.world_size)

    def stats(self) -> Stats:
        """Reports whether training has waited for data, the slowest stage, and what to change.

        Returns:
            A dict of counts, timings and advice. Print it for a short report, or call its
            `save_trace(path)` method for a timeline.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> batches = list(loader)
            >>> stats = loader.stats()
            >>> stats["batches"], stats["samples"], stats["left_out"]
            (3, 10, 0)
        """
        sources = source_stats(node := self._builder.node, self._sampler, self._cursor)
        has_pictures = any(feature.kind == "pixels" for feature in features_used(node))
        return Stats(self._counters, self._profiler, sources, has_pictures)

    def close(self) -> None:
        """Stops all background threads and worker processes.

        The loader stays usable. A later loop starts them again, at the same position.

        Example:
            >>> loader = stoker.Loader(stoker.open({"x": np.arange(10)}), batch_size=4)
            >>> batch = next(iter(loader))
            >>> loader.close()
            >>> next(iter(loader))["x"]
            array([4, 5, 6, 7])
        """
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        self._executor.close()
        end_fetcher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
