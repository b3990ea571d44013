"""The outputs that one `Image` makes from a column of files: their draws and their memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Column, Ints, offsets_of
from stoker.features.bad_rows import is_sample_error, try_each
from stoker.features.base import Context
from stoker.features.image import pixels
from stoker.features.image.options import DecodeOptions
from stoker.order.keys import Keys
from stoker.runtime import Runtime

if TYPE_CHECKING:
    from stoker.features.image.decoded import DecodedImage


class Outputs:
    """The plan, the steps and the buffer of one view. Threads share it, and each writes its rows.

    `sizes` and `channels` come from the headers of the files that are `native`. The other files
    are planned again by `write`, once their sizes are known.
    """

    def __init__(
        self,
        options: DecodeOptions,
        keys: Keys | None,
        sizes: Ints,
        channels: Ints,
        native: NDArray[np.bool_],
        context: Context,
    ) -> None:
        self.options, self.output = options, options.output(context.channels_first)
        self.keys = np.zeros(len(sizes), np.uint64) if keys is None else keys
        self.plan, self.steps = options.draw(sizes, self.keys)
        # The channels for which each file has room in `buffer`. It is 0 if its shape is unknown.
        self.channels = np.empty(len(sizes), np.uint8)
        self.channels[:] = options.channels or channels
        if not (options.geometry.size and options.channels):
            self.channels[~native] = 0
        shapes = np.column_stack([self.plan.sizes, self.channels])
        self.offsets = offsets_of(shapes.prod(axis=1))
        self.images, self.buffer = _allocate(shapes, self.output, context.runtime)

    def native_argument(self, start: int, stop: int) -> tuple[Any, ...]:
        """Returns these rows in the form that `_native.decode_images` takes."""
        rows = slice(start, stop)
        steps = None if self.steps is None else self.steps[rows]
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
    images, _ = _allocate(shapes, output, context.runtime)

    def apply(row: int) -> None:
        if row not in reasons:
            picture, key = pictures.images[row], int(keys[row])
            options.policy.apply(picture, steps[row : row + 1], key, output, images[row])

    def reason_for(row: int, error: Exception) -> str | None:
        return f"a function in augment raised {error!r}" if is_sample_error(error) else None

    _, failures = try_each(apply, range(len(sizes)), reason_for, runtime=context.runtime, grain=4)
    reasons |= failures
    return images


def _allocate(shapes: Ints, output: pixels.Output, runtime: Runtime) -> tuple[Any, NDArray[Any]]:
    """Returns images of these (height, width, channels), and the flat buffer that holds them.

    The images are one array if they agree in shape, and otherwise a list.
    """
    if len(shapes) and shapes[0, 2] and (shapes == shapes[0]).all():
        images = runtime.empty((len(shapes), *output.shape(*shapes[0].tolist())), output.dtype)
        return images, images.reshape(-1)
    offsets = offsets_of(shapes.prod(axis=1))
    buffer = np.empty(offsets[-1], output.dtype)
    parts = zip(np.split(buffer, offsets[1:-1]), shapes.tolist(), strict=False)
    return [part.reshape(output.shape(*shape)) for part, shape in parts], buffer
