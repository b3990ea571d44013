"""The base classes of the tensor formats."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from stoker.columns import collate, is_float
from stoker.errors import OptionError, require, unknown_message
from stoker.features.base import Feature, Kind
from stoker.features.image.views import ViewLists

_NUMBERS = (np.ndarray, np.generic, bool, int, float)


@dataclass(frozen=True)
class Formatter:
    """The NumPy format, which changes nothing.

    A subclass's fields are its options, except those with `compare=False`, which describe data.
    """

    name: ClassVar[str] = "numpy"
    library: ClassVar[str] = "numpy"  # The library whose arrays the format returns.
    channels_first: ClassVar[bool] = False

    @classmethod
    def create(cls, options: dict[str, Any]) -> Self:
        option_names = [field.name for field in fields(cls) if field.compare]
        for option in options:
            if option not in option_names:
                raise OptionError(unknown_message(f"{cls.name} option", option, option_names))
        require(cls.library, cls.library)
        return cls(**options)

    @property
    def widens_integers(self) -> bool:
        """Whether integer fields of the kind "numbers" become int64. Images do not."""
        return False

    def for_world_size(self, world_size: int, uneven_reason: str | None) -> Formatter:
        """Returns the formatter for a loader on this many ranks.

        If the ranks' batches can differ in size, `uneven_reason` says why, for an error message.
        """
        return self

    def for_packs(self, overlap: bool) -> Formatter:
        """Returns the formatter for packs, which may overlap by one token."""
        return self

    def batch(
        self,
        values: dict[str, Any],
        features: Mapping[str, Feature],
        valid: NDArray[np.bool_] | None = None,
    ) -> dict[str, Any]:
        """Converts a batch for the user. `valid` is false for a filler or a replaced row."""
        return format_fields(self, values, features)

    def rows(self, rows: list[dict[str, Any]], features: Mapping[str, Feature]) -> list[Any]:
        """Converts single rows for the user."""
        return [format_fields(self, row, features) for row in rows]

    def __call__(self, value: Any, feature: Feature, field: str) -> Any:
        return value


@dataclass(frozen=True)
class TensorFormatter(Formatter):
    """Walks a nested value, and converts its parts with the subclass's `from_*` methods."""

    def __call__(self, value: Any, feature: Feature, field: str) -> Any:
        kind = feature.kind
        if kind == "objects" or value is None or isinstance(value, str | bytes):
            return value
        if isinstance(value, _NUMBERS):
            array = np.asarray(value)
            dtype = array.dtype
            if dtype.kind in "biufc" or is_float(dtype):
                return self.from_array(array, kind, field)
            if dtype.kind in "mM":
                return self.from_array(array.view(np.int64), "exact", field)
            return self(array.tolist(), feature, field) if array.ndim else array.item()
        if isinstance(value, dict):
            return {key: self(item, feature.child(key), field) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if isinstance(feature, ViewLists):  # Views of one shape must not be stacked.
                return [self(view, feature.item, field) for view in value]
            types = set(map(type, value))
            if types <= {str, bytes}:
                return value
            if types in ({int}, {float}, {bool}) and isinstance(
                numbers := collate(list(value)), np.ndarray
            ):
                return self.from_array(numbers, kind, field)
            items = [self(item, feature, field) for item in value]
            # Only torch stacks lists. JAX checks them.
            keeps_list = feature.keeps_lists and self.library == "torch"
            return items if keeps_list else self.from_list(items, field)
        if hasattr(value, "tocoo"):
            return self.from_sparse(value, kind, field)
        if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            pixels = np.atleast_3d(np.asarray(value))
            pixels = pixels.transpose(2, 0, 1) if self.channels_first else pixels
            return self.from_array(pixels, "pixels", field)
        return self.from_other(value, kind, field)

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        raise NotImplementedError

    def from_sparse(self, array: Any, kind: Kind, field: str) -> Any:
        """Converts a SciPy sparse array."""
        return array

    def from_list(self, items: list[Any], field: str) -> Any:
        """Combines the items of a list, which have already been converted."""
        return items

    def from_other(self, value: Any, kind: Kind, field: str) -> Any:
        """Converts any other value, such as a tensor that a user's function returned."""
        return value


def format_fields(
    formatter: Formatter, values: dict[str, Any], features: Mapping[str, Feature]
) -> dict[str, Any]:
    """Converts each field on its own. This is what the functions of `map` and `filter` see."""
    return {name: formatter(value, features[name], name) for name, value in values.items()}
