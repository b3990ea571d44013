//! Inverse DCTs. The full one is libjpeg's accurate integer transform, written as a matrix.

use super::header::ZIGZAG;
use crate::Simd;
use crate::simd::dispatch;

/// A block has 64 coefficients, then room for unwanted values up to a multiple of the vector size.
pub const BLOCK: usize = 80;
pub const NOWHERE: u8 = 64;
pub type Block = [i16; BLOCK];

/// The full transform takes rows, and then columns, in the order 0, 4, 2, 6, 1, 3, 5, 7, two at a
/// time. This is the rank of each in that order.
const RANK: [usize; 8] = [0, 4, 2, 5, 1, 6, 3, 7];

/// The weights of inputs (0, 4), (2, 6), (1, 3) and (5, 7) in outputs 0 to 3, times 2^13. Outputs
/// 7 to 4 take the last two pairs with the other sign.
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
/// Rounds, and moves levels from around zero to around 128.
const SECOND_BIAS: i32 = 257 << (SECOND_SHIFT - 1);
/// The same for the two smallest transforms, which shift by 3.
const SMALL_BIAS: i32 = 257 << 2;

/// The side of the square that a block becomes: 8, or 4, 2 or 1 from its lowest frequencies.
#[derive(Clone, Copy)]
pub struct Shape(pub usize);

impl Shape {
    /// How many coefficients, in zigzag order, reach to the last one that is used.
    pub fn wanted(self) -> usize {
        match self.0 {
            1 => 1,
            2 => 5,
            4 => 25,
            _ => 64,
        }
    }

    /// Where the `index`-th coefficient in zigzag order goes.
    #[inline(always)]
    pub fn place(self, index: usize) -> u8 {
        let (row, column) = (
            usize::from(ZIGZAG[index] / 8),
            usize::from(ZIGZAG[index] % 8),
        );
        match self.0 {
            8 => (RANK[row] / 2 * 16 + RANK[column] * 2 + RANK[row] % 2) as u8,
            side if row < side && column < side => (column * side + row) as u8,
            _ => NOWHERE,
        }
    }

    /// Writes a block's pixels to rows of `out` that lie `stride` apart.
    #[inline(always)]
    pub fn transform(self, simd: Simd, input: Input, out: &mut [u8], stride: usize) {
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
pub struct Input<'a> {
    pub block: &'a Block,
    pub factors: &'a Block,
}

impl Input<'_> {
    /// The first coefficients, dequantised. No sound file overflows here.
    #[inline(always)]
    fn values<const N: usize>(self) -> [i16; N] {
        std::array::from_fn(|at| self.block[at].wrapping_mul(self.factors[at]))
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
    fn level(sum: i32) -> u8 {
        (sum >> SECOND_SHIFT).clamp(0, 255) as u8
    }

    /// Transforms four lines at once, from their four pairs of inputs.
    #[inline(always)]
    fn pass(pairs: [i16x8; 4], bias: i32, shift: i32) -> [i32x4; 8] {
        let term = |output: usize, pair: usize| pairs[pair].dot(cast([WEIGHTS[output][pair]; 4]));
        let mut out = [i32x4::ZERO; 8];
        for outer in 0..2 {
            let (base, turn) = (term(outer, 0) + i32x4::splat(bias), term(outer, 1));
            for (index, even) in [(outer, base + turn), (3 - outer, base - turn)] {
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

    pub fn full(input: Input, out: &mut [u8], stride: usize) {
        let vector = |block: &Block, at: usize| i16x8::new(block.as_chunks().0[at]);
        let values: [i16x8; 8] = from_fn(|at| vector(input.block, at));
        let pairs = |half: usize| {
            from_fn(|pair| values[2 * pair + half] * vector(input.factors, 2 * pair + half))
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

    pub fn half(input: Input, out: &mut [u8], stride: usize) {
        let values = input.values::<16>();
        let dot = |weights: [i16; 4], inputs: [i16; 4], bias: i32| {
            let add =
                |sum: i32, k: usize| sum.wrapping_add(i32::from(weights[k]) * i32::from(inputs[k]));
            (0..4).fold(bias, add)
        };
        for (y, weights) in HALF_WEIGHTS.into_iter().enumerate() {
            let columns = values.as_chunks().0;
            let row = [0, 1, 2, 3].map(|x| narrow(dot(weights, columns[x], FIRST_BIAS)));
            let levels = HALF_WEIGHTS.map(|weights| level(dot(weights, row, SECOND_BIAS)));
            out[y * stride..][..4].copy_from_slice(&levels);
        }
    }

    #[inline(always)]
    pub fn quarter(input: Input, out: &mut [u8], stride: usize) {
        let vector = |block: &Block| i16x8::new(block.as_chunks().0[0]);
        let [left, right, ..]: [i32; 4] = cast(vector(input.block) * vector(input.factors));
        let term =
            |column: i32, signs: [i16; 8]| cast::<_, i16x8>(i32x4::splat(column)).dot(cast(signs));
        let sums =
            term(left, [1, 1, 1, 1, 1, -1, 1, -1]) + term(right, [1, 1, -1, -1, 1, -1, -1, 1]);
        let levels: i32x4 = (sums + i32x4::splat(SMALL_BIAS)) >> 3;
        let levels = i16x8::from_i32x8_saturate(cast([levels; 2]));
        let levels = cast::<_, [u32; 4]>(u8x16::narrow_i16x8(levels, levels))[0].to_ne_bytes();
        out[..2].copy_from_slice(&levels[..2]);
        out[stride..][..2].copy_from_slice(&levels[2..4]);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::*;
    use crate::simd::x86::{load, store};

    /// Transposes four by four bytes.
    const TRANSPOSE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

    /// Sixteen dequantised coefficients.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn values(input: Input, at: usize) -> __m256i {
        _mm256_mullo_epi16(load(input.block, at), load(input.factors, at))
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
            let turn = term(outer, 1);
            let evens = [_mm256_add_epi32(base, turn), _mm256_sub_epi32(base, turn)];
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
    pub fn full(input: Input, out: &mut [u8], stride: usize) {
        let pairs = [
            values(input, 0),
            values(input, 16),
            values(input, 32),
            values(input, 48),
        ];
        let rows = pass::<FIRST_SHIFT>(pairs, FIRST_BIAS);
        // For four rows: their pairs (0, 4) and (1, 3), and their pairs (2, 6) and (5, 7).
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

    /// Multiplies four rows of four by `HALF_WEIGHTS`, and transposes them.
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
    pub fn half(input: Input, out: &mut [u8], stride: usize) {
        let turned = half_pass::<FIRST_SHIFT>(values(input, 0), FIRST_BIAS);
        let levels = half_pass::<SECOND_SHIFT>(turned, SECOND_BIAS);
        let [left, right] = cast(levels);
        let rows: [u32; 4] = cast(_mm_shuffle_epi8(
            _mm_packus_epi16(left, right),
            cast(TRANSPOSE),
        ));
        for (y, row) in rows.into_iter().enumerate() {
            store(out, y * stride, row);
        }
    }
}
