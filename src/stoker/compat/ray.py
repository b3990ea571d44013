"""Reads a Stoker dataset as a Ray Data dataset."""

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

_ray_data = require("ray.data", "ray")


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
    """Turns one epoch of a dataset into a Ray Data dataset, which Ray's workers decode.

    Ray Data keeps the order of the samples only if its `preserve_order` option is set.

    Args:
        data: The dataset. Its values are read in the NumPy format.
        batch_size: The number of rows to decode at a time.
        shuffle: Whether to shuffle the rows.
        seed: The seed of the shuffle, random crops and random `map` functions.
        epoch: The epoch whose order and random values to use.
        on_error: `"raise"` raises on a bad sample. `"skip"` and `"replace"` both leave it out.
        max_errors: How many bad samples each read task may leave out.
        **read_options: Passed to `ray.data.read_datasource`, such as `override_num_blocks`.

    Returns:
        A `ray.data.Dataset` of the valid samples that a loader with these settings would yield.

    Raises:
        ValueError: If `data` is not a Stoker dataset, or another argument is invalid.

    Example:
        With a Ray cluster running:

        >>> from stoker.compat.ray import read
        >>> read(stoker.open("imagenet/train-*.tar"), shuffle=True).count()  # doctest: +SKIP
        64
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
        group_by_shape=False,
    )
    loader.set_epoch(epoch)
    return _ray_data.read_datasource(
        _StokerDatasource(loader, batch_size, on_error != "raise"), **read_options
    )


class _StokerDatasource(_ray_data.Datasource):  # type: ignore[name-defined]
    def __init__(self, loader: Loader, batch_size: int, may_skip_rows: bool) -> None:
        super().__init__()
        self._loader, self._batch_size, self._may_skip_rows = loader, batch_size, may_skip_rows
        self._state = loader.state_dict()

    def get_name(self) -> str:
        return "Stoker"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        steps = len(self._loader)
        num_tasks = max(min(parallelism, steps), 1)
        tasks = []
        for first_step, end_step in pairwise(
            steps * task // num_tasks for task in range(num_tasks + 1)
        ):
            start = first_step * self._batch_size
            rows = min(end_step * self._batch_size, self._state["rows"]) - start
            metadata = _ray_data.block.BlockMetadata(
                num_rows=None if self._may_skip_rows else rows,
                size_bytes=None,
                input_files=None,
                exec_stats=None,
            )
            read_blocks = partial(
                _read_blocks,
                self._loader,
                {**self._state, "position": start},
                end_step - first_step,
            )
            tasks.append(
                _ray_data.ReadTask(read_blocks, metadata, per_task_row_limit=per_task_row_limit)
            )
        return tasks


def _read_blocks(loader: Loader, state: dict[str, Any], steps: int) -> Iterator[Any]:
    with copy.copy(loader) as task_loader:
        task_loader.load_state_dict(state)
        for batch in islice(task_loader, steps):
            if not batch.valid.any():
                continue
            fields = (
                batch if batch.valid.all() else columns.take(batch, np.flatnonzero(batch.valid))
            )
            # Ray takes a nested field as one dict for each row.
            yield _ray_data.block.BlockAccessor.batch_to_block(
                {name: columns.split(c) if isinstance(c, dict) else c for name, c in fields.items()}
            )
