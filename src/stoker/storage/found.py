"""The files that a column of paths names, once they have been looked up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Ints, UnreadFile
from stoker.runtime import INLINE, Runtime
from stoker.storage.archives.store import deflated_members, read_intact
from stoker.storage.files import Extents, Files, digest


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
        """Returns the content of each file, which is empty where there is none.

        A damaged member of an archive is added to `problems`.
        """
        pieces = [self._read_part(part, runtime) for part in self.parts]
        positions = [part.positions for part in self.parts]
        if len(self.contents) or not pieces:
            pieces.append(columns.take(self.paths, self.contents))
            positions.append(self.contents)
        return _placed(columns.concat(pieces), np.concatenate(positions), len(self.paths))

    def _read_part(self, part: Part, runtime: Runtime) -> Blobs:
        files, numbers, positions = part
        extents = Extents(numbers, np.zeros_like(numbers), files.sizes[numbers])
        values, problems = read_intact(files, extents, runtime)
        for index, reason in problems.items():
            self.problems[int(positions[index])] = f"{files.label(int(numbers[index]))}: {reason}"
        return values

    def unread(self, runtime: Runtime = INLINE) -> list[UnreadFile | bytes]:
        """Like `read`, but returns files that are read on demand, unless they are deflated."""
        values: list[UnreadFile | bytes] = [b""] * len(self.paths)
        for files, numbers, positions in self.parts:
            unread = columns.unread_files(files, numbers, numbers * 0, files.sizes[numbers])
            for position, file in zip(positions.tolist(), unread, strict=True):
                values[position] = file
            if (is_deflated := deflated_members(files, numbers)).any():
                # Many rows may name one recording, which is inflated only once.
                distinct, repeats = np.unique(numbers[is_deflated], return_inverse=True)
                extents = Extents(distinct, np.zeros_like(distinct), files.sizes[distinct])
                blobs, problems = read_intact(files, extents, runtime)
                contents = list(blobs)
                for position, index in zip(positions[is_deflated].tolist(), repeats, strict=True):
                    values[position] = contents[index]
                    if index in problems:
                        self.problems[position] = (
                            f"{files.label(distinct[index])}: {problems[index]}"
                        )
        for position in self.contents.tolist():
            values[position] = self.paths[position]
        return values


def _placed(values: Blobs, positions: Ints, count: int) -> Blobs:
    """Returns `count` values, of which those at `positions` are given and the others are empty."""
    starts, lengths = np.zeros((2, count), np.int64)
    starts[positions], lengths[positions] = values.starts, values.lengths
    return Blobs(values.data, starts, lengths)
