"""Hands a loader's batches to a trainer, and keeps their fillers out of losses and metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from stoker import columns
from stoker.compat.accelerate import _PreparedLoader
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader


class TrainerLoader(_PreparedLoader):
    """What a trainer loops over in place of a `DataLoader`. `adapt` is applied to each batch."""

    def __init__(self, accelerator: Any, loader: Loader, adapt: Callable[[Batch], Batch]) -> None:
        super().__init__(accelerator, loader)
        self._adapt = adapt

    @property
    def rows(self) -> int:
        return self._loader._sampler.rows

    def set_epoch(self, epoch: int) -> None:
        """Ignores the trainer's number for the epoch, which `TrainingRun` translates."""

    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            yield self._adapt(batch)


class EvaluationLoader(TrainerLoader):
    """Reads epoch 0 in every loop, so that evaluations are comparable. The loader does not move."""

    def __len__(self) -> int:
        with self._at_start():
            return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        with self._at_start():
            yield from super().__iter__()

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        with keeping_position(self._loader):
            self._loader._restart(0)
            yield


@contextmanager
def keeping_position(loader: Loader) -> Iterator[None]:
    """Moves the loader back to its current position at the end of the block."""
    loader._refresh_rank()
    cursor = loader._cursor
    try:
        yield
    finally:
        loader._seek(cursor)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object's attribute another value until the end of the block."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)


def has_masked_labels(batch: Batch) -> bool:
    """Whether the batch is of the "transformers" format, whose labels leave out the fillers."""
    return batch.get("use_cache") is False and "labels" in batch


def without_fillers(batch: Batch) -> Batch:
    """Keeps the valid samples. If there are none, it keeps one, as every rank must run a step."""
    if batch.valid.all():
        return batch
    rows = np.flatnonzero(batch.valid) if batch.valid.any() else np.zeros(1, np.int64)
    size = len(batch.valid)

    def take(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take(item) for name, item in value.items()}
        has_rows = isinstance(value, list) or getattr(value, "ndim", 0) > 0
        if not has_rows or len(value) % size:
            return value
        # A batch of preference pairs has all chosen rows, and then all rejected rows.
        return columns.take(value, (np.arange(0, len(value), size)[:, None] + rows).ravel())

    kept = batch._with_fields(take(batch))
    vars(kept).update(take(vars(batch)))
    return kept


def gather_uneven(gather: Callable[[Any], Any], data: Any, contributes: bool) -> Any:
    """Gathers tensors whose first axes differ between ranks, with a `gather` that needs equal ones.

    A rank that passes `contributes=False` takes part, but adds nothing to the result.
    """

    def gather_tensor(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)[: None if contributes else 0]
        sizes = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = tensor.new_zeros((max(*sizes, 1), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        parts = gather(padded).split(len(padded))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    return recursively_apply(gather_tensor, data, error_on_other_type=True)
