"""`Dataset.balance`: epochs that draw each class in a chosen share."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, offsets_of
from stoker.dataset.class_index import Classes
from stoker.dataset.config import with_view
from stoker.dataset.keys import KeyFields, as_texts
from stoker.dataset.node import Node, View, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.views import Select, unshuffled
from stoker.dataset.request import Request, Shuffle, Table
from stoker.errors import OptionError, check_choice, check_count, unknown_message
from stoker.order.balance import MAX_LENGTH, class_bounds, drawn_before, powers, spread_repeats
from stoker.order.keys import key_of, mix, permute
from stoker.order.lanes import Blocks, lane_rows
from stoker.order.recent import Recent
from stoker.storage.files import digest

_CHUNK_ROWS = 1 << 20
_MAX_POWER = 8
# Listing an epoch's rows for lanes takes time and memory, so one thread does it at a time.
_listing = threading.Lock()


def _reset_lock() -> None:
    global _listing
    _listing = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


class _Draws(NamedTuple):
    """One epoch's draws, class by class."""

    starts: Ints  # Where each class's draws start, followed by the length of the epoch.
    earlier: Ints  # The number of rows that each class has given in earlier epochs.
    sizes: Ints


@dataclass(frozen=True, eq=False)
class Balance(View):
    """Like a blend's, its rows are read in order, and the shuffle decides what each one holds.

    Each class is read in passes, each with its own shuffle, which go on from epoch to epoch.
    """

    classes: Classes
    bounds: Ints  # See `order.balance`.
    length: int
    settings: Mapping[str, Any]
    _draws: Recent[int, _Draws] = field(default_factory=lambda: Recent(4))
    _listed: Recent[Shuffle, tuple[Ints, Blocks] | tuple[()]] = field(
        default_factory=lambda: Recent(2)
    )

    def __len__(self) -> int:
        return self.length

    @property
    def uses_shuffle(self) -> bool:
        return True

    @property
    def blocks(self) -> Blocks | None:
        return None

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return positions

    def child_rows(self, rows: Ints, shuffle: Shuffle | None = None) -> Ints:
        if shuffle and shuffle.lanes and len(rows):
            with _listing:
                listed = self._listed.get(shuffle, self._in_blocks)
            if listed:
                return listed[0][lane_rows(rows, listed[1], shuffle.lanes, shuffle.key)]
        key = shuffle.key if shuffle else key_of("balance")
        return self._drawn_rows(permute(rows, self.length, key), shuffle)

    def _drawn_rows(self, draws: Ints, shuffle: Shuffle | None) -> Ints:
        """Returns the rows of some of an epoch's draws, which are numbered class by class."""
        starts, earlier, sizes = self._draws.get(shuffle.epoch if shuffle else 0, self._epoch)
        classes = np.searchsorted(starts, draws, "right") - 1
        passes, places = np.divmod(earlier[classes] + draws - starts[classes], sizes[classes])
        keys = mix(mix(key_of("balance", shuffle.seed if shuffle else 0), classes), passes)
        return self.classes.rows(classes, permute(places, sizes[classes], keys))

    def _epoch(self, epoch: int) -> _Draws:
        earlier = drawn_before(self.bounds, epoch)
        counts = drawn_before(self.bounds, epoch + 1) - earlier
        return _Draws(offsets_of(counts), earlier, self.classes.sizes)

    def _in_blocks(self, shuffle: Shuffle) -> tuple[Ints, Blocks] | tuple[()]:
        """Lists an epoch's rows by block. Returns nothing if the child has no blocks."""
        rows = np.empty(self.length, np.int64)
        for start in range(0, self.length, _CHUNK_ROWS):
            draws = np.arange(start, min(start + _CHUNK_ROWS, self.length))
            rows[draws] = self._drawn_rows(draws, shuffle)
        rows.sort()
        # A row's repeats stay in its block only if reading one row costs a whole block.
        spreads = all(map(_reads_single_rows, tree(self.child)))
        anchors = spread_repeats(rows, shuffle.key) if spreads else rows
        if (found := Select(self.child, anchors).in_block_order()) is None:
            return ()
        blocks, places = found
        rows = rows if isinstance(places, range) else rows[places]
        return rows, blocks if spreads else replace(blocks, window_rows=0)

    def forward(self, request: Request) -> Request:
        return replace(request, rows=self.child_rows(request.rows, request.shuffle), shuffle=None)

    def fetch(self, request: Request) -> Table:
        inner = self.forward(request)
        table = self.child.fetch(inner)
        table.origins = np.stack([np.zeros_like(inner.rows), inner.rows])
        return table

    def identity(self) -> Any:
        shares = digest(self.bounds.astype("<i8").tobytes())
        return ["balance", self.classes.index.meta["digest"], shares, self.child.identity()]

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "balance", **self.settings)


def _reads_single_rows(node: Node) -> bool:
    """False for a source that is read in whole blocks. It is the same for any copy of the files."""
    if not isinstance(node, Leaf) or (blocks := node.blocks) is None:
        return True
    files = node.source.files
    return bool(blocks.window_rows) and (files is None or files.expanded is None)


def balance(
    node: Node,
    column: str | Sequence[str],
    power: float,
    weights: Mapping[Any, float] | None,
    length: int | None,
    on_error: Literal["raise", "skip"],
) -> Balance:
    """Checks the options of `Dataset.balance`, and finds the rows of each class."""
    check_choice("on_error", on_error, ["raise", "skip"])
    if not (isinstance(power, Real) and abs(power) <= _MAX_POWER):
        raise OptionError(f"power is a number from -{_MAX_POWER} to {_MAX_POWER}, not {power!r}.")
    if not len(node):
        raise OptionError("The dataset has no rows to balance.")
    if (length := len(node) if length is None else check_count("length", length)) > MAX_LENGTH:
        raise OptionError(f"A balanced epoch has at most 2**40 rows, not {length:,}.")
    node = unshuffled(node)
    keys = KeyFields.of(node, column, "balance")
    _check_weights(weights, keys)
    classes = Classes(keys)
    if len(classes.sizes) == 1:
        classes.check_no_nulls("Check the name.")
    if on_error == "raise":
        classes.check_no_nulls('Pass on_error="skip" to leave them out.')
    shares = powers(np.append(0, classes.sizes[1:]), float(power))
    if weights:
        shares[1:] *= _class_weights(weights, classes)
    if not shares.any():
        raise OptionError("weights leaves out every class. Give one a weight above 0.")
    settings = {"column": column, "power": power, "weights": weights, "length": length}
    bounds = class_bounds(shares, length)
    return Balance(node, classes, bounds, length, {**settings, "on_error": on_error})


def _check_weights(weights: Any, keys: KeyFields) -> None:
    if weights is None:
        return
    if not isinstance(weights, Mapping) or len(keys.paths) > 1:
        raise OptionError('weights is a dict from the labels of one field, such as {"cat": 2}.')
    for label, weight in weights.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise OptionError(f"The weight of {label!r} must be 0 or more, not {weight!r}.")


def _class_weights(weights: Mapping[Any, float], classes: Classes) -> NDArray[np.float64]:
    """Returns the weight of each class from 1. A `ClassLabel`'s are known by name or number."""
    numbers = {label: number for number, label in enumerate(classes.labels())}
    names = {name: number for number, name in enumerate(classes.keys.class_names[0])}
    labels = [names.get(label, label) if isinstance(label, str) else label for label in weights]
    try:
        texts = as_texts(labels)
    except ValueError:
        raise OptionError("The keys of weights must be labels: text or numbers.") from None
    result = np.ones(len(numbers))
    for label, text, weight in zip(labels, texts, weights.values(), strict=True):
        if text in numbers:
            result[numbers[text]] = weight
        elif label not in range(len(names)):  # A class may have a name, and no rows here.
            known = names or [label.decode(errors="replace") for label in numbers]
            raise OptionError(f"In weights: {unknown_message('class', label, known)}")
    return result / (result.max() or 1)


def without_balance(node: Node) -> tuple[Balance, Node] | None:
    """If a node has the rows of a `Balance`, returns that, and the same views over its child."""
    if isinstance(node, Balance):
        return node, node.child
    if isinstance(node, View) and node.uses_shuffle and (found := without_balance(node.child)):
        return found[0], replace(node, child=found[1])
    return None


def has_balance(node: Node) -> bool:
    return any(isinstance(step, Balance) for step in tree(node))


@dataclass(frozen=True, eq=False)
class BalancedLengths:
    """The lengths of a balanced dataset's rows, looked up in those of the rows that it draws."""

    balance: Balance
    whole: Any  # The child's `Lengths`, whose module imports this one.

    @property
    def metas(self) -> list[dict[str, Any]]:
        return list(self.whole.metas)

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return np.asarray(self.whole.at(self.balance.child_rows(rows, shuffle), None))

    def ended(self, rows: Ints, shuffle: Shuffle | None) -> NDArray[np.bool_]:
        return np.asarray(self.whole.ended(self.balance.child_rows(rows, shuffle), None))
