//! Chooses the source for each slot of a blend. Saved loader states depend on these exact results.
//!
//! The slots form periods. A period's draws are numbered consecutively, source by source, and
//! assigned to the lanes round-robin. A lane of the blend therefore reads one lane of each source.
//!
//! Each lane then interleaves its own draws. It splits the list of sources in half recursively and
//! spreads the draws of one half evenly, but at random, among those of the other. The draws of any
//! one source stay in order.
//!
//! If all lanes have the same numbers of draws, neighbouring lanes start the same interleaving at
//! consecutive steps. Each turn through the lanes then has the sources in their proportions too.

use crate::order::mix;

/// Counts how many of the first `steps` draws are rare ones, if `rare` out of `total` are.
///
/// The steps form a circle that is cut into `rare` equal arcs, each with one rare draw at a random
/// step. The count starts at a random point of the circle, so every step has the same chance.
fn rare_before<const N: usize>(steps: [u64; N], rare: u64, total: u64, key: u64) -> [u64; N] {
    if rare == 0 {
        return [0; N];
    }
    let scale = |value: u64, by: u64, over: u64| match value.checked_mul(by) {
        Some(product) => product / over,
        None => (u128::from(value) * u128::from(by) / u128::from(over)) as u64,
    };
    let below = |limit: u64, random: u64| ((u128::from(random) * u128::from(limit)) >> 64) as u64;
    let from_origin = |step: u64| {
        let (laps, step) = if step < total {
            (0, step)
        } else {
            (1, step - total)
        };
        let mut arc = scale(step, rare, total);
        let (mut start, mut stop) = (scale(arc, total, rare), scale(arc + 1, total, rare));
        if stop <= step {
            (arc, start, stop) = (arc + 1, stop, scale(arc + 2, total, rare));
        }
        laps * rare + arc + u64::from(start + below(stop - start, mix(key, arc)) < step)
    };
    let first = below(total, key);
    let skipped = from_origin(first);
    steps.map(|step| from_origin(first + step) - skipped)
}

/// One lane in one period.
struct Lane<'a> {
    offsets: &'a [u64],
    lanes: u64,
    number: u64,
    /// The step of its interleaving at which the lane starts.
    first_step: u64,
    key: u64,
}

impl Lane<'_> {
    /// Counts this lane's draws from the sources before `source`.
    fn count_before(&self, source: usize) -> u64 {
        (self.offsets[source] + self.lanes - 1 - self.number) / self.lanes
    }

    /// Counts the draws from `low..middle` among the first `steps` draws from `low..high`.
    fn left_before<const N: usize>(&self, bounds: [usize; 3], steps: [u64; N]) -> [u64; N] {
        let [low, middle, high] = bounds.map(|source| self.count_before(source));
        let key = mix(self.key, bounds[1] as u64);
        if middle - low <= high - middle {
            return rare_before(steps, middle - low, high - low, key);
        }
        let right = rare_before(steps, high - middle, high - low, key);
        std::array::from_fn(|index| steps[index] - right[index])
    }

    /// Returns the source of this turn, and the number of the draw among that source's draws.
    fn draw(&self, turn: u64) -> (usize, u64) {
        let (mut low, mut high) = (0, self.offsets.len() - 1);
        let (mut step, mut skipped) = (self.first_step + turn, self.first_step);
        let wraps = step >= self.count_before(high);
        step -= if wraps { self.count_before(high) } else { 0 };
        while high - low > 1 {
            let middle = (low + high) / 2;
            let [before, after, left_skipped] =
                self.left_before([low, middle, high], [step, step + 1, skipped]);
            if after > before {
                (high, step, skipped) = (middle, before, left_skipped);
            } else {
                (low, step, skipped) = (middle, step - before, skipped - left_skipped);
            }
        }
        let first = self.count_before(if wraps { high } else { low });
        let draw = (first + step - skipped) * self.lanes + self.number;
        (low, draw - self.offsets[low])
    }

    /// Counts each source's draws in the first `steps` steps of the interleaving.
    fn counts(&self, steps: u64) -> Vec<u64> {
        let mut counts = Vec::new();
        self.append_counts(0, self.offsets.len() - 1, steps, &mut counts);
        counts
    }

    /// Appends how many of the first `steps` draws from `low..high` each of those sources has.
    fn append_counts(&self, low: usize, high: usize, steps: u64, out: &mut Vec<u64>) {
        if high - low == 1 {
            return out.push(steps);
        }
        let middle = (low + high) / 2;
        let [left] = self.left_before([low, middle, high], [steps]);
        self.append_counts(low, middle, left, out);
        self.append_counts(middle, high, steps - left, out);
    }
}

/// The periods of a blend.
pub struct Blend<'a> {
    offsets: &'a [u64],
    lanes: u64,
    /// How many neighbouring lanes share an interleaving.
    sharing: u64,
    key: u64,
}

impl<'a> Blend<'a> {
    /// Source `i` has `offsets[i + 1] - offsets[i]` draws in a period. The offsets must be sorted,
    /// start at 0 and end above 0, and all numbers must be under 2^63.
    pub fn new(offsets: &'a [u64], lanes: u64, key: u64) -> Self {
        let is_even = offsets.iter().all(|offset| offset % lanes == 0);
        let steps = offsets[offsets.len() - 1] / lanes;
        Blend {
            offsets,
            lanes,
            sharing: if is_even { steps } else { 1 },
            key,
        }
    }

    fn lane(&self, number: u64, period: u64) -> Lane<'a> {
        Lane {
            offsets: self.offsets,
            lanes: self.lanes,
            number,
            first_step: number % self.sharing,
            key: mix(mix(self.key, number / self.sharing), period),
        }
    }

    /// Returns the source of a slot and its number among that source's draws. Both the slot and
    /// the draw are counted from the start of period `first_period`.
    pub fn draw(&self, slot: u64, first_period: u64) -> (usize, u64) {
        let total = self.offsets[self.offsets.len() - 1];
        let (periods, slot) = (slot / total, slot % total);
        let lane = self.lane(slot % self.lanes, first_period.wrapping_add(periods));
        let (source, draw) = lane.draw(slot / self.lanes);
        let per_period = self.offsets[source + 1] - self.offsets[source];
        (source, periods * per_period + draw)
    }

    /// Counts the draws in the first `slots` slots of a period, by lane and then by source.
    pub fn counts(&self, slots: u64, period: u64) -> Vec<u64> {
        let mut counts = Vec::new();
        for number in 0..self.lanes {
            let lane = self.lane(number, period);
            let stop = lane.first_step + (slots + self.lanes - 1 - number) / self.lanes;
            let end = stop.min(lane.count_before(self.offsets.len() - 1));
            let [skipped, to_end, wrapped] =
                [lane.first_step, end, stop - end].map(|steps| lane.counts(steps));
            counts.extend((0..skipped.len()).map(|i| to_end[i] - skipped[i] + wrapped[i]));
        }
        counts
    }
}
