"""The operations that hold something else: a user's function, or a choice among operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate
from typing import Any, TypeAlias

from stoker.errors import OptionError
from stoker.transforms.augment.base import Defaults, Operation
from stoker.transforms.augment.checks import as_numbers
from stoker.transforms.augment.sound import SoundOperation

# An item of a list of operations. A list inside a list runs its items in order.
Item: TypeAlias = Operation | Callable[..., Any] | Sequence["Item"]

# Their transforms do not take an array as it is. torchvision's return it unchanged, without a word.
_OTHER_LIBRARIES = {"torchvision", "timm", "albumentations", "kornia"}


@dataclass(frozen=True)
class Function(Operation):
    """Runs your own function on each picture. A bare function in the list means the same.

    The function gets a uint8 array (height, width, channels) in every tensor format, and may change
    it in place. It must be thread-safe. If it raises, that row is a bad sample. Boxes, masks and
    keypoints do not follow what it does.

    Args:
        fn: A function that takes the picture, and returns a uint8 array of the same shape.
        random: Whether to call `fn(picture, rng)`, where `rng` is a NumPy generator. In a loader,
            it is seeded from the seed, the epoch and the sample's position.
        p: The probability of calling the function.

    Raises:
        OptionError: `fn` is not a function, or `p` is not from 0 to 1.

    Example:
        >>> def shuffle_channels(picture, rng):
        ...     return picture[:, :, rng.permutation(3)]
        >>> shuffle = stoker.augment.Function(shuffle_channels, random=True, p=0.5)
        >>> image = stoker.Image(size=32, augment=[shuffle])
        >>> stoker.open("photos").decode(image=image)[:4]["image"].shape
        (4, 32, 32, 3)
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    random: bool = False
    p: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.fn, type):
            raise OptionError(f"Pass an operation, not its class: {self.fn.__name__}().")
        if not callable(self.fn):
            raise OptionError(
                f"{self.fn!r} is neither an operation nor a function. Pass a list such as "
                "augment=[stoker.augment.RandAugment()]."
            )
        packages = {base.__module__.partition(".")[0] for base in type(self.fn).__mro__}
        for library in packages & _OTHER_LIBRARIES:
            raise OptionError(
                f"{library}'s {type(self.fn).__name__} does not work on a bare NumPy array. Use an "
                "operation of stoker.augment, or a function that takes and returns a uint8 array."
            )
        self._set(random=bool(self.random))

    def _varies(self) -> bool:
        return self.random


@dataclass(frozen=True)
class OneOf(Operation):
    """Applies one of several operations, chosen at random. Its own `p` then still applies.

    Args:
        operations: The choices. Each is an operation, a function, or a list of them to run in
            order. An empty list leaves the picture as it is.
        weights: The relative chance of each choice. By default, they are equal.
        p: The probability of making a choice at all.

    Raises:
        OptionError: There are no choices, or the weights do not suit them.

    Example:
        >>> from stoker.augment import GaussianBlur, Grayscale, OneOf, Solarize
        >>> choice = OneOf([Grayscale(), Solarize(), GaussianBlur()], weights=[2, 1, 1])
        >>> stoker.Image(size=32, augment=[choice]).is_random
        True
    """

    operations: Sequence[Item]
    weights: Sequence[float] | None = None
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.operations, list | tuple) or not self.operations:
            raise OptionError(f"OneOf takes a list of operations, not {self.operations!r}.")
        weights = None if self.weights is None else as_numbers(self.weights)
        if weights is not None and not (
            len(weights) == len(self.operations)
            and min(weights) >= 0
            and 0 < sum(weights) < math.inf
        ):
            raise OptionError(
                f"weights has a number of at least 0 for each of the {len(self.operations)} "
                f"operations, and not only zeros. It cannot be {self.weights!r}."
            )
        self._set(operations=check_operations(self.operations), weights=weights)

    def _with_defaults(self, defaults: Defaults) -> OneOf:
        return replace(self, operations=with_defaults(self.operations, defaults))

    def _numbers(self) -> Sequence[float]:
        totals = [*accumulate(self.weights or [1.0] * len(self.operations))]
        return [total / totals[-1] for total in totals]


def check_operations(items: Sequence[Item]) -> tuple[Any, ...]:
    """Returns a list as a tuple of operations and of such tuples, with each function wrapped."""
    for item in items:
        if isinstance(item, SoundOperation):
            raise OptionError(
                f"{item._name} is for audio, not pictures. Put it directly in the augment list of "
                "a stoker.Audio."
            )
    return tuple(
        check_operations(item)
        if isinstance(item, list | tuple)
        else item
        if isinstance(item, Operation)
        else Function(item)  # type: ignore[arg-type]
        for item in items
    )


def with_defaults(items: Sequence[Any], defaults: Defaults) -> tuple[Any, ...]:
    """Returns checked operations in which no option is left to the feature."""
    return tuple(
        with_defaults(item, defaults) if isinstance(item, tuple) else item._with_defaults(defaults)
        for item in items
    )
