"""The outputs that one `Image` makes from a column of files: their draws and their memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Column, Ints, offsets_of
from stoker.features.bad_rows import is_sample_error, try_each
from stoker.features.base import Context
from stoker.features.image import pixels
from stoker.features.image.options import DecodeOptions
from stoker.order.keys import Keys
from stoker.runtime import Runtime
from stoker.transforms.augment import Steps
from stoker.transforms.plan import Plan

if TYPE_CHECKING:
    from stoker.features.image.decoded import DecodedImage


@dataclass(frozen=True, eq=False)
class Outputs:
    """The draws and the memory of one view. Threads share it, and each writes its own rows."""

    options: DecodeOptions
    output: pixels.Output
    keys: Keys
    plan: Plan
    steps: Steps | None
    channels: Bytes  # The channels for which each file has room in `buffer`, or 0 for no room.
    images: Any  # One array, or a list if the shapes differ.
    buffer: NDArray[Any]
    offsets: Ints

    @classmethod
    def of_views(
        cls,
        options: DecodeOptions,
        keys: Sequence[Keys],
        sizes: Ints,
        channels: Ints,
        context: Context,
    ) -> list[Outputs]:
        """Draws and allocates a view for each item of `keys`. Drawing them together is faster.

        `sizes` and `channels` are those of the files. A file that is not decoded natively has 0
        channels, and `write` draws for it again once its size is known.
        """
        output, count = options.output(context.channels_first), len(sizes)
        plans, all_steps = options.draw(np.tile(sizes, (len(keys), 1)), np.concatenate(keys))
        if options.channels:
            has_room = (channels > 0) | bool(options.geometry.size)
            channels = has_room * options.channels
        room, views = channels.astype(np.uint8), []
        for index, view_keys in enumerate(keys):
            start, stop = index * count, (index + 1) * count
            plan, steps = plans[start:stop], _steps_between(all_steps, start, stop)
            memory = _allocate(np.column_stack([plan.sizes, room]), output, context.runtime)
            views.append(cls(options, output, view_keys, plan, steps, room, *memory))
        return views

    def native_argument(self, start: int, stop: int) -> tuple[Any, ...]:
        """Returns these rows in the form that `_native.decode_images` takes."""
        rows, steps = slice(start, stop), _steps_between(self.steps, start, stop)
        out = pixels.as_bytes(self.buffer[self.offsets[start] : self.offsets[stop]])
        return self.plan.table[rows], steps, self.output, self.channels[rows], out

    def write(self, group: dict[int, DecodedImage], reasons: dict[int, str]) -> None:
        """Writes the outputs of decoded images, given by row. Bad rows are added to `reasons`."""
        rows, options = np.array(list(group)), self.options
        sizes = np.array([image.array.shape[:2] for image in group.values()])
        errors = options.geometry.size_errors(sizes, options.max_pixels)
        plan, steps = options.draw(sizes, self.keys[rows])
        self.plan.table[rows] = plan.table
        output_sizes = plan.sizes.tolist()
        for index, (row, image) in enumerate(group.items()):
            if index in errors:
                reasons.setdefault(row, errors[index])
                continue
            output = options.output(self.output.channels_first, image.array.dtype)
            shape, one = (*output_sizes[index], image.array.shape[2]), slice(index, index + 1)
            if not self.channels[row]:
                self.images[row] = np.empty(output.shape(*shape), output.dtype)
            if steps is None:
                image.write(plan[one], output, self.images[row])
                continue
            picture = np.empty(shape, np.uint8)
            image.write(plan[one], pixels.Output.of(), picture)
            out = pixels.as_bytes(self.images[row])
            _native.apply_steps(picture, steps[one].table, output, out)


def apply_functions(
    pictures: Outputs, options: DecodeOptions, reasons: dict[int, str], context: Context
) -> Column:
    """Runs an `augment` list that holds users' functions on uint8 pictures with channels last.

    Rows that are in `reasons` are left out, and a row on which a function fails is added to it.
    """
    output, sizes, keys = options.output(context.channels_first), pictures.plan.sizes, pictures.keys
    steps = options.policy.draw(keys, sizes)
    shapes = np.column_stack([sizes, np.full(len(sizes), options.channels)])
    if not options.geometry.size:
        shapes[list(reasons), 2] = 0
    images, *_ = _allocate(shapes, output, context.runtime)

    def apply(row: int) -> None:
        if row not in reasons:
            picture, key = pictures.images[row], int(keys[row])
            options.policy.apply(picture, steps[row : row + 1], key, output, images[row])

    def reason_for(row: int, error: Exception) -> str | None:
        return f"a function in augment raised {error!r}" if is_sample_error(error) else None

    _, failures = try_each(apply, range(len(sizes)), reason_for, runtime=context.runtime, grain=4)
    reasons |= failures
    return images


def _steps_between(steps: Steps | None, start: int, stop: int) -> Steps | None:
    """Selects samples for the native code, which needs no copy of the table."""
    return None if steps is None else Steps(steps.table, steps.offsets[start : stop + 1])


def _allocate(
    shapes: Ints, output: pixels.Output, runtime: Runtime
) -> tuple[Any, NDArray[Any], Ints]:
    """Returns images of these (height, width, channels), their flat buffer and offsets in it.

    The images are one array if they agree in shape, and otherwise a list.
    """
    if len(shapes) and shapes[0, 2] and (shapes == shapes[0]).all():
        images = runtime.empty((len(shapes), *output.shape(*shapes[0].tolist())), output.dtype)
        return images, images.reshape(-1), np.arange(len(shapes) + 1) * images[0].size
    offsets = offsets_of(shapes.prod(axis=1))
    buffer = np.empty(offsets[-1], output.dtype)
    parts = zip(np.split(buffer, offsets[1:-1]), shapes.tolist(), strict=False)
    return [part.reshape(output.shape(*shape)) for part, shape in parts], buffer, offsets
