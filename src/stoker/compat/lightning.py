"""Loaders under Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import require
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

__all__ = ["LoaderCallback"]


class LoaderCallback(require("lightning.pytorch", "lightning").Callback):  # type: ignore[misc]
    """Mends three things that the trainer assumes, and that do not hold for a `stoker.Loader`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Precisions such as "bf16-true" rebuild each batch as if it were a bare dict."""
        plugin = trainer.precision_plugin
        if not isinstance(plugin.convert_input, _KeepingAttributes):
            plugin.convert_input = _KeepingAttributes(plugin.convert_input)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """The trainer resumes an epoch by counting steps, whose size changes with the ranks."""
        loader = trainer.train_dataloader
        if not isinstance(loader, Loader) or trainer.num_training_batches != len(loader):
            return
        if position := loader.state_dict()["position"]:
            progress = trainer.fit_loop.epoch_loop.batch_progress.current
            shift = len(loader) - loader._steps.count(position) - progress.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress, name, getattr(progress, name) + shift)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.predict_dataloaders)


def _rewind(loaders: Any) -> None:
    """The sanity check and the `limit_*_batches` options leave an evaluation half read."""
    for loader in _leaves(loaders, Loader):
        loader.load_state_dict({**loader.state_dict(), "position": 0})


@dataclass
class _KeepingAttributes:
    convert: Callable[[Any], Any]

    def __call__(self, data: Any) -> Any:
        converted = self.convert(data)
        for old, new in zip(_leaves(data, Batch), _leaves(converted, Batch), strict=False):
            vars(new).update(vars(old))
        return converted


def _leaves(tree: Any, kind: type) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch, kind)
