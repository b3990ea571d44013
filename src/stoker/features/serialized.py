"""Decodes serialized arrays and objects: NumPy, tenbin, MessagePack, CBOR, pickle and gzip."""

from __future__ import annotations

import gzip
import io
import math
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Column, as_dtype
from stoker.errors import check_choice, require
from stoker.features.base import Context, Feature, Kind, Raw
from stoker.features.wrapper import Wrapper

# The maximum size of one value after decompression.
MAX_EXPANDED_BYTES = 1 << 30
_UNNAMED_FLOAT = re.compile(rb"'descr': '<V[12]'")


@contextmanager
def _as_value_error(*error_types: type[Exception]) -> Iterator[None]:
    """Converts errors of these types, which a library raises for bad input, to ValueError."""
    try:
        yield
    except error_types as error:
        raise ValueError(f"it is damaged ({error})") from None


def _read_npy(file: IO[bytes], file_size: int) -> NDArray[Any]:
    # NumPy allocates whatever the header declares, so check that against the real size first.
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    header_start = file.tell()
    with _as_value_error(TypeError, IndexError):
        shape, _, dtype = read_header(file)
    header_length = file.tell() - header_start
    if math.prod(shape) * dtype.itemsize > file_size:
        raise ValueError(f"the array of shape {shape} is cut short")
    file.seek(0)
    # NumPy saves ml_dtypes floats as "<V1" or "<V2", without their name. Raw bytes are "|V2".
    unnamed_float = (
        _UNNAMED_FLOAT.search(file.read(header_start + header_length))
        if dtype.kind == "V"
        else None
    )
    if unnamed_float and dtype.itemsize == 1:
        raise ValueError(
            "it holds a float8 type that the file does not name. Decode it with a function that "
            "calls numpy.load and views the array as that type"
        )
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return array.view(as_dtype("bfloat16")) if unnamed_float else array


def _load_npz(data: bytes) -> dict[str, NDArray[Any]]:
    with _as_value_error(NotImplementedError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        _check_expanded(sum(member.file_size for member in members))
        arrays = {}
        for member in members:
            # zipfile raises RuntimeError if a member is encrypted or has an unknown compression.
            with _as_value_error(RuntimeError):
                file = archive.open(member)
            arrays[member.filename.removesuffix(".npy")] = _read_npy(file, member.file_size)
        return arrays


def _load_tenbin(data: bytes) -> list[NDArray[Any]]:
    """Reads tenbin, which stores each array as a header chunk followed by a data chunk.

    A chunk is "~TenBin~", a length, and a body padded to a multiple of 64 bytes.
    """
    chunks, offset = [], 0
    while offset < len(data):
        magic, size = struct.unpack_from("<8sQ", data, offset)
        if magic != b"~TenBin~" or offset + 16 + size > len(data):
            raise ValueError(f"the tenbin chunk at byte {offset} is damaged or truncated")
        chunks.append(data[offset + 16 : offset + 16 + size])
        offset += 16 + size + -size % 64
    arrays = []
    for header, body in zip(chunks[::2], chunks[1::2], strict=True):
        rank, *sizes = np.frombuffer(header, "<i8", offset=16).tolist()
        with _as_value_error(TypeError):
            dtype = np.dtype(header[:8].rstrip(b"\0").decode())
        arrays.append(np.frombuffer(body, dtype).reshape(sizes[:rank]).copy())
    return arrays


def _load_msgpack(data: bytes) -> Any:
    unpack = require("msgpack", "serial").unpackb
    with _as_value_error(TypeError):  # Raised if a key is a list or a map.
        return unpack(data, strict_map_key=False)


def _check_expanded(size: int) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise ValueError("it expands past the limit of 1 GiB. Store it uncompressed, or in parts")


def _gunzip(data: bytes) -> bytes:
    chunks, size = [], 0
    with gzip.open(io.BytesIO(data)) as file:
        while chunk := file.read(1 << 20):
            chunks.append(chunk)
            _check_expanded(size := size + len(chunk))
    return b"".join(chunks)


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    "npy": lambda data: _read_npy(io.BytesIO(data), len(data)),
    "npz": _load_npz,
    "tenbin": _load_tenbin,
    "msgpack": _load_msgpack,
    "cbor": lambda data: require("cbor2", "serial").loads(data),
    "pickle": pickle.loads,
    "torch": lambda data: require("torch", "torch").load(
        io.BytesIO(data), map_location="cpu", weights_only=False
    ),
}


@dataclass(frozen=True)
class Serialized(Feature):
    """Decodes each value as a file in `encoding`. "pickle" and "torch" can run arbitrary code."""

    encoding: str

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, _LOADERS)

    @property
    def kind(self) -> Kind:
        return "objects" if self.encoding in ("msgpack", "cbor", "pickle") else "numbers"

    def decode(self, column: Column, context: Context) -> Column:
        # A pickle runs code of its own, so a damaged one can raise anything.
        decode_each = context.each if self.encoding in ("pickle", "torch") else context.parse_each
        return decode_each(column, _LOADERS[self.encoding])


@dataclass(frozen=True)
class Gzipped(Wrapper):
    """Decompresses each value with gzip, and then decodes it with `feature`."""

    feature: Feature

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        # Rejected values become empty. `feature` may reject them again, but only the first error
        # for a value is reported.
        expanded = Blobs.of(value or b"" for value in context.parse_each(column, _gunzip))
        return self.feature.decode(expanded, context)

    def override(self, new: Any) -> Feature:
        return new if isinstance(new, Raw | Gzipped) else Gzipped(self.feature.override(new))
