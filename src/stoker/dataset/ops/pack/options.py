"""The options of `Dataset.pack`, and the fields that they give a pack."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from stoker.dataset.node import Node, features_used, random_in_pack_error, tree
from stoker.dataset.ops.pack.tokens import token_lists
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probed_features, scan_keys
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.base import Feature
from stoker.features.values import Value

Method: TypeAlias = Literal["concat", "best_fit"]
Overlong: TypeAlias = Literal["error", "split", "truncate", "drop"]
Token: TypeAlias = float | Mapping[str, float]
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
Size: TypeAlias = str | Callable[[Mapping[str, Any]], float] | None

ADDED_FIELDS = {"position_ids": "int32", "segment_ids": "int32", "mask": "bool"}
IGNORED_LABEL = -100  # The label that a loss leaves out.
_MAX_PACK_LENGTH = 1 << 30
_SAMPLED_ROWS = 16


class PackedField(NamedTuple):
    """How one field is packed."""

    dtype: str
    shape: tuple[int, ...]  # The shape of one token.
    pad: float
    separator: float | None


def holds_labels(name: str, dtype: str, shape: Sequence[int]) -> bool:
    """Whether a packed field holds the targets of a loss, which `IGNORED_LABEL` switches off."""
    return name == "labels" and np.dtype(dtype).kind in "iu" and not shape


@dataclass(frozen=True)
class PackOptions:
    """The checked options of `Dataset.pack`, which documents them."""

    # For each packed field, the fields that make up a row's segments. Most rows have one segment.
    segments: Mapping[str, Sequence[str]]
    length: int
    method: Method
    overlong: Overlong
    overlap: int  # Pack k of a stream starts at token `k * (length - overlap)`.
    pad: Token
    separator: Token | None
    keep: Sequence[str]
    size: Size
    key: str | None
    on_error: Literal["raise", "skip"]

    @classmethod
    def checked(
        cls,
        node: Node,
        column: Columns,
        length: int,
        *,
        method: Method | None,
        overlong: Overlong | None,
        overlap: int,
        pad: Token,
        separator: Token | None,
        keep: bool | str | Sequence[str],
        size: Size,
        key: str | None,
        on_error: Literal["raise", "skip"],
    ) -> PackOptions:
        if (length := check_count("length", length)) > _MAX_PACK_LENGTH:
            raise OptionError(f"A pack holds at most 2**30 tokens, not {length:,}.")
        segments = _segments(node, column)
        if isinstance(keep, bool) or "labels" not in _as_names(node, keep):
            segments = _with_labels(node, segments)
        kept = _kept(node, keep, segments)
        whole = _are_whole(segments, kept, size)
        method = method or ("best_fit" if whole else "concat")
        overlong = overlong or ("split" if method == "concat" else "error")
        check_choice("method", method, get_args(Method))
        check_choice("overlong", overlong, get_args(Overlong))
        check_choice("on_error", on_error, ["raise", "skip"])
        overlap = check_count("overlap", overlap, 0)
        options = cls(
            segments, length, method, overlong, overlap, pad, separator, kept, size, key, on_error
        )
        options._check(node)
        return options

    def _check(self, node: Node) -> None:
        if not (self.names or (self.keep and self.size)):
            raise OptionError("Pack one or more fields, or pass keep and size to group samples.")
        if self.names and ADDED_FIELDS.keys() & {*self.names, *self.keep}:
            raise OptionError(f"Pack or keep fields, none named {' or '.join(ADDED_FIELDS)}.")
        if both := self.segments.keys() & {*self.keep}:
            raise OptionError(f"Field {both.pop()!r} cannot be both packed and kept.")
        if self.overlap > min(1, self.length - 1) or (self.overlap and self.method != "concat"):
            raise OptionError(
                'overlap is 0, or 1 for packs of at least two tokens with method="concat". '
                "A row that stays whole loses no target, and needs no overlap."
            )
        if self.whole and (self.method == "concat" or self.overlong in ("split", "truncate")):
            raise OptionError(
                "With keep, size or several segments, samples stay whole. "
                'So method is "best_fit", and overlong is "error" or "drop".'
            )
        if not (self.size is None or isinstance(self.size, str) or callable(self.size)):
            raise OptionError(f"size is a field's name or a function of a row, not {self.size!r}.")
        if isinstance(self.size, str) and not node.opaque:
            check_fields([self.size], node.features)
        random_feature = next((f for f in features_used(node, self.inputs) if f.is_random), None)
        if random_feature and not self.whole:
            raise random_in_pack_error(random_feature)
        _by_field("pad", self.pad, self.names)
        _by_field("separator", 0 if self.separator is None else self.separator, self.names)

    @property
    def names(self) -> list[str]:
        """The packed fields."""
        return list(self.segments)

    @property
    def token_names(self) -> list[str]:
        """The packed fields, starting with the one that holds the tokens."""
        return sorted(self.segments, key=lambda name: name == "labels" or _is_mask(name))

    @property
    def inputs(self) -> list[str]:
        """The fields that the packed ones are made from."""
        return list(dict.fromkeys(part for parts in self.segments.values() for part in parts))

    @property
    def whole(self) -> bool:
        """Whether these are packs of whole samples."""
        return _are_whole(self.segments, self.keep, self.size)

    @property
    def end_token(self) -> float | None:
        """The separator of the tokens. It follows each row that does not end in it."""
        if self.separator is None or not self.segments:
            return None
        first = self.token_names[0]
        pad = _by_field("pad", self.pad, self.names).get(first, 0.0)
        return _by_field("separator", self.separator, self.names).get(first, pad)

    def packed(self, types: Mapping[str, tuple[str, Sequence[int]]]) -> dict[str, PackedField]:
        """Returns how each field is packed, given the dtype and the shape of one of its tokens."""
        return {name: self._packed(name, *types[name]) for name in self.segments}

    def _packed(self, name: str, dtype: str, shape: Sequence[int]) -> PackedField:
        is_labels = holds_labels(name, dtype, shape)
        # A single number for `pad` or `separator` is a token, which a mask must not hold.
        is_mask = _is_mask(name) and name != self.token_names[0]
        pad = IGNORED_LABEL if is_labels else 0 if is_mask else self.pad
        if isinstance(pad, Mapping):
            pad = 0.0
        if isinstance(self.pad, Mapping):
            pad = self.pad.get(name, pad)
        separator = 1 if is_mask and self.separator is not None else self.end_token
        if isinstance(self.separator, Mapping):
            separator = self.separator.get(name, separator if is_labels or is_mask else pad)
        dtype = _widen_dtype(dtype, pad, separator or 0, IGNORED_LABEL * is_labels)
        return PackedField(dtype, tuple(shape), pad, separator)

    def features(self, packed: Mapping[str, PackedField]) -> dict[str, Feature]:
        """Returns the features of a pack with these fields."""
        features: dict[str, Feature] = {
            name: Value(spec.dtype, (self.length, *spec.shape)) for name, spec in packed.items()
        }
        return features | {name: Value(kind, (self.length,)) for name, kind in ADDED_FIELDS.items()}


def _is_mask(name: str) -> bool:
    return name.endswith(("_mask", "_masks"))


def _are_whole(segments: Mapping[str, Sequence[str]], keep: Sequence[str], size: Size) -> bool:
    return bool(keep or size) or any(parts != [name] for name, parts in segments.items())


def _as_names(node: Node, names: str | Sequence[str]) -> list[str]:
    unique = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not node.opaque:  # After `map`, names are checked when the function runs.
        check_fields(unique, node.features)
    return unique


def _segments(node: Node, column: Columns) -> dict[str, list[str]]:
    if not isinstance(column, Mapping):
        return {name: [name] for name in _as_names(node, () if column is None else column)}
    segments = {
        name: [parts] if isinstance(parts, str) else [*parts] for name, parts in column.items()
    }
    _as_names(node, [part for parts in segments.values() for part in parts])
    if len({len(parts) for parts in segments.values()}) > 1 or not all(segments.values()):
        raise OptionError(
            "Each packed field must be made of the same number of fields, at least 1."
        )
    return segments


def _kept(
    node: Node, keep: bool | str | Sequence[str], segments: Mapping[str, Sequence[str]]
) -> list[str]:
    if not isinstance(keep, bool):
        return _as_names(node, keep)
    used = {*segments, *(part for parts in segments.values() for part in parts)}
    return [name for name in probed_features(node) if name not in used] if keep else []


def _with_labels(node: Node, segments: dict[str, list[str]]) -> dict[str, list[str]]:
    """Adds "labels" to the packed fields if "input_ids" has one for each of its tokens."""
    tokens = segments.get("input_ids", [])
    labels = [name.removesuffix("input_ids") + "labels" for name in tokens]
    if not (tokens and len(node)) or "labels" in segments:
        return segments
    if not all(name in probed_features(node) for name in labels):
        return segments
    # Without the labels of a chat, the user's turns would be learnt too. So if a `map` has cut only
    # the tokens, the rows are bad samples. Only `Tokenize` has `outputs`.
    if any(labels[0] in getattr(part, "outputs", ()) for part in tree(node)):
        return segments | {"labels": labels}
    table = first_rows(node, [*tokens, *labels])
    try:
        lists, _ = token_lists(table, [*tokens, *labels])
    except OptionError:  # They are not lists of numbers, but perhaps one class for each row.
        return segments
    token_counts, label_counts = (
        np.concatenate([lists[name].lengths for name in names]) for names in (tokens, labels)
    )
    # A few rows that differ are bad samples. The targets of a translation differ in most rows.
    matches = (token_counts == label_counts)[label_counts > 0]
    return segments | {"labels": labels} if matches.any() and matches.mean() >= 0.5 else segments


def first_rows(node: Node, names: Sequence[str]) -> Table:
    """Decodes some fields of the first few rows, which usually lie in one block."""
    rows = np.arange(min(len(node), _SAMPLED_ROWS))
    return node.fetch_decoded(Request(rows, scan_keys(rows), names))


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
