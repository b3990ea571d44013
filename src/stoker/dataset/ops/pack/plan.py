"""`Dataset.pack`: checks the options and plans the packs."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from stoker.columns import Ints
from stoker.dataset.derived import Fields, derive
from stoker.dataset.node import Node, bad_sample, decoders
from stoker.dataset.ops.lengths import Measure, Routed, fields_to_measure, joined_kinds, lengths_of
from stoker.dataset.ops.pack.node import ADDED_FIELDS, Pack, Packed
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
_LONGEST_PACK = 1 << 30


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
    if (length := check_count("length", length)) > _LONGEST_PACK:
        raise OptionError(f"A pack holds at most 2**30 tokens, not {length:,}.")
    overlong = overlong or ("split" if method == "concat" else "error")
    check_choice("method", method, get_args(Method))
    check_choice("overlong", overlong, get_args(Overlong))
    check_choice("on_error", on_error, ["raise", "skip"])
    if not names or ADDED_FIELDS.keys() & names:
        raise OptionError(f"Pack one or more fields, none named {' or '.join(ADDED_FIELDS)}.")
    if drawn := next((one for one in decoders(node, names) if one.is_random), None):
        raise OptionError(
            f"pack reads each row the same way in every epoch, so {drawn!r} would not be random. "
            "Decode without chance, or leave that field out with select_columns."
        )
    pads = dict.fromkeys(names, 0.0) | _by_field("pad", pad, names)
    separators = {} if separator is None else _by_field("separator", separator, names)
    fields = fields_to_measure(node, names, key, "pack")
    measure: Measure = "tokens" if on_error == "raise" else "good tokens"
    # Under a key the lengths are checked first, and a plan serves only for those very lengths.
    digests = None if key is None else [one["digest"] for one in lengths_of(fields, measure).metas]
    plan = derive(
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
        end = None if separator is None else separators.get(name, pads[name])
        packed[name] = Packed(_holding(dtype, pads[name], end or 0), tuple(shape), pads[name], end)
    features = {name: Value(one.dtype, (length, *one.shape)) for name, one in packed.items()}
    features |= {name: Value(dtype, (length,)) for name, dtype in ADDED_FIELDS.items()}
    options = {"method": method, "overlong": overlong, "key": key, "on_error": on_error}
    return Pack(node, length, packed, plan, features, options)


def _by_field(option: str, value: Token, names: Sequence[str]) -> dict[str, float]:
    values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(names, value)
    check_fields(values, dict.fromkeys(names))
    if not all(isinstance(one, Real) for one in values.values()):
        raise OptionError(f"{option} must be a number, or a dict of one a field, not {value!r}.")
    return values


def _holding(dtype: str, *numbers: float) -> str:
    """`dtype`, widened if need be, so that a pad of -100 can follow unsigned tokens."""
    if np.dtype(dtype).kind == "f":
        largest = max((abs(number) for number in numbers if math.isfinite(number)), default=0)
        wider = (name for name in (dtype, "float32") if largest <= float(np.finfo(name).max))
        return next(wider, "float64")
    for number in numbers:
        if number % 1:
            raise OptionError(f"{number} cannot stand among {dtype} tokens. Use a whole number.")
        if np.array(int(number)).astype(dtype) != number:
            dtype = np.result_type(dtype, np.min_scalar_type(int(number))).name
            if np.dtype(dtype).kind not in "iu":
                raise OptionError(f"No integer type holds both {number} and these tokens.")
    return dtype


def _build(
    fields: Fields,
    writer: IndexWriter,
    length: int,
    method: Method,
    overlong: Overlong,
    separated: bool,
    measure: Measure,
    digests: list[str] | None,
) -> dict[str, Any]:
    """`digests` serves only to name the cached plan."""
    node, lengths = fields.node, lengths_of(fields, measure, check=False)
    for number, source in lengths.sources.items() if isinstance(lengths, Routed) else ():
        if any(meta["nulls"] == meta["rows"] for meta in source.metas):
            raise OptionError(
                f"Dataset {number} of the blend has no values in {fields.names[0]!r}, so no pack "
                "would hold any of it. Give the field that name with rename_columns, or leave "
                "the dataset out."
            )
    too_long = 0

    def chunks() -> Iterator[Ints]:
        nonlocal too_long
        for start in range(0, len(node), _CHUNK_ROWS):
            sizes = lengths.at(np.arange(start, min(start + _CHUNK_ROWS, len(node))), None)
            sizes += (sizes > 0) * separated
            if overlong != "split" and len(over := np.flatnonzero(sizes > length)):
                if overlong == "error":
                    raise _too_long(fields, start + int(over[0]), int(sizes[over[0]]), length)
                sizes[over] = length if overlong == "truncate" else 0
                too_long += len(over)
            yield sizes

    count, hasher = 0, hashlib.blake2b(method.encode(), digest_size=16)
    for part in (packs.concatenated if method == "concat" else packs.best_fit)(chunks(), length):
        pieces = np.stack([*part.pieces, lengths.at(part.pieces.rows, None)], axis=1)
        hasher.update(pieces.astype("<i8").data)
        writer.append("pieces", pieces.ravel())
        writer.append("firsts", count + part.firsts)
        writer.append("leads", part.leads)
        count += len(pieces)
    if not count:
        raise OptionError(f"There is nothing to pack: no row gives {fields.names[0]!r} a token.")
    writer.append("firsts", np.array([count]))
    return {
        "digest": hasher.hexdigest(),
        "kinds": joined_kinds(meta["kinds"] for meta in lengths.metas),
        "warnings": _warnings(lengths.metas, too_long, overlong),
    }


def _too_long(fields: Fields, row: int, size: int, length: int) -> Exception:
    return bad_sample(
        fields.node.describe(row),
        fields.names[0],
        f"its {size:,} tokens do not fit a pack of {length:,}. Raise the length, or pass "
        'overlong="split", "truncate" or "drop"',
    )


def _warnings(metas: list[dict[str, Any]], too_long: int, overlong: Overlong) -> list[str]:
    first_bad = next((meta["first_bad"] for meta in metas if meta["bad"]), None)
    counts = {
        f"over-long rows are {'truncated' if overlong == 'truncate' else 'left out'}.": too_long,
        "rows are null, and give no tokens.": sum(meta["nulls"] for meta in metas),
        f"bad rows are left out. The first: {first_bad}": sum(meta["bad"] for meta in metas),
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
