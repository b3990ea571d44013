"""A dataset as a source of Ray Data."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from stoker import columns
from stoker.dataset.dataset import Dataset
from stoker.errors import OptionError, require
from stoker.loader.builder import OnError
from stoker.loader.loader import Loader

__all__ = ["read"]

_data = require("ray.data", "ray")


def read(
    data: Dataset,
    *,
    batch_size: int = 256,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    on_error: OnError = "raise",
    max_errors: int = 1000,
    **read_options: Any,
) -> Any:
    """A `ray.data.Dataset` of the valid samples that a loader with these settings would give.

    `batch_size` rows are decoded at a time. `read_options` go to `ray.data.read_datasource`.
    """
    if not isinstance(data, Dataset):
        raise OptionError(f"Pass a dataset from stoker.open, not a {type(data).__name__}.")
    loader = Loader(
        data.with_format("numpy"),
        batch_size,
        shuffle=shuffle,
        seed=seed,
        on_error=on_error,
        max_errors=max_errors,
        world_size=1,
        threads=1,
        prefetch=0,
    )
    loader.set_epoch(epoch)
    return _data.read_datasource(_Stoker(loader, batch_size, on_error != "raise"), **read_options)


class _Stoker(_data.Datasource):  # type: ignore[name-defined]
    def __init__(self, loader: Loader, batch_size: int, lossy: bool) -> None:
        super().__init__()
        self._loader, self._batch_size, self._lossy = loader, batch_size, lossy
        self._state = loader.state_dict()

    def get_name(self) -> str:
        return "Stoker"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        steps = len(self._loader)
        count = max(min(parallelism, steps), 1)
        tasks = []
        for first, last in pairwise(steps * task // count for task in range(count + 1)):
            start = first * self._batch_size
            rows = min(last * self._batch_size, self._state["rows"]) - start
            about = _data.block.BlockMetadata(
                num_rows=None if self._lossy else rows,
                size_bytes=None,
                input_files=None,
                exec_stats=None,
            )
            work = partial(_blocks, self._loader, {**self._state, "position": start}, last - first)
            tasks.append(_data.ReadTask(work, about, per_task_row_limit=per_task_row_limit))
        return tasks


def _blocks(loader: Loader, state: dict[str, Any], steps: int) -> Iterator[Any]:
    with copy.copy(loader) as own:
        own.load_state_dict(state)
        for batch in islice(own, steps):
            if not batch.valid.any():
                continue
            fields = (
                batch if batch.valid.all() else columns.take(batch, np.flatnonzero(batch.valid))
            )
            # Ray takes a nested field as one dict a row.
            yield _data.block.BlockAccessor.batch_to_block(
                {name: columns.split(c) if isinstance(c, dict) else c for name, c in fields.items()}
            )
