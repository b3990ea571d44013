"""What keys a whole collection of messages holds, from which its features are inferred."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from stoker import _native
from stoker.columns import Blobs
from stoker.errors import DataError
from stoker.features.records.messages import Message


@dataclass
class Seen:
    group: str
    name: str
    records: int = 0
    # For each kind, the records that have values of it, and those with an empty list of it.
    kinds: dict[str, list[int]] = field(default_factory=dict)
    # The least and the most values in a record or, for a feature list, in a step.
    span: list[int] = field(default_factory=list)
    sparse: bool = False
    shape: list[int] = field(default_factory=list)

    @property
    def kind(self) -> str:
        """The commonest kind. A record with another is a bad sample."""
        return max(self.kinds, key=self.kinds.__getitem__)

    @property
    def width(self) -> int | None:
        """The number of values, if it is always the same and there are any."""
        return (self.span[0] or None) if len(set(self.span)) == 1 else None


class Survey:
    def __init__(self, message: Message) -> None:
        self._message, self._records = message, 0
        self._seen: dict[tuple[str, bytes], Seen] = {}

    def add(self, records: Blobs, file: str) -> None:
        """Takes note of those records that are well formed."""
        count, fields = _native.survey_messages(self._message, records) or (-1, [])
        self._records += count
        for key, present, kinds, span, sparse, shape in fields:
            seen = self._seen.setdefault(key, Seen(key[0], key[1].decode(errors="surrogateescape")))
            seen.records += present
            for kind, (filled, empty) in kinds:
                before = seen.kinds.get(kind, [0, 0])
                seen.kinds[kind] = [before[0] + filled, before[1] + empty]
            if span:
                seen.span = [min(*seen.span, *span), max(*seen.span, *span)]
            seen.sparse |= sparse
            seen.shape = seen.shape or shape
        if count < 0 or len(self._seen) > _native.MAX_MESSAGE_FIELDS:
            raise DataError(
                f"{file}: the records are past the limit of {_native.MAX_MESSAGE_FIELDS:,} "
                "different keys. Name the wanted ones in schema=, or read the records raw."
            )

    def to_json(self) -> dict[str, Any]:
        """Keys are sorted, because writers put them in any order."""
        fields = [asdict(seen) for _, seen in sorted(self._seen.items())]
        return {"records": self._records, "fields": fields}


def from_json(survey: dict[str, Any]) -> list[tuple[Seen, bool]]:
    """Each key, and whether some record lacks it."""
    return [(Seen(**seen), seen["records"] < survey["records"]) for seen in survey["fields"]]
