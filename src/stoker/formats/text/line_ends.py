"""Decides, for each file, whether a lone carriage return (CR) ends a line."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from stoker.errors import DataError, check_choice
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import Chunk, Read, read_rows, without_line_ends

KEPT_CRS = "a carriage return inside a line does not start a new row"

_HEAD_BYTES = 1 << 20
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


def read_file_rows(
    read: Read, dialect: Dialect, label: str, newline: str | None
) -> Iterator[Chunk]:
    """Yields the rows of a file, split at the line ends that the file uses."""
    head = more = read(_HEAD_BYTES)
    while (
        more
        and b"\n" not in head
        and b"\r" not in head[:-1]
        and len(head) <= dialect.max_line_length
    ):
        head += (more := read(len(head)))
    # With several columns, the number of fields shows whether each CR ends a row.
    has_columns, head_stream = dialect.width > 1, io.BytesIO(head)
    dialect = with_line_ends(dialect, head, newline)
    chunks = read_rows(lambda size: head_stream.read(size) or read(size), dialect, label)
    if newline is not None or has_columns:
        return chunks
    return _refuse_lfs(chunks, label) if dialect.cr_ends_lines else _refuse_many_crs(chunks, label)


def _refuse_lfs(chunks: Iterator[Chunk], label: str) -> Iterator[Chunk]:
    """Raises `DataError` if a line other than the last ends in LF, in a file that uses CR."""
    first_lf_line = 0
    for chunk in chunks:
        rows = chunk.rows
        lf_lines = chunk.lines[rows.data[rows.starts + rows.lengths - 1] == ord("\n")]
        first_lf_line = first_lf_line or (int(lf_lines[0]) if len(lf_lines) else 0)
        if first_lf_line and np.any(chunk.lines > first_lf_line):
            raise _mixed_line_ends_error(
                f"{label}, line {first_lf_line} ends in LF, below lines that end in CR"
            )
        yield chunk


def _refuse_many_crs(chunks: Iterator[Chunk], label: str) -> Iterator[Chunk]:
    """Raises `DataError` if so many lines contain a CR that part of the file probably uses CR."""
    cr_count, row_count, line = 0, 0, 0
    for chunk in chunks:
        if chunk.kept_crs and not cr_count:
            texts = zip(chunk.lines.tolist(), without_line_ends(chunk.rows), strict=True)
            line = next(line for line, text in texts if b"\r" in text)
        cr_count, row_count = cr_count + chunk.kept_crs, row_count + len(chunk.rows)
        yield chunk
    if cr_count > 2 and 2 * cr_count > row_count:
        raise _mixed_line_ends_error(
            f"{label}, line {line} holds the first of {cr_count:,} CRs among lines that end in LF"
        )


def _mixed_line_ends_error(finding: str) -> DataError:
    return DataError(
        f'{finding}. Pass newline="\\r" if a carriage return (CR) ends a line too, or '
        'newline="\\n" if it is part of the text.'
    )
