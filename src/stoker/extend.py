"""What a format or a feature of your own is made of."""

from stoker.columns import Blobs, Ragged, with_nulls
from stoker.features.base import Context, Feature
from stoker.formats.base import Reading, Source
from stoker.formats.registry import register_format
from stoker.storage.files import Files

__all__ = [
    "Blobs",
    "Context",
    "Feature",
    "Files",
    "Ragged",
    "Reading",
    "Source",
    "register_format",
    "with_nulls",
]
