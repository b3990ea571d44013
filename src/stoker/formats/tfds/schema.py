"""Reads `features.json`, which TFDS has written in three forms.

The oldest form has a class in "type" and its arguments in "content". The second adds "proto_cls",
and its content is protobuf JSON, possibly inside a string. The third has "pythonClassName", and
puts the content under a key that names its kind, or the oldest form as a string in "jsonFeature".
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import DataError, FieldError, unknown_message
from stoker.features.audio.stored import Waveform
from stoker.features.base import Feature, Raw
from stoker.features.labels import ClassLabel
from stoker.features.nested import Sequence, Struct
from stoker.features.records.example import as_feature, as_stored
from stoker.features.records.kinds import DeclaredImage, FloatImage, SoundFile
from stoker.features.tensor import Tensor, dtype_name
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.features.video.stored import FrameSequence
from stoker.storage.files import Files

_MAX_DEPTH = 32
_MAX_JSON_BYTES = 64 << 20
# Maps each TFDS class, and each protobuf message that subclasses are saved as, to a feature kind.
_KINDS = {
    "FeaturesDict": "features_dict",
    **dict.fromkeys(("Sequence", "Dataset"), "sequence"),
    **dict.fromkeys(("Tensor", "Scalar", "TensorFeature"), "tensor"),
    **dict.fromkeys(("Text", "TextFeature"), "text"),
    "ClassLabel": "class_label",
    **dict.fromkeys(("Image", "LabeledImage", "ImageFeature"), "image"),
    **dict.fromkeys(("Video", "VideoFeature"), "video"),
    **dict.fromkeys(("Audio", "AudioFeature"), "audio"),
    **dict.fromkeys(("BBoxFeature", "BoundingBoxFeature"), "bounding_box"),
    **dict.fromkeys(
        ("Translation", "TranslationVariableLanguages", "TranslationFeature"), "translation"
    ),
}


def read_json(files: Files, name: str) -> dict[str, Any]:
    number = files.find(name)
    if number is None:
        raise DataError(f"There is no {name} in {files.root}. Open a folder that TFDS prepared.")
    try:
        if files.sizes[number] > _MAX_JSON_BYTES:
            raise ValueError("it exceeds the limit of 64 MiB")
        return dict(json.loads(files.read_bytes(number)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{files.label(number)} cannot be read as JSON: {error}.") from None


def read_features(
    files: Files,
    name: str = "features.json",
    stack_steps: bool = False,
    schema: Mapping[str, Any] | None = None,
) -> dict[str, Feature]:
    """Returns the feature of each field. `schema` overrides some, by name or by "path/name"."""
    overrides = dict(schema or {})
    reader = _Reader(files, files.root + name, stack_steps, overrides, [])
    tree = reader.feature(read_json(files, name), (), 0)
    for path in overrides.keys() - reader.paths:
        raise FieldError(unknown_message("field", path, reader.paths))
    if not isinstance(tree := as_stored(tree), Struct):
        raise DataError(f"{reader.label} does not describe a dict of features.")
    return dict(tree.fields)


@dataclass(frozen=True)
class _Reader:
    """Converts the nodes of a `features.json` to features, and records the paths that it visits."""

    files: Files
    label: str
    stack_steps: bool
    overrides: Mapping[str, Any]
    paths: list[str]

    def feature(self, node: Any, path: tuple[str, ...], depth: int) -> Feature:
        """Returns the feature of the node at `path`, or the override for that path."""
        if path:
            self.paths.append("/".join(path))
            if self.paths[-1] in self.overrides:
                return as_feature(self.overrides[self.paths[-1]])
        try:
            if depth > _MAX_DEPTH:
                raise ValueError(f"it is nested past the limit of {_MAX_DEPTH} levels")
            return self._feature_of_kind(*_parse_node(node), path, depth + 1)
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            RecursionError,
        ) as error:
            if isinstance(error, DataError):
                raise
            problem = f"it lacks {error}" if type(error) is KeyError else str(error).rstrip(".")
            raise DataError(
                f"{self.label}, feature {'/'.join(path)!r}: {problem}. Say how it is stored with "
                "schema={name: feature}."
            ) from None

    def _feature_of_kind(
        self, class_name: str, kind: str, content: dict[str, Any], path: tuple[str, ...], depth: int
    ) -> Feature:
        match kind:
            case "features_dict":
                nodes = sorted(content.get("features", {}).items())
                return Struct(
                    {key: self.feature(child, (*path, key), depth) for key, child in nodes}
                )
            case "sequence":
                inner = self.feature(content["feature"], path, depth)
                if (
                    class_name == "Dataset"
                    and isinstance(inner, Struct)
                    and path
                    and not self.stack_steps
                ):
                    inner = Struct(inner.fields, records=True)
                return Sequence(inner, _size(content.get("length") or None))
            case "tensor":
                return _tensor(content)
            case "text":
                return Value("int64", (None,)) if content.get("use_encoder") else Text()
            case "class_label":
                names = self._class_names(path)
                return ClassLabel(names, int(content.get("num_classes") or len(names)))
            case "image":
                return _image(content, _shape(content), self._class_names(path))
            case "video":
                length, *frame_shape = _shape(content) or (None, None, None, 3)
                return FrameSequence(_image(content, tuple(frame_shape)), length)
            case "audio":
                rate = int(content.get("sample_rate") or 0) or None
                if content.get("lazy_decode"):
                    return SoundFile(dtype_name(content["dtype"]), _shape(content), rate)
                return Waveform(_tensor(content), rate)
            case "bounding_box":
                return Value("float32", (4,))
            case "translation":
                if class_name.endswith("Languages") or content.get(
                    "variable_languages_per_example"
                ):
                    return Sequence(Struct({"language": Text(), "translation": Text()}))
                return Struct(dict.fromkeys(sorted(content["languages"]), Text()))
        raise ValueError(f"the class {class_name} is not part of TFDS")

    def _class_names(self, path: tuple[str, ...]) -> tuple[str, ...]:
        """Reads the class names that TFDS stores for a feature in a `.labels.txt` file."""
        number = self.files.find("-".join(part.replace("/", ".") for part in path) + ".labels.txt")
        text = "" if number is None else self.files.read_bytes(number).decode()
        return tuple(filter(None, map(str.strip, text.split("\n"))))


def _parse_node(node: Mapping[str, Any]) -> tuple[str, str, dict[str, Any]]:
    """Returns the class, the kind and the content (with snake_case keys) of a node in any form."""
    node = _snake_case_keys(node)
    class_name = (node.get("type") or node["python_class_name"]).rpartition(".")[2]
    kind = next((kind for kind in _KINDS.values() if kind in node), "")
    if kind:
        return class_name, kind, _snake_case_keys(node[kind])
    content = node["json_feature"]["json"] if "json_feature" in node else node["content"]
    content = json.loads(content) if isinstance(content, str) else content
    message = (node.get("proto_cls") or "").rpartition(".")[2]
    kind = _KINDS.get(message) or _KINDS.get(class_name, "")
    if kind == "features_dict" and not message:
        content = {"features": content}
    return class_name, kind, _snake_case_keys(content)


def _snake_case_keys(content: Mapping[str, Any]) -> dict[str, Any]:
    return {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in content.items()}


def _size(size: Any) -> int | None:
    """Returns a dimension, or None if it varies, which TFDS writes as null or -1."""
    return None if size is None or int(size) < 0 else int(size)


def _shape(content: Mapping[str, Any]) -> tuple[int | None, ...]:
    shape = content.get("shape") or ()
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _tensor(content: Mapping[str, Any]) -> Feature:
    dtype, shape = dtype_name(content["dtype"]), _shape(content)
    encoding, optional = (content.get("encoding") or "none").lower(), bool(content.get("optional"))
    if encoding != "none" or optional or dtype == "bfloat16" or (dtype == "bytes" and shape):
        return Tensor(dtype, shape, encoding=encoding, optional=optional)  # type: ignore[arg-type]
    return Raw() if dtype == "bytes" else Value(dtype, shape)


def _image(
    content: Mapping[str, Any], shape: tuple[int | None, ...], names: tuple[str, ...] = ()
) -> Feature:
    dtype, shape = dtype_name(content.get("dtype") or "uint8"), shape or (None, None, 3)
    if len(shape) != 3:
        raise ValueError(f"an image of shape {shape} is an animation, which is not supported")
    if dtype == "float32":
        return FloatImage(shape)
    modes: dict[Any, Any] = {1: "L", 3: "RGB", 4: "RGBA"}
    # TensorFlow ignores EXIF orientation, and the boxes and masks match the unrotated pixels.
    return DeclaredImage(modes.get(shape[2]), dtype=dtype, orient=False, shape=shape, names=names)
