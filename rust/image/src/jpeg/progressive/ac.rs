//! Decodes the AC scans, each of which holds a band of coefficients of one component.
//!
//! A first scan gives the high bits of each coefficient, and each refinement scan one more bit. To
//! read a refinement scan, one must know only which coefficients are not zero so far. So every
//! block has a mask, in which bit `63 - k` stands for zigzag position `k`, and only the blocks that
//! the output needs have coefficients.

use std::hint::select_unpredictable;

use super::symbols::{END_OF_BAND, NO_VALUE, Reader, Table};
use crate::Simd;
use crate::jpeg::idct::{Block, DISCARD, IdctSize};
use crate::simd::dispatch;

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

/// Where a component's coefficients are stored in a `Block`.
pub struct Storage {
    /// The index for each zigzag position, and `DISCARD` for all larger numbers.
    indices: [u8; 256],
    /// For each index, the byte of a mask that holds its bit, and that bit.
    mask_bytes: [u16; 64],
    mask_bits: [u16; 64],
    /// The mask of the coefficients that the inverse DCT reads.
    pub used: u64,
}

impl Storage {
    pub fn new(idct_size: IdctSize) -> Self {
        let mut storage = Self {
            indices: [DISCARD; 256],
            mask_bytes: [0; 64],
            mask_bits: [0; 64],
            used: 0,
        };
        for position in 0..64 {
            let index = idct_size.storage_index(position);
            if index != DISCARD {
                storage.indices[position] = index;
                storage.mask_bytes[usize::from(index)] = 7 - position as u16 / 8;
                storage.mask_bits[usize::from(index)] = 0x80 >> (position % 8);
                storage.used |= MASK_BITS[position];
            }
        }
        storage
    }
}

/// The bit of a mask for each zigzag position, and 0 for all larger numbers.
static MASK_BITS: [u64; 256] = {
    let (mut bits, mut position) = ([0; 256], 0);
    while position < 64 {
        bits[position] = 1 << (63 - position);
        position += 1;
    }
    bits
};

/// For each byte of a mask, the number of ones above each of its zeros, packed as bytes and then
/// padded with the number of all its ones.
static ONES_ABOVE_ZEROS: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        let mut counts = [(byte as u8).count_ones() as u8; 8];
        let (mut ones, mut bit) = (0, 0);
        while bit < 8 {
            match byte & 0x80 >> bit {
                0 => counts[bit - ones] = ones as u8,
                _ => ones += 1,
            }
            bit += 1;
        }
        table[byte] = u64::from_le_bytes(counts);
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
        let (before, last) = (usize::from(first - 1), usize::from(last));
        let coefficients = &mut self.coefficients[..if KEEP { self.masks.len() } else { 0 }];
        let (mut reader, mut block, mut position) = (*from, *ended, before);
        while let Some(mask) = self.masks.get_mut(block) {
            let (entry, value) = reader.symbol(self.table)?;
            let at = usize::from(position as u8 + entry.advance);
            *mask |= MASK_BITS[at];
            if KEEP {
                coefficients[block][usize::from(self.storage.indices[at])] = value << shift;
            }
            position = at & usize::from(!NO_VALUE);
            let is_last = position >= last;
            let ends_band = entry.advance == END_OF_BAND;
            block += select_unpredictable(ends_band, usize::from(value as u16), is_last.into());
            position = select_unpredictable(is_last, before, position);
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
        let (mut reader, mut ended_blocks, band) = (*from, *ended, self.band.mask());
        let mut ones_above = [0; 256];
        for (block, mask) in self.masks.iter_mut().enumerate() {
            let old = *mask & band;
            let (mut passed, mut corrections) = (0, 0);
            let (mut window, mut last_bits) = (reader.window(), 0);
            if ended_blocks == 0 {
                count_ones_above_zeros(old, &mut ones_above);
                // The positions before the band count as zeros.
                let (mut zero, mut new) = (first - 1, 0);
                ended_blocks = loop {
                    let entry = reader.look_up(self.table, window)?;
                    let value = entry.value(window);
                    if entry.advance == END_OF_BAND {
                        last_bits = entry.bits.into();
                        break usize::from(value as u16);
                    }
                    zero += entry.advance & !NO_VALUE;
                    let ones = u32::from(ones_above[usize::from(zero)]);
                    reader.append_bits(window, entry.bits.into(), ones - passed, &mut corrections);
                    (passed, window) = (ones, reader.window());
                    let at = zero + ones as u8;
                    new |= MASK_BITS[usize::from(at | entry.advance & NO_VALUE)];
                    if KEEP {
                        let index = self.storage.indices[usize::from(at)];
                        self.coefficients[block][usize::from(index)] = value << shift;
                    }
                    if at >= last {
                        break (at == last).then_some(1)?;
                    }
                };
                *mask |= new;
            }
            ended_blocks -= 1;
            reader.append_bits(
                window,
                last_bits,
                old.count_ones() - passed,
                &mut corrections,
            );
            if KEEP {
                let (block, storage) = (&mut self.coefficients[block], self.storage);
                dispatch!(simd, correct(block, storage, old, corrections, 1 << shift));
            }
        }
        (*from, *ended) = (reader, ended_blocks);
        Some(())
    }
}

/// Lists the number of ones above each zero of `mask`, from the highest zero down. At least 16
/// copies of the number of all its ones follow.
#[inline(always)]
fn count_ones_above_zeros(mask: u64, counts: &mut [u8; 256]) {
    const EVERY_BYTE: u64 = u64::MAX / 255;
    let mut ones = 0;
    for index in 0..8 {
        let byte = (mask >> (56 - 8 * index)) as u8;
        let packed = ONES_ABOVE_ZEROS[usize::from(byte)] + u64::from(ones) * EVERY_BYTE;
        counts[usize::from(8 * index - ones)..][..8].copy_from_slice(&packed.to_le_bytes());
        ones += byte.count_ones() as u8;
    }
    counts[usize::from(64 - ones)..][..16].fill(ones);
}

mod portable {
    use super::*;

    /// Moves coefficients away from zero by `step`. `corrections` has a bit for each one in `mask`,
    /// which tells whether that coefficient moves.
    #[inline(always)]
    pub fn correct(
        block: &mut Block,
        storage: &Storage,
        mut mask: u64,
        mut corrections: u64,
        step: i16,
    ) {
        while corrections != 0 {
            let index = storage.indices[63 - mask.trailing_zeros() as usize];
            let value = &mut block[usize::from(index)];
            *value = value.wrapping_add(value.signum() * step * (corrections & 1) as i16);
            (mask, corrections) = (mask & (mask - 1), corrections >> 1);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::simd::x86::{load, store};

    #[inline]
    #[target_feature(enable = "avx2,bmi2")]
    pub fn correct(block: &mut Block, storage: &Storage, mask: u64, corrections: u64, step: i16) {
        // AMD processors before Zen 3 are slow at PDEP, so it is used only once for each block.
        let moved = _mm256_set1_epi64x(_pdep_u64(corrections, mask) as i64);
        let mut correct_vector = |at: usize| {
            let bytes = _mm256_shuffle_epi8(moved, load(&storage.mask_bytes, at));
            let bits = _mm256_and_si256(bytes, load(&storage.mask_bits, at));
            let values = load(block, at);
            let steps = _mm256_sign_epi16(_mm256_sign_epi16(_mm256_set1_epi16(step), bits), values);
            store(block, at, _mm256_add_epi16(values, steps));
        };
        correct_vector(0);
        if storage.used == u64::MAX {
            [16, 32, 48].into_iter().for_each(correct_vector);
        }
    }
}
