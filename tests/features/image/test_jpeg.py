"""Compares the native JPEG decoder with Pillow's libjpeg-turbo."""

import io
import shutil
import subprocess
import tarfile
from functools import partial

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pictures import (
    SAMPLINGS,
    batch,
    bilinear,
    boxes,
    cut,
    dataset,
    decode,
    distance,
    encode,
    jpeg,
    jpegs,
    on_both_paths,
    scene,
    upright,
)

import stoker
from stoker.features.image import pillow


@pytest.fixture
def native_only(monkeypatch):
    """Fails the test if a file falls back to Pillow, since the comparison would be vacuous."""
    monkeypatch.setattr(pillow, "read", lambda *_: pytest.fail("The file fell back to Pillow"))


def assert_matches_pillow(data, *crops, mode="RGB"):
    expected = np.atleast_3d(upright(data, mode))
    assert_array_equal(on_both_paths(lambda: decode(data, mode=mode)), expected, strict=True)
    for box in crops:
        ours = on_both_paths(lambda box=box: decode(data, mode=mode, crop=box))
        assert_array_equal(ours, cut(expected, box), strict=True)


@settings(max_examples=200)
@given(jpegs(st.integers(1, 70) | st.integers(150, 330)), st.data())
def test_pixels_match_pillow(native_only, data, draw):
    assert_matches_pillow(data, *(draw.draw(boxes(*upright(data).size)) for _ in range(2)))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tiny_images_and_their_edges(native_only, sampling):
    for width in (1, 2, 3, 4, 5, 6, 15, 16, 17, 33):
        for height in (1, 2, 3, 5, 16, 17):
            data = jpeg(width, height, sampling, noise=120, quality=95)
            assert_matches_pillow(data, (width - 1, height - 1, 1, 1))


@pytest.mark.parametrize("sampling", ["4:2:2", "4:2:0", "4:4:0"])
def test_crops_at_every_offset_in_an_mcu(native_only, sampling):
    data = jpeg(70, 70, sampling, noise=120, quality=90)
    assert_matches_pillow(
        data, *((at, at, side, side) for at in range(14, 34) for side in (1, 16, 32))
    )


@pytest.mark.parametrize("quality", [3, 50, 100])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_optimised_tables(native_only, sampling, quality):
    assert_matches_pillow(
        jpeg(203, 157, sampling, noise=5, quality=quality, optimize=True), (31, 40, 99, 100)
    )


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0"])
def test_a_flat_image_in_which_huffman_readers_never_synchronise(native_only, sampling):
    pixels = np.full((1100, 1500, 3), 77, np.uint8)
    pixels[-40:] = scene(1500, 40)
    assert_matches_pillow(encode(pixels, subsampling=sampling), (900, 1000, 300, 100))


@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_other_modes(native_only, sampling, mode):
    assert_matches_pillow(jpeg(61, 45, sampling), (3, 5, 41, 20), mode=mode)


@pytest.mark.skipif(not shutil.which("cjpeg"), reason="needs cjpeg to write these samplings")
@pytest.mark.parametrize(
    "factors", ["1x2", "1x2,1x2,1x2", "2x2,1x2,1x2", "2x2,2x1,1x1", "1x1,2x2,1x1", "4x1", "3x2"]
)
def test_unusual_sampling_factors(factors):
    ppm = encode(scene(75, 53), "PPM")
    for extra in ([], ["-grayscale"], ["-restart", "1"]):
        command = ["cjpeg", "-sample", factors, *extra]
        data = subprocess.run(command, input=ppm, capture_output=True, check=True).stdout
        assert_matches_pillow(data, (16, 16, 32, 16), (7, 9, 60, 41))


def without_segment(data, marker):
    offset = data.index(marker)
    return data[:offset] + data[offset + 2 + int.from_bytes(data[offset + 2 : offset + 4]) :]


def test_colour_space_follows_jfif_then_adobe_then_component_names(native_only):
    ycc, rgb = jpeg(24, 16, "4:4:4"), jpeg(24, 16, "rgb")
    jfif = ycc[2:20]
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
    for bare in without_segment(ycc, b"\xff\xe0"), without_segment(rgb, b"\xff\xee"):
        for segments in b"", jfif, adobe + b"\0", adobe + b"\1", jfif + adobe + b"\0":
            assert_matches_pillow(bare[:2] + segments + bare[2:])


def test_padding_and_trailing_bytes(native_only):
    data = jpeg(64, 48, restart=3)
    assert_matches_pillow(data + b"\xff\xd8 trailing bytes")
    assert_matches_pillow(data[:-2] + bytes(9) + b"\xff\xff" + data[-2:])
    assert_matches_pillow(
        data.replace(b"\xff\xd1", b"\xff\xff\xd1").replace(b"\xff\xc0", b"\xff\xff\xc0")
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("decoder", ["auto", "pillow"])
def test_a_wide_crop_under_each_exif_orientation(orientation, decoder):
    data = jpeg(90, 61, orientation=orientation)
    image, box = upright(data), (3, 20, 55, 9)
    assert_array_equal(decode(data, crop=box, decoder=decoder), cut(image, box))
    assert_array_equal(decode(data, crop=box, flip=1, decoder=decoder), cut(image, box)[:, ::-1])
    resized = decode(data, crop=box, size=(20, 33), flip=1, decoder=decoder)
    assert distance(resized, bilinear(image, box, (20, 33), flip=True)) < 0.5
    stored = PIL.Image.open(io.BytesIO(data))
    assert_array_equal(decode(data, orient=False, decoder=decoder), stored)


def test_orientation_in_xmp_or_in_broken_exif(native_only):
    assert_matches_pillow(jpeg(40, 24, xmp=b'<x tiff:Orientation="6"/>'))
    assert_matches_pillow(
        jpeg(40, 24, xmp=b"<tiff:Orientation>8</tiff:Orientation>", orientation=3)
    )
    assert decode(jpeg(40, 24, exif=b"Exif\0\0MM\0*\xff\xff\xff\xf0")).shape == (24, 40, 3)


@pytest.mark.parametrize("restart", [0, 4, 20, 90])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(500)], ids=["cut", "closed", "zeros"])
def test_truncation_is_an_error_whatever_the_crop(restart, ending):
    data = jpeg(320, 240, restart=restart, quality=90)
    for length in 700, len(data) // 2, len(data) - 30:
        for crop in None, (0, 0, 8, 8):
            with pytest.raises(stoker.DataError, match=r"row 0.*truncated"):
                decode(data[:length] + ending, crop=crop)


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_every_prefix_is_refused(options):
    data = jpeg(24, 17, **options)
    prefixes = dataset([data[:length] for length in range(len(data) - 2)] + [data], size=8)
    for row in range(len(prefixes) - 1):
        with pytest.raises(stoker.DataError):
            prefixes[row]


@pytest.mark.parametrize("progressive", [False, True])
@given(st.sampled_from([0, 5]), st.lists(st.tuples(st.integers(2, 9999), st.integers(0, 255))))
def test_damaged_files_have_the_same_outcome_with_and_without_simd(progressive, restart, changes):
    data = bytearray(jpeg(120, 90, restart=restart, quality=95, progressive=progressive))
    for at, byte in changes[:4]:
        data[at % len(data)] = byte

    def outcome():
        try:
            return decode(bytes(data), size=32, max_pixels=1 << 20)
        except stoker.DataError as error:
            return str(error)

    on_both_paths(outcome)


def test_an_image_does_not_depend_on_the_rest_of_the_batch():
    files = [
        jpeg(90 + 31 * n, 200 - 13 * n, SAMPLINGS[n % 6], n, optimize=n % 2) for n in range(12)
    ]
    together = batch(files, threads=3, size=(40, 56))
    for data, pixels in zip(files, together, strict=True):
        assert_array_equal(pixels, decode(data, size=(40, 56)))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("side", [160, 80, 40])
def test_dct_scaling_stays_close_and_can_be_turned_off(native_only, sampling, side):
    data, box = jpeg(803, 701, sampling, quality=90, orientation=6), (13, 101, 683, 700)
    expected = bilinear(upright(data), box, (side, side))
    scaled = on_both_paths(lambda: decode(data, crop=box, size=side))
    exact = decode(data, crop=box, size=side, dct_scaling=False)
    assert distance(exact, expected) < 0.3
    assert distance(exact, expected) < distance(scaled, expected) < (4 if "4:0" in sampling else 1)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("options", [{"quality": 100}, {"quality": 50, "optimize": True}])
def test_scaled_pixels_do_not_depend_on_restart_markers(native_only, sampling, options):
    """With frequent markers the decoder reads every symbol. Otherwise it skips unneeded ones."""
    marked, *others = (
        jpeg(403, 301, sampling, 0, 60, interval, **options) for interval in (3, 0, 131)
    )
    for box in (0, 0, 403, 301), (77, 41, 250, 200):
        for size in 48, 24, 12:
            expected = decode(marked, crop=box, size=size)
            for data in others:
                ours = on_both_paths(partial(decode, data, crop=box, size=size))
                assert_array_equal(ours, expected)


def test_an_invalid_huffman_code_decodes_as_zero(native_only):
    data = encode(np.full((32, 32), 128, np.uint8))
    # In the standard's tables: nine ones start no DC code, and 1010 ends a block.
    invalid_block, valid_block = "11111111101010101" + "1010", "110" + "10110" + "1010"
    bits = (valid_block + invalid_block) * 8
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")
    data = data[: data.index(b"\xff\xda") + 10] + scan + b"\xff\xd9"
    assert_matches_pillow(data, (9, 17, 20, 9))
    assert distance(decode(data, size=4), bilinear(upright(data), (0, 0, 32, 32), (4, 4))) < 1


def real_jpegs(shared):
    for path in sorted(shared.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg", ".mpo"):
            yield path.read_bytes()
        elif path.suffix == ".tar":
            with tarfile.open(path) as tar:
                yield from (tar.extractfile(m).read() for m in tar if m.name.endswith(".jpg"))


def test_real_jpegs(shared):
    rng, count = np.random.default_rng(0), 0
    for data in real_jpegs(shared):
        if b"\xff\xc1\x00\x11\x0c" in data:
            continue  # Pillow cannot decode 12-bit JPEG.
        size = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).size)
        corner = rng.integers(size)
        assert_matches_pillow(data, (*corner, *rng.integers(1, size - corner + 1)))
        count += 1
    assert count > 500
