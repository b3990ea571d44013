"""Random access to the rows of text files.

The index takes 12 bytes a row:

- `start` and `length`: each row's bytes in its file;
- `files`: the first row of each file, then the number of rows;
- `jump_rows` and `jump_lines`: the rows that are not on the line after the row before them, and
  their lines.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.formats.base import RecordSource, locate_rows
from stoker.formats.text.rows import Chunk, Read
from stoker.runtime import INLINE, Runtime
from stoker.storage.cache import progress
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import in_turn

_ARRAYS = {"start": "i8", "length": "u4", "jump_rows": "i8", "jump_lines": "i8"}


def index_rows(
    files: Files, writer: IndexWriter, chunks_of: Callable[[int, Read], Iterable[Chunk]]
) -> Iterator[tuple[int, Chunk]]:
    """Indexes the chunks of `chunks_of(file number, read)`, and yields each with its first row."""
    for name, dtype in _ARRAYS.items():
        writer.append(name, np.empty(0, dtype))
    firsts, count, line = [0], 0, -1
    with progress("Indexing", int(files.sizes.sum())) as bar:
        for number in in_turn(files):
            with files.open(number) as file:
                for chunk in chunks_of(number, file.read):
                    jumps = np.flatnonzero(np.diff(chunk.lines, prepend=line) != 1)
                    writer.append("start", chunk.rows.starts + chunk.offset)
                    writer.append("length", chunk.rows.lengths.astype("u4"))
                    writer.append("jump_rows", jumps + count)
                    writer.append("jump_lines", chunk.lines[jumps])
                    yield count, chunk
                    count += len(chunk.rows)
                    line = chunk.lines[-1] if len(chunk.rows) else line
                    bar.update(int(chunk.rows.lengths.sum()))
            firsts.append(count)
    writer.append("files", np.array(firsts, np.int64))


def read_head(files: Files, number: int, size: int = 1 << 16) -> bytes:
    length = min(size, int(files.sizes[number]))
    return files.read(np.array([number]), np.zeros(1, np.int64), np.array([length]))[0]


class RowSource(RecordSource):
    def __init__(self, files: Files, index: Index) -> None:
        self.files, self.index = files, index

    def __len__(self) -> int:
        return int(self.index["files"][-1])

    @property
    def file_starts(self) -> Ints:
        return self.index["files"]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers = locate_rows(self.file_starts, rows)[0]
        lengths = self.index.take("length", rows).astype("i8")
        return Extents(numbers, self.index.take("start", rows), lengths)

    def read_rows(self, rows: Ints, runtime: Runtime = INLINE) -> Blobs:
        """The text of the rows, with their line ends."""
        return self.files.read(*self.extents(rows, ()), runtime)

    def describe(self, row: int) -> str:
        number = locate_rows(self.index["files"], np.array([row]))[0][0]
        (jump,), (since,) = locate_rows(self.index["jump_rows"], np.array([row]))
        return f"{self.files.label(int(number))}, line {self.index['jump_lines'][jump] + since}"

    def corrections(self) -> Sequence[str]:
        return list(self.index.meta.get("corrections", ()))

    def identity(self) -> Any:
        # Options such as `header` and `comment` decide which lines are rows.
        spots = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        return [super().identity(), self.index.take("start", spots).tolist()]
