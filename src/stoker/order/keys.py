"""Keys, from which all randomness comes. Saved states depend on every bit computed here."""

import hashlib
import json
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Ints

Keys: TypeAlias = NDArray[np.uint64]


def key_of(*parts: int | str) -> int:
    """A 64-bit key hashed from all the parts, so that (1, 2) and (2, 1) are unrelated."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix(keys: Keys | int, values: Ints | int) -> Keys:
    """A new key from each pair of a key and a number. One argument may be a single value."""
    count = np.size(keys if isinstance(values, int) else values)
    return _native.mix(keys, values, count)


def salted(keys: Keys, *parts: int | str) -> Keys:
    """Keys of their own for the operation that `parts` name."""
    return mix(keys, key_of(*parts) >> 1)


def uniform(keys: Keys, draw: int = 0) -> NDArray[np.float64]:
    """The `draw`-th number in [0, 1) of each key."""
    return (mix(keys, draw) >> np.uint64(11)) * 2.0**-53


def permute(indices: Ints, lengths: Ints | int, keys: Keys | int) -> Ints:
    """Each index under the permutation of `range(length)` that its key selects."""
    return _native.permute(indices, lengths, keys)
