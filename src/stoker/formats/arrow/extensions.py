"""Arrow's extension types, read alike whether or not the library that defines one is imported.

pyarrow gives a known extension as a type, and any other as its storage type with two entries in
the field's metadata. `described` brings every one into the second form.
"""

from __future__ import annotations

import json
import pickletools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.columns import ML_DTYPES, as_dtype
from stoker.errors import DataError

# The second prefix is as long as the first, and pyarrow gives it no meaning.
_ARROW, _DESCRIBED = b"ARROW:extension:", b"STOKER:type-mark"
FIXED_TENSOR, VARIABLE_TENSOR = "arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"
NUMPY = "stoker.numpy"  # Numbers that Arrow has no type for, in tables in memory.
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARIABLE = "ray.data.arrow_variable_shaped_tensor"
_PICKLE_FRAMING = {"PROTO", "FRAME", "MARK", "MEMOIZE", "BINPUT", "STOP", "EMPTY_LIST", "APPENDS"}


class TensorType(NamedTuple):
    """`shape` is the stored one, or None if each row has its own; `permutation` orders its axes."""

    shape: tuple[int, ...] | None
    permutation: tuple[int, ...] = ()


def described(schema: Any) -> Any:
    """The schema with each extension type, at any depth, as its storage type and a mark."""
    text = schema.remove_metadata().serialize().to_pybytes()
    if _ARROW not in text:
        return schema
    plain = pa.ipc.read_schema(pa.py_buffer(text.replace(_ARROW, _DESCRIBED)))
    return plain.with_metadata(schema.metadata or {})


def has_marks(schema: Any) -> bool:
    text = schema.remove_metadata().serialize().to_pybytes()
    return _ARROW in text or _DESCRIBED in text


def marked(field: Any, name: str, details: str = "") -> Any:
    return field.with_metadata({_DESCRIBED + b"name": name, _DESCRIBED + b"metadata": details})


def mark_of(field: Any) -> tuple[str, bytes]:
    """The name of a field's extension, which may be empty, and its metadata."""
    if metadata := field.metadata:
        for prefix in (_DESCRIBED, _ARROW):
            if name := metadata.get(prefix + b"name"):
                return name.decode(errors="replace"), metadata.get(prefix + b"metadata", b"")
    return getattr(field.type, "extension_name", ""), b""


def number_dtype(field: Any) -> np.dtype[Any] | None:
    """The dtype of numbers that an extension stores as bytes or as other numbers."""
    name, details = mark_of(field)
    if not name:
        return None
    type = getattr(field.type, "storage_type", field.type)
    if name == "arrow.bool8" and type == pa.int8():
        return np.dtype(bool)
    wanted = {"lance.bfloat16": "bfloat16", NUMPY: details.decode(errors="replace")}.get(name, "")
    if wanted.startswith((*ML_DTYPES, "complex")):
        dtype = as_dtype(wanted)
        return dtype if type == pa.binary(dtype.itemsize) else None
    return None


def tensor_type(field: Any) -> TensorType | None:
    """What a field of a `described` schema states about its tensors, if it holds any."""
    name, details = mark_of(field)
    if name not in (FIXED_TENSOR, VARIABLE_TENSOR, *_RAY_FIXED, _RAY_VARIABLE):
        return None
    try:
        if name in _RAY_FIXED:
            about = {"shape": _ray_shape(details)}
        else:
            about = json.loads(details or "{}") if name != _RAY_VARIABLE else {}
        order = tuple(about.get("permutation") or ())
        order = () if order == tuple(range(len(order))) else order
        if name in (VARIABLE_TENSOR, _RAY_VARIABLE):
            shape, lists = None, [field.type[part].type for part in ("data", "shape")]
        else:
            shape, lists = tuple(about["shape"]), [field.type]
        sizes = all(type(size) is int and size >= 0 for size in shape or ())
        stored = all(hasattr(one, "value_field") for one in lists)
        if sizes and stored and sorted(order) == [*range(len(order))]:
            return TensorType(shape, order)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass  # Whatever the file holds in place of the metadata, it states no shape.
    raise DataError(
        f"The column {field.name!r} is marked as {name}, but its shape cannot be read from "
        f"{details[:60]!r}. Write the file again."
    )


def _ray_shape(details: bytes) -> Any:
    """Some releases of Ray pickle the tuple. Its numbers are read without running the pickle."""
    if not details.startswith(b"\x80"):
        return json.loads(details)
    steps = [(code.name, value) for code, value, _ in pickletools.genops(details)]
    if not all("INT" in name or "TUPLE" in name or name in _PICKLE_FRAMING for name, _ in steps):
        raise ValueError("the pickle holds more than numbers")
    return [value for name, value in steps if "INT" in name]


def meanings(field: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What extensions add to the stored values of a `described` field, by their place in it."""
    json_text = "JSON" if mark_of(field)[0] == "arrow.json" else None
    for meaning in (tensor_type(field), number_dtype(field), json_text):
        if meaning is not None:
            yield path, meaning
    for number in range(field.type.num_fields):
        part = field.type.field(number)
        yield from meanings(part, f"{path}.{part.name if pa.types.is_struct(field.type) else ''}")
