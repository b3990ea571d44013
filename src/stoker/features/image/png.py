"""PNG files whose colour profile or text is larger than Pillow's process-wide limits allow."""

from __future__ import annotations

import zlib

_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
# The texts that may state an orientation. It comes near their start, so the rest is dropped.
_WITH_ORIENTATION = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_KEPT_BYTES = 1 << 19


def without_metadata(data: bytes) -> bytes:
    """The same picture, with no profile and with only the text that may turn it upright."""
    chunks, at, wanted = [data[:8]], 8, set(_WITH_ORIENTATION)
    while at < len(data):
        kind, stop = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind not in _METADATA:
            chunks.append(data[at:stop])
        else:
            key, _, body = data[at + 8 : stop - 4].partition(b"\0")
            if key in wanted:
                wanted.remove(key)
                chunks.append(_text_chunk(key, _start_of_text(kind, body)))
        at = stop
    return b"".join(chunks)


def _start_of_text(kind: bytes, body: bytes) -> bytes:
    compressed = kind == b"zTXt" or (kind == b"iTXt" and body[:1] == b"\1")
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":  # Two flags, a language and a translated key come first.
        body = body[2:].split(b"\0", 2)[-1]
    text = zlib.decompressobj().decompress(body, _KEPT_BYTES) if compressed else body[:_KEPT_BYTES]
    # EXIF is written as lines of hexadecimal digits, which must stay whole.
    return text if len(text) < _KEPT_BYTES else text.rpartition(b"\n")[0] or text


def _text_chunk(key: bytes, text: bytes) -> bytes:
    chunk = b"tEXt" + key + b"\0" + text
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
