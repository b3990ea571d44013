"""The node whose rows are packs of its child's tokens."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints, offsets_of
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.pack.layout import Layout, Plan
from stoker.dataset.ops.pack.options import (
    ADDED_FIELDS,
    IGNORED_LABEL,
    PackedField,
    PackOptions,
    holds_labels,
)
from stoker.dataset.ops.pack.tokens import read_token_views, stale_lengths_error, token_lists
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table, check_fields
from stoker.dataset.scan import scan_keys
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.formats.base import ListViews
from stoker.order.lanes import Blocks
from stoker.runtime import Runtime


@dataclass(frozen=True, eq=False)
class Pack(Node):
    """Rows of `length` tokens, assembled from the child's rows according to a plan."""

    child: Node
    options: PackOptions
    packed: Mapping[str, PackedField]
    plan: Plan
    field_features: Mapping[str, Feature]

    # Whether `fetch_together` gives all the fields.
    fusable: ClassVar[bool] = True

    @property
    def length(self) -> int:
        return self.options.length

    @abstractmethod
    def as_released(self, child: Node) -> Node:
        """Returns these packs as release 0.1.0 planned them over `child`."""

    def __len__(self) -> int:
        return len(self.plan)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.field_features

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def child_shuffle(self, shuffle: Shuffle | None) -> Shuffle | None:
        """Returns the shuffle under which the plan's rows are those of the child."""
        return None

    def _forward(self, request: Request, rows: Ints) -> Request:
        """Returns the request for the child's rows, with the keys that they were measured with."""
        fields, shuffle = request.fields, self.child_shuffle(request.shuffle)
        check_fields(fields or (), self.field_features)
        names = [name for name in self.packed if fields is None or name in fields]
        return Request(
            rows, scan_keys(rows), names, shuffle, runtime=request.runtime, for_pack=True
        )

    def fetch(self, request: Request) -> Table:
        slots = np.arange(len(request.rows))
        return self.fetch_together(request, [(self, request.rows, slots, request.shuffle)])

    def fetch_together(
        self, request: Request, parts: Iterable[tuple[Pack, Ints, Ints, Shuffle | None]]
    ) -> Table:
        """Fetches packs from several nodes into one table, without a separate merge step.

        Each part is a node, the numbers of its packs, their slots in the request, and their
        shuffle. The nodes must have the same `field_types` and features for the requested fields.
        """
        names = list(self.field_features) if request.fields is None else request.fields
        check_fields(names, self.field_features)
        columns = self.allocate(len(request.rows), names, request.runtime)
        errors: dict[int, Exception] = {}
        layouts = []
        for node, numbers, slots, shuffle in parts:
            packed = [name for name in node.packed if name in columns]
            lists, layout, bad_packs = node.read_packs(request, numbers, slots, shuffle, packed)
            errors |= bad_packs
            layouts.append((node, layout, slots))
            with request.runtime.timed("decode"):
                node.write_tokens(packed, lists, layout, columns)
        with request.runtime.timed("decode"):
            self.write_added_fields(len(request.rows), layouts, columns)
        features = {name: self.field_features[name] for name in names}
        slots = np.arange(len(request.rows))
        table = Table({name: columns[name] for name in names}, features, slots, {}, set(names))
        table.drop(errors)
        return table

    @cached_property
    def field_types(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and the shape of each field of a pack."""
        types = {
            name: (spec.dtype, (self.length, *spec.shape)) for name, spec in self.packed.items()
        }
        return types | {name: (dtype, (self.length,)) for name, dtype in ADDED_FIELDS.items()}

    def allocate(
        self, count: int, names: Sequence[str], runtime: Runtime
    ) -> dict[str, NDArray[Any]]:
        """Allocates the output arrays in one buffer, so that it is large enough to be recycled."""
        types = {name: self.field_types[name] for name in names}
        sizes = [
            count * math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in types.values()
        ]
        # Each array starts at a multiple of 64 bytes.
        starts = offsets_of([size + -size % 64 for size in sizes]).tolist()
        buffer = runtime.empty((starts[-1],), np.uint8)
        return {
            name: buffer[start : start + size].view(dtype).reshape(count, *shape)
            for (name, (dtype, shape)), start, size in zip(
                types.items(), starts, sizes, strict=False
            )
        }

    def read_packs(
        self, request: Request, packs: Ints, slots: Ints, shuffle: Shuffle | None, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Lays out some packs, and returns what `read_tokens` does for their pieces."""
        layout = self.plan.layout(packs, slots, shuffle)
        if not (names and len(layout.rows)):
            return [], layout, {}
        if shuffle != request.shuffle and self.child.uses_shuffle:
            request = replace(request, shuffle=shuffle)
        return self.read_tokens(request, layout, names)

    def read_tokens(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Reads the pieces' rows.

        Returns, for each field, the tokens of each good piece's row in the packed dtype. Then come
        the layout of the good pieces, and the errors of the bad packs by slot.
        """
        if (lists := self._read_views(request, layout, names)) is not None:
            return lists, layout, {}
        return self._read_decoded(request, layout, names)

    def _read_views(
        self, request: Request, layout: Layout, names: list[str]
    ) -> list[ListViews] | None:
        """Returns zero-copy views of each piece's row, or None if the rows have to be decoded."""
        # Reading views uses no random numbers, so the keys do not matter.
        child_request = Request(
            layout.rows, layout.rows.view(np.uint64), names, runtime=request.runtime
        )
        lists = read_token_views(self.child, child_request)
        if lists is None:
            return None
        for name, tokens in zip(names, lists, strict=True):
            if tokens.dtype != self.packed[name].dtype or (tokens.lengths != layout.lengths).any():
                return None
        return lists

    def _read_decoded(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Does the work of `read_tokens` by decoding the rows."""
        rows, piece_rows = np.unique(layout.rows, return_inverse=True)
        table = self.child.fetch_decoded(request := self._forward(request, rows))
        lists, rejected = token_lists(table, names)
        row_errors, pack_errors = table.errors, {}
        for index, (name, reason) in rejected.items():
            slot = int(table.slots[index])
            record = self.child.describe(rows[slot], request.shuffle)
            row_errors[slot] = bad_sample(record, name, reason)
        if row_errors:
            # A pack is bad if any of its rows is, and reports the first such row's error.
            is_bad = np.isin(piece_rows, list(row_errors))
            pack_errors = {
                int(layout.packs[i]): row_errors[piece_rows[i]]
                for i in np.flatnonzero(is_bad)[::-1]
            }
            layout, piece_rows = Layout(*(array[~is_bad] for array in layout)), piece_rows[~is_bad]
        indices, views = np.searchsorted(table.slots, piece_rows), []
        for name, tokens in lists.items():
            lengths = tokens.lengths[indices]
            if (changed := lengths != layout.lengths).any():
                record = self.child.describe(layout.rows[changed][0], request.shuffle)
                raise stale_lengths_error(
                    f"{record}: field {name!r} is not as long as when it was measured", "pack"
                )
            buffer, starts = self.as_packed_bytes(name, tokens.values), tokens.offsets[indices]
            dtype = np.dtype(self.packed[name].dtype)
            views.append(ListViews([buffer], dtype, starts * 0, starts, lengths))
        return views, layout, pack_errors

    def as_packed_bytes(self, name: str, tokens: NDArray[Any]) -> Bytes:
        """Converts one field's tokens to its packed dtype, and raises if that would change them."""
        dtype, shape, _, _ = self.packed[name]
        values = np.ascontiguousarray(tokens, dtype)
        is_equal = values.dtype == tokens.dtype or np.array_equal(values, tokens, equal_nan=True)
        if len(tokens) and not (is_equal and tokens.shape[1:] == shape):
            raise stale_lengths_error(
                f"Field {name!r} does not fit {dtype}, its measured dtype, or has another shape",
                "pack",
            )
        return _as_bytes(values)

    def write_tokens(
        self,
        names: list[str],
        lists: list[ListViews],
        layout: Layout,
        columns: dict[str, NDArray[Any]],
    ) -> None:
        """Copies the pieces' tokens into the columns."""
        for name, tokens in zip(names, lists, strict=True) if len(layout.rows) else ():
            self._copy_tokens(name, tokens, layout, columns[name])
            if holds_labels(name, *self.packed[name][:2]):
                # A segment's first token must not be predicted from the segment before it.
                columns[name].reshape(-1)[layout.targets[layout.sizes > 0]] = IGNORED_LABEL

    def _copy_tokens(self, name: str, tokens: ListViews, layout: Layout, out: NDArray[Any]) -> None:
        """Copies one field's tokens and separators into `out`."""
        _, shape, _, separator = self.packed[name]
        sizes = layout.sizes
        if separator is not None:  # A piece that extends past its row ends with the separator.
            sizes = np.minimum(sizes, layout.lengths - layout.starts)
            flat = out.reshape(len(out) * self.length, *shape)
            flat[(layout.targets + sizes)[sizes < layout.sizes]] = separator
        runs = tokens.starts + layout.starts, sizes, layout.targets
        token_bytes = out.itemsize * math.prod(shape)
        _native.copy_runs(tokens.buffers, tokens.which, runs, token_bytes, _as_bytes(out))

    def write_added_fields(
        self, count: int, layouts: list[tuple[Pack, Layout, Ints]], columns: dict[str, NDArray[Any]]
    ) -> None:
        """Writes the added fields, and pads the packs that are not full."""
        layout_arrays = zip(*(layout[:4] for _, layout, _ in layouts), strict=True)
        packs, segments, targets, sizes = map(np.concatenate, layout_arrays)
        if "position_ids" in columns:
            positions = np.arange(self.length, dtype=np.int32)
            _copy_prefixes(positions, sizes, targets, columns["position_ids"])
        if "segment_ids" in columns:
            _native.fill_runs(segments, sizes, targets, columns["segment_ids"].reshape(-1))
        if "mask" in columns:
            columns["mask"].fill(True)
        pad_sizes = self.length - np.bincount(packs, sizes, count).astype(np.int64)
        for node, _, slots in layouts if pad_sizes.any() else ():
            if len(padded_slots := slots[pad_sizes[slots] > 0]):
                sizes = pad_sizes[padded_slots]
                for name, out in columns.items():
                    pad = node.packed[name].pad if name in node.packed else 0
                    padding = np.full((sizes.max(), *out.shape[2:]), pad, out.dtype)
                    _copy_prefixes(padding, sizes, (padded_slots + 1) * self.length - sizes, out)

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        rows = self.plan.layout(request.rows, request.rows, request.shuffle).rows
        return self.child.planned_reads(self._forward(request, np.unique(rows)))

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "pack", **self.settings())

    def settings(self) -> dict[str, Any]:
        """Returns this view's entries in `Dataset.config`."""
        settings = {"length": self.length, "packed": self.packed, "chosen": self.field_features}
        names = ["method", "overlong", "key", "on_error"] + ["overlap"] * self.options.overlap
        options = {name: getattr(self.options, name) for name in names}
        return {**settings, "options": options}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, field_features=override_fields(self.field_features, overrides))

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.child.blocks_in_use(list(self.packed))


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _copy_prefixes(tokens: NDArray[Any], sizes: Ints, targets: Ints, out: NDArray[Any]) -> None:
    """For each i, copies the first `sizes[i]` tokens to position `targets[i]` of `out`."""
    runs = np.zeros_like(sizes), sizes, targets
    _native.copy_runs([_as_bytes(tokens)], None, runs, tokens[:1].nbytes, _as_bytes(out))
