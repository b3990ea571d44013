"""Saves, checks and loads a loader's state, which records how far the loader has come."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stoker.dataset.node import Node
from stoker.dataset.ops.blend.classes import renumbers
from stoker.dataset.ops.blend.node import blend_of
from stoker.dataset.request import Shuffle
from stoker.errors import StateError
from stoker.loader.released import in_released_order, selection_difference, selects_from_blend
from stoker.loader.state_data import BlendHistory, Description, describe, difference
from stoker.order.budget import MAX_WINDOW
from stoker.order.lanes import MAX_LANES

log = logging.getLogger("stoker")

# The format is the layout of the dict. The algorithm is `stoker.order` and the way nodes use it.
# A change to either needs a new version, and states of the old version must keep their order.
FORMAT_VERSION = 2
ALGORITHM_VERSION = 2
RELEASED_ALGORITHM = 1

# Every state has exactly these keys, because torch.distributed.checkpoint and the like load a
# checkpoint into the keys of a fresh state. In format 2, "identity" is JSON text with all the rest.
_STATE_KEYS = {
    "algorithm": int,
    "seed": int,
    "shuffle": bool,
    "lanes": int,
    "epoch": int,
    "position": int,
    "rows": int,
    "identity": str,
}
_DATA_KEYS = {
    "rows": int,
    "identity": str,
    "files": str,
    "content": str,
    "blocks": str,
    "tokenizers": list,
}
_BUDGET_KEYS = {"column": str, "limit": float, "window": int, "groups": int, "sizes": str}
_PHASE_KEYS = {"start": int, "weights": dict, "exact": bool}
_START_AGAIN = "start without the state"


class Batching(NamedTuple):
    """The settings that fix planned batches. See `order.budget` and `order.shapes`."""

    column: str  # Empty for batches of one shape, whose limit is their number of rows.
    limit: float
    window: int
    groups: int
    sizes: str  # A hash of the rows' sizes.


@dataclass(frozen=True)
class Order:
    """The settings that fix the sequence of every epoch."""

    seed: int
    shuffle: bool
    lanes: int
    algorithm: int = ALGORITHM_VERSION
    budget: Batching | None = None

    @property
    def dealt_lanes(self) -> int:
        """The lanes by which a step is divided among the ranks, or 0 to divide it by remainders."""
        return self.lanes if self.shuffle and self.algorithm != RELEASED_ALGORITHM else 0

    def shuffle_of(self, epoch: int) -> Shuffle | None:
        return Shuffle.of(self.seed, epoch, self.lanes) if self.shuffle else None


@dataclass(frozen=True)
class Cursor:
    """The epoch and the position in it at which the next step starts.

    The position counts rows, or batches if the order has a budget.
    """

    order: Order
    epoch: int = 0
    position: int = 0


@dataclass(frozen=True, eq=False)
class StateSerializer:
    """Saves and loads the states of one dataset. Its hashes are computed once, on first use."""

    node: Node

    @cached_property
    def _released(self) -> StateSerializer:
        return StateSerializer(in_released_order(self.node))

    def node_for(self, order: Order) -> Node:
        """Returns the dataset as the order's algorithm reads it."""
        return self._released.node if order.algorithm == RELEASED_ALGORITHM else self.node

    @cached_property
    def _description(self) -> Description:
        return describe(self.node)

    @cached_property
    def _history(self) -> BlendHistory | None:
        """The history of the blend, if the dataset has the rows of one in the same order."""
        blend = blend_of(self.node)
        is_same = blend is not None and (blend is self.node or blend.digest() == self.node.digest())
        return BlendHistory(blend) if blend is not None and is_same else None

    def save(self, cursor: Cursor) -> dict[str, Any]:
        order, rows = cursor.order, len(self.node_for(cursor.order))
        if order.algorithm == RELEASED_ALGORITHM:
            data = self._released._description
        elif self._history and not order.budget:
            data = self._history.describe(cursor.epoch * rows + cursor.position)
        else:
            data = self._description
        return {
            "format": FORMAT_VERSION,
            "algorithm": order.algorithm,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "lanes": order.lanes,
            "epoch": cursor.epoch,
            "position": cursor.position,
            "rows": rows,
            "identity": json.dumps(
                data | {"budget": order.budget._asdict()} if order.budget else data
            ),
        }

    def load(self, state: Mapping[str, Any]) -> Cursor:
        state = _unpacked(state)
        budget = Batching(*map(state["budget"].get, _BUDGET_KEYS)) if "budget" in state else None
        order = Order(state["seed"], state["shuffle"], state["lanes"], state["algorithm"], budget)
        if state["format"] == 1:
            self._check_format_1(state)
        elif "phases" in state:
            return Cursor(order, *self._continue_blend(state, order.dealt_lanes))
        else:
            current = self._released if order.algorithm == RELEASED_ALGORITHM else self
            _refuse_if(difference(state, current._description, order.dealt_lanes))
        return Cursor(order, state["epoch"], state["position"])

    def _continue_blend(self, state: Mapping[str, Any], lanes: int) -> tuple[int, int]:
        """Returns the epoch and the position in this blend, whose length may have changed."""
        if self._history is None:
            _refuse_if("it was a blend, with no select, filter, tokenize, pack or bucket after it")
        assert self._history is not None
        epoch, position, rows = state["epoch"], state["position"], len(self.node)
        delivered = epoch * state["rows"] + position
        _refuse_if(self._history.difference(state, delivered, lanes))
        if state["rows"] == rows:
            return epoch, position
        # Only the epochs of a single shuffled phase continue one sequence.
        is_endless = state["shuffle"] and len(state["phases"]) == 1
        if delivered > state["rows"] and not is_endless:
            _refuse_if(f"it has been through all its {state['rows']:,} rows. Keep that length")
        if delivered > rows and not (is_endless and len(self._history.blend.phases) == 1):
            _refuse_if(f"it has delivered {delivered:,} rows, and this dataset has {rows:,}")
        return divmod(delivered, rows)

    def _check_format_1(self, state: Mapping[str, Any]) -> None:
        """Checks a state of release 0.1.0, which holds no hash of the files' contents."""
        node = self._released.node
        rows = len(node)
        row_mismatch = f" of {state['rows']:,} rows, not {rows:,}" if state["rows"] != rows else ""
        label_change = "classes are numbered anew by one list of names, in a blend or by decode"
        if reasons := node.corrections() + [label_change] * renumbers(node):
            differences = "; ".join(reason.rstrip(".") for reason in reasons)
            raise StateError(
                f"The state was saved by Stoker 0.1.0{row_mismatch and ' on data' + row_mismatch}. "
                f"This release reads the data differently: {differences}. "
                f"See the changelog, and {_START_AGAIN} or finish the run with 0.1.0."
            )
        if row_mismatch or state["identity"] != node.digest():
            cause = (
                "this release may read these files differently from Stoker 0.1.0, which saved "
                "the state"
            )
            if reason := selection_difference(self.node):
                cause = f"select or filter chose other rows in Stoker 0.1.0, because {reason}"
            raise StateError(
                f"The state was saved on other data{row_mismatch}. Open the same files in the same "
                f"order, with the same select, filter, blend and pack; or {_START_AGAIN}. If "
                f"nothing has changed, {cause}. See the changelog."
            )
        if selects_from_blend(self.node):
            log.warning(
                "This loader goes on with the rows that select chose from the blend in Stoker "
                "0.1.0. A loader without such a state gets other rows, so load one into the "
                "loaders of the blend's other parts too, or the parts will overlap."
            )


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise StateError(f"The state was saved on other data: {reason}, or {_START_AGAIN}.")


def _unpacked(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Checks the layout of a state, and returns it with the entries of its identity added."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    version, algorithm = state["format"], state.get("algorithm")
    known = {1: [RELEASED_ALGORITHM], FORMAT_VERSION: [RELEASED_ALGORITHM, ALGORITHM_VERSION]}
    if type(version) is not int or version not in known or algorithm not in [*known[version], None]:
        raise StateError(
            f"The state has format {version!r} and algorithm {algorithm!r}, which this "
            "release does not know. Upgrade Stoker."
        )
    _check_keys(state, _STATE_KEYS)
    if state["position"] > state["rows"]:
        raise StateError(f"The state is damaged: its position is past the {state['rows']:,} rows.")
    if algorithm == ALGORITHM_VERSION and state["lanes"] > MAX_LANES:
        raise StateError(f"The state is damaged: its 'lanes' is {state['lanes']!r}.")
    if version == 1:
        return state
    try:
        state = {**state, **json.loads(state["identity"]), "rows": state["rows"]}
    except (ValueError, TypeError, RecursionError):
        raise StateError("The state is damaged: its 'identity' cannot be read.") from None
    if "budget" in state:
        _check_keys(budget := state["budget"], _BUDGET_KEYS)
        if not (0 < budget["window"] <= MAX_WINDOW and 0 < budget["groups"] <= MAX_LANES):
            raise StateError(f"The state is damaged: its 'budget' is {budget!r}.")
    if "phases" not in state:
        _check_keys(state, _DATA_KEYS)
    else:
        _check_keys(state, {"phases": list, "sources": dict})
        for phase in state["phases"] or [None]:
            _check_keys(phase, _PHASE_KEYS)
            _check_keys(phase["weights"], dict.fromkeys(phase["weights"], int))
            for name in phase["weights"]:
                _check_keys(state["sources"].get(name), _DATA_KEYS)
    return state


def _check_keys(entries: Any, types: Mapping[str, type]) -> None:
    for name, expected_type in types.items():
        value = entries.get(name) if isinstance(entries, Mapping) else None
        if type(value) is not expected_type or (
            type(value) is int and name != "seed" and value < 0
        ):
            raise StateError(f"The state is damaged: its {name!r} is {value!r}.")
