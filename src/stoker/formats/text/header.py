"""Detects the delimiter, the title and the header from the first rows of a CSV file."""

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
from stoker.formats.text.first_row import classify_row
from stoker.formats.text.inference import Survey
from stoker.formats.text.rows import read_rows

MAX_COLUMNS = 1 << 20

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 64
MAX_COMMENTS = 10_000
_SEP_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?(?:[\r\n]|$)', re.IGNORECASE)
_KEY_AND_VALUE = re.compile(rb'"?#[^,;\t|:=]*(: |=)')


def declared_delimiter(head: bytes) -> str | None:
    """Returns the delimiter that a first line such as `sep=;` declares, as in Excel."""
    match = _SEP_LINE.match(head.removeprefix(codecs.BOM_UTF8))
    return match[1].decode() if match else None


@dataclass(frozen=True)
class Sample:
    """The first rows of a file, as text and split into fields.

    A row with malformed quotes has no fields.
    """

    dialect: Dialect
    label: str
    texts: list[bytes]
    lines: list[int]
    rows: list[list[bytes]]
    comments: int  # The number of leading rows that begin with "#".

    @classmethod
    def of(
        cls, head: bytes, dialect: Dialect, label: str, start: int, count: int = _SAMPLED_ROWS
    ) -> Sample:
        """Takes `count` rows from row `start` on. Leading comments are kept but not counted."""
        start += declared_delimiter(head) is not None
        texts: list[bytes] = []
        lines: list[int] = []
        comments = 0
        for chunk in read_rows(io.BytesIO(head).read, dialect, label):
            for row in range(start, len(chunk.rows)):
                if len(texts) == min(comments, MAX_COMMENTS) + count:
                    break
                text = chunk.rows[row]
                comments += comments == len(texts) and text.startswith((b"#", b'"#'))
                texts.append(text)
                lines.append(int(chunk.lines[row]))
            start = max(start - len(chunk.rows), 0)
        rows = [dialect.fields(text) or [] for text in texts]
        return cls(dialect, label, texts, lines, rows, comments)

    def classify_row(self, row: int) -> str:
        """Returns whether a row holds "names" or "data", or "unknown" if that is unclear."""
        first, below = self.rows[row], self.rows[row + 1 :]
        width = min(width_of(first, below), MAX_COLUMNS)
        first_survey, below_survey = (
            Survey.of(Blobs.of(texts), self.dialect, width)
            for texts in (self.texts[row : row + 1], self.texts[row + 1 :])
        )
        return classify_row(first, below, first_survey, below_survey) if width else "unknown"

    def find_table(self) -> tuple[int, int]:
        """Returns the row where the table starts, and the table's width.

        The width comes from the second half of the sample. The table starts at the first row of
        that width that is not a comment.
        """
        body = self.rows[self.comments :] or self.rows
        width = _most_common([filled_width(row) for row in body[len(body) // 2 :]])[0]
        for row, (text, fields) in enumerate(zip(self.texts, self.rows, strict=True)):
            is_comment = row < self.comments and (
                _KEY_AND_VALUE.match(text) or filled_width(fields) > usual_width(body[:9])
            )
            if not is_comment and filled_width(fields) >= width:
                return row, width
        return 0, width

    def title_rows(self) -> int:
        """Returns the number of rows above the header, or 0 unless they are clearly a title."""
        start, width = self.find_table() if self.rows else (0, 0)
        comments_follow_start = start < self.comments < len(self.rows) - 1
        if comments_follow_start and self._is_fully_named(self.comments, width):
            return self.comments if self.classify_row(self.comments) == "names" else start
        if not start:
            return 0
        if not self._is_fully_named(start, width):
            return start if start <= self.comments and self.classify_row(start) != "data" else 0
        title_cell_counts = [
            sum(map(bool, map(bytes.strip, row))) for row in self.rows[self.comments : start]
        ]
        row_kind = self.classify_row(start)
        if row_kind == "data" or max(title_cell_counts, default=0) > max(width // 2, 2):
            return 0
        if row_kind == "names" or not title_cell_counts:
            return start
        # All the cells are text, so the file may instead have a single column whose values contain
        # the delimiter. Accept a title only if there is further evidence for one.
        if len({len(row) for row in self.rows[start:-1]}) > 1:
            return 0
        blank_line_after = [
            next_line - line > 1 for line, next_line in pairwise(self.lines[start - 1 : start + 2])
        ]
        is_phrase = max(title_cell_counts) == 1 and b" " in self.texts[start - 1].strip()
        is_table = b", " not in self.texts[start] and (width > 2 or self.dialect.delimiter == "\t")
        return start if blank_line_after == [True, False] or (is_phrase and is_table) else 0

    def _is_fully_named(self, row: int, width: int) -> bool:
        """Returns whether the row has a name for every column, or for all but one."""
        return sum(bool(name.strip()) for name in self.rows[row]) >= max(width - 1, 1)

    def find_header(self) -> int:
        """Returns the number of the header row.

        Raises `DataError` if the first row may be a title or looks like data.
        """
        if (title_rows := self.title_rows()) or not self.rows[0]:
            return title_rows
        first, (start, width) = self.rows[0], self.find_table()
        full_width_rows = sum(filled_width(row) == width for row in self.rows[1:])
        too_narrow = len(first) < width and 2 * full_width_rows > len(self.rows) - 1
        unnamed_count = sum(not name.strip() for name in first[:width])
        mostly_unnamed = unnamed_count >= max(width / 2, 2) or (
            width > 1 and filled_width(first) == 1
        )
        excerpt = b", ".join(filter(None, first)).decode(errors="replace")[:60]
        subject = f"{self.label}, line {self.lines[0]}: {excerpt!r}"
        if (
            start
            and (too_narrow or mostly_unnamed or self.comments)
            and self.classify_row(start) != "data"
        ):
            raise DataError(
                f"{subject} may be a title above a table of {width} columns. Pass header={start} "
                f"to take the names from line {self.lines[start]}, or header=0 and delimiter= or "
                "names= if the first row is the header."
            )
        if start and (too_narrow or filled_width(first) == 1 or start <= self.comments):
            raise DataError(
                f"{subject} is {filled_width(first)} name(s) above rows of {width} fields. Pass "
                f"header=None and skip_rows={start} if it is a title above a table with no header, "
                "header=0 and names= with all the names, or the right delimiter=."
            )
        if self.classify_row(0) == "data":
            raise DataError(
                f"{subject} looks like data. Pass header=None if the file has no header, or "
                "header=0 if these are the names."
            )
        return 0


def choose_delimiter(
    head: bytes, dialect: Dialect, label: str, header: int | None, allow_title: bool
) -> str:
    """Returns the delimiter that splits the most rows into the same number of fields.

    The dialect's delimiter wins a tie. With `allow_title`, there may be a title above the header.
    """
    if declared := declared_delimiter(head):
        return declared
    scores: dict[str, tuple[bool, bool, bool, int]] = {}
    candidates = f"{dialect.delimiter}{_DELIMITERS}".replace(str(dialect.quote), "")
    for delimiter in dict.fromkeys(candidates):
        if scores and delimiter.encode() not in head:
            continue
        sample = Sample.of(
            head, replace(dialect, delimiter=delimiter, trim=True), label, header or 0
        )
        start = sample.title_rows() if allow_title else 0
        rows = sample.rows[start:]
        width, usual_rows = _most_common([len(row) for row in rows])
        is_regular = width > 1 and 2 * usual_rows > len(rows)
        # Prefer a delimiter that gives a table with no title, then one that gives a table below a
        # title, then one that at least splits the header. The rows of the usual width break ties.
        is_table = allow_title and is_regular and all(len(row) > 1 for row in rows[:2])
        splits_header = bool(rows) and len(rows[0]) > 1
        scores[delimiter] = is_table and not start, is_table, splits_header, is_regular * usual_rows
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if header is None and len(best) > 1 and scores[best[0]][-1]:
        raise DataError(
            f"{label} can be split at {best[0]!r} or at {best[1]!r}. Pass delimiter= with one."
        )
    return best[0]


def is_spaced(
    head: bytes, dialect: Dialect, label: str, header: int | None, allow_title: bool
) -> bool:
    """Returns whether a space follows every delimiter in the first row, as in `a, b, c`."""
    if b" " not in head:
        return False
    if allow_title:
        header = Sample.of(head, replace(dialect, trim=True), label, 0).title_rows()
    rows = Sample.of(head, replace(dialect, trim=False), label, header or 0, 1).rows
    later_fields = rows[0][1:] if rows else []
    return any(later_fields) and all(field.startswith(b" ") for field in later_fields if field)


def width_of(first: list[bytes], below: list[list[bytes]]) -> int:
    """Returns the number of columns, ignoring trailing delimiters that only the first row has."""
    return min(len(first), max(filled_width(first), usual_width(below), 1))


def usual_width(rows: list[list[bytes]]) -> int:
    return _most_common([len(row) for row in rows])[0]


def filled_width(row: Sequence[bytes]) -> int:
    """Returns the number of fields up to the last one that is not blank."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def header_names(fields: list[bytes] | None, location: str) -> list[str]:
    """Returns the names in a header row, without trailing empty ones."""
    if fields is None:
        raise DataError(
            f"{location}: the header's quotes are broken. Fix them, or pass quote=None."
        )
    try:
        return [name.decode().strip() for name in fields[: filled_width(fields)]]
    except UnicodeDecodeError:
        raise DataError(
            f'{location}: the header is not UTF-8 text. Pass encoding=, such as "cp1252".'
        ) from None


def deduplicated(names: Sequence[str]) -> list[str]:
    """Renames x, x, x to x, x_1, x_2, avoiding names that other columns already have."""
    taken, next_suffix, result = set(names), Counter[str](), []
    for name in names:
        unique_name = name
        while next_suffix[name] and unique_name in taken:
            unique_name = f"{name}_{next_suffix[name]}"
            next_suffix[name] += 1
        next_suffix[name] = next_suffix[name] or 1
        taken.add(unique_name)
        result.append(unique_name)
    return result


def _most_common(widths: list[int]) -> tuple[int, int]:
    """Returns the most common width and its count. The greatest width wins a tie."""
    return max(Counter(widths).items(), key=lambda item: item[::-1], default=(0, 0))
