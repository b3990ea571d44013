"""Decodes JPEG on a GPU: chooses the library, and passes the files that it refuses to the CPU."""

from __future__ import annotations

import io
import logging
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take
from stoker.errors import OptionError, require
from stoker.features.base import Context
from stoker.features.image import cpu, device_resize, gpu_check
from stoker.features.image.device_convert import convert_on_device
from stoker.features.image.device_resize import Windows, upload
from stoker.features.image.gpu_backend import Backend, Failure, wait_for_stream
from stoker.features.image.nvjpeg import NvJpeg
from stoker.features.image.options import DecodeOptions
from stoker.features.image.rocjpeg import RocJpeg
from stoker.order.keys import Keys
from stoker.transforms.plan import Plan

log = logging.getLogger("stoker")

_MAX_JPEG_SIDE = 65500
# Decoded crops are resized and dropped once they take this much of the device's memory.
_CHUNK_BYTES = 512 << 20

# The backends that have passed their check, by process, decoder and device.
_backends: dict[tuple[int, str, Any], Backend] = {}
_locks: dict[int, threading.Lock] = {}  # By process, because a fork may copy a lock that is held.


def decode(
    decoder: str, files: Blobs, options: DecodeOptions, keys: Keys | None, context: Context
) -> tuple[Column, Plan]:
    """Like `cpu.decode`, to which it passes the files that the GPU's library cannot decode."""
    if (backend := _backend(decoder)) is None:
        return cpu.decode(files, options, keys, context)
    import torch

    device, headers = backend.device, cpu.read_headers(files, options)
    plan = options.geometry.plan(headers.sizes, keys)
    supported = headers.baseline & (options.mode == "RGB")
    supported &= ~headers.stores_rgb | backend.decodes_stored_rgb
    supported[supported] = _has_end_marker(take(files, np.flatnonzero(supported)))
    supported[list(options.geometry.size_errors(headers.sizes, options.max_pixels))] = False
    out: Any = [None] * len(files)
    if (size := options.geometry.size) and options.channels:
        shape = len(files), options.channels, *size
        out = torch.empty(shape, dtype=getattr(torch, options.dtype), device=device)

    output, is_decoded = options.output(channels_first=True), np.zeros(len(files), bool)
    rows = np.flatnonzero(supported)
    windows = Windows.of(plan[rows], headers.sizes[rows], headers.orientation[rows])
    for indices, images in _decode_windows(backend, take(files, rows), windows):
        _store(out, rows[indices], convert_on_device(images, output))
        is_decoded[rows[indices]] = True

    if len(cpu_rows := np.flatnonzero(~is_decoded)):
        cpu_keys = None if keys is None else keys[cpu_rows]
        cpu_context = replace(context.subset(cpu_rows), channels_first=True)
        images, cpu_plan = cpu.decode(take(files, cpu_rows), options, cpu_keys, cpu_context)
        plan.table[cpu_rows] = cpu_plan.table
        for index, image in enumerate(images):
            _store(out, cpu_rows[index : index + 1], upload(image[None], device))
    return (out if context.channels_first else _to_numpy(out)), plan


def _gpu_maker() -> str | None:
    """Returns "NVIDIA" or "AMD", or None if torch finds no GPU."""
    import torch

    return ("AMD" if torch.version.hip else "NVIDIA") if torch.cuda.is_available() else None


def _current_device() -> Any:
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _backend(decoder: str) -> Backend | None:
    """Returns the checked backend for this thread's device, or None to decode on the CPU."""
    require("torch", "torch")
    maker = _gpu_maker()
    if decoder == "rocjpeg" and maker != "AMD":
        raise OptionError(
            "decoder='rocjpeg' needs an AMD GPU and torch's build for ROCm, but torch finds "
            f"{'an NVIDIA' if maker else 'no'} GPU. Use decoder='gpu' to take what is present."
        )
    if decoder == "nvjpeg" and maker == "AMD":
        raise OptionError("decoder='nvjpeg' cannot use an AMD GPU. Use 'rocjpeg' or 'gpu'.")
    if maker is None:
        _warn_of_no_gpu(decoder)
        if decoder == "gpu":
            return None
    kind, device = RocJpeg if maker == "AMD" else NvJpeg, _current_device()
    if (key := (os.getpid(), kind.library, device)) not in _backends:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _backends:
                backend = kind(device)
                gpu_check.check(backend, _decode_windows)
                _backends[key] = backend
    return _backends[key]


@cache
def _warn_of_no_gpu(decoder: str) -> None:
    log.warning("decoder=%r finds no GPU, and runs on the CPU. Use 'auto' there.", decoder)


def _decode_windows(backend: Backend, files: Blobs, windows: Windows) -> Iterator[tuple[Ints, Any]]:
    """Yields the indices of some files and their resized pictures. Refused files are left out."""
    for chunk in np.split(np.arange(len(files)), _chunk_boundaries(windows)):
        crops = _decode_with_retry(backend, take(files, chunk), windows.corners[chunk])
        chunk = chunk[np.array([not isinstance(crop, Failure) for crop in crops], bool)]
        crops = [crop for crop in crops if not isinstance(crop, Failure)]
        for indices, images in device_resize.resize(crops, windows[chunk]):
            yield chunk[indices], images


def _has_end_marker(files: Blobs) -> Any:
    """Whether each file ends with JPEG's end-of-image marker, FF D9.

    Files without it go to the CPU, since decoding a region may not notice truncation.
    """
    ends = files.starts + files.lengths
    return (files.data[ends - 2] == 0xFF) & (files.data[ends - 1] == 0xD9)


def _chunk_boundaries(windows: Windows) -> Ints:
    """Returns the indices that split the windows into chunks of about `_CHUNK_BYTES`."""
    total_bytes = np.cumsum(3 * windows.extents.prod(axis=1))
    return np.flatnonzero(np.diff(total_bytes // _CHUNK_BYTES)) + 1


def _decode_with_retry(backend: Backend, files: Blobs, corners: Ints) -> list[Any]:
    """Like `Backend.decode_regions`, but the cause of a failure is always the file.

    Decoding also fails when the GPU runs out of memory. Falling back to the CPU then would make an
    image's pixels depend on what else the GPU holds. So torch's cached memory is released, a blank
    image of the same size is decoded to prove that memory suffices, and the file is retried.
    """
    import torch

    crops = backend.decode_regions(files, corners)
    for index in [index for index, crop in enumerate(crops) if crop is Failure.UNKNOWN]:
        torch.cuda.empty_cache()
        file, region = take(files, slice(index, index + 1)), corners[index : index + 1]
        height, width = _native.image_headers(file, False, 3)[0, :2].tolist()
        blank = _blank_jpeg(width, height)
        if blank and backend.decode_regions(Blobs.of([blank]), region)[0] is Failure.UNKNOWN:
            raise MemoryError(
                f"{backend.library} cannot decode even a blank JPEG of {width} x {height} pixels, "
                "so the GPU is probably out of memory. Leave more of it free, or use "
                "decoder='auto'."
            )
        (crops[index],) = backend.decode_regions(file, region)
    return crops


def _blank_jpeg(width: int, height: int) -> bytes | None:
    """Returns a black JPEG of this size, or None if libjpeg cannot write one so large."""
    from PIL import Image as Pillow

    if max(width, height) > _MAX_JPEG_SIDE:
        return None
    file = io.BytesIO()
    Pillow.new("RGB", (width, height)).save(file, "JPEG", subsampling="4:4:4")
    return file.getvalue()


def _store(out: Any, rows: Ints, images: Any) -> None:
    """Writes images to these rows of `out`, which is a list or a tensor."""
    if isinstance(out, list):
        for row, image in zip(rows.tolist(), images, strict=True):
            out[row] = image
        return
    import torch

    # Copy as bytes, because torch can index few unsigned dtypes.
    indices = upload(rows, out.device)
    out.view(torch.uint8).index_copy_(0, indices, images.contiguous().view(torch.uint8))


def _to_numpy(images: Any) -> Any:
    """Copies channels-first tensors to the host as channels-last arrays."""
    if isinstance(images, list):
        return [_to_numpy(image) for image in images]
    host = images.movedim(-3, -1).contiguous().to("cpu", non_blocking=True)
    wait_for_stream(images.device)
    return host.numpy()
