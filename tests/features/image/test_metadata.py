"""EXIF as programs really write it, and PNG metadata of any size."""

import struct
import zlib

import numpy as np
import PIL.PngImagePlugin
import pytest
from numpy.testing import assert_array_equal
from pictures import decode, encode, scene

PREFIX = b"Exif\0\0"
PIXELS = scene(24, 16)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="8">' + b"<rdf:li>id</rdf:li>\n" * 100_000


def exif(orientation, gap=0):
    """Returns EXIF data with `gap` bytes of padding before its directory."""
    directory = struct.pack(">HHHIH2xI", 1, 0x0112, 3, 1, orientation, 0)
    return b"MM\0*" + (8 + gap).to_bytes(4) + bytes(gap) + directory


def with_segments(jpeg, *bodies):
    return (
        jpeg[:2] + b"".join(b"\xff\xe1" + (len(b) + 2).to_bytes(2) + b for b in bodies) + jpeg[2:]
    )


def with_chunk(kind, body, before):
    png = encode(PIXELS, "PNG")
    offset = png.index(before) - 4
    chunk = len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)
    return png[:offset] + chunk + png[offset:]


@pytest.mark.parametrize("progressive", [False, True])
def test_exif_with_repeated_prefixes_or_in_two_segments(progressive):
    jpeg, long_exif = encode(PIXELS, progressive=progressive), exif(8, gap=70_000)
    for bodies in (
        [PREFIX * 2 + exif(8)],
        [PREFIX * 3 + exif(8)],
        [PREFIX + long_exif[:60_000], PREFIX + long_exif[60_000:]],
    ):
        assert_array_equal(decode(with_segments(jpeg, *bodies)), np.rot90(decode(jpeg)))
    for broken in PREFIX * 2, PREFIX + long_exif[:100], PREFIX + b"no TIFF header":
        assert_array_equal(decode(with_segments(jpeg, broken)), decode(jpeg))


@pytest.mark.parametrize("prefixes", range(3))
def test_exif_in_a_png_with_prefixes(prefixes):
    data = with_chunk(b"eXIf", PREFIX * prefixes + exif(8), b"IDAT")
    assert_array_equal(decode(data), np.rot90(PIXELS))


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("kind", "head", "text", "rotations"),
    [
        (b"iCCP", b"printer\0\0", bytes(3 << 20), 0),
        (b"zTXt", b"workflow\0\0", b"{}" * (1 << 20), 0),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0", XMP, 1),
        (
            b"zTXt",
            b"Raw profile type exif\0\0",
            b"\nexif\n1\n" + exif(8).hex().encode() + b"\n00" * 500_000,
            1,
        ),
    ],
    ids=["profile", "text", "xmp", "exif"],
)
def test_a_png_with_large_metadata_decodes_upright(kind, head, text, rotations, before):
    limit = PIL.PngImagePlugin.MAX_TEXT_CHUNK
    data = with_chunk(kind, head + zlib.compress(text, 1), before)
    assert_array_equal(decode(data), np.rot90(PIXELS, rotations))
    assert limit == PIL.PngImagePlugin.MAX_TEXT_CHUNK < len(text)
