//! Steps through the MCUs of a scan whose block positions are known, tracking the DC predictors.

use std::ops::Range;

use super::huffman::HuffmanTables;
use super::locator::BlockLocator;
use super::runs::SeekPoint;
use super::scan::{BitStream, Scan};
use super::tables::DecodeTables;
use super::{DecodeError, Header};
use crate::Simd;

/// An image's entropy-coded data, with the tables needed to decode it.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub header: &'a Header<'a>,
    pub scan: &'a Scan,
    pub codes: &'a HuffmanTables,
    pub tables: &'a DecodeTables,
}

impl Stream<'_> {
    /// Locates the blocks of each restart interval from number `first_interval` on, and calls
    /// `visit` with a cursor at the start of the interval.
    pub fn for_each_interval(
        self,
        simd: Simd,
        locator: &mut BlockLocator,
        first_interval: usize,
        mut visit: impl FnMut(&mut Cursor),
    ) -> Result<(), DecodeError> {
        let ((across, down), interval) = (self.header.mcu_counts(), self.header.interval);
        let (components, bits) = (
            self.header.block_components().collect::<Vec<_>>(),
            self.scan.bits(),
        );
        locator.prepare(simd, self.codes);
        for index in first_interval..(across * down).div_ceil(interval) {
            let mcus = index * interval..(across * down).min((index + 1) * interval);
            let block_count = mcus.len() * components.len();
            visit(&mut Cursor {
                tables: self.tables,
                bits,
                pairs: &self.codes.pair_of_block,
                components: &components,
                mcus,
                predictors: [0; 3],
                starts: locator.locate(simd, bits, self.scan.interval(index), block_count)?,
            });
        }
        Ok(())
    }

    /// Returns the seek points of `mcus`, which must be sorted and lie in restart interval
    /// `first_interval` or later.
    pub fn seek_points(
        self,
        simd: Simd,
        locator: &mut BlockLocator,
        first_interval: usize,
        mcus: &[usize],
    ) -> Result<Vec<SeekPoint>, DecodeError> {
        let mut points = Vec::with_capacity(mcus.len());
        self.for_each_interval(simd, locator, first_interval, |cursor| {
            while let Some(&mcu) = mcus.get(points.len())
                && mcu < cursor.mcus.end
            {
                cursor.skip_to(simd, mcu);
                points.push(SeekPoint {
                    position: cursor.starts[0] as usize,
                    predictors: cursor.predictors,
                });
            }
        })?;
        Ok(points)
    }
}

/// A position between two MCUs of a restart interval.
pub struct Cursor<'a> {
    pub tables: &'a DecodeTables,
    pub bits: BitStream<'a>,
    /// For each block of an MCU, the index of its pair of Huffman tables and of its component.
    pub pairs: &'a [usize],
    components: &'a [usize],
    /// The remaining MCUs of the interval, and the bit position of each of their blocks.
    pub mcus: Range<usize>,
    starts: &'a [u32],
    pub predictors: [i16; 3],
}

impl<'a> Cursor<'a> {
    /// Advances to `mcu`, decoding only the DC differences.
    pub fn skip_to(&mut self, simd: Simd, mcu: usize) {
        let (skipped, tables, bits) = (self.take(mcu - self.mcus.start), self.tables, self.bits);
        simd.run(
            #[inline(always)]
            || {
                for (block, &pair) in self.pairs.iter().enumerate() {
                    let mut sum = self.predictors[self.components[block]];
                    for starts in skipped.chunks_exact(self.pairs.len()) {
                        let window = bits.peek(starts[block] as usize);
                        sum = sum.wrapping_add(tables.dc_difference(pair, window).0);
                    }
                    self.predictors[self.components[block]] = sum;
                }
            },
        )
    }

    /// Advances by `count` MCUs and returns the bit positions of their blocks. The caller must
    /// update the predictors.
    pub fn take(&mut self, count: usize) -> &'a [u32] {
        let (taken, rest) = self.starts.split_at(count * self.pairs.len());
        (self.mcus.start, self.starts) = (self.mcus.start + count, rest);
        taken
    }
}
