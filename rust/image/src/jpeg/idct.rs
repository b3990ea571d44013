//! Inverse DCTs. The full-size one is libjpeg's accurate integer transform (`jpeg_idct_islow`),
//! written as a matrix product.

use super::header::ZIGZAG;
use crate::Simd;
use crate::simd::dispatch;

/// A block holds 64 coefficients, then padding up to a multiple of the vector size.
pub const BLOCK_LEN: usize = 80;
/// The index in the padding at which unneeded coefficients are stored, which avoids a branch.
pub const DISCARD: u8 = 64;
pub type Block = [i16; BLOCK_LEN];

/// The full transform reads rows, and then columns, in pairs in the order 0, 4, 2, 6, 1, 3, 5, 7.
/// This gives the position of each row or column in that order.
const READ_POSITION: [usize; 8] = [0, 4, 2, 5, 1, 6, 3, 7];

/// The weights of inputs (0, 4), (2, 6), (1, 3) and (5, 7) in outputs 0 to 3, times 2^13. Outputs 7
/// to 4 use the same weights, with the sign of the last two pairs reversed.
const WEIGHTS: [[[i16; 2]; 4]; 4] = [
    [[8192, 8192], [10703, 4433], [11363, 9633], [6437, 2260]],
    [
        [8192, -8192],
        [4433, -10704],
        [9633, -2259],
        [-11362, -6436],
    ],
    [[8192, -8192], [-4433, 10704], [6437, -11362], [2261, 9633]],
    [[8192, 8192], [-10703, -4433], [2260, -6436], [9633, -11363]],
];
const FIRST_SHIFT: i32 = 11;
const SECOND_SHIFT: i32 = 18;
const FIRST_BIAS: i32 = 1 << (FIRST_SHIFT - 1);
/// Rounds the result and adds the level shift of 128.
const SECOND_BIAS: i32 = 257 << (SECOND_SHIFT - 1);
/// The rounding and level shift for the 2x2 and 1x1 transforms, which shift by 3.
const SMALL_BIAS: i32 = 257 << 2;

/// The width and height of a transformed block: 8, or 4, 2 or 1 when only the lowest frequencies
/// are used.
#[derive(Clone, Copy)]
pub struct IdctSize(pub usize);

impl IdctSize {
    /// Returns how many coefficients must be decoded, in zigzag order, to get all that are used.
    pub fn coefficients_needed(self) -> usize {
        match self.0 {
            1 => 1,
            2 => 5,
            4 => 25,
            _ => 64,
        }
    }

    /// Returns the index in a `Block` of the coefficient at zigzag position `index`.
    #[inline(always)]
    pub fn storage_index(self, index: usize) -> u8 {
        let (row, column) = (
            usize::from(ZIGZAG[index] / 8),
            usize::from(ZIGZAG[index] % 8),
        );
        match self.0 {
            8 => {
                (READ_POSITION[row] / 2 * 16 + READ_POSITION[column] * 2 + READ_POSITION[row] % 2)
                    as u8
            }
            side if row < side && column < side => (column * side + row) as u8,
            _ => DISCARD,
        }
    }

    /// Writes a block's samples to rows of `out` that are `stride` bytes apart.
    #[inline(always)]
    pub fn transform(self, simd: Simd, input: IdctInput, out: &mut [u8], stride: usize) {
        match self.0 {
            8 => dispatch!(simd, full(input, out, stride)),
            4 => dispatch!(simd, half(input, out, stride)),
            2 => portable::quarter(input, out, stride),
            _ => {
                out[0] = ((i32::from(input.values::<1>()[0]) + SMALL_BIAS) >> 3).clamp(0, 255) as u8
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct IdctInput<'a> {
    pub block: &'a Block,
    pub quant_table: &'a Block,
}

impl IdctInput<'_> {
    /// Dequantises the first `N` coefficients. The products do not overflow in a valid file.
    #[inline(always)]
    fn values<const N: usize>(self) -> [i16; N] {
        std::array::from_fn(|at| self.block[at].wrapping_mul(self.quant_table[at]))
    }
}

/// The weights of the four lowest frequencies in four outputs, on the scale of `WEIGHTS`.
const HALF_WEIGHTS: [[i16; 4]; 4] = [
    [8192, 10703, 8192, 4433],
    [8192, 4433, -8192, -10703],
    [8192, -4433, -8192, 10703],
    [8192, -10703, 8192, -4433],
];

mod portable {
    use std::array::from_fn;

    use bytemuck::cast;
    use wide::{i16x8, i32x4, u8x16};

    use super::*;

    #[inline(always)]
    fn narrow(sum: i32) -> i16 {
        (sum >> FIRST_SHIFT).clamp(i16::MIN.into(), i16::MAX.into()) as i16
    }

    #[inline(always)]
    fn to_sample(sum: i32) -> u8 {
        (sum >> SECOND_SHIFT).clamp(0, 255) as u8
    }

    /// Transforms four lines at once, from their four pairs of inputs.
    #[inline(always)]
    fn pass(pairs: [i16x8; 4], bias: i32, shift: i32) -> [i32x4; 8] {
        let term = |output: usize, pair: usize| pairs[pair].dot(cast([WEIGHTS[output][pair]; 4]));
        let mut out = [i32x4::ZERO; 8];
        for outer in 0..2 {
            let (base, rotation) = (term(outer, 0) + i32x4::splat(bias), term(outer, 1));
            for (index, even) in [(outer, base + rotation), (3 - outer, base - rotation)] {
                let odd = term(index, 2) + term(index, 3);
                (out[index], out[7 - index]) = ((even + odd) >> shift, (even - odd) >> shift);
            }
        }
        out
    }

    #[inline(always)]
    fn pack([low, high]: [[i32x4; 8]; 2]) -> [i16x8; 8] {
        from_fn(|line| i16x8::from_i32x8_saturate(cast([low[line], high[line]])))
    }

    pub fn full(input: IdctInput, out: &mut [u8], stride: usize) {
        let vector = |block: &Block, at: usize| i16x8::new(block.as_chunks().0[at]);
        let values: [i16x8; 8] = from_fn(|at| vector(input.block, at));
        let pairs = |half: usize| {
            from_fn(|pair| values[2 * pair + half] * vector(input.quant_table, 2 * pair + half))
        };
        let rows = pack([
            pass(pairs(0), FIRST_BIAS, FIRST_SHIFT),
            pass(pairs(1), FIRST_BIAS, FIRST_SHIFT),
        ]);
        let [upper, lower] = cast::<_, [[i32x4; 4]; 2]>(rows);
        let (upper, lower) = (cast(i32x4::transpose(upper)), cast(i32x4::transpose(lower)));
        let columns = pack([
            pass(upper, SECOND_BIAS, SECOND_SHIFT),
            pass(lower, SECOND_BIAS, SECOND_SHIFT),
        ]);
        for (y, row) in i16x8::transpose(columns).into_iter().enumerate() {
            out[y * stride..][..8].copy_from_slice(&u8x16::narrow_i16x8(row, row).as_array()[..8]);
        }
    }

    pub fn half(input: IdctInput, out: &mut [u8], stride: usize) {
        let values = input.values::<16>();
        let dot = |weights: [i16; 4], inputs: [i16; 4], bias: i32| {
            let add =
                |sum: i32, k: usize| sum.wrapping_add(i32::from(weights[k]) * i32::from(inputs[k]));
            (0..4).fold(bias, add)
        };
        for (y, weights) in HALF_WEIGHTS.into_iter().enumerate() {
            let columns = values.as_chunks().0;
            let row = [0, 1, 2, 3].map(|x| narrow(dot(weights, columns[x], FIRST_BIAS)));
            let samples = HALF_WEIGHTS.map(|weights| to_sample(dot(weights, row, SECOND_BIAS)));
            out[y * stride..][..4].copy_from_slice(&samples);
        }
    }

    #[inline(always)]
    pub fn quarter(input: IdctInput, out: &mut [u8], stride: usize) {
        let vector = |block: &Block| i16x8::new(block.as_chunks().0[0]);
        let [left, right, ..]: [i32; 4] = cast(vector(input.block) * vector(input.quant_table));
        let term =
            |column: i32, signs: [i16; 8]| cast::<_, i16x8>(i32x4::splat(column)).dot(cast(signs));
        let sums =
            term(left, [1, 1, 1, 1, 1, -1, 1, -1]) + term(right, [1, 1, -1, -1, 1, -1, -1, 1]);
        let samples: i32x4 = (sums + i32x4::splat(SMALL_BIAS)) >> 3;
        let samples = i16x8::from_i32x8_saturate(cast([samples; 2]));
        let samples = cast::<_, [u32; 4]>(u8x16::narrow_i16x8(samples, samples))[0].to_ne_bytes();
        out[..2].copy_from_slice(&samples[..2]);
        out[stride..][..2].copy_from_slice(&samples[2..4]);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::*;
    use crate::simd::x86::{load, store};

    /// A shuffle that transposes a 4x4 matrix of bytes.
    const TRANSPOSE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

    /// Dequantises the 16 coefficients starting at `at`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn values(input: IdctInput, at: usize) -> __m256i {
        _mm256_mullo_epi16(load(input.block, at), load(input.quant_table, at))
    }

    /// Transforms eight lines at once, from their four pairs of inputs.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn pass<const SHIFT: i32>(pairs: [__m256i; 4], bias: i32) -> [__m256i; 8] {
        let term = |output: usize, pair: usize| {
            _mm256_madd_epi16(pairs[pair], _mm256_set1_epi32(cast(WEIGHTS[output][pair])))
        };
        let mut out = [_mm256_setzero_si256(); 8];
        for outer in 0..2 {
            let base = _mm256_add_epi32(term(outer, 0), _mm256_set1_epi32(bias));
            let rotation = term(outer, 1);
            let evens = [
                _mm256_add_epi32(base, rotation),
                _mm256_sub_epi32(base, rotation),
            ];
            for (index, even) in [(outer, evens[0]), (3 - outer, evens[1])] {
                let odd = _mm256_add_epi32(term(index, 2), term(index, 3));
                out[index] = _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(even, odd));
                out[7 - index] = _mm256_srai_epi32::<SHIFT>(_mm256_sub_epi32(even, odd));
            }
        }
        out
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn full(input: IdctInput, out: &mut [u8], stride: usize) {
        let pairs = [
            values(input, 0),
            values(input, 16),
            values(input, 32),
            values(input, 48),
        ];
        let rows = pass::<FIRST_SHIFT>(pairs, FIRST_BIAS);
        // From four rows, collects column pairs (0, 4) and (1, 3), and then (2, 6) and (5, 7).
        let gather = |top: usize| {
            let upper = _mm256_castsi256_ps(_mm256_packs_epi32(rows[top], rows[top + 1]));
            let lower = _mm256_castsi256_ps(_mm256_packs_epi32(rows[top + 2], rows[top + 3]));
            (
                _mm256_castps_si256(_mm256_shuffle_ps::<0x88>(upper, lower)),
                _mm256_castps_si256(_mm256_shuffle_ps::<0xDD>(upper, lower)),
            )
        };
        let (upper, lower) = (gather(0), gather(4));
        let pairs = [
            _mm256_permute2x128_si256::<0x20>(upper.0, lower.0),
            _mm256_permute2x128_si256::<0x20>(upper.1, lower.1),
            _mm256_permute2x128_si256::<0x31>(upper.0, lower.0),
            _mm256_permute2x128_si256::<0x31>(upper.1, lower.1),
        ];
        let columns = pass::<SECOND_SHIFT>(pairs, SECOND_BIAS);
        let by_row = |left: usize| {
            let bytes = _mm256_packus_epi16(
                _mm256_packs_epi32(columns[left], columns[left + 1]),
                _mm256_packs_epi32(columns[left + 2], columns[left + 3]),
            );
            _mm256_shuffle_epi8(bytes, cast([TRANSPOSE; 2]))
        };
        let (left, right) = (by_row(0), by_row(4));
        let rows: [u64; 8] = cast([
            _mm256_unpacklo_epi32(left, right),
            _mm256_unpackhi_epi32(left, right),
        ]);
        for (y, row) in [0, 1, 4, 5, 2, 3, 6, 7].into_iter().zip(rows) {
            store(out, y * stride, row);
        }
    }

    /// Multiplies a 4x4 matrix by `HALF_WEIGHTS` and transposes the result.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn half_pass<const SHIFT: i32>(rows: __m256i, bias: i32) -> __m256i {
        let front = _mm256_permutevar8x32_epi32(rows, cast([0, 2, 4, 6, 0, 2, 4, 6]));
        let back = _mm256_permutevar8x32_epi32(rows, cast([1, 3, 5, 7, 1, 3, 5, 7]));
        let outputs = |low: usize, high: usize| {
            let weights = |at: usize| {
                let pair =
                    |output: usize| [[HALF_WEIGHTS[output][at], HALF_WEIGHTS[output][at + 1]]; 4];
                cast([pair(low), pair(high)])
            };
            let sum = _mm256_add_epi32(
                _mm256_madd_epi16(front, weights(0)),
                _mm256_madd_epi16(back, weights(2)),
            );
            _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(sum, _mm256_set1_epi32(bias)))
        };
        _mm256_packs_epi32(outputs(0, 2), outputs(1, 3))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn half(input: IdctInput, out: &mut [u8], stride: usize) {
        let transposed = half_pass::<FIRST_SHIFT>(values(input, 0), FIRST_BIAS);
        let samples = half_pass::<SECOND_SHIFT>(transposed, SECOND_BIAS);
        let [left, right] = cast(samples);
        let rows: [u32; 4] = cast(_mm_shuffle_epi8(
            _mm_packus_epi16(left, right),
            cast(TRANSPOSE),
        ));
        for (y, row) in rows.into_iter().enumerate() {
            store(out, y * stride, row);
        }
    }
}
