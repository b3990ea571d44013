//! Chroma upsampling and colour conversion of one row, with the same rounding as libjpeg and
//! Pillow.

use crate::Simd;
use crate::simd::dispatch;

/// Doubles the width of a row. Each item of `out` holds two output samples.
///
/// `sums` holds the samples multiplied by four, with one extra neighbour at each end. `biases` are
/// the rounding terms for the left and the right output sample.
#[inline(always)]
pub fn upsample_horizontal(sums: &[u16], biases: [u16; 2], out: &mut [u16]) {
    let neighbours = sums.iter().zip(&sums[1..]).zip(&sums[2..]);
    for (pair, ((&before, &this), &after)) in out.iter_mut().zip(neighbours) {
        let left = (3 * this + before + biases[0]) >> 4;
        let right = (3 * this + after + biases[1]) >> 4;
        *pair = (left | right << 8).to_le();
    }
}

/// Interpolates between two rows as `3 * near + far`, which is four times the interpolated sample.
#[inline(always)]
pub fn blend_rows(near: &[u8], far: &[u8], sums: &mut [u16]) {
    for (sum, (&near, &far)) in sums.iter_mut().zip(near.iter().zip(far)) {
        *sum = 3 * u16::from(near) + u16::from(far);
    }
}

/// Converts RGB to grey as Pillow does.
#[inline(always)]
pub fn to_grey([red, green, blue]: [&[u8]; 3], out: &mut [u8]) {
    for (grey, ((&red, &green), &blue)) in out.iter_mut().zip(red.iter().zip(green).zip(blue)) {
        // The weights are 0.299, 0.587 and 0.114, in units of 2^-16.
        let sum = 19595 * u32::from(red) + 38470 * u32::from(green) + 7471 * u32::from(blue);
        *grey = ((sum + 0x8000) >> 16) as u8;
    }
}

/// Converts rows of Y, Cb and Cr to rows of R, G and B, which each take a third of `out`. The row
/// length must be a multiple of 32.
#[inline(always)]
pub fn to_rgb(simd: Simd, rows: [&[u8]; 3], out: &mut [u8]) {
    let (red, rest) = out.split_at_mut(out.len() / 3);
    let (green, blue) = rest.split_at_mut(red.len());
    dispatch!(simd, to_rgb(rows, [red, green, blue]))
}

// libjpeg's factors 1.402, 1.772, -0.34414 and -0.71414, with 1, 1, 0 and -1 subtracted so that
// they fit in 16 bits. The first two are in units of 2^-15 and the others in units of 2^-16. The
// results equal libjpeg's for every input.
const RED_CR: i16 = 13173;
const BLUE_CB: i16 = 25297;
const GREEN: [i16; 2] = [-22554, 18734];

mod portable {
    use super::*;

    pub fn to_rgb([luma, cb, cr]: [&[u8]; 3], [red, green, blue]: [&mut [u8]; 3]) {
        let inputs = luma.iter().zip(cb).zip(cr);
        let outputs = red.iter_mut().zip(green).zip(blue);
        for (((red, green), blue), ((&luma, &cb), &cr)) in outputs.zip(inputs) {
            let (luma, cb, cr) = (i16::from(luma), i16::from(cb) - 128, i16::from(cr) - 128);
            let times = |chroma: i16, factor: i16| i32::from(chroma) * i32::from(factor);
            let level = |change: i16| (luma + change).clamp(0, 255) as u8;
            *red = level(cr + ((times(cr, RED_CR) + 0x4000) >> 15) as i16);
            *blue = level(cb + ((times(cb, BLUE_CB) + 0x4000) >> 15) as i16);
            *green =
                level(((times(cb, GREEN[0]) + times(cr, GREEN[1]) + 0x8000) >> 16) as i16 - cr);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::*;
    use crate::simd::x86::{load, store};

    #[target_feature(enable = "avx2")]
    pub fn to_rgb(rows: [&[u8]; 3], mut out: [&mut [u8]; 3]) {
        let zero = _mm256_setzero_si256();
        for at in (0..out[0].len()).step_by(32) {
            let [y, cb, cr] = [load(rows[0], at), load(rows[1], at), load(rows[2], at)];
            let low = |bytes| _mm256_unpacklo_epi8(bytes, zero);
            let high = |bytes| _mm256_unpackhi_epi8(bytes, zero);
            let low = convert(low(y), low(cb), low(cr));
            let high = convert(high(y), high(cb), high(cr));
            for (channel, out) in out.iter_mut().enumerate() {
                store(out, at, _mm256_packus_epi16(low[channel], high[channel]));
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn convert(luma: __m256i, cb: __m256i, cr: __m256i) -> [__m256i; 3] {
        let cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128));
        let cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
        let plus = |chroma, factor| {
            let fraction = _mm256_mulhrs_epi16(chroma, _mm256_set1_epi16(factor));
            _mm256_add_epi16(_mm256_add_epi16(luma, chroma), fraction)
        };
        let green = |pairs| {
            let sum = _mm256_madd_epi16(pairs, _mm256_set1_epi32(cast(GREEN)));
            _mm256_srai_epi32::<16>(_mm256_add_epi32(sum, _mm256_set1_epi32(0x8000)))
        };
        let green = _mm256_packs_epi32(
            green(_mm256_unpacklo_epi16(cb, cr)),
            green(_mm256_unpackhi_epi16(cb, cr)),
        );
        let green = _mm256_add_epi16(_mm256_sub_epi16(luma, cr), green);
        [plus(cr, RED_CR), green, plus(cb, BLUE_CB)]
    }
}
