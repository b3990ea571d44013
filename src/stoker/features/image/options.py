"""The options that `stoker.Image` passes to its CPU and GPU decoders."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from stoker.columns import Ints
from stoker.errors import check_choice
from stoker.features.image.pixels import Output
from stoker.order.keys import Keys
from stoker.transforms.augment import Policy, Steps
from stoker.transforms.geometry import Geometry
from stoker.transforms.plan import Plan

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, None: 0}


def check_dtype(dtype: Any, choices: tuple[str, ...]) -> str:
    """Returns the name of any library's dtype, which must be one of the choices."""
    # NumPy's and JAX's types have a name; torch's print as "torch.float32".
    name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    check_choice("dtype", name, choices)
    return name


@dataclass(frozen=True)
class DecodeOptions:
    """The validated options of a `stoker.Image`.

    The native decoder reads `orient`, `dct_scaling` and `channels` by name.
    """

    geometry: Geometry
    max_pixels: int
    mode: str | None = "RGB"
    dtype: Any = "uint8"
    mean: Any = None
    std: Any = None
    orient: bool = True
    dct_scaling: bool = True
    pillow_only: bool = False
    # Whether a file with more than 8 bits per channel is an error.
    requires_8_bits: bool = False
    policy: Policy = field(default_factory=lambda: Policy.of(()))

    @property
    def channels(self) -> int:
        """The number of channels, or 0 if each file keeps its own."""
        return CHANNELS[self.mode]

    def draw(self, sizes: Ints, keys: Keys) -> tuple[Plan, Steps | None]:
        """Returns the geometry and the steps for upright images of these (height, width)."""
        plan = self.geometry.plan(sizes, keys)
        return plan, self.policy.draw(keys, plan.sizes) if self.policy else None

    def geometry_only(self) -> DecodeOptions:
        """Returns the options that give the uint8 pictures on which augmentation starts."""
        return replace(self, dtype="uint8", mean=None, std=None, policy=Policy.of(()))

    def output(self, channels_first: bool, stored: Any = "uint8") -> Output:
        """Returns the output format for an image whose file holds the dtype `stored`."""
        return Output.of(self.dtype or str(stored), channels_first, self.mean, self.std)
