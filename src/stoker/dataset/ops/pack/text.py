"""Packs of raw text, which count their documents only when an exact epoch is needed."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from stoker.columns import Bytes, Ints
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.lengths import fields_to_measure
from stoker.dataset.ops.pack.documents import Documents
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.plan import counted_pack
from stoker.dataset.ops.pack.pool import POOL, Kept, PerProcess
from stoker.dataset.ops.pack.stream import StreamPack, StreamPlan, streamed_blocks
from stoker.dataset.ops.tokenize import Tokenize
from stoker.dataset.request import Request, Shuffle
from stoker.formats.base import ListViews
from stoker.order.lanes import Blocks
from stoker.runtime import wait_interruptibly


def text_pack(node: Node, options: PackOptions) -> Node | None:
    """Returns None unless these are packs of tokenised text whose documents may be split."""
    if options.overlong != "split" or not any(isinstance(step, Tokenize) for step in tree(node)):
        return None
    plan = LazyPlan(node, options)
    if plan.documents is None:
        packed, features = plan.counted.packed, plan.counted.field_features
    else:
        packed = options.packed(dict.fromkeys(options.names, ("int32", ())))
        features = options.features(packed)
    return TextPack(node, options, packed, plan, features)


@dataclass(eq=False)
class _Document(Kept[list[Bytes]]):
    """The bytes of each field of a document that spans several packs."""

    tokenized: Future[None] = field(default_factory=Future)


class _SplitDocuments:
    """Finds the documents that are in the pool, or that some thread is tokenising."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_key: WeakValueDictionary[Hashable, _Document] = WeakValueDictionary()


class LazyPlan:
    """The plan of the counted packs, which is made on first use."""

    def __init__(self, node: Node, options: PackOptions) -> None:
        self._node, self._options = node, options
        self.documents = Documents.of(
            fields_to_measure(node, options.token_names, options.key, "pack")
        )
        self.split_documents = PerProcess(_SplitDocuments)

    @cached_property
    def counted(self) -> Pack:
        return counted_pack(self._node, self._options)

    @cached_property
    def stream(self) -> StreamPlan | None:
        """It is made once, so that all the phases of a run share what has been tokenised."""
        if self.documents is None or self._options.method != "concat":
            return None
        return StreamPlan(self.documents, self._options)

    def __len__(self) -> int:
        return len(self.counted)

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        return self.counted.plan.layout(packs, slots, shuffle)


@dataclass(frozen=True, eq=False)
class TextPack(Pack):
    """The counted packs of tokenised text. A document that spans packs is tokenised only once."""

    plan: LazyPlan

    def as_stream(self) -> Node | None:
        if (stream := self.plan.stream) is None:
            return None
        return StreamPack(self.child, self.options, self.packed, stream, self.field_features)

    def identity(self) -> Any:
        return self.plan.counted.identity()

    def as_released(self, child: Node) -> Node:
        return self  # Release 0.1.0 had no `tokenize`, so the identity refuses its states.

    @property
    def uses_shuffle(self) -> bool:
        return self.plan.counted.uses_shuffle

    def first_position(self, shuffle: Shuffle) -> int:
        return self.plan.counted.first_position(shuffle)

    def child_shuffle(self, shuffle: Shuffle | None) -> Shuffle | None:
        return self.plan.counted.child_shuffle(shuffle)

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return self.plan.counted.rows_at(positions, shuffle)

    @property
    def blocks(self) -> Blocks | None:
        return self.plan.counted.blocks

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return streamed_blocks(self.plan.counted.blocks_in_use(fields), len(self))

    def read_tokens(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        read = self.plan.counted.read_tokens
        rows, firsts, piece_rows = np.unique(layout.rows, return_index=True, return_inverse=True)
        # Tokens that a piece shares with the pack before it are not counted again.
        tokens = np.minimum(layout.sizes, layout.lengths - layout.starts)
        tokens -= np.minimum(layout.starts, self.options.overlap) * (layout.segments == 1)
        used = np.bincount(piece_rows, np.maximum(tokens, 0)).astype(np.int64)
        split = np.flatnonzero(used < layout.lengths[firsts]).tolist()
        shuffle = self.child_shuffle(request.shuffle)
        claimed: dict[int, _Document] = {}
        shared: dict[int, _Document] = {}
        try:
            with (known := self.plan.split_documents.get()).lock:
                for index in split:
                    document = known.by_key.get(key := (int(rows[index]), shuffle, *names))
                    if document is None or (document.tokenized.done() and document.value is None):
                        length = int(layout.lengths[firsts[index]])
                        claimed[index] = known.by_key[key] = _Document(None, length, 0)
                    else:
                        shared[index] = document
            is_own = ~np.isin(piece_rows, list(shared))
            own_layout = Layout(*(array[is_own] for array in layout))
            lists, _, errors = read(request, own_layout, names) if is_own.any() else ([], None, {})
            if not errors:
                own_firsts = (is_own.cumsum() - 1)[firsts]
                for index, document in claimed.items():
                    document.value = [_copy_of(part, int(own_firsts[index])) for part in lists]
                    document.nbytes = sum(part.nbytes for part in document.value) + 2048
                POOL.add(claimed.values())
        finally:
            for document in claimed.values():
                document.tokenized.set_result(None)
        # A thread waits for others only after it has finished its own documents.
        for document in shared.values():
            wait_interruptibly(document.tokenized)
        values = [document.value for document in shared.values()]
        POOL.use((document, int(used[index])) for index, document in (claimed | shared).items())
        if errors or any(value is None for value in values):
            return read(request, layout, names)
        # The shared documents' buffers come first.
        shared_buffers = np.searchsorted(list(shared), piece_rows)
        merged = []
        for number, name in enumerate(names):
            buffers = [value[number] for value in values if value is not None]
            which, starts = shared_buffers.copy(), np.zeros_like(piece_rows)
            if lists:
                own = lists[number]
                which[is_own], starts[is_own] = own.which + len(buffers), own.starts
                buffers += own.buffers
            dtype = np.dtype(self.packed[name].dtype)
            merged.append(ListViews(buffers, dtype, which, starts, layout.lengths))
        return merged, layout, {}


def _copy_of(lists: ListViews, index: int) -> Bytes:
    start, width = int(lists.starts[index]), lists.dtype.itemsize
    stop = start + int(lists.lengths[index])
    return lists.buffers[lists.which[index]][start * width : stop * width].copy()
