"""`Dataset.config`: a tree of nodes as plain data, with nothing in it that could be a credential.

Only text, numbers, containers and Stoker's own settings are written out. Any other object, which
could be a client or hold a secret in its `repr`, is known by its type's name alone.
"""

from __future__ import annotations

import copy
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

from stoker.dataset.node import Node
from stoker.dataset.ops.leaf import Leaf
from stoker.features.base import Feature
from stoker.formats.base import Matrix
from stoker.storage.files import digest
from stoker.tensors.base import Formatter

_VERSION = 1
_HIDDEN = "<hidden>"
_SECRET = re.compile(
    r"secret|passw|credential|authorization|cookie|(api|access|account|private|sas)[_-]?key"
    r"|^((access|session|auth|bearer|api|sas|hf)[_-]?)?token$|^storage_options$",
    re.IGNORECASE,
)
# The user and password of a URL, and the query of a web address. In others, "?" is a wildcard.
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*", re.IGNORECASE)
# Longer arrays of row numbers are given by their length and a hash.
_MOST_NUMBERS = 64
# Views are named after the calls that make them.
_VIEWS = {
    "SelectColumns": "select_columns",
    "Rename": "rename_columns",
    "SourceField": "source_field",
}


def config_of(node: Node, formatter: Formatter) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "rows": len(node),
        "features": plain(node.features),
        "tensors": {"format": formatter.name, **_attributes(formatter)},
        **_chain(node),
    }


def _chain(node: Node) -> dict[str, Any]:
    """Where the rows come from, and the views over that, first to last."""
    views = []
    while (child := getattr(node, "child", None)) is not None:
        name = type(node).__name__
        views.append({"view": _VIEWS.get(name, name.lower()), **_settings(node)})
        node = child
    if isinstance(node, Leaf):
        source = node.source
        origin = {**copy.deepcopy(node.origin), "rows": len(source), **plain(source.settings())}
        if source.files is not None:
            files = source.files
            origin |= {
                "root": plain(files.root),
                "files": len(files),
                "bytes": int(files.sizes.sum()),
            }
        changed = {n: f for n, f in node.chosen.items() if f != source.features.get(n)}
        views += [{"view": "decode", "features": plain(changed)}] if changed else []
    else:
        origin = {"format": type(node).__name__.lower(), **_settings(node)}
    return {"source": origin, "views": views[::-1]}


def _settings(node: Node) -> dict[str, Any]:
    """A node's fields, less those that are only its means of working."""
    return {
        field.name: plain(value)
        for field in dataclasses.fields(node)  # type: ignore[arg-type]
        if field.name != "child" and _is_setting(value := getattr(node, field.name))
    }


def _is_setting(value: Any) -> bool:
    kinds = (str, int, float, Mapping, list, tuple, range, np.ndarray, Feature, Formatter, Matrix)
    return value is None or isinstance(value, kinds) or callable(value)


def plain(value: Any) -> Any:
    """`value` as JSON can hold it."""
    match value:
        case None | bool() | int():
            return value
        case float() | Fraction():
            return float(value) if math.isfinite(value) else str(value)
        case str() | os.PathLike():
            return _QUERY.sub(r"\1", _LOGIN.sub("", os.fsdecode(value)))
        case np.generic():
            return plain(value.item())
        case np.dtype() | datetime.date():
            return str(value)
        case range():
            return {"start": value.start, "stop": value.stop, "step": value.step}
        case np.ndarray() if value.size > _MOST_NUMBERS:
            return {"count": value.size, "hash": digest(value.tobytes())}
        case np.ndarray():
            return plain(value.tolist())
        case Mapping():
            return {str(key): _entry(str(key), item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return plain(value._asdict())
        case list() | tuple():
            return [plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=str)
        case Node():
            return _chain(value)
        case Formatter():
            return value.name
        case functools.partial():
            return plain(value.func)
    return _object(value)


def _entry(key: str, value: Any) -> Any:
    is_data = value is None or isinstance(value, Feature | bool)
    return _HIDDEN if _SECRET.search(key) and not is_data else plain(value)


def _object(value: Any) -> Any:
    kind = type(value)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value)
    ours = isinstance(value, Feature) or kind.__module__.startswith("stoker.")
    if ours and dataclasses.is_dataclass(kind):
        return {"type": vars(kind).get("config_name", kind.__name__), **_attributes(value)}
    named = value if callable(value) and hasattr(value, "__qualname__") else kind
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def _attributes(value: Any) -> dict[str, Any]:
    return plain(
        {
            field.metadata.get("config_name", field.name): getattr(value, field.name)
            for field in dataclasses.fields(value)
        }
    )
