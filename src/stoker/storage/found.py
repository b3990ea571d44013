"""The files that a column of paths names, once they have been looked up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Ints, UnreadFile
from stoker.runtime import Runtime
from stoker.storage.files import Files, digest


class Part(NamedTuple):
    """Files of one store. The path at `positions[i]` names file `numbers[i]`."""

    files: Files
    numbers: Ints
    positions: Ints


@dataclass(frozen=True, eq=False)
class Found:
    """The files that some paths name. Each path is in a part, in `problems` or in `contents`."""

    paths: Blobs
    parts: list[Part] = field(default_factory=list)
    # The reason and the remedy for each path that names no file, by its position.
    problems: dict[int, str] = field(default_factory=dict)
    # The positions of the values that are the content of a file, and not its path.
    contents: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def sizes(self) -> Ints:
        """The size of each file, or -1 where there is none."""
        return self._versions()[0]

    def version_digest(self) -> str:
        """Returns a hash that changes when one of the files changes, appears or goes."""
        return digest(self._versions().tobytes())

    def _versions(self) -> Ints:
        versions = np.full((2, len(self.paths)), -1)
        for files, numbers, positions in self.parts:
            versions[:, positions] = files.sizes[numbers], files.stamps[numbers]
        return versions

    def read(self, runtime: Runtime) -> Blobs:
        """Returns the content of each file, which is empty where there is none."""
        pieces = [files.read_whole(numbers, runtime) for files, numbers, _ in self.parts]
        positions = [part.positions for part in self.parts]
        if len(self.contents) or not pieces:
            pieces.append(columns.take(self.paths, self.contents))
            positions.append(self.contents)
        return _placed(columns.concat(pieces), np.concatenate(positions), len(self.paths))

    def unread(self) -> list[UnreadFile | bytes]:
        """Like `read`, but returns files that are read on demand."""
        values: list[UnreadFile | bytes] = [b""] * len(self.paths)
        for files, numbers, positions in self.parts:
            unread = columns.unread_files(files, numbers, numbers * 0, files.sizes[numbers])
            for position, file in zip(positions.tolist(), unread, strict=True):
                values[position] = file
        for position in self.contents.tolist():
            values[position] = self.paths[position]
        return values


def _placed(values: Blobs, positions: Ints, count: int) -> Blobs:
    """Returns `count` values, of which those at `positions` are given and the others are empty."""
    starts, lengths = np.zeros((2, count), np.int64)
    starts[positions], lengths[positions] = values.starts, values.lengths
    return Blobs(values.data, starts, lengths)
