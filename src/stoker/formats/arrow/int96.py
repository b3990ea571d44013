"""Parquet's legacy INT96 timestamps, which lose either range or precision in 64 bits."""

from typing import Any

import numpy as np
import pyarrow as pa

from stoker.columns import Ints

_DAY_MICROSECONDS = 86_400_000_000
_EPOCH = 2_440_588 * _DAY_MICROSECONDS  # Microseconds from Julian day 0 to 1970.


def check(micro: Any, nano: Any, unit: str) -> None:
    """Raises `ValueError` if `unit` loses range or precision.

    `micro` and `nano` are the same column, read in microseconds and in nanoseconds.
    """
    microseconds, nanoseconds = _as_integers(micro), _as_integers(nano)
    fits_nanoseconds = abs(microseconds) < 2**63 // 1000
    if unit == "us" and (nanoseconds[fits_nanoseconds] % 1000).any():
        raise ValueError('its INT96 timestamps have nanoseconds; pass int96="ns"')
    if unit == "ns" and not fits_nanoseconds.all():
        raise ValueError('its INT96 timestamps do not fit nanoseconds; pass int96="us"')


def _as_integers(array: Any) -> Ints:
    """Returns the timestamps in an array, which may be nested, as integers without the nulls."""
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array.drop_null().cast(pa.int64()).to_numpy()


def fix_overflow(column: Any) -> Any:
    """Corrects far-future timestamps written by Spark.

    They overflow into a negative day and time, which pyarrow reads as unsigned numbers.
    """
    if column.type != pa.timestamp("us"):
        return column
    microseconds = column.cast(pa.int64()).fill_null(0).to_numpy()
    overflowed = microseconds < -_EPOCH
    if not overflowed.any():
        return column
    # A negative 32-bit day was read as 2**32 days too late.
    corrected = microseconds - np.uint64((_DAY_MICROSECONDS << 32) % 2**64).astype(np.int64)
    # A negative 64-bit time was read as 2**64 nanoseconds too late. Midnight is not affected.
    corrected -= ((corrected + _EPOCH) % _DAY_MICROSECONDS != 0) * (2**64 // 1000)
    return pa.array(
        np.where(overflowed, corrected, microseconds), column.type, mask=np.array(column.is_null())
    )
