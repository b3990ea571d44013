"""The top of a CSV file: its delimiter, its header and its column names."""

from __future__ import annotations

import codecs
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise

from stoker.errors import DataError
from stoker.formats.text.dialect import MISSING, Dialect
from stoker.formats.text.rows import read_rows

MAX_COLUMNS = 1 << 20

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 50
_SEP_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?(?:[\r\n]|$)', re.IGNORECASE)
_NUMBER = re.compile(rb"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def declared_delimiter(head: bytes) -> str | None:
    """The delimiter that a first line such as `sep=;` gives, as it does to Excel."""
    found = _SEP_LINE.match(head.removeprefix(codecs.BOM_UTF8))
    return found[1].decode() if found else None


def sample(head: bytes, dialect: Dialect, label: str, start: int) -> list[list[bytes]]:
    """The fields of some rows from row `start` on. A row with broken quotes has none."""
    start += declared_delimiter(head) is not None
    chunks = read_rows(io.BytesIO(head).read, dialect, label)
    rows = islice(chain.from_iterable(chunk.rows for chunk in chunks), start, start + _SAMPLED_ROWS)
    return [dialect.fields(row) or [] for row in rows]


def choose_delimiter(head: bytes, dialect: Dialect, label: str, header: int | None) -> str:
    """The one that cuts most rows into the same number of fields; the dialect's if in doubt."""
    if declared := declared_delimiter(head):
        return declared
    scores = {}
    for mark in dict.fromkeys(f"{dialect.delimiter}{_DELIMITERS}".replace(str(dialect.quote), "")):
        rows = sample(head, replace(dialect, delimiter=mark, trim=True), label, header or 0)
        width, agreeing = _usual([len(row) for row in rows])
        regular = width > 1 and 2 * agreeing > len(rows)
        scores[mark] = bool(rows) and len(rows[0]) > 1, regular * agreeing
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if header is None and len(best) > 1 and scores[best[0]][1]:
        raise DataError(
            f"{label} can be split at {best[0]!r} or at {best[1]!r}. Pass delimiter= with one."
        )
    return best[0]


def is_spaced(head: bytes, dialect: Dialect, label: str, header: int | None) -> bool:
    """Whether a space follows every delimiter in the first row, and so belongs to it."""
    rows = sample(head, replace(dialect, trim=False), label, header or 0)
    later = rows[0][1:] if rows else []
    return any(later) and all(field.startswith(b" ") for field in later if field)


def check_header(rows: list[list[bytes]], label: str) -> None:
    """Refuses a first row that is more likely a title or data than the names of the columns."""
    first, *below = rows
    width, agreeing = _usual([filled_width(row) for row in below])
    unnamed = sum(not name.strip() for name in first[:width])
    narrow = len(first) < width and 2 * agreeing > len(below)
    gappy = unnamed >= max(width / 2, 2) or (width == 2 and filled_width(first) == 1)
    shown = b", ".join(filter(None, first)).decode(errors="replace")[:60]
    likely = next((i for i, row in enumerate(rows) if _could_name(row, width)), 0)
    if likely and (narrow or gappy):
        raise DataError(
            f"{label} starts with {shown!r}, which looks like a title above a table of {width} "
            f"columns. Pass header={likely} to take the names from that row (counted from 0, "
            "without blank lines), or delimiter= and header=0 if the first row is the header."
        )
    if narrow:
        raise DataError(
            f"{label} starts with {shown!r}, {len(first)} name(s) above rows of {width} fields. "
            "Pass header=0 and names= with all the names, or the right delimiter=."
        )
    if _is_data(first, below or [first]):
        raise DataError(
            f"{label} starts with {shown!r}, which looks like data. Pass header=None if the file "
            "has no header, or header=0 if these are the names."
        )


def width_of(first: list[bytes], below: list[list[bytes]]) -> int:
    """The number of columns. Delimiters that end only the first row add none."""
    return min(len(first), max(filled_width(first), usual_width(below), 1))


def usual_width(rows: list[list[bytes]]) -> int:
    return _usual([len(row) for row in rows])[0]


def filled_width(row: Sequence[bytes]) -> int:
    return next((width for width in range(len(row), 0, -1) if row[width - 1].strip()), 0)


def header_names(fields: list[bytes] | None, place: str) -> list[str]:
    """The names in a header row, up to the last that is not empty."""
    if fields is None:
        raise DataError(f"{place}: the header's quotes are broken. Mend them, or pass quote=None.")
    try:
        return [name.decode().strip() for name in fields[: filled_width(fields)]]
    except UnicodeDecodeError:
        raise DataError(
            f'{place}: the header is not UTF-8 text. Pass encoding=, such as "cp1252".'
        ) from None


def deduplicated(names: Sequence[str]) -> list[str]:
    """X, X, X becomes X, X_1, X_2, passing over names that other columns have."""
    taken, used, result = set(names), Counter[str](), []
    for name in names:
        new = name
        while used[name] and new in taken:
            new = f"{name}_{used[name]}"
            used[name] += 1
        used[name] = used[name] or 1
        taken.add(new)
        result.append(new)
    return result


def _usual(widths: list[int]) -> tuple[int, int]:
    """The commonest width, the greatest of them in a tie, and its count."""
    return max(Counter(widths).items(), key=lambda item: item[::-1], default=(0, 0))


def _could_name(row: list[bytes], width: int) -> bool:
    names = [name for name in row if name.strip() and not _NUMBER.fullmatch(name)]
    return filled_width(row) >= width and len(names) >= max(width - 1, 2)


def _is_word(field: bytes) -> bool:
    return not _NUMBER.fullmatch(field) and field.strip().decode(errors="replace") not in MISSING


def _holds_numbers(rows: list[list[bytes]], place: int) -> bool:
    """Most cells must be numbers: in a column of hex ids, some are by chance."""
    cells = [row[place] for row in rows if place < len(row)]
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 2 * sum(map(_is_word, cells))


def _is_data(first: list[bytes], below: list[list[bytes]]) -> bool:
    """Numbers stand above numbers, and do not count up as years or pandas' default names do."""
    numbers = [field.strip() for field in first if _NUMBER.fullmatch(field)]
    words = (place for place, field in enumerate(first) if _is_word(field))
    if not numbers or any(_holds_numbers(below, place) for place in words):
        return False
    if not all(number.isdigit() and len(number) < 10 for number in numbers):
        return True
    values = [int(number) for number in numbers]
    years = len(values) > 1 and 1000 < values[0] < 2200 and all(a < b for a, b in pairwise(values))
    return not (years or values == list(range(len(values))))
