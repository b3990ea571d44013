"""Plans which tokens go into each pack.

A plan consists of pieces, each of which is a run of consecutive tokens from one row. It is computed
one chunk of rows at a time, and does not depend on where the chunks end.

Saved states depend on these exact results, so they must not change.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups, offsets_of, runs

# Best fit works on windows of neighbouring rows with enough tokens to fill this many packs. The
# rows run out once per window, so a large window leaves few packs partly empty for that reason.
FITTED_PACKS = 512


class Pieces(NamedTuple):
    """For each piece: its row, where it starts in that row, and its number of tokens."""

    rows: Ints
    starts: Ints
    sizes: Ints

    def take(self, indices: Ints | slice) -> "Pieces":
        return Pieces(*(array[indices] for array in self))


class PlanPart(NamedTuple):
    """Consecutive pieces of a plan, and the packs that begin among them."""

    pieces: Pieces
    first_pieces: Ints  # The index in `pieces` at which each pack starts.
    min_rows: Ints  # For each pack, a lower bound on the rows that it and later packs read.


def _cut(first_row: int, lengths: Ints, phases: Ints, length: int) -> Pieces:
    """Cuts rows into pieces at pack boundaries. Row i starts `phases[i]` tokens into a pack."""
    counts = np.where(lengths > 0, (phases + lengths - 1) // length + 1, 0)
    rows = np.repeat(np.arange(len(lengths)), counts)
    cuts = runs(np.zeros_like(counts), counts) * length - phases[rows]
    starts = np.maximum(cuts, 0)
    return Pieces(first_row + rows, starts, np.minimum(cuts + length, lengths[rows]) - starts)


def concatenated(chunks: Iterable[Ints], length: int) -> Iterator[PlanPart]:
    """Concatenates all rows, and cuts the result every `length` tokens."""
    first_row = phase = 0
    for lengths in chunks:
        phases = (phase + offsets_of(lengths)) % length
        pieces = _cut(first_row, lengths, phases[:-1], length)
        first_pieces = np.flatnonzero((phase + offsets_of(pieces.sizes)[:-1]) % length == 0)
        yield PlanPart(pieces, first_pieces, pieces.rows[first_pieces])
        first_row, phase = first_row + len(lengths), int(phases[-1])


def best_fit(chunks: Iterable[Ints], length: int, packs: int = FITTED_PACKS) -> Iterator[PlanPart]:
    """Puts each row, longest first, into the fullest pack that has room for it.

    Only a row that is longer than a pack is split.
    """
    window_tokens = packs * length
    first_row = token_offset = window = 0
    pending: list[Pieces] = []
    for lengths in chunks:
        pieces = _cut(first_row, lengths, np.zeros_like(lengths), length)
        offsets = token_offset + offsets_of(pieces.sizes)
        for number, indices in groups(offsets[:-1] // window_tokens):
            if number != window:
                yield _fit_window(pending, length)
                window, pending = number, []
            pending.append(pieces.take(indices))
        first_row, token_offset = first_row + len(lengths), int(offsets[-1])
    if pending:
        yield _fit_window(pending, length)


def _fit_window(window: list[Pieces], length: int) -> PlanPart:
    """Assigns the pieces of one window to packs, and returns them ordered by pack."""
    pieces = Pieces(*map(np.concatenate, zip(*window, strict=True)))
    pack_numbers = _native.best_fit(pieces.sizes, length)
    first_pieces = offsets_of(np.bincount(pack_numbers))[:-1]
    min_rows = np.full(len(first_pieces), pieces.rows[0])
    return PlanPart(pieces.take(np.argsort(pack_numbers, kind="stable")), first_pieces, min_rows)
