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
    given_types = [
        params.column_types.get(names[number])
        or params.column_types_by_index.get(number)
        or params.default_data_type
        for number in numbers
    ]
    inferred_types = [] if all(given_types) else _infer_types(first, dialect, len(names), where)
    unique_names = _dedupe_names(
        [names[number] for number in numbers], params.dedupe_column_names, where
    )
    return [
        Column(number, name, data_type or inferred_types[number])
        for number, name, data_type in zip(numbers, unique_names, given_types, strict=True)
    ]


def _check_references(names: list[str], params: CsvParams) -> None:
    """Checks that options name existing columns. A mistake in `use_columns` only warns."""

    def problems(option: str, by_name: set[str], by_index: set[int]) -> list[str]:
        return [
            *(
                unknown_message(f"column in {option}:", name, names)
                for name in sorted(by_name - known_names)
            ),
            *(
                f"{option}_by_index has {index}, but there are {len(names)} column(s)."
                for index in sorted(by_index - known_indices)
            ),
        ]

    known_names, known_indices = set(names), set(range(len(names)))
    if type_problems := problems(
        "column_types", {*params.column_types}, {*params.column_types_by_index}
    ):
        raise OptionError(type_problems[0])
    for problem in problems("use_columns", {*params.use_columns}, {*params.use_columns_by_index}):
        log.warning("%s", problem)


def _infer_types(
    first_row: Blobs | None, dialect: Dialect, width: int, where: str
) -> list[DataType]:
    if first_row is None:
        return [DataType.STRING] * width
    survey = Survey.of(first_row, replace(dialect, missing=()), width)
    if not survey.counts.any():
        raise SchemaError(
            f"{where}: types are inferred from this first row, but it does not have {width} "
            "well-formed field(s). Check delimiter and header_row_index, or set default_data_type."
        )
    cell_classes = survey.counts.argmax(axis=1).tolist()
    return [
        *map(_data_type, cell_classes, survey.seen.tolist(), dialect.fields(first_row[0]) or [])
    ]


def _data_type(cell_class: int, flags: int, field: bytes) -> DataType:
    if cell_class == CellClass.PADDED:  # Stoker keeps 007 as text; to MLIO it is a number.
        cell_class = CellClass.INTEGER if field.strip().lstrip(b"+-").isdigit() else CellClass.FLOAT
    cell_class = CellClass.INTEGER if cell_class == CellClass.LONG else cell_class
    if cell_class == CellClass.INTEGER and not flags & CellFlags.HUGE:
        return DataType.UINT64 if flags & CellFlags.UNSIGNED else DataType.INT64
    return (
        DataType.FLOAT64 if cell_class in (CellClass.INTEGER, CellClass.FLOAT) else DataType.STRING
    )


def _dedupe_names(names: list[str], dedupe: bool, where: str) -> list[str]:
    """Renames `X, X` to `X, X_1`, as MLIO does. A later `X_1` is then renamed too."""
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
