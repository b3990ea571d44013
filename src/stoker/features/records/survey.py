"""What keys a whole collection of messages holds, from which its features are inferred."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from stoker import _native
from stoker.columns import Blobs
from stoker.errors import DataError
from stoker.features.records.messages import Message


@dataclass
class Seen:
    group: str
    name: str
    records: int
    # For each kind, the records that have values of it, and those with an empty list of it.
    kinds: dict[str, tuple[int, int]]
    # The least and the most values in a record or, for a feature list, in a step.
    span: tuple[int, int] | None
    sparse: bool
    shape: list[int]

    def absorb(self, later: Seen) -> None:
        self.records += later.records
        for kind, (filled, empty) in later.kinds.items():
            self.kinds[kind] = self.kinds[kind][0] + filled, self.kinds[kind][1] + empty
        counts = [*(self.span or ()), *(later.span or ())]
        self.span = (min(counts), max(counts)) if counts else None
        self.sparse |= later.sparse
        self.shape = self.shape or later.shape

    @property
    def kind(self) -> str:
        """The commonest kind. A record with another is a bad sample."""
        return max(self.kinds, key=self.kinds.__getitem__)

    @property
    def width(self) -> int | None:
        """The number of values, if it is always the same and there are any."""
        return (self.span[0] or None) if self.span and self.span[0] == self.span[1] else None


class Survey:
    def __init__(self, message: Message) -> None:
        self._message, self._records = message, 0
        self._seen: dict[tuple[str, str], Seen] = {}

    def add(self, records: Blobs, file: str) -> None:
        """Takes note of those records that are well formed."""
        if (found := _native.survey_messages(self._message, records)) is None:
            raise _too_many(file)
        fields = (
            Seen(group, name.decode(errors="surrogateescape"), present, dict(kinds), *rest)
            for (group, name), present, kinds, *rest in found[1]
        )
        self._absorb(found[0], fields, file)

    def merge(self, later: Survey, file: str) -> None:
        self._absorb(later._records, later._seen.values(), file)

    def _absorb(self, records: int, fields: Iterable[Seen], file: str) -> None:
        self._records += records
        for new in fields:
            if (seen := self._seen.setdefault((new.group, new.name), new)) is not new:
                seen.absorb(new)
        if len(self._seen) > _native.MAX_MESSAGE_FIELDS:
            raise _too_many(file)

    def to_json(self) -> dict[str, Any]:
        """Keys are sorted, because writers put them in any order."""
        fields = [asdict(seen) for _, seen in sorted(self._seen.items())]
        return {"records": self._records, "fields": fields}


def _too_many(file: str) -> DataError:
    return DataError(
        f"{file}: the records are past the limit of {_native.MAX_MESSAGE_FIELDS:,} different "
        "keys. Name the wanted ones in schema=, or read the records raw."
    )


def from_json(survey: dict[str, Any]) -> list[tuple[Seen, bool]]:
    """Each key, and whether some record lacks it."""
    return [(Seen(**seen), seen["records"] < survey["records"]) for seen in survey["fields"]]
