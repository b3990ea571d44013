"""Drops the rows at the end of a CSV file that are not data, such as totals or notes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stoker.columns import Blobs
from stoker.formats.text import cells
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import NUMBERS, Survey
from stoker.formats.text.notation import Notation
from stoker.formats.text.rows import Chunk

_TOTAL = re.compile(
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
    if not _TOTAL.search(row.decode(errors="replace").lower()):
        return None
    texts = (field[:80].decode(errors="replace").strip() for field in dialect.fields(row) or [])
    label = next((text for text in texts if _TOTAL.fullmatch(text.lower())), None)
    return label if label and _number_columns(row, dialect) else None


def ends_in_sums(chunks: Iterable[Chunk], last: bytes, dialect: Dialect) -> bool:
    """Returns whether a number in the `last` row is the sum of three or more rows above it.

    `chunks` includes that last row.
    """
    columns = _number_columns(last, dialect)

    def sums(rows: Blobs) -> list[np.typing.NDArray[np.float64]]:
        """Sums the columns once for each decimal mark. A cell that is not a number counts as 0."""
        targets = [cells.Target("float64", columns, Notation(mark, True)) for mark in ".,"]
        parsed, _ = cells.parse(rows, dialect, dialect.width, targets)
        return [np.nansum(matrix.values, axis=0) for matrix in parsed]

    with np.errstate(all="ignore"):
        stated = np.array(sums(Blobs.of([last])))
        above, count = -stated, -1
        for chunk in filter(lambda chunk: len(chunk.rows), chunks):
            above, count = above + sums(chunk.rows), count + len(chunk.rows)
        matches = np.isclose(above, stated, rtol=1e-6, atol=0) & (stated != 0)
    return count >= 3 and bool(matches.any())


def _number_columns(row: bytes, dialect: Dialect) -> list[int]:
    survey = Survey.of(Blobs.of([row]), dialect, dialect.width)
    return [*map(int, np.flatnonzero(survey.counts[:, NUMBERS].any(axis=1)))]
