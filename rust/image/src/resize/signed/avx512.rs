//! The operations of `x86`'s kernels for AVX-512, which shuffles across a whole vector.

use std::arch::{asm, x86_64::*};

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::x86::{Filter, kernels};
use super::{BITS, Block, GROUP, Group, HALF, LANES, Lines, ROWS, RowPair, taps::Taps};
use {_mm512_add_epi32 as add, _mm512_set1_epi32 as splat};

type Vector = __m512i;
const WINDOW_BYTES: usize = 64;

kernels!("avx512bw,avx512vbmi,avx512vnni");

#[inline(always)]
fn load_windows(line: &[u8], &[start]: &[u32; 1], offset: usize) -> Vector {
    let start = start as usize + offset;
    pod_read_unaligned(&line[start..start + WINDOW_BYTES])
}

// The next two operations are written as instructions, because the compiler splits each of their
// intrinsics in two.

/// Gathers a byte into each word.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn shuffle(window: Vector, indices: Vector) -> Vector {
    let words;
    // SAFETY: The instruction uses only registers, and its features are enabled.
    unsafe {
        asm!(
            "vpermb {} {{{}}}{{z}}, {}, {}",
            lateout(zmm_reg) words,
            in(kreg) 0x5555_5555_5555_5555u64,
            in(zmm_reg) indices,
            in(zmm_reg) window,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    words
}

#[inline]
#[target_feature(enable = "avx512vnni")]
fn add_products(mut sum: Vector, samples: Vector, weights: Vector) -> Vector {
    // SAFETY: The instruction uses only registers, and its features are enabled.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) samples,
            in(zmm_reg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Converts the sums of two rows to clipped levels, in alternating words.
#[inline]
#[target_feature(enable = "avx512bw")]
fn interleave(even: Vector, odd: Vector) -> Vector {
    let even = _mm512_srli_epi32::<BITS>(even);
    let odd = _mm512_slli_epi32::<{ 16 - BITS }>(odd);
    let levels = _mm512_max_epi16(_mm512_mask_blend_epi16(0xAAAA_AAAA, even, odd), splat(0));
    _mm512_min_epi16(levels, _mm512_set1_epi16(255))
}

/// Converts sums to bytes.
#[inline]
#[target_feature(enable = "avx512bw")]
fn pack([a, b, c, d]: [Vector; 4]) -> Vector {
    let levels = |sums| _mm512_srai_epi32::<BITS>(sums);
    let words = |low, high| _mm512_packs_epi32(levels(low), levels(high));
    let order = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
    _mm512_permutexvar_epi32(cast(order), _mm512_packus_epi16(words(a, b), words(c, d)))
}
