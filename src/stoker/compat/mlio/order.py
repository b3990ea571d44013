"""Applies MLIO's steps to a stream of instances: skip, limit, shard, sample, shuffle and batch.

The results do not depend on how the stream is divided into chunks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from stoker.compat.mlio.instances import Instances, concat_instances
from stoker.compat.mlio.params import DataReaderParams

Chunks: TypeAlias = Iterator[Instances]

# `sample_ratio` keeps the first instances of every block of this size.
_SAMPLE_BLOCK = 100


def skipped(chunks: Chunks, count: int) -> Chunks:
    """Skips the first `count` instances. It never yields an empty chunk."""
    for chunk in chunks:
        if len(chunk) > count:
            yield chunk[count:]
        count = max(count - len(chunk), 0)


def batches(chunks: Chunks, params: DataReaderParams, rng: np.random.Generator) -> Chunks:
    """Applies all the steps that follow skipping. The last batch can be short."""
    if params.num_instances_to_read is not None:
        chunks = _limited(chunks, params.num_instances_to_read)
    if params.num_shards > 1:
        chunks = _sharded(chunks, params.shard_index, params.num_shards)
    if params.sample_ratio is not None:
        chunks = _sampled(chunks, params.sample_ratio)
    if params.shuffle_instances and params.shuffle_window != 1:
        chunks = _shuffled(chunks, params.shuffle_window, rng)
    for group in _in_multiples(chunks, params.batch_size):
        for start in range(0, len(group), params.batch_size):
            yield group[start : start + params.batch_size]


def _limited(chunks: Chunks, count: int) -> Chunks:
    while count > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[:count]
        count -= len(chunk)


def _sharded(chunks: Chunks, index: int, num_shards: int) -> Chunks:
    for chunk in chunks:
        yield concat_instances([chunk[np.arange(index, len(chunk), num_shards)]])
        index = (index - len(chunk)) % num_shards


def _sampled(chunks: Chunks, ratio: float) -> Chunks:
    for group in _in_multiples(chunks, _SAMPLE_BLOCK):
        # Round before truncating, because 0.29 * 100 is slightly below 29 in floating point.
        kept_per_block = int(round(ratio * min(len(group), _SAMPLE_BLOCK), 9))
        yield concat_instances(
            [group[np.flatnonzero(np.arange(len(group)) % _SAMPLE_BLOCK < kept_per_block)]]
        )


def _shuffled(chunks: Chunks, window: int, rng: np.random.Generator) -> Chunks:
    """Shuffles with a buffer of `window` instances, or of all of them if `window` is 0.

    Once the buffer is full, each new instance replaces a random one, which is yielded.
    """
    buffered: list[Instances] = []
    count = 0
    for chunk in chunks:
        buffered.append(chunk)
        count += len(chunk)
        # An exchange copies the whole buffer, so wait until enough new instances have arrived.
        if window and count > window + window // 4:
            leaving, staying = _exchange(concat_instances(buffered), window, rng)
            buffered, count = [staying], window
            yield leaving
    if buffered:
        rest = concat_instances(buffered)
        buffered.clear()
        if 0 < window < count:
            leaving, rest = _exchange(rest, window, rng)
            yield leaving
        yield rest[np.argsort(rng.random(len(rest)), kind="stable")]


def _exchange(
    buffered: Instances, window: int, rng: np.random.Generator
) -> tuple[Instances, Instances]:
    """Returns the instances that leave the buffer, in order, and the buffer's new contents.

    `buffered` holds the `window` instances in the buffer, followed by the new ones.
    """
    drawn_slots = (rng.random(len(buffered) - window) * window).astype(np.int64)
    slots = np.concatenate([np.arange(window), drawn_slots])
    # After sorting by slot, each instance comes directly before the one that replaces it.
    by_slot = np.argsort(slots, kind="stable")
    replaced = np.empty(len(buffered), np.int64)
    replaced[by_slot[1:]] = by_slot[:-1]
    return buffered[replaced[window:]], buffered[by_slot[np.cumsum(np.bincount(slots)) - 1]]


def _in_multiples(chunks: Iterable[Instances], size: int) -> Chunks:
    """Regroups chunks into multiples of `size` as early as possible, and yields the rest last."""
    buffered: list[Instances] = []
    count = 0
    for chunk in filter(len, chunks):
        if buffered:
            if count + len(chunk) < size:
                buffered.append(chunk)
                count += len(chunk)
                continue
            yield concat_instances([*buffered, chunk[: size - count]])
            chunk = chunk[size - count :]
        count = len(chunk) % size
        if cutoff := len(chunk) - count:
            yield chunk[:cutoff]
        buffered = [chunk[cutoff:]] if count else []
    if buffered:
        yield concat_instances(buffered)
