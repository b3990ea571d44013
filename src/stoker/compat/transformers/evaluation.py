"""Makes a trainer's evaluation count each sample once, on any batch size and number of ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers import EvalPrediction

from stoker.compat.transformers.batches import gather_uneven, has_masked_labels, replaced
from stoker.loader.batch import Batch


class Evaluation:
    """One run of a trainer's `evaluation_loop` over a loader.

    It replaces attributes of the trainer while the loop runs, so that it also applies to a
    `prediction_step` that a user's subclass defines.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._predict, self._gather = trainer.prediction_step, trainer.accelerator.gather
        self._compute_metrics = trainer.compute_metrics
        self._has_samples = True  # Whether this rank's latest batch has a valid sample.
        self._ids: list[Any] = []  # The row numbers of all ranks' valid samples, as gathered.
        self._loss_sum: Any = 0.0
        self._weight_sum: Any = 0

    def run(self, loop: Callable[[], Any], metric_prefix: str) -> Any:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        changes: list[tuple[Any, str, Any]] = [
            (trainer, "prediction_step", self._prediction_step),
            # Each rank's loss is then the mean over its own batch.
            (trainer.args, "average_tokens_across_devices", False),
            # The loop repeats a loss this many times, but `_prediction_step` has done so already.
            (trainer.args, "per_device_eval_batch_size", 1),
        ]
        if accelerator.num_processes > 1:
            changes.append((accelerator, "gather", self._gather_valid))
        if self._compute_metrics and not trainer.args.batch_eval_metrics:
            changes.append((trainer, "compute_metrics", self._compute_metrics_in_order))
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(replaced(*change))
            output = loop()
        if (key := f"{metric_prefix}_loss") in output.metrics:
            sums = self._gather(torch.stack([self._loss_sum, self._weight_sum])[None]).sum(0)
            output.metrics[key] = (sums[0] / sums[1]).item()
        return output._replace(
            predictions=self._in_order(output.predictions),
            label_ids=self._in_order(output.label_ids),
            num_samples=sum(map(len, self._ids)),
        )

    def _gather_valid(self, data: Any) -> Any:
        return gather_uneven(self._gather, data, self._has_samples)

    def _prediction_step(self, model: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        """Runs the trainer's step, and returns the results of the valid samples only."""
        trainer, valid = self._trainer, torch.from_numpy(batch.valid)
        self._has_samples = bool(batch.valid.any())
        ids = torch.as_tensor(batch.ids[batch.valid], device=trainer.accelerator.device)
        self._ids.append(trainer.accelerator.gather(ids).cpu().numpy())
        weight = valid.sum()
        if has_masked_labels(batch):
            weight = (batch.get("shift_labels", batch["labels"]) != -100).sum()
        loss, logits, labels = self._predict(model, batch, *args, **kwargs)
        if loss is not None:
            weight = weight.to(loss.device, torch.float32)
            self._loss_sum += torch.where(weight > 0, loss.float() * weight, 0)
            self._weight_sum += weight
            loss = loss.expand(len(ids))

        def keep_valid(tensor: Any) -> Any:
            if tensor.ndim and not self._has_samples:
                return tensor[:0]
            return tensor[valid] if tensor.shape[:1] == valid.shape else tensor

        if not batch.valid.all():
            logits, labels = recursively_apply(keep_valid, (logits, labels))
            # After this step, the loop reads the main input for `include_for_metrics`.
            if (name := getattr(trainer.model, "main_input_name", "input_ids")) in batch:
                batch[name] = keep_valid(batch[name])
        return loss, logits, labels

    def _compute_metrics_in_order(self, results: Any) -> Any:
        parts = results.predictions, results.label_ids, results.inputs, results.losses
        return self._compute_metrics(EvalPrediction(*self._in_order(parts)))

    def _in_order(self, results: Any) -> Any:
        """Sorts the arrays that have an entry for each sample into the order of the dataset."""
        ids = np.concatenate(self._ids)
        if (ids[:-1] <= ids[1:]).all():
            return results
        order = np.argsort(ids)
        return recursively_apply(
            lambda array: array[order] if array.shape[:1] == order.shape else array,
            results,
            test_type=lambda value: isinstance(value, np.ndarray),
        )
