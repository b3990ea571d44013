"""Loaders under Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import StateError, require
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

__all__ = ["LoaderCallback"]

_KEY = "stoker_loaders"


class LoaderCallback(require("lightning.pytorch", "lightning").Callback):  # type: ignore[misc]
    """Keeps the trainer and its `stoker.Loader`s in step. Add it to `Trainer(callbacks=...)`."""

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Precisions such as "bf16-true" rebuild each batch as if it were a bare dict."""
        plugin = trainer.precision_plugin
        if not isinstance(plugin.convert_input, _KeepingAttributes):
            plugin.convert_input = _KeepingAttributes(plugin.convert_input)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The trainer saves these too, but ignores them if it takes the epoch to be over."""
        loaders = _leaves(trainer.train_dataloader, Loader)
        checkpoint[_KEY] = [loader.state_dict() for loader in loaders]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._states = checkpoint.get(_KEY, [])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        states, self._states = self._states, []
        loaders = list(_leaves(trainer.train_dataloader, Loader))
        if states and len(states) != len(loaders):
            raise StateError(
                f"The checkpoint has {len(states)} training loaders, not {len(loaders)}. "
                "Use the same ones, or load only the weights."
            )
        for loader, state in zip(loaders, states, strict=False):
            loader.load_state_dict(state)
        _recount_steps(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """`reload_dataloaders_every_n_epochs` makes new loaders, which would repeat epoch 0."""
        for loader in _leaves(trainer.train_dataloader, Loader):
            if loader.epoch == 0 and not loader.state_dict()["position"]:
                loader.set_epoch(trainer.current_epoch)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.predict_dataloaders)


def _recount_steps(trainer: Any) -> None:
    """The trainer ends an epoch by counting steps, whose size changes with the ranks."""
    loader = trainer.train_dataloader
    if not isinstance(loader, Loader) or trainer.num_training_batches != len(loader):
        return
    if position := loader.state_dict()["position"]:
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        shift = len(loader) - loader._steps.count(position) - progress.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, getattr(progress, name) + shift)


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
