"""Finds the dtype, shape and offset of the numbers in `.npy` files and flat `.bin` files."""

from __future__ import annotations

import io
import math
import struct
from ast import literal_eval
from collections.abc import Iterator, Sequence
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from stoker.columns import Ints, as_dtype
from stoker.errors import DataError, OptionError
from stoker.formats.layout.sampling import read_heads
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index
from stoker.storage.scans import Result, scan_shards

_INDEX_VERSION = 1
# The header of llm.c is 256 int32 values: the magic number, the version and the number of tokens.
_LLMC_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLMC_EVALUATION = struct.pack("<i", 20240522)
_HEAD_BYTES, _FILES_PER_READ = 256, 4096
_MAX_NPY_HEADER_BYTES = 1 << 16


class Arrays(NamedTuple):
    """Files that each hold one array. The arrays differ only in the length of their first axis."""

    files: Files
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # The shape of one entry along the first axis.
    offsets: Ints  # The byte at which each file's array starts.
    counts: Ints  # The length of each array's first axis.
    summary: Index  # A worker that unpickles this checks the files against it.


def find_arrays(files: Files, dtype: Any) -> Arrays:
    """Reads the files' headers. `dtype` is the user's option, for files that have none."""
    given = None if dtype is None else as_stored_dtype(dtype).str
    by_shard = files.expanded is not None
    index = open_index("arrays", _INDEX_VERSION, files, _build, {"given": given}, by_shard=by_shard)
    stored, shape = npy.descr_to_dtype(literal_eval(index.meta["dtype"])), (*index.meta["shape"],)
    return Arrays(files, stored, shape, index["offsets"], index["counts"], index)


def as_stored_dtype(dtype: Any) -> np.dtype[Any]:
    """Checks the `dtype` option."""
    try:
        if (stored := as_dtype(dtype)).kind in "iuf":
            return stored
    except (TypeError, ValueError):
        pass
    raise OptionError(f'dtype must be a NumPy type of numbers, such as "uint16", not {dtype!r}.')


def common_dtype(files: Files, dtypes: Sequence[np.dtype[Any]], counts: Ints) -> np.dtype[Any]:
    """Returns the dtype that all files have, apart from empty ones."""
    first, *others = np.flatnonzero(counts).tolist() or [0]
    for number in others:
        if dtypes[number] != dtypes[first]:
            raise DataError(
                f"{files.label(first)} holds {dtypes[first]}, but {files.label(number)} holds "
                f"{dtypes[number]}. Open a pattern for the files that belong together."
            )
    return dtypes[first]


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int


def _build(files: Files, writer: IndexWriter, given: str | None) -> dict[str, Any]:
    heads = enumerate(_heads(files, writer))
    headers = [_checked_header(files, n, head, given) for n, head in heads]
    counts = np.array([header.shape[0] for header in headers], np.int64)
    shape = headers[first := int(np.argmax(counts > 0))].shape
    for number in np.flatnonzero(counts).tolist():
        if headers[number].shape[1:] != shape[1:]:
            raise DataError(
                f"{files.label(first)} has the shape {shape}, but {files.label(number)} has "
                f"{headers[number].shape}. Open a pattern for the shards of one array, or pass "
                'rows="files" if each file is one sample.'
            )
    dtype = common_dtype(files, [header.dtype for header in headers], counts)
    writer.append("offsets", np.array([header.offset for header in headers], np.int64))
    writer.append("counts", counts)
    return {"dtype": repr(npy.dtype_to_descr(dtype)), "shape": shape[1:]}


def _scan_head(files: Files, number: int) -> Result:
    return {"head": np.frombuffer(files.read_head(number, _HEAD_BYTES), np.uint8)}


def _heads(files: Files, writer: IndexWriter) -> Iterator[bytes]:
    """Yields the first bytes of each file."""
    if files.expanded is not None:
        yield from (result["head"].tobytes() for result in scan_shards(files, writer, _scan_head))
        return
    for start in range(0, len(files), _FILES_PER_READ):
        numbers = np.arange(start, min(start + _FILES_PER_READ, len(files)))
        yield from read_heads(files, numbers, _HEAD_BYTES)


def _checked_header(files: Files, number: int, head: bytes, given: str | None) -> _Header:
    label, size = files.label(number), files.size(number)
    if head.startswith(npy.MAGIC_PREFIX):
        header = _npy_header(files, number, head)
    elif head[:4] in _LLMC_DTYPES:
        count = int.from_bytes(head[8:12], "little")
        header = _Header(np.dtype(_LLMC_DTYPES[head[:4]]), (count,), _LLMC_BYTES)
    else:
        return _headerless(label, size, head, given)
    if size != (expected := header.offset + math.prod(header.shape) * header.dtype.itemsize):
        cause = "cut short. Copy it again"
        if size > expected:
            cause = "damaged, or more data was appended. Write it again"
        raise DataError(
            f"{label} has {size:,} bytes, but its header describes {expected:,}. It is {cause}."
        )
    if given and header.shape[0] and header.dtype.name != np.dtype(given).name:
        raise OptionError(f"The header of {label} says that it holds {header.dtype}, not dtype.")
    return header


def _headerless(label: str, size: int, head: bytes, given: str | None) -> _Header:
    if head.startswith(_LLMC_EVALUATION):
        raise DataError(f"{label} is an evaluation file of llm.c, and not a stream of tokens.")
    if head.startswith(b"PK\x03\x04") and given is None:
        raise DataError(
            f"{label} is a zip archive, as numpy.savez and torch.save write. Save each array "
            "with numpy.save."
        )
    if given is None and size:
        raise OptionError(
            f"{label} has no header that gives the type of its tokens. Pass dtype= with the type "
            'that it was written as, such as dtype="uint16" for nanoGPT or dtype="uint32" for a '
            "vocabulary of more than 65,536 tokens."
        )
    if size % (dtype := np.dtype(given or "u1")).itemsize:
        raise DataError(
            f"{label} has {size:,} bytes, which is not a whole number of {dtype} tokens. Either "
            "it is cut short, or dtype is wrong."
        )
    return _Header(dtype, (size // dtype.itemsize,), 0)


def _npy_header(files: Files, number: int, head: bytes) -> _Header:
    label, is_version_1 = files.label(number), head[6:7] == b"\1"
    start = npy.MAGIC_LEN + (2 if is_version_1 else 4)
    offset = start + int.from_bytes(head[npy.MAGIC_LEN : start], "little")
    if offset > len(head):
        head = files.read_head(number, min(offset, _MAX_NPY_HEADER_BYTES))
    try:
        # Version 3 differs from version 2 only in that the names of fields are UTF-8.
        text = head[start:offset].decode("utf-8" if head[6:7] == b"\3" else "latin-1")
        escaped = text.encode("latin-1", "backslashreplace")
        stream = io.BytesIO(struct.pack("<I", len(escaped)) + escaped)
        shape, is_fortran, dtype = npy.read_array_header_2_0(stream, _MAX_NPY_HEADER_BYTES)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except (ValueError, TypeError, IndexError, SyntaxError, TokenError, RecursionError) as error:
        raise DataError(f"The header of {label} is damaged ({error}). Copy it again.") from None
    if dtype.hasobject:
        raise DataError(
            f"{label} holds pickled Python objects, which Stoker never loads from .npy files. "
            "Save arrays of numbers, or save lists of different lengths as Parquet."
        )
    if is_fortran and sum(size > 1 for size in shape) > 1:
        raise DataError(
            f"{label} is in Fortran order, so its rows cannot be read one at a time. Save it with "
            "numpy.save(path, numpy.ascontiguousarray(array))."
        )
    if not math.prod(shape[1:]) * dtype.itemsize:
        raise DataError(f"{label} has the shape {shape} and holds {dtype}, so its rows are empty.")
    if dtype.kind == "V" and not dtype.names and "'<V2'" in text:
        raise DataError(
            f'{label} holds bfloat16, which NumPy does not name. Pass rows="files", or save it '
            "as float16 or float32."
        )
    return _Header(dtype, shape or (1,), offset)
