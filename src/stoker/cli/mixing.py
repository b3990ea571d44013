"""Measures how well the default shuffle mixes a dataset, without reading any of its rows."""

from typing import Any

import numpy as np

from stoker.dataset.node import Node
from stoker.dataset.request import Shuffle
from stoker.loader.sampler import FixedBatchSampler
from stoker.loader.state import Cursor, Order
from stoker.order.lanes import choose_lanes, open_bytes
from stoker.storage.cache import configured_cache_limit

_BATCH_SIZE, _CLASSES, _SAMPLED_STEPS = 256, 1000, 16
_WORLD_SIZES = 1, 8


def measure_mixing(node: Node) -> list[dict[str, Any]]:
    """Counts the classes in a rank's batch for some world sizes, as if the rows were sorted."""
    if not len(node) or node.blended:
        return []
    blocks, results = node.blocks_in_use(), []
    for world_size in _WORLD_SIZES:
        lanes = choose_lanes(blocks, world_size, _BATCH_SIZE, configured_cache_limit())
        results.append(
            {
                "world_size": world_size,
                "lanes": lanes,
                "bytes_in_use": open_bytes(blocks, lanes, world_size),
                "classes": _classes_in_batch(node, lanes, world_size),
                "true_shuffle_classes": _classes_in_batch(node, 0, world_size),
            }
        )
    return results


def _classes_in_batch(node: Node, lanes: int, world_size: int) -> int:
    sampler = FixedBatchSampler(len(node), _BATCH_SIZE, 0, world_size, "short")
    order, counts = Order(0, True, lanes), []
    steps = sampler.count(Cursor(order))
    for step in sorted({steps * n // _SAMPLED_STEPS for n in range(_SAMPLED_STEPS)}):
        positions, _ = sampler.positions(Cursor(order, 0, step * sampler.stride), 1, 0)
        rows = node.rows_at(positions % len(node), Shuffle.of(0, 0, lanes))
        counts.append(len(np.unique((rows * (_CLASSES / len(node))).astype(np.int64))))
    return round(float(np.mean(counts)))


def mixing_lines(results: list[dict[str, Any]]) -> list[str]:
    """Returns the report's lines on the shuffle."""
    if not any(result["lanes"] for result in results):
        return ["Shuffle A true shuffle"] if results else []
    lines = [
        f"Shuffle If the rows are sorted into {_CLASSES:,} classes, a batch of {_BATCH_SIZE} has:"
    ]
    for result in results:
        ranks = "one rank" if result["world_size"] == 1 else f"{result['world_size']} ranks"
        how = (
            f"against {result['true_shuffle_classes']} in a true shuffle "
            f"({result['lanes']:,} lanes, {result['bytes_in_use'] / 1e9:.1f} GB in use on a rank)"
            if result["lanes"]
            else "in a true shuffle"
        )
        lines.append(f"        {result['classes']} classes on {ranks}, {how}")
    return lines
