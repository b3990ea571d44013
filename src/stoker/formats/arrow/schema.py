"""The features of an Arrow schema, refined by Hugging Face's description of them."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from stoker.errors import DataError
from stoker.features.audio import Audio
from stoker.features.base import Feature, Raw
from stoker.features.image import Image
from stoker.features.nested import Sequence, Struct
from stoker.features.text import Json, Text
from stoker.features.values import ClassLabel, Decimal, Objects, Timestamp, Value
from stoker.features.video import Video
from stoker.formats.arrow.chunks import is_bytes, is_list, is_text, numpy_dtype
from stoker.formats.arrow.embedded import FileStruct

types = pa.types
log = logging.getLogger("stoker")


def features_of(schema: Any, declared: Mapping[str, Any] | None = None) -> dict[str, Feature]:
    """`declared` is Hugging Face's JSON for each column; by default, that in the schema."""
    nodes = _declared_in(schema) if declared is None else declared
    return {field.name: feature_of(field.type, nodes.get(field.name)) for field in schema}


def check_names(schema: Any, place: str) -> None:
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise DataError(f"{place} has {count} columns named {name!r}. Give each its own name.")


def _declared_in(schema: Any) -> Mapping[str, Any]:
    text = (schema.metadata or {}).get(b"huggingface")
    try:
        return dict(json.loads(text)["info"].get("features") or {}) if text else {}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        log.warning("The Hugging Face metadata of a table is damaged; its plain types are used.")
        return {}


def feature_of(type: Any, node: Any = None) -> Feature:
    """A `node` that disagrees with the type is ignored."""
    if isinstance(node, list) and len(node) == 1:
        node = {"_type": "List", "feature": node[0]}
    node = node if isinstance(node, dict) else {}
    kind = node["_type"] if isinstance(node.get("_type"), str) else None
    if isinstance(type, pa.BaseExtensionType):
        return _extension(type, node)
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return feature_of(type.value_type, node)
    if kind == "ClassLabel" and types.is_integer(type):
        return ClassLabel(node.get("names") or (), node.get("num_classes"))
    if types.is_timestamp(type):
        return Timestamp(str(numpy_dtype(type)), zone=type.tz)
    if (dtype := numpy_dtype(type)) is not None:
        return Value(dtype.name)
    if types.is_decimal(type):
        return Decimal(type.precision, type.scale)
    if is_text(type):
        return Json() if kind == "Json" else Text()
    if is_bytes(type):
        return Raw()
    if is_list(type):
        item = feature_of(type.field(0).type, node.get("feature"))
        return Sequence(item, type.list_size if types.is_fixed_size_list(type) else None)
    if types.is_struct(type) and type.num_fields:
        return _struct(type, kind, node)
    return Value() if types.is_null(type) else Objects()


def _extension(type: Any, node: dict[str, Any]) -> Feature:
    if isinstance(type, pa.FixedShapeTensorType):
        shape = [type.shape[axis] for axis in type.permutation or range(len(type.shape))]
        if (dtype := numpy_dtype(type.value_type)) is not None:
            return Value(dtype.name, tuple(shape))
    return Json() if type.extension_name == "arrow.json" else feature_of(type.storage_type, node)


def _struct(type: Any, kind: str | None, node: dict[str, Any]) -> Feature:
    parts = {part.name: part.type for part in type}
    if kind == "Sequence" and isinstance(node.get("feature"), dict):
        # An old Sequence of a dict is stored as a dict of lists.
        node = {name: [item] for name, item in node["feature"].items()}
    fields = {name: feature_of(part, node.get(name)) for name, part in parts.items()}
    if fields.keys() != {"bytes", "path"} or fields["bytes"] not in (Raw(), Value()):
        return Struct(fields, records=True)
    media = _media(kind, node) if node.get("decode", True) else None
    return media or FileStruct(fields, records=True)


def _media(kind: str | None, node: dict[str, Any]) -> Feature | None:
    if kind == "Image":
        if (mode := node.get("mode")) not in (None, "RGB", "L", "RGBA"):
            log.warning("Pictures keep their stored channels: the mode %r is not offered.", mode)
            mode = None
        return Image(mode)
    if kind == "Audio":
        mono = node.get("num_channels") == 1 or node.get("mono") is True  # The older spelling.
        return Audio(node.get("sampling_rate"), mono)
    return Video() if kind == "Video" else None
