"""The `Request` that is passed down the tree of nodes, and the `Table` that is returned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Column, Ints
from stoker.dataset.linked import LinkedRead
from stoker.errors import FieldError, unknown_message
from stoker.features import base as features
from stoker.features.base import Feature
from stoker.formats.base import Source
from stoker.order.keys import Keys, key_of
from stoker.runtime import INLINE, Runtime


class Shuffle(NamedTuple):
    """The shuffle of one epoch. If `lanes` is 0, it is a true shuffle that ignores blocks."""

    key: int
    lanes: int = 0
    # The key is derived from these two. A blend needs them to continue its order across epochs.
    seed: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, seed: int, epoch: int, lanes: int) -> Shuffle:
        return cls(key_of("order", seed, epoch), lanes, seed, epoch)


@dataclass(frozen=True, slots=True)
class Request:
    """Asks a node for some fields of some rows. A position in `rows` is called a slot."""

    rows: Ints
    keys: Keys  # One random key for each row, from which all its randomness is derived.
    fields: Sequence[str] | None = None  # None means all fields.
    # The shuffle that produced `rows`. It decides what the rows of blends and packs hold.
    shuffle: Shuffle | None = None
    channels_first: bool = False
    runtime: Runtime = INLINE
    # Whether the rows are read for a pack. The keys are then the same in every epoch, so it is an
    # error for a feature to ask for them.
    for_pack: bool = False
    # Whether `planned_reads` must be exact at any cost, because a message names the rows.
    for_message: bool = False
    # The keys of the samples that are false in `batch.valid`, which must not affect the others.
    # Unlike a mask, they stay correct when a node passes on only some of the rows.
    fillers: tuple[int, ...] = ()
    # The name under which each renamed field is returned. That name salts the field's keys.
    final_names: Mapping[str, str] = field(default_factory=dict)
    # If set, `planned_reads` appends an entry for each source, to find the files that rows name.
    linked: list[LinkedRead] | None = None
    # If set, `planned_reads` appends functions that download what extents cannot describe. Each
    # returns the number of bytes.
    downloads: list[Callable[[], int]] | None = None

    def with_fillers(self, slots: Ints | list[int]) -> Request:
        """Returns this request with the samples in these slots marked as fillers too."""
        return replace(self, fillers=(*self.fillers, *self.keys[slots].tolist()))


@dataclass(slots=True)
class Table:
    """The result of a request. Each fetch returns a new table, which the caller may modify."""

    columns: dict[str, Column]  # These hold only the good rows.
    features: dict[str, Feature]
    slots: Ints  # Each good row's position in the request, in ascending order.
    errors: dict[int, Exception] = field(default_factory=dict)  # Each bad row's error, by slot.
    encoded: set[str] = field(default_factory=set)  # The fields that are not decoded yet.
    seek: tuple[Any, ...] = ()  # See `Context.seek`.
    # Set by a blend: `origins[:, slot]` holds the number of the source and the row within it.
    origins: Ints | None = None

    def drop(self, errors: Mapping[int, Exception]) -> None:
        """Removes bad rows and records their errors, whose keys are indices into the columns."""
        if errors:
            self.errors |= {int(self.slots[index]): error for index, error in errors.items()}
            kept = np.delete(np.arange(len(self.slots)), list(errors))
            self.columns, self.slots = columns.take(self.columns, kept), self.slots[kept]

    def keep(self, fields: Sequence[str] | None) -> None:
        """Keeps only these fields, in this order. None keeps them all."""
        if fields is not None:
            check_fields(fields, self.columns)
            self.columns = {name: self.columns[name] for name in fields}
            self.features = {name: self.features[name] for name in fields}
            self.encoded &= set(fields)

    def raise_first_error(self) -> None:
        if self.errors:
            raise self.errors[min(self.errors)]

    def batch(self) -> dict[str, Any]:
        """Returns the decoded columns as one batch."""
        return {
            name: features.to_batch(self.features[name], column)
            for name, column in self.columns.items()
        }

    def rows(self) -> list[dict[str, Any]]:
        """Returns the decoded columns as one dict for each row."""
        values = {
            name: features.to_rows(self.features[name], column)
            for name, column in self.columns.items()
        }
        return columns.split(values) if values else [{} for _ in self.slots]


class PlannedRead(NamedTuple):
    """The rows and fields that a request will read from one source."""

    source: Source
    rows: Ints
    fields: Sequence[str]


def check_fields(names: Sequence[str] | Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """Raises `FieldError` if any of the names is not a key of `known`."""
    for name in names:
        if name not in known:
            raise FieldError(unknown_message("field", name, known))
