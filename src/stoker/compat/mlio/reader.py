"""The interface of MLIO's readers, and the implementation that the built-in readers share."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from stoker.compat.mlio import order
from stoker.compat.mlio.decoding import DecodedBatch, Decoder, decode_batch
from stoker.compat.mlio.errors import log
from stoker.compat.mlio.example import Example, Schema
from stoker.compat.mlio.params import DataReaderParams, check
from stoker.compat.mlio.prefetch import OrderedPrefetcher
from stoker.loader.cores import default_threads


class DataReader:
    """The interface of all readers. A subclass that implements `read_example` is iterable.

    After an error, a built-in reader raises it again on every read until `reset` is called.
    """

    def read_example(self) -> Example | None:
        """Returns the next example, or None at the end of the dataset."""
        raise NotImplementedError

    def peek_example(self) -> Example | None:
        """Returns the example that `read_example` will return, without consuming it."""
        raise NotImplementedError

    def read_schema(self) -> Schema | None:
        """Returns the schema of the examples, or None if an empty dataset has none."""
        raise NotImplementedError

    def reset(self) -> None:
        """Goes back to the start of the dataset, for the next epoch."""
        raise NotImplementedError

    @property
    def num_bytes_read(self) -> int:
        """The size of the instances read in this epoch, without headers and comments."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Example]:
        return iter(self.read_example, None)


@dataclass
class _Job:
    """The state that the background threads use. The schema is found once, in the first epoch."""

    decoder: Decoder
    params: DataReaderParams
    schema: Schema | None = None

    def tasks(self, random: np.random.Generator) -> Generator[Callable[[], DecodedBatch]]:
        """Yields a task for each batch, after an empty one that signals the schema is known."""
        decoder, params = self.decoder, self.params
        with closing(decoder.instances(params.dataset)) as instances:
            chunks = order.skipped(instances, params.num_instances_to_skip)
            first_chunk = next(chunks, None)
            if self.schema is None:
                where = (
                    decoder.describe(first_chunk, 0, params.dataset)
                    if first_chunk
                    else "The dataset"
                )
                first_record = first_chunk[:1].records if first_chunk else None
                self.schema = decoder.schema(first_record, params.batch_size, where)
            yield partial(DecodedBatch, None, 0, [])
            if first_chunk and self.schema:
                for batch in order.batches(chain([first_chunk], chunks), params, random):
                    yield partial(decode_batch, decoder, self.schema, params, batch)


class StreamingReader(DataReader):
    """A reader that decodes batches in background threads, with a format's `Decoder`."""

    def __init__(self, params: DataReaderParams, decoder: Decoder) -> None:
        check(params)
        self._job = _Job(decoder, replace(params, dataset=list(params.dataset)))
        self._seed = secrets.randbits(64) if params.shuffle_seed is None else params.shuffle_seed
        self._epoch = self._bytes_read = 0
        self._prefetcher: OrderedPrefetcher[DecodedBatch] | None = None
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
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._prefetcher, self._peeked, self._bytes_read = None, None, 0
        self._epoch += bool(self._job.params.reshuffle_each_epoch)

    @property
    def num_bytes_read(self) -> int:
        return self._bytes_read

    def _peek(self) -> Example | None:
        while self._peeked is None and self._take():
            pass
        return self._peeked

    def _take(self) -> bool:
        """Consumes the next background result, and returns False at the end of the epoch."""
        if self._prefetcher is None:
            params = self._job.params
            depth = params.num_prefetched_examples or default_threads()
            tasks = self._job.tasks(np.random.default_rng([self._epoch, self._seed]))
            self._prefetcher = OrderedPrefetcher(
                self, tasks, depth, params.num_parallel_reads or depth
            )
        if (decoded := self._prefetcher.take()) is None:
            return False
        self._peeked = decoded.example
        self._bytes_read += decoded.size
        for warning in decoded.warnings:
            log.warning("%s", warning)
        return True
