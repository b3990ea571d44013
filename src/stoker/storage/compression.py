"""Chooses the codec of each compressed file, and the conversion of text that is not UTF-8."""

from __future__ import annotations

import codecs
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, check_choice
from stoker.storage.archives.store import deflated_members
from stoker.storage.decompression import MEMBER
from stoker.storage.expanded import ExpandedFiles
from stoker.storage.files import Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.scans import Result, scan_shards

SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bzip2",
    ".xz": "xz",
}


def plain_name(name: str) -> str:
    """Returns a file's name in lower case, without its compression suffix."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in SUFFIXES:
        return stem + suffix
    return stem + ".tar" if suffix == ".tgz" else stem


def expand(files: Files, compression: str | None = "infer", encoding: str = "utf-8") -> Files:
    """Returns the same files, with the plain bytes in place of the compressed ones.

    With `compression="infer"`, each file's suffix decides. Text in another `encoding` is read as
    UTF-8. Nothing is expanded yet, so the result's `sizes` are known only after `open_index`.
    """
    check_choice("compression", compression, ["infer", None, *dict.fromkeys(SUFFIXES.values())])
    charset = _encoding_to_convert(encoding)
    file_codecs = [
        SUFFIXES.get(os.path.splitext(name)[1].lower()) if compression == "infer" else compression
        for name in files.each_name()
    ]
    for number in np.flatnonzero(deflated_members(files)).tolist():
        file_codecs[number] = file_codecs[number] or MEMBER
    return ExpandedFiles.of(files, file_codecs, charset) if charset or any(file_codecs) else files


def expand_measured(files: Files) -> Files:
    """Like `expand`, for a format that needs the plain sizes before it has an index of its own."""
    if (plain := expand(files)) is not files:
        open_index("sizes", 1, plain, _build_sizes, by_shard=True)
    return plain


def _scan_nothing(files: Files, number: int) -> Result:
    return {}


def _build_sizes(files: Files, writer: IndexWriter) -> dict[str, Any]:
    deque(scan_shards(files, writer, _scan_nothing), 0)
    return {}  # Every index of expanded files holds their measurements.


def expand_declared(files: Files, file_codecs: Sequence[str | None], sizes: Ints) -> Files:
    """Like `expand`, for a format that states each file's codec and plain size, and has no index.

    The codecs may also be "brotli" and "snappy". A size is verified when its file is expanded.
    """
    return ExpandedFiles.of(files, file_codecs, None, sizes) if any(file_codecs) else files


def _encoding_to_convert(encoding: str) -> str | None:
    """Returns the encoding's standard name, or None for UTF-8."""
    try:
        "".encode(encoding)  # This raises for a codec that is not a text encoding.
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise OptionError(
            f'encoding={encoding!r} is not known. Try "cp1252" or "utf-16".'
        ) from None
    return None if name in ("utf-8", "utf-8-sig") else name
