"""`Dataset.pack`: checks the options, and plans which tokens go into each pack.

The plan is an index with three arrays. A piece is a run of consecutive tokens from one row.

- "pieces" has four numbers for each piece: its row, its start in the row, its size, and the
  length of the row.
- "firsts" has the first piece of each pack, followed by the number of pieces.
- "leads" has, for each pack, a lower bound on the rows that it and all later packs read.
"""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from stoker.columns import Ints
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.node import Node, bad_sample, features_used, random_in_pack_error
from stoker.dataset.ops.lengths import (
    BlendLengths,
    Measure,
    common_token_types,
    fields_to_measure,
    lengths_of,
)
from stoker.dataset.ops.pack.node import ADDED_FIELDS, Pack, PackedField
from stoker.dataset.request import check_fields
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.values import Value
from stoker.order import packs
from stoker.storage.index import IndexWriter

log = logging.getLogger("stoker")

Method: TypeAlias = Literal["concat", "best_fit"]
Overlong: TypeAlias = Literal["error", "split", "truncate", "drop"]
Token: TypeAlias = float | Mapping[str, float]

_CHUNK_ROWS = 1 << 18
_MAX_PACK_LENGTH = 1 << 30


def pack(
    node: Node,
    names: Sequence[str],
    length: int,
    method: Method,
    overlong: Overlong | None,
    pad: Token,
    separator: Token | None,
    key: str | None,
    on_error: Literal["raise", "skip"],
) -> Pack:
    """Returns the node for `Dataset.pack`, which documents the options."""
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
    pads = dict.fromkeys(names, 0.0) | _by_field("pad", pad, names)
    separators = {} if separator is None else _by_field("separator", separator, names)
    fields = fields_to_measure(node, names, key, "pack")
    measure: Measure = "tokens" if on_error == "raise" else "good tokens"
    # With a key, the cached lengths are checked first, and the plan is cached under their hashes.
    digests = (
        None if key is None else [meta["digest"] for meta in lengths_of(fields, measure).metas]
    )
    plan = cached_index(
        "packs",
        2,
        fields,
        _build,
        length=length,
        method=method,
        overlong=overlong,
        separated=separator is not None,
        measure=measure,
        digests=digests,
    )
    for warning in plan.meta["warnings"]:
        log.warning("Packing %r: %s", names[0], warning)
    packed = {}
    for name in names:
        dtype, shape = plan.meta["kinds"][name]
        field_separator = None if separator is None else separators.get(name, pads[name])
        packed[name] = PackedField(
            _widen_dtype(dtype, pads[name], field_separator or 0),
            tuple(shape),
            pads[name],
            field_separator,
        )
    features = {name: Value(spec.dtype, (length, *spec.shape)) for name, spec in packed.items()}
    features |= {name: Value(dtype, (length,)) for name, dtype in ADDED_FIELDS.items()}
    options = {"method": method, "overlong": overlong, "key": key, "on_error": on_error}
    return Pack(node, length, packed, plan, features, options)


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


def _build(
    fields: FieldSelection,
    writer: IndexWriter,
    length: int,
    method: Method,
    overlong: Overlong,
    separated: bool,
    measure: Measure,
    digests: list[str] | None,
) -> dict[str, Any]:
    """Writes the plan and returns its metadata. `digests` only affects the cache file's name."""
    node, lengths = fields.node, lengths_of(fields, measure, check=False)
    for number, source in lengths.sources.items() if isinstance(lengths, BlendLengths) else ():
        if any(meta["nulls"] == meta["rows"] for meta in source.metas):
            raise OptionError(
                f"Dataset {number} of the blend has no values in {fields.names[0]!r}, so no pack "
                "would hold any of it. Give the field that name with rename_columns, or leave "
                "the dataset out."
            )
    overlong_count = 0

    def chunks() -> Iterator[Ints]:
        """Yields the number of tokens that each row contributes, including its separator."""
        nonlocal overlong_count
        for start in range(0, len(node), _CHUNK_ROWS):
            sizes = lengths.at(np.arange(start, min(start + _CHUNK_ROWS, len(node))), None)
            sizes += (sizes > 0) * separated
            if overlong != "split" and len(too_long := np.flatnonzero(sizes > length)):
                if overlong == "error":
                    raise _too_long_error(
                        fields, start + int(too_long[0]), int(sizes[too_long[0]]), length
                    )
                sizes[too_long] = length if overlong == "truncate" else 0
                overlong_count += len(too_long)
            yield sizes

    piece_count, hasher = 0, hashlib.blake2b(method.encode(), digest_size=16)
    for part in (packs.concatenated if method == "concat" else packs.best_fit)(chunks(), length):
        pieces = np.stack([*part.pieces, lengths.at(part.pieces.rows, None)], axis=1)
        hasher.update(pieces.astype("<i8").data)
        writer.append("pieces", pieces.ravel())
        writer.append("firsts", piece_count + part.first_pieces)
        writer.append("leads", part.min_rows)
        piece_count += len(pieces)
    if not piece_count:
        raise OptionError(f"There is nothing to pack: no row gives {fields.names[0]!r} a token.")
    writer.append("firsts", np.array([piece_count]))
    return {
        "digest": hasher.hexdigest(),
        "kinds": common_token_types(meta["kinds"] for meta in lengths.metas),
        "warnings": _warnings(lengths.metas, overlong_count, overlong),
    }


def _too_long_error(fields: FieldSelection, row: int, size: int, length: int) -> Exception:
    return bad_sample(
        fields.node.describe(row),
        fields.names[0],
        f"its {size:,} tokens do not fit a pack of {length:,}. Raise the length, or pass "
        'overlong="split", "truncate" or "drop"',
    )


def _warnings(metas: list[dict[str, Any]], too_long: int, overlong: Overlong) -> list[str]:
    first_error = next((meta["first_bad"] for meta in metas if meta["bad"]), None)
    counts = {
        f"over-long rows are {'truncated' if overlong == 'truncate' else 'left out'}.": too_long,
        "rows are null, and give no tokens.": sum(meta["nulls"] for meta in metas),
        f"bad rows are left out. The first: {first_error}": sum(meta["bad"] for meta in metas),
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
