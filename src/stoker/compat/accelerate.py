"""Support for training and evaluating with Hugging Face Accelerate."""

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


def prepare(accelerator: Any, loader: Loader) -> _PreparedLoader:
    """Prepares a loader as `accelerator.prepare` does a torch `DataLoader`, without sharding it.

    A loader already reads only its own rank's share. After this call:

    - Batches arrive on the accelerator's device.
    - `save_state` and `load_state` include the loader's state.
    - `accumulate` steps the optimizer at the end of an epoch.
    - `gather_for_metrics` leaves out the samples that are false in `batch.valid`, and accepts
      batches that differ in size between ranks.

    Give the length of a learning-rate schedule in optimizer steps, such as `epochs * len(loader)`,
    and do not multiply it by the number of processes.

    Args:
        accelerator: The `accelerate.Accelerator`.
        loader: The loader to wrap.

    Returns:
        An iterable of batches that has the loader's length, methods and attributes.

    Raises:
        ValueError: If `loader` is not a `stoker.Loader`, or is what this function returned.

    Example:
        >>> from accelerate import Accelerator
        >>> from stoker.compat.accelerate import prepare
        >>> data = stoker.open({"x": np.arange(3)}).with_format("torch")
        >>> accelerator = Accelerator(cpu=True)
        >>> for batch in prepare(accelerator, stoker.Loader(data, batch_size=2, last="pad")):
        ...     print(accelerator.gather_for_metrics(batch["x"]))
        tensor([0, 1])
        tensor([2])
    """
    if not isinstance(loader, Loader):
        raise OptionError(
            f"Pass a stoker.Loader that is not yet prepared, not a {type(loader).__name__}."
        )
    accelerator.register_for_checkpointing(loader)
    if not isinstance(accelerator.gather_for_metrics, _GatherValid):
        accelerator.gather_for_metrics = _GatherValid(accelerator, accelerator.gather_for_metrics)
    return _PreparedLoader(accelerator, loader)


class _PreparedLoader:
    """Wraps a loader with the attributes that Accelerate reads from its active data loader.

    Accelerate's own wrapper fetches one batch ahead to detect the last one, which would put the
    saved state ahead too. This one detects the last batch from the change of epoch.
    """

    # Accelerate drops this many samples from the end of the last gathered batch. Fillers can be
    # anywhere in a batch, so `_GatherValid` removes them instead.
    remainder = 0

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self.end_of_dataloader = False
        self._valid: NDArray[np.bool_] = np.ones(0, bool)  # The latest batch's `valid`.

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
    """`gather_for_metrics` for batches that may hold fillers and differ in size between ranks."""

    accelerator: Any
    gather: Callable[..., Any]

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        import torch

        utils = importlib.import_module("accelerate.utils")
        gather_object, recursively_apply = utils.gather_object, utils.recursively_apply
        loader = self.accelerator.gradient_state.active_dataloader
        if not isinstance(loader, _PreparedLoader):
            return self.gather(input_data, use_gather_object)
        valid = loader._valid
        batch_summaries = set(gather_object([(len(valid), bool(valid.all()))]))
        if batch_summaries == {(len(valid), True)}:
            return self.gather(input_data, use_gather_object)

        def gather_tensor(tensor: Any) -> Any:
            local = torch.atleast_1d(tensor.detach().cpu())
            if tensor.shape[:1] == valid.shape:
                local = local[torch.from_numpy(valid)]
            return torch.cat(gather_object([local.clone()])).to(tensor.device)

        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if not use_gather_object:
            return recursively_apply(gather_tensor, input_data)
        is_sequence = isinstance(input_data, list | tuple | np.ndarray | torch.Tensor)
        if is_sequence and len(input_data) == len(valid):
            input_data = [
                item for item, is_valid in zip(input_data, valid, strict=True) if is_valid
            ]
        return gather_object(input_data)
