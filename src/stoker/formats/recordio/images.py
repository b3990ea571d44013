"""MXNet's image payload: a header, perhaps a vector of labels, and an image file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stoker.columns import Blobs, Column, Ragged, offsets_of, runs

# A `flag` above zero is the number of labels that follow the header and replace its `label`.
_HEADER = np.dtype([("flag", "<u4"), ("label", "<f4"), ("id", "<u8"), ("id2", "<u8")])


def image_columns(records: Blobs, reject: Callable[[int, str], object]) -> dict[str, Column]:
    """`image` as views of the records, `label` as one list of float32 each, `id` and `id2`."""
    size = _HEADER.itemsize
    whole = records.lengths >= size
    memory = np.zeros((len(records), size), np.uint8)
    memory[whole] = records.data[records.starts[whole, None] + np.arange(size)]
    headers = memory.view(_HEADER)[:, 0]
    flags = headers["flag"].astype(np.int64)
    skipped = size + 4 * flags
    good = skipped <= records.lengths
    for index in np.flatnonzero(~good).tolist():
        reject(
            index,
            f"its {records.lengths[index]} bytes are too few for an image record's header and "
            'labels. If it is something else, pass payload="protobuf" or "raw"',
        )
    skipped[~good] = 0
    counts = np.maximum(flags, 1) * good
    first = records.starts + np.where(flags, size, 4)
    labels = records.data[runs(first, 4 * counts)].view("<f4")
    return {
        "image": Blobs(records.data, records.starts + skipped, records.lengths - skipped),
        "label": Ragged(labels, offsets_of(counts)),
        "id": headers["id"].copy(),
        "id2": headers["id2"].copy(),
    }
