"""Leaving out the rows that `stoker check` found to be bad."""

from __future__ import annotations

import json
import logging
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.fingerprint import fingerprint, same_content
from stoker.dataset.node import Node, View
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import Request, Shuffle
from stoker.dataset.scan import scan_keys, spread_rows
from stoker.errors import DataError, OptionError, StorageError
from stoker.order.lanes import Blocks
from stoker.storage.files import digest

log = logging.getLogger("stoker")

LIST_VERSION = 2
_RECHECKED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Exclude(View):
    """Unlike a selection of the good rows, this takes memory only for the bad ones."""

    gaps: Ints  # Rising.

    def __len__(self) -> int:
        return len(self.child) - len(self.gaps)

    @cached_property
    def _kept_before(self) -> Ints:
        return self.gaps - np.arange(len(self.gaps))

    def forward(self, request: Request) -> Request:
        rows = request.rows + np.searchsorted(self._kept_before, request.rows, "right")
        return replace(request, rows=rows, shuffle=None)

    def identity(self) -> Any:
        return ["exclude", digest(self.gaps.astype("<i8").tobytes()), self.child.identity()]

    @cached_property
    def blocks(self) -> Blocks | None:
        if (blocks := self.child.blocks) is None:
            return None
        return replace(blocks, starts=blocks.starts - np.searchsorted(self.gaps, blocks.starts))

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return Node.rows_at(self, positions, shuffle)


def bad_list(node: Node, errors: Mapping[int, str]) -> dict[str, Any]:
    """The JSON that `excluding` reads."""
    return {
        "format": LIST_VERSION,
        "rows": len(node),
        "identity": node.digest(),
        "content": fingerprint(node),
        "bad": [{"row": row, "error": errors[row]} for row in sorted(errors)],
    }


def excluding(node: Node, path: str | os.PathLike[str]) -> Node:
    if not isinstance(node, Leaf):
        raise OptionError("exclude does not apply to a blend. Check and open each source alone.")
    try:
        listed = json.loads(Path(path).read_bytes())
        if listed["format"] not in (1, LIST_VERSION):
            raise ValueError(f"its format is {listed['format']!r}; upgrade Stoker")
        identity = listed["identity"]
        content = "" if listed["format"] == 1 else str(listed["content"])
        errors = {operator.index(bad["row"]): str(bad.get("error", "")) for bad in listed["bad"]}
        gaps = np.array(sorted(errors), np.int64)
        if not ((gaps >= 0) & (gaps < listed["rows"])).all():
            raise ValueError("a row is out of range")
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DataError(f"{path} is not a list that `stoker check` wrote ({error}).") from None
    same = (listed["rows"], identity) == (len(node), node.digest())
    if listed["format"] == 1:
        _check_first_format(node, path, errors, same)
    elif not (same and same_content(content, fingerprint(node))):
        raise DataError(f"{path} lists the rows of other data. Run `stoker check` on this source.")
    return Exclude(node, gaps) if len(gaps) else node


def _check_first_format(
    leaf: Leaf, path: str | os.PathLike[str], errors: Mapping[int, str], same: bool
) -> None:
    """Such a list has no fingerprint, and its release may have read the files in another way."""
    reasons = "; ".join(why.rstrip(".") for why in leaf.corrections())
    if not same or (reasons and not _name_their_records(leaf, errors)):
        raise DataError(
            f"{path} lists the rows of other data, or this release reads these files differently "
            f"from Stoker 0.1.0, which wrote the list ({reasons or 'see the changelog'}). "
            "Run `stoker check` on this source."
        )
    rows = np.array(sorted(errors), np.int64)[spread_rows(len(errors), _RECHECKED_ROWS)]
    for row in np.split(rows, len(rows)) if len(rows) else ():
        if not leaf.fetch_decoded(Request(row, scan_keys(row))).errors:
            log.warning(
                "%s excludes %s, which can be read. Unless that is meant, run `stoker check` on "
                "this source again.",
                path,
                leaf.describe(int(row[0])),
            )
            return


def _name_their_records(leaf: Leaf, errors: Mapping[int, str]) -> bool:
    """Whether each row is the record that its error names, wherever the files lay then."""
    files = leaf.source.files
    labels = [files.label(number) for number in range(len(files))] if files else [""]
    root = os.path.commonprefix(labels).rpartition("/")[0]  # noqa: RUF071
    records = ((leaf.describe(row).removeprefix(root), error) for row, error in errors.items())
    return all(f"{record}," in error or f"{record}:" in error for record, error in records)
