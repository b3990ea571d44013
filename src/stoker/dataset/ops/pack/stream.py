"""The endless packs of raw text that a blend with `weights` and `length` reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.node import Node
from stoker.dataset.ops.pack.documents import Documents
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.pool import PerProcess
from stoker.dataset.ops.pack.reader import StreamReader
from stoker.dataset.ops.pack.tokens import stale_lengths_error
from stoker.dataset.request import PlannedRead, Request, Shuffle
from stoker.formats.base import ListViews
from stoker.order.lanes import Blocks
from stoker.runtime import INLINE

_ENDLESS = 1 << 62


class StreamPlan:
    """Finds a pack's documents by tokenising them."""

    def __init__(self, documents: Documents, options: PackOptions) -> None:
        self.documents = documents
        self.reader = PerProcess(partial(StreamReader, documents, options))

    def __len__(self) -> int:
        return _ENDLESS

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        return self.reader.get().read(packs, slots, shuffle, INLINE, use=False)[1]


@dataclass(frozen=True, eq=False)
class StreamPack(Pack):
    """Row q is pack `q // lanes` of the endless lane `q % lanes`."""

    plan: StreamPlan

    @property
    def uses_shuffle(self) -> bool:
        return True

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return positions

    def identity(self) -> Any:
        options, end_token = self.options, self.options.end_token
        cuts = [options.length, options.overlap, None if end_token is None else int(end_token)]
        return ["stream", *cuts, self.plan.documents.outputs[0], options.key, self.child.identity()]

    def as_released(self, child: Node) -> Node:
        return self  # Release 0.1.0 had no such packs, so the identity refuses its states.

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return streamed_blocks(super().blocks_in_use(fields), len(self.child))

    def passes(self, draws: int, shuffle: Shuffle | None) -> float | None:
        """Estimates how many passes over the documents the first `draws` packs make."""
        return self.plan.reader.get().passes(draws)

    def read_packs(
        self, request: Request, packs: Ints, slots: Ints, shuffle: Shuffle | None, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        lists, layout, bad_rows = self.plan.reader.get().read(
            packs, slots, shuffle, request.runtime
        )
        by_name = dict(zip(self.options.token_names, lists, strict=True))
        errors = {slot: self._error_of(row) for slot, row in bad_rows.items()}
        return [self._in_packed_dtype(name, by_name[name]) for name in names], layout, errors

    def _in_packed_dtype(self, name: str, tokens: ListViews) -> ListViews:
        if (dtype := np.dtype(self.packed[name].dtype)) == tokens.dtype:
            return tokens
        buffers = [part.view(tokens.dtype).astype(dtype).view(np.uint8) for part in tokens.buffers]
        return tokens._replace(buffers=buffers, dtype=dtype)

    def _error_of(self, row: int) -> Exception:
        """Reads a bad document again, because its error is not kept with its count."""
        if not (errors := self.plan.documents.tokenize(np.array([row]), INLINE).errors):
            record = self.child.describe(row)
            raise stale_lengths_error(f"{record} was bad when it was counted, but is not", "pack")
        errors[0].add_note('Pass on_error="skip" to pack, to leave bad rows out.')
        return errors[0]

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        """Estimates the reads, because exact ones need the counts of all earlier documents."""
        reader, packs = self.plan.reader.get(), request.rows
        if request.for_message:
            slots = np.arange(len(packs))
            _, layout, bad_rows = reader.read(packs, slots, request.shuffle, INLINE, use=False)
            rows = np.append(layout.rows, np.array([*bad_rows.values()], np.int64))
        else:
            rows = reader.likely_rows(packs, request.shuffle)
        return self.child.planned_reads(self._forward(request, rows))


def streamed_blocks(blocks: list[Blocks], rows: int) -> list[Blocks]:
    """Marks blocks as needing lanes. Data without blocks, such as a table in memory, gets one."""
    blocks = blocks or [Blocks(np.array([0, rows]), 0, 0, in_memory=False)]
    return [replace(part, streamed=True) for part in blocks]
