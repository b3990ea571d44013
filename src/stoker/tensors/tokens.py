"""Pads a batch's lists of tokens, and finds where the documents of its packs start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Ints
from stoker.errors import OptionError

Flags: TypeAlias = NDArray[np.bool_]


class Padded(NamedTuple):
    """Lists of integers, padded on the right with zeros to the longest one."""

    values: NDArray[Any]
    lengths: Ints

    @property
    def present(self) -> Flags:
        """True for each value that is not padding."""
        return np.arange(self.values.shape[1]) < self.lengths[:, None]


def padded(column: Any, name: str) -> Padded:
    """Pads a batch of lists, in any layout of `stoker.Sequence` or as `map` returned it."""
    if isinstance(column, dict) and "values" in column:
        values = _array(column["values"])
        if "lengths" in column:
            return _checked(Padded(values, _array(column["lengths"])), name)
        return _pad(values, np.diff(_array(column["offsets"])), name)
    if not isinstance(column, list):
        values = _array(column)
        if values.ndim != 2:
            raise _not_tokens_error(name)
        return _checked(Padded(values, np.full(len(values), values.shape[1])), name)
    rows = list(map(_array, column))
    if any(row.ndim != 1 for row in rows):
        raise _not_tokens_error(name)
    # An empty Python list becomes an array of floats, so empty rows are left out.
    values = np.concatenate([row for row in rows if len(row)] or [np.zeros(0, np.int64)])
    return _pad(values, np.array(list(map(len, rows)), np.int64), name)


def _array(value: Any) -> NDArray[Any]:
    return columns.to_numpy(value) if columns.is_tensor(value) else np.asarray(value)


def _pad(values: NDArray[Any], lengths: Ints, name: str) -> Padded:
    if values.ndim != 1:
        raise _not_tokens_error(name)
    out = np.zeros((len(lengths), lengths.max(initial=1)), values.dtype)
    lists = _checked(Padded(out, lengths), name)
    out[lists.present] = values
    return lists


def _checked(lists: Padded, name: str) -> Padded:
    if lists.values.dtype.kind not in "biu" or lists.values.ndim != 2:
        raise _not_tokens_error(name)
    return lists


def _not_tokens_error(name: str) -> OptionError:
    return OptionError(
        f"Field {name!r} must hold a list of integers in each row, one for each token, and no "
        'nulls. For other data, such as one label for each row, use with_format("torch").'
    )


def segment_starts(values: Mapping[str, Any], real: Flags | None = None) -> Flags | None:
    """Marks the first token of each segment of a batch. Returns None if the rows are not packs.

    A run of padding, which is false in `real`, is a segment of its own.
    """
    name = next((name for name in ("segment_ids", "position_ids") if name in values), None)
    if name is None:
        return None
    numbers = padded(values[name], name)
    if real is None:
        real = padded(values["mask"], "mask").values != 0 if "mask" in values else numbers.present
    before, after = numbers.values[:, :-1], numbers.values[:, 1:]
    continues = after == (before if name == "segment_ids" else before + 1)
    starts = np.ones(real.shape, bool)
    starts[:, 1:] = (real[:, 1:] != real[:, :-1]) | (real[:, 1:] & ~continues)
    return starts


def cumulative_lengths(starts: Flags) -> tuple[NDArray[np.int32], int]:
    """Returns the bounds of the segments in the flattened batch, and the longest one's length."""
    bounds = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
    return bounds, int(np.diff(bounds).max(initial=0))
