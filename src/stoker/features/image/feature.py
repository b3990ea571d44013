"""`stoker.Image`: its options and their validation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.base import Context, Feature, Kind
from stoker.features.image import cpu
from stoker.features.image.draws import Draws, draw
from stoker.features.image.options import CHANNELS, DecodeOptions, check_dtype
from stoker.features.image.pixels import Output
from stoker.order.keys import Keys
from stoker.transforms.augment import Policy
from stoker.transforms.geometry import Crop, Fit, Geometry, Interpolation, Size
from stoker.transforms.plan import Plan

MAX_PIXELS = 1 << 28
GPU_DECODERS = ("nvjpeg", "rocjpeg", "gpu")
DECODERS = ("auto", "pillow", *GPU_DECODERS)
DTYPES = ("uint8", "uint16", "float16", "float32")
_IF_SET = {"config_if_set": True}


@dataclass(frozen=True, repr=False)
class Image(Feature):
    """Decodes image files to arrays, and crops, resizes, flips, augments and normalises them.

    These steps happen in that order, in one call that writes into the batch. NumPy and JAX get
    (height, width, channels), and torch gets (channels, height, width). Grey images keep their
    channel axis. Images that differ in shape or dtype are returned as a list. An empty, truncated
    or oversized file is a bad sample.

    Args:
        mode: "RGB", "L" or "RGBA", converted as Pillow does. None keeps each file's own channels
            and bit depth.
        size: The output size, as one number or (height, width). Without `crop`, the whole image is
            fitted to it. An `AspectSizes` or a `NativeSize` chooses a size for each image.
        resize: Scales the shorter edge to this length, before the crop.
        crop: "random", a `RandomCrop`, "center", a box (left, top, width, height), a `FixedCrop` or
            a `ScaleJitter`. "center" needs `size`. A box or a random crop is scaled to `size` if it
            is given.
        flip: The probability of mirroring an image from left to right.
        dtype: "uint8", "uint16", "float16" or "float32". Floats run from 0 to 1. The default is
            uint8, or float32 with `mean` or `std`, or the stored dtype with `mode=None`.
        mean: Subtracted from the floats. It is one number, or one for each channel.
        std: The floats are then divided by this. It is one number, or one for each channel.
        decoder: "auto" uses native decoders for JPEG, PNG and WebP, and Pillow for other files.
            "pillow" uses Pillow for all files. "nvjpeg" decodes JPEG on an NVIDIA GPU, and needs
            the `nvjpeg` extra. "rocjpeg" does so on an AMD GPU, and "gpu" on whichever is present.
        orient: Whether to apply the EXIF or XMP orientation. Crops refer to the upright image.
        dct_scaling: Whether a JPEG crop that is at least four times the output size on both axes
            may be decoded at a half, a quarter or an eighth of its size, which is faster.
        max_pixels: A larger image is a bad sample, and is not decoded.
        return_crop: Whether each value is a dict of the "image", its "crop" as (left, top, width,
            height) in the upright image, and "flip", which says whether it was mirrored. The dict
            also has "vflip" with that option, and "placement" if the output can have padding.
        interpolation: The resize filter: "bilinear", "bicubic", "lanczos" or "nearest".
        vflip: The probability of mirroring an image from top to bottom.
        fit: "stretch" fills `size`. "pad" keeps the aspect ratio, and pads the rest.
        fill: The level of padding, from 0 to 255. It is one number, or one for each channel.
        augment: Operations from `stoker.augment`, or your own functions, which are applied in order
            to the resized image. They work on 8 bits per channel, and need a `mode`.

    Raises:
        OptionError: An option is invalid, or two options conflict.

    Example:
        >>> data = stoker.open("imagenet/train-{000..003}.tar")
        >>> train = data.decode(jpg=stoker.Image(size=224, crop="random", flip=0.5))
        >>> train[:8]["jpg"].shape
        (8, 224, 224, 3)
        >>> image = stoker.Image(resize=256, size=224, crop="center", mean=0.5, std=0.25)
        >>> data.decode(jpg=image)[0]["jpg"].dtype
        dtype('float32')
    """

    mode: Literal["RGB", "L", "RGBA"] | None = "RGB"
    size: Size | None = None
    resize: int | None = None
    crop: Crop = None
    flip: float = 0.0
    dtype: Any = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    decoder: str = "auto"
    _: KW_ONLY
    orient: bool = True
    dct_scaling: bool = True
    max_pixels: int = MAX_PIXELS
    return_crop: bool = False
    interpolation: Interpolation = field(default="bilinear", metadata=_IF_SET)
    vflip: float = field(default=0.0, metadata=_IF_SET)
    fit: Fit = field(default="stretch", metadata=_IF_SET)
    fill: int | Sequence[int] = field(default=0, metadata=_IF_SET)
    augment: Sequence[Any] = field(default=(), metadata=_IF_SET)

    # Whether a file with more than 8 bits per channel is an error.
    _requires_8_bits: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, CHANNELS)
        check_choice("decoder", self.decoder, DECODERS)
        check_count("max_pixels", self.max_pixels)
        geometry = self.geometry
        validated = {
            "size": geometry.size if np.ndim(self.size) else self.size,  # type: ignore[arg-type]
            "crop": geometry.crop if isinstance(geometry.crop, tuple) else self.crop,
            "mean": self._check_per_channel("mean", self.mean),
            "std": self._check_per_channel("std", self.std),
            "dtype": self._resolve_dtype(),
            "fill": tuple(map(int, np.ravel(self.fill))) if np.ndim(self.fill) else self.fill,
            "augment": self.policy.operations,
        }
        for name, value in validated.items():
            object.__setattr__(self, name, value)
        if self.policy:
            self._check_augment()

    def __repr__(self) -> str:
        default = Image(self.mode)
        names = [f.name for f in fields(self) if getattr(self, f.name) != getattr(default, f.name)]
        shown = (f"{name}={getattr(self, name)!r}" for name in ["mode", *names])
        return f"Image({', '.join(shown)})"

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(
            self.size,
            self.resize,
            self.crop,
            self.flip,
            vflip=self.vflip,
            fit=self.fit,
            fill=self.fill,
            interpolation=self.interpolation,
            channels=self.channels,
        )

    @cached_property
    def policy(self) -> Policy:
        geometry, mean = self.geometry, self._check_per_channel("mean", self.mean)
        return Policy.of(self.augment, filter=geometry.filter, fill=geometry.fill, mean=mean)

    @property
    def channels(self) -> int:
        """The number of channels, or 0 if each file keeps its own."""
        return CHANNELS[self.mode]

    @property
    def decodes_on_gpu(self) -> bool:
        return self.decoder in GPU_DECODERS

    @property
    def kind(self) -> Kind:
        return "pixels"

    def output(self, channels_first: bool, stored: Any = "uint8") -> Output:
        """Returns the output format for an image whose file holds the dtype `stored`."""
        return self.options.output(channels_first, stored)

    @property
    def is_random(self) -> bool:
        return self.geometry.random or self.policy.is_random

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys() if self.is_random else None
        if self.decodes_on_gpu:
            from stoker.features.image import gpu

            decoded = gpu.decode(self.decoder, files, self.options, keys, context)
            return self.column_of(*decoded, context)
        return self.column_of(*cpu.decode(files, self.options, keys, context), context)

    def draws(self, files: Blobs, keys: Keys | None) -> Draws:
        """Returns what `decode` does to these files with these keys, from their headers alone."""
        return draw(files, self.options, keys)

    def column_of(self, images: Column, plan: Plan, context: Context) -> Column:
        """Returns the field's column, given what a decoder returned."""
        if not len(plan):
            output = self.output(context.channels_first)
            shape = output.shape(*self.geometry.size or (0, 0), self.channels or 3)
            images = images if hasattr(images, "shape") else np.empty((0, *shape), output.dtype)
        return {"image": images, **self.geometry.report(plan)} if self.return_crop else images

    def batch(self, column: Column) -> Any:
        if isinstance(column, list) and not column:
            return np.empty((0, 0, 0, self.channels or 3), self.dtype or np.uint8)
        return super().batch(column)

    def child(self, name: str) -> Feature:
        return self._without_return_crop if name == "image" else Feature()

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        if isinstance(column, Blobs):
            yield column
        else:
            yield Blobs.of(value for value in column if isinstance(value, bytes))

    @cached_property
    def _without_return_crop(self) -> Image:
        return replace(self, return_crop=False)

    @cached_property
    def options(self) -> DecodeOptions:
        return DecodeOptions(
            geometry=self.geometry,
            max_pixels=self.max_pixels,
            mode=self.mode,
            dtype=self.dtype,
            mean=self.mean,
            std=self.std,
            orient=self.orient,
            dct_scaling=self.dct_scaling,
            pillow_only=self.decoder == "pillow",
            requires_8_bits=self._requires_8_bits and not self.policy,
            policy=self.policy,
        )

    def _check_augment(self) -> None:
        if self.mode is None or self.dtype == "uint16":
            raise OptionError(
                "augment works on 8-bit colours, so it cannot keep a file's own channels or 16 "
                "bits. Choose a mode, such as 'RGB', and a dtype other than 'uint16'."
            )
        if self.decodes_on_gpu:
            raise OptionError(
                f"augment runs on the CPU. Use decoder='auto' in place of {self.decoder!r}."
            )

    def _resolve_dtype(self) -> str | None:
        normalised = self.mean is not None or self.std is not None
        if self.dtype is None:
            return "float32" if normalised else self.mode and "uint8"
        name = check_dtype(self.dtype, DTYPES)
        if normalised and not name.startswith("float"):
            raise OptionError(f"mean and std need dtype='float32' or 'float16', not {name!r}.")
        return name

    def _check_per_channel(self, option: str, value: Any) -> tuple[float, ...] | None:
        if value is None:
            return None
        numbers = np.ravel(value)
        valid = numbers.dtype.kind in "iuf" and np.isfinite(numbers).all()
        if not valid or len(numbers) not in (1, self.channels or 1):
            raise OptionError(
                f"{option} is one number, or one for each channel of a given mode; "
                f"{value!r} does not suit mode={self.mode!r}."
            )
        if option == "std" and not numbers.all():
            raise OptionError(f"std is a divisor, so it cannot contain a zero: {value!r}.")
        return tuple(map(float, numbers))
