"""Compares a GPU decoder with the CPU's on a few pictures, before it decodes any of the user's."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stoker.columns import Blobs, Ints, take
from stoker.errors import OptionError
from stoker.features.base import Context
from stoker.features.image import cpu
from stoker.features.image.device_resize import Windows
from stoker.features.image.gpu_backend import Backend
from stoker.features.image.options import DecodeOptions
from stoker.transforms.geometry import Geometry
from stoker.transforms.plan import Plan

DecodeWindows: TypeAlias = Callable[[Backend, Blobs, Windows], Iterator[tuple[Ints, Any]]]

_HEIGHT, _WIDTH, _OUTPUT_SIZE = 150, 203, 80
# Decoders round and interpolate colours differently, by a mean of about one level. A wrong colour
# matrix, or a crop that is off by one pixel, differs by more than twice this limit.
_MAX_MEAN_DIFFERENCE = 3.0


class _Case(NamedTuple):
    subsampling: str
    crop: tuple[int, int, int, int]  # Left, top, width and height.


# The first crop is the smallest, so a library that applies it to all cannot overrun a buffer.
_CASES = (
    _Case("grey", (32, 16, 64, 64)),
    _Case("4:4:4", (5, 51, 131, 70)),
    _Case("4:2:0", (77, 9, 99, 111)),
    _Case("4:2:2", (19, 33, 90, 75)),
    _Case("4:2:0", (101, 57, 102, 93)),
)
_FINDINGS = {
    "batches": "crops pictures wrongly in a batch",
    "colours": "gives wrong colours",
    "crops": "gives wrong pixels",
}


def check(backend: Backend, decode: DecodeWindows) -> None:
    """Raises `OptionError` with the reason, if the backend's pictures are not the CPU's."""
    files = Blobs.of(_picture(case.subsampling) for case in _CASES)
    context = Context(lambda *_: None, lambda: np.zeros(1, np.uint64), channels_first=True)
    expected, plans = [], []
    for index, case in enumerate(_CASES):
        options = DecodeOptions(Geometry.of(_OUTPUT_SIZE, crop=case.crop), _HEIGHT * _WIDTH)
        images, plan = cpu.decode(take(files, slice(index, index + 1)), options, None, context)
        expected.append(images[0].astype(float))
        plans.append(plan.table)
    sizes, upright = np.tile([_HEIGHT, _WIDTH], (len(_CASES), 1)), np.ones(len(_CASES), np.int64)
    windows = Windows.of(Plan(np.concatenate(plans)), sizes, upright)

    def differences(rows: Ints) -> Any:
        result = np.full(len(rows), np.inf)
        for indices, images in decode(backend, take(files, rows), windows[rows]):
            for index, image in zip(indices.tolist(), images.cpu().numpy(), strict=True):
                result[index] = np.abs(image - expected[rows[index]]).mean()
        return result

    rows = np.arange(len(_CASES))
    together = differences(rows)
    if together[worst := int(together.argmax())] <= _MAX_MEAN_DIFFERENCE:
        return
    is_wrong_alone = np.concatenate([differences(row) for row in rows[:, None]])
    is_wrong_alone = is_wrong_alone > _MAX_MEAN_DIFFERENCE
    is_only_colour = is_wrong_alone[1:].all() and not is_wrong_alone[0]
    fault = "colours" if is_only_colour else "crops" if is_wrong_alone.any() else "batches"
    picture = f"a {_CASES[worst].subsampling} test picture"
    finding = f"{_FINDINGS[fault]}: {picture} is off by a mean of {together[worst]:.0f} levels"
    if np.isinf(together[worst]):
        finding, fault = f"refuses {picture}", ""
    raise OptionError(
        f"On {backend.device}, {backend.library} {finding}. "
        f"{backend.remedies.get(fault, 'Update it and the driver')}, or use decoder='auto'."
    )


def _picture(subsampling: str) -> bytes:
    """Returns a JPEG with strong, smooth colours, and a fine pattern that shows any shift."""
    from PIL import Image as Pillow

    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    luma = 98 + 60 * ((x // 3 * 5 + y // 3 * 3) % 7 < 3)
    planes = luma, 128 + 50 * np.sin(x / 23 + y / 41), 128 + 60 * np.cos(y / 19 - x / 37)
    bands = [Pillow.fromarray(plane.astype(np.uint8)) for plane in planes]
    if subsampling == "grey":
        bands[0].save(file := io.BytesIO(), "JPEG", quality=95)
    else:
        image = Pillow.merge("YCbCr", bands)
        image.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=subsampling)
    return file.getvalue()
