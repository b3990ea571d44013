"""Measures rows for a `Budget`, and makes a bad sample of each row that exceeds it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Column, Ints, Nullable, nullable, split
from stoker.dataset.node import Node, View, bad_sample, tree
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.blend.schema import Member
from stoker.dataset.ops.lengths import Lengths, fields_to_measure, lengths_of
from stoker.dataset.ops.mapping import Map, Mapped, has_random_map
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.tokens import sizes
from stoker.dataset.ops.segments import Segments
from stoker.dataset.ops.stack import Stack
from stoker.dataset.ops.views import Rename, SelectColumns
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.dataset.scan import evenly_spaced_rows, probe, probed_features, scan_keys
from stoker.errors import OptionError
from stoker.features.audio import Audio
from stoker.features.audio.measure import Microseconds
from stoker.features.image import Image
from stoker.features.image.measure import OutputPixels
from stoker.features.wrapper import unwrapped

log = logging.getLogger("stoker")

# Numbers are measured in millionths. Even if the first is whole, others may be fractions.
_NUMBER_UNITS = 10**6
_MAX_SIZE = 1 << 62
# Whether a map changes a number is judged from this many rows.
_CHECKED_ROWS = 16


@dataclass(frozen=True, eq=False)
class _Sizes(View):
    """Replaces numbers with their millionths, audio with microseconds and pictures with pixels."""

    column: str

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def fetch(self, request: Request) -> Table:
        source = self.child.child if isinstance(self.child, Member) else self.child
        feature = unwrapped(source.features.get(self.column))
        if isinstance(feature, Audio):
            table = source.fetch(request)
            if self.column not in table.encoded:
                raise _unmeasured_audio_error(self.column)
            measure = Microseconds.of(feature)
            table.features[self.column] = table.features[self.column].override(measure)
            return table
        if isinstance(feature, Image) and feature.geometry.sizing:
            table = source.fetch(request)
            if self.column in table.encoded:  # The headers are enough to tell the output's size.
                table.features[self.column] = table.features[self.column].override(
                    OutputPixels(feature)
                )
                return table
        else:
            table = self.child.fetch_decoded(request)
        table.columns[self.column] = _in_whole_units(table, self.column, request.channels_first)
        return table


def _unmeasured_audio_error(column: str) -> OptionError:
    return OptionError(
        f"The audio in {column!r} cannot be measured here without decoding it. Give the Budget a "
        "field that holds each row's duration."
    )


def _in_whole_units(table: Table, name: str, channels_first: bool) -> Column:
    column = table.columns[name]
    values = column.values if isinstance(column, Nullable) else column
    if table.features[name].kind == "pixels":
        whole: Column = np.array(
            [_pixels(image, channels_first) for image in split(values)], np.int64
        )
    else:
        numbers = np.asarray(values)
        # A float32 can lie just above the decimal that it stands for, such as the limit itself.
        scale = _NUMBER_UNITS * (1 - 2**-24 if numbers.dtype == np.float32 else 1)
        units = numbers.astype(np.float64) * scale
        is_known = units >= 0
        whole = np.ceil(np.minimum(units[is_known], _MAX_SIZE).round(3)).astype(np.int64)
        whole = whole if is_known.all() else Nullable(whole, is_known)
    return nullable(whole, column.valid) if isinstance(column, Nullable) else whole


def _pixels(image: Any, channels_first: bool) -> int:
    if isinstance(image, dict) and 0 in image:  # A row of `Views` counts all its views.
        return sum(_pixels(view, channels_first) for view in image.values())
    if isinstance(image, dict):  # The pixels come with a crop, timestamps or audio.
        image = image.get("image", image.get("video"))
    shape = np.shape(image)
    return math.prod(shape) // (1 if len(shape) < 3 else shape[-3 if channels_first else -1])


@dataclass(frozen=True, eq=False)
class Limit(View):
    """The child's rows, of which those that are larger than `limit` are bad."""

    column: str
    lengths: Lengths
    limit: int  # In the same units as `lengths`.
    units: int  # How many of those make one of the user's.
    checks_growth: bool  # Whether a map runs after the point at which rows were measured.

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def sizes(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        """Returns the room that each row takes in a batch. Bad and empty rows take the least."""
        lengths = self.lengths.at(rows, shuffle)
        return np.where(lengths > self.limit, 1, np.maximum(lengths, 1))

    def fetch(self, request: Request) -> Table:
        table = (self.child.fetch_decoded if self.checks_growth else self.child.fetch)(request)
        rows = request.rows[table.slots]
        lengths = self.lengths.at(rows, request.shuffle)
        reasons = {
            index: f"its size of {self._text(lengths[index])} exceeds the budget of "
            f"{self._text(self.limit)}. Raise the limit, or leave the row out with filter or "
            'on_error="skip"'
            for index in np.flatnonzero(lengths > self.limit).tolist()
        }
        if self.checks_growth and len(rows):
            reasons = self._grown_rows(table, request) | reasons
        records = {index: self.describe(int(rows[index]), request.shuffle) for index in reasons}
        table.drop({n: bad_sample(records[n], self.column, reasons[n]) for n in reasons})
        return table

    def _grown_rows(self, table: Table, request: Request) -> dict[int, str]:
        """Finds the rows that have become too large for their batch, which is the whole request."""
        column = table.columns[self.column]
        if self.units > 1 or table.features[self.column].kind == "pixels":
            column = _in_whole_units(table, self.column, request.channels_first)
        lengths, room = sizes(column, self.column), self.limit // len(request.rows)
        return {
            index: f"map has raised its size to {self._text(lengths[index])}, and its batch has "
            f"room for {self._text(room)}. The Budget measured the rows before that map, so give "
            "it a field that holds the most that each row can grow to"
            for index in np.flatnonzero(lengths > room).tolist()
        }

    def _text(self, size: int) -> str:
        return f"{size / self.units:,.10g}"


def with_limit(node: Node, column: str, limit: float, key: str | None) -> Limit:
    """Measures a field of the rows, or finds its sizes in the cache."""
    measured = _before_maps(node, has_random_map)
    feature = origin = probed_features(node).get(column)
    while isinstance(origin, Mapped):
        origin = origin.origin
    is_audio = isinstance(unwrapped(origin), Audio)
    if is_audio and origin is not feature:  # Arrays do not tell their rate, so measure the files.
        measured = _before_maps(measured, _has_mapped_audio)
    elif key is None and _has_mapped_audio(measured):  # Running the map would decode all the audio.
        earlier = _before_maps(measured, _has_mapped_audio)
        measured = earlier if _has_same_numbers(earlier, measured, column) else measured
    if is_audio and measured is not node and probed_features(measured).get(column) != origin:
        raise _unmeasured_audio_error(column)
    fields = fields_to_measure(measured, [column], key, "Budget")
    check_fields([column], probed_features(node))
    if column not in (features := probed_features(measured)):
        raise OptionError(
            f"A Budget measures rows before a random map, where there is no field {column!r}. "
            "Choose a field that exists before that map."
        )
    if any(isinstance(step, Pack) and len(step) >= _MAX_SIZE for step in tree(node)):
        raise OptionError("Packs all have the same size, so pass a batch size and not a Budget.")
    is_number = is_audio or _is_number(
        features[column], probe(SelectColumns(measured, [column])).columns[column]
    )
    if is_number or features[column].kind == "pixels":
        fields = replace(fields, node=_Sizes(measured, column))
    units = _NUMBER_UNITS if is_number else 1
    whole_limit = min(max(math.floor(round(limit * units, 3)), 1), _MAX_SIZE)
    lengths = lengths_of(fields, "sizes")
    if is_number and not is_audio and (nulls := sum(meta["nulls"] for meta in lengths.metas)):
        log.warning(
            "Budget counts %d row(s) as empty, because their %r is null, NaN or negative. Their "
            "batches may exceed the limit. Fill it in, or name the field that it measures.",
            *(nulls, column),
        )
    return Limit(node, column, lengths, whole_limit, units, measured is not node and not is_audio)


def _has_mapped_audio(node: Node) -> bool:
    inputs = (step.child.features for step in tree(node) if isinstance(step, Map))
    return any(isinstance(unwrapped(each), Audio) for known in inputs for each in known.values())


def _has_same_numbers(earlier: Node, later: Node, column: str) -> bool:
    """Whether a field holds numbers that are the same in both nodes, in a sample of the rows."""
    if not (len(later) and all(column in probed_features(node) for node in (earlier, later))):
        return False
    rows, found = evenly_spaced_rows(len(later), _CHECKED_ROWS), []
    for node in (earlier, later):
        table = node.fetch_decoded(Request(rows, scan_keys(rows), [column]))
        if not (len(table.slots) and _is_number(table.features[column], table.columns[column])):
            return False
        found.append(numbers := np.full(len(rows), np.nan))
        numbers[table.slots] = sizes(_in_whole_units(table, column, False), column)
    is_good = ~np.isnan(found[1])
    # A format may have converted the numbers to float32.
    return np.allclose(found[0][is_good], found[1][is_good], rtol=1e-6, atol=1)


def _before_maps(node: Node, has_map: Callable[[Node], bool]) -> Node:
    """Returns the same rows without some maps, and without the views that build on them."""
    if not has_map(node):
        return node
    if isinstance(node, Blend):
        return replace(node, sources=tuple(_before_maps(part, has_map) for part in node.sources))
    if not isinstance(node, View):
        return node
    child = _before_maps(node.child, has_map)
    if isinstance(node, Map | Segments | SelectColumns | Stack):
        return child
    if isinstance(node, Rename):
        known = probed_features(child)
        return Rename(child, {old: new for old, new in node.new_names.items() if old in known})
    return replace(node, child=child)


def _is_number(feature: Any, values: Any) -> bool:
    """Whether a field holds one number for each row, given its first value."""
    if isinstance(values, Nullable) and not values.valid.any():
        return str(getattr(feature, "dtype", "")).startswith(("float", "int", "uint"))
    first = next(iter(split(values.values if isinstance(values, Nullable) else values)), None)
    return isinstance(first, int | float) or getattr(first, "shape", None) == ()
