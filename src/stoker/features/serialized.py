"""Whole files that hold arrays or objects: NumPy, tenbin, MessagePack, CBOR, pickle, gzip."""

from __future__ import annotations

import gzip
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Column
from stoker.errors import check_choice, require
from stoker.features.base import Context, Feature, Kind, Raw

# The most that one compressed value may expand to.
MAX_EXPANDED_BYTES = 1 << 30


def _read_npy(file: IO[bytes], size: int) -> NDArray[Any]:
    # NumPy allocates whatever the header states, so hold that against the real size first.
    npy = np.lib.format
    header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = header(file)
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"the array of shape {shape} is cut short")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _load_npz(data: bytes) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        _check_expanded(sum(member.file_size for member in members))
        return {
            member.filename.removesuffix(".npy"): _read_npy(archive.open(member), member.file_size)
            for member in members
        }


def _load_tenbin(data: bytes) -> list[NDArray[Any]]:
    """Chunks of "~TenBin~", a length and a body padded to 64 bytes: a header, then the values."""
    chunks, offset = [], 0
    while offset < len(data):
        magic, size = struct.unpack_from("<8sQ", data, offset)
        if magic != b"~TenBin~" or offset + 16 + size > len(data):
            raise ValueError(f"the tenbin chunk at byte {offset} is damaged or cut")
        chunks.append(data[offset + 16 : offset + 16 + size])
        offset += 16 + size + -size % 64
    arrays = []
    for header, body in zip(chunks[::2], chunks[1::2], strict=True):
        rank, *sizes = np.frombuffer(header, "<i8", offset=16).tolist()
        dtype = header[:8].rstrip(b"\0").decode()
        arrays.append(np.frombuffer(body, dtype).reshape(sizes[:rank]).copy())
    return arrays


def _check_expanded(size: int) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise ValueError("it expands past the limit of 1 GiB. Store it uncompressed, or in parts")


def _gunzip(data: bytes) -> bytes:
    pieces, size = [], 0
    with gzip.open(io.BytesIO(data)) as file:
        while piece := file.read(1 << 20):
            pieces.append(piece)
            _check_expanded(size := size + len(piece))
    return b"".join(pieces)


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    "npy": lambda data: _read_npy(io.BytesIO(data), len(data)),
    "npz": _load_npz,
    "tenbin": _load_tenbin,
    "msgpack": lambda data: require("msgpack", "serial").unpackb(data, strict_map_key=False),
    "cbor": lambda data: require("cbor2", "serial").loads(data),
    "pickle": pickle.loads,
    "torch": lambda data: require("torch", "torch").load(
        io.BytesIO(data), map_location="cpu", weights_only=False
    ),
}


@dataclass(frozen=True)
class Serialized(Feature):
    """One file a value, in the named `encoding`. "pickle" and "torch" run code that it names."""

    encoding: str

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, _LOADERS)

    @property
    def kind(self) -> Kind:
        return "objects" if self.encoding in ("msgpack", "cbor", "pickle") else "numbers"

    def decode(self, column: Column, context: Context) -> Column:
        return context.each(column, _LOADERS[self.encoding])


@dataclass(frozen=True)
class Gzipped(Feature):
    """Values that are each compressed with gzip, around another feature."""

    feature: Feature

    @property
    def kind(self) -> Kind:
        return self.feature.kind

    def decode(self, column: Column, context: Context) -> Column:
        # A value's first rejection is the one reported, so the empty stand-ins do no harm.
        plain = Blobs.of(value or b"" for value in context.each(column, _gunzip))
        return self.feature.decode(plain, context)

    def batch(self, column: Column) -> Any:
        return self.feature.batch(column)

    def rows(self, column: Column) -> list[Any]:
        return self.feature.rows(column)

    def child(self, name: str) -> Feature:
        return self.feature.child(name)

    def override(self, new: Any) -> Feature:
        return new if isinstance(new, Raw | Gzipped) else Gzipped(self.feature.override(new))
