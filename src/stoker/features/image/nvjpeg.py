"""Decodes JPEG on an NVIDIA GPU with nvImageCodec, or with its CPU backend if there is no GPU."""

from __future__ import annotations

import logging
import os
from typing import Any, ClassVar

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.errors import require
from stoker.features.image.gpu_backend import Backend, Failure

log = logging.getLogger("stoker")

_NO_DEVICE = -99999  # The device number that tells nvImageCodec not to use CUDA.
_CPU_THREADS = 4


class NvJpeg(Backend):
    library = "nvImageCodec"
    remedies: ClassVar = {"crops": "Install nvJPEG 13.2 or later"}

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._codec = require("nvidia.nvimgcodec", "nvjpeg")

    def decode_regions(self, files: Blobs, corners: Ints) -> list[Any]:
        import torch

        codec, streams = self._codec, {}
        crops: list[Any] = [Failure.UNKNOWN] * len(files)
        for index, region in enumerate(corners.tolist()):
            try:
                stream = codec.CodeStream(files[index])
                streams[index] = stream.get_sub_code_stream(region=codec.Region(*region))
            except RuntimeError:
                continue  # The CPU path decodes it or reports the error.
        if not streams:
            return crops
        on_gpu = self.device.type == "cuda"
        with self._decoder() as decoder:
            try:
                images = decoder.decode(
                    list(streams.values()),
                    params=codec.DecodeParams(apply_exif_orientation=False),
                    cuda_stream=torch.cuda.current_stream().cuda_stream if on_gpu else 0,
                )
            except RuntimeError as error:
                # The whole call fails if there is no memory for its results. The caller retries.
                log.warning("nvImageCodec failed on %d files: %s", len(streams), str(error))
                return crops
        shapes = (corners[:, 2:] - corners[:, :2]).tolist()
        for index, image in zip(streams, images, strict=True):
            if image is not None and list(image.shape) == [*shapes[index], 3]:
                pixels = image if on_gpu else np.array(image)
                crops[index] = torch.as_tensor(pixels, device=self.device)
        return crops

    def _new_decoder(self) -> Any:
        codec, index = self._codec, self.device.index
        # Each backend takes every image that it supports. Backends round differently, so balancing
        # the load would make an image's pixels depend on its position in the batch.
        kinds = ["CPU_ONLY"] if index is None else ["HW_GPU_ONLY", "HYBRID_CPU_GPU"]
        return codec.Decoder(
            device_id=_NO_DEVICE if index is None else index,
            # The calling thread decodes too, so it is left a core.
            max_num_cpu_threads=min(_CPU_THREADS, max(len(os.sched_getaffinity(0)) - 1, 1)),
            backends=[codec.Backend(getattr(codec.BackendKind, kind), 1.0) for kind in kinds],
            # Colour is interpolated as libjpeg does it. Without the second option, nvJPEG before
            # 13.2 refuses every crop of a subsampled file, because the crop's edge may differ.
            options=":fancy_upsampling=1 :enable_roi_fancy_upsampling=1",
        )
