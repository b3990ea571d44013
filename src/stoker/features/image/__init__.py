"""Pictures: from image files to arrays, with crop, resize, flip and normalisation fused in."""

from stoker.features.image.feature import Image
from stoker.features.image.specs import from_spec
from stoker.transforms.geometry import RandomCrop

__all__ = ["Image", "RandomCrop", "from_spec"]
