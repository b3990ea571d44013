"""What a format gives the engine: a source of rows with random access."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from stoker.columns import Bytes, Column, Ints
from stoker.features.base import Feature
from stoker.order.lanes import Blocks, even_blocks
from stoker.runtime import Runtime
from stoker.storage.files import Extents, Files

# Finds what a path or URL names, as `stoker.open` would, for files that refer to others.
Locate: TypeAlias = Callable[[str], Files]


class Reject(Protocol):
    def __call__(self, index: int, reason: str, field: str | None = None) -> None:
        """Reports `rows[index]` as bad. Any placeholder may stand in its place in the columns."""


@dataclass(frozen=True, slots=True)
class Reading:
    """What a source may use while it reads."""

    reject: Reject
    runtime: Runtime


@dataclass(frozen=True)
class Matrix:
    """Fields side by side, as `Dataset.stack` asks for them. `fill` stands in for nulls."""

    columns: tuple[str, ...]
    dtype: str
    fill: float | None

    NULL: ClassVar[str] = "a null cannot be stacked. Pass fill= to stack with the number to use"


class ListViews(NamedTuple):
    """Lists of numbers where they lie, which the borrower must not change.

    List i is `lengths[i]` items of `dtype`, from item `starts[i]` of `buffers[which[i]]`.
    """

    buffers: list[Bytes]
    dtype: np.dtype[Any]
    which: Ints
    starts: Ints
    lengths: Ints


class Source(ABC):
    """Rows of one format. A source is immutable, picklable and safe to read from many threads."""

    features: Mapping[str, Feature]
    # The files that the rows come from; None for data in memory, which overrides `identity`.
    files: Files | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        """Encoded columns (see `stoker.columns`) of those fields, for rows in any order.

        Rows may repeat, and there may be none. The columns can reach the user as they are, so
        each array is either fresh or read-only.
        """

    def describe(self, row: int) -> str:
        """The file and the record, for messages."""
        return f"row {row}"

    def identity(self) -> Any:
        """JSON that tells this data from other data, wherever it lies. Saved states hold it."""
        return [len(self), None if self.files is None else self.files.content_digest()]

    def corrections(self) -> Sequence[str]:
        """Why these rows differ from those that release 0.1.0 read from the same files.

        A state from that release is refused if there is any reason, and the error quotes them.
        """
        return ()

    def settings(self) -> Mapping[str, Any]:
        """What `Dataset.config` should say of this source, beyond the options that opened it."""
        return {}

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        """The runs of rows that are read as a whole, where a single row is dear to reach."""
        return None

    def with_matrix(self, field: str, matrix: Matrix) -> Source | None:
        """This source with the matrix as one more field, if it can read that without a copy."""
        return None

    def read_views(
        self, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[ListViews] | None:
        """Each field without a copy, if all are plain lists of numbers and no row is bad."""
        return None

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        """The bytes of `files` that `read` would want, so that they can be downloaded ahead."""
        return None


class RecordSource(Source):
    """Rows that lie one after another in files, where each can be read by itself."""

    files: Files

    @property
    @abstractmethod
    def file_starts(self) -> Ints:
        """The first row of each file, then the number of rows."""

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        # Local files have the same blocks, so that a state gives one order wherever they lie.
        return even_blocks(self.file_starts, self.files.sizes, self.files.store.remote)


@dataclass(frozen=True)
class Mixture:
    """What an opener returns for files that describe a blend. One of the two lists is given."""

    sources: Sequence[Source]
    weights: Sequence[Fraction] | None = None
    repetitions: Sequence[Fraction] | None = None


def locate_rows(starts: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The part (a file, say) of each row and the row's number in it, given the parts' starts."""
    parts = np.searchsorted(starts, rows, "right") - 1
    return parts, rows - starts[parts]
