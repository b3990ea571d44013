"""`Policy`: a feature's list of operations, which draws the steps for each sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.order.keys import Keys, key_of, salted
from stoker.transforms.augment.base import Defaults, Description, Operation
from stoker.transforms.augment.choices import Function, OneOf, check_operations, with_defaults
from stoker.transforms.augment.colours import Erase
from stoker.transforms.augment.steps import FUNCTION, Steps
from stoker.transforms.augment.warps import RandAugment
from stoker.transforms.plan import FILTERS, Floats

# The format of the pictures that functions get, as the native code reads it.
_BYTES = SimpleNamespace(channels_first=False, table=None, affine=None)


@dataclass(frozen=True)
class Policy:
    """The validated `augment` option of a feature. It is false if there are no operations."""

    operations: tuple[Any, ...] = ()
    # The same operations, in which the feature's interpolation and fill have been filled in.
    resolved: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls,
        operations: Any,
        *,
        filter: int = 0,
        fill: Sequence[int] = (0, 0, 0, 0),
        mean: Sequence[float] | None = None,
    ) -> Policy:
        """Validates a list, one operation or None. The other arguments are the feature's."""
        if not isinstance(operations, list | tuple):
            operations = [] if operations is None else [operations]
        levels = [min(max(round(255 * value), 0), 255) for value in mean or ()]
        # Warps have no Lanczos filter, and bicubic is the nearest to it.
        interpolation = FILTERS[filter].replace("lanczos", "bicubic")
        defaults = Defaults(interpolation, tuple(fill), tuple(levels) or (128,))
        checked = check_operations(operations)
        return cls(checked, with_defaults(checked, defaults))

    def __bool__(self) -> bool:
        return bool(self.operations)

    @cached_property
    def is_random(self) -> bool:
        """Whether `draw` needs keys."""
        return any(item.p and (item.p < 1 or item._varies()) for item in _walk(self.operations))

    @property
    def has_functions(self) -> bool:
        return bool(self._functions)

    @property
    def has_erase(self) -> bool:
        return any(isinstance(item, Erase) for item in _walk(self.operations))

    @cached_property
    def _functions(self) -> list[Function]:
        return [item for item in _walk(self.operations) if isinstance(item, Function)]

    @cached_property
    def _description(self) -> Description:
        return _describe(self.resolved, count())

    def draw(self, keys: Keys | None, sizes: Ints) -> Steps:
        """Draws the steps for pictures of these (height, width), with one key for each."""
        keys = np.zeros(len(sizes), np.uint64) if keys is None else keys
        sizes = np.ascontiguousarray(sizes, np.int64)
        return Steps(*_native.draw_steps(self._description, salted(keys, "augment"), sizes))

    def apply(self, picture: Bytes, steps: Steps, key: int, output: Any, out: NDArray[Any]) -> None:
        """Runs one sample's steps, which may hold functions, on a (height, width, channels) array.

        The result is written to `out` in the format `output`. A function may change `picture`.
        """
        table, start = steps.table, 0
        for row in np.flatnonzero(table[:, 0] == FUNCTION).tolist():
            if start < row or not picture.flags.writeable:
                source, picture = picture, np.empty(picture.shape, np.uint8)
                _apply_steps(source, table[start:row], _BYTES, picture)
            picture, start = self._call(int(table[row, 1]), picture, key), row + 1
            # The function may keep what it returned, and the next one may change its argument.
            picture = picture.view()
            picture.flags.writeable = False
        _apply_steps(picture, table[start:], output, out)

    def _call(self, index: int, picture: Bytes, key: int) -> Bytes:
        function, shape = self._functions[index], picture.shape
        seeds = [key_of("function", key, index)] if function.random else []
        result = function.fn(picture, *(np.random.Generator(np.random.PCG64(s)) for s in seeds))
        array = np.asarray(result)
        # Pillow and OpenCV leave out the channel axis of a grey picture.
        array = array[..., None] if array.ndim == 2 and shape[2] == 1 else array
        if array.dtype != np.uint8 or array.shape != shape:
            found = f"{array.dtype} of shape {array.shape}" if array.ndim else type(result).__name__
            name = getattr(function.fn, "__name__", type(function.fn).__name__)
            raise ValueError(
                f"the function {name} in augment must return uint8 of shape {shape}, "
                f"but returned {found}"
            )
        return array


def _apply_steps(picture: Bytes, table: Floats, output: Any, out: NDArray[Any]) -> None:
    _native.apply_steps(
        np.ascontiguousarray(picture), table, output, np.frombuffer(out.data, np.uint8)
    )


def _walk(item: Any) -> Iterator[Operation]:
    """Yields every operation, including those in lists and choices, in the order of writing."""
    if isinstance(item, Operation):
        yield item
        item = item.operations if isinstance(item, OneOf) else ()
    for part in item:
        yield from _walk(part)


def _describe(item: Any, function_numbers: Iterator[int]) -> Description:
    """Describes an operation or a tuple of them. Functions are numbered in the order of `_walk`."""
    if isinstance(item, tuple):
        return Description("List", 1, (), [_describe(part, function_numbers) for part in item])
    if isinstance(item, Function):
        return Description("Function", item.p, [next(function_numbers)])
    parts = _describe(item.operations, function_numbers).parts if isinstance(item, OneOf) else ()
    # RandAugment's `p` applies to each of its steps, and not to the whole.
    probability = 1 if isinstance(item, RandAugment) else item.p
    return Description(item._name, probability, item._numbers(), parts)
