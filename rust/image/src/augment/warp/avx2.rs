//! The warp kernel for AVX2. A vector holds four neighbouring pixels of four channels.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{BIAS, FRACTION, Line, split};

/// Fills `out`, whose length is a multiple of four. Pixels beyond the part of the line that shows
/// the source get arbitrary values.
#[target_feature(enable = "avx2")]
pub fn sample(line: &Line, out: &mut [[u8; 4]]) {
    match line.linear {
        true => sample_rows::<1, 3>(line, out),
        false => sample_rows::<0, 4>(line, out),
    }
}

#[target_feature(enable = "avx2")]
fn sample_rows<const FIRST: usize, const END: usize>(line: &Line, out: &mut [[u8; 4]]) {
    let &Line {
        pixels,
        stride,
        start: [mut x, mut y],
        step,
        weights,
        ..
    } = line;
    let last = pixels[3 * stride + 4..].len();
    let mut products = || {
        let ((left, x_phase), (top, y_phase)) = (split(x), split(y));
        (x, y) = (x + step[0], y + step[1]);
        let corner = top.wrapping_mul(stride).wrapping_add(left).min(last);
        let mut columns = _mm256_setzero_si256();
        #[expect(clippy::needless_range_loop, reason = "`skip` is not inlined here")]
        for tap in FIRST..END {
            let weight = weights[y_phase][tap];
            // SAFETY: `corner` is at most `last`, which leaves three rows and four pixels.
            let row =
                unsafe { _mm256_loadu_si256(pixels.as_ptr().add(corner + tap * stride).cast()) };
            let product = _mm256_mulhrs_epi16(row, _mm256_set1_epi64x(cast(weight)));
            columns = _mm256_add_epi16(columns, product);
        }
        _mm256_mulhrs_epi16(columns, cast(weights[x_phase]))
    };
    let add_halves = |a, b| {
        let swapped = _mm256_permute2x128_si256::<0x21>(a, b);
        _mm256_add_epi16(_mm256_blend_epi32::<0xf0>(a, b), swapped)
    };
    for out in out.as_chunks_mut::<4>().0 {
        let [a, b, c, d] = [products(), products(), products(), products()];
        let (even, odd) = (add_halves(a, c), add_halves(b, d));
        let sums = _mm256_add_epi16(
            _mm256_unpacklo_epi64(even, odd),
            _mm256_unpackhi_epi64(even, odd),
        );
        let sums = _mm256_add_epi16(sums, _mm256_set1_epi16(BIAS));
        let [low, high]: [__m128i; 2] = cast(_mm256_srai_epi16::<{ FRACTION as i32 }>(sums));
        *out = cast(_mm_packus_epi16(low, high));
    }
}
