"""`stoker.ClassLabel`."""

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

_UNKNOWN, _REPEATED = -2, -3


@dataclass(frozen=True, repr=False)
class ClassLabel(Feature):
    """An int64 class number; `names[number]` is the class. Text is looked up in `names`.

    As an override of another `ClassLabel`, it numbers the classes anew if it has all their names,
    and otherwise renames them.
    """

    names: tuple[str, ...] = ()
    num_classes: int | None = None
    # The number that each stored number becomes, if they differ. Only `override` sets it.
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
        if isinstance(column, list) and all(isinstance(one, str | bytes) for one in column):
            column = Blobs.of(column)
        if isinstance(column, Blobs):
            return self._from_text(column, context)
        if self.new_numbers:
            column = _as_integers(column)
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "iu" or not column.size:
            return column
        count = len(self.new_numbers) or self.num_classes
        if count and column.max() >= count:
            for index, *place in np.argwhere(column >= count).tolist():
                context.reject(
                    index,
                    f"{column[index, *place]} is no class number, since the {count} classes "
                    "count from 0. If it is a name, read the column as text",
                )
        if self.new_numbers:
            return np.where(column < 0, column, self._table.take(column, mode="clip"))
        return column

    @cached_property
    def _table(self) -> Ints:
        return np.array(self.new_numbers, np.int64)

    @cached_property
    def _numbers(self) -> dict[str | None, int]:
        """The number of each name. A numeral is a stored number, unless a stored name is one."""
        names = [*map(str, self.names)]
        numbers: dict[str | None, int] = dict(zip(names, range(len(names)), strict=True))
        numbers.setdefault("-1", -1)
        stored = self.new_numbers or range(self.num_classes or 0)
        if not any(names[number].isdecimal() for number in stored if number < len(names)):
            numbers.update((str(old), new) for old, new in enumerate(stored))
        return numbers | {name: _REPEATED for name, count in Counter(names).items() if count > 1}

    def _from_text(self, column: Blobs, context: Context) -> Ints:
        if not self.num_classes and len(column):
            raise OptionError("ClassLabel needs names= to give numbers for a column of text.")
        texts = _native.to_strings(column)
        numbers = self._looked_up(texts)
        if not len(texts) or numbers.min() > _UNKNOWN:
            return numbers
        # A label in a file of its own often ends with a line end.
        missed = np.flatnonzero(numbers == _UNKNOWN)
        again: Any = np.array(texts, object)[missed]
        again[again == None] = "\ufffd"  # noqa: E711  None stands for bytes that are not UTF-8.
        numbers[missed] = self._looked_up(map(str.strip, again))
        for index in np.flatnonzero(numbers <= _UNKNOWN).tolist():
            name = column[index].decode(errors="replace")
            how = "is not among" if numbers[index] == _UNKNOWN else "stands twice in"
            context.reject(index, f"{name!r:.60} {how} the names of {self!r}. Correct names=")
        return numbers

    def _looked_up(self, texts: Any) -> Ints:
        return np.fromiter(map(self._numbers.get, texts, repeat(_UNKNOWN)), np.int64)

    def override(self, new: Any) -> Feature:
        if not isinstance(new, ClassLabel):
            outer = super().override(new)
            return Renumbered(self, outer) if self.new_numbers and outer != Raw() else outer
        numbers = {name: number for number, name in enumerate(new.names)}
        renumbered, result = self.new_numbers, replace(new)
        if new.names[: len(self.names)] != self.names and numbers.keys() >= set(self.names):
            if len(numbers) < len(new.names) or len(set(self.names)) < len(self.names):
                raise OptionError(
                    f"The classes of {self!r} cannot be numbered anew by name, because a name "
                    "stands twice. Keep their order, or give them distinct names first."
                )
            stored = renumbered or range(len(self.names))
            renumbered = tuple(numbers[self.names[number]] for number in stored)
        object.__setattr__(result, "new_numbers", renumbered)
        return result


def _as_integers(column: Column) -> NDArray[Any]:
    """Class numbers in any of the forms that a function may give them."""
    values = collate(column) if isinstance(column, list) else column
    values = to_numpy(values) if is_tensor(values) else values
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "bf" and (values % 1 == 0).all():
        return values.astype(np.int64)
    raise OptionError(
        "Classes can be numbered anew only where the field holds whole numbers of one shape. "
        "Call decode before map."
    )


@dataclass(frozen=True)
class Renumbered(Wrapper):
    """Decodes the new numbers of classes with another feature."""

    label: ClassLabel
    outer: Feature

    @property
    def output_feature(self) -> Feature:
        return self.outer

    def decode(self, column: Column, context: Context) -> Column:
        return self.outer.decode(self.label.decode(column, context), context)

    def override(self, new: Any) -> Feature:
        return self.label.override(new)
