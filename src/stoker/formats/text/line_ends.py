"""Decides, for each file, whether a lone carriage return (CR) ends a line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from stoker.errors import DataError, check_choice
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import Chunk, without_line_ends

KEPT_CRS = "a carriage return inside a line does not start a new row"

_SAMPLED_BYTES = 1 << 14
_LINE_END = re.compile(rb"\r+\n?|\n")
_LONE_CR = re.compile(rb"\r[^\r\n]")


def check_newline(newline: str | None) -> None:
    check_choice("newline", newline, [None, "\n", "\r"])


def with_line_ends(dialect: Dialect, head: bytes, newline: str | None) -> Dialect:
    """Returns the dialect with `cr_ends_lines` set for the file that starts with `head`.

    Unless `newline` is given, CR ends lines if the first line and most others end in CR.
    """
    if newline is not None:
        return replace(dialect, cr_ends_lines=newline == "\r", width=0)
    head = head[: head.find(b"\r") + _SAMPLED_BYTES]
    if b"\r" not in head or not _LONE_CR.search(head):
        return _without_cr_ends(dialect)
    if dialect.quote:
        # Line ends inside quotes do not count.
        head = b" ".join(head.split(dialect.quote.encode())[::2])
    ends_in_cr = [line_end.endswith(b"\r") for line_end in _LINE_END.findall(head)]
    return replace(dialect, cr_ends_lines=2 * sum(ends_in_cr) > len(ends_in_cr) and ends_in_cr[0])


@lru_cache(maxsize=16)
def _without_cr_ends(dialect: Dialect) -> Dialect:
    # This runs for every file, and a new `Dialect` validates all its fields again.
    return replace(dialect, cr_ends_lines=False)


@dataclass
class LineEnds:
    """Finds a mix of line ends that makes a file's rows ambiguous. It holds numbers of lines."""

    # In a file that uses CR, only the last line may end in LF.
    first_lf: int | None = None
    # In a file that uses LF, few lines may contain a CR.
    first_cr: int | None = None
    crs: int = 0
    rows: int = 0

    def watch(self, chunks: Iterator[Chunk], cr_ends_lines: bool, label: str) -> Iterator[Chunk]:
        """Passes the chunks on. Raises `DataError` at a line below one that must be the last."""
        for chunk in chunks:
            rows = chunk.rows
            if cr_ends_lines:
                lf_lines = chunk.lines[rows.data[rows.starts + rows.lengths - 1] == ord("\n")]
                self.first_lf = self.first_lf or (int(lf_lines[0]) if len(lf_lines) else None)
                if self.first_lf and np.any(chunk.lines > self.first_lf):
                    raise _mixed_line_ends_error(
                        f"{label}, line {self.first_lf} ends in LF, below lines that end in CR"
                    )
            elif chunk.kept_crs and not self.crs:
                texts = zip(chunk.lines.tolist(), without_line_ends(rows), strict=True)
                self.first_cr = next(line for line, text in texts if b"\r" in text)
            self.crs, self.rows = self.crs + chunk.kept_crs, self.rows + len(rows)
            yield chunk

    def add(self, later: LineEnds, shift: int) -> None:
        """Merges in a later piece, whose lines are numbered `shift` too low."""
        self.first_lf = self.first_lf or (later.first_lf and later.first_lf + shift)
        self.first_cr = self.first_cr or (later.first_cr and later.first_cr + shift)
        self.crs, self.rows = self.crs + later.crs, self.rows + later.rows

    def check_file(self, label: str) -> None:
        """Raises `DataError` if so many lines contain a CR that some probably end in one."""
        if self.crs > 2 and 2 * self.crs > self.rows:
            raise _mixed_line_ends_error(
                f"{label}, line {self.first_cr} holds the first of {self.crs:,} CRs among lines "
                "that end in LF"
            )


def _mixed_line_ends_error(finding: str) -> DataError:
    return DataError(
        f'{finding}. Pass newline="\\r" if a carriage return (CR) ends a line too, or '
        'newline="\\n" if it is part of the text.'
    )
