//! Decodes the AC scans, each of which holds a band of coefficients of one component.
//!
//! A first scan gives the high bits of each coefficient, and each refinement scan one more bit.

use std::hint::select_unpredictable;

use super::coefficients::{Refinement, Storage, mask_bit};
use super::symbols::{Reader, STEPS, Table};
use crate::Simd;
use crate::jpeg::idct::Block;
use crate::jpeg::states::END_OF_BLOCK;

/// The part of the coefficients that a scan holds.
#[derive(Clone, Copy)]
pub struct Band {
    /// The first and the last zigzag position.
    pub first: u8,
    pub last: u8,
    /// The position of the lowest bit that the scan holds.
    pub shift: u8,
}

impl Band {
    pub fn mask(self) -> u64 {
        u64::MAX >> self.first & u64::MAX << (63 - self.last)
    }
}

/// The positions of the ones in each byte, from the highest bit down, packed as bytes.
static POSITIONS_OF_ONES: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 1usize);
    while byte < 256 {
        let highest = byte.ilog2();
        table[byte] = table[byte - (1 << highest)] << 8 | (7 - highest) as u64;
        byte += 1;
    }
    table
};

/// Consecutive blocks of an AC scan within one restart interval.
pub struct Blocks<'a> {
    pub table: &'a Table,
    pub band: Band,
    pub storage: &'a Storage,
    pub masks: &'a mut [u64],
    /// One block for each mask. They are used only if the parameter `KEEP` is true.
    pub coefficients: &'a mut [Block],
}

impl Blocks<'_> {
    /// Decodes a first scan. `ended` is the number of coming blocks whose band has ended already.
    /// Returns `None` if the data is damaged.
    ///
    /// Most blocks have only a few symbols, so the loop has no branch for the end of a block.
    #[inline(always)]
    pub fn first<const KEEP: bool>(self, from: &mut Reader, ended: &mut usize) -> Option<()> {
        let Band { first, last, shift } = self.band;
        let (before, last) = (u32::from(first - 1), u32::from(last));
        let coefficients = &mut self.coefficients[..if KEEP { self.masks.len() } else { 0 }];
        let (mut reader, mut block, mut position) = (*from, *ended, before);
        'blocks: loop {
            reader.refill();
            unroll!(_ in STEPS, {
                let Some(mask) = self.masks.get_mut(block) else {
                    break 'blocks;
                };
                let (entry, value) = reader.symbol(self.table)?;
                position += entry.advance;
                *mask |= mask_bit(position, entry.sign);
                if KEEP {
                    *self.storage.coefficient(&mut coefficients[block], position) = value << shift;
                }
                let (is_last, ends_band) = (position >= last, entry.advance == END_OF_BLOCK.into());
                block += usize::from(select_unpredictable(ends_band, value as u16, is_last.into()));
                position = select_unpredictable(is_last, before, position);
            });
        }
        (*from, *ended) = (reader, block - self.masks.len());
        Some(())
    }

    /// Decodes a refinement scan, with the same arguments and result as `first`.
    ///
    /// A symbol skips some zeros and turns the next zero into 1 or -1. It is followed by a
    /// correction bit for each non-zero coefficient on the way. Those bits are collected in one
    /// word, and applied at the end of the block.
    #[inline(always)]
    pub fn refine<const KEEP: bool>(
        self,
        simd: Simd,
        from: &mut Reader,
        ended: &mut usize,
    ) -> Option<()> {
        let Band { first, last, shift } = self.band;
        let (before, last) = (u32::from(first - 1), u32::from(last));
        let (mut reader, mut ended_blocks, band) = (*from, *ended, self.band.mask());
        let mut zeros = [0; _];
        for (index, mask) in self.masks.iter_mut().enumerate() {
            let mut bits = Refinement {
                old: *mask & band,
                ..Refinement::default()
            };
            let (mut position, mut end_bits) = (before, 0);
            if ended_blocks == 0 {
                // The list starts with all the positions before the band.
                list_zeros(bits.old, &mut zeros);
                let mut zero = position;
                ended_blocks = 'block: loop {
                    reader.refill();
                    unroll!(_ in STEPS, {
                        let (entry, value) = reader.look_up(self.table)?;
                        if entry.advance == END_OF_BLOCK.into() {
                            end_bits = entry.bits;
                            break 'block usize::from(value as u16);
                        }
                        zero += entry.advance;
                        let next = u32::from(zeros[zero as usize % 128]);
                        if next > last {
                            return None;
                        }
                        let passed = next - position - entry.advance;
                        reader.append_bits(entry.bits, passed, &mut bits.corrections);
                        position = next;
                        bits.new |= mask_bit(position, entry.sign);
                        bits.negative |= mask_bit(position, entry.sign >> 1);
                        if position == last {
                            break 'block 1;
                        }
                    });
                };
                *mask |= bits.new;
            } else {
                reader.refill();
            }
            ended_blocks -= 1;
            let passed = (bits.old << position).count_ones();
            reader.append_bits(end_bits, passed, &mut bits.corrections);
            if KEEP {
                let block = &mut self.coefficients[index];
                bits.apply(simd, block, self.storage, 1 << shift);
            }
        }
        (*from, *ended) = (reader, ended_blocks);
        Some(())
    }
}

/// Lists the zigzag positions of the zeros of `mask`. They are followed by 16 larger numbers.
#[inline(always)]
fn list_zeros(mask: u64, positions: &mut [u8; 128]) {
    let mut count = 0;
    for (index, byte) in (!mask).to_be_bytes().into_iter().enumerate() {
        let packed =
            POSITIONS_OF_ONES[usize::from(byte)] | u64::from_ne_bytes([8 * index as u8; 8]);
        positions[count..count + 8].copy_from_slice(&packed.to_le_bytes());
        count += byte.count_ones() as usize;
    }
    positions[count..count + 16].fill(64);
}
