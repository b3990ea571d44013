"""`stoker.Decoder`: overrides a field with an object that has the methods of a TFDS decoder."""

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
    """The base class of overrides in the style of TFDS's decoders.

    Unlike a plain function, a decoder knows the feature that it replaces and can decode a whole
    sequence in one call. Subclassing is optional: any object with a `decode_example` method works,
    and the other methods default to those of this class.

    Attributes:
        feature: The feature that the decoder replaces. `setup` sets it.

    Example:
        >>> class Upper(stoker.Decoder):
        ...     def decode_example(self, value):
        ...         return self.feature.decode_example(value).upper()
        >>> stoker.open({"word": ["cat", "dog"]}).decode(word=Upper())["word"]
        ['CAT', 'DOG']
    """

    feature: Feature
    _rank = 2

    def setup(self, *, feature: Feature) -> None:
        """Stores the feature that this decoder replaces. Stoker calls it before any decoding.

        Args:
            feature: The field's feature or, for a sequence, that of its innermost items.

        Example:
            >>> decoder = stoker.Decoder()
            >>> decoder.setup(feature=stoker.Text())
            >>> decoder.feature
            Text()
        """
        self.feature = feature

    def decode_example(self, value: Any) -> Any:
        """Decodes one stored value. A subclass must implement it.

        Args:
            value: The value as it is stored, such as the bytes of an image file.

        Returns:
            The decoded value.

        Example:
            >>> class Length(stoker.Decoder):
            ...     def decode_example(self, value):
            ...         return len(value)
            >>> stoker.open({"word": ["a", "abc"]}).decode(word=Length())["word"]
            array([1, 3])
        """
        raise NotImplementedError

    def decode_batch_example(self, values: Any) -> Any:
        """Decodes the list in one record of a `Sequence` field.

        Args:
            values: The stored items.

        Returns:
            By default, the result of `decode_example` for each item, stacked if possible.

        Example:
            >>> class Join(stoker.Decoder):
            ...     def decode_batch_example(self, values):
            ...         return b" ".join(values).decode()
            >>> stoker.open({"words": [["a", "cat"]]}).decode(words=Join())[0]
            {'words': 'a cat'}
        """
        return columns.collate([self.decode_example(value) for value in values])

    def decode_ragged_example(self, lists: Any) -> Any:
        """Decodes the nested lists in one record of a field with two or more `Sequence` levels.

        Args:
            lists: The stored items, in nested lists.

        Returns:
            By default, the result of `decode_batch_example` for each innermost list.

        Example:
            >>> class Count(stoker.Decoder):
            ...     def decode_ragged_example(self, lists):
            ...         return sum(map(len, lists))
            >>> stoker.open({"lines": [[["a", "cat"], ["sat"]]]}).decode(lines=Count())["lines"]
            array([3])
        """
        return _decode_nested(self, lists, self._rank)


def is_decoder(value: Any) -> bool:
    """Whether an override is a decoder object, as opposed to a feature, a dict or a function."""
    return hasattr(value, "decode_example") and not isinstance(value, Feature | Mapping)


@dataclass(frozen=True)
class Custom(Feature):
    """Decodes a field with a user's decoder object.

    `stored` is the feature that the decoder replaces, and `rank` counts its nested sequences.
    """

    decoder: Any
    stored: Feature
    rank: int

    @classmethod
    def of(cls, decoder: Any, stored: Feature, inner: Feature, rank: int) -> Custom:
        """Sets up `decoder` for `inner`, the feature inside all the sequences of `stored`."""
        if isinstance(decoder, type):
            raise OptionError(f"Pass a decoder, not its class: {decoder.__name__}().")
        attributes = getattr(decoder, "__dict__", {})
        held_features = [value for value in attributes.values() if isinstance(value, Feature)]
        if (held_features and inner not in held_features) or attributes.get("_rank", rank) != rank:
            decoder = copy.copy(decoder)  # It is already set up for a different field.
        if isinstance(decoder, Decoder):
            decoder._rank = rank
        if hasattr(decoder, "setup"):
            decoder.setup(feature=inner)
        return cls(decoder, stored, rank)

    def decode(self, column: Column, context: Context) -> Column:
        decode_ragged = (
            getattr(self.decoder, "decode_ragged_example", None) if self.rank > 1 else None
        )
        decode_row = decode_ragged or partial(_decode_nested, self.decoder, rank=self.rank)
        return context.each(self.stored.override(Raw()).rows(column), decode_row)

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)


def _decode_nested(decoder: Any, value: Any, rank: int) -> Any:
    """Applies a decoder to a value that has `rank` levels of nested lists."""
    if rank == 0:
        return decoder.decode_example(value)
    if rank == 1 and hasattr(decoder, "decode_batch_example"):
        return decoder.decode_batch_example(value)
    return columns.collate([_decode_nested(decoder, item, rank - 1) for item in value])
