"""The order of a blend.

A blend is an endless sequence of slots, each of which is a draw from one source. The sequence is
made of periods, in each of which every source has an exact number of draws. Draw q of a source is
turn `q // lanes` of its lane `q % lanes`. In a sequence of phases, each lane of a source goes on
from the turn at which the earlier phases left it.

Saved states depend on these exact results, so they must not change.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups, offsets_of
from stoker.order.keys import key_of

_MAX_PERIOD = 1 << 32


def shares(weights: Sequence[Fraction] | Sequence[int], total: int) -> list[int]:
    """Divides `total` in proportion to the weights, by the largest remainder method."""
    total_weight = sum(weights)
    quotas = [divmod(weight * total, total_weight) for weight in weights]
    counts = [int(count) for count, _ in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda source: -quotas[source][1])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


def whole_weights(weights: Sequence[Fraction] | Sequence[int]) -> list[int]:
    """Returns the smallest whole numbers in the same proportion, rounded if they would be huge."""
    total = sum(weights)
    parts = [Fraction(weight) / total for weight in weights]
    period = min(math.lcm(*(part.denominator for part in parts)), _MAX_PERIOD)
    return [max(count, part > 0) for count, part in zip(shares(parts, period), parts, strict=True)]


class Period(NamedTuple):
    """How often each source is drawn in one period, and over how many lanes."""

    offsets: Ints  # The cumulative numbers of draws.
    lanes: int

    @classmethod
    def of(cls, weights: Sequence[int], are_rows: bool, lanes: int) -> "Period":
        """Returns the period for positive weights.

        If the weights are numbers of rows, the lanes share a period with exactly those draws.
        Otherwise each lane has a period of its own, so that it keeps to one lane of each source.
        """
        lanes = max(lanes, 1)
        if are_rows and lanes > 1:
            return cls(offsets_of(weights), lanes)
        divisor = math.gcd(*weights)
        return cls(offsets_of([weight // divisor * lanes for weight in weights]), lanes)

    @property
    def slots(self) -> int:
        return int(self.offsets[-1])

    def draws(self, slots: Ints, first_period: int, key: int) -> tuple[Ints, Ints]:
        """Returns each slot's source and draw. Slots and draws count from `first_period`."""
        return _native.blend_draws(slots, self.offsets, self.lanes, first_period % (1 << 64), key)

    def draws_by_lane(self, slots: int, key: int) -> Ints:
        """Counts the draws in the first `slots` slots, by source and by the source's lane."""
        periods, rest = divmod(slots, self.slots)
        counts = _native.blend_counts(rest, self.offsets, self.lanes, periods % (1 << 64), key)
        lanes, result = np.arange(self.lanes), []
        for source, by_blend_lane in enumerate(counts.reshape(self.lanes, -1).T):
            first, stop = self.offsets[source : source + 2].tolist()
            turns, extra = divmod(periods * (stop - first), self.lanes)
            rest_draws = np.roll(by_blend_lane, (extra - first) % self.lanes)
            result.append(turns + (lanes < extra) + rest_draws)
        return np.array(result)


class Phase(NamedTuple):
    """A run of slots with fixed weights."""

    members: tuple[int, ...]  # The blend's children that are drawn, in the order of their names.
    weights: tuple[int, ...]
    are_rows: bool  # See `Period.of`.
    length: int


class Schedule:
    """The draws of some phases, for one seed and number of lanes.

    `sources` gives the source of each member. Members with the same source share its draws.
    A choice is a place in `members`, which lists those of every phase.
    """

    def __init__(
        self, phases: Sequence[Phase], sources: Sequence[int], lanes: int, seed: int | None
    ) -> None:
        self._phases, self._sources, self._lanes = phases, sources, max(lanes, 1)
        self._starts = list(accumulate((phase.length for phase in phases), initial=0))
        self._periods = [Period.of(phase.weights, phase.are_rows, lanes) for phase in phases]
        self._keys = [key_of("blend", str(seed), start) for start in self._starts]
        self.members = [member for phase in phases for member in phase.members]
        self._first_choices = offsets_of([len(phase.members) for phase in phases])
        self._choice_sources = np.array([sources[member] for member in self.members])
        self._is_weighted = np.zeros(max(sources) + 1, bool)
        for phase in (phase for phase in phases if not phase.are_rows):
            self._is_weighted[[sources[member] for member in phase.members]] = True

    def firsts(self, epoch: int) -> list[int]:
        """Returns for each choice what to add to the numbers that `draws` gives for an epoch."""
        if len(self._phases) > 1:
            return [0] * len(self.members)
        periods = epoch * self._starts[-1] // self._periods[0].slots
        return [periods * draws for draws in np.diff(self._periods[0].offsets).tolist()]

    def draws(self, slots: Ints, epoch: int) -> tuple[Ints, Ints]:
        """Returns each slot's choice and draw. Slots past the epoch belong to the next ones."""
        if len(self._phases) == 1:
            period = self._periods[0]
            periods, first_slot = divmod(epoch * self._starts[-1], period.slots)
            return period.draws(slots + first_slot, periods, self._keys[0])
        epochs, slots = np.divmod(slots, self._starts[-1])
        choices, draws = np.empty((2, len(slots)), np.int64)
        for number, at in groups(np.searchsorted(self._starts, slots, "right") - 1):
            phase_slots = slots[at] - self._starts[number]
            own, numbers = self._periods[number].draws(phase_slots, 0, self._keys[number])
            choices[at] = own = own + self._first_choices[number]
            sources = self._choice_sources[own]
            draws[at] = self._continue(sources, number, numbers, epochs[at] + epoch)
        return choices, draws

    def _continue(self, sources: Ints, number: int, draws: Ints, epochs: Ints) -> Ints:
        """Converts draws within a phase to their sources' draws since the first epoch began."""
        earlier, totals = self._turns_before, self._draws_before
        turns, lanes = np.divmod(draws, self._lanes)
        lanes = (lanes + self._first_lane(number, totals[number, sources])) % self._lanes
        draws = (turns + earlier[number, sources, lanes]) * self._lanes + lanes
        by_lane = earlier[-1, sources, lanes] * self._lanes
        return draws + epochs * np.where(self._is_weighted[sources], by_lane, totals[-1, sources])

    def drawn(self, epoch: int, position: int) -> list[int]:
        """Counts each source's draws before a position, from the start of the first epoch."""
        if len(self._phases) == 1:
            return self._turns(0, epoch * self._starts[-1] + position).sum(axis=1).tolist()
        number = int(np.searchsorted(self._starts[:-1], position, "right")) - 1
        turns = self._turns(number, position - self._starts[number]) + self._turns_before[number]
        return (turns + epoch * self._turns_before[-1]).sum(axis=1).tolist()

    def _first_lane(self, number: int, earlier_draws: Any) -> Any:
        """Returns the lane at which a source begins a phase, given its draws in the earlier ones.

        A phase of exact rows begins after the source's last draw, so that a pass has each row once.
        Any other begins at the lane of its first slot, which keeps each lane on the same rank.
        """
        first = earlier_draws if self._phases[number].are_rows else self._starts[number]
        return first % self._lanes

    def _turns(self, number: int, slots: int) -> Ints:
        """Counts the draws in the first slots of a phase, by source and lane from its first."""
        turns = np.zeros((max(self._sources) + 1, self._lanes), np.int64)
        by_lane = self._periods[number].draws_by_lane(slots, self._keys[number])
        sources = [self._sources[member] for member in self._phases[number].members]
        turns[sources] = by_lane
        return turns

    @cached_property
    def _turns_before(self) -> Ints:
        """Counts an epoch's draws before each phase and before its end, by source and lane."""
        totals = np.zeros((len(self._phases) + 1, max(self._sources) + 1, self._lanes), np.int64)
        for number, phase in enumerate(self._phases):
            for source, turns in enumerate(self._turns(number, phase.length)):
                earlier = totals[number, source]
                first_lane = self._first_lane(number, int(earlier.sum()))
                totals[number + 1, source] = earlier + np.roll(turns, first_lane)
        return totals

    @cached_property
    def _draws_before(self) -> Ints:
        return self._turns_before.sum(axis=2)
