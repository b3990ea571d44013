"""Operations for the `augment` option of `stoker.Image`, `stoker.Video` and `stoker.Audio`.

`Speed`, `Gain` and `SpecAugment` are for audio. The others are for pictures, and run in order,
after the crop, resize and flip and before normalisation, in the native call that decodes the
picture. In a `Loader`, all draws depend only on the seed, the epoch and the sample's position.

Example:
    >>> from stoker import augment
    >>> image = stoker.Image(size=64, augment=[augment.RandAugment(), augment.Erase(p=0.25)])
    >>> stoker.open("photos").decode(image=image)[:4]["image"].shape
    (4, 64, 64, 3)
"""

from stoker.transforms.augment.choices import Function, OneOf
from stoker.transforms.augment.colours import ColorJitter, Erase, GaussianBlur, Grayscale, Solarize
from stoker.transforms.augment.sound import Gain, SpecAugment, Speed
from stoker.transforms.augment.warps import Affine, RandAugment, TrivialAugment

__all__ = [
    "Affine",
    "ColorJitter",
    "Erase",
    "Function",
    "Gain",
    "GaussianBlur",
    "Grayscale",
    "OneOf",
    "RandAugment",
    "Solarize",
    "SpecAugment",
    "Speed",
    "TrivialAugment",
]
