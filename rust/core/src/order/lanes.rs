//! The block shuffle that `stoker.order.lanes` describes. Saved states depend on these exact results.

use std::ops::Deref;

use super::{mix, permute_signed};

/// One epoch of a block shuffle.
pub struct Lanes<A> {
    /// The first row of each block.
    pub block_starts: A,
    /// The block numbers in shuffled order.
    pub order: A,
    /// Where each of those starts in the shuffled sequence, followed by the number of rows.
    pub starts: A,
    /// The place of each lane in that sequence.
    pub places: A,
    /// For each place, the number of earlier lanes that have one more row than the others.
    pub long_before: A,
    /// If it is not 0, rows are shuffled only within windows of this many.
    pub window: i64,
    pub key: u64,
}

impl<A: Deref<Target = [i64]>> Lanes<A> {
    /// Returns the row at a position, or `None` if the epoch has no such position.
    pub fn row(&self, position: i64) -> Option<i64> {
        let (rows, lanes) = (*self.starts.last()?, self.places.len() as i64);
        (0..rows).contains(&position).then_some(())?;
        let (turn, lane) = (position / lanes, position % lanes);
        let place = self.places[lane as usize];
        let lane_start = place * (rows / lanes) + self.long_before[place as usize];
        let lane_stop = lane_start + rows / lanes + i64::from(lane < rows % lanes);
        // Every other lane runs backwards, so two lanes use a block that they share at the same time.
        let backwards = place & 1 == 1;
        let index = match backwards {
            true => lane_stop - 1 - turn,
            false => lane_start + turn,
        };
        let block = self.starts.partition_point(|&start| start <= index) - 1;
        // Rows are permuted within the part of their block that lies in their lane.
        let start = self.starts[block].max(lane_start);
        let stop = self.starts[block + 1].min(lane_stop);
        let offset = match backwards {
            true => stop - 1 - index,
            false => index - start,
        };
        let offset = self.shuffled(offset, stop - start, mix(self.key, start as u64))?;
        Some(self.block_starts[self.order[block] as usize] + start + offset - self.starts[block])
    }

    fn shuffled(&self, offset: i64, size: i64, key: u64) -> Option<i64> {
        if self.window == 0 {
            return permute_signed(offset, size, key);
        }
        let first = offset - offset % self.window;
        let window = (size - first).min(self.window);
        let offset = first + permute_signed(offset - first, window, mix(key, first as u64))?;
        Some((offset + (key >> 2) as i64) % size)
    }
}
