"""Parses MXNet's image payload: a header, an optional vector of labels, and an image file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stoker.columns import Blobs, Column, Ragged, offsets_of, runs

# A `flag` above zero is the number of labels that follow the header and replace its `label`.
_HEADER = np.dtype([("flag", "<u4"), ("label", "<f4"), ("id", "<u8"), ("id2", "<u8")])


def image_columns(records: Blobs, reject: Callable[[int, str], object]) -> dict[str, Column]:
    """Returns `image` (views of the records), `label` (float32 lists), `id` and `id2`."""
    size = _HEADER.itemsize
    has_header = records.lengths >= size
    memory = np.zeros((len(records), size), np.uint8)
    memory[has_header] = records.data[records.starts[has_header, None] + np.arange(size)]
    headers = memory.view(_HEADER)[:, 0]
    flags = headers["flag"].astype(np.int64)
    image_starts = size + 4 * flags
    good = image_starts <= records.lengths
    for index in np.flatnonzero(~good).tolist():
        reject(
            index,
            f"its {records.lengths[index]} bytes are too few for an image record's header and "
            'labels. If it is something else, pass payload="protobuf" or "raw"',
        )
    image_starts[~good] = 0
    counts = np.maximum(flags, 1) * good
    label_starts = records.starts + np.where(flags, size, 4)
    labels = records.data[runs(label_starts, 4 * counts)].view("<f4")
    return {
        "image": Blobs(records.data, records.starts + image_starts, records.lengths - image_starts),
        "label": Ragged(labels, offsets_of(counts)),
        "id": headers["id"].copy(),
        "id2": headers["id2"].copy(),
    }
