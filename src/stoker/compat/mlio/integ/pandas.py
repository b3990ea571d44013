"""Examples as data frames."""

from typing import Any

import pandas

from stoker.compat.mlio.example import Example
from stoker.compat.mlio.integ.numpy import as_numpy


def to_pandas(example: Example) -> Any:
    """Copies an example into a data frame, with one column for each tensor.

    Args:
        example: An example of dense tensors. If a row has several values, its cell holds an array.
    """
    columns = {}
    for attribute, array in zip(example.schema.attributes, map(as_numpy, example), strict=True):
        columns[attribute.name] = array.ravel() if array.size == len(array) else list(array.copy())
    return pandas.DataFrame(columns)
