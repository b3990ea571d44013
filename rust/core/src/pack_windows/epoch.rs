//! Where each position of a shuffled epoch of packs lies. `stoker.order.pack_windows` describes the
//! orders. Saved loader states depend on these exact results.

use std::ops::{Deref, Range};

use crate::order::{mix, permute_signed};

/// Groups of `size` neighbouring lanes. `places` has the place of each lane.
pub struct Groups<A> {
    pub size: i64,
    pub places: A,
}

impl<A: Deref<Target = [i64]>> Groups<A> {
    /// Returns a position's turn through the lanes, and the place of its lane.
    fn locate(&self, position: i64) -> (i64, i64) {
        let lanes = self.places.len() as i64;
        (position / lanes, self.places[(position % lanes) as usize])
    }

    /// Returns the window of a best-fit pack, and the pack's number in it. A window has `span` packs.
    pub fn fitted_pack(&self, position: i64, span: i64) -> (i64, i64) {
        let (turn, place) = self.locate(position);
        let index = turn * self.size + place % self.size;
        let groups = self.places.len() as i64 / self.size;
        (index / span * groups + place / self.size, index % span)
    }
}

/// Which pack of the concatenated windows is at each position.
pub enum Concatenated<A> {
    /// The packs that start in each window are permuted. `first_packs` counts those before each.
    Samples { first_packs: A, key: u64 },
    /// Each group of lanes has a range of the packs, which is permuted in runs of `span`.
    Lanes {
        groups: Groups<A>,
        /// The number of packs before each group.
        first_packs: A,
        /// The number of turns that every lane has.
        full_turns: i64,
        /// For each place, the earlier places of its group whose lanes have one more turn.
        long_before: A,
        span: i64,
        key: u64,
    },
}

impl<A: Deref<Target = [i64]>> Concatenated<A> {
    /// Returns `None` if the epoch has no such position.
    pub fn pack(&self, position: i64) -> Option<i64> {
        match self {
            Self::Samples { first_packs, key } => {
                let window = part_of(first_packs, position)?;
                let (first, stop) = (first_packs[window], *first_packs.get(window + 1)?);
                let key = mix(*key, window as u64);
                Some(first + permute_signed(position - first, stop - first, key)?)
            }
            Self::Lanes {
                groups,
                first_packs,
                full_turns,
                long_before,
                span,
                key,
            } => {
                let (turn, place) = groups.locate(position);
                let group = (place / groups.size) as usize;
                let member = match turn < *full_turns {
                    true => place % groups.size,
                    false => long_before[place as usize],
                };
                let (first, stop) = (first_packs[group], first_packs[group + 1]);
                let index = turn * groups.size + member;
                let run = index - index % span;
                let (size, key) = (stop - first - run, mix(*key, (first + run) as u64));
                let index = run + permute_signed(index - run, size.min(*span), key)?;
                Some(match group & 1 {
                    0 => first + index,
                    _ => stop - 1 - index,
                })
            }
        }
    }
}

/// Returns the last part that starts at or before `value`.
pub fn part_of(starts: &[i64], value: i64) -> Option<usize> {
    let after = starts.partition_point(|&start| start <= value);
    after.checked_sub(1)
}

/// Returns the parts that `start..stop` touches. `offsets` has the start of each, and then the end.
pub fn parts_in(offsets: &[i64], start: i64, stop: i64) -> Range<usize> {
    let (first, count) = (part_of(offsets, start), offsets.len().saturating_sub(1));
    first.unwrap_or(0)..offsets.partition_point(|&offset| offset < stop).min(count)
}
