"""The readers' interface, and the life of an epoch."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from stoker.compat.mlio import order
from stoker.compat.mlio.decoding import Format, Made, make
from stoker.compat.mlio.errors import log
from stoker.compat.mlio.example import Example, Schema
from stoker.compat.mlio.params import DataReaderParams, check
from stoker.compat.mlio.prefetch import Ahead
from stoker.loader.cores import default_threads


class DataReader:
    """Reads a dataset in batches. A subclass that gives `read_example` can be iterated."""

    def read_example(self) -> Example | None:
        """The next example, or None at the end."""
        raise NotImplementedError

    def peek_example(self) -> Example | None:
        """The example that `read_example` will return."""
        raise NotImplementedError

    def read_schema(self) -> Schema | None:
        raise NotImplementedError

    def reset(self) -> None:
        """Goes back to the start of the dataset."""
        raise NotImplementedError

    @property
    def num_bytes_read(self) -> int:
        """The size of the instances read since the start, without headers and comments."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Example]:
        return iter(self.read_example, None)


@dataclass
class _Job:
    """All that the threads use. The first epoch's schema holds for the later ones."""

    format: Format
    params: DataReaderParams
    schema: Schema | None = None

    def tasks(self, random: np.random.Generator) -> Generator[Callable[[], Made]]:
        """One task that only tells that the schema is known, and then one for each batch."""
        format, params = self.format, self.params
        with closing(format.instances(params.dataset)) as instances:
            chunks = order.skipped(instances, params.num_instances_to_skip)
            first = next(chunks, None)
            if self.schema is None:
                where = format.describe(first, 0, params.dataset) if first else "The dataset"
                record = first[:1].records if first else None
                self.schema = format.schema(record, params.batch_size, where)
            yield partial(Made, None, 0, [])
            if first and self.schema:
                for batch in order.batches(chain([first], chunks), params, random):
                    yield partial(make, format, self.schema, params, batch)


class FormatReader(DataReader):
    def __init__(self, params: DataReaderParams, format: Format) -> None:
        check(params)
        self._job = _Job(format, replace(params, dataset=list(params.dataset)))
        self._seed = secrets.randbits(64) if params.shuffle_seed is None else params.shuffle_seed
        self._epoch = self._bytes_read = 0
        self._ahead: Ahead[Made] | None = None
        self._peeked: Example | None = None

    def read_example(self) -> Example | None:
        example, self._peeked = self._peek(), None
        return example

    def peek_example(self) -> Example | None:
        return self._peek()

    def read_schema(self) -> Schema | None:
        if self._job.schema is None:
            self._take()
        return self._job.schema

    def reset(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead, self._peeked, self._bytes_read = None, None, 0
        self._epoch += bool(self._job.params.reshuffle_each_epoch)

    @property
    def num_bytes_read(self) -> int:
        return self._bytes_read

    def _peek(self) -> Example | None:
        while self._peeked is None and self._take():
            pass
        return self._peeked

    def _take(self) -> bool:
        """Takes in the next result, unless the epoch is over."""
        if self._ahead is None:
            params = self._job.params
            depth = params.num_prefetched_examples or default_threads()
            tasks = self._job.tasks(np.random.default_rng([self._epoch, self._seed]))
            self._ahead = Ahead(self, tasks, depth, params.num_parallel_reads or depth)
        if (made := self._ahead.take()) is None:
            return False
        self._peeked = made.example
        self._bytes_read += made.size
        for warning in made.warnings:
            log.warning("%s", warning)
        return True
