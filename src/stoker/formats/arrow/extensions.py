"""Reads Arrow extension types the same way whether or not their library has been imported.

pyarrow represents a registered extension as a type of its own. It represents any other as the
storage type, with the extension's name and parameters in the field's metadata. `with_storage_types`
converts every extension to the second form, which the other functions expect.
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

# Prefixes of metadata keys. pyarrow ignores Stoker's prefix. The two have the same length, so one
# can replace the other in a serialized schema.
_ARROW_PREFIX, _STOKER_PREFIX = b"ARROW:extension:", b"STOKER:type-mark"
FIXED_TENSOR, VARIABLE_TENSOR = "arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"
NUMPY = "stoker.numpy"  # Marks dtypes that Arrow lacks, in tables in memory.
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARIABLE = "ray.data.arrow_variable_shaped_tensor"
_PICKLE_FRAMING = {"PROTO", "FRAME", "MARK", "MEMOIZE", "BINPUT", "STOP", "EMPTY_LIST", "APPENDS"}


class TensorType(NamedTuple):
    """The shape of a tensor column.

    `shape` is the stored shape, or None if each row has its own. `permutation` gives the logical
    order of the stored axes.
    """

    shape: tuple[int, ...] | None
    permutation: tuple[int, ...] = ()


def with_storage_types(schema: Any) -> Any:
    """Replaces each extension type, at any depth, with its storage type and field metadata."""
    serialized = schema.remove_metadata().serialize().to_pybytes()
    if _ARROW_PREFIX not in serialized:
        return schema
    plain = pa.ipc.read_schema(pa.py_buffer(serialized.replace(_ARROW_PREFIX, _STOKER_PREFIX)))
    return plain.with_metadata(schema.metadata or {})


def has_extensions(schema: Any) -> bool:
    serialized = schema.remove_metadata().serialize().to_pybytes()
    return _ARROW_PREFIX in serialized or _STOKER_PREFIX in serialized


def with_extension(field: Any, name: str, parameters: str = "") -> Any:
    return field.with_metadata(
        {_STOKER_PREFIX + b"name": name, _STOKER_PREFIX + b"metadata": parameters}
    )


def extension_of(field: Any) -> tuple[str, bytes]:
    """Returns the name and parameters of a field's extension. The name is empty if it has none."""
    if metadata := field.metadata:
        for prefix in (_STOKER_PREFIX, _ARROW_PREFIX):
            if name := metadata.get(prefix + b"name"):
                return name.decode(errors="replace"), metadata.get(prefix + b"metadata", b"")
    return getattr(field.type, "extension_name", ""), b""


def number_dtype(field: Any) -> np.dtype[Any] | None:
    """Returns the dtype of an extension that stores numbers as bytes or as other numbers."""
    name, parameters = extension_of(field)
    if not name:
        return None
    type = getattr(field.type, "storage_type", field.type)
    if name == "arrow.bool8" and type == pa.int8():
        return np.dtype(bool)
    dtype_name = {"lance.bfloat16": "bfloat16", NUMPY: parameters.decode(errors="replace")}.get(
        name, ""
    )
    if dtype_name.startswith((*ML_DTYPES, "complex")):
        dtype = as_dtype(dtype_name)
        return dtype if type == pa.binary(dtype.itemsize) else None
    return None


def tensor_type(field: Any) -> TensorType | None:
    """Returns the tensor type of a field, or None if the field does not hold tensors."""
    name, parameters = extension_of(field)
    if name not in (FIXED_TENSOR, VARIABLE_TENSOR, *_RAY_FIXED, _RAY_VARIABLE):
        return None
    try:
        if name in _RAY_FIXED:
            spec = {"shape": _ray_shape(parameters)}
        else:
            spec = json.loads(parameters or "{}") if name != _RAY_VARIABLE else {}
        permutation = tuple(spec.get("permutation") or ())
        permutation = () if permutation == tuple(range(len(permutation))) else permutation
        if name in (VARIABLE_TENSOR, _RAY_VARIABLE):
            shape, list_types = None, [field.type[part].type for part in ("data", "shape")]
        else:
            shape, list_types = tuple(spec["shape"]), [field.type]
        valid_sizes = all(type(size) is int and size >= 0 for size in shape or ())
        stored_as_lists = all(hasattr(list_type, "value_field") for list_type in list_types)
        if valid_sizes and stored_as_lists and sorted(permutation) == [*range(len(permutation))]:
            return TensorType(shape, permutation)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass  # Malformed metadata of any kind gets the error below.
    raise DataError(
        f"The column {field.name!r} has the type {name}, but its shape cannot be read from "
        f"{parameters[:60]!r}. Write the file again."
    )


def _ray_shape(parameters: bytes) -> Any:
    """Parses Ray's tensor shape. Some releases pickle it; the pickle is scanned, never run."""
    if not parameters.startswith(b"\x80"):  # A pickle starts with this byte, the PROTO opcode.
        return json.loads(parameters)
    opcodes = [(code.name, value) for code, value, _ in pickletools.genops(parameters)]
    if not all("INT" in name or "TUPLE" in name or name in _PICKLE_FRAMING for name, _ in opcodes):
        raise ValueError("the pickle holds more than numbers")
    return [value for name, value in opcodes if "INT" in name]


def extensions_in(field: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and the meaning of each extension in a field, at any depth.

    A meaning is a `TensorType`, a dtype or "JSON".
    """
    json_text = "JSON" if extension_of(field)[0] == "arrow.json" else None
    for meaning in (tensor_type(field), number_dtype(field), json_text):
        if meaning is not None:
            yield path, meaning
    for number in range(field.type.num_fields):
        part = field.type.field(number)
        yield from extensions_in(
            part, f"{path}.{part.name if pa.types.is_struct(field.type) else ''}"
        )
