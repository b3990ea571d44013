"""Decodes images on the CPU: JPEG, PNG and WebP in native code, and other files with Pillow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take
from stoker.errors import DataError, OptionError
from stoker.features.base import Context
from stoker.features.image import seek
from stoker.features.image.options import DecodeOptions
from stoker.features.image.outputs import Outputs, apply_functions
from stoker.order.keys import Keys
from stoker.runtime import INLINE
from stoker.transforms.geometry import Geometry
from stoker.transforms.plan import Plan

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

# Each item holds some options, and the keys of each view that has them.
ViewGroups: TypeAlias = Sequence[tuple[DecodeOptions, Sequence[Keys]]]


class Headers(NamedTuple):
    """The header fields that the native code reads. Other files get size (1, 1) and 0 channels."""

    native: NDArray[np.bool_]  # Whether a native decoder gives the pixels that the mode asks for.
    baseline: NDArray[np.bool_]  # Whether the file is a baseline JPEG.
    stores_rgb: NDArray[np.bool_]  # Whether it is a baseline JPEG whose colours are not YCbCr.
    sizes: Ints  # Upright (height, width).
    orientation: Ints  # The EXIF orientation that is to be applied.
    channels: Ints


def read_headers(files: Blobs, options: DecodeOptions) -> Headers:
    table = _native.image_headers(files, options.orient, options.channels)
    native, baseline, stores_rgb = table[:, 4:].T > 0
    return Headers(
        native, baseline, stores_rgb, np.maximum(table[:, :2], 1), table[:, 3], table[:, 2]
    )


def decode(
    files: Blobs, options: DecodeOptions, keys: Keys | None, context: Context
) -> tuple[Column, Plan]:
    """Returns the decoded images and the plan that was applied. Bad files are rejected."""
    keys = np.zeros(len(files), np.uint64) if keys is None else keys
    return decode_views(files, [(options, [keys])], context)[0]


def decode_views(files: Blobs, views: ViewGroups, context: Context) -> list[tuple[Column, Plan]]:
    """Like `decode`, for several views of each file. Their options for decoding must agree."""
    decoder = _BatchDecoder(files, views, context)
    grain = _BYTES_PER_TASK * len(files) // (int(files.lengths.sum()) + 1)
    context.runtime.spread(len(files), decoder.decode_rows, min(max(grain, 1), 32))
    results = []
    each_options = (options for options, keys in views for _ in keys)
    for options, view in zip(each_options, decoder.views, strict=True):
        images = view.images
        if options.policy.has_functions:
            images = apply_functions(view, options, decoder.reasons, context)
        results.append((images, view.plan))
    for row in sorted(decoder.reasons):
        context.reject(row, decoder.reasons[row])
    return results


def _check_complete(file: Blobs, options: DecodeOptions) -> None:
    """Raises `DataError` if the single file in `file` is a truncated baseline JPEG."""

    def raise_error(row: int, reason: str) -> None:
        raise DataError(reason)

    one_pixel = DecodeOptions(Geometry.of(crop=(0, 0, 1, 1)), options.max_pixels)
    if read_headers(file, one_pixel).baseline[0]:
        decode(file, one_pixel, None, Context(raise_error, lambda: np.zeros(1, np.uint64)))


class _BatchDecoder:
    """The state of one `decode` call. Threads share it, and each decodes its own rows."""

    def __init__(self, files: Blobs, views: ViewGroups, context: Context) -> None:
        self.files, self.options = files, views[0][0]
        self.indexes = [index for find_index in context.seek if (index := find_index())]
        native, _, _, sizes, _, channels = read_headers(files, self.options)
        native &= not self.options.pillow_only
        self.reasons = {
            row: reason
            for options, _ in views
            for row, reason in options.geometry.size_errors(sizes, options.max_pixels).items()
            if native[row]
        }
        self.statuses = np.where(native, 0, _NEEDS_PILLOW).astype(np.uint8)
        self.statuses[list(self.reasons)] = _BAD_GEOMETRY
        channels = channels * (self.statuses == 0)
        self.views: list[Outputs] = []
        for options, keys in views:
            view_context = context
            if options.policy.has_functions:  # `apply_functions` makes the final output.
                options = options.geometry_only()
                view_context = replace(context, channels_first=False, runtime=INLINE)
            self.views += Outputs.of_views(options, keys, sizes, channels, view_context)

    def decode_rows(self, start: int, stop: int) -> None:
        files, statuses = take(self.files, slice(start, stop)), self.statuses[start:stop]
        views = [view.native_argument(start, stop) for view in self.views]
        _, seek_index_damaged = _native.decode_images(
            files, statuses, self.options, self.indexes, views
        )
        if seek_index_damaged:
            seek.report_damage(self.indexes)
        if any(statuses.data):
            codes = list(enumerate(statuses.tolist(), start))
            self.reasons.update(
                {row: _STATUS_MESSAGES[code] for row, code in codes if code in _STATUS_MESSAGES}
            )
            self._decode_with_pillow(row for row, code in codes if code == _NEEDS_PILLOW)

    def _decode_with_pillow(self, rows: Iterable[int]) -> None:
        from stoker.features.image import pillow

        options, group_bytes = self.options, 0
        requires_8_bits = any(view.options.requires_8_bits for view in self.views)
        dtypes = {"uint8" if view.options.policy else view.options.dtype for view in self.views}
        # Asking for floats keeps a file's full bit depth, so that it can be checked below.
        dtype = "float32" if requires_8_bits or len(dtypes) > 1 else dtypes.pop()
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
            if requires_8_bits and image.array.dtype != np.uint8:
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
        for view in self.views:
            view.write(group, self.reasons)
