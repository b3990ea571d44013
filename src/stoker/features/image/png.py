"""Strips PNG colour profiles and text that are larger than Pillow's global limits allow."""

from __future__ import annotations

import zlib

_METADATA_CHUNKS = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
# Text chunks that may hold an orientation. It comes near their start, so only a prefix is kept.
_ORIENTATION_KEYS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_MAX_TEXT_BYTES = 1 << 19


def without_metadata(data: bytes) -> bytes:
    """Returns the PNG without its profile and text, except text that may hold an orientation."""
    chunks, offset, keys_to_keep = [data[:8]], 8, set(_ORIENTATION_KEYS)
    while offset < len(data):
        # A chunk has a length, a type, a body and a checksum. All but the body take 4 bytes each.
        kind, stop = (
            data[offset + 4 : offset + 8],
            offset + 12 + int.from_bytes(data[offset : offset + 4]),
        )
        if kind not in _METADATA_CHUNKS:
            chunks.append(data[offset:stop])
        else:
            key, _, body = data[offset + 8 : stop - 4].partition(b"\0")
            if key in keys_to_keep:
                keys_to_keep.remove(key)
                chunks.append(_text_chunk(key, _text_prefix(kind, body)))
        offset = stop
    return b"".join(chunks)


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


def _text_chunk(key: bytes, text: bytes) -> bytes:
    chunk = b"tEXt" + key + b"\0" + text
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
