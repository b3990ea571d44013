"""Native PNG and WebP decoding gives Pillow's pixels, and leaves unusual files to Pillow."""

import io
import struct
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal
from pictures import batch, cut, dataset, decode, encode, on_both_paths, scene, upright

import stoker
from stoker import _native
from stoker.columns import Blobs
from stoker.features.image import pillow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

PIXELS = scene(24, 16)
ALPHA = np.dstack([PIXELS, scene(24, 16, 1)[:, :, 0]])
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # For each of PNG's colour types.
LAYOUTS = [(kind, 8) for kind in SAMPLES] + [(kind, bits) for kind in (0, 3) for bits in (1, 2, 4)]
GEOMETRIES = {}, {"size": 9, "resize": 11, "crop": "center"}, {"size": (5, 31), "flip": 1}


def chunk(kind, body=b""):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def png(width, height, data, kind=2, bits=8, before=b"", after=b"", interlace=0):
    """Returns a PNG with this compressed data, in two chunks, between two groups of others."""
    header = chunk(b"IHDR", struct.pack(">IIBB2xB", width, height, bits, kind, interlace))
    parts = chunk(b"IDAT", data[:7]) + chunk(b"IDAT", data[7:])
    return b"\x89PNG\r\n\x1a\n" + header + before + parts + after + chunk(b"IEND")


def random_rows(rng, width, height, kind=2, bits=8, filters=range(5)):
    """Any bytes are valid rows, if each starts with a filter type."""
    length = -(-width * SAMPLES[kind] * bits // 8)
    # Small differences give the ties that the Paeth filter must break correctly.
    spread = rng.choice([2, 128])
    rows = rng.integers(-spread, spread, (height, 1 + length)).astype(np.uint8)
    rows[:, 0] = rng.choice(filters, height)
    return rows


def png_with(before=b"", after=b""):
    return png(
        24, 16, zlib.compress(b"".join(b"\0" + bytes(row) for row in PIXELS)), 2, 8, before, after
    )


def exif(*entries, header=b"MM\0*"):
    """Returns EXIF data with entries of a tag, a type, a count and a 16-bit value."""
    directory = b"".join(struct.pack(">HHIH2x", *entry) for entry in entries)
    return header + (8).to_bytes(4) + len(entries).to_bytes(2) + directory + bytes(4)


def turn(orientation):
    return 0x0112, 3, 1, orientation


@contextmanager
def natively():
    with mock.patch.object(pillow, "read", side_effect=AssertionError("left to Pillow")):
        yield


def outcome(data, **options):
    """Returns the pixels, or the reason why the file is bad."""
    try:
        return decode(data, **options)
    except stoker.DataError as error:
        return str(error)


def assert_as_pillow(data, **options):
    ours, theirs = (outcome(data, decoder=name, **options) for name in ("auto", "pillow"))
    assert_array_equal(ours, theirs, strict=True)
    return ours


@pytest.mark.parametrize(("kind", "bits"), LAYOUTS)
def test_every_png_layout_and_filter_with_any_crop(kind, bits):
    rng = np.random.default_rng([kind, bits])
    sizes = (1, 1), (1, 47), (50, 1), (16, 15), (33, 16), (101, 46), (67, 31)
    for (width, height), filters in zip(sizes, [range(5)] * 5 + [[4], [0, 2]], strict=True):
        data = zlib.compress(random_rows(rng, width, height, kind, bits, filters))
        # Some indices lie beyond the palette.
        palette = chunk(b"PLTE", rng.bytes(3 * (2**bits - 1))) if kind == 3 else b""
        data = png(width, height, data, kind, bits, palette)
        left, top = int(rng.integers(width)), int(rng.integers(height))
        box = left, top, 1 + (width - left) // 2, 1 + (height - top) // 2
        for mode in "RGB", "L":
            expected = np.atleast_3d(upright(data, mode))
            with natively():
                assert_array_equal(on_both_paths(lambda: decode(data, mode=mode)), expected)  # noqa: B023
                assert_array_equal(decode(data, mode=mode, crop=box), cut(expected, box))


def usual_files():
    image = PIL.Image.fromarray(PIXELS)
    files = {mode: encode(image.convert(mode), "PNG") for mode in ("1", "L", "P", "RGB")}
    return files | {
        "LA": encode(ALPHA[:, :, 2:], "PNG"),
        "RGBA": encode(ALPHA, "PNG"),
        "clear colour": encode(image, "PNG", transparency=tuple(PIXELS[0, 0].tolist())),
        "clear grey": encode(PIXELS[:, :, 0], "PNG", transparency=int(PIXELS[0, 0, 0])),
        "clear palette": encode(image.convert("P"), "PNG", transparency=bytes(range(200))),
        "profile": encode(image, "PNG", icc_profile=bytes(500), dpi=(72, 72), orientation=1),
        "lossy": encode(scene(23, 17), "WEBP"),
        "lossless": encode(PIXELS, "WEBP", lossless=True),
        "lossy alpha": encode(ALPHA, "WEBP", xmp=XMP.replace(b"6", b"1")),
        "lossless alpha": encode(ALPHA, "WEBP", lossless=True),
        "metadata": encode(PIXELS, "WEBP", orientation=1, xmp=XMP, icc_profile=bytes(33)),
    }


def unusual_files():
    frames = {"save_all": True, "append_images": [PIL.Image.fromarray(scene(24, 16, 1))]}
    rows = random_rows(np.random.default_rng(0), 1, 1)
    return {
        "16 bits": encode(PIXELS[:, :, 0].astype(np.uint16) * 200, "PNG"),
        "interlaced": png(1, 1, zlib.compress(rows), interlace=1),
        "no palette": png(3, 1, zlib.compress(rows), kind=3),
        "more rows": png(1, 1, zlib.compress(bytes(rows) * 2)),
        "no end": encode(PIXELS, "PNG")[:-12],
        "animated PNG": encode(PIXELS, "PNG", **frames),
        "animated WebP": encode(PIXELS, "WEBP", **frames),
    }


USUAL, UNUSUAL = usual_files(), unusual_files()


@pytest.mark.parametrize("name", [*USUAL, *UNUSUAL])
def test_every_mode_gives_the_pixels_of_the_pillow_decoder(name):
    data = (USUAL | UNUSUAL)[name]
    for mode in "RGB", "L", "RGBA", None:
        for geometry in GEOMETRIES:
            assert not isinstance(assert_as_pillow(data, mode=mode, **geometry), str)
    assert_as_pillow(data, size=7, mean=0.4, std=0.2, orient=False)


@pytest.mark.parametrize("bits", [2, 8])
def test_palette_indices_are_decoded_natively_and_never_blended(bits):
    ids = np.random.default_rng(0).integers(4, size=(37, 50), dtype=np.uint8)
    mask = PIL.Image.fromarray(ids).convert("P")
    files = [encode(mask, "PNG", bits=bits)] * 20
    options = {"mode": None, "size": (21, 60), "crop": "random", "flip": 0.5, "vflip": 0.5}
    expected = batch(files, decoder="pillow", **options)
    with natively():
        assert_array_equal(decode(files[0], mode=None)[:, :, 0], ids)
        assert_array_equal(batch(files, **options), expected)
    for edge in range(20, 60):
        assert_as_pillow(files[0], mode=None, resize=edge, size=17, crop="center")


def test_a_batch_of_mixed_files_needs_pillow_only_for_the_unusual_ones():
    options = {"size": 12, "crop": "random", "flip": 0.5}
    usual = [*USUAL.values()]
    expected = batch(usual, decoder="pillow", **options)
    with natively():
        assert_array_equal(batch(usual, threads=3, **options), expected)
    files = [*UNUSUAL.values(), *usual]
    assert_array_equal(batch(files, **options), batch(files, decoder="pillow", **options))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_every_orientation(format):
    for orientation in range(1, 10):
        data = encode(PIXELS, format, orientation)
        assert_array_equal(decode(data, crop=(2, 3, 9, 5)), cut(upright(data), (2, 3, 9, 5)))
        assert_array_equal(decode(data, orient=False), PIL.Image.open(io.BytesIO(data)))
        assert_as_pillow(data, size=(5, 31))


EXIF_BLOCKS = [
    b"",
    exif(),
    exif(turn(8)),
    exif(turn(0)),
    exif(turn(8))[:-7],
    exif(turn(8), turn(3)),
    exif(turn(8), header=b"MM*\0"),
    exif(turn(8), header=b"nope"),
    exif((0x0112, 3, 2, 8)),
    exif((0x0112, 1, 1, 0x0800)),
    exif((0x010F, 2, 9, 5), turn(8)),  # The first entry's value lies outside the data.
    b"Exif\0\0" * 3 + exif(turn(8)),
]
METADATA_CHUNKS = [
    *(chunk(b"eXIf", block) for block in EXIF_BLOCKS),
    chunk(b"eXIf", exif(turn(8))) + chunk(b"eXIf", exif(turn(3))),
    chunk(b"tEXt", b"exif\0" + exif(turn(8))),
    chunk(b"tEXt", b"Raw profile type exif\0\nexif\n26\n" + exif(turn(8)).hex().encode()),
    chunk(b"tEXt", b"XML:com.adobe.xmp\0" + XMP),
    chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP)),
    chunk(b"zTXt", b"notes\0\0" + zlib.compress(bytes(2 << 20))),
    chunk(b"zTXt", b"notes\0\0not compressed"),
]


@pytest.mark.parametrize("xmp", [b"", XMP])
def test_odd_metadata_turns_a_picture_as_in_pillow_and_the_header_says_so(xmp):
    text = chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp) if xmp else b""
    files = [encode(PIXELS, "WEBP", exif=block, xmp=xmp, lossless=True) for block in EXIF_BLOCKS]
    for chunks in METADATA_CHUNKS:
        files += png_with(text + chunks), png_with(text, chunks), png_with(chunks, text)
    rotations = {1: 0, 8: 1, 3: 2, 6: 3}
    for data in files:
        height, width, orientation = pillow.read_header(data, True, 1000)
        pixels = assert_as_pillow(data)
        assert_array_equal(pixels, np.rot90(PIXELS, rotations[orientation]))
        draws = stoker.Image().draws(Blobs.of([data]), None)
        assert pixels.shape[:2] == (height, width) == tuple(draws.sizes[0])
        assert draws.orientation[0] == orientation


@pytest.mark.parametrize("bands", [3, 5])
def test_the_header_of_a_turned_tiff(bands):
    tags = {"photometric": "rgb", "planarconfig": "contig", "extratags": [(0x0112, "H", 1, 6)]}
    tifffile.imwrite(file := io.BytesIO(), np.zeros((16, 24, bands), np.uint8), **tags)
    for orient, expected in (True, (24, 16, 6)), (False, (16, 24, 1)):
        assert pillow.read_header(file.getvalue(), orient, 1000) == expected
        assert decode(file.getvalue(), mode=None, orient=orient).shape[:2] == expected[:2]


def test_damage_below_the_crop_makes_a_bad_sample():
    rows = random_rows(np.random.default_rng(0), 24, 40)
    stored = zlib.compress(rows, 0)
    unknown_filter = rows.copy()
    unknown_filter[-1, 0] = 5
    damaged = stored[:-50], stored[:-9] + b"?" + stored[-8:], zlib.compress(unknown_filter)
    files = [png(24, 40, data) for data in damaged]
    for options in {}, {"lossless": True}:
        # The lengths are corrected, so that only decoding finds the cut.
        data = bytearray(encode(scene(64, 64), "WEBP", **options)[:-100])
        data[4:8], data[16:20] = (struct.pack("<I", len(data) - start) for start in (8, 20))
        files.append(bytes(data))
    for data in files:
        assert "row 0" in assert_as_pillow(data, crop=(0, 0, 1, 1))


def mutated(data, rng):
    """Returns the file cut short, or with a byte changed. A PNG's checksums are often corrected."""
    if rng.random() < 0.15:
        return data[: rng.integers(len(data))]
    # Headers and metadata are near the ends.
    offset = rng.choice([rng.integers(len(data)), rng.integers(60), -rng.integers(1, 60)])
    changed = bytearray(data)
    changed[offset % len(data)] ^= 1 << rng.integers(8)
    start = 8 if data.startswith(b"\x89PNG") and rng.random() < 0.7 else len(data)
    while start < len(data):
        stop = start + 8 + int.from_bytes(data[start : start + 4])
        changed[stop : stop + 4] = zlib.crc32(changed[start + 4 : stop]).to_bytes(4)
        start = stop + 4
    return bytes(changed)


@pytest.mark.parametrize("name", USUAL)
def test_a_mutated_file_has_the_same_pixels_or_error_as_with_pillow(name):
    rng = np.random.default_rng(0)
    for _ in range(25):
        assert_as_pillow(mutated(USUAL[name], rng), size=8, max_pixels=10_000)


def test_a_very_wide_png_is_left_to_pillow():
    file = encode(np.full((1, (1 << 20) + 1), 77, np.uint8), "PNG")
    assert not _native.image_headers(Blobs.of([file]), True).any()
    assert_array_equal(decode(file, size=2), np.full((2, 2, 3), 77))


def test_a_large_picture_is_refused_before_it_is_decoded():
    for name in "RGB", "lossless":
        assert "max_pixels" in assert_as_pillow(USUAL[name], max_pixels=24 * 16 - 1)
    assert "max_pixels" in assert_as_pillow(png(1 << 20, 1 << 20, zlib.compress(bytes(99))), size=8)


def test_real_files_give_the_pixels_of_the_pillow_decoder(shared):
    paths = [path for path in (shared / "images").rglob("*") if path.suffix in (".png", ".webp")]
    files = [path.read_bytes() for path in paths]
    for mode in "RGB", None:
        ours, theirs = (
            dataset(files, mode=mode, size=40, decoder=name) for name in ("auto", "pillow")
        )
        for row in range(len(files)):
            assert_array_equal(ours[row]["image"], theirs[row]["image"], str(paths[row]))
    assert len(paths) > 20
