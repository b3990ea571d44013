"""Random and fixed image transforms, planned without decoding any pixels."""

from stoker.transforms.crops import FixedCrop, RandomCrop, ScaleJitter
from stoker.transforms.sizes import AspectSizes, NativeSize

__all__ = ["AspectSizes", "FixedCrop", "NativeSize", "RandomCrop", "ScaleJitter"]
