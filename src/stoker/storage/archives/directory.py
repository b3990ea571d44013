"""The index of the members of zip archives, which is built from their central directories.

It has one item for each member in `archive` (its number), `header` and `limit` (the offsets of its
header and of the next one), `stored_size`, `size`, `crc`, `is_deflated` and `name_length`. `names`
holds the names back to back, and `order` lists the members for a binary search by name.
"""

import os
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, concat, offsets_of, runs, take
from stoker.errors import DataError, StokerError
from stoker.storage.files import Files, digest
from stoker.storage.index import Index, IndexWriter, open_index
from stoker.storage.leftovers import in_leftover_folders
from stoker.storage.parallel import scan_files

_INDEX_VERSION = 1


def open_directory(archives: Files) -> Index:
    return open_index("zip", _INDEX_VERSION, archives, _build)


def _scan(archives: Files, number: int) -> dict[str, Any]:
    def read(start: int, length: int) -> Bytes:
        return archives.store.peek(archives, *np.array([[number], [start], [length]]))

    prefix = os.fsencode(f"{archives.name(number)}/") if len(archives) > 1 else b""
    try:
        return _native.list_zip(read, int(archives.sizes[number]), prefix)
    except StokerError:
        raise
    except ValueError as error:
        if archives.read_head(number, 64).startswith(b"version https://git-lfs"):
            raise DataError(
                f"{archives.label(number)} is a Git LFS pointer: its content has not been "
                "downloaded. Run git lfs pull in its repository."
            ) from None
        raise DataError(f"{archives.label(number)}: {error}.") from None


def _build(archives: Files, writer: IndexWriter) -> dict[str, Any]:
    all_names, digests = [], []
    for number, scan in enumerate(scan_files(archives, lambda number: _scan(archives, number))):
        names = Blobs.packed(scan.pop("names"), offsets_of(scan["name_length"]))
        kept = np.flatnonzero(~in_leftover_folders(names))
        if len(kept) < len(names):
            names = take(names, kept)
            data = names.data[runs(names.starts, names.lengths)]
            names = Blobs.packed(data, offsets_of(names.lengths))
        for name, values in scan.items():
            writer.append(name, values[kept])
        writer.append("archive", np.full(len(kept), number))
        writer.append("names", names.data)
        all_names.append(names)
        digests.append(digest(names.data.tobytes(), scan["crc"].tobytes()).encode())
    writer.append("order", _native.order_paths(concat(all_names)))
    return {"digest": digest(*digests)}
