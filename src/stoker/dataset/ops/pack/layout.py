"""What a plan tells a pack node: which runs of tokens make up the requested packs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np

from stoker import _native
from stoker.columns import Ints
from stoker.dataset.request import Shuffle


class Layout(NamedTuple):
    """The pieces that make up the requested packs. Each array has one entry for each piece.

    A piece is a run of tokens from one row. If it extends one token past the end of its row, that
    token is the separator. Whatever the pieces leave free at the end of a pack is padding.
    """

    packs: Ints  # The slot of the piece's pack in the request.
    segments: Ints  # The piece's number within its pack, from 1.
    targets: Ints  # Where its first token goes in the flattened output.
    sizes: Ints  # Its number of tokens, including any separator.
    rows: Ints  # The child's row that it comes from.
    starts: Ints  # Where it starts in that row.
    lengths: Ints  # The measured length of the whole row, without the separator.

    @classmethod
    def of(
        cls, slots: Ints, counts: Ints, length: int, pieces: tuple[Ints, Ints, Ints, Ints]
    ) -> Layout:
        """Lays out packs of `length` tokens. The pack in `slots[i]` has `counts[i]` pieces.

        `pieces` holds the rows, starts, sizes and lengths of all the pieces, pack after pack.
        """
        rows, starts, sizes, lengths = pieces
        slots, counts, sizes = (np.ascontiguousarray(a, np.int64) for a in (slots, counts, sizes))
        packs, segments, targets = _native.place_pieces(slots, counts, sizes, length)
        return cls(packs, segments, targets, sizes, rows, starts, lengths)


class Plan(Protocol):
    """Decides which tokens go into each pack. A plan is immutable and picklable."""

    def __len__(self) -> int:
        """Returns the number of packs."""

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        """Looks up the packs with these numbers, which go to these slots of the output."""


class OrderedPlan(ABC):
    """A plan whose epochs native code can lay out, together with those of other plans."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def order(self, shuffle: Shuffle | None) -> _native.PackOrder | None:
        """Returns the order of an epoch, or None if its packs are those of `unshuffled`."""

    def unshuffled(self, packs: Ints, slots: Ints) -> Layout:
        raise NotImplementedError

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        if (order := self.order(shuffle)) is None:
            return self.unshuffled(packs, slots)
        packs, slots = np.ascontiguousarray(packs, np.int64), np.ascontiguousarray(slots, np.int64)
        return Layout(*_native.lay_out_packs([order], None, packs, slots))
