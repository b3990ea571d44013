//! Which source fills each slot of a blend. Saved loader states depend on every bit computed here.
//!
//! Lay the sources' shares end to end and deal them out to the lanes like cards. Each lane then
//! mixes its own cards: halving the list of sources again and again, it spreads one half evenly
//! among the other, which gives every window of turns its quotas. The sources are shuffled within
//! the window, and each source's cards stay in order. A lane of the blend thus always reads the
//! same lane of a source.

use crate::order::mix;

const WINDOW: u64 = 64;

/// A source, and how many of its draws come before this one.
pub type Draw = (usize, u64);

struct Lane<'a> {
    offsets: &'a [u64],
    lanes: u64,
    number: u64,
    key: u64,
}

impl Lane<'_> {
    /// This lane's cards that belong to the sources before `source`.
    fn before(&self, source: usize) -> u64 {
        (self.offsets[source] + self.lanes - 1 - self.number) / self.lanes
    }

    /// Adds the draws of turns `start..stop` of the mixture of sources `low..high`, by source.
    fn quotas(&self, (low, high): (usize, usize), (start, stop): (u64, u64), out: &mut Vec<Draw>) {
        if start == stop {
            return;
        }
        let first = self.before(low);
        if high - low == 1 {
            let card = |turn| (first + turn) * self.lanes + self.number;
            return out.extend((start..stop).map(|turn| (low, card(turn) - self.offsets[low])));
        }
        let middle = (low + high) / 2;
        let (left, total) = (self.before(middle) - first, self.before(high) - first);
        let phase = u128::from(mix(self.key, middle as u64) % total);
        let [from, to] = [start, stop]
            .map(|turn| ((u128::from(turn) * u128::from(left) + phase) / u128::from(total)) as u64);
        self.quotas((low, middle), (from, to), out);
        self.quotas((middle, high), (start - from, stop - to), out);
    }

    fn window(&self, number: u64) -> Vec<Draw> {
        let sources = self.offsets.len() - 1;
        let start = number * WINDOW;
        let stop = self.before(sources).min(start + WINDOW);
        let mut sorted = Vec::with_capacity(WINDOW as usize);
        self.quotas((0, sources), (start, stop), &mut sorted);
        // Each draw is labelled with the place of its source's first, and the labels are shuffled.
        let mut labels: Vec<usize> = (0..sorted.len()).collect();
        for place in 1..sorted.len() {
            if sorted[place].0 == sorted[place - 1].0 {
                labels[place] = labels[place - 1];
            }
        }
        let key = mix(mix(self.key, 0), number);
        for place in 1..labels.len() {
            let other = ((mix(key, place as u64) >> 32) * (place as u64 + 1)) >> 32;
            labels.swap(place, other as usize);
        }
        let mut taken = [0; WINDOW as usize];
        let next = |label: usize| {
            taken[label] += 1;
            sorted[label + taken[label] - 1]
        };
        labels.into_iter().map(next).collect()
    }
}

/// The draw in each slot. Source `i` has `offsets[i + 1] - offsets[i]` draws; offsets rise from 0,
/// and every slot is below the last of them.
pub fn draws(slots: &[u64], offsets: &[u64], lanes: u64, key: u64) -> Vec<Draw> {
    let windows = slots
        .iter()
        .map(|slot| (slot % lanes, slot / lanes / WINDOW));
    let mut wanted: Vec<_> = windows.zip(0..).collect();
    wanted.sort_unstable();
    let mut found = vec![(0, 0); slots.len()];
    for together in wanted.chunk_by(|one, other| one.0 == other.0) {
        let (number, window) = together[0].0;
        let lane = Lane {
            offsets,
            lanes,
            number,
            key: mix(key, number),
        };
        let window = lane.window(window);
        for &(_, index) in together {
            found[index] = window[(slots[index] / lanes % WINDOW) as usize];
        }
    }
    found
}
