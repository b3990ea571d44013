"""The top of a CSV file: its delimiter, its title, its header and its column names."""

from __future__ import annotations

import codecs
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from stoker.columns import Blobs
from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.first_row import judge
from stoker.formats.text.inference import Survey
from stoker.formats.text.rows import read_rows

MAX_COLUMNS = 1 << 20

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 64
MOST_COMMENTS = 10_000
_SEP_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?(?:[\r\n]|$)', re.IGNORECASE)
_KEY_AND_VALUE = re.compile(rb'"?#[^,;\t|:=]*(: |=)')


def declared_delimiter(head: bytes) -> str | None:
    """The delimiter that a first line such as `sep=;` gives, as it does to Excel."""
    found = _SEP_LINE.match(head.removeprefix(codecs.BOM_UTF8))
    return found[1].decode() if found else None


@dataclass(frozen=True)
class Sample:
    """Some rows at the top of a file. A row with broken quotes has no fields."""

    dialect: Dialect
    label: str
    texts: list[bytes]
    lines: list[int]
    rows: list[list[bytes]]
    comments: int  # The rows at the start that begin with "#".

    @classmethod
    def of(
        cls, head: bytes, dialect: Dialect, label: str, start: int, count: int = _SAMPLED_ROWS
    ) -> Sample:
        """`count` rows from row `start` on, besides comments."""
        start += declared_delimiter(head) is not None
        texts: list[bytes] = []
        lines: list[int] = []
        comments = 0
        for chunk in read_rows(io.BytesIO(head).read, dialect, label):
            for row in range(start, len(chunk.rows)):
                if len(texts) == min(comments, MOST_COMMENTS) + count:
                    break
                text = chunk.rows[row]
                comments += comments == len(texts) and text.startswith((b"#", b'"#'))
                texts.append(text)
                lines.append(int(chunk.lines[row]))
            start = max(start - len(chunk.rows), 0)
        rows = [dialect.fields(text) or [] for text in texts]
        return cls(dialect, label, texts, lines, rows, comments)

    def judge(self, row: int) -> str:
        """Whether a row holds "names" or "data", or "unknown"."""
        first, below = self.rows[row], self.rows[row + 1 :]
        width = min(width_of(first, below), MAX_COLUMNS)
        own, others = (
            Survey.of(Blobs.of(texts), self.dialect, width)
            for texts in (self.texts[row : row + 1], self.texts[row + 1 :])
        )
        return judge(first, below, own, others) if width else "unknown"

    def table(self) -> tuple[int, int]:
        """The first row that is as wide as the last ones and is no comment, and that width."""
        body = self.rows[self.comments :] or self.rows
        width = _usual([filled_width(row) for row in body[len(body) // 2 :]])[0]
        for row, (text, fields) in enumerate(zip(self.texts, self.rows, strict=True)):
            is_comment = row < self.comments and (
                _KEY_AND_VALUE.match(text) or filled_width(fields) > usual_width(body[:9])
            )
            if not is_comment and filled_width(fields) >= width:
                return row, width
        return 0, width

    def title_rows(self) -> int:
        """The number of rows above the header, if they can only be a title or comments."""
        start, width = self.table() if self.rows else (0, 0)
        if start < self.comments < len(self.rows) - 1 and self._names_all(self.comments, width):
            return self.comments if self.judge(self.comments) == "names" else start
        if not start:
            return 0
        if not self._names_all(start, width):
            return start * (start <= self.comments and self.judge(start) != "data")
        filled = [sum(map(bool, map(bytes.strip, row))) for row in self.rows[self.comments : start]]
        verdict = self.judge(start)
        if verdict == "data" or max(filled, default=0) > max(width // 2, 2):
            return 0
        if verdict == "names" or not filled:
            return start
        # With only text below, these could be the header and rows of one column of lists or prose.
        if len({len(row) for row in self.rows[start:-1]}) > 1:
            return 0
        gaps = [after - line > 1 for line, after in pairwise(self.lines[start - 1 : start + 2])]
        is_phrase = max(filled) == 1 and b" " in self.texts[start - 1].strip()
        is_table = b", " not in self.texts[start] and (width > 2 or self.dialect.delimiter == "\t")
        return start * (gaps == [True, False] or (is_phrase and is_table))

    def _names_all(self, row: int, width: int) -> bool:
        """Whether at most one column would be without a name."""
        return sum(bool(name.strip()) for name in self.rows[row]) >= max(width - 1, 1)

    def find_header(self) -> int:
        """The row with the names. Refuses a first row that is more likely a title or data."""
        if (titles := self.title_rows()) or not self.rows[0]:
            return titles
        first, (start, width) = self.rows[0], self.table()
        agreeing = sum(filled_width(row) == width for row in self.rows[1:])
        narrow = len(first) < width and 2 * agreeing > len(self.rows) - 1
        unnamed = sum(not name.strip() for name in first[:width])
        gappy = unnamed >= max(width / 2, 2) or (width > 1 and filled_width(first) == 1)
        shown = b", ".join(filter(None, first)).decode(errors="replace")[:60]
        found = f"{self.label}, line {self.lines[0]}: {shown!r}"
        if start and (narrow or gappy or self.comments) and self.judge(start) != "data":
            raise DataError(
                f"{found} may be a title above a table of {width} columns. Pass header={start} to "
                f"take the names from line {self.lines[start]}, or header=0 and delimiter= or "
                "names= if the first row is the header."
            )
        if start and (narrow or filled_width(first) == 1 or start <= self.comments):
            raise DataError(
                f"{found} is {filled_width(first)} name(s) above rows of {width} fields. Pass "
                f"header=None and skip_rows={start} if it is a title above a table with no header, "
                "header=0 and names= with all the names, or the right delimiter=."
            )
        if self.judge(0) == "data":
            raise DataError(
                f"{found} looks like data. Pass header=None if the file has no header, or header=0 "
                "if these are the names."
            )
        return 0


def choose_delimiter(
    head: bytes, dialect: Dialect, label: str, header: int | None, titles: bool
) -> str:
    """The one that cuts most rows into the same number of fields; the dialect's if in doubt.

    With `titles`, a title may stand above the header.
    """
    if declared := declared_delimiter(head):
        return declared
    scores: dict[str, tuple[bool, bool, bool, int]] = {}
    for mark in dict.fromkeys(f"{dialect.delimiter}{_DELIMITERS}".replace(str(dialect.quote), "")):
        if scores and mark.encode() not in head:
            continue
        sample = Sample.of(head, replace(dialect, delimiter=mark, trim=True), label, header or 0)
        start = sample.title_rows() if titles else 0
        rows = sample.rows[start:]
        width, agreeing = _usual([len(row) for row in rows])
        regular = width > 1 and 2 * agreeing > len(rows)
        # A mark that splits the header is better, unless it takes rows of a table for a title.
        is_table = titles and regular and all(len(row) > 1 for row in rows[:2])
        splits_header = bool(rows) and len(rows[0]) > 1
        scores[mark] = is_table and not start, is_table, splits_header, regular * agreeing
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if header is None and len(best) > 1 and scores[best[0]][-1]:
        raise DataError(
            f"{label} can be split at {best[0]!r} or at {best[1]!r}. Pass delimiter= with one."
        )
    return best[0]


def is_spaced(head: bytes, dialect: Dialect, label: str, header: int | None, titles: bool) -> bool:
    """Whether a space follows every delimiter in the first row, and so belongs to it."""
    if b" " not in head:
        return False
    if titles:
        header = Sample.of(head, replace(dialect, trim=True), label, 0).title_rows()
    rows = Sample.of(head, replace(dialect, trim=False), label, header or 0, 1).rows
    later = rows[0][1:] if rows else []
    return any(later) and all(field.startswith(b" ") for field in later if field)


def width_of(first: list[bytes], below: list[list[bytes]]) -> int:
    """The number of columns. Delimiters that end only the first row add none."""
    return min(len(first), max(filled_width(first), usual_width(below), 1))


def usual_width(rows: list[list[bytes]]) -> int:
    return _usual([len(row) for row in rows])[0]


def filled_width(row: Sequence[bytes]) -> int:
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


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
