"""Random and fixed image transforms, planned without decoding any pixels."""
from stoker.transforms.geometry import RandomCrop

__all__ = ["RandomCrop"]
