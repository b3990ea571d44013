"""The options of `Dataset.pack`, and the fields that they give a pack."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from stoker.dataset.node import Node, features_used, random_in_pack_error
from stoker.dataset.request import check_fields
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.base import Feature
from stoker.features.values import Value

Method: TypeAlias = Literal["concat", "best_fit"]
Overlong: TypeAlias = Literal["error", "split", "truncate", "drop"]
Token: TypeAlias = float | Mapping[str, float]

ADDED_FIELDS = {"position_ids": "int32", "segment_ids": "int32", "mask": "bool"}
_MAX_PACK_LENGTH = 1 << 30


class PackedField(NamedTuple):
    """How one field is packed."""

    dtype: str
    shape: tuple[int, ...]  # The shape of one token.
    pad: float
    separator: float | None


@dataclass(frozen=True)
class PackOptions:
    """The checked options of `Dataset.pack`, which documents them."""

    names: Sequence[str]  # The packed fields. The first one holds the tokens.
    length: int
    method: Method
    overlong: Overlong
    overlap: int  # Pack k of a stream starts at token `k * (length - overlap)`.
    pad: Token
    separator: Token | None
    key: str | None
    on_error: Literal["raise", "skip"]

    @classmethod
    def checked(
        cls,
        node: Node,
        names: Sequence[str],
        length: int,
        *,
        method: Method,
        overlong: Overlong | None,
        overlap: int,
        pad: Token,
        separator: Token | None,
        key: str | None,
        on_error: Literal["raise", "skip"],
    ) -> PackOptions:
        if (length := check_count("length", length)) > _MAX_PACK_LENGTH:
            raise OptionError(f"A pack holds at most 2**30 tokens, not {length:,}.")
        overlong = overlong or ("split" if method == "concat" else "error")
        check_choice("method", method, get_args(Method))
        check_choice("overlong", overlong, get_args(Overlong))
        check_choice("on_error", on_error, ["raise", "skip"])
        if not names or ADDED_FIELDS.keys() & names:
            raise OptionError(f"Pack one or more fields, none named {' or '.join(ADDED_FIELDS)}.")
        if random_feature := next((f for f in features_used(node, names) if f.is_random), None):
            raise random_in_pack_error(random_feature)
        _by_field("pad", pad, names)
        _by_field("separator", 0 if separator is None else separator, names)
        return cls(names, length, method, overlong, overlap, pad, separator, key, on_error)

    @property
    def end_token(self) -> float | None:
        """The separator of the first field. It follows each row that does not end in it."""
        if self.separator is None:
            return None
        first = self.names[0]
        pad = _by_field("pad", self.pad, self.names).get(first, 0.0)
        return _by_field("separator", self.separator, self.names).get(first, pad)

    def packed(self, types: Mapping[str, tuple[str, Sequence[int]]]) -> dict[str, PackedField]:
        """Returns how each field is packed, given the dtype and the shape of one of its tokens."""
        pads = dict.fromkeys(self.names, 0.0) | _by_field("pad", self.pad, self.names)
        packed = {}
        for name in self.names:
            dtype, shape = types[name]
            separator = None
            if self.separator is not None:
                separator = _by_field("separator", self.separator, self.names).get(name, pads[name])
            dtype = _widen_dtype(dtype, pads[name], separator or 0)
            packed[name] = PackedField(dtype, tuple(shape), pads[name], separator)
        return packed

    def features(self, packed: Mapping[str, PackedField]) -> dict[str, Feature]:
        """Returns the features of a pack with these fields."""
        features: dict[str, Feature] = {
            name: Value(spec.dtype, (self.length, *spec.shape)) for name, spec in packed.items()
        }
        return features | {name: Value(kind, (self.length,)) for name, kind in ADDED_FIELDS.items()}


def _by_field(option: str, value: Token, names: Sequence[str]) -> dict[str, float]:
    """Returns the `pad` or `separator` option as a dict from field names to numbers."""
    values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(names, value)
    check_fields(values, dict.fromkeys(names))
    if not all(isinstance(number, Real) for number in values.values()):
        raise OptionError(
            f"{option} must be a number, or a dict of numbers by field, not {value!r}."
        )
    return values


def _widen_dtype(dtype: str, *numbers: float) -> str:
    """Widens `dtype` until it holds the numbers, such as a pad of -100 for unsigned tokens."""
    if np.dtype(dtype).kind == "f":
        largest = max((abs(number) for number in numbers if math.isfinite(number)), default=0)
        candidates = (name for name in (dtype, "float32") if largest <= float(np.finfo(name).max))
        return next(candidates, "float64")
    for number in numbers:
        if number % 1:
            raise OptionError(
                f"{number} cannot be stored among {dtype} tokens. Use a whole number."
            )
        if np.array(int(number)).astype(dtype) != number:
            dtype = np.result_type(dtype, np.min_scalar_type(int(number))).name
            if np.dtype(dtype).kind not in "iu":
                raise OptionError(f"No integer type holds both {number} and these tokens.")
    return dtype
