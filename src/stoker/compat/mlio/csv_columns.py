"""Chooses the names and types of a CSV dataset's columns, by MLIO's rules."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from stoker.columns import Blobs
from stoker.compat.mlio.errors import SchemaError, log
from stoker.compat.mlio.params import CsvParams
from stoker.compat.mlio.tensors import DataType
from stoker.errors import OptionError, unknown_message
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import CellClass, CellFlags, Survey


class Column(NamedTuple):
    number: int
    name: str
    data_type: DataType


def choose_columns(
    names: list[str], first: Blobs | None, params: CsvParams, dialect: Dialect, where: str
) -> list[Column]:
    """Returns the columns that pass both `use_columns` filters, with their names and types.

    The options refer to the names as they are before deduplication.
    """
    _check_references(names, params)
    numbers = [
        number
        for number, name in enumerate(names)
        if (not params.use_columns or name in params.use_columns)
        and (not params.use_columns_by_index or number in params.use_columns_by_index)
    ]
    given = [
        params.column_types.get(names[number])
        or params.column_types_by_index.get(number)
        or params.default_data_type
        for number in numbers
    ]
    inferred = [] if all(given) else _infer(first, dialect, len(names), where)
    unique = _unique([names[number] for number in numbers], params.dedupe_column_names, where)
    return [
        Column(number, name, data_type or inferred[number])
        for number, name, data_type in zip(numbers, unique, given, strict=True)
    ]


def _check_references(names: list[str], params: CsvParams) -> None:
    """Checks that options name existing columns. A mistake in `use_columns` only warns."""

    def problems(kind: str, by_name: set[str], by_index: set[int]) -> list[str]:
        return [
            *(
                unknown_message(f"column in {kind}:", name, names)
                for name in sorted(by_name - known)
            ),
            *(
                f"{kind}_by_index has {index}, but there are {len(names)} column(s)."
                for index in sorted(by_index - indices)
            ),
        ]

    known, indices = set(names), set(range(len(names)))
    if wrong := problems("column_types", {*params.column_types}, {*params.column_types_by_index}):
        raise OptionError(wrong[0])
    for line in problems("use_columns", {*params.use_columns}, {*params.use_columns_by_index}):
        log.warning("%s", line)


def _infer(first: Blobs | None, dialect: Dialect, width: int, where: str) -> list[DataType]:
    if first is None:
        return [DataType.STRING] * width
    survey = Survey.of(first, replace(dialect, missing=()), width)
    if not survey.counts.any():
        raise SchemaError(
            f"{where}: types are inferred from this first row, but it does not have {width} "
            "well-formed field(s). Check delimiter and header_row_index, or set default_data_type."
        )
    kinds = survey.counts.argmax(axis=1).tolist()
    return [*map(_data_type, kinds, survey.seen.tolist(), dialect.fields(first[0]) or [])]


def _data_type(kind: int, seen: int, field: bytes) -> DataType:
    if kind == CellClass.PADDED:  # Stoker keeps 007 as text; to MLIO it is a number.
        kind = CellClass.INTEGER if field.strip().lstrip(b"+-").isdigit() else CellClass.FLOAT
    kind = CellClass.INTEGER if kind == CellClass.LONG else kind
    if kind == CellClass.INTEGER and not seen & CellFlags.HUGE:
        return DataType.UINT64 if seen & CellFlags.UNSIGNED else DataType.INT64
    return DataType.FLOAT64 if kind in (CellClass.INTEGER, CellClass.FLOAT) else DataType.STRING


def _unique(names: list[str], dedupe: bool, where: str) -> list[str]:
    """Renames repeats as MLIO does. A later column that has the new name is renamed too."""
    uses, unique = Counter[str](), []
    for name in names:
        if uses[name] and not dedupe:
            raise SchemaError(
                f"{where}: several columns have the name {name!r}. Set dedupe_column_names."
            )
        while count := uses[name]:
            uses[name] += 1
            name = f"{name}_{count}"
        uses[name] = 1
        unique.append(name)
    return unique
