"""Parts: the stored results of scanning some pieces of files, from which an index is put together.

They let a later index reuse the work for the files that it has too, and let processes share work.
One part holds many results, so that small files do not each cost an entry.

A part's file holds a key for each result, and then one Zstandard frame with a checksum. The frame
holds the length (u64) of a JSON description of the results, the description, and their arrays.
Its name is `LENGTH-PREFIX-COUNT-KEYS`: the length and a hash of the text that all its files' paths
start with, the number of results, and a hash of the keys. A listing thus shows which parts may hold
results for some files.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.storage.expanded import ExpandedFiles
from stoker.storage.files import Files, digest
from stoker.storage.freshness import may_have_signatures

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION = 1
# A key is a hash of the file's path, and then one of the path, its version and the piece.
PATH_BYTES, KEY_BYTES = 8, 24
_NAME = re.compile(r"(\d+)-([0-9a-f]{16})-(\d+)-[0-9a-f]{32}")
_HASHED_BYTES = 8 << 10
_MIN_NARROWED_ITEMS = 256

# Each value is a NumPy array or can be written as JSON. A tuple may come back as a list.
Result: TypeAlias = dict[str, Any]


class Piece(NamedTuple):
    """A file, or a range of its bytes, that is scanned on its own."""

    number: int
    start: int = 0
    stop: int | None = None  # None is the end of the file.
    detail: Any = None  # Whatever else the result depends on. Its `repr` is hashed.


def keys_of(files: Files, paths: Sequence[bytes], pieces: Iterable[Piece]) -> list[bytes]:
    """Returns the key of each piece, which changes whenever its file does."""
    stored = files.originals
    versions = np.zeros((len(files), 4), np.int64)
    versions[:, 0], versions[:, 1] = stored.sizes, stored.stamps
    if may_have_signatures(stored):
        # A local file can change while its size and modification time do not. The inode number is
        # left out, because machines that share a file system may disagree on it.
        versions[:, 2] = _native.file_signatures(stored.prefix, stored.names)[1]
        versions[:, 3] = _native.file_hashes(stored.prefix, stored.names, _HASHED_BYTES)
    copies = files.copies if isinstance(files, ExpandedFiles) else None
    keys, version_bytes = [], versions.astype("<i8").tobytes()
    for number, *rest in pieces:
        if copies is not None and copies.is_copy[number]:
            rest += copies.codecs[number], copies.charset
        path, version = paths[number], version_bytes[32 * number : 32 * number + 32]
        facts = b"%b%b\0%b" % (version, path, ascii(rest).encode())
        keys.append(_hash(path, PATH_BYTES) + _hash(facts, KEY_BYTES - PATH_BYTES))
    return keys


def _hash(data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()


def name_of(paths: Sequence[bytes], keys: Sequence[bytes]) -> str:
    prefix = os.path.commonprefix(paths) or b""  # noqa: RUF071
    return f"{len(prefix)}-{_hash(prefix, 8).hex()}-{len(keys)}-{digest(b''.join(keys))}"


def related_names(names: Iterable[str], paths: Sequence[bytes]) -> list[str]:
    """Returns the names of the parts that may hold results for some of these files."""
    matches = [match for name in names if (match := _NAME.fullmatch(name))]
    prefixes = {
        _hash(prefix, 8).hex()
        for length in {int(match[1]) for match in matches}
        for prefix in {path[:length] for path in paths}
    }
    return [match[0] for match in matches if match[2] in prefixes]


def head_size(name: str) -> int:
    """Returns the number of bytes at the start of a part that `read_keys` needs."""
    return int(name.split("-")[2]) * KEY_BYTES


def read_keys(name: str, data: bytes) -> list[bytes] | None:
    """Returns the keys of a part, or None if they are damaged."""
    head = data[: head_size(name)]
    if not name.endswith(digest(head)):
        return None
    return [head[start : start + KEY_BYTES] for start in range(0, len(head), KEY_BYTES)]


def encode(results: Iterable[Result]) -> bytes:
    """Returns the frame of a part."""
    descriptions, arrays = [], []
    for result in results:
        values, layouts = {}, {}
        for name, value in result.items():
            if isinstance(value, np.ndarray):
                stored, are_steps = _narrowed(value.reshape(-1))
                layouts[name] = value.dtype.str, value.shape, stored.dtype.str, are_steps
                arrays.append(stored.tobytes())
            else:
                values[name] = value
        descriptions.append((values, layouts))
    text = json.dumps(descriptions, separators=(",", ":")).encode()
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
    return zstd.compress(b"".join([len(text).to_bytes(8, "little"), text, *arrays]), None, options)


def _narrowed(values: NDArray[Any]) -> tuple[NDArray[Any], bool]:
    """Returns integers in the smallest type that holds them or, if they ascend, their steps."""
    if len(values) < _MIN_NARROWED_ITEMS or values.dtype.kind not in "iu" or values.itemsize == 1:
        return values, False
    if values.min() < 0:
        return values, False
    if are_steps := bool((values[1:] >= values[:-1]).all()):
        values = np.diff(values, prepend=np.zeros(1, values.dtype))
    return values.astype(np.min_scalar_type(values.max())), are_steps


def decode(frame: bytes | memoryview) -> list[Result] | None:
    """Returns the results in a frame, or None if it is damaged."""
    try:
        data = zstd.decompress(frame)
        offset = 8 + int.from_bytes(data[:8], "little")
        results = []
        for values, layouts in json.loads(data[8:offset]):
            for name, (dtype, shape, stored_dtype, are_steps) in layouts.items():
                stored = np.frombuffer(data, stored_dtype, math.prod(shape), offset)
                offset += stored.nbytes
                array = stored.cumsum(dtype=dtype) if are_steps else stored.astype(dtype)
                values[name] = array.reshape(shape)
            results.append(values)
    except (zstd.ZstdError, ValueError, TypeError):
        return None
    return results
