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
    if files.prefix:
        return np.full(len(numbers), files.prefix.startswith(b"/"))
    return files.names.data[files.names.starts[numbers]] == ord("/")


@dataclass(frozen=True)
class MixedStore:
    far: Store

    remote = True

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        out, near = np.empty(lengths.sum(), np.uint8), is_local(files, numbers)
        for store, chosen in ((LOCAL, near), (self.far, ~near)):
            ranges = numbers[chosen], starts[chosen], lengths[chosen]
            out[np.repeat(chosen, lengths)] = store.read(files, *ranges, runtime)
        return out

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        return self.read(files, numbers, starts, lengths, INLINE)

    def open(self, files: Files, number: int) -> BinaryIO:
        return self._holder(files, number).open(files, number)

    def local_path(self, files: Files, number: int) -> str:
        return self._holder(files, number).local_path(files, number)

    def _holder(self, files: Files, number: int) -> Store:
        return LOCAL if files.path(number).startswith("/") else self.far


def remote_store_of(store: Store) -> Store:
    return store.far if isinstance(store, MixedStore) else store


def store_for(files: Files, far: Store) -> Store:
    """The store that can read all of these files, given the one for the remote ones."""
    near = is_local(files, np.arange(len(files)))
    return LOCAL if near.all() else MixedStore(far) if near.any() else far
