"""Finds a common schema for files that store the same columns in different ways."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from stoker.errors import DataError
from stoker.formats.arrow.chunks import is_bytes, is_list, is_text, without_views
from stoker.formats.arrow.extensions import (
    VARIABLE_TENSOR,
    TensorType,
    extensions_in,
    tensor_type,
    with_extension,
    with_storage_types,
)

types = pa.types


def unify_schemas(schema: Any, other: Any, label: str) -> Any:
    """Returns a schema that holds the values of both. `label` names the file of `other`."""
    if schema.remove_metadata().equals(other.remove_metadata(), check_metadata=True):
        return schema
    fields = {field.name: field for field in schema}
    earlier_fields = dict(zip(schema.names, with_storage_types(schema), strict=True))
    for field, storage_field in zip(other, with_storage_types(other), strict=True):
        common_field = fields.setdefault(field.name, field)
        try:
            if types.is_null(common_field.type):
                fields[field.name] = field
            elif field.name in earlier_fields and not types.is_null(field.type):
                same_type = common_field.type == field.type
                fields[field.name] = (
                    _unify_field(earlier_fields[field.name], storage_field, same_type)
                    or common_field
                )
        except (_ConflictError, pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DataError(
                f"{label} does not match the files before it in the column {field.name!r}: "
                f"{error}. Open such files apart."
            ) from None
    return pa.schema(fields.values(), schema.metadata)


class _ConflictError(Exception):
    """Two columns have no common type."""


def _unify_field(field: Any, other: Any, same_type: bool) -> Any:
    """Returns the common field for two fields, or None if the first needs no change."""
    extensions, other_extensions = dict(extensions_in(field)), dict(extensions_in(other))
    tensors = extensions.get(""), other_extensions.get("")
    are_unpermuted_tensors = all(
        isinstance(each, TensorType) and not each.permutation for each in tensors
    )
    if (
        are_unpermuted_tensors
        and tensors[0] != tensors[1]
        and len(extensions) == len(other_extensions) == 1
    ):
        # Ray Data declares a fixed shape in any file whose tensors happen to have the same shape.
        items = [
            (each.type["data"].type if types.is_struct(each.type) else each.type).field(0)
            for each in (field, other)
        ]
        parts = {"data": pa.large_list(_common_field(*items)), "shape": pa.list_(pa.int64())}
        return with_extension(pa.field(field.name, pa.struct(parts)), VARIABLE_TENSOR)
    if repr(sorted(extensions.items())) != repr(sorted(other_extensions.items())):
        raise _ConflictError(
            f"it holds {_describe(other_extensions)}, and they hold {_describe(extensions)}"
        )
    if not same_type and any(getattr(each, "permutation", ()) for each in extensions.values()):
        raise _ConflictError("their permuted tensors differ in type")
    return None if same_type else _common_field(field, other)


def _describe(extensions: dict[str, Any]) -> str:
    parts = [
        f"tensors of shape {meaning.shape or 'any'}"
        if isinstance(meaning, TensorType)
        else str(meaning)
        for meaning in extensions.values()
    ]
    return " and ".join(parts) or "plain values"


def _common_field(field: Any, other: Any) -> Any:
    if types.is_null(field.type):
        return other.with_nullable(True)
    return field.with_type(_common_type(field.type, other.type)).with_nullable(True)


def _common_type(type: Any, other: Any) -> Any:
    if type == other or types.is_null(other):
        return type
    both = type, other = _values_type(type), _values_type(other)
    if all(map(is_text, both)):
        return pa.large_string()
    if all(is_text(each) or is_bytes(each) for each in both):
        return type if type == other else pa.large_binary()
    if all(map(is_list, both)):
        item = _common_field(type.field(0), other.field(0))
        size, other_size = (getattr(each, "list_size", None) for each in both)
        return pa.large_list(item) if size is None or size != other_size else pa.list_(item, size)
    if all(map(types.is_struct, both)):
        parts = {part.name: part.with_nullable(True) for part in type}
        for part in other:
            parts[part.name] = _common_field(parts.get(part.name, part), part)
        return pa.struct(parts.values())
    if all(types.is_timestamp(each) and each.tz for each in both) and type.tz != other.tz:
        both = pa.timestamp(type.unit, "UTC"), pa.timestamp(other.unit, "UTC")
    if any(map(types.is_decimal, both)) and any(map(types.is_floating, both)):
        raise _ConflictError(f"no type holds both {other} and {type} exactly")
    # pyarrow unifies only schemas, so each type is put in a schema of one field.
    schemas = [pa.schema({"of that name": each}) for each in both]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        raise _ConflictError(f"it has {other} where they have {type}") from None


def _values_type(type: Any) -> Any:
    encoded = types.is_dictionary(type) or types.is_run_end_encoded(type)
    return _values_type(type.value_type) if encoded else type


def cast_column(array: Any, stored: Any, type: Any) -> Any:
    """Casts the array of the `stored` field to `type`. Raises `ArrowInvalid` if a value changes."""
    tensor = tensor_type(with_storage_types(pa.schema([stored]))[0])
    if tensor is not None and tensor.shape is not None and types.is_struct(type):
        shapes = pa.repeat(pa.scalar(tensor.shape, pa.list_(pa.int64())), len(array))
        array = pa.StructArray.from_arrays([array, shapes], ["data", "shape"], mask=array.is_null())
    return _cast(array, type)


def _cast(array: Any, type: Any) -> Any:
    """Casts an array recursively.

    pyarrow's own cast rejects some nestings and encodings, and misreads list views.
    """
    if array.type == type:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), type)
    if isinstance(type, pa.BaseExtensionType):
        return type.wrap_array(_cast(array, type.storage_type))
    if isinstance(array.type, pa.BaseExtensionType):
        return _cast(array.storage, type)
    if types.is_dictionary(array.type):
        return _cast(array.dictionary, type).take(array.indices)
    if (plain := without_views(array)) is not array:
        return _cast(plain, type)
    if types.is_struct(type):
        parts = [
            _cast(array.field(part.name), part.type)
            if array.type.get_field_index(part.name) >= 0
            else pa.nulls(len(array), part.type)
            for part in type
        ]
        return pa.StructArray.from_arrays(parts, fields=list(type), mask=array.is_null())
    if is_list(type):
        items = _cast(array.values, type.field(0).type)
        if types.is_fixed_size_list(array.type):
            same_layout = pa.list_(type.field(0), array.type.list_size)
        else:
            same_layout = (pa.large_list if types.is_large_list(array.type) else pa.list_)(
                type.field(0)
            )
        list_buffers = array.buffers()[: same_layout.num_buffers]
        array = pa.Array.from_buffers(
            same_layout, len(array), list_buffers, -1, array.offset, [items]
        )
    return array.cast(type)
