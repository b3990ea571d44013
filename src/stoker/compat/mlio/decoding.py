"""From a batch of instances to an `Example`: what a format provides, and what all formats share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs
from stoker.compat.mlio.errors import InvalidInstanceError
from stoker.compat.mlio.example import Example, Schema
from stoker.compat.mlio.instances import Instances
from stoker.compat.mlio.params import BadExampleHandling, DataReaderParams
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import padded
from stoker.features.base import Context


@dataclass
class Report:
    """What is wrong with rows of a batch. A row that is only noted is still good."""

    bad: dict[int, str] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)

    def reject(self, row: int, reason: str) -> None:
        self.bad.setdefault(row, reason)

    def good(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.delete(rows, list(self.bad), axis=0) if self.bad else rows

    def context(self) -> Context:
        """For features that draw no random numbers."""
        return Context(self.reject, keys=lambda: np.empty(0, np.uint64))


class Format(ABC):
    """A reader's own part. It must not refer to the reader, whose threads end when it is freed."""

    # Where an instance is in its store, for messages.
    place = ", record at byte {}"

    @abstractmethod
    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]: ...

    @abstractmethod
    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema | None:
        """Called before `decode` with the first record, or with None if there is none."""

    @abstractmethod
    def decode(self, records: Blobs, report: Report) -> list[Any]:
        """A tensor for each attribute, without the rows that are rejected."""

    def load(self, batch: Instances, stores: Sequence[DataStore]) -> Blobs:
        return batch.records

    def describe(self, batch: Instances, row: int, stores: Sequence[DataStore]) -> str:
        return stores[batch.stores[row]].id + self.place.format(batch.places[row])


class Made(NamedTuple):
    example: Example | None  # None if it is left out.
    size: int  # The bytes of its instances.
    warnings: list[str]


def make(format: Format, schema: Schema, params: DataReaderParams, batch: Instances) -> Made:
    def describe(row: int, reason: str) -> str:
        return f"{format.describe(batch, row, params.dataset)}: {reason}."

    last, rows, warnings = params.last_example_handling.name, len(batch), []
    if rows < params.batch_size:
        if last.endswith("WARN"):
            fate = "dropped" if last.startswith("DROP") else "padded"
            warnings.append(f"The last example has only {rows} instance(s), and is {fate}.")
        if last.startswith("DROP"):
            return Made(None, 0, warnings)
        rows = params.batch_size if last.startswith("PAD") else rows
    records, report = format.load(batch, params.dataset), Report()
    tensors, size = format.decode(records, report), int(records.lengths.sum())
    warnings += [describe(*note) for note in report.notes]
    if bad := sorted(report.bad.items()):
        if params.bad_example_handling is BadExampleHandling.ERROR:
            raise InvalidInstanceError(f"{describe(*bad[0])} Or set bad_example_handling.")
        handling = params.bad_example_handling.name
        if params.warn_bad_instances:
            warnings += [describe(*one) for one in bad]
        if handling.endswith("WARN"):
            fate = "skipped" if handling.startswith("SKIP") else "padded"
            first = describe(*bad[0])
            warnings.append(f"An example with {len(bad)} bad instance(s) is {fate}. {first}")
        if handling.startswith("SKIP"):
            return Made(None, size, warnings)
    padding = rows - len(batch) + len(bad)
    example = Example(schema, [padded(one, rows) for one in tensors] if padding else tensors)
    example.padding = padding
    return Made(example, size, warnings)
