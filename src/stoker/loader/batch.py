"""What a loader yields."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints


class Batch(dict[str, Any]):
    """A dict of fields, with the dataset row of each sample and whether it counts."""

    ids: Ints
    valid: NDArray[np.bool_]  # False for filler and substitutes.
    # From a blend: the number of each sample's dataset, and its row there.
    sources: Ints | None = None
    source_ids: Ints | None = None
