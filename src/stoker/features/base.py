"""The `Feature` base class, which decodes a column, and the `Context` that it decodes with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable
from stoker.errors import OptionError
from stoker.features.bad_rows import is_data_error, is_sample_error, try_each
from stoker.order.keys import Keys, mix, salted
from stoker.runtime import INLINE, Runtime

# How torch and JAX formats treat a feature's values:
#   "numbers": become tensors, with the format's default dtypes;
#   "pixels":  become tensors of the same dtype, with channels first under torch;
#   "exact":   become tensors of the same dtype;
#   "objects": are left as they are.
Kind: TypeAlias = Literal["numbers", "pixels", "exact", "objects"]


@dataclass(frozen=True, slots=True)
class Context:
    """The services that Stoker passes to `Feature.decode`.

    Stoker creates the context. A feature uses it to report bad values, to get random numbers and to
    share work among threads.

    Attributes:
        reject: `reject(index, reason)` reports a value as bad, and the loader's `on_error` then
            decides what happens to its row. Give the cause and, if there is one, the remedy; Stoker
            adds the file, record and field. The decoded column still needs a value at that index,
            and any placeholder will do.
        keys: `keys()` returns a random uint64 for each value. This is the only source of randomness
            that a feature may use, since it makes results reproducible.
        channels_first: Whether the dataset's format expects images with channels first.
        runtime: Its `spread(count, work)` calls `work(start, stop)` on the loader's threads, for
            ranges that together cover `range(count)`.
        seek: For each source of the column, a function that returns its JPEG seek index or None.

    Example:
        >>> from dataclasses import dataclass
        >>> from stoker.extend import Feature
        >>> @dataclass(frozen=True)
        ... class Log2(Feature):
        ...     def decode(self, column, context):
        ...         for index in np.flatnonzero(column <= 0).tolist():
        ...             context.reject(index, "it is not positive")
        ...         return np.log2(np.maximum(column, 1))
        >>> data = stoker.open({"x": [8, -1, 2]}).decode(x=Log2())
        >>> next(iter(stoker.Loader(data, 3, on_error="skip")))["x"]
        array([3., 1.])
    """

    reject: Callable[[int, str], None]
    keys: Callable[[], Keys]
    channels_first: bool = False
    runtime: Runtime = INLINE
    seek: tuple[Callable[[], Any], ...] = ()

    def field(self, name: str) -> Context:
        """Returns the context for the entry `name` of each value in a column of dicts."""
        return replace(
            self,
            reject=lambda index, reason: self.reject(index, f"in {name!r}: {reason}"),
            keys=lambda: salted(self.keys(), name),
        )

    def subset(self, indices: Ints) -> Context:
        """Returns the context for the values at `indices`."""
        return replace(
            self,
            reject=lambda index, reason: self.reject(int(indices[index]), reason),
            keys=lambda: self.keys()[indices],
        )

    def items(self, offsets: Ints) -> Context:
        """Returns the context for the items of a `Ragged` column with these offsets."""

        def reject(index: int, reason: str) -> None:
            parent = int(np.searchsorted(offsets, index, "right")) - 1
            self.reject(parent, f"in item {index - offsets[parent]}: {reason}")

        def keys() -> Keys:
            lengths = np.diff(offsets)
            return mix(np.repeat(self.keys(), lengths), columns.runs(lengths * 0, lengths))

        return replace(self, reject=reject, keys=keys)

    def each(self, column: Column, decode: Callable[[Any], Any]) -> list[Any]:
        """Applies a function to every value, and rejects those on which it raises.

        Args:
            column: The encoded column.
            decode: Takes one stored value and returns the decoded value.

        Returns:
            A list of the results, with None for each rejected value.

        Raises:
            Exception: An error that the data cannot have caused, such as `MemoryError`,
                `ImportError` or a failed connection, is raised unchanged.

        Example:
            >>> from stoker.extend import Feature
            >>> class Hex(Feature):
            ...     def decode(self, column, context):
            ...         return context.each(column, lambda text: int(text, 16))
            >>> stoker.open({"x": ["ff", "10"]}).decode(x=Hex())["x"]
            array([255,  16])
        """
        return self._each(column, decode, is_sample_error)

    def parse_each(self, column: Column, decode: Callable[[Any], Any]) -> list[Any]:
        """Works like `each`, but raises a programming error instead of rejecting the value.

        A `TypeError` or a `KeyError`, for example, counts as a programming error.

        Args:
            column: The column that `Feature.decode` received.
            decode: A function that decodes one value.

        Returns:
            A list of the results, with None for each rejected value.
        """
        return self._each(column, decode, is_data_error)

    def _each(
        self,
        column: Column,
        decode: Callable[[Any], Any],
        rejects_value: Callable[[Exception], bool],
    ) -> list[Any]:
        def reason_for(index: int, error: Exception) -> str | None:
            return (str(error) or type(error).__name__) if rejects_value(error) else None

        decoded, reasons = try_each(decode, columns.split(column), reason_for)
        for index, reason in reasons.items():
            self.reject(index, reason)
        return decoded


class Feature:
    """The base class of features, which say how a field's stored values are decoded.

    To write your own, subclass it as a frozen dataclass, so that it compares and pickles, and
    implement `decode`. A feature is immutable, and its arguments are also its attributes.

    Example:
        >>> from dataclasses import dataclass
        >>> from stoker.extend import Feature
        >>> @dataclass(frozen=True)
        ... class Scaled(Feature):
        ...     factor: float
        ...
        ...     def decode(self, column, context):
        ...         return column * self.factor
        >>> stoker.open({"x": [1, 2, 3]}).decode(x=Scaled(0.5))["x"]
        array([0.5, 1. , 1.5])
    """

    @property
    def kind(self) -> Kind:
        """How the torch and JAX formats convert this feature's values. See `Kind`."""
        return "numbers"

    @property
    def keeps_lists(self) -> bool:
        """Whether a batch is a list of arrays even if their shapes agree, as for boxes."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether `decode` uses `context.keys()`. Override it in a feature that does.

        If it is true, Stoker refuses uses in which every epoch would get the same random values,
        such as `Dataset.pack`. Nested features are checked separately.

        Example:
            >>> stoker.Image(size=224).is_random, stoker.Image(size=224, flip=0.5).is_random
            (False, True)
        """
        return False

    @property
    def reads_on_demand(self) -> bool:
        """Whether `decode` needs only parts of files, and so accepts a list of `UnreadFile`s."""
        return False

    def decode(self, column: Column, context: Context) -> Column:
        """Decodes a column of stored values.

        Each result must depend only on its own value, because Stoker may afterwards drop rows or
        split the column into several batches. Nulls are removed first and restored afterwards.

        Args:
            column: The stored values: an array for numbers, `Blobs` for bytes and text, `Ragged`
                for lists, or a dict of columns for dicts. After `Dataset.map`, it may be a list.
            context: Reports bad values, and provides random keys and threads.

        Returns:
            A column of the same length, such as an array or a list. The default returns `column`.

        Example:
            >>> from stoker.extend import Feature
            >>> class ByteCount(Feature):
            ...     def decode(self, column, context):
            ...         return np.array([len(value) for value in column])
            >>> stoker.open({"x": [b"a", b"abc"]}).decode(x=ByteCount())["x"]
            array([1, 3])
        """
        return column

    def batch(self, column: Column) -> Any:
        """Converts a decoded column to the form that the user gets in a batch."""
        if isinstance(column, dict):
            return {name: to_batch(self.child(name), inner) for name, inner in column.items()}
        if hasattr(column, "shape"):
            return column
        rows = self.rows(column)
        return rows if self.kind == "objects" or self.keeps_lists else columns.collate(rows)

    def stacked(self, column: Column) -> NDArray[Any] | None:
        """Returns a decoded column as one array that can be sliced into batches, or None."""
        return column if isinstance(column, np.ndarray) and self.batch(column) is column else None

    def batch_with_nulls(self, column: Nullable) -> Any:
        """Like `batch`, for a column that contains nulls."""
        return self.rows_with_nulls(column)

    def rows(self, column: Column) -> list[Any]:
        """Converts a decoded column to the list of values that the user gets row by row."""
        return columns.split(column)

    def rows_with_nulls(self, column: Nullable) -> list[Any]:
        """Like `rows`, for a column that contains nulls."""
        return columns.scatter(self.rows(column.values), column.valid)

    def child(self, name: str) -> Feature:
        """Returns the feature of the entry `name`, for values that are or contain dicts."""
        return self

    def override(self, new: Any) -> Feature:
        """Returns the feature that replaces this one after `Dataset.decode(field=new)`."""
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
        """Decodes one value in the form in which a `tf.train.Example` stores it.

        Args:
            serialized: The stored value. A `Struct` also takes the bytes of a complete record.
            decoders: Overrides, as for `Features.decode_example`.

        Returns:
            The decoded value.

        Raises:
            DataError: The value does not fit the feature.

        Example:
            >>> stoker.Text().decode_example(b"cat")
            'cat'
        """
        # The Example parser builds on every feature, so it cannot be imported with this module.
        from stoker.features.records.single import decode_value

        return decode_value(self, serialized, decoders)

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        """Yields the image files in an encoded column, at any depth of nesting."""
        return iter(())


@dataclass(frozen=True)
class Raw(Feature):
    """Leaves a field as it is stored: bytes for files and text, and numbers for numbers.

    Example:
        >>> data = stoker.open("photos").decode(image=stoker.Raw())
        >>> data[0]["image"][:2].hex()  # The signature of a JPEG file.
        'ffd8'
    """


@dataclass(frozen=True)
class Apply(Feature):
    """Decodes each stored value with a user's function."""

    function: Callable[[Any], Any]

    def decode(self, column: Column, context: Context) -> Column:
        return context.each(column, self.function)


def walk_features(value: Any) -> Iterator[Feature]:
    """Yields every feature in a feature or a collection of features, at any depth."""
    if isinstance(value, Feature):
        yield value
        value = vars(value).copy()  # Another thread may add a cached property meanwhile.
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from walk_features(part)


def reads_on_demand(feature: Feature) -> bool:
    """Whether a field's files should be left unread, for the feature that decodes them."""
    return any(part.reads_on_demand for part in walk_features(feature))


def decode(feature: Feature, column: Column, context: Context) -> Column:
    """Decodes a column that may contain nulls."""
    if not isinstance(column, Nullable):
        return feature.decode(column, context)
    valid_context = context.subset(np.flatnonzero(column.valid))
    return Nullable(feature.decode(column.values, valid_context), column.valid)


def to_batch(feature: Feature, column: Column) -> Any:
    """Converts a decoded column, which may contain nulls, to a batch."""
    if isinstance(column, Nullable):
        return feature.batch_with_nulls(column)
    return feature.batch(column)


def to_rows(feature: Feature, column: Column) -> list[Any]:
    """Converts a decoded column, which may contain nulls, to a list of rows."""
    if isinstance(column, Nullable):
        return feature.rows_with_nulls(column)
    return feature.rows(column)


def encoded_images(feature: Feature, column: Column) -> Iterator[Blobs]:
    """Yields the image files in an encoded column that may contain nulls."""
    return feature.encoded_images(column.values if isinstance(column, Nullable) else column)
