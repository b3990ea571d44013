"""Makes a Hugging Face model raise if it would attend across the documents of a pack.

Such a model accepts and ignores arguments that it does not know, so it would otherwise train on a
slightly wrong loss. It has no hook for checking its arguments, so its `__call__` is wrapped. That
happens only in a program that has packed a dataset, and the wrapper never changes an argument.
"""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from stoker.errors import OptionError
from stoker.imports import after_import

_MODULE = "transformers.modeling_utils"


@cache
def install() -> None:
    """Adds the check to every model, immediately or when `transformers` is imported."""
    after_import(_MODULE, _wrap_call)


def _wrap_call() -> None:
    import torch

    base = sys.modules[_MODULE].PreTrainedModel
    # `torch.compile` then runs the check once, and does not try to trace it.
    find_problem = torch.compiler.assume_constant_result(_find_problem)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = "segment_ids" in kwargs and "mask" in kwargs
        if "position_ids" in kwargs and (is_plain or "seq_idx" in kwargs):
            mask_axes = getattr(kwargs.get("attention_mask"), "ndim", 0)
            if problem := find_problem(self, is_plain, mask_axes, kwargs.get("use_cache")):
                raise OptionError(problem)
        return super(base, self).__call__(*args, **kwargs)

    base.__call__ = __call__


def _find_problem(model: Any, is_plain: bool, mask_axes: int, use_cache: bool | None) -> str | None:
    """Returns why the model would not keep the documents apart, or None if it would.

    `is_plain` says that the arguments are the fields of a pack, and not the "transformers" format.
    """
    if mask_axes == 4 or _takes(model.__class__, "segment_ids"):
        return None  # The caller or the model builds the mask.
    name, config = type(model).__name__, model.config.get_text_config()
    is_recurrent = "linear_attention" in (getattr(config, "layer_types", None) or ())
    if not _reads_boundaries(model.get_decoder().__class__, is_recurrent):
        return (
            f"{name} cannot keep the documents of a pack apart. Leave out pack, so that the rows "
            "are padded. To let each document see the ones before it, leave position_ids and "
            "segment_ids out with select_columns."
        )
    if use_cache is None:
        use_cache = getattr(config, "use_cache", False)
    needs_lengths = is_recurrent or "flash" in str(config._attn_implementation)
    if use_cache or mask_axes or (is_plain and needs_lengths):
        remedy = 'Call with_format("transformers") on the dataset, and pass'
        return (
            f"With these arguments, {name} would attend across the documents of a pack. "
            f"{remedy if is_plain else 'Pass'} the batch as it is, with no attention_mask and "
            "without use_cache=True."
        )
    return None


@cache
def _takes(model_class: Any, argument: str) -> bool:
    return argument in inspect.signature(model_class.forward).parameters


@cache
def _reads_boundaries(decoder_class: Any, is_recurrent: bool) -> bool:
    """Judges from its source whether a model can separate documents. No attribute says so."""
    with suppress(OSError, TypeError):  # A model without a source file is trusted.
        source = inspect.getsource(sys.modules[decoder_class.forward.__module__])
        # Mamba-2's `chunk_scan` kernel gets `seq_idx` through `**kwargs`.
        if re.search("seq_idx|cu_seq|chunk_scan", source):
            return True
        # `create_causal_mask` is the function that finds the documents in `position_ids`.
        uses_positions = _takes(decoder_class, "position_ids") and "create_causal_mask" in source
        return uses_positions and not is_recurrent
    return True
