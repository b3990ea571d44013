"""The saved state of a loader: a few numbers that say what was delivered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stoker.dataset.fingerprint import fingerprint, same_content
from stoker.dataset.node import Node
from stoker.dataset.ops.blend.classes import renumbers
from stoker.errors import StateError

# The layout of the dict, and the arithmetic of `stoker.order` with the way nodes use it. A change
# to either takes a new number, and the old one must go on giving the old order.
FORMAT_VERSION = 2
ALGORITHM_VERSION = 1

_FIRST_KEYS = {
    "seed": int,
    "shuffle": bool,
    "lanes": int,
    "epoch": int,
    "position": int,
    "rows": int,
    "identity": str,
}
_KEYS_BY_FORMAT = {1: _FIRST_KEYS, 2: {**_FIRST_KEYS, "content": str}}
_START_AGAIN = "start without the state"


@dataclass(frozen=True)
class Order:
    """The settings that fix the sequence of every epoch."""

    seed: int
    shuffle: bool
    lanes: int


@dataclass(frozen=True)
class Cursor:
    order: Order
    epoch: int = 0
    position: int = 0


@dataclass(frozen=True, eq=False)
class States:
    """Saves and loads the states of one dataset. Its digests are worked out once, on first use."""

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
        labels = "classes are numbered anew by one list of names, in a blend or by decode"
        return self.node.corrections() + [labels] * renumbers(self.node)

    def _check_data(self, state: Mapping[str, Any]) -> None:
        rows, old = len(self.node), state["format"] == 1
        sizes = f" of {state['rows']:,} rows, not {rows:,}" if state["rows"] != rows else ""
        if old and (reasons := self._corrections()):
            raise StateError(
                f"The state was saved by Stoker 0.1.0{sizes and ' on data' + sizes}. This release "
                f"reads the data differently: {'; '.join(why.rstrip('.') for why in reasons)}. "
                f"See the changelog, and {_START_AGAIN} or finish the run with 0.1.0."
            )
        if sizes or state["identity"] != self._identity:
            upgraded = (
                " If nothing has changed, this release may read these files differently from "
                "Stoker 0.1.0, which saved the state. See the changelog."
            )
            raise StateError(
                f"The state was saved on other data{sizes}. Open the same files in the same order, "
                f"with the same select, filter, blend and pack; or {_START_AGAIN}."
                + (upgraded if old else "")
            )
        if not (old or same_content(state["content"], self._content)):
            raise StateError(
                "The state was saved on other data: the files have the same sizes, but other "
                f"contents. Open the same files in the same order, or {_START_AGAIN}."
            )


def _check_layout(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    version, algorithm = state["format"], state.get("algorithm")
    known = type(version) is int and version in _KEYS_BY_FORMAT
    if not known or algorithm not in (ALGORITHM_VERSION, None):
        raise StateError(
            f"The state has format {version!r} and algorithm {algorithm!r}, which this "
            "release does not know. Upgrade Stoker."
        )
    for name, kind in {"algorithm": int, **_KEYS_BY_FORMAT[version]}.items():
        value = state.get(name)
        if type(value) is not kind or (type(value) is int and name != "seed" and value < 0):
            raise StateError(f"The state is damaged: its {name!r} is {value!r}.")
