"""Reads the fields that identify or classify rows, and numbers their distinct values."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native, columns
from stoker.columns import Blobs, Column, Ints
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.node import Node, View
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.mapping import has_random_map
from stoker.dataset.request import Request, Table
from stoker.dataset.scan import evenly_spaced_rows, probed_features, scan, scan_keys
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Context, Feature
from stoker.features.file_places import places_of
from stoker.features.follow import paths
from stoker.features.follow.overrides import first_name
from stoker.features.labels import ClassLabel
from stoker.features.text import Name, Text
from stoker.formats.base import Source
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.cache import cache_root, convert_write_errors, progress

# The bytes of keys that a table keeps in memory. The rest go into a temporary file.
_MEMORY_BYTES = 192 << 20
# Keys are read once, so past this size their decoded blocks are not kept.
_KEPT_BLOCK_BYTES = 32 << 20
# After a random map, the keys of this many rows are read twice.
_CHECKED_ROWS = 32


class Chunk(NamedTuple):
    """The keys of consecutive rows."""

    start: int
    fields: list[Blobs]  # Each field as text, which is empty for a null and in a bad row.
    errors: dict[int, Exception]  # By index in the chunk.


class KeyTable:
    """Numbers keys from 0, in the order in which they are first added. A null key is -1."""

    def __init__(self, as_numbers: Sequence[bool]) -> None:
        """`as_numbers` says for each field whether leading zeros are ignored."""
        self._path = cache_root() / "indexes" / f"{uuid.uuid4().hex}.partial"
        self._table = _native.KeyTable(list(as_numbers), _MEMORY_BYTES, self._path)

    def numbers(self, chunk: Chunk, *, add: bool) -> NDArray[np.int32]:
        """Returns each row's number. Without `add`, an unknown key is -1."""
        try:
            return self._table.numbers(chunk.fields, add)
        except OSError as error:
            with convert_write_errors(self._path):
                raise OSError(error.errno, str(error), self._path) from error


@dataclass(frozen=True, eq=False)
class KeyFields:
    """Some fields of a node, or entries of its dicts, that together are each row's key."""

    node: Node
    paths: Sequence[paths.Path]
    option: str  # The option that named them, for messages.

    @classmethod
    def of(cls, node: Node, references: str | Sequence[str], option: str) -> KeyFields:
        """Finds fields by their names, in which a dot leads to an entry of a dict."""
        names = [references] if isinstance(references, str) else references
        if not (isinstance(names, list | tuple) and {type(name) for name in names} == {str}):
            raise OptionError(f"{option} is a field's name or a list of names, not {names!r:.80}.")
        known, found = probed_features(node) if len(node) else node.features, []
        for name in names:
            if (field := first_name(name, known)) is None:
                raise FieldError(f"In {option}: {unknown_message('field', name, known)}")
            found.append((field, *name.removeprefix(field).split(".")[1:]))
        keys = cls(node, found, option)
        if len(node) and has_random_map(node):
            keys._check_not_random()
        return keys

    def _check_not_random(self) -> None:
        """Raises if a loader, which has its own draws, would see other keys than an index."""
        rows = evenly_spaced_rows(len(self), _CHECKED_ROWS)
        first, second = (
            self.node.fetch_decoded(Request(rows, scan_keys(rows + shift), self.selection.names))
            for shift in (0, len(self))
        )
        if not (len(first.slots) and len(second.slots)):
            return
        for field in range(len(self.paths)):
            texts = (self._texts(table, field, len(rows), None, True) for table in (first, second))
            if any(one and other and one != other for one, other in zip(*texts, strict=True)):
                raise OptionError(
                    f"{self.option} cannot use {self.names[field]!r}, because a random map changes "
                    "it. Call map(random=True) afterwards."
                )

    def __len__(self) -> int:
        return len(self.node)

    @property
    def names(self) -> list[str]:
        return [".".join(path) for path in self.paths]

    @property
    def label(self) -> str:
        """The names as a message shows them."""
        return ", ".join(map(repr, self.names))

    @cached_property
    def selection(self) -> FieldSelection:
        """What an index of the keys depends on. That excludes how other fields are decoded."""
        fields = list(dict.fromkeys(path[0] for path in self.paths))
        return FieldSelection(_for_keys(self.node, fields), fields, None)

    @cached_property
    def class_names(self) -> list[list[str]]:
        """For each field, the names of its classes if it is a `ClassLabel`."""
        features = (self.node.features.get(path[0]) for path in self.paths)
        return [[*map(str, f.names)] if isinstance(f, ClassLabel) else [] for f in features]

    def is_number(self, field: int) -> bool:
        """Whether a field's first value is a number, and not a class with a name."""
        path = self.paths[field]
        for table in () if self.class_names[field] else scan(self.node, fields=path[:1]):
            for value in columns.split(_values(table, path)[0])[:1]:
                return isinstance(value, int | float | np.number | decimal.Decimal)
        return False

    def chunks(self, by_name: Sequence[bool] = (), floats: bool = True) -> Iterator[Chunk]:
        """Yields the keys of all rows in order.

        `by_name` says for each field whether its classes are known by their names. Without
        `floats`, a float must be exactly a whole number.
        """
        node, fields = self.selection.node, self.selection.names
        is_text = all(type(node.features.get(name)) in (Text, Name) for name in fields)
        names = [Blobs.of(self.class_names[n]) if flag else None for n, flag in enumerate(by_name)]
        start = last_read = 0
        with progress("Reading keys", len(node), " rows") as bar:
            for table in scan(node, fields=fields, decode=not is_text):
                count = len(table.slots) + len(table.errors)
                texts = [
                    self._texts(table, n, count, names[n] if names else None, floats)
                    for n in range(len(self.paths))
                ]
                last_read = BLOCK_CACHE.drop_passed(last_read, _KEPT_BLOCK_BYTES)
                yield Chunk(start, texts, table.errors)
                start += count
                bar.update(count)

    def _texts(
        self, table: Table, field: int, count: int, names: Blobs | None, floats: bool
    ) -> Blobs:
        path = self.paths[field]
        values, slots = _values(table, path)
        is_label = isinstance(table.features[path[0]], ClassLabel)
        if is_label := is_label and isinstance(values, np.ndarray) and values.ndim == 1:
            values, slots = values[values >= 0], slots[values >= 0]
        try:
            texts = columns.take(names, values) if names and is_label else as_texts(values, floats)
        except ValueError as error:
            is_media = places_of(None, self.node.features.get(path[0], Feature()))
            reason = "it is decoded as media. If it holds paths, call decode afterwards."
            raise OptionError(
                f"{self.option} cannot use {self.names[field]!r}: {reason if is_media else error}"
            ) from None
        if len(slots) == count:
            return texts
        starts, lengths = np.zeros((2, count), np.int64)
        starts[slots], lengths[slots] = texts.starts, texts.lengths
        return Blobs(texts.data, starts, lengths)

    def read(self, row: int) -> Table:
        rows = np.array([row])
        return self.node.fetch_decoded(Request(rows, scan_keys(rows), self.selection.names))

    def value(self, row: int) -> str:
        """Returns a row's key as a message shows it."""
        table = self.read(row)
        values = [next(iter(columns.split(_values(table, path)[0])), None) for path in self.paths]
        shown = [f"{v.item() if isinstance(v, np.generic) else v!r:.200}" for v in values]
        return shown[0] if len(shown) == 1 else f"({', '.join(shown)})"


class _KeyLeaf(Leaf):
    """A leaf whose identity needs no sample of its files, since an index checks their versions."""

    def identity(self) -> Any:
        samples_files = type(self.source).identity is Source.identity
        return len(self) if samples_files else self.source.identity()


def _for_keys(node: Node, names: Sequence[str] | None) -> Node:
    """Returns the same rows, with the fields other than `names` as they are stored."""
    if isinstance(node, Leaf) and names is not None:
        decoded = {name: node.features[name] for name in names}
        parts = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return replace(_KeyLeaf(**parts), field_features={**node.source.features, **decoded})
    if isinstance(node, View) and node.preserves_values:
        child = _for_keys(node.child, node.child_fields(names))
        return replace(node, child=child)
    return node


def _values(table: Table, path: paths.Path) -> tuple[Column, Ints]:
    """Returns the values at a path that are not null, and their slots. An absent entry is null."""
    context = Context(lambda index, reason: None, lambda: scan_keys(table.slots))
    values, valid = paths.without_nulls(paths.get(table.columns[path[0]], path[1:], context))
    return values, table.slots[valid]


def as_texts(values: Column, floats: bool = True) -> Blobs:
    """Writes values as text that is equal where they are, whatever their dtype. NaN is empty."""
    if isinstance(values, Blobs):
        return values
    if isinstance(values, list):
        values = columns.collate(values)
    if columns.is_tensor(values):
        values = columns.to_numpy(values)
    if isinstance(values, np.ndarray) and values.ndim == 1:
        if values.dtype.kind in "biu":
            return _integer_texts(values)
        if values.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                is_whole = (values % 1 == 0) & (np.abs(values) < _exact_limit(values.dtype))
            if is_whole.all():
                return _integer_texts(values.astype(np.int64))
    return Blobs.of([_text(value, floats) for value in columns.split(values)])


def _integer_texts(values: NDArray[Any]) -> Blobs:
    import pyarrow as pa

    if not len(values):
        return Blobs.of([])
    values = np.ascontiguousarray(values, np.uint64 if values.dtype.kind == "u" else np.int64)
    _, offsets, data = pa.array(values).cast(pa.large_string()).buffers()
    ends = np.frombuffer(offsets, np.int64, len(values) + 1)
    return Blobs.packed(np.frombuffer(data, np.uint8), ends)


def _exact_limit(dtype: Any) -> float:
    """Returns the size from which two whole numbers may have been rounded to one float."""
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def _text(value: Any, floats: bool) -> bytes:
    match value:
        case bytes():
            return value
        case str():
            with suppress(UnicodeEncodeError):  # These surrogates are the bytes of a file's name.
                return value.encode(errors="surrogateescape")
            return value.encode(errors="surrogatepass")
        case int() | np.integer() | np.bool_():
            return b"%d" % int(value)
        case float() | np.floating():
            if value != value:
                return b""
            if abs(float(value)) < _exact_limit(type(value)) and value % 1 == 0:
                return b"%d" % int(value)
            if floats:
                return str(value).encode()
            raise ValueError(
                f"it holds the float {value}, which may have been rounded. Store the keys as text "
                "or as integers."
            )
        case np.datetime64():
            return b"" if np.isnat(value) else np.datetime_as_string(value, "auto").encode()
        case decimal.Decimal() if value.is_finite() and value == int(value):
            return b"%d" % int(value)
        case decimal.Decimal() | uuid.UUID() | datetime.date():
            return str(value).encode()
    if getattr(value, "shape", None) == () and not isinstance(value, np.generic):
        return _text(value.item(), floats)
    hint = ' Name an entry, as in "json.id".' if isinstance(value, dict) else ""
    raise ValueError(
        f"it must hold one text or number in each row, not {type(value).__name__}.{hint}"
    )
