"""Batches of Example or SageMaker messages, parsed natively into flat lists under keys."""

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

_NAMES = {"example": "tf.train.Example", "sagemaker": "SageMaker Record"}


class Key(NamedTuple):
    group: str  # The part of the message; see rust/python/src/records.rs.
    name: bytes
    kind: str

    @classmethod
    def of(cls, group: str, name: str, kind: str) -> Key:
        return cls(group, name.encode(errors="surrogateescape"), kind)

    def __str__(self) -> str:
        return f"the key {self.name.decode(errors='replace')!r}"


class Stored(NamedTuple):
    """What a batch of records holds under one key."""

    values: Any  # All records' values end to end: an array, or `Blobs`.
    counts: int | Ints  # One for all records or one for each; -1 where the key is absent.
    sizes: Stored | None = None  # A feature list's values at each step, or a tensor's shape.
    keys: Stored | None = None  # A sparse tensor's flat indices.

    def each_count(self, records: int) -> Ints:
        """The number of values in each record, which is 0 where the key is absent."""
        return np.maximum(np.broadcast_to(self.counts, records), 0)


Found: TypeAlias = Mapping[Key, Stored]


class Layout(Protocol):
    """How one field is put together from keys."""

    @property
    def keys(self) -> Sequence[Key]: ...

    def column(self, found: Found, records: int) -> Column:
        """The encoded column. Raises `Misfit` if some records do not suit it."""


class Misfit(Exception):
    def __init__(self, reasons: dict[int, str]) -> None:
        self.reasons = reasons


def check(
    bad: NDArray[np.bool_], reason: Callable[[int], str], levels: Sequence[Ints] = ()
) -> None:
    """Raises `Misfit` if any are `bad`: records, or items inside lists of the lengths `levels`."""
    if bad.any():
        places = records = np.flatnonzero(bad)
        for lengths in reversed(levels):
            records = np.searchsorted(np.cumsum(lengths), records, "right")
        records, first = np.unique(records, return_index=True)
        raise Misfit(dict(zip(records.tolist(), map(reason, places[first].tolist()), strict=True)))


def read_columns(
    message: Message, records: Blobs, layouts: Mapping[str, Layout], reject: Reject
) -> dict[str, Column]:
    """The fields of these records. A record that is rejected is null in every column."""
    owners = {key: name for name, layout in layouts.items() for key in layout.keys}
    good = np.ones(len(records), bool)
    batch = records
    while True:
        found, faults = _parse(message, batch, owners)
        columns = {}
        for name, layout in layouts.items():
            try:
                columns[name] = layout.column(found, len(batch))
            except Misfit as misfit:
                for index, reason in misfit.reasons.items():
                    faults.setdefault(index, (reason, name))
        if not faults:
            break
        # Bad records are rare, and starting again without them spares every layout the case.
        places = np.flatnonzero(good)
        for index, fault in faults.items():
            reject(int(places[index]), *fault)
            good[places[index]] = False
        batch = take(records, np.flatnonzero(good))
    if batch is records:
        return columns
    return {name: with_nulls(column, good) for name, column in columns.items()}


def _parse(
    message: Message, records: Blobs, owners: Mapping[Key, str]
) -> tuple[Found, dict[int, tuple[str, str | None]]]:
    keys = list(owners)
    fields, bad = _native.parse_messages(message, records, keys)
    found = {
        key: Stored(
            Blobs(records.data, *values) if key.kind == "bytes" else values,
            counts,
            sizes and Stored(*sizes),
            indices and Stored(*indices),
        )
        for key, (values, counts, sizes, indices) in zip(keys, fields, strict=True)
    }
    faults: dict[int, tuple[str, str | None]] = {}
    for index, number, kind in bad:
        if number is None or kind is None:
            faults[index] = (
                f"it is not a well-formed {_NAMES[message]}. Read it raw to see it",
                None,
            )
        else:
            key = keys[number]
            reason = f"{key} holds {kind} values, not {key.kind}. Leave out the record or the field"
            faults[index] = reason, owners[key]
    return found, faults
