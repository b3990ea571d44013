"""Decodes a batch of instances into an `Example`, and handles short and bad batches."""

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
class RowErrors:
    """The problems found in a batch. Rows in `bad` are dropped; `notes` are only logged."""

    bad: dict[int, str] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)

    def reject(self, row: int, reason: str) -> None:
        self.bad.setdefault(row, reason)

    def good(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Returns `rows` without the bad ones."""
        return np.delete(rows, list(self.bad), axis=0) if self.bad else rows

    def context(self) -> Context:
        """Returns a decoding context for features that draw no random numbers."""
        return Context(self.reject, keys=lambda: np.empty(0, np.uint64))


class Decoder(ABC):
    """The format-specific part of a reader.

    It must not refer to the reader, because the reader's threads stop only when it is freed.
    """

    # How messages describe the position of an instance in its store.
    position_format = ", record at byte {}"

    @abstractmethod
    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        """Splits the stores into instances, and yields them in chunks."""

    @abstractmethod
    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema | None:
        """Returns the schema, given the first record if there is one.

        It is called before `decode`. `where` names that record in error messages.
        """

    @abstractmethod
    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        """Returns a tensor for each attribute, without the rejected rows."""

    def load(self, batch: Instances, stores: Sequence[DataStore]) -> Blobs:
        """Returns the bytes of a batch's records."""
        return batch.records

    def describe(self, batch: Instances, row: int, stores: Sequence[DataStore]) -> str:
        """Returns the store and position of an instance, for a message."""
        return stores[batch.stores[row]].id + self.position_format.format(batch.positions[row])


class DecodedBatch(NamedTuple):
    """The result of one background task."""

    example: Example | None  # None if the example is skipped or dropped.
    size: int  # The size of its instances in bytes.
    warnings: list[str]


def decode_batch(
    decoder: Decoder, schema: Schema, params: DataReaderParams, batch: Instances
) -> DecodedBatch:
    """Decodes a batch, and applies `last_example_handling` and `bad_example_handling`."""

    def describe(row: int, reason: str) -> str:
        return f"{decoder.describe(batch, row, params.dataset)}: {reason}."

    last_handling, rows, warnings = params.last_example_handling.name, len(batch), []
    if rows < params.batch_size:
        if last_handling.endswith("WARN"):
            action = "dropped" if last_handling.startswith("DROP") else "padded"
            warnings.append(f"The last example has only {rows} instance(s), and is {action}.")
        if last_handling.startswith("DROP"):
            return DecodedBatch(None, 0, warnings)
        rows = params.batch_size if last_handling.startswith("PAD") else rows
    records, report = decoder.load(batch, params.dataset), RowErrors()
    tensors, size = decoder.decode(records, report), int(records.lengths.sum())
    warnings += [describe(*note) for note in report.notes]
    if bad_rows := sorted(report.bad.items()):
        if params.bad_example_handling is BadExampleHandling.ERROR:
            raise InvalidInstanceError(f"{describe(*bad_rows[0])} Or set bad_example_handling.")
        bad_handling = params.bad_example_handling.name
        if params.warn_bad_instances:
            warnings += [describe(*item) for item in bad_rows]
        if bad_handling.endswith("WARN"):
            action = "skipped" if bad_handling.startswith("SKIP") else "padded"
            first_error = describe(*bad_rows[0])
            warnings.append(
                f"An example with {len(bad_rows)} bad instance(s) is {action}. {first_error}"
            )
        if bad_handling.startswith("SKIP"):
            return DecodedBatch(None, size, warnings)
    padding = rows - len(batch) + len(bad_rows)
    example = Example(schema, [padded(item, rows) for item in tensors] if padding else tensors)
    example.padding = padding
    return DecodedBatch(example, size, warnings)
