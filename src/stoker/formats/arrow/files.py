"""A table that is stored in many files, with a common schema and an index of its blocks."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np
import pyarrow as pa

from stoker.columns import Bytes, Ints, offsets_of
from stoker.errors import DataError, StokerError, StorageError
from stoker.features.bad_rows import is_data_error
from stoker.features.nested import class_names
from stoker.formats.arrow.block_store import BlockStore, DamagedBlockError, Part
from stoker.formats.arrow.chunks import chunk_of
from stoker.formats.arrow.embedded import with_resolver
from stoker.formats.arrow.schema import check_names, features_of
from stoker.formats.arrow.source import ArrowSource
from stoker.formats.arrow.unify import cast_column, unify_schemas
from stoker.formats.base import locate_rows
from stoker.formats.partitions import partition_columns
from stoker.order.lanes import Blocks
from stoker.order.recent import Recent
from stoker.runtime import check_stopped
from stoker.storage.archives.store import is_on_disk
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.references import PathResolver
from stoker.storage.scans import Piece, Result, scan_pieces

log = logging.getLogger("stoker")


@dataclass
class Scan:
    """The schema and the blocks of one file."""

    schema: Any
    rows: list[int]  # The number of rows in each block.
    sizes: Ints  # The bytes that each column takes once decoded, with shape (blocks, columns).
    # Format-specific values for each block.
    extras: dict[str, list[int]] = field(default_factory=dict)
    # Format-specific values for each column of each block, shaped like `sizes`.
    by_column: dict[str, Ints] = field(default_factory=dict)


class FileSource(ArrowSource):
    """The base of the Parquet and Arrow sources, which decode whole blocks and cache them.

    The index has these arrays, besides those in `Scan.extras`:

    - `schema` is the common schema of the files, serialized by Arrow.
    - `rows` counts the rows in each block, and `blocks` counts the blocks in each file.
    - `size:NAME` is the memory that the column takes in each block.
    - `KIND:NAME` holds the column's values of `Scan.by_column[KIND]`.
    """

    files: Files

    def __init__(
        self,
        files: Files,
        index: Index,
        resolver: PathResolver,
        declared: Mapping[str, Any] | None = None,
    ) -> None:
        self.files, self.index, self.resolver = files, index, resolver
        self.starts, self.first_blocks = offsets_of(index["rows"]), offsets_of(index["blocks"])
        self.schema = pa.ipc.read_schema(pa.py_buffer(index["schema"].tobytes()))
        self.partitions = partition_columns(files, self.schema.names)
        for name, values in self.partitions.items():
            self.schema = self.schema.append(pa.field(name, values.type))
        features = features_of(self.schema, declared)
        self.features = {
            name: with_resolver(feature, resolver) for name, feature in features.items()
        }
        self.token = index.token
        self._sizes: Recent[tuple[str, ...], Ints] = Recent(8)
        if warning := index.meta["warning"]:
            log.warning("%s", warning)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a schema would lose the metadata of extension types inside lists.
        return {**vars(self), "schema": self.schema.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=pa.ipc.read_schema(state["schema"]))

    @abstractmethod
    def decode(
        self, number: int, file: int, fields: Sequence[str]
    ) -> Iterator[tuple[Any, Bytes | None]]:
        """Decodes block `number` into record batches of those `fields` that the file has.

        Each batch comes with the memory map that it refers to, if there is one.
        """

    @abstractmethod
    def byte_ranges(self, numbers: Ints, fields: Sequence[str]) -> tuple[Ints, Ints]:
        """Returns the offsets between which these fields of each block lie in its file."""

    def shard_starts(self) -> Ints:
        return self.starts[self.first_blocks]

    def block_sizes(self, numbers: Ints, fields: Sequence[str]) -> Ints:
        """Estimates the bytes of memory that each of these blocks takes."""
        return self._sizes.get(tuple(fields), self._all_block_sizes)[numbers]

    def _all_block_sizes(self, fields: Sequence[str]) -> Ints:
        total = np.zeros(len(self.starts) - 1, np.int64)
        for name in fields:
            total += self.index["rows" if name in self.partitions else f"size:{name}"]
        return total

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        block_sizes = self.block_sizes(np.arange(len(self.starts) - 1), fields)
        if not len(block_sizes):
            return None
        # Memory-mapped blocks take no memory. They are still reported, so that a saved state with a
        # block shuffle also fits this copy of the data.
        return Blocks(
            self.starts,
            int(block_sizes.max()),
            int(block_sizes.sum()),
            bool(block_sizes.any()),
            self.files.store.remote,
        )

    def blocks_to_download(self, rows: Ints, fields: Sequence[str]) -> tuple[Ints, Ints]:
        """Returns the blocks of these rows that are not decoded yet, and the file of each."""
        numbers = np.unique(locate_rows(self.starts, rows)[0]).tolist()
        missing = np.array(
            [*filter(cast(BlockStore, self.resident(fields)).lacks, numbers)], np.int64
        )
        return missing, locate_rows(self.first_blocks, missing)[0]

    def describe(self, row: int) -> str:
        file, position = locate_rows(self.starts[self.first_blocks], np.array([row]))
        return f"{self.files.label(int(file[0]))}, row {position[0]}"

    def open_blocks(self, fields: Sequence[str]) -> BlockStore:
        return BlockStore(self, fields)

    def mapped_paths(self, file: int) -> list[bytes]:
        """Returns the paths to watch for a file's blocks, and raises if it has changed.

        With a path that does not exist, this method is called for every request.
        """
        return []

    def decode_parts(self, number: int, fields: Sequence[str]) -> Generator[Part]:
        """Decodes and validates a block. Raises `DamagedBlockError` if that is not possible."""
        file = int(np.searchsorted(self.first_blocks, number, "right")) - 1
        rows, decoded = int(self.index["rows"][number]), 0
        schema_fields = self.resident(fields).schema_fields
        schema = pa.schema(schema_fields)
        try:
            with convert_arrow_errors(self.files, file):
                for batch, mapped in self.decode(number, file, fields):
                    check_stopped()
                    batch.validate()
                    count = len(batch) if batch.num_columns else rows - decoded
                    if (decoded := decoded + count) > rows:
                        raise ValueError(f"it has more than {rows} rows")
                    if count:
                        arrays = (
                            batch.columns
                            if batch.schema.equals(schema)
                            else [self._column(batch, one, file, count) for one in schema_fields]
                        )
                        yield Part.of([*map(chunk_of, arrays, schema_fields)], count, mapped)
                if decoded != rows:
                    raise ValueError(f"it has {decoded} rows instead of {rows}")
        except _TypeConflictError:
            raise
        except DataError as error:
            reason = f"the block of {rows:,} rows around it cannot be read ({error.__cause__})"
            raise DamagedBlockError(reason) from error

    def _column(self, table: Any, field: Any, file: int, rows: int) -> Any:
        """Returns a column of one file's `table`, in the type that all the files share."""
        name, type = field.name, field.type
        if name in self.partitions:
            return pa.repeat(self.partitions[name][file], rows)
        if table.schema.get_field_index(name) < 0:
            return pa.nulls(rows, type)
        if (column := table[name]).type == type:
            return column
        column.validate(full=True)
        try:
            return cast_column(column, table.schema.field(name), type)
        except pa.ArrowInvalid as error:
            raise _TypeConflictError(
                f"{self.files.label(file)} stores {name!r} as {column.type}, and a value does not "
                f"fit {type}, which the other files need: {error}. Open such files apart."
            ) from None


class _TypeConflictError(DataError):
    """Valid files have types that cannot be combined. Their rows must not be skipped as bad."""


@contextmanager
def convert_arrow_errors(files: Files, number: int, indexing: bool = False) -> Iterator[None]:
    """Converts pyarrow's exceptions into a `DataError` or `StorageError` that names the file."""
    try:
        yield
    except (StokerError, MemoryError, pa.ArrowTypeError):
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        label = files.label(number)
        # A codec that pyarrow lacks must not make rows bad. Indexing reads only the metadata,
        # where the same error means an impossible type.
        unsupported = isinstance(error, pa.ArrowNotImplementedError) and not indexing
        if unsupported or not is_data_error(error):
            raise StorageError(f"{label} cannot be read: {error}.").in_file(label) from error
        if is_on_disk(files):
            files.local_path(number)  # Raises if the cause is a change to the file.
        raise DataError(
            f"{label} is damaged, or of another format: {str(error).rstrip('. ')}. Copy it again."
        ) from error


def _scan_file(files: Files, piece: Piece, scan: Callable[..., Scan], options: Any) -> Result:
    """Returns a file's `Scan` in a form that can be stored."""
    with convert_arrow_errors(files, piece.number, indexing=True):
        found = scan(files, piece.number, *options)
    check_names(found.schema, files.label(piece.number))
    schema = np.frombuffer(found.schema.serialize(), np.uint8)
    result = {"schema": schema, "rows": found.rows, "sizes": found.sizes, "extras": found.extras}
    return result | found.by_column


def _restored(results: Iterator[Result]) -> Iterator[Scan]:
    serialized, schema = b"", None
    for result in map(dict, results):
        if (current := result.pop("schema").tobytes()) != serialized:
            serialized, schema = current, pa.ipc.read_schema(pa.py_buffer(current))
        yield Scan(schema, result.pop("rows"), result.pop("sizes"), result.pop("extras"), result)


def build_index(
    files: Files,
    writer: IndexWriter,
    scan: Callable[..., Scan],
    *options: Any,
    only_metadata: bool = False,
) -> dict[str, Any]:
    """Writes the arrays that `FileSource` describes, from `scan(files, number, *options)`."""
    scan_file = partial(_scan_file, scan=scan, options=options)
    pieces = [*map(Piece, range(len(files)))]
    results = scan_pieces(files, writer, scan_file, options, pieces, only_metadata)
    schema, warning, file_columns = None, None, []
    classes: dict[str, tuple[str, ...]] = {}
    for number, file_scan in enumerate(_restored(results)):
        if schema is not None and (differing := set(schema.names) ^ set(file_scan.schema.names)):
            warning = warning or (
                f"{files.label(number)} and the files before it differ in the columns "
                f"{', '.join(sorted(differing))}. A column is null in a file that lacks it."
            )
        if schema is None or not schema.equals(file_scan.schema, check_metadata=True):
            _check_classes(classes, file_scan.schema, files.label(number))
        schema = unify_schemas(
            file_scan.schema if schema is None else schema, file_scan.schema, files.label(number)
        )
        writer.append("blocks", np.array([len(file_scan.rows)], np.int64))
        for name, values in {"rows": file_scan.rows, **file_scan.extras}.items():
            writer.append(name, np.array(values, np.int64))
        positions = {name: position for position, name in enumerate(file_scan.schema.names)}
        file_columns.append(
            (positions, {"size": file_scan.sizes, **file_scan.by_column}, file_scan.rows)
        )
    assert schema is not None
    for name, kind in product(schema.names, file_columns[0][1]):
        # A column that a file lacks takes one byte per row in memory, and nothing in the file.
        parts = [
            values_by_kind[kind][:, positions[name]]
            if name in positions
            else np.multiply(rows, kind == "size")
            for positions, values_by_kind, rows in file_columns
        ]
        writer.append(f"{kind}:{name}", np.concatenate(parts).astype(np.int64))
    writer.append("schema", np.frombuffer(schema.serialize(), np.uint8))
    return {"warning": warning}


def _check_classes(known: dict[str, tuple[str, ...]], schema: Any, label: str) -> None:
    """Raises `DataError` if a file's class names differ from those of the earlier files."""
    for path, names in class_names(features_of(schema)):
        if known.setdefault(path, names) != names:
            raise DataError(
                f"{label} numbers the classes of {path!r} differently from the files before it. "
                "Open such files apart."
            )
