"""The features of an Arrow schema, refined by Hugging Face's description of them."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from stoker.columns import Column
from stoker.errors import DataError, OptionError, check_choice
from stoker.features.arrays import Array
from stoker.features.audio import Audio
from stoker.features.base import Context, Feature, Raw
from stoker.features.image import Image
from stoker.features.labels import ClassLabel
from stoker.features.nested import Sequence, Struct
from stoker.features.text import Json, Text
from stoker.features.values import Decimal, Objects, Timestamp, Value
from stoker.features.video import Video
from stoker.formats.arrow.chunks import is_bytes, is_list, is_text, numpy_dtype
from stoker.formats.arrow.embedded import FileStruct
from stoker.formats.arrow.extensions import (
    TensorType,
    described,
    mark_of,
    number_dtype,
    tensor_type,
)

types = pa.types
log = logging.getLogger("stoker")


def features_of(schema: Any, declared: Mapping[str, Any] | None = None) -> dict[str, Feature]:
    """`declared` is Hugging Face's JSON for each column; by default, that in the schema."""
    nodes = _declared_in(schema) if declared is None else declared
    return {field.name: _of_field(field, nodes.get(field.name)) for field in described(schema)}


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
    if "extension<" not in str(type):
        return _of_type(type, node)
    return features_of(pa.schema({"": type}), {"": node})[""]


def _of_field(field: Any, node: Any = None) -> Feature:
    """The feature of a field of a `described` schema."""
    if (dtype := number_dtype(field)) is not None:
        return Value(dtype.name)
    if (tensor := tensor_type(field)) is not None:
        return _tensor(field.type, tensor)
    if mark_of(field)[0] == "arrow.json":
        node = {**(node if isinstance(node, dict) else {}), "_type": "Json"}
    return _of_type(field.type, node)


def _of_type(type: Any, node: Any) -> Feature:
    if isinstance(node, list) and len(node) == 1:
        node = {"_type": "List", "feature": node[0]}
    node = node if isinstance(node, dict) else {}
    kind = node["_type"] if isinstance(node.get("_type"), str) else None
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return _of_type(type.value_type, node)
    if kind == "ClassLabel" and types.is_integer(type):
        return ClassLabel(node.get("names") or (), node.get("num_classes"))
    if types.is_timestamp(type):
        return Timestamp(str(numpy_dtype(type)), zone=type.tz)
    if (dtype := numpy_dtype(type)) is not None:
        return Value(dtype.name)
    if types.is_decimal(type):
        return Decimal(type.precision, type.scale)
    if is_text(type):
        return Json() if kind == "Json" and node.get("decode", True) else Text()
    if is_bytes(type):
        return Raw()
    if is_list(type):
        item = _of_field(type.field(0), node.get("feature"))
        return Sequence(item, type.list_size if types.is_fixed_size_list(type) else None)
    if types.is_struct(type) and type.num_fields:
        return _struct(type, kind, node)
    return Value() if types.is_null(type) else Objects()


def _tensor(type: Any, tensor: TensorType) -> Feature:
    if tensor.shape is None:
        return Array(_of_field(type["data"].type.field(0)), None, tensor.permutation)
    # The values of a fixed shape are put in their logical order as they are read.
    shape = tuple(tensor.shape[axis] for axis in tensor.permutation or range(len(tensor.shape)))
    item = _of_field(type.field(0))
    return replace(item, shape=shape) if isinstance(item, Value) and shape else Array(item, shape)


def _struct(type: Any, kind: str | None, node: dict[str, Any]) -> Feature:
    if kind == "Sequence" and isinstance(node.get("feature"), dict):
        # An old Sequence of a dict is stored as a dict of lists.
        node = {name: [item] for name, item in node["feature"].items()}
    fields = {part.name: _of_field(part, node.get(part.name)) for part in type}
    if fields.keys() != {"bytes", "path"} or fields["bytes"] not in (Raw(), Value()):
        return Struct(fields, records=True)
    media = _media(kind, node) if node.get("decode", True) else None
    return media or FileStruct(fields, records=True)


def _media(kind: str | None, node: dict[str, Any]) -> Feature | None:
    stream = node.get("stream_index")
    channels = 1 if node.get("mono") is True else node.get("num_channels")  # `mono` is older.
    try:
        if kind == "Image":
            check_choice("mode", mode := node.get("mode"), [None, "RGB", "L", "RGBA"])
            return Image(mode)
        if kind == "Audio":
            rate, mono = node.get("sampling_rate"), channels == 1
            return Audio(rate, mono, channels=None if mono else channels, stream=stream)
        return Video(stream=stream) if kind == "Video" else None
    except OptionError as error:
        return _Unsupported(str(kind), str(error))


@dataclass(frozen=True)
class _Unsupported(Feature):
    """A column that Stoker cannot decode as it is declared. The others can still be read."""

    kind_name: str
    reason: str

    def decode(self, column: Column, context: Context) -> Column:
        raise OptionError(
            f"The table declares a column of {self.kind_name} in a way that Stoker does not "
            f"offer: {self.reason} Pass stoker.{self.kind_name}() or a function to decode for "
            "that column, or leave it out."
        )
