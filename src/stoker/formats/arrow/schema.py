"""Maps an Arrow schema to features, using Hugging Face's metadata where there is any."""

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
    extension_of,
    number_dtype,
    tensor_type,
    with_storage_types,
)

types = pa.types
log = logging.getLogger("stoker")


def features_of(schema: Any, declared: Mapping[str, Any] | None = None) -> dict[str, Feature]:
    """Returns the feature of each column.

    `declared` is Hugging Face's JSON description of each column. By default it comes from the
    schema's metadata.
    """
    specs = _declared_in(schema) if declared is None else declared
    return {
        field.name: _of_field(field, specs.get(field.name)) for field in with_storage_types(schema)
    }


def check_names(schema: Any, label: str) -> None:
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise DataError(f"{label} has {count} columns named {name!r}. Give each its own name.")


def _declared_in(schema: Any) -> Mapping[str, Any]:
    text = (schema.metadata or {}).get(b"huggingface")
    try:
        return dict(json.loads(text)["info"].get("features") or {}) if text else {}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        log.warning("The Hugging Face metadata of a table is damaged; its plain types are used.")
        return {}


def feature_of(type: Any, spec: Any = None) -> Feature:
    """Returns the feature for a type. A Hugging Face `spec` that contradicts it is ignored."""
    if "extension<" not in str(type):
        return _of_type(type, spec)
    return features_of(pa.schema({"": type}), {"": spec})[""]


def _of_field(field: Any, spec: Any = None) -> Feature:
    """Returns the feature for a field of a schema from `with_storage_types`."""
    if (dtype := number_dtype(field)) is not None:
        return Value(dtype.name)
    if (tensor := tensor_type(field)) is not None:
        return _tensor(field.type, tensor)
    if extension_of(field)[0] == "arrow.json":
        spec = {**(spec if isinstance(spec, dict) else {}), "_type": "Json"}
    return _of_type(field.type, spec)


def _of_type(type: Any, spec: Any) -> Feature:
    if isinstance(spec, list) and len(spec) == 1:
        spec = {"_type": "List", "feature": spec[0]}
    spec = spec if isinstance(spec, dict) else {}
    kind = spec["_type"] if isinstance(spec.get("_type"), str) else None
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return _of_type(type.value_type, spec)
    if kind == "ClassLabel" and types.is_integer(type):
        return ClassLabel(spec.get("names") or (), spec.get("num_classes"))
    if types.is_timestamp(type):
        return Timestamp(str(numpy_dtype(type)), zone=type.tz)
    if (dtype := numpy_dtype(type)) is not None:
        return Value(dtype.name)
    if types.is_decimal(type):
        return Decimal(type.precision, type.scale)
    if is_text(type):
        return Json() if kind == "Json" and spec.get("decode", True) else Text()
    if is_bytes(type):
        return Raw()
    if is_list(type):
        item = _of_field(type.field(0), spec.get("feature"))
        return Sequence(item, type.list_size if types.is_fixed_size_list(type) else None)
    if types.is_struct(type) and type.num_fields:
        return _struct(type, kind, spec)
    return Value() if types.is_null(type) else Objects()


def _tensor(type: Any, tensor: TensorType) -> Feature:
    if tensor.shape is None:
        return Array(_of_field(type["data"].type.field(0)), None, tensor.permutation)
    # Fixed-shape tensors are permuted as they are read, so this is the logical shape.
    shape = tuple(tensor.shape[axis] for axis in tensor.permutation or range(len(tensor.shape)))
    item = _of_field(type.field(0))
    return replace(item, shape=shape) if isinstance(item, Value) and shape else Array(item, shape)


def _struct(type: Any, kind: str | None, spec: dict[str, Any]) -> Feature:
    if kind == "Sequence" and isinstance(spec.get("feature"), dict):
        # In older datasets, a Sequence of a dict is stored as a dict of lists.
        spec = {name: [item] for name, item in spec["feature"].items()}
    fields = {part.name: _of_field(part, spec.get(part.name)) for part in type}
    if fields.keys() != {"bytes", "path"} or fields["bytes"] not in (Raw(), Value()):
        return Struct(fields, records=True)
    media = _media(kind, spec) if spec.get("decode", True) else None
    return media or FileStruct(fields, records=True)


def _media(kind: str | None, spec: dict[str, Any]) -> Feature | None:
    """Returns the feature for a declared image, audio or video column, and None for any other."""
    stream = spec.get("stream_index")
    channels = 1 if spec.get("mono") is True else spec.get("num_channels")  # `mono` is older.
    try:
        if kind == "Image":
            check_choice("mode", mode := spec.get("mode"), [None, "RGB", "L", "RGBA"])
            return Image(mode)
        if kind == "Audio":
            rate, mono = spec.get("sampling_rate"), channels == 1
            return Audio(rate, mono, channels=None if mono else channels, stream=stream)
        return Video(stream=stream) if kind == "Video" else None
    except OptionError as error:
        return _Unsupported(str(kind), str(error))


@dataclass(frozen=True)
class _Unsupported(Feature):
    """A column that Stoker cannot decode as declared. Only reading this column is an error."""

    kind_name: str
    reason: str

    reads_files = True

    def decode(self, column: Column, context: Context) -> Column:
        raise OptionError(
            f"The table declares a column of {self.kind_name} in a way that Stoker does not "
            f"support: {self.reason} Pass stoker.{self.kind_name}() or a function to decode for "
            "that column, or leave it out."
        )
