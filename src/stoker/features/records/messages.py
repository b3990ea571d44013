"""Parses batches of Example or SageMaker messages into a flat list of values for each key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take, with_nulls

Message: TypeAlias = Literal["example", "sagemaker"]
# `reject(index, reason, field)`, as a source's `Reading.reject`.
Reject: TypeAlias = Callable[[int, str, str | None], None]

_MESSAGE_NAMES = {"example": "tf.train.Example", "sagemaker": "SageMaker Record"}


class Key(NamedTuple):
    """Identifies one entry of a message, and the kind of values that it should hold."""

    group: str  # The part of the message; see rust/python/src/records.rs.
    name: bytes
    kind: str

    @classmethod
    def of(cls, group: str, name: str, kind: str) -> Key:
        return cls(group, name.encode(errors="surrogateescape"), kind)

    def __str__(self) -> str:
        return f"the key {self.name.decode(errors='replace')!r}"


class KeyValues(NamedTuple):
    """The values that a batch of records has under one key."""

    values: Any  # The values of all the records, concatenated, as an array or `Blobs`.
    counts: int | Ints  # One count for all records, or one each. It is -1 if the key is absent.
    # The number of values in each step of a feature list, or the shape of a tensor.
    sizes: KeyValues | None = None
    keys: KeyValues | None = None  # A sparse tensor's flat indices.

    def counts_per_record(self, record_count: int) -> Ints:
        """Returns the number of values in each record, which is 0 where the key is absent."""
        return np.maximum(np.broadcast_to(self.counts, record_count), 0)


ParsedBatch: TypeAlias = Mapping[Key, KeyValues]


class Layout(Protocol):
    """Assembles one field from the values of one or more keys."""

    @property
    def keys(self) -> Sequence[Key]: ...

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        """Returns the encoded column. Raises `RecordMismatch` if some records do not fit."""


class RecordMismatch(Exception):
    """Some records do not fit a layout. `reasons` maps their positions to messages."""

    def __init__(self, reasons: dict[int, str]) -> None:
        self.reasons = reasons


def check(
    bad: NDArray[np.bool_], reason: Callable[[int], str], levels: Sequence[Ints] = ()
) -> None:
    """Raises `RecordMismatch` if any element of `bad` is true.

    `bad` has one element for each record or, if `levels` is given, for each item of nested lists
    with those lengths. `reason` receives the position of a bad element.
    """
    if bad.any():
        positions = records = np.flatnonzero(bad)
        for lengths in reversed(levels):
            records = np.searchsorted(np.cumsum(lengths), records, "right")
        records, first = np.unique(records, return_index=True)
        raise RecordMismatch(
            dict(zip(records.tolist(), map(reason, positions[first].tolist()), strict=True))
        )


def read_columns(
    message: Message, records: Blobs, layouts: Mapping[str, Layout], reject: Reject
) -> dict[str, Column]:
    """Parses records into one column for each layout. A rejected record is null in all of them."""
    field_of_key = {key: name for name, layout in layouts.items() for key in layout.keys}
    valid = np.ones(len(records), bool)
    batch = records
    while True:
        parsed, errors = _parse(message, batch, field_of_key)
        columns = {}
        for name, layout in layouts.items():
            try:
                columns[name] = layout.column(parsed, len(batch))
            except RecordMismatch as mismatch:
                for index, reason in mismatch.reasons.items():
                    errors.setdefault(index, (reason, name))
        if not errors:
            break
        # Bad records are rare. Parsing again without them means that no layout has to handle them.
        positions = np.flatnonzero(valid)
        for index, error in errors.items():
            reject(int(positions[index]), *error)
            valid[positions[index]] = False
        batch = take(records, np.flatnonzero(valid))
    if batch is records:
        return columns
    return {name: with_nulls(column, valid) for name, column in columns.items()}


def _parse(
    message: Message, records: Blobs, field_of_key: Mapping[Key, str]
) -> tuple[ParsedBatch, dict[int, tuple[str, str | None]]]:
    keys = list(field_of_key)
    fields, failures = _native.parse_messages(message, records, keys)
    parsed = {
        key: KeyValues(
            Blobs(records.data, *values) if key.kind == "bytes" else values,
            counts,
            sizes and KeyValues(*sizes),
            indices and KeyValues(*indices),
        )
        for key, (values, counts, sizes, indices) in zip(keys, fields, strict=True)
    }
    errors: dict[int, tuple[str, str | None]] = {}
    for index, key_number, kind in failures:
        if key_number is None or kind is None:
            errors[index] = (
                f"it is not a well-formed {_MESSAGE_NAMES[message]}. Read it raw to see it",
                None,
            )
        else:
            key = keys[key_number]
            reason = f"{key} holds {kind} values, not {key.kind}. Leave out the record or the field"
            errors[index] = reason, field_of_key[key]
    return parsed, errors
