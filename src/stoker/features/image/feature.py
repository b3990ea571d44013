"""`stoker.Image`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.base import Context, Feature, Kind
from stoker.features.image.decoders import DECODERS, decoder_named
from stoker.features.image.pixels import Output
from stoker.transforms.geometry import Crop, Geometry, Size

MAX_PIXELS = 1 << 28
CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, None: 0}
DTYPES = ("uint8", "uint16", "float16", "float32")


@dataclass(frozen=True, repr=False)
class Image(Feature):
    """Decodes image files to arrays: channels last, or channels first under torch.

    Args:
        mode: "RGB", "L" or "RGBA". None keeps each file's own channels and depth.
        size: The output's size, one number or (height, width).
        resize: Scales the shorter edge to this length, before the crop.
        crop: "random", a `RandomCrop`, "center", or a box (left, top, width, height).
        flip: The probability of mirroring a picture from left to right.
        dtype: "uint8", "uint16", "float16" or "float32". Floats run from 0 to 1. The default is
            uint8; float32 with `mean` or `std`; and the stored type with `mode=None`.
        mean: Subtracted from floats: one number, or one for each channel.
        std: Floats are then divided by this.
        decoder: "auto" decodes baseline JPEG natively and the rest with Pillow; "pillow" uses
            Pillow for all.
        orient: Whether to turn pictures upright by their EXIF orientation.
        dct_scaling: Whether a JPEG crop that is at least four times the output each way may be
            decoded at a half, a quarter or an eighth of its size.
        max_pixels: Larger pictures are refused before they are decoded.
        return_crop: Makes each value a dict: "image", the "crop" (left, top, width, height) of
            the upright picture that it shows, and whether it got a "flip".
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

    # Whether a file of more than 8 bits a channel is refused.
    refuses_depth: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, CHANNELS)
        check_choice("decoder", self.decoder, DECODERS)
        check_count("max_pixels", self.max_pixels)
        geometry = self.geometry
        settled = {
            "size": geometry.size if np.ndim(self.size) else self.size,  # type: ignore[arg-type]
            "crop": geometry.crop if isinstance(geometry.crop, tuple) else self.crop,
            "mean": self._per_channel("mean", self.mean),
            "std": self._per_channel("std", self.std),
            "dtype": self._dtype(),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        default = Image(self.mode)
        names = [f.name for f in fields(self) if getattr(self, f.name) != getattr(default, f.name)]
        shown = (f"{name}={getattr(self, name)!r}" for name in ["mode", *names])
        return f"Image({', '.join(shown)})"

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.size, self.resize, self.crop, self.flip)

    @property
    def channels(self) -> int:
        """The number of channels, or 0 if each file keeps its own."""
        return CHANNELS[self.mode]

    @property
    def kind(self) -> Kind:
        return "pixels"

    def output(self, channels_first: bool, stored: Any = "uint8") -> Output:
        """How to write a picture whose file holds the type `stored`."""
        return Output.of(self.dtype or str(stored), channels_first, self.mean, self.std)

    @property
    def is_random(self) -> bool:
        return self.geometry.random

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys() if self.is_random else None
        images, plan = decoder_named(self.decoder).decode(files, self, keys, context)
        if not len(files):
            output = self.output(context.channels_first)
            shape = output.shape(*self.geometry.size or (0, 0), self.channels or 3)
            images = images if hasattr(images, "shape") else np.empty((0, *shape), output.dtype)
        if not self.return_crop:
            return images
        crops = plan.crops.astype(np.int64 if self.resize is None else np.float32)
        return {"image": images, "crop": crops, "flip": plan.flips}

    def batch(self, column: Column) -> Any:
        if isinstance(column, list) and not column:
            return np.empty((0, 0, 0, self.channels or 3), self.dtype or np.uint8)
        return super().batch(column)

    def child(self, name: str) -> Feature:
        return self._pixels if name == "image" else Feature()

    def pictures(self, column: Column) -> Iterator[Blobs]:
        if isinstance(column, Blobs):
            yield column
        else:
            yield Blobs.of(value for value in column if isinstance(value, bytes))

    @cached_property
    def _pixels(self) -> Image:
        return replace(self, return_crop=False)

    def _dtype(self) -> str | None:
        normalised = self.mean is not None or self.std is not None
        if self.dtype is None:
            return "float32" if normalised else self.mode and "uint8"
        # NumPy's and JAX's types have a name; torch's print as "torch.float32".
        name = getattr(self.dtype, "__name__", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", name, DTYPES)
        if normalised and not name.startswith("float"):
            raise OptionError(f"mean and std need dtype='float32' or 'float16', not {name!r}.")
        return name

    def _per_channel(self, option: str, value: Any) -> tuple[float, ...] | None:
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
            raise OptionError(f"std divides, so it cannot hold a zero: {value!r}.")
        return tuple(map(float, numbers))
