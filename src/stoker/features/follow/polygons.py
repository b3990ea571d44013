"""Clips many convex polygons at once. They are arrays (polygons, vertices, 2)."""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.transforms.plan import Floats


def of_boxes(low: Floats, high: Floats) -> Floats:
    """Returns the four corners of each box, given its least and greatest (x, y)."""
    return np.hstack([low, high])[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def areas(polygons: Floats) -> Floats:
    x, y = polygons[..., 0], polygons[..., 1]
    return np.abs((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(axis=1)) / 2


def clip(polygons: Floats, extents: Any) -> Floats:
    """Returns the part of each polygon that lies between (0, 0) and its (width, height).

    The results have four more vertices, some of them repeated. An empty one is a single point.
    """
    for axis in (0, 1):
        polygons = _cut(polygons, polygons[..., axis])
        polygons = _cut(polygons, extents[:, axis, None] - polygons[..., axis])
    return polygons.clip(0, extents[:, None])


def _cut(polygons: Floats, distances: Floats) -> Floats:
    """Keeps the part in which the distance from a line is not negative (Sutherland-Hodgman)."""
    count, vertices = distances.shape
    following, inside = np.roll(distances, -1, 1), distances >= 0
    crosses = inside != (following >= 0)
    shares = distances / np.where(crosses, distances - following, 1)
    crossings = polygons + shares[..., None] * (np.roll(polygons, -1, 1) - polygons)
    # Each edge gives its start if that is inside, and then its crossing if it has one.
    points = np.stack([polygons, crossings], axis=2).reshape(count, 2 * vertices, 2)
    kept = np.stack([inside, crosses], axis=2).reshape(count, 2 * vertices)
    places = np.minimum(np.arange(vertices + 1), np.maximum(kept.sum(axis=1, keepdims=True) - 1, 0))
    order = np.take_along_axis(np.argsort(~kept, axis=1, kind="stable"), places, axis=1)
    return np.take_along_axis(points, order[..., None], axis=1)
