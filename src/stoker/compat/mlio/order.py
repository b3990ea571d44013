"""MLIO's order of work on a stream of instances: skip, limit, shard, sample, shuffle, batch.

No result depends on how the stream happens to be cut into chunks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from stoker.compat.mlio.instances import Instances, joined
from stoker.compat.mlio.params import DataReaderParams

Chunks: TypeAlias = Iterator[Instances]

_SAMPLE_BLOCK = 100


def skipped(chunks: Chunks, count: int) -> Chunks:
    """Gives no empty chunk."""
    for chunk in chunks:
        if len(chunk) > count:
            yield chunk[count:]
        count = max(count - len(chunk), 0)


def batches(chunks: Chunks, params: DataReaderParams, random: np.random.Generator) -> Chunks:
    """Every step after skipping. The last batch can be short."""
    if params.num_instances_to_read is not None:
        chunks = _limited(chunks, params.num_instances_to_read)
    if params.num_shards > 1:
        chunks = _sharded(chunks, params.shard_index, params.num_shards)
    if params.sample_ratio is not None:
        chunks = _sampled(chunks, params.sample_ratio)
    if params.shuffle_instances and params.shuffle_window != 1:
        chunks = _shuffled(chunks, params.shuffle_window, random)
    for group in _in_multiples(chunks, params.batch_size):
        for start in range(0, len(group), params.batch_size):
            yield group[start : start + params.batch_size]


def _limited(chunks: Chunks, count: int) -> Chunks:
    while count > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[:count]
        count -= len(chunk)


def _sharded(chunks: Chunks, index: int, shards: int) -> Chunks:
    for chunk in chunks:
        yield joined([chunk[np.arange(index, len(chunk), shards)]])
        index = (index - len(chunk)) % shards


def _sampled(chunks: Chunks, ratio: float) -> Chunks:
    for group in _in_multiples(chunks, _SAMPLE_BLOCK):
        kept = int(round(ratio * min(len(group), _SAMPLE_BLOCK), 9))  # 0.29 * 100 is below 29.
        yield joined([group[np.flatnonzero(np.arange(len(group)) % _SAMPLE_BLOCK < kept)]])


def _shuffled(chunks: Chunks, window: int, random: np.random.Generator) -> Chunks:
    """Each newcomer pushes a random instance out of a full window. 0 is a window without end."""
    held: list[Instances] = []
    count = 0
    for chunk in chunks:
        held.append(chunk)
        count += len(chunk)
        # An exchange copies the window, so it waits for enough newcomers to be worth that.
        if window and count > window + window // 4:
            leaving, staying = _exchange(joined(held), window, random)
            held, count = [staying], window
            yield leaving
    if held:
        rest = joined(held)
        held.clear()
        if 0 < window < count:
            leaving, rest = _exchange(rest, window, random)
            yield leaving
        yield rest[np.argsort(random.random(len(rest)), kind="stable")]


def _exchange(
    held: Instances, window: int, random: np.random.Generator
) -> tuple[Instances, Instances]:
    """Those that leave, in turn, and the new window. `held` is the window, then the newcomers."""
    drawn = (random.random(len(held) - window) * window).astype(np.int64)
    slots = np.concatenate([np.arange(window), drawn])
    # Sorted by slot, each instance stands just before the one that takes its place.
    by_slot = np.argsort(slots, kind="stable")
    replaced = np.empty(len(held), np.int64)
    replaced[by_slot[1:]] = by_slot[:-1]
    return held[replaced[window:]], held[by_slot[np.cumsum(np.bincount(slots)) - 1]]


def _in_multiples(chunks: Iterable[Instances], size: int) -> Chunks:
    """Groups that hold a multiple of `size`, each as soon as it can be made, and then the rest."""
    held: list[Instances] = []
    count = 0
    for chunk in filter(len, chunks):
        if held:
            if count + len(chunk) < size:
                held.append(chunk)
                count += len(chunk)
                continue
            yield joined([*held, chunk[: size - count]])
            chunk = chunk[size - count :]
        count = len(chunk) % size
        if whole := len(chunk) - count:
            yield chunk[:whole]
        held = [chunk[whole:]] if count else []
    if held:
        yield joined(held)
