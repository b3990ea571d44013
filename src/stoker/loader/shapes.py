"""The sampler that gives batches in which all pictures have the same shape."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np

from stoker.columns import Ints
from stoker.dataset.ops.shapes import Shapes
from stoker.dataset.request import Shuffle
from stoker.loader.planned import PlannedSampler
from stoker.loader.state import Batching
from stoker.order.budget import BatchPlan, default_window, group_count
from stoker.order.shapes import ShapePlan
from stoker.storage.files import digest


@dataclass(frozen=True)
class ShapeSampler(PlannedSampler):
    """Deals batches of one shape. `last` also applies to each shape's short batch."""

    shapes: Shapes
    batch_size: int

    def batching(self, lanes: int, world_size: int) -> Batching:
        window = default_window(np.ones(1, np.int64), self.batch_size)
        sizes = digest(json.dumps(self.shapes.digest).encode())
        return Batching("", float(self.batch_size), window, group_count(lanes, world_size), sizes)

    def _new_plan(self, batching: Batching, shuffle: Shuffle | None, first_group: int) -> BatchPlan:
        node, shapes = self.node, self.shapes
        return ShapePlan(
            lambda positions: shapes.at(node.rows_at(positions, shuffle), shuffle),
            self.rows,
            self.batch_size,
            batching.window,
            batching.groups,
            first_group,
            self.last != "drop",
        )

    def _padded(self, positions: Ints) -> Ints:
        # Every filler has a position of its own, and so its own random key.
        turns, indices = np.divmod(np.arange(self.batch_size), len(positions))
        return positions[indices] + turns * self.rows
