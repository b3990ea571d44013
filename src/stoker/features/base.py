"""What a feature is: the rule that turns an encoded column into values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable
from stoker.errors import OptionError, StorageError
from stoker.order.keys import Keys, mix, salted
from stoker.runtime import INLINE, Runtime

# How torch and JAX formats treat a feature's values:
#   "numbers": become tensors, with the format's default dtypes;
#   "pixels":  become tensors of the same dtype, with channels first under torch;
#   "exact":   become tensors of the same dtype;
#   "objects": are left as they are.
Kind: TypeAlias = Literal["numbers", "pixels", "exact", "objects"]

_BAD_INPUT = ValueError, OSError, EOFError, SyntaxError, OverflowError, RecursionError
_NOT_THE_DATA = StorageError, OptionError, ImportError, MemoryError, ConnectionError, TimeoutError
# HTTP clients and frameworks have classes of their own for those, or only a RuntimeError.
_MACHINE_CLASS = re.compile("OutOfMemory|Connect|Timeout|AcceleratorError")
_MACHINE_TEXT = re.compile("can't allocate memory|CUDA error|RESOURCE_EXHAUSTED")


@dataclass(frozen=True, slots=True)
class Context:
    """What a feature may know about the column that it decodes."""

    # `reject(i, reason)` reports value i as bad. The reason ends with the remedy, if there is
    # one; the caller adds file, record and field. Any placeholder may stand in that place.
    reject: Callable[[int, str], None]
    # One key for each value, the only source of randomness that a feature may use.
    keys: Callable[[], Keys]
    channels_first: bool = False
    runtime: Runtime = INLINE
    # For each source that the column came from, what returns its JPEG seek index or None.
    seek: tuple[Callable[[], Any], ...] = ()

    def field(self, name: str) -> Context:
        """The context of a named part of each value."""
        return replace(
            self,
            reject=lambda index, reason: self.reject(index, f"in {name!r}: {reason}"),
            keys=lambda: salted(self.keys(), name),
        )

    def subset(self, places: Ints) -> Context:
        """The context of the values at `places`."""
        return replace(
            self,
            reject=lambda index, reason: self.reject(int(places[index]), reason),
            keys=lambda: self.keys()[places],
        )

    def items(self, offsets: Ints) -> Context:
        """The context of the items of a `Ragged` column with these offsets."""

        def reject(index: int, reason: str) -> None:
            parent = int(np.searchsorted(offsets, index, "right")) - 1
            self.reject(parent, f"in item {index - offsets[parent]}: {reason}")

        def keys() -> Keys:
            lengths = np.diff(offsets)
            return mix(np.repeat(self.keys(), lengths), columns.runs(lengths * 0, lengths))

        return replace(self, reject=reject, keys=keys)

    def each(self, column: Column, decode: Callable[[Any], Any]) -> list[Any]:
        """A user's `decode` applied to every value; those on which it raises are rejected."""
        return self._each(column, decode, is_sample_error)

    def parse_each(self, column: Column, decode: Callable[[Any], Any]) -> list[Any]:
        """As `each`, for Stoker's own code, where an error such as a TypeError is raised."""
        return self._each(column, decode, is_data_error)

    def _each(
        self, column: Column, decode: Callable[[Any], Any], blames: Callable[[Exception], bool]
    ) -> list[Any]:
        decoded = []
        for index, value in enumerate(columns.split(column)):
            try:
                decoded.append(decode(value))
            except Exception as error:
                if not blames(error):
                    raise
                self.reject(index, str(error) or type(error).__name__)
                decoded.append(None)
        return decoded


def is_sample_error(error: Exception) -> bool:
    """Whether an error from a user's function makes a bad sample. All do but the machine's."""
    if isinstance(error, OSError) and isinstance(reason := getattr(error, "reason", 0), Exception):
        return is_sample_error(reason)  # urllib wraps the real failure.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, _NOT_THE_DATA) or _MACHINE_CLASS.search(kinds):
        return False
    if isinstance(error, RuntimeError) and _MACHINE_TEXT.search(str(error)):
        return False
    return not (isinstance(error, OSError) and error.errno is not None)


def is_data_error(error: Exception) -> bool:
    """Whether an error from Stoker's own code, or from a library under it, means damaged data.

    A library raises its own classes on purpose. Of Python's, only a few describe input. The rest,
    such as TypeError and KeyError, are mistakes in a program.
    """
    built_in = type(error).__module__ == "builtins"
    return is_sample_error(error) and (not built_in or isinstance(error, _BAD_INPUT))


class Feature:
    """Decodes a column at a time. Subclasses are frozen dataclasses, so they compare and pickle.

    `decode` treats each value on its own, because the engine may then drop values or cut the
    column into several batches. Whatever depends on a whole batch belongs in `batch`. Only
    `batch_with_nulls` and `rows_with_nulls` ever see a null.
    """

    @property
    def kind(self) -> Kind:
        return "numbers"

    @property
    def is_random(self) -> bool:
        """Whether this feature itself, apart from those within it, decodes at random."""
        return False

    def decode(self, column: Column, context: Context) -> Column:
        return column

    def batch(self, column: Column) -> Any:
        """A decoded column as the user gets it in a batch."""
        if isinstance(column, dict):
            return {name: to_batch(self.child(name), inner) for name, inner in column.items()}
        if hasattr(column, "shape"):
            return column
        rows = self.rows(column)
        return rows if self.kind == "objects" else columns.collate(rows)

    def stacked(self, column: Column) -> NDArray[Any] | None:
        """A decoded column as one array whose every slice is the batch of those rows, or None."""
        return column if isinstance(column, np.ndarray) and self.batch(column) is column else None

    def batch_with_nulls(self, column: Nullable) -> Any:
        return self.rows_with_nulls(column)

    def rows(self, column: Column) -> list[Any]:
        """A decoded column as the user gets it one row at a time."""
        return columns.split(column)

    def rows_with_nulls(self, column: Nullable) -> list[Any]:
        return columns.scatter(self.rows(column.values), column.valid)

    def child(self, name: str) -> Feature:
        """The feature of the entry `name`, where values are or contain dicts."""
        return self

    def override(self, new: Any) -> Feature:
        """The feature that results from `Dataset.decode(field=new)` on a field with this one."""
        if isinstance(new, Feature):
            return new
        if isinstance(new, type) and issubclass(new, Feature):
            raise OptionError(f"Pass a feature, not its class: {new.__name__}().")
        if callable(new):
            return Apply(new)
        raise OptionError(
            f"{new!r} cannot decode a field that is {self!r}. Pass a feature such as "
            "stoker.Image() or stoker.Raw(), a function, or a dict for a nested field."
        )

    def decode_example(self, serialized: Any, decoders: Any = None) -> Any:
        """One value as a `tf.train.Example` stores it. See `Features.decode_example`."""
        from stoker.features.records.single import decode_value

        return decode_value(self, serialized, decoders)

    def pictures(self, column: Column) -> Iterator[Blobs]:
        """The image files in an encoded column, at any depth."""
        return iter(())


@dataclass(frozen=True)
class Raw(Feature):
    """Leaves a field as it is stored: bytes for files and text, numbers for numbers."""


@dataclass(frozen=True)
class Apply(Feature):
    """Decodes each stored value with a function of the user's."""

    function: Callable[[Any], Any]

    def decode(self, column: Column, context: Context) -> Column:
        return context.each(column, self.function)


def within(value: Any) -> Iterator[Feature]:
    """Every feature in a feature, or in a collection of them, at any depth."""
    if isinstance(value, Feature):
        yield value
        value = vars(value)
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from within(part)


def decode(feature: Feature, column: Column, context: Context) -> Column:
    """Decodes a column that may have nulls."""
    if not isinstance(column, Nullable):
        return feature.decode(column, context)
    present = context.subset(np.flatnonzero(column.valid))
    return Nullable(feature.decode(column.values, present), column.valid)


def to_batch(feature: Feature, column: Column) -> Any:
    if isinstance(column, Nullable):
        return feature.batch_with_nulls(column)
    return feature.batch(column)


def to_rows(feature: Feature, column: Column) -> list[Any]:
    if isinstance(column, Nullable):
        return feature.rows_with_nulls(column)
    return feature.rows(column)


def pictures(feature: Feature, column: Column) -> Iterator[Blobs]:
    return feature.pictures(column.values if isinstance(column, Nullable) else column)
