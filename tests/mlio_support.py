"""Helpers that create MLIO readers and collect their output."""

import numpy as np

from stoker.compat import mlio


def covers(*fields):
    """Records which fields of the params classes a test covers."""

    def mark(test):
        test.fields = fields
        return test

    return mark


class ChunkedStore(mlio.DataStore):
    """A user's own store, whose stream gives a few bytes at a time."""

    def __init__(self, data, step, on_open=lambda: None):
        self.data, self.step, self.on_open = data, step, on_open

    def open_read(self):
        self.on_open()
        return _ChunkedStream(self.data, self.step)


class _ChunkedStream(mlio.InputStream):
    def __init__(self, data, step):
        self.rest, self.step = data, step

    def read(self, buf):
        piece, self.rest = self.rest[: self.step], self.rest[self.step :]
        buf[: len(piece)] = piece
        return len(piece)


def params(stores, batch_size=100, **options):
    """Returns reader parameters. Text and bytes in `stores` become in-memory stores."""
    stores = stores if isinstance(stores, list) else [stores]
    stores = [store.encode() if isinstance(store, str) else store for store in stores]
    stores = [mlio.InMemoryStore(store) if isinstance(store, bytes) else store for store in stores]
    return mlio.DataReaderParams(stores, batch_size, **options)


def batches(reader, key=0):
    return [np.ravel(example[key]).tolist() for example in reader]


def values(reader, key=0):
    return [value for batch in batches(reader, key) for value in batch]


def lines(stores, **options):
    return values(mlio.TextLineReader(params(stores, **options)))
