# lazy_loader also reads this file at run time, and requires relative imports.
from .dataset.dataset import Dataset
from .dataset.features import Features
from .dataset.opening import open
from .dataset.ops.blend.build import blend, phases
from .errors import DataError, StateError, StokerError, StorageError
from .features.audio import Audio
from .features.base import Raw
from .features.custom import Decoder
from .features.image import Image, RandomCrop
from .features.labels import ClassLabel
from .features.nested import Sequence, Struct
from .features.sparse import Sparse
from .features.tensor import Tensor
from .features.text import Text
from .features.values import Value
from .features.video import Video
from .loader.batch import Batch
from .loader.budget import Budget
from .loader.loader import Loader

__all__ = [
    "Audio",
    "Batch",
    "Budget",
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
    "phases",
]
