"""A table that is stored in many files, with a common schema, a block index and a block cache."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, product
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.columns import Bytes, Ints, offsets_of
from stoker.errors import DataError, StokerError, StorageError
from stoker.features.bad_rows import is_data_error
from stoker.features.nested import class_names
from stoker.formats.arrow.chunks import chunk_of
from stoker.formats.arrow.embedded import with_resolver
from stoker.formats.arrow.schema import check_names, features_of
from stoker.formats.arrow.source import ArrowSource, Block
from stoker.formats.arrow.unify import cast_column, unify_schemas
from stoker.formats.base import Reading, locate_rows
from stoker.formats.partitions import partition_columns
from stoker.order.lanes import Blocks
from stoker.storage import blocks
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import scan_files
from stoker.storage.references import PathResolver

_BUFFER_OVERHEAD = 500  # The bytes of Python and Arrow objects for each buffer of a block.
_MAX_PREFETCH_BLOCKS = 64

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
        if warning := index.meta["warning"]:
            log.warning("%s", warning)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a schema would lose the metadata of extension types inside lists.
        return {**vars(self), "schema": self.schema.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=pa.ipc.read_schema(state["schema"]))

    @abstractmethod
    def decode(self, number: int, file: int, fields: Sequence[str]) -> tuple[Any, Bytes | None]:
        """Decodes block `number` into a table of those `fields` that the file has.

        Also returns the memory map that the table refers to, if there is one.
        """

    def block_sizes(self, numbers: Ints, fields: Sequence[str]) -> Ints:
        total = np.zeros_like(numbers)
        for name in fields:
            total += self.index["rows" if name in self.partitions else f"size:{name}"][numbers]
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

    def blocks_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the distinct blocks that hold these rows, and the file of each."""
        numbers = np.unique(locate_rows(self.starts, rows)[0])
        return numbers, locate_rows(self.first_blocks, numbers)[0]

    def describe(self, row: int) -> str:
        file, position = locate_rows(self.starts[self.first_blocks], np.array([row]))
        return f"{self.files.label(int(file[0]))}, row {position[0]}"

    def fetch(
        self, numbers: Ints, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[Block]:
        cache_key, block_numbers = repr((self.token, *fields)), numbers.tolist()
        fetched = BLOCK_CACHE.find([(cache_key, number) for number in block_numbers])
        missing = [position for position, block in enumerate(fetched) if block is None]
        if not missing:
            return fetched

        def get(number: int, wait: bool) -> Any:
            return BLOCK_CACHE.get((cache_key, number), partial(self._load, number, fields), wait)

        def load_missing(start: int, stop: int) -> None:
            for position in missing[start:stop]:
                fetched[position] = get(block_numbers[position], False)

        # Threads often need the same blocks. A thread first decodes those that no other is
        # decoding, and waits for the rest only after that.
        reading.runtime.spread(len(missing), load_missing)
        pending = [position for position in missing if fetched[position] is None]
        if pending and _is_sequential(numbers, rows):
            # In a sequential pass, decode a later block instead of waiting idly.
            upcoming = self._blocks_to_prefetch(block_numbers[-1], fields)
            number = next((n for n in upcoming if BLOCK_CACHE.lacks((cache_key, n))), None)
            if number is not None:
                # The read that needs this block will report the error.
                with suppress(StokerError, MemoryError):
                    get(number, False)
        for position in pending:
            fetched[position] = get(block_numbers[position], True)
        return fetched

    def _blocks_to_prefetch(self, number: int, fields: Sequence[str]) -> list[int]:
        """Returns the next blocks that need decoding, up to a quarter of the cache's size."""
        stop = min(number + 1 + _MAX_PREFETCH_BLOCKS, len(self.starts) - 1)
        numbers = np.arange(number + 1, stop)
        sizes = self.block_sizes(numbers, fields)
        return numbers[(sizes > 0) & (np.cumsum(sizes) <= blocks.CACHE_BYTES // 4)].tolist()

    def _load(self, number: int, fields: Sequence[str]) -> tuple[Block, int]:
        """Decodes a block for the cache. Returns it and the bytes of memory that it takes."""
        file = int(np.searchsorted(self.first_blocks, number, "right")) - 1
        first_row, rows, mapped = int(self.starts[number]), int(self.index["rows"][number]), None
        schema_fields = [*map(self.schema.field, fields)]
        try:
            with convert_arrow_errors(self.files, file):
                table, mapped = self.decode(number, file, fields)
                table.validate()
                if table.num_columns and len(table) != rows:
                    raise ValueError(f"it has {len(table)} rows instead of {rows}")
                is_one_batch = isinstance(table, pa.RecordBatch) or not table.num_columns
                batches = [table] if is_one_batch else [*filter(len, table.to_batches())]
                counts = [rows] if is_one_batch else [*map(len, batches)]
                parts = [
                    [
                        chunk_of(self._column(batch, field, file, count), field)
                        for field in schema_fields
                    ]
                    for batch, count in zip(batches, counts, strict=True)
                ]
                block = Block(parts, [*accumulate(counts[:-1], initial=first_row)])
        except _TypeConflictError:
            raise
        except DataError as error:
            reason = f"the block of {rows:,} rows around it cannot be read ({error.__cause__})"
            block = Block([self.null_chunks(fields)], [first_row], reason)
        size = sum(
            _BUFFER_OVERHEAD + buffer.nbytes * (not np.may_share_memory(buffer, mapped))
            for part in block.parts
            for chunk in part
            for buffer in chunk.buffers()
        )
        return block, size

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


def _is_sequential(numbers: Ints, rows: Ints) -> bool:
    """Returns whether a request looks like part of a sequential pass over the rows."""
    adjacent = numbers[-1] - numbers[0] < len(numbers)
    return bool(adjacent and rows[0] < rows[-1] and (rows[1:] >= rows[:-1]).all())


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
        if not files.store.remote:
            files.local_path(number)  # Raises if the cause is a change to the file.
        raise DataError(
            f"{label} is damaged, or of another format: {str(error).rstrip('. ')}. Copy it again."
        ) from error


def build_index(
    files: Files, writer: IndexWriter, scan: Callable[[Files, int], Scan]
) -> dict[str, Any]:
    """Scans every file, and writes the arrays that `FileSource` describes."""

    def scan_one(number: int) -> Scan:
        with convert_arrow_errors(files, number, indexing=True):
            file_scan = scan(files, number)
        check_names(file_scan.schema, files.label(number))
        return file_scan

    schema, warning, file_columns = None, None, []
    classes: dict[str, tuple[str, ...]] = {}
    for number, file_scan in enumerate(scan_files(files, scan_one)):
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
