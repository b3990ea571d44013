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

_CHECKPOINT_KEY = "stoker_loaders"


class LoaderHooks:
    """The methods of `LoaderCallback`, without the base class from either Lightning package."""

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []
        self._training_started = False  # Whether this call of `fit` has run a step.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The user may have passed a callback too. The first one does the work.
        first = next(item for item in trainer.callbacks if isinstance(item, LoaderHooks))
        trainer.callbacks = [
            item for item in trainer.callbacks if item is first or not isinstance(item, LoaderHooks)
        ]
        # Under tensor parallelism, the strategy knows which ranks need different data.
        if getattr(trainer.strategy, "_device_mesh", None) is not None:
            sampler_kwargs = trainer.distributed_sampler_kwargs
            ranks.set_data_parallel_rank(
                ranks.RankInfo(sampler_kwargs["rank"], sampler_kwargs["num_replicas"])
            )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ranks.set_data_parallel_rank(None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Saves the states. The trainer saves them too, but drops them at the end of an epoch."""
        if loaders := _find_loaders(trainer.train_dataloader):
            checkpoint[_CHECKPOINT_KEY] = [loader.state_dict() for loader in loaders]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._states = checkpoint.get(_CHECKPOINT_KEY) or _states_saved_by_trainer(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Restores the loaders' states, and aligns the trainer's step count with them."""
        states, self._states, self._training_started = self._states, [], False
        _keep_batch_attributes(trainer)
        if not _find_loaders(trainer.train_dataloader):
            return
        # If new loaders are due for this epoch, those are the ones to restore.
        trainer.fit_loop.setup_data()
        loaders, loop = _find_loaders(trainer.train_dataloader), trainer.fit_loop.epoch_loop
        steps_taken = loop.batch_progress.current.ready if loop.restarting else 0
        inside_epoch = 0 < steps_taken < trainer.num_training_batches
        inside_epoch = inside_epoch and not loop.batch_progress.is_last_batch
        if states:
            _restore(trainer, loaders, states, inside_epoch)
            _update_epoch_length(trainer)
        main_loader = _main_loader(trainer)
        if main_loader is not None and steps_taken:
            _align_step_count(trainer, main_loader)
        # When the trainer starts a new epoch, only the main loader may resume partway through.
        resumes_mid_epoch = (
            main_loader is not None and main_loader._cursor.position and not trainer.overfit_batches
        )
        # If one of the iterables has no length, the trainer has already fetched the first batch.
        if not (inside_epoch or resumes_mid_epoch or trainer.fit_loop._data_fetcher.fetched):
            _start_next_epoch(trainer)
        for loader in loaders:
            # This tells a copy in a spawned rank that it is not repeating an epoch by mistake.
            loader.set_epoch(loader.epoch)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training_started:
            _start_next_epoch(trainer)
        for loader in _find_loaders(trainer.train_dataloader):
            # `reload_dataloaders_every_n_epochs` makes new loaders, which would repeat epoch 0.
            if not (loader.epoch or loader._cursor.position or trainer.overfit_batches):
                loader.set_epoch(trainer.current_epoch)
        _update_epoch_length(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        """Corrects the trainer's step count if the loader started in the middle of an epoch."""
        if self._training_started:
            return
        self._training_started = True
        # A step that takes `dataloader_iter` fetches for itself, and has no batch yet.
        if batch is not None and (main_loader := _main_loader(trainer)) is not None:
            progress = trainer.fit_loop.epoch_loop.batch_progress
            trainer.fit_loop._data_fetcher.fetched += _align_step_count(trainer, main_loader)
            progress.is_last_batch = progress.current.ready == len(main_loader)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.predict_dataloaders)


def _states_saved_by_trainer(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Finds the loaders' states in a checkpoint that was written without this callback."""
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
        # Loaders that are recreated between epochs may hold other data. They start a new epoch.
        if inside_epoch or not trainer.reload_dataloaders_every_n_epochs:
            error.add_note(
                "To continue with other data from the end of an epoch, pass "
                "reload_dataloaders_every_n_epochs to the Trainer."
            )
            raise
        for loader in loaders:
            loader._restart(trainer.current_epoch)


def _main_loader(trainer: Any) -> Loader | None:
    """Returns the training loader that has as many steps as the trainer's epoch, if any does."""
    loaders = _find_loaders(trainer.train_dataloader)
    return next((item for item in loaders if len(item) == trainer.num_training_batches), None)


def _update_epoch_length(trainer: Any) -> None:
    """Tells the trainer the length of this epoch, if it trains on a single loader.

    The trainer asks only once. With a `Budget`, or a blend in batches of one shape, it would then
    cut the longer epochs short, and never validate after the shorter ones.
    """
    loader, limit, loop = trainer.train_dataloader, trainer.limit_train_batches, trainer.fit_loop
    if _find_loaders(loader) != [loader]:
        return
    steps = min(len(loader), limit) if isinstance(limit, int) else max(int(len(loader) * limit), 1)
    if steps != loop.max_batches:
        loop.max_batches = loop._combined_loader.limits[0] = loop._data_fetcher.length = steps
        if trainer.val_check_batch and isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(int(steps * trainer.val_check_interval), 1)


def _align_step_count(trainer: Any, main_loader: Loader) -> int:
    """Shifts the trainer's step count so that its epoch ends together with the loader's.

    The two differ after resuming with another batch size or number of ranks. Returns the shift.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    steps_left = main_loader._steps_left if main_loader._cursor.position else 0
    shift = len(main_loader) - steps_left - progress.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, getattr(progress, name) + shift)
    return shift


def _start_next_epoch(trainer: Any) -> None:
    """Moves loaders that stopped in the middle of an epoch to the start of the next one."""
    for loader in _find_loaders(trainer.train_dataloader):
        if trainer.overfit_batches:
            loader._restart(0)
        elif loader._cursor.position:
            loader._restart(loader.epoch + 1)


def _start_evaluation(trainer: Any, loaders: Any) -> None:
    """Rewinds the loaders, which the sanity check or `limit_*_batches` may have left half read."""
    _keep_batch_attributes(trainer)
    for loader in _find_loaders(loaders):
        loader._restart(loader.epoch)


def _keep_batch_attributes(trainer: Any) -> None:
    """Keeps `ids` and `valid` under precisions such as "bf16-true", which rebuild each batch."""
    if "stoker.loader.batch" not in sys.modules:
        return
    plugin = trainer.precision_plugin
    convert = getattr(plugin, "convert_input", None)
    if convert and not isinstance(convert, _ConvertKeepingAttributes):
        plugin.convert_input = _ConvertKeepingAttributes(convert)


@dataclass
class _ConvertKeepingAttributes:
    """Wraps a precision plugin's `convert_input`, and copies the attributes to the new batches."""

    convert: Callable[[Any], Any]

    def __call__(self, data: Any) -> Any:
        converted = self.convert(data)
        for old, new in zip(_find_batches(data), _find_batches(converted), strict=False):
            vars(new).update(vars(old))
        return converted


def _find_loaders(tree: Any) -> list[Loader]:
    module = sys.modules.get("stoker.loader.loader")
    return list(_leaves(tree, module.Loader)) if module else []


def _find_batches(tree: Any) -> Iterator[Batch]:
    from stoker.loader.batch import Batch

    return _leaves(tree, Batch)


def _leaves(tree: Any, kind: type) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch, kind)
