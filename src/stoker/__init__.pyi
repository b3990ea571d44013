# lazy_loader also reads this file at run time, and requires relative imports.
from . import augment
from .dataset.dataset import Dataset
from .dataset.features import Features
from .dataset.opening import open
from .dataset.ops.blend.build import blend, phases
from .errors import DataError, StateError, StokerError, StorageError
from .features.audio import Audio, LogMel
from .features.base import Raw
from .features.custom import Decoder
from .features.follow import Boxes, Keypoints, Mask
from .features.image import Image, Views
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
from .transforms import AspectSizes, FixedCrop, NativeSize, RandomCrop, ScaleJitter

__all__ = [
    "AspectSizes",
    "Audio",
    "Batch",
    "Boxes",
    "Budget",
    "ClassLabel",
    "DataError",
    "Dataset",
    "Decoder",
    "Features",
    "FixedCrop",
    "Image",
    "Keypoints",
    "Loader",
    "LogMel",
    "Mask",
    "NativeSize",
    "RandomCrop",
    "Raw",
    "ScaleJitter",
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
    "Views",
    "augment",
    "blend",
    "open",
    "phases",
]
