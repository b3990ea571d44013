//! Moves through data that has been walked, and keeps count of the DC values on the way.

use std::ops::Range;

use super::blocks::Point;
use super::huffman::Codes;
use super::scan::{Bits, Scan};
use super::values::Values;
use super::walk::Walker;
use super::{Header, Refusal};
use crate::Simd;

/// A picture's data, with what is needed to read it.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub header: &'a Header<'a>,
    pub scan: &'a Scan,
    pub codes: &'a Codes,
    pub values: &'a Values,
}

impl Stream<'_> {
    /// Walks the restart intervals from `first` on, and gives `visit` a cursor at each one's start.
    pub fn walk(
        self,
        simd: Simd,
        walker: &mut Walker,
        first: usize,
        mut visit: impl FnMut(&mut Cursor),
    ) -> Result<(), Refusal> {
        let ((across, down), interval) = (self.header.grid(), self.header.interval);
        let (components, bits) = (self.header.blocks().collect::<Vec<_>>(), self.scan.bits());
        walker.prepare(simd, self.codes);
        for index in first..(across * down).div_ceil(interval) {
            let mcus = index * interval..(across * down).min((index + 1) * interval);
            let blocks = mcus.len() * components.len();
            visit(&mut Cursor {
                values: self.values,
                bits,
                pairs: &self.codes.of_block,
                components: &components,
                mcus,
                predictors: [0; 3],
                starts: walker.walk(simd, bits, self.scan.interval(index), blocks)?,
            });
        }
        Ok(())
    }

    /// Walks the restart intervals from `first` on, and returns the points of `mcus`, which rise.
    pub fn locate(
        self,
        simd: Simd,
        walker: &mut Walker,
        first: usize,
        mcus: &[usize],
    ) -> Result<Vec<Point>, Refusal> {
        let mut points = Vec::with_capacity(mcus.len());
        self.walk(simd, walker, first, |cursor| {
            while let Some(&mcu) = mcus.get(points.len())
                && mcu < cursor.mcus.end
            {
                cursor.skip_to(simd, mcu);
                points.push(Point {
                    position: cursor.starts[0] as usize,
                    predictors: cursor.predictors,
                });
            }
        })?;
        Ok(points)
    }
}

/// A place between two MCUs of a restart interval.
pub struct Cursor<'a> {
    pub values: &'a Values,
    pub bits: Bits<'a>,
    /// The pair of codes and the component of each block of an MCU.
    pub pairs: &'a [usize],
    components: &'a [usize],
    /// What is left of the interval, and where each of its blocks starts.
    pub mcus: Range<usize>,
    starts: &'a [u32],
    pub predictors: [i16; 3],
}

impl<'a> Cursor<'a> {
    /// Moves on to `mcu`, reading only the DC differences.
    pub fn skip_to(&mut self, simd: Simd, mcu: usize) {
        let (passed, values, bits) = (self.take(mcu - self.mcus.start), self.values, self.bits);
        simd.run(
            #[inline(always)]
            || {
                for (block, &pair) in self.pairs.iter().enumerate() {
                    let mut sum = self.predictors[self.components[block]];
                    for starts in passed.chunks_exact(self.pairs.len()) {
                        let window = bits.peek(starts[block] as usize);
                        sum = sum.wrapping_add(values.difference(pair, window).0);
                    }
                    self.predictors[self.components[block]] = sum;
                }
            },
        )
    }

    /// Moves past some MCUs and says where their blocks start. The caller updates the predictors.
    pub fn take(&mut self, mcus: usize) -> &'a [u32] {
        let (taken, rest) = self.starts.split_at(mcus * self.pairs.len());
        (self.mcus.start, self.starts) = (self.mcus.start + mcus, rest);
        taken
    }
}
