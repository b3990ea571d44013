"""Keeps a trainer's epochs, steps and checkpoints in line with its training loader."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from stoker.compat.transformers.batches import keeping_position
from stoker.errors import StateError
from stoker.loader.loader import Loader

# The entry in the `stateful_callbacks` of a checkpoint's trainer_state.json, and its version.
CHECKPOINT_KEY = "stoker_loader"
_FORMAT_VERSION = 1


class TrainingRun(TrainerCallback):
    """One call of `train`, which starts at the loader's position or at that of a checkpoint.

    The trainer works out its position from its step count, which is wrong once the batch size or
    the number of ranks has changed, or if epochs differ in length. Here the loader is asked.
    """

    def __init__(self, loader: Loader, args: Any, checkpoint: str | None) -> None:
        self._loader, self._args = loader, args
        self._first_epoch = loader.epoch  # The loader's number for the trainer's epoch 0.
        self._steps_before = 0  # The optimizer steps that the checkpoint has taken.
        if checkpoint is not None:
            self._resume(Path(checkpoint))

    def _resume(self, checkpoint: Path) -> None:
        state = json.loads((checkpoint / "trainer_state.json").read_text(encoding="utf-8"))
        self._steps_before = state["global_step"]
        if self._args.ignore_data_skip:
            self._first_epoch -= int(state["epoch"] or 0)
            return
        remedy = (
            "To go on without the checkpoint's position in the data, set ignore_data_skip=True."
        )
        saved = (state.get("stateful_callbacks") or {}).get(CHECKPOINT_KEY)
        if saved is None:
            raise StateError(f"{checkpoint} was not trained from a Stoker loader. {remedy}")
        if saved.get("format") != _FORMAT_VERSION:
            raise StateError(f"{checkpoint} was saved by a later release. Upgrade Stoker.")
        try:
            self._loader.load_state_dict(saved["loader"])
        except StateError as error:
            error.add_note(remedy)
            raise
        self._first_epoch = saved["first_epoch"]

    @property
    def epoch(self) -> int:
        """The trainer's number for the loader's current epoch."""
        return self._loader.epoch - self._first_epoch

    def updates(self, batches: int) -> int:
        """Returns the number of optimizer steps for the batches. An epoch's last may be short."""
        return math.ceil(batches / int(self._args.gradient_accumulation_steps))

    def start_epoch(self, epoch: int) -> int:
        """Moves to the trainer's epoch unless the loader is in it, and returns the batches left."""
        self._loader.set_epoch(self._first_epoch + epoch)
        return self._loader._steps_left

    def totals(self) -> tuple[int, int]:
        """Returns the numbers of epochs and of optimizer steps at which the run ends."""
        max_steps, epochs = self._args.max_steps, self._args.num_train_epochs
        epoch, steps = self.epoch, self._steps_before
        with keeping_position(self._loader):
            while steps < max_steps if max_steps > 0 else epoch < epochs:
                left = self.updates(self.start_epoch(epoch))
                if max_steps <= 0 and epochs < epoch + 1:  # Only a fraction of this epoch is run.
                    whole = self.updates(len(self._loader))
                    left -= whole - math.ceil((epochs - epoch) * whole)
                    if left <= 0:
                        break
                epoch, steps = epoch + 1, steps + left
        return epoch, max_steps if max_steps > 0 else steps

    def _record(self, state: Any) -> None:
        """Puts the loader's position into the trainer's state, which each checkpoint holds.

        This is not left until a checkpoint is saved, because that can happen on a signal, when the
        trainer has already taken the batches of its next optimizer step.
        """
        loader = self._loader
        state.epoch = self.epoch + (len(loader) - loader._steps_left) / len(loader)
        state.stateful_callbacks[CHECKPOINT_KEY] = {
            "format": _FORMAT_VERSION,
            "first_epoch": self._first_epoch,
            "loader": loader.state_dict(),
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._record(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._record(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_epoch_stop and not control.should_training_stop:
            self.start_epoch(math.ceil(state.epoch))  # A callback has ended the epoch early.
            self._record(state)
