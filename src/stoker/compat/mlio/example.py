"""`Example`, which is MLIO's name for a batch, and the schema that describes its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.compat.mlio.tensors import DataType, Tensor, row_major
from stoker.errors import FieldError, OptionError, unknown_message


@dataclass(frozen=True)
class Attribute:
    """Describes one tensor of an example.

    Args:
        name: The tensor's name.
        data_type: The type of its elements.
        shape: Its shape, starting with the batch size.
        strides: Its strides, counted in elements. None means row-major.
        sparse: Whether it is a `CooTensor`.
    """

    name: str
    data_type: DataType
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "strides", tuple(self.strides or row_major(self.shape)))


class Schema:
    """Describes all the tensors of an example, as the list `attributes`.

    Args:
        attrs: One attribute for each tensor, in order.

    Raises:
        ValueError: If two attributes have the same name.
    """

    def __init__(self, attrs: Sequence[Attribute]) -> None:
        self.attributes = list(attrs)
        self._positions = {
            attribute.name: position for position, attribute in enumerate(self.attributes)
        }
        if len(self._positions) < len(self.attributes):
            name, _ = Counter(attribute.name for attribute in self.attributes).most_common(1)[0]
            raise OptionError(f"Several attributes have the name {name!r}.")

    def get_index(self, name: str) -> int | None:
        """Looks up an attribute by name.

        Args:
            name: The attribute's name.

        Returns:
            Its position in `attributes`, or None if there is no such attribute.
        """
        return self._positions.get(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.attributes == other.attributes

    def __hash__(self) -> int:
        return hash(tuple(self.attributes))

    def __repr__(self) -> str:
        return f"Schema({self.attributes!r})"


class Example:
    """A batch of instances. Index it by name or position, or iterate over it, for its tensors.

    Args:
        schema: The description of the tensors.
        features: One tensor for each attribute of `schema`.

    Attributes:
        padding: The number of rows at the end that are padding rather than data.

    Raises:
        ValueError: If the numbers of tensors and attributes differ.
    """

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
        position = self.schema.get_index(key) if isinstance(key, str) else key
        if position is None:
            raise FieldError(
                unknown_message(
                    "feature", key, (attribute.name for attribute in self.schema.attributes)
                )
            )
        return self._features[position]

    def __repr__(self) -> str:
        names = [attribute.name for attribute in self.schema.attributes]
        return f"<Example of {names} padding={self.padding}>"
