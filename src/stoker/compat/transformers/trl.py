"""TRL's trainers for supervised fine-tuning and for preferences, on loaders."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

from stoker.compat.transformers.batches import has_masked_labels, without_fillers
from stoker.compat.transformers.trainer import LoaderMixin
from stoker.errors import OptionError, require
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

trl = require("trl", "trl")
datasets = require("datasets", "trl")


class _TrlMixin(LoaderMixin):
    """Keeps a TRL trainer from tokenizing, packing and collating a loader's data."""

    _trl_class: ClassVar[Any]
    # The options that act on a dataset, and so cannot act on a loader, each with its remedy.
    _dataset_options: ClassVar[dict[str, str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(self._trl_class).bind(*args, **kwargs).arguments
        loader = arguments.get("train_dataset")
        self._placeholder = None
        if isinstance(loader, Loader):
            for name, remedy in self._dataset_options.items():
                if arguments.get(name) or getattr(arguments.get("args"), name, None):
                    raise OptionError(f"{name} does not apply to a stoker.Loader. {remedy}")
            # TRL accepts only its own type of dataset, and looks at the first row.
            self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]]})
            arguments["train_dataset"] = self._placeholder
        super().__init__(**arguments)
        if isinstance(loader, Loader):
            self.train_dataset = loader

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._placeholder:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _adapt_batch(self, batch: Batch) -> Batch:
        if not has_masked_labels(batch):
            raise OptionError('Call with_format("transformers") on the data of a TRL trainer.')
        return batch


class SFTTrainer(_TrlMixin, trl.SFTTrainer):  # type: ignore[name-defined]
    """TRL's `SFTTrainer`, which also takes loaders, as Stoker's `Trainer` does.

    A loader's data must be tokenized, and in the "transformers" format. TRL does not tokenize,
    truncate or pack it, so its `max_length` does not apply.

    Args:
        *args: The arguments of `trl.SFTTrainer`.
        **kwargs: Its keyword arguments.

    Raises:
        ValueError: If an option is set that would prepare the data, such as `packing`.
    """

    _trl_class = trl.SFTTrainer
    _dataset_options: ClassVar[dict[str, str]] = {
        "packing": "Leave it out, and call pack on the dataset.",
        "padding_free": "Leave it out, and call pack on the dataset.",
        "assistant_only_loss": "Leave it out: tokenize labels only the assistant's turns.",
        "completion_only_loss": "Leave it out, and pass prompt to the dataset's tokenize.",
        "formatting_func": "Leave it out, and call map on the dataset before tokenize.",
    }

    def _reject_skip_prepare_without_labels(self, named: dict[str, Any], collator: Any) -> None:
        others = {name: data for name, data in named.items() if not isinstance(data, Loader)}
        super()._reject_skip_prepare_without_labels(others, collator)


class DPOTrainer(_TrlMixin, trl.DPOTrainer):  # type: ignore[name-defined]
    """TRL's `DPOTrainer`, which also takes loaders, as Stoker's `Trainer` does.

    A loader's data must be in the "transformers" format, with the fields that
    `tokenize(tokenizer, ["chosen", "rejected"], prompt="prompt")` gives. TRL does not truncate it,
    so pass any `max_length` to `with_format`.

    Args:
        *args: The arguments of `trl.DPOTrainer`.
        **kwargs: Its keyword arguments.

    Raises:
        ValueError: If `precompute_ref_log_probs` is set, or the data holds no preference pairs.
    """

    _trl_class = trl.DPOTrainer
    _dataset_options: ClassVar[dict[str, str]] = {
        "precompute_ref_log_probs": "Leave it out, so that the reference model runs in each step."
    }

    def _adapt_batch(self, batch: Batch) -> Batch:
        batch = super()._adapt_batch(batch)
        if len(batch["input_ids"]) != 2 * len(batch.valid):
            raise OptionError(
                "DPOTrainer needs preference pairs. Call tokenize with the columns "
                '["chosen", "rejected"] on the dataset, and do not pack it.'
            )
        batch = without_fillers(batch)
        batch.pop("num_items_in_batch", None)
        batch["completion_mask"] = (batch.pop("labels") != -100).long()
        if not batch.valid.any():
            # This pair has a weight of 0, but its loss must be finite, which needs a completion.
            batch["completion_mask"][:, 1] = 1
        return batch
