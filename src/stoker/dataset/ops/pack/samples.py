"""Packs of whole samples, which can keep other fields and have several segments each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from stoker.columns import Ints, Ragged, offsets_of
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.lengths import TokenTypes, common_token_types, fields_to_measure, lengths_of
from stoker.dataset.ops.pack.index import RowSizes
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.options import PackOptions, first_rows
from stoker.dataset.ops.pack.plan import CountedPack, plan_packs
from stoker.dataset.ops.pack.sample_sizes import SampleSizes, read_segments
from stoker.dataset.ops.pack.tokens import token_lists
from stoker.dataset.request import PlannedRead, Request, Table, check_fields
from stoker.dataset.scan import probed_features
from stoker.features import nested
from stoker.features.base import Raw
from stoker.formats.base import ListViews
from stoker.order.keys import mix
from stoker.order.lanes import Blocks


def sample_pack(node: Node, options: PackOptions) -> SamplePack:
    """Measures the samples, or finds their cached sizes, and plans the packs."""
    known = probed_features(node)
    measured = SampleSizes(node, options)
    # A size that the user states is an upper bound, so a random function may change the tokens.
    fields = fields_to_measure(
        measured, [measured.name], options.key, "pack", allow_random=options.size is not None
    )
    lengths = lengths_of(fields, "all sizes" if options.on_error == "raise" else "sizes")
    sizes = RowSizes(lengths, options.length, options.overlong, separated=False)
    plan, digest, blocks = plan_packs(fields, sizes, options, None)
    packed = options.packed(_token_types(node, options))
    features = options.features(packed) if packed else {}
    features |= {name: nested.Sequence(known.get(name, Raw())) for name in options.keep}
    return SamplePack(node, options, packed, plan, features, digest, blocks)


def _token_types(node: Node, options: PackOptions) -> TokenTypes:
    """Finds the packed fields' types from a few rows, since the others may never be decoded."""
    if not options.names:
        return {}
    table = first_rows(node, options.inputs)
    if not len(table.slots):
        table.raise_first_error()
    lists = {name: token_lists(table, [name])[0][name].values for name in options.inputs}
    types = common_token_types(
        {name: (lists[part].dtype.name, list(lists[part].shape[1:]))}
        for name, parts in options.segments.items()
        for part in parts
        if len(lists[part])
    )
    return {name: types.get(name, ("int64", [])) for name in options.names}


@dataclass(frozen=True, eq=False)
class SamplePack(CountedPack):
    """Each piece of the plan is one sample. A kept field is a list with one value for each."""

    fusable: ClassVar[bool] = False

    def as_released(self, child: Node) -> Node:
        return self  # Release 0.1.0 had no such packs, so the identity refuses its states.

    def identity(self) -> Any:
        return ["samples", super().identity()]

    def config(self) -> dict[str, Any]:
        options = self.options
        settings = {"segments": options.segments, "keep": options.keep, "size": options.size}
        return with_view(self.child.config(), "pack", **self.settings(), **settings)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        """A `Sequence` describes a kept field's list. Any other override is for its values."""
        features = nested.override_fields(self.field_features, overrides)
        for_values = {
            name: override.feature if isinstance(override, nested.Sequence) else override
            for name, override in overrides.items()
            if name in self.options.keep and getattr(override, "feature", None) != Raw()
        }
        return replace(self, child=self.child.with_overrides(for_values), field_features=features)

    def _names(self, fields: Sequence[str] | None) -> tuple[list[str], list[str], list[str]]:
        """Returns the requested fields, the kept ones among them, and what they need read."""
        names = list(self.field_features if fields is None else fields)
        check_fields(names, self.field_features)
        kept = [name for name in names if name in self.options.keep]
        inputs = self.options.inputs if len(kept) < len(names) else []
        return names, kept, list(dict.fromkeys([*inputs, *kept]))

    def _samples(self, request: Request) -> tuple[Layout, Request]:
        """Returns the samples of the requested packs, and the request for them."""
        layout = self.plan.layout(request.rows, np.arange(len(request.rows)), request.shuffle)
        keys = mix(request.keys[layout.packs], layout.segments)
        fields, shuffle = self._names(request.fields)[2], self.child_shuffle(request.shuffle)
        return layout, replace(request, rows=layout.rows, keys=keys, fields=fields, shuffle=shuffle)

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        return self.child.planned_reads(self._samples(request)[1])

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.as_read_by_packs(self.child.blocks_in_use(self._names(fields)[2]))

    def fetch(self, request: Request) -> Table:
        (names, kept, _), count = self._names(request.fields), len(request.rows)
        samples, child_request = self._samples(request)
        table = self.child.fetch_decoded(child_request)
        made = [name for name in names if name not in kept]
        output: dict[str, Any] = self.allocate(count, made, request.runtime)
        if made:
            with request.runtime.timed("decode"):
                self._write_segments(table, child_request, samples, output)
        features = {name: self.field_features[name] for name in names}
        offsets = offsets_of(np.bincount(samples.packs[table.slots], minlength=count))
        for name in kept:
            output[name] = Ragged(table.columns[name], offsets)
            if isinstance(feature := features[name], nested.Sequence):
                features[name] = replace(feature, feature=table.features[name])
        result = Table({name: output[name] for name in names}, features, np.arange(count))
        result.encoded = set(made)
        # A pack is bad if any of its samples is, and reports the first such sample's error.
        bad = sorted(table.errors, reverse=True)
        result.drop({int(samples.packs[slot]): table.errors[slot] for slot in bad})
        return result

    def _write_segments(
        self, table: Table, request: Request, samples: Layout, output: dict[str, Any]
    ) -> None:
        """Writes the tokens of the table's samples, after dropping those that cannot be packed."""
        segments, sizes, errors = read_segments(self.child, request, table, self.options)
        totals, planned = sizes.sum(axis=1), samples.sizes[table.slots]
        for index in np.flatnonzero(totals > planned).tolist():
            errors[index] = bad_sample(
                self.child.describe(int(request.rows[table.slots[index]]), request.shuffle),
                self.options.inputs[0],
                f"it has {totals[index]:,} tokens, but was measured as {planned[index]:,}. Let "
                "size count every token, and give pack a new key if a function has changed",
            )
        good = np.delete(np.arange(len(sizes)), list(errors))
        table.drop(errors)
        names = [name for name in self.packed if name in output]
        lists = [self._views(name, [part[name] for part in segments], good) for name in names]
        slots = np.arange(len(next(iter(output.values()))))
        counts = np.bincount(samples.packs[table.slots], minlength=len(slots)) * len(segments)
        sizes = sizes[good].ravel()
        # Tokens are copied from `lists`, so a piece needs no row, and starts at 0.
        lengths = lists[0].lengths if lists else sizes
        layout = Layout.of(slots, counts, self.length, (sizes * 0, sizes * 0, sizes, lengths))
        self.write(names, lists, layout, output, request.runtime)

    def _views(self, name: str, segments: list[Ragged], samples: Ints) -> ListViews:
        """Returns one field's tokens for each segment of the first sample, then of the next."""
        buffers = [self.as_packed_bytes(name, lists.values) for lists in segments]
        starts = np.stack([lists.offsets[samples] for lists in segments], axis=1).ravel()
        lengths = np.stack([lists.lengths[samples] for lists in segments], axis=1).ravel()
        which = np.tile(np.arange(len(segments)), len(samples))
        return ListViews(buffers, np.dtype(self.packed[name].dtype), which, starts, lengths)
