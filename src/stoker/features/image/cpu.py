"""Decoding on the CPU: baseline JPEG in native code, and every other picture with Pillow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Column, Ints, offsets_of, take
from stoker.errors import DataError, OptionError
from stoker.features.base import Context
from stoker.features.image import pixels, seek
from stoker.order.keys import Keys
from stoker.transforms.geometry import Plan

if TYPE_CHECKING:
    from stoker.features.image.feature import Image
    from stoker.features.image.picture import Picture

# A file's status, numbered as `Refusal` is in the native code. Zero is for one that it decodes.
_FOR_PILLOW, _MISFIT = 1, 255
_REFUSALS = {
    2: "the JPEG is truncated: it has no end marker",
    3: "the JPEG is truncated or damaged: its data ends before its last row",
}
# This many bytes take a few milliseconds to decode, which dwarfs the Python around a call.
_PIECE_BYTES = 1 << 20
# Pillow's pictures are planned together until they take this much memory.
_GROUP_BYTES = 4 << 20


class Headers(NamedTuple):
    """What the headers of baseline JPEGs say. Other files have size (1, 1) and no channels."""

    native: NDArray[np.bool_]
    sizes: Ints  # Upright (height, width).
    orientation: Ints  # The EXIF orientation that is to be applied.
    channels: Ints


def headers(files: Blobs, image: Image) -> Headers:
    table = _native.jpeg_headers(files, image.orient)
    return Headers(table[:, 2] > 0, np.maximum(table[:, :2], 1), table[:, 3], table[:, 2])


def decode(files: Blobs, image: Image, keys: Keys | None, context: Context) -> tuple[Column, Plan]:
    batch = _Batch(files, image, keys, context)
    grain = _PIECE_BYTES * len(files) // (int(files.lengths.sum()) + 1)
    context.runtime.spread(len(files), batch.work, min(max(grain, 1), 32))
    for row in sorted(batch.reasons):
        context.reject(row, batch.reasons[row])
    return batch.images, batch.plan


def _check_complete(file: Blobs, image: Image) -> None:
    """Raises if this one file is a baseline JPEG whose data ends before its last row."""

    def refuse(row: int, reason: str) -> None:
        raise DataError(reason)

    one_pixel = type(image)(crop=(0, 0, 1, 1), max_pixels=image.max_pixels)
    if headers(file, one_pixel).native[0]:
        decode(file, one_pixel, None, Context(refuse, lambda: np.zeros(1, np.uint64)))


class _Batch:
    """One call of `decode`. Threads share it, each working on rows of its own."""

    def __init__(self, files: Blobs, image: Image, keys: Keys | None, context: Context) -> None:
        self.files, self.image, self.keys = files, image, keys
        self.output = image.output(context.channels_first)
        self.indexes = [index for find in context.seek if (index := find())]
        native, sizes, _, stored = headers(files, image)
        native &= image.decoder != "pillow"
        misfits = image.geometry.misfits(sizes, image.max_pixels)
        self.reasons = {row: reason for row, reason in misfits.items() if native[row]}
        self.plan = image.geometry.plan(sizes, keys)
        # For each file, the channels that it has room for in `memory`, and its status.
        self.jobs = np.zeros((len(files), 2), np.uint8)
        self.jobs[~native, 1] = _FOR_PILLOW
        self.jobs[list(self.reasons), 1] = _MISFIT
        self.jobs[:, 0] = image.channels or stored
        if not (image.size and image.channels):
            self.jobs[self.jobs[:, 1] != 0, 0] = 0
        self.images = self._allocate(context)

    def _allocate(self, context: Context) -> Any:
        """One array if the pictures agree in shape, else a list of views into one buffer."""
        shapes = np.column_stack([self.plan.sizes, self.jobs[:, 0]])
        self.offsets = offsets_of(shapes.prod(axis=1))
        empty, output = context.runtime.empty, self.output
        if len(shapes) and shapes[0, 2] and (shapes == shapes[0]).all():
            images = empty((len(shapes), *output.shape(*shapes[0].tolist())), output.dtype)
            self.memory = images.reshape(-1)
            return images
        self.memory = np.empty(self.offsets[-1], output.dtype)
        parts = zip(np.split(self.memory, self.offsets[1:-1]), shapes.tolist(), strict=False)
        return [part.reshape(output.shape(*shape)) for part, shape in parts]

    def work(self, start: int, stop: int) -> None:
        rows = slice(start, stop)
        jobs = self.jobs[rows]
        out = pixels.raw(self.memory[self.offsets[start] : self.offsets[stop]])
        files, plan = take(self.files, rows), self.plan.table[rows]
        _, damaged = _native.decode_jpegs(
            files, plan, jobs, self.image, self.indexes, self.output, out
        )
        if damaged:
            seek.report_damage(self.indexes)
        if jobs[:, 1].any():
            statuses = list(enumerate(jobs[:, 1].tolist(), start))
            self.reasons.update({row: _REFUSALS[s] for row, s in statuses if s in _REFUSALS})
            self._with_pillow(row for row, status in statuses if status == _FOR_PILLOW)

    def _with_pillow(self, rows: Iterable[int]) -> None:
        from stoker.features.image import pillow

        image, held = self.image, 0
        dtype = "float32" if image.refuses_depth else image.dtype
        group: dict[int, Picture] = {}
        for row in rows:
            try:
                picture = pillow.read(
                    self.files[row], image.mode, dtype, image.orient, image.max_pixels
                )
                if image.decoder == "pillow" and pillow.may_be_filled(picture):
                    _check_complete(take(self.files, slice(row, row + 1)), image)
            except DataError as error:
                self.reasons[row] = str(error)
                continue
            if image.refuses_depth and picture.array.dtype != np.uint8:
                raise OptionError(
                    "normalize_on_device sends 8 bits a channel, but a picture holds "
                    f"{picture.array.dtype}. Leave that option out, so that no depth is lost."
                )
            group[row] = picture
            held += picture.array.nbytes
            if held > _GROUP_BYTES:
                self._write(group)
                group, held = {}, 0
        if group:
            self._write(group)

    def _write(self, group: dict[int, Picture]) -> None:
        rows, geometry = np.array(list(group)), self.image.geometry
        sizes = np.array([picture.array.shape[:2] for picture in group.values()])
        misfits = geometry.misfits(sizes, self.image.max_pixels)
        plan = geometry.plan(sizes, None if self.keys is None else self.keys[rows])
        self.plan.table[rows] = plan.table
        shapes = plan.sizes.tolist()
        for index, (row, picture) in enumerate(group.items()):
            if index in misfits:
                self.reasons[row] = misfits[index]
                continue
            output = self.image.output(self.output.channels_first, picture.array.dtype)
            if not self.jobs[row, 0]:
                height, width = shapes[index]
                shape = output.shape(height, width, picture.array.shape[2])
                self.images[row] = np.empty(shape, output.dtype)
            picture.write(plan[index : index + 1], output, self.images[row])
