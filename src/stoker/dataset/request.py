"""What passes through the tree of nodes: a request for rows goes down, and a table comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Column, Ints
from stoker.errors import FieldError, unknown_message
from stoker.features import base as features
from stoker.features.base import Feature
from stoker.formats.base import Source
from stoker.order.keys import Keys, key_of
from stoker.runtime import INLINE, Runtime


class Shuffle(NamedTuple):
    """One epoch's shuffle. With no lanes it is a true shuffle, even over blocks."""

    key: int
    lanes: int = 0
    # What the key was made of, for a node whose order goes on from one epoch to the next.
    seed: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, seed: int, epoch: int, lanes: int) -> Shuffle:
        return cls(key_of("order", seed, epoch), lanes, seed, epoch)


@dataclass(frozen=True, slots=True)
class Request:
    rows: Ints
    keys: Keys  # One for each row; all randomness beneath derives from them.
    fields: Sequence[str] | None = None  # None asks for all.
    # The shuffle that `rows` came from. Only a node with an order of its own needs it.
    shuffle: Shuffle | None = None
    channels_first: bool = False
    runtime: Runtime = INLINE


@dataclass(slots=True)
class Table:
    """The columns of the good rows of a request. Each fetch makes a new one, free to change."""

    columns: dict[str, Column]
    features: dict[str, Feature]
    slots: Ints  # The place in the request of each row here, rising.
    errors: dict[int, Exception] = field(default_factory=dict)  # By the place of a bad row.
    encoded: set[str] = field(default_factory=set)  # The fields that are not decoded yet.
    seek: tuple[Any, ...] = ()  # See `Context.seek`.
    # From a blend: `origins[:, place]` is the source and source row at a place in the request.
    origins: Ints | None = None

    def drop(self, errors: Mapping[int, Exception]) -> None:
        """Moves the rows at these indices from the columns to the faults."""
        if errors:
            self.errors |= {int(self.slots[index]): fault for index, fault in errors.items()}
            kept = np.delete(np.arange(len(self.slots)), list(errors))
            self.columns, self.slots = columns.take(self.columns, kept), self.slots[kept]

    def keep(self, fields: Sequence[str] | None) -> None:
        if fields is not None:
            check_fields(fields, self.columns)
            self.columns = {name: self.columns[name] for name in fields}
            self.features = {name: self.features[name] for name in fields}
            self.encoded &= set(fields)

    def raise_first_error(self) -> None:
        if self.errors:
            raise self.errors[min(self.errors)]

    def batch(self) -> dict[str, Any]:
        return {
            name: features.to_batch(self.features[name], column)
            for name, column in self.columns.items()
        }

    def rows(self) -> list[dict[str, Any]]:
        rows = {
            name: features.to_rows(self.features[name], column)
            for name, column in self.columns.items()
        }
        return columns.split(rows) if rows else [{} for _ in self.slots]


class PlannedRead(NamedTuple):
    """The rows of one source that a request draws on."""

    source: Source
    rows: Ints
    fields: Sequence[str]


def check_fields(names: Sequence[str] | Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known:
            raise FieldError(unknown_message("field", name, known))
