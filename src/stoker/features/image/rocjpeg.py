"""Decodes JPEG on an AMD GPU with rocJPEG, whose C library is bound at run time.

This has never run on an AMD GPU. The tests use a library with the same interface.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, offsets_of
from stoker.errors import MissingExtraError, OptionError
from stoker.features.image.gpu_backend import Backend, Failure, wait_for_stream

_LIBRARY = "librocjpeg.so.1"
_INSTALL = "Install rocJPEG 1.11 or later, which comes with ROCm"
# Values of the enumerations in rocjpeg.h.
_HARDWARE_BACKEND, _OUTPUT_RGB = 0, 3
_BAD_JPEG, _NOT_SUPPORTED = -3, -4
_SUBSAMPLINGS = {0: "4:4:4", 1: "4:4:0", 2: "4:2:2", 3: "4:2:0", 5: "4:0:0"}
# Some GPUs have a lower limit, and refuse larger pictures themselves.
_MIN_SIDE, _MAX_SIDE = 64, 16384
# The hardware crops whole blocks of this many pixels, and its kernels write past a row's end.
_BLOCK = 16

# `RocJpegDecodeParams`. The crop is (left, top, right, bottom), and all zeros means no crop.
_PARAMETERS = np.dtype([("format", "i4"), ("crop", "i2", 4), ("target", "u4", 2)], align=True)
# `RocJpegImage`.
_DESTINATION = np.dtype([("channel", "uintp", 4), ("pitch", "u4", 4)], align=True)
_SIGNATURES: dict[str, list[Any]] = {
    "rocJpegCreate": [c_int, c_int, POINTER(c_void_p)],
    "rocJpegStreamCreate": [POINTER(c_void_p)],
    "rocJpegStreamParse": [c_void_p, c_size_t, c_void_p],
    "rocJpegGetImageInfo": [c_void_p] * 6,
    "rocJpegDecodeBatched": [c_void_p, c_void_p, c_int, c_void_p, c_void_p],
    "rocJpegGetErrorName": [c_int],
}


def _load() -> ctypes.CDLL:
    """Loads the library from ROCm's folder, or else from the system's search path."""
    path = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _LIBRARY)
    try:
        library = ctypes.CDLL(os.fspath(path) if path.exists() else _LIBRARY)
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise MissingExtraError(
            f"decoder='rocjpeg' cannot load its library: {error}. {_INSTALL}, and set ROCM_PATH "
            "if ROCm is not in /opt/rocm."
        ) from None
    library.rocJpegGetErrorName.restype = c_char_p
    return library


@dataclass
class _Decoder:
    """A decoder's handle, and a parser for each file of a batch. They are never destroyed."""

    handle: c_void_p
    parsers: list[int] = field(default_factory=list)


class RocJpeg(Backend):
    library = "rocJPEG"
    remedies: ClassVar = {
        "batches": f"Versions before 1.1 apply one crop to a whole batch. {_INSTALL}",
        "colours": f"Versions before 1.11 convert colours with BT.709, not BT.601. {_INSTALL}",
    }
    decodes_stored_rgb = False

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._library = _load()

    def decode_regions(self, files: Blobs, corners: Ints) -> list[Any]:
        import torch

        crops: list[Any] = [Failure.UNSUPPORTED] * len(files)
        sizes = _native.image_headers(files, False, 3)[:, :2]
        fitting = np.flatnonzero(((sizes >= _MIN_SIDE) & (sizes <= _MAX_SIDE)).all(axis=1))
        with self._decoder() as decoder:
            parsers = self._parse(decoder, files, fitting)
            rows = np.array([*parsers], np.int64)
            low, high, is_whole = _in_blocks(corners[rows], sizes[rows])
            heights, widths = (-((low - high) // _BLOCK) * _BLOCK).T
            offsets = offsets_of(3 * heights * widths)
            memory = torch.empty(int(offsets[-1]), dtype=torch.uint8, device=self.device)
            # The library writes on a stream of its own, and torch's may still be using the memory.
            wait_for_stream(self.device)
            parameters = np.zeros(len(rows), _PARAMETERS)
            parameters["format"] = _OUTPUT_RGB
            parameters["crop"] = np.hstack([low[:, ::-1], high[:, ::-1]]) * ~is_whole[:, None]
            destinations = np.zeros(len(rows), _DESTINATION)
            destinations["channel"][:, 0] = memory.data_ptr() + offsets[:-1]
            destinations["pitch"][:, 0] = 3 * widths
            handles = np.array([*parsers.values()], np.uintp)
            statuses = self._decode(decoder, handles, parameters, destinations)
        top, left = (corners[rows, :2] - low).T
        firsts = (offsets[:-1] + 3 * (top * widths + left)).tolist()
        shapes = (corners[rows, 2:] - corners[rows, :2]).tolist()
        for index, (row, status) in enumerate(zip(rows.tolist(), statuses, strict=True)):
            if not status:
                strides = 3 * int(widths[index]), 3, 1
                crops[row] = memory.as_strided((*shapes[index], 3), strides, firsts[index])
            elif status not in (_BAD_JPEG, _NOT_SUPPORTED):
                crops[row] = Failure.UNKNOWN
        return crops

    def _parse(self, decoder: _Decoder, files: Blobs, rows: Ints) -> dict[int, int]:
        """Returns, by row, the parser of each of these files that the hardware can decode."""
        library, parsers = self._library, {}
        while len(decoder.parsers) < len(rows):
            self._check(library.rocJpegStreamCreate(byref(parser := c_void_p())), "make a parser")
            decoder.parsers.append(parser.value or 0)
        channels, subsampling, sides = c_uint8(), c_int(), c_uint32 * 4
        results = byref(channels), byref(subsampling), sides(), sides()
        # A parser points into the file's bytes, which outlive the batch.
        addresses = (files.data.ctypes.data + files.starts[rows]).tolist()
        for row, address, handle in zip(rows.tolist(), addresses, decoder.parsers, strict=False):
            if (
                not library.rocJpegStreamParse(address, int(files.lengths[row]), handle)
                and not library.rocJpegGetImageInfo(decoder.handle, handle, *results)
                and subsampling.value in _SUBSAMPLINGS
            ):
                parsers[row] = handle
        return parsers

    def _decode(self, decoder: _Decoder, *arrays: Any) -> list[int]:
        """Returns each file's status. A batch has one status, so one that fails is halved."""
        if not (count := len(arrays[0])):
            return []
        handles, *others = (array.ctypes.data for array in arrays)
        status = self._library.rocJpegDecodeBatched(decoder.handle, handles, count, *others)
        if not status or count == 1:
            return [status] * count
        halves = slice(count // 2), slice(count // 2, None)
        return [s for half in halves for s in self._decode(decoder, *(a[half] for a in arrays))]

    def _new_decoder(self) -> _Decoder:
        handle, index = c_void_p(), self.device.index or 0
        status = self._library.rocJpegCreate(_HARDWARE_BACKEND, index, byref(handle))
        self._check(status, f"start its hardware decoder on GPU {index}")
        return _Decoder(handle)

    def _check(self, status: int, action: str) -> None:
        if status:
            name = self._library.rocJpegGetErrorName(status).decode()
            raise OptionError(
                f"rocJPEG cannot {action}: {name}. Check that the GPU has a JPEG engine and that "
                "this process may open /dev/dri, or use decoder='auto'."
            )


def _in_blocks(corners: Ints, sizes: Ints) -> tuple[Ints, Ints, Any]:
    """Widens regions to whole blocks. Returns their corners, and which became the whole picture."""
    low = corners[:, :2] // _BLOCK * _BLOCK
    high = np.maximum(-(-corners[:, 2:] // _BLOCK) * _BLOCK, low + _MIN_SIDE)
    is_whole = (high > sizes).any(axis=1)
    low[is_whole], high[is_whole] = 0, sizes[is_whole]
    return low, high, is_whole
