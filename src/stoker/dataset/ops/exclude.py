"""The list of bad rows that `stoker check` writes, and the view that leaves those rows out."""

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
from stoker.dataset.config import with_view
from stoker.dataset.fingerprint import fingerprint, same_content
from stoker.dataset.node import Node, View
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import Request, Shuffle
from stoker.dataset.scan import evenly_spaced_rows, scan_keys
from stoker.errors import DataError, OptionError, StorageError
from stoker.order.lanes import Blocks
from stoker.storage.files import common_prefix, digest

log = logging.getLogger("stoker")

LIST_VERSION = 2
_RECHECKED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Exclude(View):
    """The child without some rows. Unlike `Select`, it needs memory only for the excluded rows."""

    excluded: Ints  # In ascending order.

    preserves_values = True

    def __len__(self) -> int:
        return len(self.child) - len(self.excluded)

    @cached_property
    def _kept_before(self) -> Ints:
        """For each excluded row, the number of remaining rows that come before it."""
        return self.excluded - np.arange(len(self.excluded))

    def child_rows(self, rows: Ints) -> Ints:
        return rows + np.searchsorted(self._kept_before, rows, "right")

    def forward(self, request: Request) -> Request:
        return replace(request, rows=self.child_rows(request.rows), shuffle=None)

    def identity(self) -> Any:
        return ["exclude", digest(self.excluded.astype("<i8").tobytes()), self.child.identity()]

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "exclude", gaps=self.excluded)

    @cached_property
    def blocks(self) -> Blocks | None:
        if (blocks := self.child.blocks) is None:
            return None
        return replace(blocks, starts=blocks.starts - np.searchsorted(self.excluded, blocks.starts))

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return Node.rows_at(self, positions, shuffle)


def bad_row_list(node: Node, errors: Mapping[int, str]) -> dict[str, Any]:
    """Returns the JSON data of a list of bad rows, given each row's error message."""
    return {
        "format": LIST_VERSION,
        "rows": len(node),
        "identity": node.digest(),
        "content": fingerprint(node),
        "bad": [{"row": row, "error": errors[row]} for row in sorted(errors)],
    }


def exclude_listed_rows(node: Node, path: str | os.PathLike[str]) -> Node:
    """Returns `node` without the rows in a list, after checking that the list is for this data."""
    if not isinstance(node, Leaf):
        raise OptionError("exclude does not apply to a blend. Check and open each source alone.")
    try:
        row_list = json.loads(Path(path).read_bytes())
        if row_list["format"] not in (1, LIST_VERSION):
            raise ValueError(f"its format is {row_list['format']!r}; upgrade Stoker")
        identity = row_list["identity"]
        saved_fingerprint = "" if row_list["format"] == 1 else str(row_list["content"])
        errors = {
            operator.index(entry["row"]): str(entry.get("error", "")) for entry in row_list["bad"]
        }
        excluded = np.array(sorted(errors), np.int64)
        if not ((excluded >= 0) & (excluded < row_list["rows"])).all():
            raise ValueError("a row is out of range")
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DataError(f"{path} is not a list that `stoker check` wrote ({error}).") from None
    same_identity = (row_list["rows"], identity) == (len(node), node.digest())
    if row_list["format"] == 1:
        _check_version_1(node, path, errors, same_identity)
    elif not (same_identity and same_content(saved_fingerprint, fingerprint(node))):
        raise DataError(f"{path} lists the rows of other data. Run `stoker check` on this source.")
    return Exclude(node, excluded) if len(excluded) else node


def _check_version_1(
    leaf: Leaf, path: str | os.PathLike[str], errors: Mapping[int, str], same_identity: bool
) -> None:
    """Checks a list from release 0.1.0, which has no fingerprint.

    That release may also have numbered the rows differently. Some of the listed rows are therefore
    read again, and a warning is logged if one of them is not bad.
    """
    reasons = "; ".join(reason.rstrip(".") for reason in leaf.corrections())
    if not same_identity or (reasons and not _errors_match_records(leaf, errors)):
        raise DataError(
            f"{path} lists the rows of other data, or this release reads these files differently "
            f"from Stoker 0.1.0, which wrote the list ({reasons or 'see the changelog'}). "
            "Run `stoker check` on this source."
        )
    rows = np.array(sorted(errors), np.int64)[evenly_spaced_rows(len(errors), _RECHECKED_ROWS)]
    for one_row in np.split(rows, len(rows)) if len(rows) else ():
        if not leaf.fetch_decoded(Request(one_row, scan_keys(one_row))).errors:
            log.warning(
                "%s excludes %s, which can be read. Unless that is intended, run `stoker check` "
                "on this source again.",
                path,
                leaf.describe(int(one_row[0])),
            )
            return


def _errors_match_records(leaf: Leaf, errors: Mapping[int, str]) -> bool:
    """Whether each row is the record that its error names, even if the files have moved."""
    files = leaf.source.files
    labels = [files.label(number) for number in range(len(files))] if files else [""]
    root = common_prefix(labels).rpartition("/")[0]
    records = ((leaf.describe(row).removeprefix(root), error) for row, error in errors.items())
    return all(f"{record}," in error or f"{record}:" in error for record, error in records)
