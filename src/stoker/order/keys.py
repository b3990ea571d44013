"""The 64-bit keys from which all randomness is derived.

Saved states depend on these exact results, so they must not change.
"""

import hashlib
import json
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Ints

Keys: TypeAlias = NDArray[np.uint64]


@lru_cache(1024, typed=True)
def key_of(*parts: int | str) -> int:
    """Hashes the parts into a key. Their order matters, so (1, 2) and (2, 1) are unrelated."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix(keys: Keys | int, values: Ints | int) -> Keys:
    """Derives a new key from each pair of a key and a number. One argument may be a scalar."""
    return _native.mix(
        keys, values, getattr(keys if isinstance(values, int) else values, "size", 1)
    )


def salted(keys: Keys, *parts: int | str) -> Keys:
    """Derives independent keys for the operation that `parts` identify."""
    return mix(keys, key_of(*parts) >> 1)  # The shift makes the salt fit an int64.


def uniform(keys: Keys, draw: int = 0) -> NDArray[np.float64]:
    """Returns a random number in [0, 1) for each key. Each `draw` gives an independent one."""
    # The top 53 bits are used, which is the precision of a float64.
    return (mix(keys, draw) >> np.uint64(11)) * 2.0**-53


def permute(indices: Ints, lengths: Ints | int, keys: Keys | int) -> Ints:
    """Maps each index through the random permutation of `range(length)` that its key selects."""
    return _native.permute(indices, lengths, keys)
