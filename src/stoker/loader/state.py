"""The saved state of a loader: a few numbers that say what was delivered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import StateError

# The layout of the dict, and the arithmetic of `stoker.order` with the way nodes use it. A change
# to either takes a new number, and the old one must go on giving the old order.
FORMAT_VERSION = 1
ALGORITHM_VERSION = 1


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


def save(cursor: Cursor, rows: int, identity: str) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "algorithm": ALGORITHM_VERSION,
        "seed": cursor.order.seed,
        "shuffle": cursor.order.shuffle,
        "lanes": cursor.order.lanes,
        "epoch": cursor.epoch,
        "position": cursor.position,
        "rows": rows,
        "identity": identity,
    }


def load(state: Mapping[str, Any], rows: int, identity: str) -> Cursor:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    versions = state["format"], state.get("algorithm", ALGORITHM_VERSION)
    if versions != (FORMAT_VERSION, ALGORITHM_VERSION):
        raise StateError(
            f"The state has format {versions[0]!r} and algorithm {versions[1]!r}, which this "
            "release does not know. Upgrade Stoker."
        )
    for name, model in save(Cursor(Order(0, False, 0)), 0, "").items():
        value = state.get(name)
        if type(value) is not type(model) or (type(value) is int and name != "seed" and value < 0):
            raise StateError(f"The state is damaged: its {name!r} is {value!r}.")
    if (state["rows"], state["identity"]) != (rows, identity):
        sizes = f" of {state['rows']:,} rows, not {rows:,}" if state["rows"] != rows else ""
        raise StateError(
            f"The state was saved on other data{sizes}. Open the same files in the same order, "
            "with the same select, filter, blend and pack; or start without the state."
        )
    if state["position"] > rows:
        raise StateError(f"The state is damaged: its position is past the {rows:,} rows.")
    order = Order(state["seed"], state["shuffle"], state["lanes"])
    return Cursor(order, state["epoch"], state["position"])
