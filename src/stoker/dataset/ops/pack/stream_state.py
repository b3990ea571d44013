"""What a process remembers of a stream of documents: some places in it, and some of its tokens."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from stoker.columns import Ints
from stoker.dataset.ops.pack.pool import Kept
from stoker.order.streams import DocumentOrder

# A stream first reads this many documents, and then judges their size by its recent ones.
_FIRST_ROWS, _MAX_GROWTH, _DECAY = 2, 8, 0.75
_MAX_MARKS = 16


class Mark(NamedTuple):
    """A known place in a stream."""

    offset: int  # The number of tokens before it.
    number: int  # The number of documents before it.


class Text(NamedTuple):
    """The tokens of a chunk's documents, without those that are empty."""

    table: Ints  # Rows of: the row, its start in `fields`, its length, its size with a separator.
    fields: list[Any]  # The bytes of each field's tokens.


@dataclass(eq=False)
class Chunk(Kept[Text]):
    """Consecutive documents of a stream that were tokenised together.

    `unused` counts each token twice, so that a token that two packs share can count once in each.
    """

    start: int  # The offsets of its tokens in the stream.
    stop: int
    first_number: int


@dataclass(eq=False, slots=True)
class Stream:
    """What is known of one stream. A thread holds its lock while it uses the other members."""

    order: DocumentOrder
    stored_order: Ints | None  # Translates the order's documents into rows.
    max_empty_rows: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    marks: list[Mark] = field(default_factory=lambda: [Mark(0, 0)])  # In ascending order.
    chunks: list[Chunk] = field(default_factory=list)  # In ascending order.
    bad_rows: dict[int, int] = field(default_factory=dict)  # The first one of each bad pack.
    tokens_given: int = 0
    # The documents that were tokenised lately and their tokens, with less weight on older ones.
    recent_rows: float = 0
    recent_tokens: float = 0
    planned_until: int = 0  # The end of the documents that `likely_rows` gave last.

    def rows(self, documents: Ints) -> Ints:
        return documents if self.stored_order is None else self.stored_order[documents]

    def observe(self, rows: int, tokens: int) -> None:
        """Improves `rows_for` with the size of some documents."""
        self.recent_rows = _DECAY * self.recent_rows + rows
        self.recent_tokens = _DECAY * self.recent_tokens + tokens

    def rows_for(self, tokens: int) -> int:
        """Returns how many documents to read for this many tokens. It is cautious at first."""
        if not self.recent_rows:
            return _FIRST_ROWS
        return int(self.recent_rows * min(tokens / (self.recent_tokens + 1), _MAX_GROWTH)) + 1

    def mark_before(self, offset: int) -> Mark:
        return self.marks[bisect_right(self.marks, offset, key=attrgetter("offset")) - 1]

    def add_mark(self, mark: Mark) -> None:
        """Adds a mark, and forgets the one that is furthest from it, but never the start."""
        marks = self.marks
        insort(marks, mark)
        if len(marks) > _MAX_MARKS:
            is_first_further = mark.number - marks[1].number >= marks[-1].number - mark.number
            del marks[1 if is_first_further else -1]
