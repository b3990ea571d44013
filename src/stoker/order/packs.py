"""Plans that put rows into packs. Saved states depend on every number computed here.

A plan is made of pieces, each some consecutive tokens of one row. It is made a chunk of rows at a
time, and does not depend on where the chunks end.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups, offsets_of, runs

# Best fit chooses among the neighbouring rows that fill this many packs. Only the last of them
# is left part empty for want of rows.
_WINDOW_PACKS = 512


class Pieces(NamedTuple):
    rows: Ints
    starts: Ints  # Of each piece in its row.
    sizes: Ints

    def take(self, chosen: Ints | slice) -> "Pieces":
        return Pieces(*(array[chosen] for array in self))


class Part(NamedTuple):
    """Consecutive pieces of a plan, and the packs that begin among them."""

    pieces: Pieces
    firsts: Ints  # The first piece of each pack.
    leads: Ints  # For each pack, a row that neither it nor a later pack goes back beyond.


def _cut(first_row: int, lengths: Ints, phases: Ints, length: int) -> Pieces:
    """Rows cut wherever a token's place in its row plus the row's phase is a multiple of length."""
    counts = np.where(lengths > 0, (phases + lengths - 1) // length + 1, 0)
    rows = np.repeat(np.arange(len(lengths)), counts)
    cuts = runs(np.zeros_like(counts), counts) * length - phases[rows]
    starts = np.maximum(cuts, 0)
    return Pieces(first_row + rows, starts, np.minimum(cuts + length, lengths[rows]) - starts)


def concatenated(chunks: Iterable[Ints], length: int) -> Iterator[Part]:
    """All rows end to end, cut every `length` tokens."""
    row = phase = 0
    for lengths in chunks:
        phases = (phase + offsets_of(lengths)) % length
        pieces = _cut(row, lengths, phases[:-1], length)
        firsts = np.flatnonzero((phase + offsets_of(pieces.sizes)[:-1]) % length == 0)
        yield Part(pieces, firsts, pieces.rows[firsts])
        row, phase = row + len(lengths), int(phases[-1])


def best_fit(chunks: Iterable[Ints], length: int) -> Iterator[Part]:
    """Longest first, each row whole into the fullest pack with room. Only over-long rows split."""
    span = _WINDOW_PACKS * length
    row = tokens = window = 0
    waiting: list[Pieces] = []
    for lengths in chunks:
        pieces = _cut(row, lengths, np.zeros_like(lengths), length)
        offsets = tokens + offsets_of(pieces.sizes)
        for number, chosen in groups(offsets[:-1] // span):
            if number != window:
                yield _fitted(waiting, length)
                window, waiting = number, []
            waiting.append(pieces.take(chosen))
        row, tokens = row + len(lengths), int(offsets[-1])
    if waiting:
        yield _fitted(waiting, length)


def _fitted(window: list[Pieces], length: int) -> Part:
    pieces = Pieces(*map(np.concatenate, zip(*window, strict=True)))
    packs = _native.best_fit(pieces.sizes, length)
    firsts = offsets_of(np.bincount(packs))[:-1]
    leads = np.full(len(firsts), pieces.rows[0])
    return Part(pieces.take(np.argsort(packs, kind="stable")), firsts, leads)
