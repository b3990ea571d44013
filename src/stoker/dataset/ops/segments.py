"""The node that gives each recording the times that other fields of its row hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Nullable
from stoker.dataset.node import Node, View
from stoker.dataset.request import PlannedRead, Request, Table, check_fields
from stoker.dataset.segment_downloads import plan_downloads
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Feature, decode, to_rows, walk_features
from stoker.features.follow import paths
from stoker.features.follow.overrides import first_name
from stoker.features.segments import Bound, Bounds, Deferred


def with_overrides(node: Node, overrides: Mapping[str, Any]) -> Node:
    """Works like `Node.with_overrides`, and also accepts features that name fields of times."""
    timed = {name: new for name, new in overrides.items() if _bounds(new).fields}
    for feature in walk_features([new for name, new in overrides.items() if name not in timed]):
        _bounds(feature).refuse_fields()
    if not timed:
        return node.with_overrides(overrides)
    for name, feature in timed.items():
        for option, bound in _bounds(feature)._asdict().items():
            field = first_name(bound, node.features) if isinstance(bound, str) else ""
            if field == name:
                raise OptionError(f"{name!r} holds the recordings, so it cannot hold their times.")
            if field is None and not node.opaque:
                raise FieldError(
                    f"In {option}: {unknown_message('field', bound, node.features)} "
                    f"If the rows state no {option}, leave that option out."
                )
    deferred = {name: Deferred(feature) for name, feature in timed.items()}
    return Segments(node.with_overrides({**overrides, **deferred}), timed)


def _bounds(feature: Any) -> Bounds:
    bounds = getattr(feature, "bounds", None)
    return bounds if isinstance(bounds, Bounds) else Bounds()


@dataclass(frozen=True, eq=False)
class Segments(View):
    """Pairs the files of the `timed` fields, which the child leaves undecoded, with their times.

    It lies where `decode` was called, so the names mean what they meant there, and the files and
    the times may come from different sources. Times are read even if they are not requested.
    """

    timed: Mapping[str, Feature]

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return {**self.child.features, **self.timed}

    def cache_key(self) -> Any:
        return self.timed

    def config(self) -> dict[str, Any]:
        return self.child.with_overrides(self.timed).config()

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        changed = {name for name, new in overrides.items() if new is not None}
        timed = {name: feature for name, feature in self.timed.items() if name not in changed}
        child = self.child.with_overrides(overrides)
        return Segments(child, timed) if timed else child

    def _requested(self, request: Request) -> list[str]:
        return [name for name in self.timed if request.fields is None or name in request.fields]

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        times = [time for name in self._requested(request) for time in self._times(name)]
        return replace(request, fields=list(dict.fromkeys([*request.fields, *times])))

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        plan_downloads(self, request, self._requested(request))
        return super().planned_reads(request)

    def _times(self, name: str) -> list[str]:
        return [self._path(bound)[0] for bound in _bounds(self.timed[name]).fields]

    def _path(self, bound: str) -> paths.Path:
        """Returns the field that a name starts with, and then any entries of its dicts."""
        field = first_name(bound, self.features) or bound
        return field, *bound.removeprefix(field).split(".")[1:]

    def fetch(self, request: Request) -> Table:
        table = super().fetch(request)
        errors: dict[int, Exception] = {}

        def decoded(name: str) -> Column:
            column = table.columns[name]
            if name not in table.encoded:
                return column
            return decode(table.features[name], column, self._context(request, table, name, errors))

        def times(bound: Bound) -> list[Any]:
            if not isinstance(bound, str):
                return [bound] * len(table.slots)
            field, *entries = self._path(bound)
            values = to_rows(table.features[field], decoded(field))
            context = self._context(request, table, field, errors)
            return [*map(_number, columns.split(paths.get(values, tuple(entries), context)))]

        for name in self._requested(request):
            if len(table.slots):
                check_fields([name, *self._times(name)], table.columns)
                bounds = _bounds(self.timed[name])
                rows = list(zip(*map(times, bounds), strict=True))
                table.columns[name] = _paired(decoded(name), bounds, rows)
            table.features[name] = self.timed[name]
            table.encoded.add(name)
        table.drop(errors)
        table.keep(request.fields)
        return table


def _number(value: Any) -> Any:
    """Converts a stored time to a value that `Segment.of` reads as the seconds that were meant."""
    if isinstance(value, np.timedelta64):
        return value / np.timedelta64(1, "s")
    if isinstance(value, np.generic) and value.dtype.kind in "Mb":
        return str(value)
    if isinstance(value, np.float32):  # 600.01 is stored as 600.0100098.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _paired(files: Column, bounds: Bounds, times: list[tuple[Any, ...]]) -> Column:
    if isinstance(files, Nullable):
        present = columns.take(times, np.flatnonzero(files.valid))
        return Nullable(_paired(files.values, bounds, present), files.valid)
    if not isinstance(files, list):
        return files  # The feature explains that lists and dicts of files cannot name fields.
    return [bounds.excerpt(*pair) for pair in zip(files, times, strict=True)]
