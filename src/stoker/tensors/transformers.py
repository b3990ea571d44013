"""The "transformers" format: batches that are the arguments of a Hugging Face causal model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.errors import OptionError, check_count, unknown_message
from stoker.features.base import Feature
from stoker.tensors.base import format_fields
from stoker.tensors.tokens import Flags, Padded, cumulative_lengths, padded, segment_starts
from stoker.tensors.torch import TorchFormatter

_IGNORED = -100  # The label that the loss leaves out.
_PADDING_MASKS = ("mask", "attention_mask")
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # The names that TRL and tokenizers use.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TOKEN_FIELDS = ("labels", "segment_ids", "position_ids", *_PADDING_MASKS, *_LOSS_MASKS)
# A model would train without its pictures or sound, and not complain, if these were left out.
_MEDIA_PREFIXES = ("pixel_", "input_features", "image_grid_", "video_grid_", "image_sizes")
_SIDES = ("chosen_", "rejected_")


@dataclass(frozen=True)
class TransformersFormatter(TorchFormatter):
    """Builds a model's arguments from a batch. It converts a single field as torch does."""

    name: ClassVar[str] = "transformers"

    max_length: int | None = None
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            check_count("max_length", self.max_length, 2)
        if self.cu_seqlens:
            raise OptionError("Leave out cu_seqlens: this format gives them as cu_seq_lens_q.")
        keep = (self.keep,) if isinstance(self.keep, str) else tuple(self.keep)
        object.__setattr__(self, "keep", keep)

    @property
    def widens_integers(self) -> bool:
        return False  # `batch` casts the few fields that it uses.

    def rows(self, rows: list[dict[str, Any]], features: Mapping[str, Feature]) -> list[Any]:
        """Returns each row as a batch of one, because the arguments describe a whole batch."""
        return [
            self.batch({name: [value] for name, value in row.items()}, features) for row in rows
        ]

    def batch(
        self,
        values: dict[str, Any],
        features: Mapping[str, Feature],
        valid: NDArray[np.bool_] | None = None,
    ) -> dict[str, Any]:
        tokens = values
        if "input_ids" not in values:
            tokens = _stack_pairs(values)
            valid = None if valid is None else np.tile(valid, 2)
        batch = {
            name: self.from_array(value, "exact", name) if isinstance(value, np.ndarray) else value
            for name, value in self._arguments(tokens, valid).items()
        }
        for name in self.keep:
            if name not in values:
                raise OptionError(unknown_message("field to keep", name, list(values)))
        kept = {
            name: value
            for name, value in values.items()
            if name in self.keep or name.startswith(_MEDIA_PREFIXES)
        }
        return batch | format_fields(self, kept, features)

    def _arguments(self, values: dict[str, Any], valid: Flags | None) -> dict[str, Any]:
        fields, real = _token_fields(values, self.max_length)
        starts = segment_starts(fields, real)
        # A token is a target only if the token before it is of the same document.
        is_target = real.copy() if starts is None else real & ~starts
        is_target[:, 1:] &= real[:, :-1]
        is_target[:, 0] = False
        for name in fields.keys() & _LOSS_MASKS:
            is_target &= fields[name] != 0
        if valid is not None:
            is_target[~valid] = False
        labels = fields.get("labels", fields["input_ids"]).astype(np.int64)
        labels[~is_target] = _IGNORED

        inputs = np.s_[:, :-1] if self.overlap else np.s_[:, :]
        arguments: dict[str, Any] = {
            name: fields[name][inputs].astype(np.int64)
            for name in ("input_ids", *_TOKEN_TYPES)
            if name in fields
        }
        arguments["labels"] = labels[inputs]
        if self.overlap:
            arguments["shift_labels"] = labels[:, 1:].copy()
        if starts is None:
            arguments["attention_mask"] = real[inputs].astype(np.int64)
        else:
            arguments |= _boundaries(starts[inputs])
        # A model that keeps a cache, as most do by default, ignores the boundaries of documents.
        arguments["use_cache"] = False
        if labels.max(initial=_IGNORED) == _IGNORED:
            arguments["num_items_in_batch"] = 1  # This makes the loss 0 instead of 0 / 0.
        return arguments


def _token_fields(
    values: dict[str, Any], max_length: int | None
) -> tuple[dict[str, NDArray[Any]], Flags]:
    """Pads the fields that have a value for each token. Also returns which tokens are real."""
    tokens = padded(values["input_ids"], "input_ids")
    if not tokens.values.shape[1]:  # Every row is empty, and a model needs at least one position.
        tokens = Padded(np.pad(tokens.values, ((0, 0), (0, 1))), tokens.lengths)
    width = min(tokens.values.shape[1], max_length or tokens.values.shape[1])
    fields, real = {"input_ids": tokens.values[:, :width]}, tokens.present[:, :width]
    for name in values.keys() & (*_TOKEN_FIELDS, *_TOKEN_TYPES):
        lists = padded(_without_nulls(values[name], name, tokens), name)
        if len(differing := np.flatnonzero(lists.lengths != tokens.lengths)):
            row = differing[0]
            raise OptionError(
                f"Field {name!r} must have one value for each token, but row {row} of a batch has "
                f"{lists.lengths[row]:,} for {tokens.lengths[row]:,} input_ids."
            )
        # The widths differ if `stoker.Sequence` padded the fields to different lengths.
        missing = width - lists.values.shape[1]
        array = np.pad(lists.values, ((0, 0), (0, missing))) if missing > 0 else lists.values
        fields[name] = array[:, :width]
        if name in _PADDING_MASKS:
            real &= fields[name] != 0
    if "segment_ids" in fields and "mask" not in fields:
        segments = fields["segment_ids"]  # A pack's padding is the zeros after its last segment.
        real &= (segments != 0) | (np.maximum.accumulate(segments, axis=1) == 0)
    return fields, real


def _without_nulls(column: Any, name: str, tokens: Padded) -> Any:
    """Fills the rows of a blend whose source lacks this field, as if the whole batch lacked it."""
    if not isinstance(column, list):
        return column

    def default(index: int) -> NDArray[Any]:
        ids = tokens.values[index, : tokens.lengths[index]]
        if name == "position_ids":
            return np.arange(len(ids))
        return ids if name == "labels" else np.full(len(ids), int(name not in _TOKEN_TYPES))

    return [default(index) if row is None else row for index, row in enumerate(column)]


def _boundaries(starts: Flags) -> dict[str, Any]:
    """Describes where documents start, in the form that each kind of layer reads.

    Eager and SDPA attention build a mask from `position_ids`, provided that there is no
    `attention_mask`. Flash attention does so only for a single row, and otherwise needs the
    cumulative lengths. Convolutions and state-space layers read `seq_idx`.
    """
    bounds, longest = cumulative_lengths(starts)
    lengths = np.diff(bounds)
    return {
        "position_ids": (np.arange(starts.size) - bounds[:-1].repeat(lengths)).reshape(
            starts.shape
        ),
        "seq_idx": np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(starts.shape),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _stack_pairs(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the chosen sides of a batch of preference pairs, followed by the rejected sides."""
    if not all(f"{side}input_ids" in values for side in _SIDES):
        raise OptionError(
            'with_format("transformers") needs a field named input_ids, or chosen_input_ids and '
            f"rejected_input_ids, but the fields are {', '.join(values)}. Call tokenize, or "
            "rename_columns if the tokens have another name."
        )
    if any(name.endswith(("segment_ids", "position_ids")) for name in values):
        raise OptionError(
            'with_format("transformers") needs packed pairs in one field. Leave out pack, or pass '
            'it {"input_ids": ["chosen_input_ids", "rejected_input_ids"]}.'
        )
    stacked = {}
    for name in ("input_ids", *_TOKEN_FIELDS):
        if all(side + name in values for side in _SIDES):
            sides = [padded(values[side + name], side + name) for side in _SIDES]
            stacked[name] = {
                "values": np.concatenate([side.values[side.present] for side in sides]),
                "offsets": columns.offsets_of(np.concatenate([side.lengths for side in sides])),
            }
    return stacked
