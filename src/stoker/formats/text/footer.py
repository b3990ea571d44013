"""The rows at the end of a CSV file that are not data."""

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
    held: list[Chunk] = []
    for chunk in chunks:
        held.append(chunk)
        while held and sum(len(later.rows) for later in held[1:]) >= count:
            yield held.pop(0)
    if held:
        yield held[0].select(slice(max(sum(len(chunk.rows) for chunk in held) - count, 0)))


def without_totals(
    chunks: Iterable[Chunk], dialect: Dialect, is_totals: Callable[[Chunk], bool]
) -> Iterator[Chunk]:
    """Leaves out a last row that is labelled as totals, if `is_totals` of that row agrees."""
    held = None
    for chunk in chunks:
        if held and len(chunk.rows):
            yield held
            held = None
        if len(chunk.rows) and totals_label(chunk.rows[len(chunk.rows) - 1], dialect):
            held = chunk
        else:
            yield chunk
    if held:
        yield held.select(slice(-1)) if is_totals(held.select(slice(-1, None))) else held


def totals_label(row: bytes, dialect: Dialect) -> str | None:
    """The cell with a word such as "Total", in a row that also has numbers."""
    if not _TOTAL.search(row.decode(errors="replace").lower()):
        return None
    texts = (field[:80].decode(errors="replace").strip() for field in dialect.fields(row) or [])
    label = next((text for text in texts if _TOTAL.fullmatch(text.lower())), None)
    return label if label and _number_columns(row, dialect) else None


def ends_in_sums(chunks: Iterable[Chunk], last: bytes, dialect: Dialect) -> bool:
    """Whether a number in the `last` row of the chunks is the sum of three or more above it."""
    columns = _number_columns(last, dialect)

    def sums(rows: Blobs) -> list[np.typing.NDArray[np.float64]]:
        """With a decimal point and with a comma. A cell that is no number counts as zero."""
        targets = [cells.Target("float64", columns, Notation(mark, True)) for mark in ".,"]
        parsed, _ = cells.parse(rows, dialect, dialect.width, targets)
        return [np.nansum(found.values, axis=0) for found in parsed]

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
