"""A batch, and the description of its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.compat.mlio.tensors import DataType, Tensor, row_major
from stoker.errors import FieldError, OptionError, unknown_message


@dataclass(frozen=True)
class Attribute:
    """A tensor's name, type and shape. The shape starts with the batch size."""

    name: str
    data_type: DataType
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "strides", tuple(self.strides or row_major(self.shape)))


class Schema:
    def __init__(self, attrs: Sequence[Attribute]) -> None:
        self.attributes = list(attrs)
        self._places = {attribute.name: place for place, attribute in enumerate(self.attributes)}
        if len(self._places) < len(self.attributes):
            name, _ = Counter(attribute.name for attribute in self.attributes).most_common(1)[0]
            raise OptionError(f"Several attributes have the name {name!r}.")

    def get_index(self, name: str) -> int | None:
        return self._places.get(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.attributes == other.attributes

    def __hash__(self) -> int:
        return hash(tuple(self.attributes))

    def __repr__(self) -> str:
        return f"Schema({self.attributes!r})"


class Example:
    """One tensor for each attribute, by name or position. The last `padding` rows are filler."""

    def __init__(self, schema: Schema, features: Sequence[Tensor]) -> None:
        self.schema, self.padding = schema, 0
        self._features = list(features)
        if len(self._features) != len(schema.attributes):
            raise OptionError(
                f"The schema has {len(schema.attributes)} attribute(s), but there are "
                f"{len(self._features)} tensor(s)."
            )

    def __len__(self) -> int:
        return len(self._features)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._features)

    def __contains__(self, key: str | int) -> bool:
        if isinstance(key, str):
            return self.schema.get_index(key) is not None
        return 0 <= key < len(self)

    def __getitem__(self, key: str | int) -> Any:
        place = self.schema.get_index(key) if isinstance(key, str) else key
        if place is None:
            raise FieldError(
                unknown_message("feature", key, (one.name for one in self.schema.attributes))
            )
        return self._features[place]

    def __repr__(self) -> str:
        return f"<Example of {[one.name for one in self.schema.attributes]} padding={self.padding}>"
