"""The hooks of Stoker's Lightning callback, which both of Lightning's packages share.

An entry point adds the callback to every `Trainer`, also in programs that do not use Stoker. So
this module imports none of the engine, and the hooks change nothing unless they find a loader.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoker.errors import StateError
from stoker.loader import ranks

if TYPE_CHECKING:
    from stoker.loader.batch import Batch
    from stoker.loader.loader import Loader

_KEY = "stoker_loaders"


class LoaderHooks:
    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []
        self._trained = False  # Whether this call of `fit` has taken a batch.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The user may have passed a callback too. The first one does the work.
        first = next(one for one in trainer.callbacks if isinstance(one, LoaderHooks))
        trainer.callbacks = [
            one for one in trainer.callbacks if one is first or not isinstance(one, LoaderHooks)
        ]
        # Under tensor parallelism, the strategy knows which ranks need different data.
        if getattr(trainer.strategy, "_device_mesh", None) is not None:
            place = trainer.distributed_sampler_kwargs
            ranks.declare(ranks.RankInfo(place["rank"], place["num_replicas"]))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ranks.declare(None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The trainer saves these too, but ignores them if it takes the epoch to be over."""
        if loaders := _loaders(trainer.train_dataloader):
            checkpoint[_KEY] = [loader.state_dict() for loader in loaders]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._states = checkpoint.get(_KEY) or _states_saved_by_trainer(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        states, self._states, self._trained = self._states, [], False
        _keep_batch_attributes(trainer)
        if not _loaders(trainer.train_dataloader):
            return
        # If new loaders are due for this epoch, those are the ones to restore.
        trainer.fit_loop.setup_data()
        loaders, loop = _loaders(trainer.train_dataloader), trainer.fit_loop.epoch_loop
        taken = loop.batch_progress.current.ready if loop.restarting else 0
        inside_epoch = 0 < taken < trainer.num_training_batches
        inside_epoch = inside_epoch and not loop.batch_progress.is_last_batch
        if states:
            _restore(trainer, loaders, states, inside_epoch)
        pacer = _pacer(trainer)
        if pacer is not None and taken:
            _recount_steps(trainer, pacer)
        # Only a loader whose whole epoch is the trainer's can go on where the trainer starts anew.
        goes_on = pacer is not None and pacer._cursor.position and not trainer.overfit_batches
        # Beside an iterable that has no length, the trainer has already fetched a batch ahead.
        if not (inside_epoch or goes_on or trainer.fit_loop._data_fetcher.fetched):
            _start_epoch(trainer)
        for loader in loaders:
            loader.set_epoch(loader.epoch)  # A spawned rank's copy is meant to start here.

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._trained:
            _start_epoch(trainer)
        for loader in _loaders(trainer.train_dataloader):
            # `reload_dataloaders_every_n_epochs` makes new loaders, which would repeat epoch 0.
            if not (loader.epoch or loader._cursor.position or trainer.overfit_batches):
                loader.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        """The trainer may have begun its count at 0 while the loader was inside an epoch."""
        if self._trained:
            return
        self._trained = True
        # A step that takes `dataloader_iter` fetches for itself, and has no batch yet.
        if batch is not None and (pacer := _pacer(trainer)) is not None:
            progress = trainer.fit_loop.epoch_loop.batch_progress
            trainer.fit_loop._data_fetcher.fetched += _recount_steps(trainer, pacer)
            progress.is_last_batch = progress.current.ready == len(pacer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.predict_dataloaders)


def _states_saved_by_trainer(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """A checkpoint that was written without the callback has the states among the trainer's own."""
    saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return [
        state
        for state in saved.get("combined_loader", [])
        if isinstance(state, dict) and {"algorithm", "lanes", "position"} <= state.keys()
    ]


def _restore(
    trainer: Any, loaders: list[Loader], states: list[dict[str, Any]], inside_epoch: bool
) -> None:
    try:
        if len(states) != len(loaders):
            raise StateError(
                f"The checkpoint has {len(states)} training loaders, not {len(loaders)}. "
                "Use the same ones, or load only the weights."
            )
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
    except StateError as error:
        # Loaders that are made anew between epochs may hold other data, and start from the top.
        if inside_epoch or not trainer.reload_dataloaders_every_n_epochs:
            error.add_note(
                "To go on with other data from the end of an epoch, pass "
                "reload_dataloaders_every_n_epochs to the Trainer."
            )
            raise
        for loader in loaders:
            loader._restart(trainer.current_epoch)


def _pacer(trainer: Any) -> Loader | None:
    """The loader whose whole epoch is the trainer's epoch, if there is one."""
    loaders = _loaders(trainer.train_dataloader)
    return next((one for one in loaders if len(one) == trainer.num_training_batches), None)


def _recount_steps(trainer: Any, pacer: Loader) -> int:
    """Shifts the count by which the trainer ends an epoch, so that it ends with the loader's.

    The size of a step changes with the number of ranks. Gives the shift.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    left = pacer._steps_left if pacer._cursor.position else 0
    shift = len(pacer) - left - progress.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, getattr(progress, name) + shift)
    return shift


def _start_epoch(trainer: Any) -> None:
    """The trainer expects a loader to start over when it left the last epoch early."""
    for loader in _loaders(trainer.train_dataloader):
        if trainer.overfit_batches:
            loader._restart(0)
        elif loader._cursor.position:
            loader._restart(loader.epoch + 1)


def _start_evaluation(trainer: Any, loaders: Any) -> None:
    """The sanity check and the `limit_*_batches` options leave an evaluation half read."""
    _keep_batch_attributes(trainer)
    for loader in _loaders(loaders):
        loader._restart(loader.epoch)


def _keep_batch_attributes(trainer: Any) -> None:
    """Precisions such as "bf16-true" rebuild each batch as if it were a bare dict."""
    if "stoker.loader.batch" not in sys.modules:
        return
    plugin = trainer.precision_plugin
    convert = getattr(plugin, "convert_input", None)
    if convert and not isinstance(convert, _KeepingAttributes):
        plugin.convert_input = _KeepingAttributes(convert)


@dataclass
class _KeepingAttributes:
    convert: Callable[[Any], Any]

    def __call__(self, data: Any) -> Any:
        converted = self.convert(data)
        for old, new in zip(_batches(data), _batches(converted), strict=False):
            vars(new).update(vars(old))
        return converted


def _loaders(tree: Any) -> list[Loader]:
    module = sys.modules.get("stoker.loader.loader")
    return list(_leaves(tree, module.Loader)) if module else []


def _batches(tree: Any) -> Iterator[Batch]:
    from stoker.loader.batch import Batch

    return _leaves(tree, Batch)


def _leaves(tree: Any, kind: type) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch, kind)
