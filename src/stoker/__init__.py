"""Fast, exactly resumable data loading for machine-learning training.

The names listed here, `stoker.extend` and `stoker.compat` are the public API. Every other module
is private and may change.
"""

from stoker.compat import hooks as _hooks
from stoker.dataset.blending import blend
from stoker.dataset.dataset import Dataset
from stoker.dataset.features import Features
from stoker.dataset.opening import open
from stoker.errors import DataError, StateError, StokerError, StorageError
from stoker.features.audio import Audio
from stoker.features.base import Raw
from stoker.features.custom import Decoder
from stoker.features.image import Image, RandomCrop
from stoker.features.nested import Sequence, Struct
from stoker.features.sparse import Sparse
from stoker.features.tensor import Tensor
from stoker.features.text import Text
from stoker.features.values import ClassLabel, Value
from stoker.features.video import Video
from stoker.loader.batch import Batch
from stoker.loader.loader import Loader

__all__ = [
    "Audio",
    "Batch",
    "ClassLabel",
    "DataError",
    "Dataset",
    "Decoder",
    "Features",
    "Image",
    "Loader",
    "RandomCrop",
    "Raw",
    "Sequence",
    "Sparse",
    "StateError",
    "StokerError",
    "StorageError",
    "Struct",
    "Tensor",
    "Text",
    "Value",
    "Video",
    "blend",
    "open",
]

_hooks.install()
