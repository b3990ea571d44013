"""A loader under Hugging Face Accelerate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stoker.errors import OptionError
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Loader) -> _Prepared:
    """What `accelerator.prepare` does for a torch `DataLoader`, but for the sharding.

    Batches arrive on the accelerator's device, the loader's state goes into `save_state`, and
    `accumulate` steps the optimizer at the end of an epoch.
    """
    if not isinstance(loader, Loader):
        raise OptionError(f"Pass a stoker.Loader, once, not a {type(loader).__name__}.")
    accelerator.register_for_checkpointing(loader)
    return _Prepared(accelerator, loader)


class _Prepared:
    """Accelerate's own wrapper fetches a batch ahead to find the last; here the epoch tells."""

    # Nothing for `gather_for_metrics` to cut off: filler is marked, and need not come last.
    remainder = 0

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self.end_of_dataloader = False

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, epoch = self._accelerator, self._loader.epoch
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self._loader:
                self.end_of_dataloader = self._loader.epoch != epoch
                if accelerator.device_placement:
                    batch = batch.to(accelerator.device, accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)
