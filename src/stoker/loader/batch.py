"""What a loader yields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, is_tensor


class Batch(dict[str, Any]):
    """A dict of fields, with the dataset row of each sample and whether it counts."""

    ids: Ints
    valid: NDArray[np.bool_]  # False for filler and substitutes.
    # From a blend: the number of each sample's dataset, and its row there.
    sources: Ints | None = None
    source_ids: Ints | None = None

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """The batch with its torch tensors on a device. `ids` and `valid` stay NumPy arrays.

        Lightning and Accelerate call this where they would otherwise rebuild a bare dict.
        """
        return self._holding(_moved(dict(self), device, non_blocking))

    def copy(self) -> Batch:
        return self._holding(self)

    def _holding(self, fields: Mapping[str, Any]) -> Batch:
        batch = Batch(fields)
        vars(batch).update(vars(self))
        return batch


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device, non_blocking) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device, non_blocking) for item in value)
    if is_tensor(value):
        # Lightning passes no `non_blocking`, and a copy from pinned memory to CUDA needs no wait.
        pinned = str(device).startswith("cuda") and value.is_cpu and value.is_pinned()
        return value.to(device, non_blocking=non_blocking or pinned)
    return value.to(device) if callable(getattr(value, "to", None)) else value
