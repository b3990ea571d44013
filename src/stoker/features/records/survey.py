"""Collects statistics on the keys of many messages, from which features are inferred."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stoker import _native
from stoker.columns import Blobs
from stoker.errors import DataError
from stoker.features.records.messages import Message


@dataclass
class KeyStats:
    """Statistics on one key, across all the records that have it."""

    group: str
    name: str
    records: int
    # For each kind of value, the number of records with a non-empty list and with an empty one.
    kinds: dict[str, tuple[int, int]]
    # The minimum and maximum number of values in a record, or in a step of a feature list.
    span: tuple[int, int] | None
    sparse: bool
    shape: list[int]

    def merge(self, later: KeyStats) -> None:
        self.records += later.records
        for kind, (filled, empty) in later.kinds.items():
            self.kinds[kind] = self.kinds[kind][0] + filled, self.kinds[kind][1] + empty
        counts = [*(self.span or ()), *(later.span or ())]
        self.span = (min(counts), max(counts)) if counts else None
        self.sparse |= later.sparse
        self.shape = self.shape or later.shape

    @property
    def kind(self) -> str:
        """The most common kind. A record with another kind is a bad sample."""
        return max(self.kinds, key=self.kinds.__getitem__)

    @property
    def width(self) -> int | None:
        """The number of values in every record, or None if it varies or is zero."""
        return (self.span[0] or None) if self.span and self.span[0] == self.span[1] else None


class Survey:
    """Accumulates `KeyStats` over batches of records."""

    def __init__(self, message: Message) -> None:
        self._message, self._records = message, 0
        self._stats: dict[tuple[str, str], KeyStats] = {}

    def add(self, records: Blobs, file: str) -> None:
        """Adds the well-formed records to the statistics. `file` is used in error messages."""
        if (summary := _native.survey_messages(self._message, records)) is None:
            raise _too_many_keys_error(file)
        fields = (
            KeyStats(group, name.decode(errors="surrogateescape"), record_count, dict(kinds), *rest)
            for (group, name), record_count, kinds, *rest in summary[1]
        )
        self._merge_stats(summary[0], fields, file)

    def merge(self, later: dict[str, Any], file: str) -> None:
        """Adds the `to_json` of later records."""
        fields = (KeyStats(**stats | {"kinds": {**stats["kinds"]}}) for stats in later["fields"])
        self._merge_stats(later["records"], fields, file)

    def _merge_stats(self, records: int, fields: Iterable[KeyStats], file: str) -> None:
        self._records += records
        for new in fields:
            if (stats := self._stats.setdefault((new.group, new.name), new)) is not new:
                stats.merge(new)
        if len(self._stats) > _native.MAX_MESSAGE_FIELDS:
            raise _too_many_keys_error(file)

    def to_json(self) -> dict[str, Any]:
        """Returns the statistics, sorted by key because writers use any order."""
        fields = [{**vars(stats)} for _, stats in sorted(self._stats.items())]
        return {"records": self._records, "fields": fields}


def _too_many_keys_error(file: str) -> DataError:
    return DataError(
        f"{file}: the records exceed the limit of {_native.MAX_MESSAGE_FIELDS:,} different "
        "keys. Name the keys to read in schema=, or read the records raw."
    )


def from_json(survey: dict[str, Any]) -> list[tuple[KeyStats, bool]]:
    """Returns the statistics of each key, and whether any record lacks the key."""
    return [(KeyStats(**stats), stats["records"] < survey["records"]) for stats in survey["fields"]]
