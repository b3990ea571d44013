//! The resize kernel for AVX2.
//!
//! After the vertical pass the band is transposed, so that each column is one vector. The
//! horizontal pass is then as simple as the vertical one for any number of taps, and a flip costs
//! nothing.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{BAND, Band, PAD, bias, taps::Taps};
use crate::simd::x86::{load, load_half, store};

/// The offset of each group of eight columns after `unpacklo` and `unpackhi`, which work within
/// each 128-bit half.
const UNPACKED_OFFSETS: [usize; 4] = [0, 16, 8, 24];

#[target_feature(enable = "avx2")]
pub fn resize(band: &Band, samples: &mut [u16], out: &mut [u8]) {
    // The first half holds strips of `BAND` rows by `PAD` columns, and the second their transposes.
    let (strips, columns) = samples.split_at_mut(samples.len() / 2);
    let strips = strips.as_chunks_mut().0;
    for (lane, y) in band.outputs.clone().enumerate() {
        let (first, weights) = band.vertical.of(y);
        let rows = &band.rows[first - band.top..];
        match weights.len() {
            2 => vertical(rows, &weights[..2], lane, strips),
            3 => vertical(rows, &weights[..3], lane, strips),
            4 => vertical(rows, &weights[..4], lane, strips),
            _ => vertical(rows, weights, lane, strips),
        }
    }
    for (strip, columns) in strips.iter().zip(columns.as_chunks_mut().0) {
        transpose_strip(strip, columns);
    }
    let (columns, taps) = (columns.as_chunks().0, band.horizontal);
    match taps.count {
        2 => horizontal::<2>(columns, taps, out),
        3 => horizontal::<3>(columns, taps, out),
        4 => horizontal::<4>(columns, taps, out),
        _ => horizontal::<0>(columns, taps, out),
    }
}

type Strip = [u16; BAND * PAD];

#[inline]
#[target_feature(enable = "avx2")]
fn vertical(rows: &[&[u8]], weights: &[u16], lane: usize, strips: &mut [Strip]) {
    let rows = &rows[..weights.len()];
    let (start, zero) = (
        _mm256_set1_epi16(bias(weights.len()) as i16),
        _mm256_setzero_si256(),
    );
    for (index, strip) in strips.iter_mut().enumerate() {
        let (mut low, mut high) = (start, start);
        for (row, &weight) in rows.iter().zip(weights) {
            let bytes = load(&row.as_chunks::<PAD>().0[index], 0);
            let weight = _mm256_set1_epi16(weight as i16);
            low = add_product(low, _mm256_unpacklo_epi8(zero, bytes), weight);
            high = add_product(high, _mm256_unpackhi_epi8(zero, bytes), weight);
        }
        store(strip, lane % BAND * PAD, low);
        store(strip, lane % BAND * PAD + 16, high);
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn transpose_strip(strip: &Strip, columns: &mut Strip) {
    for (group, offset) in UNPACKED_OFFSETS.into_iter().enumerate() {
        let mut rows = [_mm256_setzero_si256(); 8];
        for (lane, row) in rows.iter_mut().enumerate() {
            let at = lane * PAD + offset;
            *row = _mm256_set_m128i(load_half(strip, at + 8 * PAD), load_half(strip, at));
        }
        for (x, column) in transpose(rows).into_iter().enumerate() {
            store(columns, (group * 8 + x) * BAND, column);
        }
    }
}

/// `COUNT` is the number of taps, or 0 if that is known only at run time.
#[target_feature(enable = "avx2")]
fn horizontal<const COUNT: usize>(columns: &[[u16; BAND]], taps: &Taps, out: &mut [u8]) {
    let count = if COUNT == 0 { taps.count } else { COUNT };
    let start = _mm256_set1_epi16(bias(count) as i16 + 128);
    let stride = out.len() / BAND;
    let groups = taps
        .first_pixels
        .chunks(16)
        .zip(taps.weights.chunks(16 * count));
    let mut sums = [start; 16];
    for (group, (first_pixels, weights)) in groups.enumerate() {
        let outputs = first_pixels.iter().zip(weights.chunks_exact(count));
        for (sum, (&first, weights)) in sums.iter_mut().zip(outputs) {
            *sum = start;
            for (column, &weight) in columns[first..first + count].iter().zip(weights) {
                *sum = add_product(*sum, load(column, 0), _mm256_set1_epi16(weight as i16));
            }
        }
        let mut pairs = [start; 8];
        for (pair, [even, odd]) in pairs.iter_mut().zip(sums.as_chunks().0) {
            let odd = _mm256_and_si256(*odd, _mm256_set1_epi16(-256));
            *pair = _mm256_or_si256(_mm256_srli_epi16::<8>(*even), odd);
        }
        for (lane, rows) in transpose(pairs).into_iter().enumerate() {
            let [upper, lower]: [__m128i; 2] = cast(rows);
            store(out, lane * stride + group * 16, upper);
            store(out, (lane + 8) * stride + group * 16, lower);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_product(sum: __m256i, samples: __m256i, weight: __m256i) -> __m256i {
    _mm256_add_epi16(sum, _mm256_mulhi_epu16(samples, weight))
}

/// Transposes the 8 by 8 words in each half of eight vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose(rows: [__m256i; 8]) -> [__m256i; 8] {
    let (mut words, mut pairs, mut out) = (rows, rows, rows);
    for i in 0..4 {
        words[i] = _mm256_unpacklo_epi16(rows[2 * i], rows[2 * i + 1]);
        words[i + 4] = _mm256_unpackhi_epi16(rows[2 * i], rows[2 * i + 1]);
    }
    for i in [0, 1, 4, 5] {
        let from = i + i % 2;
        pairs[i] = _mm256_unpacklo_epi32(words[from], words[from + 1]);
        pairs[i + 2] = _mm256_unpackhi_epi32(words[from], words[from + 1]);
    }
    for i in 0..4 {
        out[2 * i] = _mm256_unpacklo_epi64(pairs[2 * i], pairs[2 * i + 1]);
        out[2 * i + 1] = _mm256_unpackhi_epi64(pairs[2 * i], pairs[2 * i + 1]);
    }
    out
}
