"""`Source`, the interface through which every format provides rows with random access."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from stoker.columns import Bytes, Column, Ints
from stoker.features.base import Feature
from stoker.order.lanes import Blocks, even_blocks
from stoker.runtime import Runtime
from stoker.storage.files import Extents, Files
from stoker.storage.references import PathResolver

# Resolves a path or URL as `stoker.open` would. Formats use it for files that refer to other files.
Locate: TypeAlias = Callable[[str], Files]


class Reject(Protocol):
    """The callback through which a source reports a bad row."""

    def __call__(self, index: int, reason: str, field: str | None = None) -> None:
        """Reports `rows[index]` as bad. The columns may hold any placeholder for that row."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The context that `Source.read` receives. Stoker creates one for each call.

    Attributes:
        reject: Reports a bad row, when called as `reject(index, reason, field=None)`. `index` is
            the position in `rows`, and Stoker adds the file and the record to `reason`. The
            columns must still hold some placeholder at that position.
        runtime: Shares work among the loader's threads. Pass it to `Files.read`, or call its
            `spread(count, work)`.
        on_demand: The fields whose features need only parts of each file. A source may ignore it.

    Example:
        >>> from stoker import extend
        >>> class EvenOnly(extend.Source):
        ...     features = {"x": stoker.Value("int64")}
        ...
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def read(self, rows, fields, reading):
        ...         for index in np.flatnonzero(rows % 2):
        ...             reading.reject(int(index), "the number is odd", "x")
        ...         return {name: rows.copy() for name in fields}
        >>> (batch,) = stoker.Loader(stoker.open(EvenOnly()), 4, on_error="skip")
        >>> batch["x"]
        array([0, 2])
    """

    reject: Reject
    runtime: Runtime
    on_demand: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Matrix:
    """The matrix that `Dataset.stack` requests: its columns, dtype and the value for nulls."""

    columns: tuple[str, ...]
    dtype: str
    fill: float | None

    # The reason for rejecting a row that has a null, when there is no `fill`.
    NULL: ClassVar[str] = "a null cannot be stacked. Pass fill= to stack with the number to use"


class ListViews(NamedTuple):
    """Zero-copy views of lists of numbers in a source's buffers, which must not be modified.

    List i is `lengths[i]` items of `dtype`, from item `starts[i]` of `buffers[which[i]]`.
    """

    buffers: list[Bytes]
    dtype: np.dtype[Any]
    which: Ints
    starts: Ints
    lengths: Ints


class ListLengths(Protocol):
    """The lengths of a field's lists of numbers, which are known without reading the lists."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the items."""

    def at(self, rows: Ints) -> Ints:
        """Returns the length of each row's list."""

    def before(self, rows: Ints) -> Ints:
        """Returns the number of items in all earlier rows. A row can be the source's `len`."""


class Source(ABC):
    """The base class for reading the rows of a format.

    A subclass provides `features`, `__len__` and `read`. It must be immutable, picklable, and
    safe to read from several threads at once. Pass an instance to `stoker.open`, or register the
    format with `register_format`. To read efficiently from object storage, also implement
    `extents` and `blocks`.

    Attributes:
        features: A mapping from each field's name to the feature that decodes it.
        files: The `Files` that the source reads, or None for data in memory. A source without
            files should override `identity`.

    Example:
        >>> from stoker import extend
        >>> class Squares(extend.Source):
        ...     features = {"square": stoker.Value("int64")}
        ...
        ...     def __len__(self):
        ...         return 100
        ...
        ...     def read(self, rows, fields, reading):
        ...         return {name: rows**2 for name in fields}
        >>> stoker.open(Squares())[[3, 5]]
        {'square': array([ 9, 25])}
    """

    features: Mapping[str, Feature]
    files: Files | None = None
    # The fields for which `read` gives paths, while their features describe the files' content. In
    # a field of dicts, this applies to the entries that are pictures, sounds or videos.
    path_fields: Collection[str] = ()
    # The fields whose values state their own segments of recordings, which are read on demand.
    excerpt_fields: Collection[str] = ()
    # Where paths lead, if the folder of `files` and the user's `media_root` are not enough.
    resolver: PathResolver | None = None

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of rows."""

    @abstractmethod
    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        """Reads some rows as encoded columns, which the features then decode.

        Args:
            rows: An array of row numbers in any order. It can be empty or contain repeats.
            fields: The names of the fields to read.
            reading: The context, whose `reject` reports bad rows.

        Returns:
            A dict with one column for each of `fields`. A column is a NumPy array, `Blobs`,
            `Ragged`, a dict of columns, or the result of `with_nulls`. An array can reach the
            user as it is, so it must be newly allocated or read-only.

        Raises:
            StorageError: If the files cannot be read.
        """

    def describe(self, row: int) -> str:
        """Names the file and the record of a row, for error messages.

        Args:
            row: The row number.

        Returns:
            Text such as `"/data/a.bin, record 7"`. The default is `"row 7"`.
        """
        return f"row {row}"

    def identity(self) -> Any:
        """Identifies the data, so that a saved state is refused on different data.

        Returns:
            JSON data that stays the same when the files move. The default is the number of rows
            and a hash of bytes sampled from `files`.
        """
        return [len(self), None if self.files is None else self.files.content_digest()]

    def hashed_files(self) -> Files | None:
        """Returns the files whose content a saved state vouches for."""
        return self.files

    def corrections(self) -> Sequence[str]:
        """Lists the reasons why release 0.1.0 read different rows from the same files.

        A state from that release is refused if there is any reason, and the error quotes them.
        """
        return ()

    def settings(self) -> Mapping[str, Any]:
        """Returns entries for `Dataset.config`, in addition to the options that were passed."""
        return {}

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        """Describes the runs of rows that should be read together, such as row groups.

        The loader can then shuffle in lanes, so that only a few blocks are in use at a time and
        each rank reads mostly its own. The sample order depends on the blocks' `starts`, so they
        must be the same for any `fields`, and for local and remote copies of the data.

        Args:
            fields: The fields that will be read, which determine the size of a block.

        Returns:
            The blocks, or None (the default) if any row can be read cheaply by itself.
        """
        return None

    def shard_starts(self) -> Ints | None:
        """Returns the first row of each of `files`, followed by the number of rows, if known."""
        return None

    def byte_offsets(self, rows: Ints) -> Ints | None:
        """Returns where these rows, each the first of a block, start in their files, if known.

        The order of packs of raw text depends on the result, so it must never change.
        """
        return None

    def with_json_objects(self, fields: Sequence[str]) -> Source:
        """Returns a source that keeps these fields' key order and number types, if it has them."""
        return self

    def with_matrix(self, field: str, matrix: Matrix) -> Source | None:
        """Returns a source that reads `matrix` directly as an extra field, or None if it cannot."""
        return None

    def with_text(self, field: str, column: str) -> Source | None:
        """Returns a source with an extra field for the text that `column` is parsed from."""
        return None

    def list_lengths(self, field: str) -> ListLengths | None:
        """Returns the lengths of a field's lists, or None if only reading the lists gives them."""
        return None

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        """Lists the byte ranges that `read` needs, so that the loader can download them early.

        Args:
            rows: The row numbers, as for `read`.
            fields: The names of the fields, as for `read`.

        Returns:
            Ranges of `files`, or None (the default) to download bytes only when they are read.
        """
        return None


class RecordSource(Source):
    """A `Source` whose records are stored one after another, and can each be read by itself.

    It implements `blocks`, with blocks of about 16 MiB, so that ranks download different parts of
    remote files. A subclass sets `files`, and provides `file_starts` in addition to `features`,
    `__len__` and `read`.

    Example:
        >>> from stoker import extend
        >>> class Pairs(extend.RecordSource):
        ...     features = {"pair": stoker.Raw()}
        ...
        ...     def __init__(self, files):
        ...         self.files = files
        ...
        ...     @property
        ...     def file_starts(self):
        ...         return np.cumsum([0, *self.files.sizes // 2])
        ...
        ...     def __len__(self):
        ...         return int(self.file_starts[-1])
        ...
        ...     def extents(self, rows, fields):
        ...         numbers = np.searchsorted(self.file_starts, rows, "right") - 1
        ...         starts = 2 * (rows - self.file_starts[numbers])
        ...         return extend.Extents(numbers, starts, np.full_like(rows, 2))
        ...
        ...     def read(self, rows, fields, reading):
        ...         return dict.fromkeys(fields, self.files.read(*self.extents(rows, fields)))
        >>> extend.register_format("pairs", Pairs, suffixes=["pairs"])
        >>> np.frombuffer(b"aabbcc", np.uint8).tofile("letters.pairs")
        >>> stoker.open("letters.pairs")["pair"]
        [b'aa', b'bb', b'cc']
    """

    files: Files

    @property
    @abstractmethod
    def file_starts(self) -> Ints:
        """An int64 array with the first row of each file, followed by the number of rows."""

    def shard_starts(self) -> Ints:
        """Returns `file_starts`."""
        return self.file_starts

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        """Divides each file's rows into blocks of about 16 MiB. A compressed file is one block.

        Args:
            fields: The fields that will be read. They do not affect the result.

        Returns:
            The blocks. Local and remote files have the same ones, so that a saved state resumes
            in the same order after the files move.
        """
        return record_blocks(self.files, self.file_starts)


@dataclass(frozen=True)
class Mixture:
    """An opener's result for files that describe a blend, with either weights or repetitions."""

    sources: Sequence[Source]
    weights: Sequence[Fraction] | None = None
    repetitions: Sequence[Fraction] | None = None


def locate_rows(starts: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Returns the part (such as a file) that holds each row, and the row's number within it.

    `starts` holds the first row of each part.
    """
    parts = np.searchsorted(starts, rows, "right") - 1
    return parts, rows - starts[parts]


def record_blocks(
    files: Files,
    starts: Ints,
    sizes: Ints | None = None,
    numbers: Ints | None = None,
    whole: bool = False,
) -> Blocks:
    """Returns the blocks of records that are stored one after another.

    `starts` holds the first row of each file. If the rows are only parts of files, it holds that of
    each part, and `sizes` and `numbers` give the parts' bytes and files. With `whole`, each file is
    one block, because a remote one is downloaded in full.
    """
    blocks = even_blocks(starts, files.sizes if sizes is None else sizes, files.originals.remote)
    return with_whole_shards(blocks, files, starts, numbers, whole)


def with_whole_shards(
    blocks: Blocks, files: Files, starts: Ints, numbers: Ints | None = None, whole: bool = False
) -> Blocks:
    """Joins the blocks of each compressed file into one, or with `whole`, those of every file."""
    is_whole = np.ones(len(files), bool) if whole else files.expanded
    if is_whole is None:
        return blocks
    numbers = np.arange(len(files)) if numbers is None else numbers
    parts, rows_in_part = locate_rows(starts[:-1], blocks.starts[:-1])
    is_kept = np.append((rows_in_part == 0) | ~is_whole[numbers[parts]], True)
    largest = int(files.sizes[is_whole].max(initial=0))
    return replace(
        blocks,
        starts=blocks.starts[is_kept],
        largest_bytes=largest if is_whole.all() else max(largest, blocks.largest_bytes),
        total_bytes=max(blocks.total_bytes, int(files.sizes.sum())),
        remote=files.originals.remote,
        expanded=files.expanded is not None or files.remote,
        released_starts=blocks.starts if blocks.released_starts is None else blocks.released_starts,
    )
