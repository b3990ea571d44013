"""Columns that come from folder names such as `year=2024/`."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from stoker.storage.files import Files

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def partition_columns(files: Files, taken: Sequence[str]) -> dict[str, Any]:
    """The columns that folders such as `year=2024/` stand for, with a value for each file."""
    found = [
        {unquote(key): text for key, text in _PARTITION.findall(name)} for name in files.each_name()
    ]
    partitions = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs if key not in taken):
        texts = [pairs.get(key, _NULL_PARTITION) for pairs in found]
        values = [None if text == _NULL_PARTITION else unquote(text) for text in texts]
        whole = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in values)
        partitions[key] = pa.array(values, pa.string()).cast(pa.int64() if whole else pa.string())
    return partitions
