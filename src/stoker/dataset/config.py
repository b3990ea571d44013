"""Converts settings to JSON data for `Dataset.config`, without anything that could be a credential.

Only text, numbers, containers and Stoker's own dataclasses are written out. Any other object could
be a client, or show a secret in its `repr`, so only its name is written.

A dataclass is written with the names of its class and fields, so those names are public output. To
rename one, keep the old name in a `config_name` class attribute or in the field's metadata.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import math
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from stoker.features.base import Feature
from stoker.storage.files import digest
from stoker.tensors.base import Formatter

CONFIG_VERSION = 1
_HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"secret|passw|credential|authorization|cookie|(api|access|account|private|sas)[_-]?key"
    r"|^((access|session|auth|bearer|api|sas|hf)[_-]?)?token$|^storage_options$",
    re.IGNORECASE,
)
# The user name and password of any URL.
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
# The query of an HTTP URL. In other URLs, "?" is a wildcard.
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*", re.IGNORECASE)
# A longer array is written as its length and a hash.
_MAX_ARRAY_ITEMS = 64


def with_view(config: dict[str, Any], view: str, /, **settings: Any) -> dict[str, Any]:
    """Returns a node's config with one more entry at the end of its "views"."""
    entry = {"view": view, **{name: to_json_data(value) for name, value in settings.items()}}
    return {**config, "views": [*config["views"], entry]}


def to_json_data(value: Any) -> Any:
    """Returns `value` as JSON data, with credentials removed."""
    match value:
        case None | bool() | int():
            return value
        case float() | Fraction():
            return float(value) if math.isfinite(value) else str(value)
        case str() | os.PathLike():
            return _QUERY.sub(r"\1", _LOGIN.sub("", os.fsdecode(value)))
        case np.generic():
            return to_json_data(value.item())
        case np.dtype() | datetime.date():
            return str(value)
        case range():
            return {"start": value.start, "stop": value.stop, "step": value.step}
        case np.ndarray() if value.size > _MAX_ARRAY_ITEMS:
            return {"count": value.size, "hash": digest(value.tobytes())}
        case np.ndarray():
            return to_json_data(value.tolist())
        case Mapping():
            return {str(key): _convert_entry(str(key), item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return to_json_data(value._asdict())
        case list() | tuple():
            return [to_json_data(item) for item in value]
        case set() | frozenset():
            return sorted(map(to_json_data, value), key=str)
        case Formatter():
            return value.name
        case functools.partial():
            return to_json_data(value.func)
    return _convert_object(value)


def _convert_entry(key: str, value: Any) -> Any:
    """Converts one value of a mapping, and hides it if its key suggests a secret."""
    cannot_be_secret = value is None or isinstance(value, Feature | bool)
    return _HIDDEN if _SECRET_NAME.search(key) and not cannot_be_secret else to_json_data(value)


def _convert_object(value: Any) -> Any:
    """Converts a Stoker dataclass to a dict, and any other object to its qualified name."""
    cls = type(value)
    if cls.__module__ == "torch" and cls.__name__ in ("dtype", "device"):
        return str(value)
    is_stoker_class = isinstance(value, Feature) or cls.__module__.startswith("stoker.")
    if is_stoker_class and dataclasses.is_dataclass(cls):
        return {"type": vars(cls).get("config_name", cls.__name__), **fields_to_json_data(value)}
    named = value if callable(value) and hasattr(value, "__qualname__") else cls
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def fields_to_json_data(value: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass as JSON data.

    A field with "config_if_set" in its metadata is left out while it has its default, so that a new
    option does not change the config of a program that does not use it.
    """
    return to_json_data(
        {
            field.metadata.get("config_name", field.name): getattr(value, field.name)
            for field in dataclasses.fields(value)
            if "config_if_set" not in field.metadata or getattr(value, field.name) != field.default
        }
    )
