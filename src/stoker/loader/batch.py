"""`Batch`, the dict that a loader yields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, is_tensor


class Batch(dict[str, Any]):
    """One step's samples: a dict from field names to arrays, tensors or lists.

    The loader never overwrites a batch's memory, so you can keep or modify it. The attributes are
    NumPy arrays in every tensor format, with one entry for each sample.

    Attributes:
        ids: The row number of each sample in the dataset.
        valid: False for a filler, which is a sample that only completes a step or replaces a bad
            sample. Weight losses and metrics by this to count each row exactly once.
        sources: In a blend, the index of the dataset that each sample came from. Otherwise None.
        source_ids: In a blend, each sample's row number in that dataset. Otherwise None.

    Example:
        >>> data = stoker.open({"x": np.array([10, 20, 30])})
        >>> first, last = stoker.Loader(data, batch_size=2, last="pad")
        >>> last["x"], last.ids, last.valid
        (array([30, 10]), array([2, 0]), array([ True, False]))
    """

    ids: Ints
    valid: NDArray[np.bool_]
    sources: Ints | None = None
    source_ids: Ints | None = None

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """Moves the batch's torch tensors to a device, including those in nested dicts and lists.

        Lightning and Accelerate call this method, so a batch keeps its attributes under them.

        Args:
            device: A torch device, or its name.
            non_blocking: As for `torch.Tensor.to`. A copy from pinned memory to CUDA never blocks.

        Returns:
            A new batch. Its attributes, such as `ids` and `valid`, stay NumPy arrays.

        Example:
            >>> data = stoker.open({"x": np.arange(4)}).with_format("torch")
            >>> batch = next(iter(stoker.Loader(data, batch_size=2))).to("cpu")
            >>> batch["x"], batch.ids
            (tensor([0, 1]), array([0, 1]))
        """
        return self._with_fields(_to_device(dict(self), device, non_blocking))

    def copy(self) -> Batch:
        """Makes a shallow copy.

        Returns:
            A new batch with the same values and attributes.

        Example:
            >>> batch = next(iter(stoker.Loader(stoker.open({"x": np.arange(4)}), batch_size=2)))
            >>> batch.copy().ids
            array([0, 1])
        """
        return self._with_fields(self)

    def _with_fields(self, fields: Mapping[str, Any]) -> Batch:
        batch = Batch(fields)
        vars(batch).update(vars(self))
        return batch


def _to_device(value: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(value, dict):
        return {key: _to_device(item, device, non_blocking) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_to_device(item, device, non_blocking) for item in value)
    if is_tensor(value):
        # Lightning passes no `non_blocking`, and a copy from pinned memory to CUDA needs no wait.
        pinned = str(device).startswith("cuda") and value.is_cpu and value.is_pinned()
        return value.to(device, non_blocking=non_blocking or pinned)
    return value.to(device) if callable(getattr(value, "to", None)) else value
