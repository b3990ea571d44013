"""Reads a YOLO dataset's `data.yaml`, or its list of classes. Nothing in them is ever run."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import DataError, OptionError
from stoker.formats.layout.splits import SPLIT_WORD
from stoker.storage.files import Files

MAX_BYTES = 4 << 20
_MAX_CLASSES = 1 << 20
_MAX_POINTS = 1 << 12
_KEY = r"""(?:^|[\r\n]|[{,] *)["']?(?:%s)["']? *:"""
_CLASS_KEY, _SPLIT_KEY = re.compile(_KEY % "names|nc"), re.compile(_KEY % "train|val|valid|test")


@dataclass(frozen=True)
class Settings:
    label: str = ""
    names: tuple[str, ...] = ()
    path: str = ""  # The folder that the entries of `splits` start from.
    splits: Mapping[str, list[str]] = field(default_factory=dict)  # Folders and list files.
    kpt_shape: tuple[int, int] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None


def is_settings(files: Files, number: int) -> bool:
    """Whether a YAML file names classes and splits at its top level."""
    if files.sizes[number] > MAX_BYTES:
        return False
    text = _read_text(files, number)
    return bool(_CLASS_KEY.search(text) and _SPLIT_KEY.search(text)) and "__class__" not in text


def read_settings(files: Files, number: int) -> Settings:
    import yaml

    label = files.label(number)
    if files.sizes[number] > MAX_BYTES:
        raise DataError(f"{label} exceeds the limit of 4 MiB for YOLO's settings.")
    try:
        # This loader gives only text, lists and dicts, so a class called "no" keeps its name.
        content = yaml.load(files.read_bytes(number), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{label} cannot be parsed: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise DataError(f"{label} does not have keys such as train and names.")
    content = {key: value for key, value in content.items() if value not in ("", "null", "~", [])}

    def texts(key: str) -> list[str]:
        values = content[key] if isinstance(content[key], list) else [content[key]]
        if not all(isinstance(value, str) for value in values):
            raise DataError(f"In {label}, {key} should be text or a list of texts.")
        return values

    def integers(key: str) -> list[int]:
        if not all(re.fullmatch(r"[0-9]{1,9}", text) for text in texts(key)):
            raise DataError(f"In {label}, {key} should hold whole numbers.")
        return [*map(int, texts(key))]

    if isinstance(by_number := content.get("names"), dict):
        content["names"], content["the keys of names"] = [*by_number.values()], [*by_number]
        known = dict(zip(integers("the keys of names"), texts("names"), strict=True))
    else:
        known = dict(enumerate(texts("names"))) if "names" in content else {}
    count = max(known, default=-1) + 1 or (integers("nc")[0] if "nc" in content else 0)
    if count > _MAX_CLASSES:
        raise DataError(f"{label} has more than the limit of {_MAX_CLASSES:,} classes.")
    pairs = None
    if "flip_idx" in content:
        partners = dict(enumerate(integers("flip_idx")))
        if any(partners.get(partner) != point for point, partner in partners.items()):
            raise DataError(f"In {label}, flip_idx does not swap points in pairs. Correct it.")
        pairs = tuple((point, partner) for point, partner in partners.items() if point < partner)
    return Settings(
        label,
        tuple(known.get(number, str(number)) for number in range(count)),
        texts("path")[0] if "path" in content else "",
        {key: texts(key) for key in content if SPLIT_WORD.fullmatch(key)},
        check_shape(integers("kpt_shape"), label) if "kpt_shape" in content else None,
        pairs,
    )


def check_shape(shape: Any, label: str | None = None) -> tuple[int, int]:
    """Checks a `kpt_shape` from the file `label`, or from the user."""
    match shape:
        case (int(count), 2 | 3 as width) if 0 < count <= _MAX_POINTS:
            return count, width
    problem = f"kpt_shape is up to {_MAX_POINTS} points and 2 or 3, such as [17, 3], not {shape!r}."
    raise DataError(f"In {label}, {problem}") if label else OptionError(problem)


def read_lines(files: Files, number: int) -> list[str]:
    """Returns the lines of a list of classes or pictures, without blank ones at the end."""
    return [line.strip() for line in _read_text(files, number).rstrip().splitlines()]


def _read_text(files: Files, number: int) -> str:
    data = files.read_bytes(number)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "surrogateescape")
