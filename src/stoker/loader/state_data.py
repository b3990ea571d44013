"""Describes a dataset in a loader's state, and says how another dataset differs from that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import Any, TypeAlias

import numpy as np

from stoker.dataset.fingerprint import TOTAL_BYTES, fingerprint, same_content
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.tokenize import Tokenize
from stoker.storage.files import digest

Description: TypeAlias = dict[str, Any]

# The bytes that are hashed for each source of a blend. Saved states depend on it.
_SOURCE_BYTES = 4 << 20


def describe(node: Node, hashed_bytes: int = TOTAL_BYTES) -> Description:
    """Returns the hashes that a state holds of a dataset, or of one source of a blend."""
    steps = list(tree(node))
    leaves = [step for step in steps if isinstance(step, Leaf)]
    return {
        "rows": len(node),
        "identity": node.digest(),
        "files": digest(*(leaf.digest().encode() for leaf in leaves)),
        "content": fingerprint(node, hashed_bytes),
        "blocks": digest(*map(_block_layout, leaves)),
        "tokenizers": [step.tokenizer.digest for step in steps if isinstance(step, Tokenize)],
    }


def _block_layout(leaf: Leaf) -> bytes:
    """Returns what a shuffle in lanes depends on, besides the rows."""
    blocks = leaf.blocks
    return np.append(blocks.starts, blocks.window_rows).astype("<i8").tobytes() if blocks else b""


def difference(saved: Mapping[str, Any], current: Description, lanes: int) -> str | None:
    """Says how the data of a state differs from the current data, and what to do."""
    same_order = "Open the same files in the same order"
    if saved["identity"] == current["identity"] and saved["rows"] == current["rows"]:
        if not same_content(saved["content"], current["content"]):
            return f"the files have the same sizes, but other contents. {same_order}"
        if lanes and saved["blocks"] != current["blocks"]:
            return (
                "the files have the same rows in other blocks, which would change the shuffle. "
                "Keep them compressed or uncompressed, as they were"
            )
        return None
    if saved["tokenizers"] != current["tokenizers"]:
        return "its text was tokenized by another tokenizer or chat template. Use the same one"
    rows = f"it had {saved['rows']:,} rows, not {current['rows']:,}, and "
    prefix = rows if saved["rows"] != current["rows"] else ""
    if saved["files"] != current["files"]:
        return f"{prefix}the files differ. {same_order}"
    return (
        f"{prefix}the same files were turned into other rows. Use the same select, filter, blend, "
        "pack and bucket"
    )


@dataclass(frozen=True, eq=False)
class BlendHistory:
    """Describes the phases of a blend that have begun, so that all the others can be changed."""

    blend: Blend
    _sources: dict[str, Description] = field(default_factory=dict)

    def _source(self, name: str) -> Description:
        if name not in self._sources:
            node = self.blend.sources[[*map(str, self.blend.names)].index(name)]
            self._sources[name] = describe(node, _SOURCE_BYTES)
        return self._sources[name]

    def _phases(self, delivered: int) -> list[Description]:
        names, phases = self.blend.names, self.blend.phases
        starts = accumulate((phase.length for phase in phases), initial=0)
        return [
            {
                "start": start,
                "weights": {str(names[m]): w for m, w in zip(members, weights, strict=True)},
                "exact": are_rows,
            }
            for start, (members, weights, are_rows, _) in zip(starts, phases, strict=False)
            if start < max(delivered, 1)
        ]

    def describe(self, delivered: int) -> Description:
        """Describes the phases and the sources that the first `delivered` rows come from."""
        phases = self._phases(delivered)
        names = dict.fromkeys(name for phase in phases for name in phase["weights"])
        return {"phases": phases, "sources": {name: self._source(name) for name in names}}

    def difference(self, saved: Mapping[str, Any], delivered: int, lanes: int) -> str | None:
        """Says how the first `delivered` rows would differ from those of a state."""
        phases = zip_longest(saved["phases"], self._phases(delivered))
        for number, (old, new) in enumerate(phases):
            if old is None or new is None or old["start"] != new["start"]:
                return _length_difference(saved["phases"], number - 1, delivered)
            if old["weights"].keys() == new["weights"].keys():
                for name in old["weights"]:
                    if reason := difference(saved["sources"][name], self._source(name), lanes):
                        return f"in source {name!r}, {reason}. New data needs a new name and phase"
            if old != new:
                return _weight_difference(old, new, number, delivered)
        return None


def _weight_difference(old: Description, new: Description, number: int, delivered: int) -> str:
    if _fractions(old) == _fractions(new):
        return (
            f"phase {number} had the same proportions, but from other weights or repetitions. Pass "
            "the same ones, and add a phase with stoker.phases to train for longer"
        )
    return (
        f"phase {number} had the weights {_fractions(old)}, not {_fractions(new)}. To change them, "
        f"keep that phase up to row {delivered:,} of the run at most, and add another with "
        "stoker.phases"
    )


def _length_difference(phases: list[Description], number: int, delivered: int) -> str:
    start = phases[number]["start"]
    if number + 1 < len(phases):
        length = phases[number + 1]["start"] - start
        return f"phase {number} ended after {length:,} rows. Give it that length, and keep the next"
    return f"phase {number} has delivered {delivered - start:,} rows. Give it at least that length"


def _fractions(phase: Description) -> dict[str, float]:
    total = sum(phase["weights"].values()) or 1
    return {name: round(weight / total, 10) for name, weight in phase["weights"].items()}
