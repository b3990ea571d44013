"""Signs that a tar file's members are not named by WebDataset's rule, which would misread them."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np

_ARCHIVE = re.compile(r"(.*\.)?(tar(\.\w+)?|tgz)")
# A field with a part before its extension: a role as in "left.png", or the end of a key.
_DOTTED = re.compile(r"(.*)\.(?!gz$)[^.]*(\.gz)?", re.DOTALL)
_MANY = 8
_MOST_SUSPECTS = 64
_AS_IS = 'naming="webdataset"'


class NameSurvey:
    """Takes the scan of each shard in turn."""

    def __init__(self) -> None:
        self.samples = self.skipped = 0
        self.first_skipped: tuple[int, str] | None = None
        self._counts: Counter[str] = Counter()  # Of each field's members.
        self._examples: dict[str, tuple[int, str]] = {}
        self._dotted_samples = 0
        self._mixed = False  # Whether some sample has both dotted and plain fields.
        # Samples that have only dotted fields, which no other sample of their shard has.
        self._suspects: list[list[str]] = []

    def add(self, shard: int, scan: dict[str, Any]) -> None:
        if scan["skipped"] and not self.skipped:
            self.first_skipped = shard, scan["first_skipped"]
        self.skipped += scan["skipped"]
        self.samples += len(scan["key_lengths"])
        fields, field, sample = scan["fields"], scan["field"], scan["sample"]
        counts = np.bincount(field, minlength=len(fields))
        self._counts.update(dict(zip(fields, counts.tolist(), strict=True)))
        if new := [number for number, name in enumerate(fields) if name not in self._examples]:
            ends, owners = np.cumsum(scan["key_lengths"], dtype=int), np.zeros(len(fields), int)
            owners[field] = sample
            for number, owner in zip(new, owners[new], strict=True):
                key = scan["keys"][ends[owner] - scan["key_lengths"][owner] : ends[owner]].tobytes()
                self._examples[fields[number]] = (
                    shard,
                    f"{key.decode(errors='replace')}.{fields[number]}",
                )
        dotted = np.array([bool(_DOTTED.fullmatch(name)) for name in fields], bool)
        if not dotted.any():
            return
        members, with_dots = np.bincount(sample), np.bincount(sample, dotted[field])
        self._dotted_samples += int(np.count_nonzero(with_dots))
        self._mixed |= bool(((with_dots > 0) & (with_dots < members)).any())
        lone = np.bincount(sample, (dotted & (counts == 1))[field]) == members
        for owner in np.flatnonzero(lone)[: _MOST_SUSPECTS - len(self._suspects)]:
            self._suspects.append([fields[number] for number in field[sample == owner]])

    def verdict(self) -> tuple[int, str] | None:
        """A shard that would be misread, and why."""
        if self.first_skipped and self.skipped > max(self.samples, 2 * bool(self.samples)):
            shard, name = self.first_skipped
            return shard, (
                f"most members belong to no sample, such as {name!r}: a sample's members are "
                f"files with an extension, outside any __name__/ folder. Rename them, or pass "
                f"{_AS_IS} to leave them out."
            )
        archives = [name for name in self._counts if _ARCHIVE.fullmatch(name)]
        if 2 * sum(self._counts[name] for name in archives) > self._counts.total():
            shard, name = self._examples[archives[0]]
            return shard, (
                f"it holds other tars, such as {name!r}, and nested archives are not read. "
                f"Extract it and open the inner tars, or pass {_AS_IS} for each one's bytes."
            )
        if field := self._field_with_part_of_key():
            shard, name = self._examples[field]
            return shard, (
                f"names such as {name!r} seem to have dots in their keys. By WebDataset's rule, "
                f"all that follows the first dot is the field, here {field!r}. Pass "
                f'naming="last_dot" to split names at the last dot, or {_AS_IS} to keep that rule.'
            )
        return None

    def _field_with_part_of_key(self) -> str | None:
        parts = {name: found[1] for name in self._counts if (found := _DOTTED.fullmatch(name))}
        # A role recurs from sample to sample and is a word; the end of a key does neither.
        lone = [own[0] for own in self._suspects if all(self._counts[name] == 1 for name in own)]
        odd = [name for name in lone if re.search(r"[\d\s]", parts[name])]
        if self.samples > 1 and (odd or len(lone) >= _MANY):
            return (odd or lone)[0]
        # cat.0.jpg to cat.999.jpg could be the frames of a clip, but clips come in numbers, with
        # the same fields, and most often with a label or a caption.
        numbered = [name for name, part in parts.items() if part[:1].isdigit()]
        distinct = len({parts[name] for name in numbered})
        if distinct >= _MANY and not self._mixed:
            commonest = max(self._counts[name] for name in numbered)
            if distinct > 4 * self._dotted_samples or 4 * commonest < self._dotted_samples:
                return numbered[0]
        return None
