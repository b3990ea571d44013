"""Batches of audio that is padded to one length.

A row is a dict of its "values", whose last axis is time, their "lengths" and perhaps more numbers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker import columns, memory
from stoker.columns import Column, Nullable
from stoker.errors import OptionError


def holds_rows(column: Column) -> bool:
    """Whether this is a list of such rows, as a function given to `map` passes on."""
    rows = column.values if isinstance(column, Nullable) else column
    return isinstance(rows, list) and all(
        isinstance(row, dict) and "lengths" in row and getattr(row.get("values"), "ndim", 0)
        for row in rows
    )


def batch(column: Column, empty_shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns a column as one dict of arrays. A null row has zeros, and so a length of 0.

    `empty_shape` is the shape of a row's values if all rows are null.
    """
    parts = column.values if isinstance(column, Nullable) else column
    if isinstance(parts, list):
        names = parts[0] if parts else ["values", "lengths"]
        parts = {name: [_to_numpy(row.get(name)) for row in parts] for name in names}
        for row, length in zip(parts["values"], parts["lengths"], strict=True):
            if length > max(row.shape):
                raise OptionError(
                    f'map gave audio "values" of the shape {row.shape}, but "lengths" is {length}. '
                    'A function that changes the length must also set "lengths".'
                )
    values = parts["values"]
    if not (isinstance(values, np.ndarray) and len(values)):
        values = _stack(values, empty_shape)
    others = {name: np.asarray(part) for name, part in parts.items() if name != "values"}
    arrays = {"values": values, **others, "lengths": others["lengths"].astype(np.int64)}
    if not isinstance(column, Nullable):
        return arrays
    for name, present in arrays.items():
        arrays[name] = np.zeros((len(column), *present.shape[1:]), present.dtype)
        arrays[name][column.valid] = present
    return arrays


def _to_numpy(value: Any) -> Any:
    return columns.to_numpy(value) if columns.is_tensor(value) else value


def _stack(rows: Any, empty_shape: tuple[int, ...]) -> Any:
    if not len(rows):
        return np.empty((0, *empty_shape), np.float32)
    if len(shapes := {row.shape[:-1] for row in rows}) > 1:
        raise OptionError(
            f"Audio of the shapes {sorted(shapes)}, apart from time, cannot be padded into one "
            "batch. If the files' channels differ, pass mono=True or channels=2 to stoker.Audio."
        )
    longest = max(row.shape[-1] for row in rows)
    padded = memory.empty((len(rows), *rows[0].shape[:-1], longest), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[..., : row.shape[-1]] = row
        target[..., row.shape[-1] :] = 0
    return padded
