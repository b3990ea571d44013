"""The methods of Hugging Face's `Trainer` that must differ when the data is a loader."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.errors import OptionError, require

transformers = require("transformers", "transformers")
require("accelerate", "transformers")

import torch  # noqa: E402

from stoker.compat.transformers import batches  # noqa: E402
from stoker.compat.transformers.evaluation import Evaluation  # noqa: E402
from stoker.compat.transformers.training import CHECKPOINT_KEY, TrainingRun  # noqa: E402
from stoker.loader.batch import Batch  # noqa: E402
from stoker.loader.loader import Loader  # noqa: E402

# To the type checker, the mixin's base has whatever a `Trainer` has.
if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _Share(NamedTuple):
    """How a training batch counts in an optimizer step whose batches differ in size."""

    weight: float  # The factor for its loss.
    has_samples: bool


class LoaderMixin(_Base):
    """Lets any subclass of Hugging Face's `Trainer` take loaders, as Stoker's `Trainer` does.

    Name it before the trainer among the bases of your class.

    Args:
        *args: The arguments of the trainer.
        **kwargs: The keyword arguments of the trainer.

    Example:
        >>> import transformers
        >>> from stoker.compat.transformers import LoaderMixin
        >>> class Seq2SeqTrainer(LoaderMixin, transformers.Seq2SeqTrainer):
        ...     pass
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._training_run: TrainingRun | None = None
        self._first_start: tuple[Loader, dict[str, Any]] | None = None
        self._shares: dict[int, _Share] = {}  # By the `id` of each batch of the optimizer step.
        super().__init__(*args, **kwargs)

    def _adapt_batch(self, batch: Batch) -> Batch:
        """Turns a loader's batch into the trainer's inputs."""
        if not any(map(torch.is_tensor, batch.values())):
            raise OptionError(
                'A trainer needs tensors. Call with_format("transformers") on the data of a '
                'language model, or with_format("torch") on other data.'
            )
        if self.args.n_gpu > 1 and "cu_seq_lens_q" in batch:
            raise OptionError(
                "One process cannot divide packs among several GPUs. Start the script with "
                "torchrun, or make one GPU visible."
            )
        return batch if batches.has_masked_labels(batch) else batches.without_fillers(batch)

    def _prepare_input(self, data: Any) -> Any:
        """Keeps a batch's attributes, such as `valid`, which the trainer's copy would lack."""
        prepared = super()._prepare_input(data)
        return data._with_fields(prepared) if isinstance(data, Batch) else prepared

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        return batches.TrainerLoader(self.accelerator, self.train_dataset, self._adapt_batch)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return batches.EvaluationLoader(self.accelerator, data, self._adapt_batch)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return batches.EvaluationLoader(self.accelerator, test_dataset, self._adapt_batch)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, batches.TrainerLoader):
            return dataloader.rows
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        if not isinstance(dataloader, batches.EvaluationLoader):
            return loop()
        return Evaluation(self).run(loop, kwargs.get("metric_key_prefix", "eval"))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise OptionError("The loader sets the batch size. Leave out auto_find_batch_size.")
        # Each call, such as a trial of a hyperparameter search, starts where the first one did.
        if self._first_start and self._first_start[0] is loader:
            loader.load_state_dict(self._first_start[1])
        self._first_start = loader, loader.state_dict()
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:  # If there is none, the trainer raises.
            checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        run = TrainingRun(loader, self.args, checkpoint)
        # It comes first, so that the other callbacks see the epoch that it sets.
        self.callback_handler.callbacks.insert(0, run)
        try:
            with batches.replaced(self, "_training_run", run):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.callback_handler.callbacks.remove(run)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_total_train_batch_size(args)
        # This is an average, because the batches of a `Budget` differ in size.
        return round(loader._sampler.rows / len(loader)) * args.gradient_accumulation_steps

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if self._training_run is None:
            return values
        epochs, max_steps = self._training_run.totals()
        return epochs, *values[1:-1], max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the epoch to start in, and no batches to skip, as the loader is in position."""
        start = super()._init_training_state(*args, **kwargs)
        return start if self._training_run is None else (self._training_run.epoch, 0)

    def _load_callback_state(self) -> None:
        # The trainer would warn that it has no callback of this name.
        self.state.stateful_callbacks.pop(CHECKPOINT_KEY, None)
        super()._load_callback_state()

    def _run_epoch(self, **kwargs: Any) -> None:
        """Runs the rest of the loader's epoch, which the trainer takes for a whole one."""
        if run := self._training_run:
            steps = run.start_epoch(kwargs["epoch"])
            kwargs |= {"steps_in_epoch": steps, "num_update_steps_per_epoch": run.updates(steps)}
        super()._run_epoch(**kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """Counts the labels of valid samples only. The count is at least 1, as it is a divisor."""
        if not any(isinstance(batch, Batch) for batch in batch_samples):
            return super()._get_num_items_in_batch(batch_samples, device)
        counted = [
            {**batch, "labels": torch.full_like(batch["labels"], -100)}
            if torch.is_tensor(batch.get("labels")) and not batch.valid.any()
            else batch
            for batch in batch_samples
        ]
        count = super()._get_num_items_in_batch(counted, device)
        return count if count is None else torch.where(count > 0, count, 1)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Takes an optimizer step's batches, and weights them so that all samples count equally."""
        step, num_labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._shares = {}
        if step and isinstance(step[0], Batch) and not batches.has_masked_labels(step[0]):
            sizes = [int(batch.valid.sum()) for batch in step]
            all_sizes = self.accelerator.gather(torch.tensor(sizes, device=device)).tolist()
            if min(all_sizes) < max(*all_sizes, 1):
                mean_size = max(sum(all_sizes), 1) / len(all_sizes)
                for batch, size in zip(step, sizes, strict=True):
                    # A loss that is divided by the step's number of labels is weighted already.
                    weight = size / mean_size if num_labels is None else min(size, 1)
                    self._shares[id(batch)] = _Share(weight, size > 0)
        return step, num_labels

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (share := self._shares.get(id(inputs))) is None:
            return super().training_step(model, inputs, *args, **kwargs)
        accelerator, backward = self.accelerator, self.accelerator.backward

        def weighted_backward(loss: Any, **options: Any) -> None:
            backward(loss * share.weight, **options)

        with ExitStack() as stack:
            # The weight is applied here, so that it also holds for a user's own `compute_loss`.
            stack.enter_context(batches.replaced(accelerator, "backward", weighted_backward))
            if accelerator.num_processes > 1:  # TRL gathers a value for each sample, to log it.
                gather = partial(
                    batches.gather_uneven, accelerator.gather, contributes=share.has_samples
                )
                stack.enter_context(batches.replaced(accelerator, "gather", gather))
            return super().training_step(model, inputs, *args, **kwargs) * share.weight


class Trainer(LoaderMixin, transformers.Trainer):  # type: ignore[name-defined]
    """Hugging Face's `Trainer`, which also takes a `stoker.Loader` wherever it takes a dataset.

    The loader decides the batch size, the order and each rank's share, and no collator is used.

    - Each checkpoint holds the loader's state. A resumed run goes on at the next sample without
      replaying any batch, even with another batch size or number of ranks.
    - Fillers and replaced samples count in no loss and no metric.
    - `evaluate` and `predict` read each sample once, and give results in the dataset's order.

    Args:
        *args: The arguments of `transformers.Trainer`.
        **kwargs: Its keyword arguments.

    Raises:
        StateError: In `train`, if the checkpoint was saved on other data, or without a loader.
        ValueError: If the loader does not yield torch tensors.

    Example:
        >>> import transformers
        >>> from stoker.compat.transformers import Trainer
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        >>> data = stoker.open({"input_ids": [[1, 2, 3], [4, 5]] * 4}).with_format("transformers")
        >>> trainer = Trainer(
        ...     transformers.GPT2LMHeadModel(config),
        ...     transformers.TrainingArguments("run", num_train_epochs=2, use_cpu=True),
        ...     train_dataset=stoker.Loader(data, batch_size=4, shuffle=True),
        ... )
        >>> trainer.train().global_step
        {'train_runtime': ...}
        4
    """
