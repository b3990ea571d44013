"""Images that are not baseline JPEG, which Pillow decodes."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import batch, bilinear, cut, decode, distance, encode, scene, upright

import stoker

from support import write_tar


def png16(pixels):
    """Writes a 16-bit PNG by hand, because Pillow writes 16 bits only for grey."""

    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_exact_or_scaled_but_never_clipped(channels):
    pixels = np.random.default_rng(0).integers(39000, 41000, (12, 20, channels), np.uint16)
    data, rgb = png16(pixels), pixels[:, :, [0, 1, 2] if channels > 2 else [0, 0, 0]]
    assert_array_equal(decode(data, mode=None), pixels, strict=True)
    assert_array_equal(decode(data, dtype="uint16"), rgb, strict=True)
    assert_array_equal(decode(data, dtype="uint16", crop=(2, 3, 5, 4)), cut(rgb, (2, 3, 5, 4)))
    assert_allclose(decode(data), rgb / 257, atol=1)
    assert_allclose(decode(data, dtype="float32"), rgb / 65535, atol=1e-6)
    assert_allclose(decode(data, mode="L", dtype="uint16", size=1), 40000, atol=150)
    opacity = pixels[:, :, -1] if channels % 2 == 0 else 65535
    assert_array_equal(decode(data, mode="RGBA", dtype="uint16")[:, :, 3], opacity)


def test_cmyk_ycck_and_a_png_named_jpeg(tmp_path):
    cmyk = encode(PIL.Image.fromarray(scene(40, 30)).convert("CMYK"))
    transform_offset = cmyk.index(b"Adobe") + 11
    files = [
        cmyk,
        cmyk[:transform_offset] + b"\2" + cmyk[transform_offset + 1 :],
        encode(scene(40, 30), "PNG"),
    ]
    shard = write_tar(tmp_path / "a.tar", {f"{n}.JPEG": data for n, data in enumerate(files)})
    for row, data in zip(stoker.open(shard).decode(jpeg=stoker.Image()), files, strict=True):
        assert_array_equal(row["jpeg"], np.asarray(upright(data)), strict=True)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("I", "TIFF"),
        ("F", "TIFF"),
    ],
)
def test_mode_none_keeps_the_stored_channels_and_dtype(mode, format):
    data = encode(PIL.Image.fromarray(scene(21, 13)).convert(mode), format)
    expected = np.atleast_3d(PIL.Image.open(io.BytesIO(data)))
    assert_array_equal(decode(data, mode=None), expected, strict=True)
    assert batch([data, data], mode=None, size=5).shape == (2, 5, 5, expected.shape[2])


def test_palette_indices_are_never_blended():
    mask = PIL.Image.fromarray((scene(50, 40)[:, :, 0] > 128) * np.uint8(7)).convert("P")
    assert np.unique(decode(encode(mask, "PNG"), mode=None, size=33)).tolist() == [0, 7]


def test_transparent_colours_do_not_bleed():
    pixels = np.dstack([scene(50, 40), (scene(50, 40, 1)[:, :, 0] > 128) * np.uint8(255)])
    data, box = encode(pixels, "PNG"), (3, 4, 40, 30)
    ours = decode(data, mode="RGBA", crop=box, size=17, flip=1)
    assert distance(ours, bilinear(upright(data, "RGBA"), box, (17, 17), flip=True)) == 0


def test_postscript_is_never_run():
    with pytest.raises(stoker.DataError, match="not an image in a known format"):
        decode(encode(scene(8, 8), "EPS"))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "TGA", "JPEG2000"])
def test_other_formats_complete_and_truncated(format):
    data = encode(scene(40, 30), format)
    assert_array_equal(decode(data), upright(data))
    for length in 0, 20, len(data) // 2:
        with pytest.raises(stoker.DataError, match="row 0"):
            decode(data[:length], crop=(0, 0, 1, 1))


def test_pillows_own_pixel_limit_is_ignored(monkeypatch):
    data = encode(scene(40, 30), "PNG")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(data).shape == (30, 40, 3)


def test_every_real_image_decodes_or_gives_a_clear_error(shared):
    paths = [path for path in (shared / "images").rglob("*") if path.is_file()]
    for path in paths:
        data = path.read_bytes()
        if path.name == "monkey12.jpg":
            with pytest.raises(stoker.DataError, match="12-bit"):
                decode(data)
        elif decode(data, mode=None).dtype == np.uint16:
            assert_allclose(decode(data), decode(data, dtype="uint16") / 257, atol=1)
        else:
            for mode in "RGB", "RGBA", "L":
                assert_array_equal(decode(data, mode=mode), np.atleast_3d(upright(data, mode)))
    assert len(paths) > 60


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("block_size", [1 << 16, 1 << 24])
def test_a_large_image_in_one_block_of_pillows_memory_or_in_several(mode, block_size):
    pixels = np.random.default_rng(0).integers(256, size=(401, 701, len(mode)), dtype=np.uint8)
    data = encode(PIL.Image.frombytes(mode, (701, 401), pixels), "TIFF")
    usual_size, box = PIL.Image.core.get_block_size(), (300, 200, 401, 201)
    PIL.Image.core.set_block_size(block_size)
    try:
        whole, resized = decode(data, mode=None), decode(data, crop=box, size=50)
    finally:
        PIL.Image.core.set_block_size(usual_size)
    assert_array_equal(whole, pixels)
    assert_allclose(resized, bilinear(upright(data), box, (50, 50)), atol=1)
