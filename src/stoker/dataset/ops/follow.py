"""The node that decodes masks, boxes and keypoints together with the pictures that they follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.dataset.node import Node, View
from stoker.dataset.request import Request, Table, check_fields
from stoker.features.base import Context, Feature, decode
from stoker.features.follow import paths, undeclared
from stoker.features.follow.apply import Rows, edits_for
from stoker.features.follow.links import Links, as_stored, check_mapped


def with_followers(node: Node) -> Node:
    """Returns a node that holds features, under a `Follow` if any of them follows a picture."""
    if node.opaque:
        check_mapped(node.features)
    return Follow(node) if Links.of(node.features, node.opaque).links else node


@dataclass(frozen=True, eq=False)
class Follow(View):
    """Lies directly over the leaf or the map whose features include followers.

    No view can come between a picture and its annotations, so they always use the same keys. The
    pictures and boxes that a requested field depends on are read even if they are not requested.
    """

    @cached_property
    def _links(self) -> Links:
        return Links.of(self.child.features, self.opaque)

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return self._links.decoded(self.child.features)

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        # The child adds a new `Follow` if it needs one.
        return self.child.with_overrides(overrides)

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        needed = self._links.needed_for(request.fields).fields
        return replace(request, fields=list(dict.fromkeys([*request.fields, *needed])))

    def fetch(self, request: Request) -> Table:
        table, links = super().fetch(request), self._links.needed_for(request.fields)
        if len(table.slots):
            check_fields(links.fields, table.columns)
        for name in links.fields:  # With no rows, `map` cannot say which fields it adds.
            table.columns.setdefault(name, [])
            table.features.setdefault(name, Feature())
        with request.runtime.timed("decode"):
            self._decode(request, table, links)
        if self.opaque:
            table.features = links.decoded(table.features)
        else:
            table.features |= {name: self.features[name] for name in links.edited_fields}
        table.keep(request.fields)
        return table

    def _decode(self, request: Request, table: Table, links: Links) -> None:
        errors: dict[int, Exception] = {}
        encoded, edited = dict(table.columns), links.edited_fields

        def context_of(name: str) -> Context:
            return self._context(request, table, name, errors)

        names = [name for name in encoded if request.fields is None or name in request.fields]
        # Any field can turn out to be a list that belongs with top-level boxes.
        if not any(len(group.boxes[0]) == 1 for group in links.groups):
            names = [name for name in names if name in links.fields]
        names = list(dict.fromkeys([*names, *edited]))
        for name in names:
            feature = table.features[name]
            feature = as_stored(feature) if name in edited else feature
            table.columns[name] = decode(feature, encoded[name], context_of(name))
            table.encoded.discard(name)
        rows = Rows(encoded, {n: table.columns[n] for n in names}, table.features, context_of)
        edits = edits_for(links, rows)
        if len(errors) < len(table.slots):  # A misspelt entry is better reported as such.
            undeclared.check(links, rows)
        if errors:
            good = np.delete(np.arange(len(table.slots)), list(errors))
            edits = [edit.take(good) for edit in edits]
            table.drop(errors)
        if edits:
            table.columns = paths.put(table.columns, edits)
