"""Creates image files for tests, and computes the expected results with Pillow."""

import io
from contextlib import contextmanager

import numpy as np
import PIL.Image
import PIL.ImageOps
from hypothesis import strategies as st

import stoker
from stoker import _native
from stoker.columns import Blobs
from stoker.extend import Source

SAMPLINGS = ["grey", "4:4:4", "4:2:2", "4:2:0", "4:4:0", "rgb"]


def scene(width, height, seed=0, noise=20):
    """Smooth colours with hard edges and noise, so that blocks differ widely in length."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((width, height))).astype(np.int16)
    pixels[height // 3 : height // 2, width // 4 :] ^= 0xFF
    grain = rng.integers(-noise, noise + 1, pixels.shape, np.int16)
    grain[:, : width // 5] = 0
    return (pixels + grain).clip(0, 255).astype(np.uint8)


def encode(pixels, format="JPEG", orientation=None, **options):
    image = pixels if isinstance(pixels, PIL.Image.Image) else PIL.Image.fromarray(pixels)
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x0112] = orientation  # This is the Orientation tag.
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def jpeg(width, height, sampling="4:2:0", seed=0, noise=20, restart=0, **options):
    options["restart_marker_blocks"] = restart
    if sampling == "4:4:0":
        # Pillow cannot write 4:4:0. A transposed 4:2:2 image has as many blocks, so patch the
        # size and the sampling factors in its SOF0 segment.
        data = encode(scene(height, width, seed, noise), subsampling="4:2:2", **options)
        height_offset = data.index(b"\xff\xc0\x00\x11\x08") + 5
        frame = height.to_bytes(2) + width.to_bytes(2) + b"\x03\x01\x12"
        return data[:height_offset] + frame + data[height_offset + 7 :]
    pixels = scene(width, height, seed, noise)
    if sampling == "grey":
        return encode(pixels[:, :, 0], **options)
    if sampling == "rgb":
        return encode(pixels, keep_rgb=True, **options)
    return encode(pixels, subsampling=sampling, **options)


def jpegs(sides, quality=(5, 100), noise=(0, 4, 30, 120)):
    return st.builds(
        jpeg,
        sides,
        sides,
        st.sampled_from(SAMPLINGS),
        seed=st.integers(0, 9),
        noise=st.sampled_from(noise),
        restart=st.sampled_from([0, 0, 0, 1, 2, 7, 25, 64, 300]),
        quality=st.integers(*quality),
    )


@st.composite
def boxes(draw, width, height):
    left, top = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    return left, top, draw(st.integers(1, width - left)), draw(st.integers(1, height - top))


def upright(data, mode="RGB"):
    """Decodes a file with Pillow, and applies its EXIF orientation."""
    image = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    if mode != "RGBA":
        image.info.pop("transparency", None)
    return image.convert(mode)


def cut(pixels, box):
    """Crops an image to the box (left, top, width, height)."""
    left, top, width, height = box
    return np.asarray(pixels)[top : top + height, left : left + width]


def bilinear(image, box, size, flip=False):
    """Crops and resizes a Pillow image as torchvision does. `size` is (height, width)."""
    left, top, width, height = map(int, box)
    part = image.crop((left, top, left + width, top + height))
    pixels = np.atleast_3d(part.resize(size[::-1], PIL.Image.Resampling.BILINEAR))
    return pixels[:, ::-1] if flip else pixels


def distance(ours, theirs):
    """The mean absolute difference."""
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean()


class ImageSource(Source):
    """Image files in memory, as the field `image`."""

    def __init__(self, files):
        self.values, self.features = list(files), {"image": stoker.Image()}

    def __len__(self):
        return len(self.values)

    def read(self, rows, fields, reading):
        return {name: Blobs.of(self.values[row] for row in rows) for name in fields}


def dataset(files, **options):
    return stoker.open(ImageSource(files)).decode(image=stoker.Image(**options))


def decode(data, **options):
    return dataset([data], **options)[0]["image"]


def batch(files, seed=0, threads=1, **options):
    """Decodes all the files as one batch. The same seed gives the same crops."""
    data = files if isinstance(files, stoker.Dataset) else dataset(files, **options)
    return next(iter(stoker.Loader(data, len(data), seed=seed, threads=threads)))["image"]


@contextmanager
def portable():
    """Turns off the native code's AVX2 paths inside the block."""
    _native.force_portable(True)
    try:
        yield
    finally:
        _native.force_portable(False)


def on_both_paths(work):
    """Calls `work` with and without AVX2, checks that the results agree, and returns one."""
    with portable():
        portable_result = work()
    np.testing.assert_array_equal(result := work(), portable_result, strict=True)
    return result
