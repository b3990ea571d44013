"""Detects tar files whose member names do not follow WebDataset's rule, and would be misread."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np

_ARCHIVE = re.compile(r"(.*\.)?(tar(\.\w+)?|tgz)")
# Matches a field with text before its extension. That text is either a role, as in "left.png", or
# the end of a key that contains a dot.
_DOTTED = re.compile(r"(.*)\.(?!gz$)[^.]*(\.gz)?", re.DOTALL)
# This many suspicious fields are taken as proof that the keys contain dots.
_MIN_SUSPICIOUS_FIELDS = 8
_MAX_SUSPECTS = 64
_DEFAULT_NAMING = 'naming="webdataset"'


class NameSurvey:
    """Collects statistics on member names from the scan of each shard."""

    def __init__(self) -> None:
        self.samples = self.skipped = 0
        self.first_skipped: tuple[int, str] | None = None
        self._counts: Counter[str] = Counter()  # The number of members with each field.
        # The shard and the name of one member with each field.
        self._examples: dict[str, tuple[int, str]] = {}
        self._dotted_samples = 0  # The number of samples with a field that contains a dot.
        self._has_mixed_sample = False  # Whether some sample has both dotted and plain fields.
        # The fields of samples whose fields are all dotted, and all unique within their shard.
        self._suspects: list[list[str]] = []

    def add(self, shard: int, scan: dict[str, Any]) -> None:
        if scan["skipped"] and not self.skipped:
            self.first_skipped = shard, scan["first_skipped"]
        self.skipped += scan["skipped"]
        self.samples += len(scan["key_lengths"])
        fields, field_of_member, sample_of_member = scan["fields"], scan["field"], scan["sample"]
        counts = np.bincount(field_of_member, minlength=len(fields))
        self._counts.update(dict(zip(fields, counts.tolist(), strict=True)))
        if new_fields := [
            number for number, name in enumerate(fields) if name not in self._examples
        ]:
            key_ends, sample_of_field = (
                np.cumsum(scan["key_lengths"], dtype=int),
                np.zeros(len(fields), int),
            )
            sample_of_field[field_of_member] = sample_of_member
            for number, sample in zip(new_fields, sample_of_field[new_fields], strict=True):
                key = scan["keys"][
                    key_ends[sample] - scan["key_lengths"][sample] : key_ends[sample]
                ].tobytes()
                self._examples[fields[number]] = (
                    shard,
                    f"{key.decode(errors='replace')}.{fields[number]}",
                )
        is_dotted = np.array([bool(_DOTTED.fullmatch(name)) for name in fields], bool)
        if not is_dotted.any():
            return
        member_counts, dotted_counts = (
            np.bincount(sample_of_member),
            np.bincount(sample_of_member, is_dotted[field_of_member]),
        )
        self._dotted_samples += int(np.count_nonzero(dotted_counts))
        self._has_mixed_sample |= bool(
            ((dotted_counts > 0) & (dotted_counts < member_counts)).any()
        )
        is_suspect = (
            np.bincount(sample_of_member, (is_dotted & (counts == 1))[field_of_member])
            == member_counts
        )
        for sample in np.flatnonzero(is_suspect)[: _MAX_SUSPECTS - len(self._suspects)]:
            self._suspects.append(
                [fields[number] for number in field_of_member[sample_of_member == sample]]
            )

    def find_problem(self) -> tuple[int, str] | None:
        """Returns a shard that would be misread and the reason, or None if there is none."""
        # Up to two skipped members, such as a README, are tolerated if there is any sample.
        if self.first_skipped and self.skipped > max(self.samples, 2 * bool(self.samples)):
            shard, name = self.first_skipped
            return shard, (
                f"most members belong to no sample, such as {name!r}: a sample's members are "
                f"files with an extension, outside any __name__/ folder. Rename them, or pass "
                f"{_DEFAULT_NAMING} to leave them out."
            )
        archives = [name for name in self._counts if _ARCHIVE.fullmatch(name)]
        if 2 * sum(self._counts[name] for name in archives) > self._counts.total():
            shard, name = self._examples[archives[0]]
            return shard, (
                f"it holds other tars, such as {name!r}, and nested archives are not read. "
                f"Extract it and open the inner tars, or pass {_DEFAULT_NAMING} to read them "
                "as bytes."
            )
        if field := self._field_with_part_of_key():
            shard, name = self._examples[field]
            return shard, (
                f"names such as {name!r} seem to have dots in their keys. By WebDataset's rule, "
                f"everything after the first dot is the field, here {field!r}. Pass "
                f'naming="last_dot" to split names at the last dot, or {_DEFAULT_NAMING} to keep '
                "that rule."
            )
        return None

    def _field_with_part_of_key(self) -> str | None:
        """Returns a field whose name seems to include the end of a key, if there is one."""
        prefixes = {name: match[1] for name in self._counts if (match := _DOTTED.fullmatch(name))}
        # A role is a word that recurs across samples. The end of a key occurs once, and often has
        # digits or spaces.
        unique = [
            fields[0]
            for fields in self._suspects
            if all(self._counts[name] == 1 for name in fields)
        ]
        key_like = [name for name in unique if re.search(r"[\d\s]", prefixes[name])]
        if self.samples > 1 and (key_like or len(unique) >= _MIN_SUSPICIOUS_FIELDS):
            return (key_like or unique)[0]
        # cat.0.jpg to cat.999.jpg could be the frames of one clip. A dataset of clips, however, has
        # many samples with the same fields, and usually a label or a caption for each.
        numbered = [name for name, prefix in prefixes.items() if prefix[:1].isdigit()]
        distinct = len({prefixes[name] for name in numbered})
        if distinct >= _MIN_SUSPICIOUS_FIELDS and not self._has_mixed_sample:
            max_count = max(self._counts[name] for name in numbered)
            # Either there are far more numbers than samples, or no field is in a quarter of them.
            if distinct > 4 * self._dotted_samples or 4 * max_count < self._dotted_samples:
                return numbered[0]
        return None
