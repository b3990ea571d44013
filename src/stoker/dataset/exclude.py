"""Leaving out the rows that `stoker check` found to be bad."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.node import Node, Request, Shuffle, View
from stoker.errors import DataError, OptionError, StorageError
from stoker.order.lanes import Blocks
from stoker.storage.files import digest

LIST_VERSION = 1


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

    def arrange(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return Node.arrange(self, positions, shuffle)


def bad_list(node: Node, errors: Mapping[int, str]) -> dict[str, Any]:
    """The JSON that `excluding` reads."""
    bad = [{"row": row, "error": errors[row]} for row in sorted(errors)]
    return {"format": LIST_VERSION, "rows": len(node), "identity": node.digest(), "bad": bad}


def excluding(node: Node, path: str | os.PathLike[str]) -> Node:
    if node.blended:
        raise OptionError("exclude does not apply to a blend. Check and open each source alone.")
    try:
        listed = json.loads(Path(path).read_bytes())
        if listed["format"] != LIST_VERSION:
            raise ValueError(f"its format is {listed['format']!r}; upgrade Stoker")
        identity = listed["identity"]
        gaps = np.unique(np.array([entry["row"] for entry in listed["bad"]], np.int64))
        if not ((gaps >= 0) & (gaps < listed["rows"])).all():
            raise ValueError("a row is out of range")
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DataError(f"{path} is not a list that `stoker check` wrote ({error}).") from None
    if (listed["rows"], identity) != (len(node), node.digest()):
        raise DataError(f"{path} lists the rows of other data. Run `stoker check` on this source.")
    return Exclude(node, gaps) if len(gaps) else node
