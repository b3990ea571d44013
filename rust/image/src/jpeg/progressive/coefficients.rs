//! Stores the AC coefficients of a block, and adds the bits of refinement scans to them.
//!
//! To read a refinement scan, one must know only which coefficients are not zero so far. So every
//! block has a mask, in which bit `63 - k` stands for zigzag position `k`, and only the blocks that
//! the output needs have coefficients.

use crate::Simd;
use crate::jpeg::idct::{Block, DISCARD, IdctSize};
use crate::simd::dispatch;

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
    pub fn coefficient<'a>(&self, block: &'a mut Block, position: u32) -> &'a mut i16 {
        &mut block[usize::from(self.indices[position as usize % 128] % 64)]
    }
}

/// Moves the lowest bit of `bit` to a zigzag position's place in a mask.
#[inline(always)]
pub fn mask_bit(position: u32, bit: i64) -> u64 {
    ((bit as u64) << 63).wrapping_shr(position)
}

/// What a refinement scan holds for one block.
#[derive(Clone, Copy, Default)]
pub struct Refinement {
    /// The mask of the coefficients that were not zero, and a bit for each of them that tells
    /// whether it moves away from zero.
    pub old: u64,
    pub corrections: u64,
    /// The masks of the coefficients that are no longer zero, and of the negative ones among them.
    pub new: u64,
    pub negative: u64,
}

impl Refinement {
    /// Adds the bits, which have the value `step`, to the coefficients.
    #[inline(always)]
    pub fn apply(self, simd: Simd, block: &mut Block, storage: &Storage, step: i16) {
        dispatch!(simd, apply(self, block, storage, step))
    }
}

mod portable {
    use super::*;

    #[inline(always)]
    pub fn apply(bits: Refinement, block: &mut Block, storage: &Storage, step: i16) {
        let Refinement {
            mut old,
            mut corrections,
            mut new,
            negative,
        } = bits;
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
            store(
                block,
                at,
                _mm256_add_epi16(values, _mm256_sign_epi16(steps, signs)),
            );
        };
        apply_to_vector(0);
        if storage.used == u64::MAX {
            [16, 32, 48].into_iter().for_each(apply_to_vector);
        }
    }
}
