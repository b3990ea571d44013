"""Opens media files with FFmpeg, which is never allowed to open other files or URLs."""

from __future__ import annotations

import io
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.errors import DataError, require
from stoker.features.on_demand import Data, LazyBytes
from stoker.features.truncation import EBML_MAGIC, is_truncated

# Only self-contained formats are allowed. Playlists (hls, dash, concat) refer to other files.
_ALLOWED_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,yuv4mpegpipe,"
    "flac,mp3,aac,ac3,eac3,wav,w64,aiff,caf,au,nistsphere,wv,amr"
)
# The largest frame that FFmpeg may decode while it probes a file.
_MAX_PROBE_PIXELS = 1 << 26
_FFMPEG_MAX_ALLOCATION = 1 << 31


class MemoryFile:
    """A read-only file object over a buffer. `io.BytesIO` would copy the whole buffer."""

    def __init__(self, data: Data) -> None:
        self._data, self._position = data, 0

    def read(self, count: int) -> bytes:
        try:
            chunk = self._data[self._position : self._position + count]
        except BaseException as error:
            if not isinstance(self._data, LazyBytes):
                raise
            self._data.failure = error  # libsndfile and FFmpeg would print it, and carry on.
            return b""
        self._position += len(chunk)
        return chunk.tobytes()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._data))[whence] + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position


def pyav() -> Any:
    """Imports PyAV, or raises an error that names the extra to install."""
    return require("av", "media")


@contextmanager
def ffmpeg_errors() -> Iterator[None]:
    """Converts FFmpeg's errors to `DataError`.

    That includes errors with a system error number: FFmpeg only reads memory here, so the data
    caused them.
    """
    try:
        yield
    except pyav().FFmpegError as error:
        errors = pyav().error
        if isinstance(error, errors.OptionNotFoundError | errors.FilterNotFoundError):
            raise
        if isinstance(error, MemoryError):
            # FFmpeg refuses any allocation over 2 GiB, so an absurd count in a damaged header also
            # looks like lack of memory. If memory really is short, this call raises MemoryError.
            np.empty(_FFMPEG_MAX_ALLOCATION, np.uint8)
        raise DataError(
            f"it is damaged or of an unsupported kind (FFmpeg: {error.strerror}). "
            "Encode it again, or leave it out"
        ) from None


def truncated_error() -> DataError:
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


def open_container(data: Data, probe: bool = True) -> Any:
    """Opens a media file. Without `probe`, MP4 and Matroska files skip FFmpeg's trial decode."""
    if not len(data):
        raise DataError("the file is empty. Copy it again, or leave it out")
    if is_truncated(data):
        raise truncated_error()
    container_options = {"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "none"}
    if not probe and is_indexed_container(data):
        container_options["codec_whitelist"] = "none"
    av = pyav()
    # By default, PyAV 18 refuses tags that are not UTF-8. Later versions accept them.
    tag_options = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    return av.open(
        MemoryFile(data),
        "r",
        options={"max_pixels": str(_MAX_PROBE_PIXELS)},
        container_options=container_options,
        **tag_options,
    )


def close_with(owner: object, container: Any) -> None:
    """Closes `container` as soon as `owner` is freed.

    A container and its streams form a reference cycle. Left to the garbage collector, they would
    keep the file's bytes and the decoder's frames and threads alive for a long time.
    """
    weakref.finalize(owner, container.close).atexit = False


def is_indexed_container(data: Data) -> bool:
    """Whether this is an MP4 or Matroska file, which describes its streams and their positions."""
    return bytes(data[:4]) == EBML_MAGIC or bytes(data[4:8]) == b"ftyp"


def select_stream(container: Any, kind: str, index: int | None) -> Any:
    """Returns the "audio" or "video" stream to decode, and tells FFmpeg to skip the others.

    If `index` is None, this is the stream that a player would choose. The result is None if the
    file has no such stream. Cover art does not count as video.
    """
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
    chosen.codec_context.thread_count = 1  # The loader decodes several files in parallel.
    if is_mp4(container) and len(entries := chosen.index_entries):
        last_entry = entries[len(entries) - 1]
        if last_entry.pos + last_entry.size > container.size:
            raise truncated_error()
    return chosen


def is_mp4(container: Any) -> bool:
    return container.format.name.startswith("mov,")
