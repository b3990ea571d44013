"""Rewrites a PNG's chunks, so that Pillow reads metadata that is very large or comes last."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# Text chunks that may hold an orientation. It comes near their start, so only a prefix is kept.
_ORIENTATION_KEYS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_MAX_TEXT_BYTES = 1 << 19


def without_metadata(data: bytes) -> bytes:
    """Returns the PNG without its profile and text, except text that may hold an orientation."""
    chunks: list[bytes | memoryview] = [SIGNATURE]
    keys_to_keep = set(_ORIENTATION_KEYS)
    for kind, body, chunk in _chunks(data):
        if kind not in (b"iCCP", *_TEXT_CHUNKS):
            chunks.append(chunk)
        else:
            key, _, text = bytes(body).partition(b"\0")
            if key in keys_to_keep:
                keys_to_keep.remove(key)
                chunks.append(_chunk(b"tEXt", key + b"\0" + _text_prefix(kind, text)))
    return b"".join(chunks)


def without_pixels(data: bytes) -> bytes:
    """Returns the PNG's header, followed by the metadata that Pillow finds only by decoding."""
    chunks: list[bytes | memoryview] = [SIGNATURE]
    in_header = True
    for kind, body, chunk in _chunks(data):
        in_header &= kind not in (b"IDAT", b"IEND")
        if in_header:
            chunks.append(chunk)
        elif kind in (b"fcTL", b"IEND"):  # The first frame ends here.
            break
        elif kind in (b"eXIf", *_TEXT_CHUNKS):  # Pillow ignores checksums after the header.
            chunks.append(_chunk(kind, bytes(body)))
    return b"".join([*chunks, _chunk(b"IDAT", b"")])


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, memoryview]]:
    """Yields each chunk's type, its body, and all its bytes."""
    view, offset = memoryview(data), len(SIGNATURE)
    while offset < len(data):
        # A chunk has a length, a type, a body and a checksum. All but the body take 4 bytes each.
        stop = offset + 12 + int.from_bytes(view[offset : offset + 4])
        yield data[offset + 4 : offset + 8], view[offset + 8 : stop - 4], view[offset:stop]
        offset = stop


def _chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _text_prefix(kind: bytes, body: bytes) -> bytes:
    """Returns up to `_MAX_TEXT_BYTES` of a text chunk's text, decompressed."""
    compressed = kind == b"zTXt" or (kind == b"iTXt" and body[:1] == b"\1")
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":  # Two flags, a language and a translated key come first.
        body = body[2:].split(b"\0", 2)[-1]
    text = (
        zlib.decompressobj().decompress(body, _MAX_TEXT_BYTES)
        if compressed
        else body[:_MAX_TEXT_BYTES]
    )
    # EXIF is written as lines of hexadecimal digits, so only complete lines are kept.
    return text if len(text) < _MAX_TEXT_BYTES else text.rpartition(b"\n")[0] or text
