"""Maps file extensions to their default features."""

from dataclasses import dataclass, field

from stoker.features.audio import Audio
from stoker.features.base import Feature, Raw
from stoker.features.image import Image, from_spec
from stoker.features.serialized import Gzipped, Serialized
from stoker.features.text import Integer, Json, Text
from stoker.features.video import Video

IMAGE = (
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp"),
    *("tif", "tiff", "ppm", "pgm", "pbm", "pnm", "jp2", "j2k", "tga", "qoi"),
)
AUDIO = (
    *("wav", "wave", "w64", "flac", "mp3", "mp2", "ogg", "oga", "opus", "m4a", "m4b", "aac", "mka"),
    *("aif", "aiff", "aifc", "sph", "wma", "caf", "au", "snd", "amr", "wv", "ac3", "eac3", "weba"),
)
VIDEO = (
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "vob", "m2ts", "mts"),
    *("flv", "f4v", "wmv", "asf", "3gp", "3g2", "ogv", "ivf", "y4m"),
)

_SAFE_FEATURES: dict[str, Feature] = {
    **dict.fromkeys(AUDIO, Audio()),
    **dict.fromkeys(VIDEO, Video()),
    **dict.fromkeys(("txt", "text", "transcript"), Text()),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), Integer()),
    **dict.fromkeys(("json", "jsn"), Json()),
    **dict.fromkeys(("mp", "msg"), Serialized("msgpack")),
    **dict.fromkeys(("ten", "tb"), Serialized("tenbin")),
    **{name: Serialized(name) for name in ("npy", "npz", "cbor")},
}
_PICKLE_FEATURES: dict[str, Feature] = {
    **dict.fromkeys(("pkl", "pickle", "pyd"), Serialized("pickle")),
    "pth": Serialized("torch"),
}


@dataclass(frozen=True)
class Decoders:
    """Chooses the default feature of a WebDataset field from the last extension in its name."""

    image: Feature = field(default_factory=Image)
    allow_pickle: bool = False

    def feature(self, name: str) -> Feature:
        stem, _, extension = name.lower().rpartition(".")
        if extension == "gz":
            return Gzipped(self.feature(stem))
        if extension in IMAGE:
            return self.image
        if extension in _PICKLE_FEATURES and self.allow_pickle:
            return _PICKLE_FEATURES[extension]
        return _SAFE_FEATURES.get(extension, Raw())


def image_feature(image_decode: str | None) -> Feature:
    """Returns the default image feature, or the one for a WebDataset image spec."""
    return Image() if image_decode is None else from_spec(image_decode)
