//! The resize kernels for any processor. `resize` is the algorithm of `avx2` on 128-bit vectors.

use std::array::from_fn;

use bytemuck::cast;
use wide::{i16x8, u8x16, u16x8};

use super::{BAND, Band, bias};

/// Resizes a band into `out`, which has `BAND` equally long rows. `samples` is working memory.
pub fn resize(band: &Band, samples: &mut [u16], out: &mut [u8]) {
    // The first half holds strips of `BAND` rows by 16 columns, and the second their transposes.
    let (strips, columns) = samples.split_at_mut(samples.len() / 2);
    let strips = strips.as_chunks_mut().0.as_chunks_mut::<BAND>().0;
    for (lane, y) in band.outputs.clone().enumerate() {
        let (first, weights) = band.vertical.of(y);
        let rows = &band.rows[first - band.top..];
        match weights.len() {
            2 => vertical(&rows[..2], &weights[..2], lane, strips),
            3 => vertical(&rows[..3], &weights[..3], lane, strips),
            _ => vertical(rows, weights, lane, strips),
        }
    }
    let columns = columns.as_chunks_mut::<BAND>().0;
    for (strip, columns) in strips.iter().zip(columns.as_chunks_mut::<16>().0) {
        for (top, left) in [(0, 0), (0, 1), (8, 0), (8, 1)] {
            let rows = from_fn(|row| cast::<_, [i16x8; 2]>(strip[top + row])[left]);
            for (x, part) in i16x8::transpose(rows).into_iter().enumerate() {
                columns[8 * left + x][top..top + 8].copy_from_slice(&cast::<_, [u16; 8]>(part));
            }
        }
    }
    match band.horizontal.count {
        2 => horizontal(band, 2, columns, out),
        3 => horizontal(band, 3, columns, out),
        count => horizontal(band, count, columns, out),
    }
}

type Sums = [u16x8; 2];

#[inline(always)]
fn add_product(sums: Sums, samples: Sums, weight: u16) -> Sums {
    from_fn(|half| sums[half] + samples[half].mul_keep_high(u16x8::splat(weight)))
}

#[inline(always)]
fn vertical(rows: &[&[u8]], weights: &[u16], lane: usize, strips: &mut [[[u16; 16]; BAND]]) {
    for (index, strip) in strips.iter_mut().enumerate() {
        let mut sums = [u16x8::splat(bias(weights.len())); 2];
        for (row, &weight) in rows.iter().zip(weights) {
            let bytes = u8x16::new(row.as_chunks().0[index]);
            let samples = [
                u16x8::from_u8x16_low(bytes) << 8,
                u16x8::from_u8x16_high(bytes) << 8,
            ];
            sums = add_product(sums, samples, weight);
        }
        strip[lane % BAND] = cast(sums);
    }
}

#[inline(always)]
fn horizontal(band: &Band, count: usize, columns: &[[u16; BAND]], out: &mut [u8]) {
    let (taps, stride) = (band.horizontal, out.len() / BAND);
    let start = [u16x8::splat(bias(count) + 128); 2];
    let groups = taps
        .first_pixels
        .chunks(16)
        .zip(taps.weights.chunks(16 * count));
    let mut sums = [start; 16];
    for (group, (first_pixels, weights)) in groups.enumerate() {
        let outputs = first_pixels.iter().zip(weights.chunks_exact(count));
        for (sum, (&first, weights)) in sums.iter_mut().zip(outputs) {
            *sum = start;
            for (&column, &weight) in columns[first..first + count].iter().zip(weights) {
                *sum = add_product(*sum, cast(column), weight);
            }
        }
        for half in [0, 1] {
            let pair =
                |x: usize| sums[2 * x][half] >> 8 | sums[2 * x + 1][half] & u16x8::splat(0xFF00);
            let rows = i16x8::transpose(from_fn(|x| cast::<u16x8, _>(pair(x))));
            for (lane, row) in rows.into_iter().enumerate() {
                let at = (8 * half + lane) * stride + group * 16;
                let bytes = row.to_array().map(i16::to_le_bytes);
                out[at..at + 16].copy_from_slice(bytes.as_flattened());
            }
        }
    }
}

/// Like `resize`, but with exact 32-bit sums, for filters with very many taps.
pub fn resize_wide(band: &Band, samples: &mut [u16], out: &mut [u8]) {
    let stride = out.len() / BAND;
    let mut sums = vec![0u32; band.rows[0].len()];
    for (lane, y) in band.outputs.clone().enumerate() {
        let (first, weights) = band.vertical.of(y);
        sums.fill(128);
        for (row, &weight) in band.rows[first - band.top..].iter().zip(weights) {
            for (sum, &sample) in sums.iter_mut().zip(*row) {
                *sum += u32::from(sample) * u32::from(weight);
            }
        }
        for (sample, sum) in samples.iter_mut().zip(&sums) {
            *sample = (sum >> 8) as u16;
        }
        for x in 0..band.horizontal.first_pixels.len() {
            let (first, weights) = band.horizontal.of(x);
            let products = samples[first..].iter().zip(weights);
            let sum: u32 = products.map(|(&a, &b)| u32::from(a) * u32::from(b)).sum();
            out[lane * stride + x] = ((sum + (1 << 23)) >> 24) as u8;
        }
    }
}
