//! Decodes blocks for DCT scaling, reading only the coefficients that the smaller transform needs.
//!
//! The starting bit of every block is known, so the blocks are independent. Each pass over a list
//! of blocks decodes a few symbols from each and removes those that are finished. No branch depends
//! on the length of a block.

use std::ops::Range;

use bytemuck::Zeroable;

use super::cursor::Cursor;
use super::idct::BLOCK_LEN;
use super::region::Region;
use super::scan::BitStream;
use super::states::{Progress, STATES_PER_BLOCK, U16_INDEXED_LEN};
use super::tables::{DecodeTables, STEPS, block_window};
use crate::Simd;

/// The number of blocks that are decoded together. They should fit in the L1 cache.
const BATCH_BLOCKS: usize = 96;

/// A block that needs more coefficients.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct PendingBlock {
    position: u32,
    state: u16,
    /// The offset of the block in `coefficients`.
    offset: u16,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct ReducedDecoder {
    /// All zero between calls.
    coefficients: [i16; U16_INDEXED_LEN],
    pending: [PendingBlock; 256],
}

impl ReducedDecoder {
    /// Decodes the part of the region that lies in the cursor's restart interval.
    pub fn decode_region(&mut self, simd: Simd, cursor: &mut Cursor, region: &mut Region) {
        let (Range { start, end }, across) = (cursor.mcus.clone(), region.across);
        for row in region.rows.start.max(start / across)..region.rows.end.min(end.div_ceil(across))
        {
            let first = start.max(row * across + region.columns.start);
            let end = end.min(row * across + region.columns.end);
            if first < end {
                cursor.skip_to(simd, first);
                self.decode_until(simd, cursor, end, region);
            }
        }
    }

    fn decode_until(&mut self, simd: Simd, cursor: &mut Cursor, end: usize, region: &mut Region) {
        let max_mcus = BATCH_BLOCKS / cursor.pairs.len();
        while cursor.mcus.start < end {
            let (first, remaining) = (cursor.mcus.start, end - cursor.mcus.start);
            // Use batches of equal size, since a short one offers little instruction-level
            // parallelism.
            let starts = cursor.take(remaining.div_ceil(remaining.div_ceil(max_mcus)));
            let pending_count = simd.run(
                #[inline(always)]
                || self.decode_dc(cursor, starts),
            );
            simd.run(
                #[inline(always)]
                || self.decode_ac(cursor.tables, cursor.bits, pending_count),
            );
            let blocks = &mut self.coefficients.as_chunks_mut().0[..starts.len()];
            simd.run(
                #[inline(always)]
                || region.write_blocks(simd, first, &mut cursor.predictors, blocks),
            );
        }
    }

    /// Decodes the DC differences of the blocks at `starts`. Returns the number of pending blocks.
    #[inline(always)]
    fn decode_dc(&mut self, cursor: &Cursor, starts: &[u32]) -> u8 {
        let (tables, bits, pairs) = (cursor.tables, cursor.bits, cursor.pairs);
        let mut count = 0u8;
        for (block, &pair) in pairs.iter().enumerate() {
            let state = (block * STATES_PER_BLOCK + 1) as u16;
            let needs_ac = tables.states[usize::from(state)].needs_more();
            for index in (block..starts.len()).step_by(pairs.len()) {
                let (start, offset) = (starts[index], (index * BLOCK_LEN) as u16);
                let (dc_difference, dc_bits) =
                    tables.dc_difference(pair, bits.peek(start as usize));
                self.coefficients[usize::from(offset)] = dc_difference;
                self.pending[usize::from(count)] = PendingBlock {
                    position: start + dc_bits,
                    state,
                    offset,
                };
                count += u8::from(needs_ac);
            }
        }
        count
    }

    #[inline(always)]
    fn decode_ac(&mut self, tables: &DecodeTables, bits: BitStream, mut count: u8) {
        while count > 0 {
            for index in 0..usize::from(std::mem::take(&mut count)) {
                self.advance_block(tables, bits, self.pending[index], &mut count);
            }
        }
    }

    /// Decodes a few symbols of a block. If the block needs more, it stays in `self.pending` at
    /// index `count`, and `count` is incremented.
    #[inline(always)]
    fn advance_block(
        &mut self,
        tables: &DecodeTables,
        bits: BitStream,
        pending: PendingBlock,
        count: &mut u8,
    ) {
        let state = &tables.states[usize::from(pending.state)];
        let block = block_window(&mut self.coefficients, pending.offset.into());
        let (mut window, mut progress) = (bits.peek(pending.position as usize), Progress::at(0));
        unroll!(step in STEPS, tables.step(step, state, &mut window, &mut progress, block));
        self.pending[usize::from(*count)] = PendingBlock {
            position: pending.position + progress.bits() as u32,
            state: progress.state() as u16,
            offset: pending.offset,
        };
        *count += u8::from(tables.states[progress.state()].needs_more());
    }
}
