"""Random access to the rows of text files, through an index.

The index takes 12 bytes per row, and has these arrays:

- `start` and `length` give the byte range of each row in its file.
- `files` gives the first row of each file, followed by the total number of rows.
- `jump_rows` lists the rows that do not start on the line after the previous row, and `jump_lines`
  gives their line numbers. All other line numbers follow from these.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.formats.base import RecordSource, locate_rows
from stoker.formats.text.rows import Chunk, Read
from stoker.runtime import INLINE, Runtime
from stoker.storage.cache import progress
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.parallel import iterate_with_prefetch

_ARRAYS = {"start": "i8", "length": "u4", "jump_rows": "i8", "jump_lines": "i8"}


def index_rows(
    files: Files, writer: IndexWriter, chunks_of: Callable[[int, Read], Iterable[Chunk]]
) -> Iterator[tuple[int, Chunk]]:
    """Writes the chunks from `chunks_of(file number, read)` to the index.

    Yields the number of each chunk's first row, and the chunk.
    """
    for name, dtype in _ARRAYS.items():
        writer.append(name, np.empty(0, dtype))
    first_rows, count, last_line = [0], 0, -1
    stored_sizes = files.originals.sizes
    with (
        progress("Indexing", int(stored_sizes.sum())) as bar,
        closing(iterate_with_prefetch(files)) as numbers,
    ):
        for number in numbers:
            with files.open(number) as file:
                scale = stored_sizes[number] / max(files.sizes[number], 1)
                for chunk in chunks_of(number, file.read):
                    jumps = np.flatnonzero(np.diff(chunk.lines, prepend=last_line) != 1)
                    writer.append("start", chunk.rows.starts + chunk.offset)
                    writer.append("length", chunk.rows.lengths.astype("u4"))
                    writer.append("jump_rows", jumps + count)
                    writer.append("jump_lines", chunk.lines[jumps])
                    yield count, chunk
                    count += len(chunk.rows)
                    last_line = chunk.lines[-1] if len(chunk.rows) else last_line
                    bar.update(int(chunk.rows.lengths.sum() * scale))
            first_rows.append(count)
    writer.append("files", np.array(first_rows, np.int64))


class RowSource(RecordSource):
    """A source whose rows are byte ranges of text files."""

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

    def byte_offsets(self, rows: Ints) -> Ints:
        return self.index.take("start", rows)

    def read_rows(self, rows: Ints, runtime: Runtime = INLINE) -> Blobs:
        """Returns the text of the rows, including their line ends."""
        return self.files.read(*self.extents(rows, ()), runtime)

    def describe(self, row: int) -> str:
        number = locate_rows(self.index["files"], np.array([row]))[0][0]
        (jump,), (since_jump,) = locate_rows(self.index["jump_rows"], np.array([row]))
        return (
            f"{self.files.label(int(number))}, line {self.index['jump_lines'][jump] + since_jump}"
        )

    def corrections(self) -> Sequence[str]:
        return list(self.index.meta.get("corrections", ()))

    def identity(self) -> Any:
        # Options such as `header` and `comment` decide which lines are rows.
        sampled_rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        return [super().identity(), self.index.take("start", sampled_rows).tolist()]
