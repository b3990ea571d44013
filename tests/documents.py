"""Sources of token lists, in which each token's value encodes its source, row and position."""

import numpy as np

import stoker
from stoker.columns import offsets_of, runs
from stoker.extend import Ragged

from support import Numbers

ROW = 10**5
SOURCE = 10**12


class Documents(Numbers):
    """Token k of row r is `source * SOURCE + r * ROW + k + 1`. `x` is the row."""

    def __init__(self, lengths, source=0, **options):
        super().__init__(len(lengths), **options)
        self.lengths, self.first = np.array(lengths, np.int64), source * SOURCE + 1
        self.features = {**self.features, "tokens": stoker.Sequence(stoker.Value("int64"))}

    def read(self, rows, fields, reading):
        columns = super().read(rows, fields, reading)
        if "tokens" in fields:
            lengths = self.lengths[rows]
            columns["tokens"] = Ragged(runs(self.first + rows * ROW, lengths), offsets_of(lengths))
        return columns


def documents(lengths, source=0, **options):
    return stoker.open(Documents(lengths, source, **options))


def tokens_of(lengths, source=0):
    """Returns the tokens that `documents` gives, as lists."""
    return [
        [source * SOURCE + row * ROW + k + 1 for k in range(length)]
        for row, length in enumerate(lengths)
    ]


def log_normal(count, median, sigma=1.0):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return np.clip(lengths.astype(np.int64), 1, ROW - 1)
