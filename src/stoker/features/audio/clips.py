"""Where the clips of a track start."""

import numpy as np

from stoker.order.keys import mix, uniform


def clip_starts(length: int, clip_length: int, count: int, key: int | None) -> list[int]:
    """Returns the first sample of each clip within `length` samples, drawn from `key` if given.

    Without a key, clips start `count` equal parts. If they are longer, they overlap evenly.
    """
    spare = max(length - clip_length, 0)
    if key is not None:
        return np.sort(uniform(mix(key, np.arange(count))) * (spare + 1)).astype(np.int64).tolist()
    clips_fit = count * clip_length <= length or count == 1
    step = length // count if clips_fit else spare // (count - 1)
    return [step * number for number in range(count)]
