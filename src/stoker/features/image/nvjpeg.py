"""Decoding on an NVIDIA GPU with nvImageCodec, whose CPU backend stands in where there is none."""

from __future__ import annotations

import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take
from stoker.errors import require
from stoker.features.base import Context
from stoker.features.image import cpu, device_resize, levels
from stoker.features.image.device_resize import Windows, upload
from stoker.order.keys import Keys
from stoker.transforms.geometry import Plan

if TYPE_CHECKING:
    from stoker.features.image.feature import Image

log = logging.getLogger("stoker")

_NO_DEVICE = -99999  # nvImageCodec's number for "never touch CUDA".
# While one decoder waits for the GPU, another can parse. More only take memory.
_DECODERS_A_DEVICE = 3
_CPU_THREADS = 4
_LONGEST_SIDE = 65500
# Decoded crops are resized and dropped once they take this much of the device's memory.
_CHUNK_BYTES = 512 << 20


def decode(files: Blobs, image: Image, keys: Keys | None, context: Context) -> tuple[Column, Plan]:
    codec, torch = require("nvidia.nvimgcodec", "nvjpeg"), require("torch", "nvjpeg")
    device = (
        torch.device("cuda", torch.cuda.current_device()) if _has_gpu() else torch.device("cpu")
    )
    headers = cpu.headers(files, image)
    plan = image.geometry.plan(headers.sizes, keys)
    suited = headers.native & (image.mode == "RGB")
    suited[suited] = _terminated(take(files, np.flatnonzero(suited)))
    suited[list(image.geometry.misfits(headers.sizes, image.max_pixels))] = False
    out: Any = [None] * len(files)
    if (size := image.geometry.size) and image.channels:
        shape = len(files), image.channels, *size
        out = torch.empty(shape, dtype=getattr(torch, image.dtype), device=device)

    rows = np.flatnonzero(suited)
    windows = Windows.of(plan[rows], headers.sizes[rows], headers.orientation[rows])
    for part in np.split(np.arange(len(rows)), _cuts(windows)):
        crops = _decode_surely(codec, take(files, rows[part]), windows[part], device)
        decoded = np.array([crop is not None for crop in crops], bool)
        suited[rows[part[~decoded]]] = False
        part, crops = part[decoded], [crop for crop in crops if crop is not None]
        for places, pictures in device_resize.resize(crops, windows[part]):
            _put(out, rows[part[places]], levels.convert(pictures, image))

    if len(rest := np.flatnonzero(~suited)):
        own_keys = None if keys is None else keys[rest]
        on_cpu = replace(context.subset(rest), channels_first=True)
        pictures, own_plan = cpu.decode(take(files, rest), image, own_keys, on_cpu)
        plan.table[rest] = own_plan.table
        for index, picture in enumerate(pictures):
            _put(out, rest[index : index + 1], upload(picture[None], device))
    return (out if context.channels_first else _as_arrays(out)), plan


def _terminated(files: Blobs) -> Any:
    """A region decode would not notice a cut below the crop, so the CPU path judges the rest."""
    ends = files.starts + files.lengths
    return (files.data[ends - 2] == 0xFF) & (files.data[ends - 1] == 0xD9)


def _cuts(windows: Windows) -> Ints:
    held = np.cumsum(3 * windows.extents.prod(axis=1))
    return np.flatnonzero(np.diff(held // _CHUNK_BYTES)) + 1


def _decode_surely(codec: Any, files: Blobs, windows: Windows, device: Any) -> list[Any]:
    """As `_decode_regions`, but None always means that the file itself does not suit.

    nvImageCodec also gives None when it finds no memory. Leaving such a file to the CPU would
    make its pixels depend on what else the GPU holds. So a refused file is tried again after torch
    has given back its spare memory, and after a blank picture of its size has been decoded.
    """
    import torch

    crops = _decode_regions(codec, files, windows, device)
    for index in [index for index, crop in enumerate(crops) if crop is None]:
        torch.cuda.empty_cache()
        one = slice(index, index + 1)
        height, width = _native.jpeg_headers(take(files, one), False)[0, :2].tolist()
        blank = _blank(width, height)
        if blank and _decode_regions(codec, Blobs.of([blank]), windows[one], device)[0] is None:
            raise MemoryError(
                f"nvImageCodec cannot decode even a blank JPEG of {width} x {height} pixels, so "
                "the GPU is probably out of memory. Leave more of it free, or use decoder='auto'."
            )
        (crops[index],) = _decode_regions(codec, take(files, one), windows[one], device)
    return crops


def _blank(width: int, height: int) -> bytes | None:
    """None for a size that libjpeg cannot write."""
    from PIL import Image as Pillow

    if max(width, height) > _LONGEST_SIDE:
        return None
    file = io.BytesIO()
    Pillow.new("RGB", (width, height)).save(file, "JPEG", subsampling="4:4:4")
    return file.getvalue()


def _decode_regions(codec: Any, files: Blobs, windows: Windows, device: Any) -> list[Any]:
    """A (height, width, 3) tensor for each window, or None where the decoder refuses."""
    import torch

    streams = {}
    for index, corners in enumerate(windows.corners.tolist()):
        try:
            whole = codec.CodeStream(files[index])
            streams[index] = whole.get_sub_code_stream(region=codec.Region(*corners))
        except RuntimeError:
            continue  # The CPU path decodes it, or says what is wrong with it.
    crops: list[Any] = [None] * len(files)
    if not streams:
        return crops
    on_gpu = device.type == "cuda"
    with _decoders(os.getpid(), device.index).borrowed(codec) as decoder:
        pictures = decoder.decode(
            list(streams.values()),
            params=codec.DecodeParams(apply_exif_orientation=False),
            cuda_stream=torch.cuda.current_stream().cuda_stream if on_gpu else 0,
        )
    shapes = windows.extents.tolist()
    for index, picture in zip(streams, pictures, strict=True):
        if picture is not None and list(picture.shape) == [*shapes[index], 3]:
            crops[index] = torch.as_tensor(picture if on_gpu else np.array(picture), device=device)
    return crops


def _put(out: Any, rows: Ints, pictures: Any) -> None:
    if isinstance(out, list):
        for row, picture in zip(rows.tolist(), pictures, strict=True):
            out[row] = picture
        return
    import torch

    # As bytes, since torch indexes few unsigned types.
    places = upload(rows, out.device)
    out.view(torch.uint8).index_copy_(0, places, pictures.contiguous().view(torch.uint8))


def _as_arrays(pictures: Any) -> Any:
    if isinstance(pictures, list):
        return [_as_arrays(picture) for picture in pictures]
    import torch

    host = pictures.movedim(-3, -1).contiguous().to("cpu", non_blocking=True)
    if pictures.is_cuda:
        copied = torch.cuda.Event(blocking=True)  # The thread sleeps while it waits for this kind.
        copied.record()
        copied.synchronize()
    return host.numpy()


@cache
def _has_gpu() -> bool:
    import torch

    if not torch.cuda.is_available():
        log.warning("decoder='nvjpeg' finds no GPU, and runs on the CPU. 'auto' is faster there.")
    return torch.cuda.is_available()


class _Decoders:
    """A device's decoders. Each is dear to make, and serves one thread at a time."""

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._idle: list[Any] = []
        self._room = threading.Semaphore(_DECODERS_A_DEVICE)

    @contextmanager
    def borrowed(self, codec: Any) -> Iterator[Any]:
        with self._room:
            try:
                decoder = self._idle.pop()
            except IndexError:
                decoder = self._make(codec)
            try:
                yield decoder
            finally:
                self._idle.append(decoder)

    def _make(self, codec: Any) -> Any:
        # Each backend takes all that it can. Sharing by load would make an image's pixels depend
        # on its place in the batch, because the backends round differently.
        kinds = ["CPU_ONLY"] if self._device is None else ["HW_GPU_ONLY", "HYBRID_CPU_GPU"]
        return codec.Decoder(
            device_id=_NO_DEVICE if self._device is None else self._device,
            max_num_cpu_threads=min(_CPU_THREADS, os.cpu_count() or 1),
            backends=[codec.Backend(getattr(codec.BackendKind, kind), 1.0) for kind in kinds],
            options=":fancy_upsampling=1",
        )


@cache
def _decoders(pid: int, device: int | None) -> _Decoders:
    return _Decoders(device)
