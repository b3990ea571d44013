"""Reads samples from MDS shards.

A shard starts with its number of samples and the offset of each, followed by the end of the last.
A sample starts with the size of each value that varies in size. All those numbers are uint32.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from stoker.columns import Blobs, Column, Ints, offsets_of
from stoker.errors import DataError
from stoker.features.extensions import image_feature
from stoker.formats.base import Reading, RecordSource, locate_rows
from stoker.formats.layout.plan import Layout
from stoker.formats.mds.columns import Encoding, parse_encoding, read_uint32
from stoker.formats.mds.manifest import find_shards
from stoker.storage.files import Extents, Files


def open_mds(
    files: Files, *, layout: Layout, image_decode: str | None = None, allow_pickle: bool = False
) -> MdsSource:
    shards, image, encodings = find_shards(files, layout.listed), image_feature(image_decode), {}
    for name, stored in shards.encodings.items():
        if (encoding := parse_encoding(stored, image, allow_pickle)) is None:
            raise DataError(
                f"{shards.files.label(0)}: column {name!r} has the encoding {stored!r}, which is "
                'not one of those that MDSWriter has built in. Write the column as "bytes".'
            )
        if encoding.size > shards.files.sizes.max():
            raise DataError(
                f"{shards.files.label(0)} is too small for column {name!r}, which is {stored!r}. "
                "Copy its index.json again."
            )
        encodings[name] = encoding
    return MdsSource(shards.files, shards.counts, encodings)


class MdsSource(RecordSource):
    """The samples of MDS shards, found through the shards' own tables of offsets."""

    def __init__(self, files: Files, counts: Ints, encodings: dict[str, Encoding]) -> None:
        self.files, self._counts, self._starts = files, counts, offsets_of(counts)
        self._encodings = encodings
        self._fixed_sizes = np.array([encoding.size for encoding in encodings.values()], np.int64)
        self._varying = np.flatnonzero(self._fixed_sizes == 0)
        self.features = {name: encoding.feature for name, encoding in encodings.items()}

    @property
    def file_starts(self) -> Ints:
        return self._starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _samples(self, rows: Ints) -> Extents:
        """Returns where the samples lie. A sample with damaged offsets is empty."""
        numbers, places = locate_rows(self._starts, rows)
        distinct, which = np.unique(numbers, return_inverse=True)
        entries = self.files.read(
            np.concatenate([numbers, distinct]),
            np.concatenate([4 + 4 * places, np.zeros_like(distinct)]),
            np.full(len(rows) + len(distinct), 8),
        )
        pairs = entries.data.view("<u4").astype(np.int64).reshape(-1, 2)
        (starts, stops), counts = pairs[: len(rows)].T, self._counts[numbers]
        valid = (pairs[len(rows) :, 0][which] == counts) & (starts >= 4 * counts + 8)
        valid &= (starts <= stops) & (stops <= self.files.sizes[numbers])
        return Extents(numbers, starts * valid, (stops - starts) * valid)

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        return self._samples(rows) if fields and self.files.remote else None

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if not fields:
            return {}
        samples, head_size = self._samples(rows), 4 * len(self._varying)
        # If a column of varying size, such as an image, is not needed, it is not read.
        whole = all(encoding.size or name in fields for name, encoding in self._encodings.items())
        lengths = samples.lengths if whole else np.minimum(samples.lengths, head_size)
        heads = self.files.read(samples.numbers, samples.starts, lengths, reading.runtime)
        sizes = np.tile(self._fixed_sizes, (len(rows), 1))
        if head_size:
            sizes[:, self._varying] = read_uint32(heads, 0, len(self._varying))
        valid = head_size + sizes.sum(axis=1) == samples.lengths
        for index in np.flatnonzero(~valid).tolist():
            reading.reject(
                index, "it is damaged, or does not match index.json. Copy both files again"
            )
        offsets = (head_size + sizes.cumsum(axis=1) - sizes) * valid[:, None]
        columns, positions = {}, {name: number for number, name in enumerate(self._encodings)}
        for name in fields:
            starts, lengths = offsets[:, positions[name]], sizes[:, positions[name]] * valid
            if whole:
                values = Blobs(heads.data, heads.starts + starts, lengths)
            else:
                starts = samples.starts + starts
                values = self.files.read(samples.numbers, starts, lengths, reading.runtime)
            reject = partial(reading.reject, field=name)
            columns[name] = self._encodings[name].column(values, reject)
        return columns

    def describe(self, row: int) -> str:
        (number,), (place,) = locate_rows(self._starts, np.array([row]))
        return f"{self.files.label(number)}, sample {place}"
