//! Decodes blocks whose first bits are all known, and only as far as their coefficients are wanted.
//!
//! Such blocks do not depend on each other. So each pass over a list of them takes a few symbols
//! from every one and drops those that are done, with no branch on how long a block is.

use std::ops::Range;

use bytemuck::Zeroable;

use super::canvas::Canvas;
use super::cursor::Cursor;
use super::idct::BLOCK;
use super::scan::Bits;
use super::states::{REACH, STATES, Tally};
use super::values::{STEPS, Values, reach};
use crate::Simd;

/// The blocks that are decoded together. They should stay in the nearest cache.
const HELD: usize = 96;

/// A block of which more is wanted.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Open {
    position: u32,
    state: u16,
    /// Where its coefficients start.
    at: u16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Picker {
    /// Zero between calls.
    coefficients: [i16; REACH],
    open: [Open; 256],
}

impl Picker {
    /// Draws the part of the canvas that lies in the cursor's interval.
    pub fn draw(&mut self, simd: Simd, cursor: &mut Cursor, canvas: &mut Canvas) {
        let (Range { start, end }, across) = (cursor.mcus.clone(), canvas.across);
        for row in canvas.rows.start.max(start / across)..canvas.rows.end.min(end.div_ceil(across))
        {
            let first = start.max(row * across + canvas.columns.start);
            let end = end.min(row * across + canvas.columns.end);
            if first < end {
                cursor.skip_to(simd, first);
                self.draw_until(simd, cursor, end, canvas);
            }
        }
    }

    fn draw_until(&mut self, simd: Simd, cursor: &mut Cursor, end: usize, canvas: &mut Canvas) {
        let most = HELD / cursor.pairs.len();
        while cursor.mcus.start < end {
            let (first, left) = (cursor.mcus.start, end - cursor.mcus.start);
            // Equal pieces, since a short list leaves the processor little to overlap.
            let starts = cursor.take(left.div_ceil(left.div_ceil(most)));
            let count = simd.run(
                #[inline(always)]
                || self.begin(cursor, starts),
            );
            simd.run(
                #[inline(always)]
                || self.finish(cursor.values, cursor.bits, count),
            );
            let blocks = &mut self.coefficients.as_chunks_mut().0[..starts.len()];
            simd.run(
                #[inline(always)]
                || canvas.draw(simd, first, &mut cursor.predictors, blocks),
            );
        }
    }

    /// Reads the DC differences of the blocks at `starts`, and says how many blocks are left open.
    #[inline(always)]
    fn begin(&mut self, cursor: &Cursor, starts: &[u32]) -> u8 {
        let (values, bits, pairs) = (cursor.values, cursor.bits, cursor.pairs);
        let mut count = 0u8;
        for (block, &pair) in pairs.iter().enumerate() {
            let state = (block * STATES + 1) as u16;
            let wants_more = values.states[usize::from(state)].open();
            for index in (block..starts.len()).step_by(pairs.len()) {
                let (start, at) = (starts[index], (index * BLOCK) as u16);
                let (difference, used) = values.difference(pair, bits.peek(start as usize));
                self.coefficients[usize::from(at)] = difference;
                self.open[usize::from(count)] = Open {
                    position: start + used,
                    state,
                    at,
                };
                count += u8::from(wants_more);
            }
        }
        count
    }

    #[inline(always)]
    fn finish(&mut self, values: &Values, bits: Bits, mut count: u8) {
        while count > 0 {
            for index in 0..usize::from(std::mem::take(&mut count)) {
                self.read_on(values, bits, self.open[index], &mut count);
            }
        }
    }

    /// Takes a few symbols from a block. If it stays open, it follows the `count` that are listed.
    #[inline(always)]
    fn read_on(&mut self, values: &Values, bits: Bits, open: Open, count: &mut u8) {
        let state = &values.states[usize::from(open.state)];
        let block = reach(&mut self.coefficients, open.at.into());
        let (mut window, mut tally) = (bits.peek(open.position as usize), Tally::at(0));
        each!(step in STEPS, values.step(step, state, &mut window, &mut tally, block));
        self.open[usize::from(*count)] = Open {
            position: open.position + tally.bits() as u32,
            state: tally.state() as u16,
            at: open.at,
        };
        *count += u8::from(values.states[tally.state()].open());
    }
}
