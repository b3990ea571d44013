//! Decodes the AC scans, each of which holds a band of coefficients of one component.
//!
//! A first scan gives the high bits of each coefficient, and each refinement scan one more bit. To
//! read a refinement scan, one must know only which coefficients are not zero so far. So every
//! block has a mask, in which bit `63 - k` stands for zigzag position `k`, and only the blocks that
//! the output needs have coefficients.

use std::hint::select_unpredictable;

use super::symbols::{Reader, STEPS, Table};
use crate::Simd;
use crate::jpeg::idct::{Block, DISCARD, IdctSize};
use crate::jpeg::states::END_OF_BLOCK;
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
    /// The index for each zigzag position, and for all larger numbers. A coefficient that is not
    /// needed has index 0, which the DC value overwrites later.
    indices: [u8; 128],
    /// For each index, the byte of a mask that holds its bit, and that bit.
    mask_bytes: [u16; 64],
    mask_bits: [u16; 64],
    /// The mask of the coefficients that the inverse DCT reads.
    pub used: u64,
}

impl Storage {
    pub fn new(idct_size: IdctSize) -> Self {
        // A shuffle turns the byte number 0x80 into zero, so an unused index is never changed.
        let mut storage = Self {
            indices: [0; _],
            mask_bytes: [0x8080; 64],
            mask_bits: [1; 64],
            used: 0,
        };
        for position in 0..64 {
            let index = idct_size.storage_index(position);
            if index != DISCARD {
                storage.indices[position] = index;
                storage.mask_bytes[usize::from(index)] = 7 - position as u16 / 8;
                storage.mask_bits[usize::from(index)] = 0x80 >> (position % 8);
                storage.used |= mask_bit(position as u32, 1);
            }
        }
        storage
    }

    /// Returns the coefficient of `block` at a zigzag position.
    #[inline(always)]
    fn coefficient<'a>(&self, block: &'a mut Block, position: u32) -> &'a mut i16 {
        &mut block[usize::from(self.indices[position as usize % 128] % 64)]
    }
}

/// Moves the lowest bit of `bit` to a zigzag position's place in a mask.
#[inline(always)]
fn mask_bit(position: u32, bit: i64) -> u64 {
    ((bit as u64) << 63).wrapping_shr(position)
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

/// What a refinement scan holds for one block.
#[derive(Clone, Copy, Default)]
struct Refinement {
    /// The mask of the coefficients that were not zero, and a bit for each of them that tells whether
    /// it moves away from zero.
    old: u64,
    corrections: u64,
    /// The masks of the coefficients that are no longer zero, and of the negative ones among them.
    new: u64,
    negative: u64,
}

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
            let (mut position, mut last_bits) = (before, 0);
            if ended_blocks == 0 {
                // The positions before the band count as zeros.
                list_zeros(bits.old, &mut zeros);
                let mut zero = position;
                ended_blocks = 'block: loop {
                    reader.refill();
                    unroll!(_ in STEPS, {
                        let (entry, value) = reader.look_up(self.table)?;
                        if entry.advance == END_OF_BLOCK.into() {
                            last_bits = entry.bits;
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
            reader.append_bits(last_bits, (bits.old << position).count_ones(), &mut bits.corrections);
            if KEEP {
                let block = &mut self.coefficients[index];
 dispatch!(simd, apply(bits, block, self.storage, 1 << shift));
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
        let packed = POSITIONS_OF_ONES[usize::from(byte)] | u64::from_ne_bytes([8 * index as u8; 8]);
        positions[count..count + 8].copy_from_slice(&packed.to_le_bytes());
        count += byte.count_ones() as usize;
    }
    positions[count..count + 16].fill(64);
}

mod portable {
    use super::*;

    /// Adds a scan's bits, which have the value `step`, to the coefficients.
    #[inline(always)]
    pub fn apply(bits: Refinement, block: &mut Block, storage: &Storage, step: i16) {
        let Refinement { mut old, mut corrections, mut new, negative } = bits;
        while corrections != 0 {
            let value = storage.coefficient(block, 63 - old.trailing_zeros());
            let sign = *value >> 15 | 1;
            *value = value.wrapping_add(sign * step * (corrections & 1) as i16);
            (old, corrections) = (old & (old - 1), corrections >> 1);
        }
        while new != 0 {
            let sign = 1 - 2 * (negative >> new.trailing_zeros() & 1) as i16;
            *storage.coefficient(block, 63 - new.trailing_zeros()) = sign * step;
            new &= new - 1;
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
    pub fn apply(bits: Refinement, block: &mut Block, storage: &Storage, step: i16) {
        // AMD processors before Zen 3 are slow at PDEP, so it is used only once for each block.
        let moved = _pdep_u64(bits.corrections, bits.old) | bits.new;
        let mut apply_to_vector = |at: usize| {
            let (bytes, bit) = (load(&storage.mask_bytes, at), load(&storage.mask_bits, at));
            let expand = |mask: u64| {
                let bytes = _mm256_shuffle_epi8(_mm256_set1_epi64x(mask as i64), bytes);
                _mm256_cmpeq_epi16(_mm256_and_si256(bytes, bit), bit)
            };
            let values = load(block, at);
            let steps = _mm256_and_si256(expand(moved), _mm256_set1_epi16(step));
            let signs = _mm256_or_si256(_mm256_or_si256(values, steps), expand(bits.negative));
            store(block, at, _mm256_add_epi16(values, _mm256_sign_epi16(steps, signs)));
        };
        apply_to_vector(0);
        if storage.used == u64::MAX {
            [16, 32, 48].into_iter().for_each(apply_to_vector);
        }
    }
}
