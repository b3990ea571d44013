"""Type stubs for the Rust extension. Each section is documented in its file in rust/python/src."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Bytes, Ints
from stoker.storage.files import Files

# order

def permute(indices: Ints, lengths: Ints | int, keys: NDArray[np.uint64] | int) -> Ints: ...
def mix(keys: NDArray[np.uint64] | int, values: Ints | int, count: int) -> NDArray[np.uint64]: ...

# mixing

def blend_draws(
    slots: Ints, offsets: Ints, lanes: int, first_period: int, key: int
) -> tuple[Ints, Ints]: ...
def blend_counts(slots: int, offsets: Ints, lanes: int, period: int, key: int) -> Ints: ...
def released_blend_draws(slots: Ints, offsets: Ints, lanes: int, key: int) -> tuple[Ints, Ints]: ...
def best_fit(sizes: Ints, length: int) -> Ints: ...
def place_pieces(slots: Ints, counts: Ints, sizes: Ints, length: int) -> list[Ints]: ...
def copy_runs(
    sources: list[Bytes], which: Ints | None, runs: tuple[Ints, Ints, Ints], width: int, out: Bytes
) -> None: ...
def fill_runs(values: Ints, sizes: Ints, destinations: Ints, out: NDArray[np.int32]) -> None: ...
def cut_windows(
    windows: dict[int, Ints], width: int, numbers: Ints, starts: Ints, stops: Ints
) -> tuple[Ints, Ints]: ...
def remix_packs(sizes: Ints, counts: Ints, length: int, key: int) -> tuple[Ints, Ints]: ...

# ranges

def read_ranges(
    files: Files,
    numbers: Ints,
    starts: Ints,
    lengths: Ints,
    out: Bytes,
    signatures: Ints | None = None,
) -> tuple[int, int] | None: ...

# checks

CHECKSUM_BLOCK: int

def block_checksums(data: Bytes, blocks: Ints) -> Ints: ...
def unchecked_blocks(
    checked: NDArray[np.bool_], indices: Ints, offset: int, count: int, width: int
) -> Ints: ...
def file_signature(path: bytes) -> int: ...
def file_signatures(prefix: bytes, names: Blobs) -> tuple[Ints, Ints]: ...
def file_hashes(prefix: bytes, names: Blobs, max_bytes: int) -> Ints: ...

# chunks

class ChunkChecksums:
    def __init__(self, name: str) -> None: ...
    def update(self, data: bytes | memoryview) -> None: ...
    def finish(self) -> bytes: ...

def read_chunks(
    chunks: tuple[str, str, Ints], numbers: Ints, starts: Ints, lengths: Ints, out: Bytes, /
) -> bool: ...

# gather

def gather(
    parts: list[Bytes], which: Ints, starts: Ints, counts: Ints | None, size: int, out: Bytes
) -> None: ...

# row_file

class RowEncoder:
    def __init__(self, name: str, original: Bytes, offset: int) -> None: ...
    def encode(
        self, buffers: list[tuple[Bytes | None, Ints, int]], count: int
    ) -> tuple[Bytes, Ints]: ...

class RowRecords:
    failed: list[int]
    sizes: list[int]
    def __init__(
        self, folder: str, files: list[tuple[str, int]], which: Ints, rows: Ints, buffers: int
    ) -> None: ...
    def references(self) -> Ints: ...
    def unpack(self, referenced: Bytes, buffers: list[Bytes]) -> None: ...

def longest_plain_value(page: Bytes) -> int: ...

# image

def resize_pixels(
    images: list[Bytes],
    plan: NDArray[np.float64],
    steps: object,
    output: object,
    out: Bytes,
    padded: bool,
) -> None: ...
def image_headers(files: Blobs, orient: bool, channels: int = 3) -> Ints: ...
def decode_images(
    files: Blobs,
    statuses: Bytes,
    options: object,
    indexes: Sequence[object],
    views: Sequence[tuple[object, ...]],
) -> tuple[int, int]: ...
def seek_records(
    files: Blobs,
) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.uint64]]: ...
def force_portable(portable: bool) -> None: ...

# augment

def apply_steps(picture: Bytes, table: NDArray[np.float64], output: object, out: Bytes) -> None: ...

# policy

def draw_steps(
    description: tuple[str, float, Sequence[float], Sequence[Any]],
    keys: NDArray[np.uint64],
    sizes: Ints,
) -> tuple[NDArray[np.float64], Ints]: ...

# mixup

def mix_pairs(
    front: Bytes,
    back: Bytes,
    pairs: Sequence[Sequence[int]],
    keys: NDArray[np.uint64],
    dtype: str,
    shape: Sequence[int],
    options: Sequence[float],
) -> NDArray[np.float64]: ...

# strings

def to_strings(
    values: Blobs, reject: Callable[[int], object] | None = None
) -> list[str | None]: ...
def is_utf8(values: Blobs) -> bool: ...
def to_integers(values: Blobs) -> tuple[Ints, list[int]]: ...

# tar

def scan_tar(
    read: Callable[[int, int], bytes], size: int, allow_missing_end: bool, last_dot: bool = False
) -> dict[str, Any]: ...

# csv

def split_rows(
    data: Bytes, dialect: object, last: bool
) -> tuple[tuple[Ints, Ints, Ints, int, int, int], int, list[int]]: ...
def split_fields(row: bytes, dialect: object) -> list[bytes] | None: ...
def survey_csv(rows: Blobs, dialect: object, width: int) -> Ints: ...
def joined_rows(rows: Blobs, dialect: object, width: int) -> list[int]: ...
def repeated_rows(data: Bytes, starts: Ints, lengths: Ints, text: bytes) -> list[int]: ...
def parse_csv(
    rows: Blobs, dialect: object, width: int, outputs: list[Any]
) -> tuple[list[tuple[Ints, Bytes, Ints]], list[Any]]: ...

# json

class JsonShape:
    def add(self, rows: Blobs) -> list[tuple[int, int, str]]: ...
    def result(self) -> tuple[Any, int, int]: ...

def parse_json(rows: Blobs, kind: object) -> tuple[Any, list[tuple[int, int, str]]]: ...
def split_json_array(data: Bytes) -> tuple[tuple[Ints, Ints, Ints, int, int, int], bool]: ...
def split_json_values(data: Bytes) -> tuple[tuple[Ints, Ints, Ints, int, int, int], bool]: ...

# records

MAX_MESSAGE_FIELDS: int

def scan_frames(framing: str, data: Bytes) -> tuple[Ints, int, bool, str | None]: ...
def unframe(
    framing: str, frames: Blobs, check_crc: bool
) -> tuple[Ints, Ints, Bytes, list[tuple[int, str]]]: ...
def parse_messages(
    message: str, records: Blobs, keys: list[Any]
) -> tuple[list[Any], list[tuple[int, int | None, str | None]]]: ...
def survey_messages(message: str, records: Blobs) -> tuple[int, list[Any]] | None: ...

# video

def resize_frame(
    frame: Any, orientation: int, plan: NDArray[np.float64], steps: object, output: Any, out: Bytes
) -> None: ...

# members

def tar_members(pieces: Blobs) -> tuple[list[bytes | None], dict[str, NDArray[np.int64]]]: ...

# flac

def decode_flac(
    frames: Bytes, depth: int, block: int, start: int, out: NDArray[np.float32]
) -> int | None: ...
