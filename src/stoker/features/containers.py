"""Media files in memory, as FFmpeg sees them. It is never allowed to open anything else."""

from __future__ import annotations

import io
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.errors import DataError, require
from stoker.features.truncation import EBML, is_cut

# Formats that hold their own media. Playlists and the like (hls, dash, concat) name other files.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,yuv4mpegpipe,"
    "flac,mp3,aac,ac3,eac3,wav,w64,aiff,caf,au,nistsphere,wv,amr"
)
# The largest frame that FFmpeg may decode while it looks at a file.
_PROBE_PIXELS = 1 << 26
_LARGEST_BLOCK = 1 << 31


class MemoryFile:
    """A file object on a buffer. `io.BytesIO` would copy all of it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def read(self, count: int) -> bytes:
        piece = self._data[self._at : self._at + count]
        self._at += len(piece)
        return piece.tobytes()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def tell(self) -> int:
        return self._at


def pyav() -> Any:
    return require("av", "media")


@contextmanager
def ffmpeg_errors() -> Iterator[None]:
    """FFmpeg reports bad data with system error numbers too, but it only ever reads memory."""
    try:
        yield
    except pyav().FFmpegError as error:
        errors = pyav().error
        if isinstance(error, errors.OptionNotFoundError | errors.FilterNotFoundError):
            raise
        if isinstance(error, MemoryError):
            # FFmpeg says the same of an absurd count in a header, since it refuses any block of
            # over 2 GiB. If the machine cannot give such a block, this raises MemoryError.
            np.empty(_LARGEST_BLOCK, np.uint8)
        raise DataError(
            f"it is damaged or of an unsupported kind (FFmpeg: {error.strerror}). "
            "Encode it again, or leave it out"
        ) from None


def cut_short() -> DataError:
    return DataError("it is cut short. Copy it again, or leave it out")


def check_duration(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise DataError(
            f"it lasts {seconds:,.1f} s or more, past the limit of {limit:,g} s. "
            "Raise max_duration, or split the file"
        )


def check_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"it would decode to {size:,} bytes or more, past the limit of {limit:,}. "
            "Ask for clips, fewer frames or a smaller size, or raise max_bytes"
        )


def open_container(data: memoryview, probe: bool = True) -> Any:
    """Without `probe`, a file whose header describes its streams is opened with no trial decode."""
    if not len(data):
        raise DataError("the file is empty. Copy it again, or leave it out")
    if is_cut(data):
        raise cut_short()
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if not probe and (bytes(data[:4]) == EBML or bytes(data[4:8]) == b"ftyp"):
        options["codec_whitelist"] = "none"
    av = pyav()
    # PyAV 18 refuses tags that are not UTF-8 unless told otherwise. Later ones accept them.
    tags = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    return av.open(
        MemoryFile(data),
        "r",
        options={"max_pixels": str(_PROBE_PIXELS)},
        container_options=options,
        **tags,
    )


def close_with(owner: object, container: Any) -> None:
    """A container and its streams form a cycle. Left to the garbage collector, it would keep the
    file's bytes, its decoder's frames and any threads of the decoder for a long while."""
    weakref.finalize(owner, container.close).atexit = False


def main_stream(container: Any, kind: str, index: int | None) -> Any:
    """The "audio" or "video" stream at `index`, or else the one that a player would choose, if
    any. Others are not read."""
    av, streams = pyav(), container.streams
    if index is not None and (index >= len(streams) or streams[index].type != kind):
        kinds = ", ".join(f"{stream.index} is {stream.type}" for stream in streams)
        raise DataError(f"its stream {index} is not {kind} ({kinds}). Change stream=")
    chosen = streams.best(kind) if index is None else streams[index]
    if chosen is None or chosen.disposition & av.stream.Disposition.attached_pic:
        return None
    if chosen.codec_context is None:
        raise DataError(f"FFmpeg has no decoder for its {kind}. Encode it again, or leave it out")
    for stream in container.streams:
        if stream.index != chosen.index:
            stream.discard = av.stream.Discard.all
    chosen.codec_context.thread_count = 1  # The loader's threads each take a file.
    if is_mp4(container) and len(entries := chosen.index_entries):
        last = entries[len(entries) - 1]
        if last.pos + last.size > container.size:
            raise cut_short()
    return chosen


def is_mp4(container: Any) -> bool:
    return container.format.name.startswith("mov,")
