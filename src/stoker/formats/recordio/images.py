"""Parses MXNet's image payload: a header, an optional vector of labels, and an image file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stoker.columns import Blobs, Column, Ragged, offsets_of, runs

# A `flag` above zero is the number of labels that follow the header and replace its `label`.
_HEADER = np.dtype([("flag", "<u4"), ("label", "<f4"), ("id", "<u8"), ("id2", "<u8")])


def image_columns(records: Blobs, reject: Callable[[int, str], object]) -> dict[str, Column]:
    """Returns `image` (views of the records), `label` (float32 lists), `id` and `id2`."""
    header_size = _HEADER.itemsize
    has_header = records.lengths >= header_size
    header_bytes = np.zeros((len(records), header_size), np.uint8)
    header_bytes[has_header] = records.data[
        records.starts[has_header, None] + np.arange(header_size)
    ]
    headers = header_bytes.view(_HEADER)[:, 0]
    flags = headers["flag"].astype(np.int64)
    image_starts = header_size + 4 * flags
    is_complete = image_starts <= records.lengths
    for index in np.flatnonzero(~is_complete).tolist():
        reject(
            index,
            f"its {records.lengths[index]} bytes are too few for an image record's header and "
            'labels. If it is something else, pass payload="protobuf" or "raw"',
        )
    image_starts[~is_complete] = 0
    label_counts = np.maximum(flags, 1) * is_complete
    # Without a vector, the label is the float32 at byte 4 of the header.
    label_starts = records.starts + np.where(flags, header_size, 4)
    labels = records.data[runs(label_starts, 4 * label_counts)].view("<f4")
    return {
        "image": Blobs(records.data, records.starts + image_starts, records.lengths - image_starts),
        "label": Ragged(labels, offsets_of(label_counts)),
        "id": headers["id"].copy(),
        "id2": headers["id2"].copy(),
    }
