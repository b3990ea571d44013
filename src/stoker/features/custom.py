"""Overrides that are objects, with the methods of TFDS's decoders."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker import columns
from stoker.columns import Column
from stoker.errors import OptionError
from stoker.features.base import Context, Feature, Raw


class Decoder:
    """An override that knows its feature and can take a whole sequence at once.

    Any object with `decode_example` will do; the other methods default to these.
    """

    feature: Feature
    _rank = 2

    def setup(self, *, feature: Feature) -> None:
        """Called before any decoding, with the feature inside all the field's sequences."""
        self.feature = feature

    def decode_example(self, value: Any) -> Any:
        """Decodes one stored value."""
        raise NotImplementedError

    def decode_batch_example(self, values: Any) -> Any:
        """Decodes one record's sequence."""
        return columns.collate([self.decode_example(value) for value in values])

    def decode_ragged_example(self, lists: Any) -> Any:
        """Decodes one record's sequence of sequences, at any depth."""
        return _each_sequence(self, lists, self._rank)


def is_decoder(value: Any) -> bool:
    return hasattr(value, "decode_example") and not isinstance(value, Feature | Mapping)


@dataclass(frozen=True)
class Custom(Feature):
    """A field of the feature `stored`, decoded by an object inside `rank` sequences."""

    decoder: Any
    stored: Feature
    rank: int

    @classmethod
    def of(cls, decoder: Any, stored: Feature, inner: Feature, rank: int) -> Custom:
        if isinstance(decoder, type):
            raise OptionError(f"Pass a decoder, not its class: {decoder.__name__}().")
        state = getattr(decoder, "__dict__", {})
        told = [value for value in state.values() if isinstance(value, Feature)]
        if (told and inner not in told) or state.get("_rank", rank) != rank:
            decoder = copy.copy(decoder)  # It already serves a field of another kind.
        if isinstance(decoder, Decoder):
            decoder._rank = rank
        if hasattr(decoder, "setup"):
            decoder.setup(feature=inner)
        return cls(decoder, stored, rank)

    def decode(self, column: Column, context: Context) -> Column:
        ragged = getattr(self.decoder, "decode_ragged_example", None) if self.rank > 1 else None
        method = ragged or partial(_each_sequence, self.decoder, rank=self.rank)
        return context.each(self.stored.override(Raw()).rows(column), method)

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)


def _each_sequence(decoder: Any, value: Any, rank: int) -> Any:
    if rank == 0:
        return decoder.decode_example(value)
    if rank == 1 and hasattr(decoder, "decode_batch_example"):
        return decoder.decode_batch_example(value)
    return columns.collate([_each_sequence(decoder, item, rank - 1) for item in value])
