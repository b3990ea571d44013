"""The base class of the operations of `stoker.augment`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from stoker.transforms.augment.checks import check_number


class Description(NamedTuple):
    """An operation in the form that `Operation::new` in the native code reads."""

    name: str
    probability: float
    numbers: Sequence[float] = ()
    parts: Sequence[Description] = ()


@dataclass(frozen=True)
class Defaults:
    """What an operation takes from its feature, unless it has a setting of its own."""

    interpolation: str
    fill: tuple[int, ...]
    mean_colour: tuple[int, ...]


class Operation:
    """An operation is a frozen dataclass that validates its options, and has a probability."""

    p: float

    @property
    def _name(self) -> str:
        """The name of the public class, even in a user's subclass of it."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("stoker."))

    def _set(self, **validated: Any) -> None:
        """Stores validated options. Every `__post_init__` calls this, which also checks `p`."""
        for name, value in {**validated, "p": check_number("p", self.p, 0, 1)}.items():
            object.__setattr__(self, name, value)

    def _varies(self) -> bool:
        """Whether the parameters differ between the samples that get the operation."""
        return True

    def _with_defaults(self, defaults: Defaults) -> Self:
        return self

    def _numbers(self) -> Sequence[float]:
        return ()
