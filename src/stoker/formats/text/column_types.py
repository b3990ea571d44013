"""Chooses how each CSV column is parsed, from the type that was given or inferred."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from stoker.errors import DataError, check_choice
from stoker.features.base import Feature, Raw
from stoker.features.text import Text
from stoker.features.values import Timestamp, Value
from stoker.formats.text import cells
from stoker.formats.text.cells import Target
from stoker.formats.text.inference import (
    BOOLEANS,
    NUMBERS,
    TIMES,
    CellClass,
    CellFlags,
    InferredType,
)
from stoker.formats.text.notation import NotationResolver

_TOO_WIDE_REASON = "its whole numbers do not fit 64 bits"
_DOTTED_DATE = re.compile(r"\d+\.\d+\.(\d{4})")
_LIKELY_YEARS = range(1700, 2200)


def dtype_name(given: Any) -> str:
    """Checks a type that the user gave, and returns its canonical name."""
    if given in (str, "str", "string", "text"):
        return "string"
    if given in (bytes, "bytes"):
        return "bytes"
    try:
        name = np.dtype(given).name
    except TypeError:
        name = given
    check_choice("type", name, [*cells.DTYPES, "bytes"])
    return name


def target_for(dtype: str, column: int, notations: NotationResolver) -> Target:
    """Returns the target for a column whose type was given."""
    if dtype.startswith("datetime64"):
        return Target(dtype, [column], notations.of_times(column))
    if dtype in cells.NUMBERS and dtype != "bool":
        return Target(dtype, [column], notations.of_numbers(column))
    return Target("string" if dtype == "bytes" else dtype, [column])


def feature_for(dtype: str, seen: CellFlags) -> Feature:
    if dtype.startswith("datetime64") and dtype != "datetime64[D]":
        return Timestamp(dtype, zone="UTC" if CellFlags.ZONED in seen else None)
    return {"string": Text(), "bytes": Raw()}.get(dtype) or Value(dtype)


def _holds_versions(column: int, notations: NotationResolver) -> bool:
    """Returns whether a column that parses as dates has a value such as 4.1.2734.

    Only the first cell of each class of date is checked.
    """
    rows = {notations.survey.first(column, [cell_class]) for cell_class in TIMES} - {-1}
    matches = (_DOTTED_DATE.fullmatch(notations.locate(row, column)[1]) for row in rows)
    return any(match and int(match[1]) not in _LIKELY_YEARS for match in matches)


def infer_target(column: int, notations: NotationResolver) -> tuple[Target, InferredType]:
    """Infers a column's type. Returns its target, and the details that warnings need."""
    survey = notations.survey
    inferred = survey.infer_type(column)
    if inferred.family is TIMES:
        if _holds_versions(column, notations):
            return Target("string", [column]), InferredType(None, [])
        notation, dtype = notations.of_times(column), survey.time_dtype(column)
    elif inferred.family is NUMBERS:
        notation = notations.of_numbers(column)
        dtype = survey.number_dtype(column, notation.decimal != notations.dialect.decimal)
    else:
        return Target("bool" if inferred.family is BOOLEANS else "string", [column]), inferred
    if dtype == "string":
        return Target(dtype, [column]), InferredType(None, NUMBERS, _TOO_WIDE_REASON)
    if dtype == "float64" and (row := survey.first(column, [CellClass.LONG])) >= 0:
        location, cell, name = notations.locate(row, column)
        raise DataError(
            f"{location}, field {name!r}: the column has fractions, and float64 would round "
            f'{cell!r}. Pass types={{"{name}": "float64"}} to allow that, or "string" to keep '
            "every digit."
        )
    mismatches = [*{*inferred.mismatches, *notations.mismatches(notation)}]
    return Target(dtype, [column], notation), inferred._replace(mismatches=mismatches)
