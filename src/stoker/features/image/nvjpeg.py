"""Decodes JPEG on an NVIDIA GPU with nvImageCodec, or with its CPU backend if there is no GPU."""

from __future__ import annotations

import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Column, Ints, take
from stoker.errors import require
from stoker.features.base import Context
from stoker.features.image import cpu, device_resize
from stoker.features.image.device_convert import convert_on_device
from stoker.features.image.device_resize import Windows, upload
from stoker.features.image.options import DecodeOptions
from stoker.order.keys import Keys
from stoker.transforms.plan import Plan

log = logging.getLogger("stoker")

_NO_DEVICE = -99999  # The device number that tells nvImageCodec not to use CUDA.
# While one decoder waits for the GPU, another can parse. More decoders only cost memory.
_MAX_DECODERS_PER_DEVICE = 3
_CPU_THREADS = 4
_MAX_JPEG_SIDE = 65500
# Decoded crops are resized and dropped once they take this much of the device's memory.
_CHUNK_BYTES = 512 << 20


def decode(
    files: Blobs, options: DecodeOptions, keys: Keys | None, context: Context
) -> tuple[Column, Plan]:
    """Like `cpu.decode`, to which it passes the files that nvImageCodec cannot decode."""
    nvimgcodec, torch = require("nvidia.nvimgcodec", "nvjpeg"), require("torch", "nvjpeg")
    device = (
        torch.device("cuda", torch.cuda.current_device()) if _has_gpu() else torch.device("cpu")
    )
    headers = cpu.read_headers(files, options)
    plan = options.geometry.plan(headers.sizes, keys)
    supported = headers.baseline & (options.mode == "RGB")
    supported[supported] = _has_end_marker(take(files, np.flatnonzero(supported)))
    supported[list(options.geometry.size_errors(headers.sizes, options.max_pixels))] = False
    out: Any = [None] * len(files)
    if (size := options.geometry.size) and options.channels:
        shape = len(files), options.channels, *size
        out = torch.empty(shape, dtype=getattr(torch, options.dtype), device=device)

    output = options.output(channels_first=True)
    rows = np.flatnonzero(supported)
    windows = Windows.of(plan[rows], headers.sizes[rows], headers.orientation[rows])
    for chunk in np.split(np.arange(len(rows)), _chunk_boundaries(windows)):
        crops = _decode_with_retry(nvimgcodec, take(files, rows[chunk]), windows[chunk], device)
        is_decoded = np.array([crop is not None for crop in crops], bool)
        supported[rows[chunk[~is_decoded]]] = False
        chunk, crops = chunk[is_decoded], [crop for crop in crops if crop is not None]
        for indices, images in device_resize.resize(crops, windows[chunk]):
            _store(out, rows[chunk[indices]], convert_on_device(images, output))

    if len(cpu_rows := np.flatnonzero(~supported)):
        cpu_keys = None if keys is None else keys[cpu_rows]
        cpu_context = replace(context.subset(cpu_rows), channels_first=True)
        images, cpu_plan = cpu.decode(take(files, cpu_rows), options, cpu_keys, cpu_context)
        plan.table[cpu_rows] = cpu_plan.table
        for index, image in enumerate(images):
            _store(out, cpu_rows[index : index + 1], upload(image[None], device))
    return (out if context.channels_first else _to_numpy(out)), plan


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


def _decode_with_retry(nvimgcodec: Any, files: Blobs, windows: Windows, device: Any) -> list[Any]:
    """Like `_decode_regions`, but None always means that the file itself is unsupported.

    Decoding also fails when the GPU runs out of memory. Falling back to the CPU then would make an
    image's pixels depend on what else the GPU holds. So torch's cached memory is released, a blank
    image of the same size is decoded to prove that memory suffices, and the file is retried.
    """
    import torch

    crops = _decode_regions(nvimgcodec, files, windows, device)
    for index in [index for index, crop in enumerate(crops) if crop is None]:
        torch.cuda.empty_cache()
        row_slice = slice(index, index + 1)
        height, width = _native.image_headers(take(files, row_slice), False, 3)[0, :2].tolist()
        blank = _blank_jpeg(width, height)
        if (
            blank
            and _decode_regions(nvimgcodec, Blobs.of([blank]), windows[row_slice], device)[0]
            is None
        ):
            raise MemoryError(
                f"nvImageCodec cannot decode even a blank JPEG of {width} x {height} pixels, so "
                "the GPU is probably out of memory. Leave more of it free, or use decoder='auto'."
            )
        (crops[index],) = _decode_regions(
            nvimgcodec, take(files, row_slice), windows[row_slice], device
        )
    return crops


def _blank_jpeg(width: int, height: int) -> bytes | None:
    """Returns a black JPEG of this size, or None if libjpeg cannot write one so large."""
    from PIL import Image as Pillow

    if max(width, height) > _MAX_JPEG_SIDE:
        return None
    file = io.BytesIO()
    Pillow.new("RGB", (width, height)).save(file, "JPEG", subsampling="4:4:4")
    return file.getvalue()


def _decode_regions(nvimgcodec: Any, files: Blobs, windows: Windows, device: Any) -> list[Any]:
    """Returns a (height, width, 3) tensor for each window, or None where decoding fails."""
    import torch

    streams = {}
    for index, corners in enumerate(windows.corners.tolist()):
        try:
            stream = nvimgcodec.CodeStream(files[index])
            streams[index] = stream.get_sub_code_stream(region=nvimgcodec.Region(*corners))
        except RuntimeError:
            continue  # The CPU path decodes it or reports the error.
    crops: list[Any] = [None] * len(files)
    if not streams:
        return crops
    on_gpu = device.type == "cuda"
    with _decoder_pool(os.getpid(), device.index).acquire(nvimgcodec) as decoder:
        try:
            images = decoder.decode(
                list(streams.values()),
                params=nvimgcodec.DecodeParams(apply_exif_orientation=False),
                cuda_stream=torch.cuda.current_stream().cuda_stream if on_gpu else 0,
            )
        except RuntimeError as error:
            # The whole call fails if there is no memory for its results. The caller retries.
            log.warning("nvImageCodec failed on %d files: %s", len(streams), str(error))
            return crops
    shapes = windows.extents.tolist()
    for index, image in zip(streams, images, strict=True):
        if image is not None and list(image.shape) == [*shapes[index], 3]:
            crops[index] = torch.as_tensor(image if on_gpu else np.array(image), device=device)
    return crops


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
    import torch

    host = images.movedim(-3, -1).contiguous().to("cpu", non_blocking=True)
    if images.is_cuda:
        copied = torch.cuda.Event(blocking=True)  # A blocking event sleeps instead of spinning.
        copied.record()
        copied.synchronize()
    return host.numpy()


@cache
def _has_gpu() -> bool:
    import torch

    if not torch.cuda.is_available():
        log.warning("decoder='nvjpeg' finds no GPU, and runs on the CPU. 'auto' is faster there.")
    return torch.cuda.is_available()


class _DecoderPool:
    """A device's decoders. Each is expensive to create, and serves one thread at a time."""

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._idle: list[Any] = []
        self._slots = threading.Semaphore(_MAX_DECODERS_PER_DEVICE)

    @contextmanager
    def acquire(self, nvimgcodec: Any) -> Iterator[Any]:
        with self._slots:
            try:
                decoder = self._idle.pop()
            except IndexError:
                decoder = self._create(nvimgcodec)
            try:
                yield decoder
            finally:
                self._idle.append(decoder)

    def _create(self, nvimgcodec: Any) -> Any:
        # Each backend takes every image that it supports. Backends round differently, so balancing
        # the load would make an image's pixels depend on its position in the batch.
        kinds = ["CPU_ONLY"] if self._device is None else ["HW_GPU_ONLY", "HYBRID_CPU_GPU"]
        return nvimgcodec.Decoder(
            device_id=_NO_DEVICE if self._device is None else self._device,
            # The calling thread decodes too, so it is left a core.
            max_num_cpu_threads=min(_CPU_THREADS, max(len(os.sched_getaffinity(0)) - 1, 1)),
            backends=[
                nvimgcodec.Backend(getattr(nvimgcodec.BackendKind, kind), 1.0) for kind in kinds
            ],
            # Colour is interpolated as libjpeg does it. Without the second option, nvJPEG before
            # 13.2 refuses every crop of a subsampled file, because the crop's edge may differ.
            options=":fancy_upsampling=1 :enable_roi_fancy_upsampling=1",
        )


@cache
def _decoder_pool(pid: int, device: int | None) -> _DecoderPool:
    """Returns the device's pool. `pid` is in the cache key, so a forked process gets its own."""
    return _DecoderPool(device)
