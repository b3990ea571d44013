"""MLIO's reader of image files and MXNet image records."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Column, Ints
from stoker.compat.mlio.decoding import Decoder, RowErrors
from stoker.compat.mlio.example import Attribute, Schema
from stoker.compat.mlio.instances import Instances, recordio_payloads
from stoker.compat.mlio.params import DataReaderParams, ImageFrame, ImageReaderParams
from stoker.compat.mlio.reader import StreamingReader
from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.streams import read_all
from stoker.compat.mlio.tensors import DataType, dense
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.image import Image
from stoker.formats.recordio.images import image_columns
from stoker.order.keys import Keys
from stoker.transforms.geometry import Geometry
from stoker.transforms.plan import Plan

# For four channels, the image is read in its stored mode, to check that it has an alpha channel.
_MODE_BY_CHANNELS: dict[int, Any] = {1: "L", 3: "RGB", 4: None}
_JPEG_MAGIC = b"\xff\xd8"


def supports_image_reader() -> bool:
    """Returns True, since every installation of Stoker decodes images."""
    return True


class ImageReader(StreamingReader):
    """Reads images into the uint8 tensor `value`, of shape (batch, height, width, channels).

    Args:
        data_reader_params: The stores to read, and how to batch them.
        image_reader_params: How to frame, resize and crop the images. It must set
            `image_dimensions`.

    Raises:
        ValueError: If a parameter is invalid.

    Example:
        >>> from stoker.compat import mlio
        >>> params = mlio.DataReaderParams(mlio.list_files("photos", "*.jpg"), batch_size=4)
        >>> images = mlio.ImageReaderParams(resize=64, image_dimensions=[3, 56, 56])
        >>> mlio.ImageReader(params, images).read_example()["value"].shape
        (4, 56, 56, 3)
    """

    def __init__(
        self,
        data_reader_params: DataReaderParams,
        image_reader_params: ImageReaderParams | None = None,
    ) -> None:
        params = image_reader_params or ImageReaderParams()
        check_choice("image_frame", params.image_frame, ImageFrame)
        decoder_class = _ImageRecords if params.image_frame is ImageFrame.RECORDIO else _ImageFiles
        super().__init__(data_reader_params, decoder_class(params))


class _Images(Decoder):
    def __init__(self, params: ImageReaderParams) -> None:
        dimensions = params.image_dimensions
        if dimensions is None or len(dimensions) != 3 or dimensions[0] not in _MODE_BY_CHANNELS:
            raise OptionError(
                "image_dimensions is (channels, height, width), with 1, 3 or 4 channels; "
                f"not {dimensions!r}."
            )
        channels, height, width = (check_count("image_dimensions", size) for size in dimensions)
        self._shape, self._to_bgr = (height, width, channels), channels > 1 and not params.to_rgb
        self._image = _CenterCroppedImage(
            _MODE_BY_CHANNELS[channels],
            (height, width),
            params.resize,
            (0, 0, width, height),
            dtype="uint8",
        )

    def schema(self, first: Blobs | None, batch_size: int, where: str) -> Schema:
        return Schema([Attribute("value", DataType.UINT8, (batch_size, *self._shape))])

    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        images = self._image.decode(records, report.context())
        if self._image.mode is None:
            images = self._stack_rgba(images, records, report)
        images = report.good(images)
        if self._to_bgr:
            images[..., 0], images[..., 2] = images[..., 2], images[..., 0].copy()
        return [dense(images)]

    def _stack_rgba(self, images: Column, files: Blobs, report: RowErrors) -> NDArray[np.uint8]:
        batch = np.empty((len(files), *self._shape), np.uint8)
        for row, image in enumerate(images):
            # A JPEG with four channels is CMYK, not RGBA.
            if image.shape != self._shape or files.view(row)[:2].tobytes() == _JPEG_MAGIC:
                report.reject(row, "it is not an RGBA image. Ask for 3 channels")
            else:
                batch[row] = image
        return batch


class _ImageFiles(_Images):
    """One image in each store. A store is opened only when its batch is decoded."""

    position_format = ""

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        zeros = np.zeros(len(stores), np.int64)
        yield Instances(Blobs(np.empty(0, np.uint8), zeros, zeros), np.arange(len(stores)), zeros)

    def load(self, batch: Instances, stores: Sequence[DataStore]) -> Blobs:
        files = []
        for number in batch.stores.tolist():
            with stores[number].open_read() as stream:
                files.append(read_all(stream))
        return Blobs.of(files)


class _ImageRecords(_Images):
    """Images in MXNet's RecordIO files."""

    def instances(self, stores: Sequence[DataStore]) -> Generator[Instances]:
        for number, store in enumerate(stores):
            yield from recordio_payloads(store, number)

    def decode(self, records: Blobs, report: RowErrors) -> list[Any]:
        def reject(row: int, _: str) -> None:
            report.reject(row, "it is too short for an image record. Check image_frame")

        return super().decode(image_columns(records, reject)["image"], report)


class _CenterCroppedImage(Image):
    """An `Image` feature that crops as MLIO does."""

    @cached_property
    def geometry(self) -> Geometry:
        return _CenterCrop.of(self.size, self.resize, self.crop)


class _CenterCrop(Geometry):
    """A centre crop with offsets rounded down. Unlike "center", it never enlarges an image."""

    def size_errors(self, sizes: Ints, max_pixels: int) -> dict[int, str]:
        reasons, scaled = super().size_errors(sizes, max_pixels), self._scaled(sizes)
        for row in np.flatnonzero((scaled < np.array(self.size)).any(axis=1)).tolist():
            reasons[row] = (
                f"its height and width, {tuple(scaled[row].tolist())}, do not cover "
                f"image_dimensions, {self.size}. Set resize"
            )
        return reasons

    def plan(self, sizes: Ints, keys: Keys | None) -> Plan:
        plan, scaled = super().plan(sizes, keys), self._scaled(sizes)
        corners = (np.maximum(scaled - np.array(self.size), 0) // 2 * sizes / scaled)[:, ::-1]
        plan.table[:, :2] = corners
        if self.resize is None:
            plan.table[:, 4:6] = corners
        return plan
