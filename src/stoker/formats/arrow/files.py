"""A table in many files: their common schema, an index of their blocks, and cached decoding."""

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
from stoker.features.base import is_data_error
from stoker.features.nested import class_names
from stoker.formats.arrow.chunks import chunk_of
from stoker.formats.arrow.embedded import at_home
from stoker.formats.arrow.schema import check_names, features_of
from stoker.formats.arrow.source import ArrowSource, Block
from stoker.formats.arrow.unify import conformed, unified
from stoker.formats.base import Reading, locate_rows
from stoker.formats.partitions import partition_columns
from stoker.order import lanes
from stoker.order.lanes import Blocks
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import scan_files
from stoker.storage.references import Home

_BUFFER_OVERHEAD = 500  # Bytes of Python and Arrow objects around each buffer of a block.
_MOST_AHEAD = 64  # Blocks.

log = logging.getLogger("stoker")


@dataclass
class Scan:
    """What one file holds."""

    schema: Any
    rows: list[int]  # Of each block.
    sizes: Ints  # The memory that each column of each block takes once read: (blocks, columns).
    extras: dict[str, list[int]] = field(default_factory=dict)  # Further numbers for each block.
    # Further numbers for each column of each block, shaped like `sizes`.
    by_column: dict[str, Ints] = field(default_factory=dict)


class FileSource(ArrowSource):
    """The index holds, besides a format's extras:

    - `schema`: the files' common schema, as Arrow serialises it;
    - `rows`: the rows of each block; `blocks`: the blocks of each file;
    - `size:NAME`: the memory that the column takes in each block; `KIND:NAME`: `Scan.by_column`.
    """

    files: Files

    def __init__(
        self, files: Files, index: Index, home: Home, declared: Mapping[str, Any] | None = None
    ) -> None:
        self.files, self.index, self.home = files, index, home
        self.starts, self.first_blocks = offsets_of(index["rows"]), offsets_of(index["blocks"])
        self.schema = pa.ipc.read_schema(pa.py_buffer(index["schema"].tobytes()))
        self.partitions = partition_columns(files, self.schema.names)
        for name, values in self.partitions.items():
            self.schema = self.schema.append(pa.field(name, values.type))
        features = features_of(self.schema, declared)
        self.features = {name: at_home(feature, home) for name, feature in features.items()}
        self.token = index.token
        if warning := index.meta["warning"]:
            log.warning("%s", warning)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled schema would lose the marks of extension types inside lists.
        return {**vars(self), "schema": self.schema.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=pa.ipc.read_schema(state["schema"]))

    @abstractmethod
    def decode(self, number: int, file: int, fields: Sequence[str]) -> tuple[Any, Bytes | None]:
        """Those of the fields that a block has, as a table, and the memory map that it views."""

    def costs(self, numbers: Ints, fields: Sequence[str]) -> Ints:
        total = np.zeros_like(numbers)
        for name in fields:
            total += self.index["rows" if name in self.partitions else f"size:{name}"][numbers]
        return total

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        costs = self.costs(np.arange(len(self.starts) - 1), fields)
        if not len(costs):
            return None
        # Blocks that are read in place cost nothing, but a state's lanes must fit any copy.
        return Blocks(
            self.starts,
            int(costs.max()),
            int(costs.sum()),
            bool(costs.any()),
            self.files.store.remote,
        )

    def blocks_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """The distinct blocks that hold these rows, and the file of each."""
        numbers = np.unique(locate_rows(self.starts, rows)[0])
        return numbers, locate_rows(self.first_blocks, numbers)[0]

    def describe(self, row: int) -> str:
        file, place = locate_rows(self.starts[self.first_blocks], np.array([row]))
        return f"{self.files.label(int(file[0]))}, row {place[0]}"

    def fetch(
        self, numbers: Ints, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[Block]:
        name, wanted = repr((self.token, *fields)), numbers.tolist()
        held = BLOCK_CACHE.find([(name, number) for number in wanted])
        missing = [place for place, block in enumerate(held) if block is None]
        if not missing:
            return held

        def get(number: int, wait: bool) -> Any:
            return BLOCK_CACHE.get((name, number), partial(self._load, number, fields), wait)

        def work(start: int, stop: int) -> None:
            for place in missing[start:stop]:
                held[place] = get(wanted[place], False)

        # Threads often want the same blocks. Each waits only when it has nothing left to decode.
        reading.runtime.spread(len(missing), work)
        awaited = [place for place in missing if held[place] is None]
        if awaited and _in_order(numbers, rows):
            ahead = self._following(wanted[-1], fields)
            if (
                number := next((n for n in ahead if BLOCK_CACHE.lacks((name, n))), None)
            ) is not None:
                with suppress(StokerError, MemoryError):  # The step that needs it will report this.
                    get(number, False)
        for place in awaited:
            held[place] = get(wanted[place], True)
        return held

    def _following(self, number: int, fields: Sequence[str]) -> list[int]:
        """The blocks after this one that are worth decoding early, and that there is room for."""
        numbers = np.arange(number + 1, min(number + 1 + _MOST_AHEAD, len(self.starts) - 1))
        costs = self.costs(numbers, fields)
        return numbers[(costs > 0) & (np.cumsum(costs) <= lanes.BLOCK_MEMORY // 4)].tolist()

    def _load(self, number: int, fields: Sequence[str]) -> tuple[Block, int]:
        file = int(np.searchsorted(self.first_blocks, number, "right")) - 1
        first, rows, mapped = int(self.starts[number]), int(self.index["rows"][number]), None
        wanted = [*map(self.schema.field, fields)]
        try:
            with reading_file(self.files, file):
                table, mapped = self.decode(number, file, fields)
                table.validate()
                if table.num_columns and len(table) != rows:
                    raise ValueError(f"it has {len(table)} rows instead of {rows}")
                whole = isinstance(table, pa.RecordBatch) or not table.num_columns
                batches = [table] if whole else [*filter(len, table.to_batches())]
                counts = [rows] if whole else [*map(len, batches)]
                parts = [
                    [chunk_of(self._column(batch, field, file, count), field) for field in wanted]
                    for batch, count in zip(batches, counts, strict=True)
                ]
                block = Block(parts, [*accumulate(counts[:-1], initial=first)])
        except _MisfitError:
            raise
        except DataError as error:
            reason = f"the block of {rows:,} rows around it cannot be read ({error.__cause__})"
            block = Block([self.blank(fields)], [first], reason)
        size = sum(
            _BUFFER_OVERHEAD + buffer.nbytes * (not np.may_share_memory(buffer, mapped))
            for part in block.parts
            for chunk in part
            for buffer in chunk.buffers()
        )
        return block, size

    def _column(self, table: Any, field: Any, file: int, rows: int) -> Any:
        name, type = field.name, field.type
        if name in self.partitions:
            return pa.repeat(self.partitions[name][file], rows)
        if table.schema.get_field_index(name) < 0:
            return pa.nulls(rows, type)
        if (column := table[name]).type == type:
            return column
        column.validate(full=True)
        try:
            return conformed(column, table.schema.field(name), type)
        except pa.ArrowInvalid as error:
            raise _MisfitError(
                f"{self.files.label(file)} stores {name!r} as {column.type}, and a value does not "
                f"fit {type}, which the other files call for: {error}. Open such files apart."
            ) from None


class _MisfitError(DataError):
    """Sound files that cannot be read together, which is no reason to skip their rows."""


def _in_order(numbers: Ints, rows: Ints) -> bool:
    """Whether a request looks like part of a pass from the first row to the last."""
    adjacent = numbers[-1] - numbers[0] < len(numbers)
    return bool(adjacent and rows[0] < rows[-1] and (rows[1:] >= rows[:-1]).all())


@contextmanager
def reading_file(files: Files, number: int, indexing: bool = False) -> Iterator[None]:
    """Turns what pyarrow raises into a `DataError` or a `StorageError` that names the file."""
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
            raise StorageError(f"{label} cannot be read: {error}.") from error
        if not files.store.remote:
            files.local_path(number)  # Raises if the cause is a change to the file.
        raise DataError(
            f"{label} is damaged, or of another format: {str(error).rstrip('. ')}. Copy it again."
        ) from error


def build_index(
    files: Files, writer: IndexWriter, scan: Callable[[Files, int], Scan]
) -> dict[str, Any]:
    def scan_one(number: int) -> Scan:
        with reading_file(files, number, indexing=True):
            found = scan(files, number)
        check_names(found.schema, files.label(number))
        return found

    schema, warning, tables = None, None, []
    classes: dict[str, tuple[str, ...]] = {}
    for number, found in enumerate(scan_files(files, scan_one)):
        if schema is not None and (odd := set(schema.names) ^ set(found.schema.names)):
            warning = warning or (
                f"{files.label(number)} and the files before it differ in the columns "
                f"{', '.join(sorted(odd))}. A column is null in a file that lacks it."
            )
        if schema is None or not schema.equals(found.schema, check_metadata=True):
            _check_classes(classes, found.schema, files.label(number))
        schema = unified(
            found.schema if schema is None else schema, found.schema, files.label(number)
        )
        writer.append("blocks", np.array([len(found.rows)], np.int64))
        for name, values in {"rows": found.rows, **found.extras}.items():
            writer.append(name, np.array(values, np.int64))
        places = {name: place for place, name in enumerate(found.schema.names)}
        tables.append((places, {"size": found.sizes, **found.by_column}, found.rows))
    assert schema is not None
    for name, kind in product(schema.names, tables[0][1]):
        # A column that a file lacks takes a byte a row in memory, and nothing in the file.
        parts = [
            numbers[kind][:, places[name]] if name in places else np.multiply(rows, kind == "size")
            for places, numbers, rows in tables
        ]
        writer.append(f"{kind}:{name}", np.concatenate(parts).astype(np.int64))
    writer.append("schema", np.frombuffer(schema.serialize(), np.uint8))
    return {"warning": warning}


def _check_classes(known: dict[str, tuple[str, ...]], schema: Any, label: str) -> None:
    for path, names in class_names(features_of(schema)):
        if known.setdefault(path, names) != names:
            raise DataError(
                f"{label} numbers the classes of {path!r} otherwise than the files before it. "
                "Open such files apart."
            )
