"""A loader under Hugging Face Accelerate."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Loader) -> _Prepared:
    """What `accelerator.prepare` does for a torch `DataLoader`, but for the sharding.

    Batches arrive on the accelerator's device, the loader's state goes into `save_state`,
    `accumulate` steps the optimizer at the end of an epoch, and `gather_for_metrics` leaves out
    the samples that are not valid.
    """
    if not isinstance(loader, Loader):
        raise OptionError(f"Pass a stoker.Loader, once, not a {type(loader).__name__}.")
    accelerator.register_for_checkpointing(loader)
    if not isinstance(accelerator.gather_for_metrics, _GatherValid):
        accelerator.gather_for_metrics = _GatherValid(accelerator, accelerator.gather_for_metrics)
    return _Prepared(accelerator, loader)


class _Prepared:
    """Accelerate's own wrapper fetches a batch ahead to find the last; here the epoch tells."""

    # Accelerate would cut this many samples off the end, but filler need not come last.
    remainder = 0

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self.end_of_dataloader = False
        self._valid: NDArray[np.bool_] = np.ones(0, bool)  # Of the latest batch.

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
                self._valid = batch.valid
                if accelerator.device_placement:
                    batch = batch.to(accelerator.device, accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)


@dataclass
class _GatherValid:
    """`gather_for_metrics` for batches that may hold filler and differ in size between ranks."""

    accelerator: Any
    gather: Callable[..., Any]

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        import torch

        utils = importlib.import_module("accelerate.utils")
        gather_object, recursively_apply = utils.gather_object, utils.recursively_apply
        loader = self.accelerator.gradient_state.active_dataloader
        if not isinstance(loader, _Prepared):
            return self.gather(input_data, use_gather_object)
        valid = loader._valid
        shapes = set(gather_object([(len(valid), bool(valid.all()))]))
        if shapes == {(len(valid), True)}:
            return self.gather(input_data, use_gather_object)

        def gathered(tensor: Any) -> Any:
            own = torch.atleast_1d(tensor.detach().cpu())
            if tensor.shape[:1] == valid.shape:
                own = own[torch.from_numpy(valid)]
            return torch.cat(gather_object([own.clone()])).to(tensor.device)

        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if not use_gather_object:
            return recursively_apply(gathered, input_data)
        rows = isinstance(input_data, list | tuple | np.ndarray | torch.Tensor)
        if rows and len(input_data) == len(valid):
            input_data = [item for item, counts in zip(input_data, valid, strict=True) if counts]
        return gather_object(input_data)
