"""Detects binary formats by their first bytes. Text formats have no such signature."""

import re

import numpy as np

from stoker.columns import Ints
from stoker.formats.frames import split_frames
from stoker.formats.layout.sampling import read_heads
from stoker.storage.files import Files

_HEAD_BYTES = 512
# The first match wins, because images, audio and video share some containers.
_SIGNATURES = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff{4}.{3}\0\x10\0\0\0",
    "webdataset": rb".{257}ustar",
    "recordio": rb"\x0a\x23\xd7\xce",
    "array_record": rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",
    "images": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP|.{4}ftyp(avif|hei[cx])",
    "audio": rb"RIFF.{4}WAVE|FORM.{4}AIF|fLaC|ID3[\x02-\x04]|OggS\0|NIST_1A|.{4}ftypM4[AB]",
    "videos": rb".{4}ftyp|\x1a\x45\xdf\xa3|RIFF.{4}AVI |FLV\x01|\0\0\x01\xba|"
    rb"G\x40[\0\x11].{185}G.{187}G",
}


def format_by_content(files: Files, numbers: Ints) -> str | None:
    """Returns the format of these files, or None unless they all have the same known one."""
    formats = {*map(_format_of, read_heads(files, numbers, _HEAD_BYTES))} if len(numbers) else set()
    return formats.pop() if len(formats) == 1 else None


def _format_of(head: bytes) -> str | None:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return name
    # A TFRecord file starts with a length and the checksum of that length.
    return "tfrecord" if split_frames("tfrecord", np.frombuffer(head[:12], "u1")).exact else None
