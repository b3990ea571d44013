"""TIFF files of any number type and any count of bands, written by tifffile."""

import io
import sys

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from pictures import batch, decode, encode, scene, upright
from recordings import decode as decode_with

import stoker
from stoker.features.image import from_spec
from stoker.features.image.device_normalize import Uint8Image


def tiff(array, photometric="minisblack", extra=None, planes=False, orientation=1, **options):
    bands = array.shape[2]
    if bands > 1:
        options["planarconfig"] = "separate" if planes else "contig"
        options["extrasamples"] = extra or [0] * (bands - (3 if photometric == "rgb" else 1))
    stored = array[:, :, 0] if bands == 1 else array.transpose(2, 0, 1) if planes else array
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(
        file := io.BytesIO(), stored, photometric=photometric, extratags=tags, **options
    )
    return file.getvalue()


def noise(bands, low=0, high=1, dtype="float32"):
    return np.random.default_rng(bands).uniform(low, high, (6, 9, bands)).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">", "compression": "lzw"}, {"planes": True, "tile": (16, 16)}]
)
def test_mode_none_gives_every_band_as_stored(dtype, options):
    for bands, photometric in (
        (1, "minisblack"),
        (2, "minisblack"),
        (3, "rgb"),
        (4, "rgb"),
        (13, "minisblack"),
    ):
        array = noise(bands, 0 if dtype[0] == "u" else -100, 120, dtype)
        assert_array_equal(decode(tiff(array, photometric, **options), mode=None), array)


def test_bands_are_cropped_resized_and_normalised():
    array = noise(7, high=255, dtype="uint8")
    data, box = tiff(array), (2, 1, 5, 4)
    assert_array_equal(decode(data, mode=None, crop=box, flip=1), array[1:5, 2:7][:, ::-1])
    assert_allclose(decode(data, mode=None, mean=0.5, std=2), (array / 255 - 0.5) / 2, atol=1e-6)
    resized = batch([data, data], mode=None, size=3)
    assert_allclose(resized[1][:, :, 6:], decode(tiff(array[:, :, 6:]), mode="L", size=3), atol=1)


def test_a_mode_takes_the_bands_that_are_colours():
    array = noise(5, high=65535, dtype="uint16")
    assert_array_equal(decode(tiff(array, "rgb"), dtype="uint16"), array[:, :, :3])
    with_alpha = tiff(array, "rgb", extra=[2, 0])
    assert_array_equal(decode(with_alpha, mode="RGBA", dtype="uint16"), array[:, :, :4])
    with pytest.raises(stoker.DataError, match=r"5 bands.*mode=None"):
        decode(tiff(array))


@pytest.mark.parametrize("bands", [1, 3])
def test_floats_from_0_to_1_mean_black_to_white(bands):
    array = noise(bands)
    data, rgb = tiff(array, "rgb" if bands == 3 else "minisblack"), np.arange(3) % bands
    assert_allclose(decode(data), array[:, :, rgb] * 255, atol=0.501)
    assert_array_equal(decode(data, dtype="float32"), array[:, :, rgb])
    assert (decode(data, mode="RGBA")[:, :, 3] == 255).all()
    luma_weights = [0.299, 0.587, 0.114]
    assert_allclose(
        decode(data, mode="L", dtype="float32")[:, :, 0], array[:, :, rgb] @ luma_weights, atol=1e-6
    )


def test_a_pillow_image_of_floats_is_not_black():
    image = decode_with(from_spec("pill"), tiff(array := noise(1)))
    assert_allclose(np.asarray(image), array[:, :, 0] * 255, atol=0.501)


def test_premultiplied_colours_are_divided_by_their_opacity():
    array = noise(4, 0.1, 1)
    stored = np.dstack([array[:, :, :3] * array[:, :, 3:], array[:, :, 3]])
    assert_allclose(
        decode(tiff(stored, "rgb", [1]), mode="RGBA", dtype="float32"), array, atol=1e-6
    )


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (noise(1, high=900), "floats from"),
        (noise(1, low=-1), "floats from"),
        (noise(1) * np.float32("nan"), "floats from nan"),
        (noise(1, -500, 500, "int16"), "no usual scale"),
        (noise(1, 0, 1e6, "uint32"), "no usual scale"),
    ],
)
def test_numbers_of_unknown_scale_are_never_clipped(array, cause):
    for options in {}, {"dtype": "float32"}, {"mode": None, "dtype": "uint8"}:
        with pytest.raises(stoker.DataError, match=f"{cause}.*mode=None"):
            decode(tiff(array), **options)


def test_twelve_bits_are_scaled_to_the_full_range():
    array = noise(1, high=4095, dtype="uint16")
    data = tiff(array, bitspersample=12)
    assert_array_equal(decode(data, mode=None), array)
    assert_allclose(decode(data, mode="L"), array / 4095 * 255, atol=0.51)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_only_if_asked(orientation):
    pixels = scene(9, 6)
    oriented = np.asarray(upright(encode(pixels, "PNG", orientation)))
    for planes, array in (False, pixels), (True, pixels * np.uint16(257)):
        data = tiff(array, "rgb", planes=planes, orientation=orientation)
        assert_array_equal(decode(data), oriented)
        assert_array_equal(decode(data, orient=False), pixels)


def test_limits_truncation_and_a_missing_library(monkeypatch):
    data = tiff(noise(6), compression="lzw")
    with pytest.raises(stoker.DataError, match="max_pixels"):
        decode(data, mode=None, max_pixels=53)
    with pytest.raises(stoker.DataError, match="cut short"):
        decode(data[:-20], mode=None)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match="'tiff' extra"):
        decode(data, mode=None)


def test_normalize_on_device_refuses_to_lose_bit_depth():
    uint8_feature = Uint8Image.of(stoker.Image(mean=0.5))
    assert_array_equal(
        decode_with(uint8_feature, encode(scene(9, 6), "PNG")), scene(9, 6), strict=True
    )
    with pytest.raises(ValueError, match=r"normalize_on_device.*uint16"):
        decode_with(uint8_feature, tiff(noise(3, high=65535, dtype="uint16"), "rgb"))
