//! The order of a blend in release 0.1.0, in which the states that it saved go on.
//!
//! The draws of all sources are numbered consecutively, source by source, and assigned to the lanes
//! round-robin. A lane of the blend therefore always reads the same lane of a source.
//!
//! Each lane then interleaves its own draws. It splits the list of sources in half recursively and
//! spreads the draws of one half evenly among those of the other. This fixes how many draws each
//! source has in every window of `WINDOW` steps. Within a window the sources are shuffled, but the
//! draws of any one source stay in order.

use crate::order::mix;

/// The number of consecutive steps of a lane that are shuffled together.
const WINDOW: u64 = 64;

/// A source number, and the index of the draw among that source's draws.
pub type Draw = (usize, u64);

/// Lane `number` out of `lanes`. See [`draws`] for `offsets`.
struct Lane<'a> {
    offsets: &'a [u64],
    lanes: u64,
    number: u64,
    key: u64,
}

impl Lane<'_> {
    /// Counts this lane's draws from the sources before `source`.
    fn count_before(&self, source: usize) -> u64 {
        (self.offsets[source] + self.lanes - 1 - self.number) / self.lanes
    }

    /// Appends the draws for steps `start..stop` of the interleaving of sources `low..high`,
    /// grouped by source.
    fn append_draws(
        &self,
        (low, high): (usize, usize),
        (start, stop): (u64, u64),
        out: &mut Vec<Draw>,
    ) {
        if start == stop {
            return;
        }
        let first = self.count_before(low);
        if high - low == 1 {
            let global_draw = |step| (first + step) * self.lanes + self.number;
            return out
                .extend((start..stop).map(|step| (low, global_draw(step) - self.offsets[low])));
        }
        let middle = (low + high) / 2;
        let (left_count, total) = (
            self.count_before(middle) - first,
            self.count_before(high) - first,
        );
        let phase = u128::from(mix(self.key, middle as u64) % total);
        let [from, to] = [start, stop].map(|step| {
            ((u128::from(step) * u128::from(left_count) + phase) / u128::from(total)) as u64
        });
        self.append_draws((low, middle), (from, to), out);
        self.append_draws((middle, high), (start - from, stop - to), out);
    }

    /// Returns the draws of window `number` in their final order.
    fn window(&self, number: u64) -> Vec<Draw> {
        let sources = self.offsets.len() - 1;
        let start = number * WINDOW;
        let stop = self.count_before(sources).min(start + WINDOW);
        let mut sorted = Vec::with_capacity(WINDOW as usize);
        self.append_draws((0, sources), (start, stop), &mut sorted);
        // Label each draw with the position of its source's first draw. Shuffling the labels
        // instead of the draws keeps each source's draws in order.
        let mut labels: Vec<usize> = (0..sorted.len()).collect();
        for position in 1..sorted.len() {
            if sorted[position].0 == sorted[position - 1].0 {
                labels[position] = labels[position - 1];
            }
        }
        let key = mix(mix(self.key, 0), number);
        for position in 1..labels.len() {
            let other = ((mix(key, position as u64) >> 32) * (position as u64 + 1)) >> 32;
            labels.swap(position, other as usize);
        }
        let mut taken = [0; WINDOW as usize];
        let next = |label: usize| {
            taken[label] += 1;
            sorted[label + taken[label] - 1]
        };
        labels.into_iter().map(next).collect()
    }
}

/// Returns the draw for each slot.
///
/// Source `i` has `offsets[i + 1] - offsets[i]` draws. The offsets must be sorted and start at 0,
/// and every slot must be less than the last offset.
pub fn draws(slots: &[u64], offsets: &[u64], lanes: u64, key: u64) -> Vec<Draw> {
    let windows = slots
        .iter()
        .map(|slot| (slot % lanes, slot / lanes / WINDOW));
    let mut requests: Vec<_> = windows.zip(0..).collect();
    requests.sort_unstable();
    let mut result = vec![(0, 0); slots.len()];
    for group in requests.chunk_by(|one, other| one.0 == other.0) {
        let (number, window) = group[0].0;
        let lane = Lane {
            offsets,
            lanes,
            number,
            key: mix(key, number),
        };
        let window = lane.window(window);
        for &(_, index) in group {
            result[index] = window[(slots[index] / lanes % WINDOW) as usize];
        }
    }
    result
}
