"""The order of a blend.

A blend is an endless sequence of slots, each of which is a draw from one source. The sequence is
made of periods, in each of which every source has an exact number of draws. Draw q of a source is
turn `q // lanes` of its lane `q % lanes`. In a sequence of phases, each lane of a source goes on
from the turn at which the earlier phases left it.

Saved states depend on these exact results, so they must not change.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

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


class Draws(NamedTuple):
    """The draws that some slots take from one member."""

    member: int
    indices: Ints  # Which of the given slots they are.
    first: int  # Add this to `numbers`. It can exceed 64 bits in a late epoch.
    numbers: Ints


class Schedule:
    """The draws of some phases, for one seed and number of lanes.

    `sources` gives the source of each member. Members with the same source share its draws.
    """

    def __init__(
        self, phases: Sequence[Phase], sources: Sequence[int], lanes: int, seed: int | None
    ) -> None:
        self._phases, self._sources, self._lanes = phases, sources, max(lanes, 1)
        self._starts = list(accumulate((phase.length for phase in phases), initial=0))
        self._periods = [Period.of(phase.weights, phase.are_rows, lanes) for phase in phases]
        self._keys = [key_of("blend", str(seed), start) for start in self._starts]
        self._weighted_sources = {
            sources[member] for phase in phases if not phase.are_rows for member in phase.members
        }

    def draws(self, slots: Ints, epoch: int) -> Iterator[Draws]:
        """Groups slots of an epoch by member. Slots past its end belong to the following epochs."""
        if len(self._phases) == 1:
            period = self._periods[0]
            periods, first_slot = divmod(epoch * self._starts[-1], period.slots)
            choices, numbers = period.draws(slots + first_slot, periods, self._keys[0])
            for choice, indices in groups(choices):
                first = periods * int(period.offsets[choice + 1] - period.offsets[choice])
                yield Draws(self._phases[0].members[choice], indices, first, numbers[indices])
            return
        epochs, slots = np.divmod(slots, self._starts[-1])
        for number, in_phase in groups(np.searchsorted(self._starts, slots, "right") - 1):
            phase_slots = slots[in_phase] - self._starts[number]
            choices, numbers = self._periods[number].draws(phase_slots, 0, self._keys[number])
            for choice, chosen in groups(choices):
                member, indices = self._phases[number].members[choice], in_phase[chosen]
                source, own_epochs = self._sources[member], epochs[indices] + epoch
                yield Draws(
                    member, indices, 0, self._continue(source, number, numbers[chosen], own_epochs)
                )

    def _continue(self, source: int, number: int, draws: Ints, epochs: Ints) -> Ints:
        """Converts a source's draws within a phase to its draws since the first epoch began."""
        earlier = self._turns_before[:, source]
        turns, lanes = np.divmod(draws, self._lanes)
        lanes = (lanes + self._first_lane(number, earlier[number])) % self._lanes
        draws = (turns + earlier[number, lanes]) * self._lanes + lanes
        if source in self._weighted_sources:
            return draws + epochs * earlier[-1, lanes] * self._lanes
        return draws + epochs * int(earlier[-1].sum())

    def drawn(self, epoch: int, position: int) -> list[int]:
        """Counts each source's draws before a position, from the start of the first epoch."""
        if len(self._phases) == 1:
            return self._turns(0, epoch * self._starts[-1] + position).sum(axis=1).tolist()
        number = int(np.searchsorted(self._starts[:-1], position, "right")) - 1
        turns = self._turns(number, position - self._starts[number]) + self._turns_before[number]
        return (turns + epoch * self._turns_before[-1]).sum(axis=1).tolist()

    def _first_lane(self, number: int, earlier_turns: Ints) -> int:
        """Returns the lane at which a source begins a phase, given its turns in the earlier ones.

        A phase of exact rows begins after the source's last draw, so that a pass has each row once.
        Any other begins at the lane of its first slot, which keeps each lane on the same rank.
        """
        first = int(earlier_turns.sum()) if self._phases[number].are_rows else self._starts[number]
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
                first_lane = self._first_lane(number, earlier)
                totals[number + 1, source] = earlier + np.roll(turns, first_lane)
        return totals
