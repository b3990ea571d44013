"""Writes rows like ImageNet's for `benchmarks.shuffle`: about 100 kB each, and sorted by class."""

import base64
import os
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np

from benchmarks.harness import CORES

CLASSES, ROW_BYTES = 1000, 100_000
_POOL_BYTES = 64 << 20
# As in a JPEG file, a short header is the same in every row, and the rest does not compress.
_HEADER = bytes(range(200)) * 3


@cache
def _pool(as_text):
    data = np.random.default_rng(0).bytes(_POOL_BYTES)
    return base64.b64encode(data) if as_text else data


def _payloads(rows, as_text=False):
    """Yields slices of a pool of random bytes, which is far larger than any codec's window."""
    random = np.random.default_rng(rows.start)
    offset = int(random.integers(_POOL_BYTES))
    for size in random.integers(ROW_BYTES // 2, ROW_BYTES * 3 // 2, len(rows)).tolist():
        offset = offset if offset + size < _POOL_BYTES else int(random.integers(ROW_BYTES))
        data = _pool(as_text)[offset : offset + size]
        yield data if as_text else _HEADER + data[len(_HEADER) :]
        offset += size


def _write_parquet(file, rows, labels, group_rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"bin": pa.array(_payloads(rows), pa.binary()), "cls": labels})
    pq.write_table(table, file, row_group_size=group_rows)


def _write_tar(file, rows, labels):
    for row, label, payload in zip(rows, labels, _payloads(rows), strict=True):
        for extension, data in (("bin", payload), ("cls", b"%d" % label)):
            member = tarfile.TarInfo(f"{row:08}.{extension}")
            member.size = len(data)
            file.writelines([member.tobuf(), data, bytes(-len(data) % 512)])
    file.write(bytes(1024))


def _write_jsonl(file, rows, labels):
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    with zstd.open(file, "wb", level=1) as stream:
        for label, text in zip(labels, _payloads(rows, as_text=True), strict=True):
            stream.write(b'{"cls": %d, "bin": "%s"}\n' % (label, text))


# The suffix and the writer of each layout.
LAYOUTS = {
    "parquet-10mb": ("parquet", partial(_write_parquet, group_rows=100)),
    "parquet-130mb": ("parquet", partial(_write_parquet, group_rows=1300)),
    "tar": ("tar", _write_tar),
    "jsonl-zst": ("jsonl.zst", _write_jsonl),
}


def _write_shard(layout, total, path, rows):
    with open(path, "wb") as file:
        LAYOUTS[layout][1](file, rows, [row * CLASSES // total for row in rows])
    drop_from_page_cache([path])


def write(layout, folder, total, shard_rows):
    """Writes `total` rows, and returns the paths of the shards."""
    folder.mkdir()
    shards = [range(total)[start : start + shard_rows] for start in range(0, total, shard_rows)]
    paths = [folder / f"{number:05}.{LAYOUTS[layout][0]}" for number in range(len(shards))]
    # Half of the processes wait for the disk while the others compute.
    with ProcessPoolExecutor(2 * min(CORES, 4)) as pool:
        list(pool.map(partial(_write_shard, layout, total), paths, shards))
    return paths


def drop_from_page_cache(paths):
    """Makes the next read of these files come from the disk, on systems that allow it."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
