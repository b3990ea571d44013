"""Lists in which some files are on this machine and the others are remote."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Bytes, Ints
from stoker.runtime import INLINE, Runtime
from stoker.storage.files import Files, Store
from stoker.storage.local import LOCAL


def is_local(files: Files, numbers: Ints) -> NDArray[np.bool_]:
    """Returns a mask of the files among `numbers` that are on this machine."""
    if files.prefix:
        return np.full(len(numbers), files.prefix.startswith(b"/"))
    return files.names.data[files.names.starts[numbers]] == ord("/")


@dataclass(frozen=True)
class MixedStore:
    """Reads each file from the local store or the remote one, according to its path."""

    remote_store: Store

    remote = True

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        out, local = np.empty(lengths.sum(), np.uint8), is_local(files, numbers)
        for store, chosen in ((LOCAL, local), (self.remote_store, ~local)):
            ranges = numbers[chosen], starts[chosen], lengths[chosen]
            out[np.repeat(chosen, lengths)] = store.read(files, *ranges, runtime)
        return out

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        return self.read(files, numbers, starts, lengths, INLINE)

    def open(self, files: Files, number: int) -> BinaryIO:
        return self._store_of(files, number).open(files, number)

    def local_path(self, files: Files, number: int) -> str:
        return self._store_of(files, number).local_path(files, number)

    def _store_of(self, files: Files, number: int) -> Store:
        return LOCAL if files.path(number).startswith("/") else self.remote_store


def remote_store_of(store: Store) -> Store:
    return store.remote_store if isinstance(store, MixedStore) else store


def store_for(files: Files, remote_store: Store) -> Store:
    """Returns a store that can read all these files, given the store for the remote ones."""
    local = is_local(files, np.arange(len(files)))
    return LOCAL if local.all() else MixedStore(remote_store) if local.any() else remote_store
