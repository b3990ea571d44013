"""The classes and functions for writing your own formats and features.

A format is a `Source` subclass that reads rows as encoded columns, and `register_format` makes it
available to `stoker.open`. A feature is a `Feature` subclass that decodes such a column.
"""

from stoker.columns import Blobs, Ragged, with_nulls
from stoker.features.base import Context, Feature
from stoker.formats.base import Reading, RecordSource, Source
from stoker.formats.registry import register_format
from stoker.order.lanes import Blocks
from stoker.storage.files import Extents, Files

__all__ = [
    "Blobs",
    "Blocks",
    "Context",
    "Extents",
    "Feature",
    "Files",
    "Ragged",
    "Reading",
    "RecordSource",
    "Source",
    "register_format",
    "with_nulls",
]
