"""Decodes image files to arrays, with crop, resize, flip and normalisation in the same pass."""

from stoker.features.image.feature import Image
from stoker.features.image.specs import from_spec
from stoker.features.image.views import Views

__all__ = ["Image", "Views", "from_spec"]
