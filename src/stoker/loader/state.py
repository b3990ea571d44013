"""Saves, checks and loads a loader's state, which records how far the loader has come."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stoker.dataset.fingerprint import fingerprint, same_content
from stoker.dataset.node import Node
from stoker.dataset.ops.blend.classes import renumbers
from stoker.errors import StateError

# The format is the layout of the dict. The algorithm is `stoker.order` and the way nodes use it.
# A change to either needs a new version, and states of the old version must keep their order.
FORMAT_VERSION = 2
ALGORITHM_VERSION = 1

_FORMAT_1_KEYS = {
    "seed": int,
    "shuffle": bool,
    "lanes": int,
    "epoch": int,
    "position": int,
    "rows": int,
    "identity": str,
}
_KEYS_BY_FORMAT = {1: _FORMAT_1_KEYS, 2: {**_FORMAT_1_KEYS, "content": str}}
_START_AGAIN = "start without the state"


@dataclass(frozen=True)
class Order:
    """The settings that fix the sequence of every epoch."""

    seed: int
    shuffle: bool
    lanes: int


@dataclass(frozen=True)
class Cursor:
    """The epoch and the position in it at which the next step starts."""

    order: Order
    epoch: int = 0
    position: int = 0


@dataclass(frozen=True, eq=False)
class StateSerializer:
    """Saves and loads the states of one dataset. Its hashes are computed once, on first use."""

    node: Node

    @cached_property
    def _identity(self) -> str:
        return self.node.digest()

    @cached_property
    def _content(self) -> str:
        return fingerprint(self.node)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "algorithm": ALGORITHM_VERSION,
            "seed": cursor.order.seed,
            "shuffle": cursor.order.shuffle,
            "lanes": cursor.order.lanes,
            "epoch": cursor.epoch,
            "position": cursor.position,
            "rows": len(self.node),
            "identity": self._identity,
            "content": self._content,
        }

    def load(self, state: Mapping[str, Any]) -> Cursor:
        _check_layout(state)
        self._check_data(state)
        if state["position"] > (rows := len(self.node)):
            raise StateError(f"The state is damaged: its position is past the {rows:,} rows.")
        order = Order(state["seed"], state["shuffle"], state["lanes"])
        return Cursor(order, state["epoch"], state["position"])

    def _corrections(self) -> list[str]:
        """Returns the ways in which Stoker 0.1.0 read this dataset differently."""
        label_change = "classes are numbered anew by one list of names, in a blend or by decode"
        return self.node.corrections() + [label_change] * renumbers(self.node)

    def _check_data(self, state: Mapping[str, Any]) -> None:
        rows, is_format_1 = len(self.node), state["format"] == 1
        row_mismatch = f" of {state['rows']:,} rows, not {rows:,}" if state["rows"] != rows else ""
        if is_format_1 and (reasons := self._corrections()):
            differences = "; ".join(reason.rstrip(".") for reason in reasons)
            raise StateError(
                f"The state was saved by Stoker 0.1.0{row_mismatch and ' on data' + row_mismatch}. "
                f"This release reads the data differently: {differences}. "
                f"See the changelog, and {_START_AGAIN} or finish the run with 0.1.0."
            )
        if row_mismatch or state["identity"] != self._identity:
            upgrade_hint = (
                " If nothing has changed, this release may read these files differently from "
                "Stoker 0.1.0, which saved the state. See the changelog."
            )
            raise StateError(
                f"The state was saved on other data{row_mismatch}. Open the same files in the same "
                f"order, with the same select, filter, blend and pack; or {_START_AGAIN}."
                + (upgrade_hint if is_format_1 else "")
            )
        if not (is_format_1 or same_content(state["content"], self._content)):
            raise StateError(
                "The state was saved on other data: the files have the same sizes, but other "
                f"contents. Open the same files in the same order, or {_START_AGAIN}."
            )


def _check_layout(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    version, algorithm = state["format"], state.get("algorithm")
    is_known = type(version) is int and version in _KEYS_BY_FORMAT
    if not is_known or algorithm not in (ALGORITHM_VERSION, None):
        raise StateError(
            f"The state has format {version!r} and algorithm {algorithm!r}, which this "
            "release does not know. Upgrade Stoker."
        )
    for name, expected_type in {"algorithm": int, **_KEYS_BY_FORMAT[version]}.items():
        value = state.get(name)
        if type(value) is not expected_type or (
            type(value) is int and name != "seed" and value < 0
        ):
            raise StateError(f"The state is damaged: its {name!r} is {value!r}.")
