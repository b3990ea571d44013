"""Decodes images on the CPU: baseline JPEG in native code, and all other files with Pillow."""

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
from stoker.features.image.options import DecodeOptions
from stoker.order.keys import Keys
from stoker.transforms.geometry import Geometry, Plan

if TYPE_CHECKING:
    from stoker.features.image.decoded import DecodedImage

# Status codes, which match the native decoder's. Zero means that the file is decoded natively.
_NEEDS_PILLOW, _BAD_GEOMETRY = 1, 255
_STATUS_MESSAGES = {
    2: "the JPEG is truncated: it has no end marker",
    3: "the JPEG is truncated or damaged: its data ends before its last row",
}
# This many bytes take a few milliseconds to decode, so the Python overhead of a call is negligible.
_BYTES_PER_TASK = 1 << 20
# Images from Pillow are cropped and resized in groups that take about this much memory.
_PILLOW_GROUP_BYTES = 4 << 20


class Headers(NamedTuple):
    """The header fields of baseline JPEGs. Other files get the size (1, 1) and 0 channels."""

    native: NDArray[np.bool_]  # Whether the native decoder supports the file.
    sizes: Ints  # Upright (height, width).
    orientation: Ints  # The EXIF orientation that is to be applied.
    channels: Ints


def read_headers(files: Blobs, options: DecodeOptions) -> Headers:
    table = _native.jpeg_headers(files, options.orient)
    return Headers(table[:, 2] > 0, np.maximum(table[:, :2], 1), table[:, 3], table[:, 2])


def decode(
    files: Blobs, options: DecodeOptions, keys: Keys | None, context: Context
) -> tuple[Column, Plan]:
    """Returns the decoded images and the plan that was applied. Bad files are rejected."""
    decoder = _BatchDecoder(files, options, keys, context)
    grain = _BYTES_PER_TASK * len(files) // (int(files.lengths.sum()) + 1)
    context.runtime.spread(len(files), decoder.decode_rows, min(max(grain, 1), 32))
    for row in sorted(decoder.reasons):
        context.reject(row, decoder.reasons[row])
    return decoder.images, decoder.plan


def _check_complete(file: Blobs, options: DecodeOptions) -> None:
    """Raises `DataError` if the single file in `file` is a truncated baseline JPEG."""

    def raise_error(row: int, reason: str) -> None:
        raise DataError(reason)

    one_pixel = DecodeOptions(Geometry.of(crop=(0, 0, 1, 1)), options.max_pixels)
    if read_headers(file, one_pixel).native[0]:
        decode(file, one_pixel, None, Context(raise_error, lambda: np.zeros(1, np.uint64)))


class _BatchDecoder:
    """The state of one `decode` call. Threads share it, and each decodes its own rows."""

    def __init__(
        self, files: Blobs, options: DecodeOptions, keys: Keys | None, context: Context
    ) -> None:
        self.files, self.options, self.keys = files, options, keys
        self.output = options.output(context.channels_first)
        self.indexes = [index for find_index in context.seek if (index := find_index())]
        is_native, sizes, _, stored_channels = read_headers(files, options)
        is_native &= not options.pillow_only
        size_errors = options.geometry.size_errors(sizes, options.max_pixels)
        self.reasons = {row: reason for row, reason in size_errors.items() if is_native[row]}
        self.plan = options.geometry.plan(sizes, keys)
        # Column 0 holds the channels reserved for each file in `buffer`, and column 1 its status.
        self.jobs = np.zeros((len(files), 2), np.uint8)
        self.jobs[~is_native, 1] = _NEEDS_PILLOW
        self.jobs[list(self.reasons), 1] = _BAD_GEOMETRY
        self.jobs[:, 0] = options.channels or stored_channels
        if not (options.geometry.size and options.channels):
            self.jobs[self.jobs[:, 1] != 0, 0] = 0
        self.images = self._allocate(context)

    def _allocate(self, context: Context) -> Any:
        """Returns one array if the images agree in shape, or else a list of views of one buffer."""
        shapes = np.column_stack([self.plan.sizes, self.jobs[:, 0]])
        self.offsets = offsets_of(shapes.prod(axis=1))
        empty, output = context.runtime.empty, self.output
        if len(shapes) and shapes[0, 2] and (shapes == shapes[0]).all():
            images = empty((len(shapes), *output.shape(*shapes[0].tolist())), output.dtype)
            self.buffer = images.reshape(-1)
            return images
        self.buffer = np.empty(self.offsets[-1], output.dtype)
        parts = zip(np.split(self.buffer, self.offsets[1:-1]), shapes.tolist(), strict=False)
        return [part.reshape(output.shape(*shape)) for part, shape in parts]

    def decode_rows(self, start: int, stop: int) -> None:
        rows = slice(start, stop)
        jobs = self.jobs[rows]
        out = pixels.as_bytes(self.buffer[self.offsets[start] : self.offsets[stop]])
        files, plan = take(self.files, rows), self.plan.table[rows]
        _, seek_index_damaged = _native.decode_jpegs(
            files, plan, jobs, self.options, self.indexes, self.output, out
        )
        if seek_index_damaged:
            seek.report_damage(self.indexes)
        if jobs[:, 1].any():
            statuses = list(enumerate(jobs[:, 1].tolist(), start))
            self.reasons.update(
                {row: _STATUS_MESSAGES[code] for row, code in statuses if code in _STATUS_MESSAGES}
            )
            self._decode_with_pillow(row for row, status in statuses if status == _NEEDS_PILLOW)

    def _decode_with_pillow(self, rows: Iterable[int]) -> None:
        from stoker.features.image import pillow

        options, group_bytes = self.options, 0
        # Asking for floats keeps a file's full bit depth, so that it can be checked below.
        dtype = "float32" if options.requires_8_bits else options.dtype
        group: dict[int, DecodedImage] = {}
        for row in rows:
            try:
                image = pillow.read(
                    self.files[row], options.mode, dtype, options.orient, options.max_pixels
                )
                if options.pillow_only and pillow.may_be_padded(image):
                    _check_complete(take(self.files, slice(row, row + 1)), options)
            except DataError as error:
                self.reasons[row] = str(error)
                continue
            if options.requires_8_bits and image.array.dtype != np.uint8:
                raise OptionError(
                    "normalize_on_device sends 8 bits per channel, but an image holds "
                    f"{image.array.dtype}. Leave that option out, so that no depth is lost."
                )
            group[row] = image
            group_bytes += image.array.nbytes
            if group_bytes > _PILLOW_GROUP_BYTES:
                self._write(group)
                group, group_bytes = {}, 0
        if group:
            self._write(group)

    def _write(self, group: dict[int, DecodedImage]) -> None:
        """Crops, resizes and flips images from Pillow, given by row, into the output."""
        rows, geometry = np.array(list(group)), self.options.geometry
        sizes = np.array([image.array.shape[:2] for image in group.values()])
        errors = geometry.size_errors(sizes, self.options.max_pixels)
        plan = geometry.plan(sizes, None if self.keys is None else self.keys[rows])
        self.plan.table[rows] = plan.table
        output_sizes = plan.sizes.tolist()
        for index, (row, image) in enumerate(group.items()):
            if index in errors:
                self.reasons[row] = errors[index]
                continue
            output = self.options.output(self.output.channels_first, image.array.dtype)
            if not self.jobs[row, 0]:  # Its shape was unknown, so it has no space in `buffer`.
                height, width = output_sizes[index]
                shape = output.shape(height, width, image.array.shape[2])
                self.images[row] = np.empty(shape, output.dtype)
            image.write(plan[index : index + 1], output, self.images[row])
