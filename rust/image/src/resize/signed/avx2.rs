//! The operations of `x86`'s kernels for AVX2, whose shuffles stay within each half of a vector.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut};

use super::x86::{Filter, kernels};
use super::{BITS, Block, GROUP, Group, HALF, LANES, Lines, ROWS, RowPair, taps::Taps};
use crate::simd::x86::load_half;
use {_mm256_add_epi32 as add, _mm256_set1_epi32 as splat, _mm256_shuffle_epi8 as shuffle};

type Vector = __m256i;
const WINDOW_BYTES: usize = 16;

kernels!("avx2");

#[inline]
#[target_feature(enable = "avx2")]
fn load_windows(line: &[u8], &[low, high]: &[u32; 2], offset: usize) -> Vector {
    let high = load_half(line, high as usize + offset);
    _mm256_set_m128i(high, load_half(line, low as usize + offset))
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_products(sum: Vector, samples: Vector, weights: Vector) -> Vector {
    add(sum, _mm256_madd_epi16(samples, weights))
}

/// Converts the sums of two rows to clipped levels, in alternating words.
#[inline]
#[target_feature(enable = "avx2")]
fn interleave(even: Vector, odd: Vector) -> Vector {
    let even = _mm256_srli_epi32::<{ BITS as i32 }>(even);
    let odd = _mm256_slli_epi32::<{ 16 - BITS as i32 }>(odd);
    let levels = _mm256_max_epi16(_mm256_blend_epi16::<0xAA>(even, odd), splat(0));
    _mm256_min_epi16(levels, _mm256_set1_epi16(255))
}

/// Converts sums to bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn pack([a, b, c, d]: [Vector; 4]) -> Vector {
    let levels = |sums| _mm256_srai_epi32::<{ BITS as i32 }>(sums);
    let words = |low, high| _mm256_packs_epi32(levels(low), levels(high));
    let bytes = _mm256_packus_epi16(words(a, b), words(c, d));
    _mm256_permutevar8x32_epi32(bytes, cast([0, 4, 1, 5, 2, 6, 3, 7]))
}
