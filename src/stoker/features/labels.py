"""`stoker.ClassLabel`: class numbers with names."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Column, Ints, collate, is_tensor, to_numpy
from stoker.errors import OptionError
from stoker.features.base import Context, Feature, Raw
from stoker.features.wrapper import Wrapper

# The results of looking up a name that is missing from `names`, or is in it more than once.
_UNKNOWN, _DUPLICATE = -2, -3


@dataclass(frozen=True, repr=False)
class ClassLabel(Feature):
    """A class number, with the names of the classes.

    A field of text is looked up in `names` and becomes int64. An unknown name, or a number of
    `num_classes` or more, is a bad sample. The number -1 means that a row has no label.

    When it overrides another `ClassLabel`, the classes are renumbered by name, provided that
    `names` includes all the old names. Otherwise the classes keep their numbers and are renamed.

    Args:
        names: The class names in order, so that `names[number]` is the name of that class.
        num_classes: The number of classes. The default is `len(names)`.

    Raises:
        OptionError: `names` is a string or a set.

    Example:
        >>> stoker.open("photos").features["label"].names
        ('cat', 'dog')
        >>> pets = stoker.open({"pet": ["dog", "cat", "dog"]})
        >>> pets.decode(pet=stoker.ClassLabel(["cat", "dog"]))["pet"]
        array([1, 0, 1])
    """

    names: tuple[str, ...] = ()
    num_classes: int | None = None
    # Maps each stored number to its new number. It is empty unless `override` renumbered them.
    new_numbers = cast(tuple[int, ...], ())

    def __post_init__(self) -> None:
        if isinstance(self.names, str | set | frozenset):
            raise OptionError(f"names must be a list of the classes in order, not {self.names!r}.")
        object.__setattr__(self, "names", tuple(self.names))
        if self.num_classes is None:
            object.__setattr__(self, "num_classes", len(self.names))

    def __repr__(self) -> str:
        shown = [*map(repr, self.names[:4]), *["..."] * (len(self.names) > 4)]
        return f"ClassLabel(names=[{', '.join(shown)}], num_classes={self.num_classes})"

    def decode(self, column: Column, context: Context) -> Column:
        if isinstance(column, np.ndarray) and column.dtype.kind in "SU":
            column = column.tolist()
        if isinstance(column, list) and all(isinstance(value, str | bytes) for value in column):
            column = Blobs.of(column)
        if isinstance(column, Blobs):
            return self._from_text(column, context)
        if self.new_numbers:
            column = _as_integers(column)
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "iu" or not column.size:
            return column
        class_count = len(self.new_numbers) or self.num_classes
        if class_count and column.max() >= class_count:
            for index, *position in np.argwhere(column >= class_count).tolist():
                context.reject(
                    index,
                    f"{column[index, *position]} is not a class number, since the {class_count} "
                    "classes are numbered from 0. If it is a name, read the column as text",
                )
        if self.new_numbers:
            return np.where(column < 0, column, self._renumbering.take(column, mode="clip"))
        return column

    @cached_property
    def _renumbering(self) -> Ints:
        return np.array(self.new_numbers, np.int64)

    @cached_property
    def _number_by_name(self) -> dict[str | None, int]:
        """Maps text to class numbers.

        Text of digits is read as a stored class number, unless some class has digits as its name.
        """
        names = [*map(str, self.names)]
        numbers: dict[str | None, int] = dict(zip(names, range(len(names)), strict=True))
        numbers.setdefault("-1", -1)
        new_numbers = self.new_numbers or range(self.num_classes or 0)
        if not any(names[number].isdecimal() for number in new_numbers if number < len(names)):
            numbers.update((str(old), new) for old, new in enumerate(new_numbers))
        return numbers | {name: _DUPLICATE for name, count in Counter(names).items() if count > 1}

    def _from_text(self, column: Blobs, context: Context) -> Ints:
        if not self.num_classes and len(column):
            raise OptionError("ClassLabel needs names= to give numbers for a column of text.")
        texts = _native.to_strings(column)
        numbers = self._look_up(texts)
        if not len(texts) or numbers.min() > _UNKNOWN:
            return numbers
        # Retry without whitespace, since a label in a file of its own often ends with a newline.
        unknown_indices = np.flatnonzero(numbers == _UNKNOWN)
        unknown_texts: Any = np.array(texts, object)[unknown_indices]
        # None marks bytes that are not UTF-8.
        unknown_texts[unknown_texts == None] = "\ufffd"  # noqa: E711
        numbers[unknown_indices] = self._look_up(map(str.strip, unknown_texts))
        for index in np.flatnonzero(numbers <= _UNKNOWN).tolist():
            name = column[index].decode(errors="replace")
            problem = "is not among" if numbers[index] == _UNKNOWN else "appears twice in"
            context.reject(index, f"{name!r:.60} {problem} the names of {self!r}. Correct names=")
        return numbers

    def _look_up(self, texts: Any) -> Ints:
        return np.fromiter(map(self._number_by_name.get, texts, repeat(_UNKNOWN)), np.int64)

    def override(self, new: Any) -> Feature:
        if not isinstance(new, ClassLabel):
            outer = super().override(new)
            return Renumbered(self, outer) if self.new_numbers and outer != Raw() else outer
        number_by_name = {name: number for number, name in enumerate(new.names)}
        new_numbers, label = self.new_numbers, replace(new)
        if new.names[: len(self.names)] != self.names and number_by_name.keys() >= set(self.names):
            if len(number_by_name) < len(new.names) or len(set(self.names)) < len(self.names):
                raise OptionError(
                    f"The classes of {self!r} cannot be renumbered by name, because a name "
                    "appears twice. Keep their order, or give them distinct names first."
                )
            current_numbers = new_numbers or range(len(self.names))
            new_numbers = tuple(number_by_name[self.names[number]] for number in current_numbers)
        object.__setattr__(label, "new_numbers", new_numbers)
        return label


def _as_integers(column: Column) -> NDArray[Any]:
    """Converts class numbers that a map function returned to an integer array."""
    values = collate(column) if isinstance(column, list) else column
    values = to_numpy(values) if is_tensor(values) else values
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "bf" and (values % 1 == 0).all():
        return values.astype(np.int64)
    raise OptionError(
        "Classes can be renumbered only where the field holds whole numbers of one shape. "
        "Call decode before map."
    )


@dataclass(frozen=True)
class Renumbered(Wrapper):
    """Renumbers classes with `label`, and then decodes the new numbers with `outer`."""

    label: ClassLabel
    outer: Feature

    @property
    def output_feature(self) -> Feature:
        return self.outer

    def decode(self, column: Column, context: Context) -> Column:
        return self.outer.decode(self.label.decode(column, context), context)

    def override(self, new: Any) -> Feature:
        return self.label.override(new)
