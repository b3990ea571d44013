"""Decodes image files to arrays, with crop, resize, flip and normalisation in the same pass."""

from stoker.features.image.feature import Image
from stoker.features.image.specs import from_spec
from stoker.transforms.geometry import RandomCrop

__all__ = ["Image", "RandomCrop", "from_spec"]
