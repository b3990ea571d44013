"""The decoders that `stoker.Image(decoder=...)` can name. Each is a module, imported on use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Protocol

from stoker.columns import Blobs, Column
from stoker.features.base import Context
from stoker.order.keys import Keys
from stoker.transforms.geometry import Plan

if TYPE_CHECKING:
    from stoker.features.image.feature import Image

DECODERS = {
    "auto": "stoker.features.image.cpu",
    "pillow": "stoker.features.image.cpu",
    "nvjpeg": "stoker.features.image.nvjpeg",
}


class Decoder(Protocol):
    def decode(
        self, files: Blobs, image: Image, keys: Keys | None, context: Context
    ) -> tuple[Column, Plan]:
        """The pictures that `image` asks for, and the plan that was carried out.

        The plan comes from `image.geometry.plan(upright sizes, keys)`. A bad file is reported
        with `context.reject`, and any placeholder stands for it.
        """


def decoder_named(name: str) -> Decoder:
    return importlib.import_module(DECODERS[name])
