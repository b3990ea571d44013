"""Drops the rows at the end of a CSV file that are not data, such as totals or notes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs
from stoker.formats.text import cells
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import NUMBERS, Survey
from stoker.formats.text.notation import Notation
from stoker.formats.text.rows import Chunk

_TOTAL_LABEL = re.compile(
    r"((grand )?totals?|sum|summe|gesamt(summe)?|totaal|totale|итого|合[计計]|总计)( \(.*\))? ?:?"
)


def without_last(chunks: Iterable[Chunk], count: int) -> Iterator[Chunk]:
    """Leaves out the last `count` rows."""
    pending: list[Chunk] = []
    for chunk in chunks:
        pending.append(chunk)
        while pending and sum(len(later.rows) for later in pending[1:]) >= count:
            yield pending.pop(0)
    if pending:
        yield pending[0].select(slice(max(sum(len(chunk.rows) for chunk in pending) - count, 0)))
    # The counts that a chunk holds must not depend on where the chunks end.
    yield from (chunk.select(slice(0)) for chunk in pending[1:])


def without_totals(
    chunks: Iterable[Chunk], dialect: Dialect, is_totals: Callable[[Chunk], bool]
) -> Iterator[Chunk]:
    """Drops the last row if it has a label such as "Total" and `is_totals` confirms it."""
    pending = None
    for chunk in chunks:
        if pending and len(chunk.rows):
            yield pending
            pending = None
        if len(chunk.rows) and totals_label(chunk.rows[len(chunk.rows) - 1], dialect):
            pending = chunk
        else:
            yield chunk
    if pending:
        yield pending.select(slice(-1)) if is_totals(pending.select(slice(-1, None))) else pending


def totals_label(row: bytes, dialect: Dialect) -> str | None:
    """Returns the cell with a word such as "Total", if the row has one and also has numbers."""
    if not _TOTAL_LABEL.search(row.decode(errors="replace").lower()):
        return None
    texts = (field[:80].decode(errors="replace").strip() for field in dialect.fields(row) or [])
    label = next((text for text in texts if _TOTAL_LABEL.fullmatch(text.lower())), None)
    return label if label and _number_columns(row, dialect) else None


def classify_last_row(
    chunks: Iterable[Chunk], last: bytes, dialect: Dialect
) -> Literal["totals", "data", "unknown"]:
    """Classifies the `last` row of the chunks, which has a label such as "Total"."""
    label = (totals_label(last, dialect) or "").encode()
    fields = [field.strip() for field in dialect.fields(last) or []]
    label_column = next((i for i, field in enumerate(fields) if field.startswith(label)), 0)
    columns = _number_columns(last, dialect)

    def parse(rows: Blobs) -> tuple[NDArray[np.float64], int]:
        """Returns the numbers as read with each decimal mark, and how often the label occurs."""
        targets = [cells.Target("float64", columns, Notation(mark, True)) for mark in ".,"]
        targets.append(cells.Target("string", [label_column]))
        (*numbers, labels), _ = cells.parse(rows, dialect, dialect.width, targets)
        values = np.nan_to_num(np.stack([matrix.values for matrix in numbers], axis=1))
        return values, sum(text.strip() == label for text in labels.values)

    # The sums and counts include the last row itself. A true total is therefore half of its
    # column's sum, and `nonzero_counts` is one more than the number of terms above it.
    (last_values,), _ = parse(Blobs.of([last]))
    sums, nonzero_counts, larger_counts = np.zeros((3, *last_values.shape))
    rows = label_count = 0
    with np.errstate(all="ignore"):
        for chunk in filter(lambda chunk: len(chunk.rows), chunks):
            values, count = parse(chunk.rows)
            sums += values.sum(axis=0)
            nonzero_counts += (values != 0).sum(axis=0)
            larger_counts += (values > last_values).sum(axis=0)
            rows, label_count = rows + len(values), label_count + count
        is_sum = np.isclose(sums - last_values, last_values, rtol=1e-6, atol=0)
    if label_count > 1:
        return "data"  # The label is a category, as in Male, Female, Total for each year.
    label_is_first = not any(fields[:label_column])
    # A number that equals the only other non-zero number in its column may do so by chance.
    is_evidence = is_sum & (last_values != 0) & (nonzero_counts > 2)
    if rows > 3 and is_evidence.any():
        return "totals" if label_is_first or is_sum.any(axis=0).all() else "unknown"
    if label.islower() and all(fields) and larger_counts[0].all():
        return "data"  # An ordinary word, as in a vocabulary with counts.
    return "unknown" if label_is_first and fields[label_column] == label else "data"


def _number_columns(row: bytes, dialect: Dialect) -> list[int]:
    survey = Survey.of(Blobs.of([row]), dialect, dialect.width)
    return [*map(int, np.flatnonzero(survey.counts[:, NUMBERS].any(axis=1)))]
