//! The steps that mix neighbouring pixels.
//!
//! Each treats a plane as one long row, in which the pixel below is a stride away. The loops are
//! then equally fast for narrow and wide pictures.

use super::color::{blend, high_product};
use super::{MAX_BLUR_RADIUS, Shape};
use crate::Simd;
use crate::simd::scratch;

/// The number of sums that a blur keeps in registers.
const LANES: usize = 128;

/// Blends each plane with a smoothed copy, as Pillow does. The outermost pixels stay as they are.
pub fn sharpen(simd: Simd, colors: &mut [u8], shape: Shape, factor: f32, spare: &mut Vec<u8>) {
    let Shape { width, height, .. } = shape;
    if width < 3 || height < 3 {
        return;
    }
    let source = scratch(spare, shape.pixels());
    for plane in colors.chunks_exact_mut(shape.pixels()) {
        source.copy_from_slice(plane);
        let inner = &mut plane[width + 1..(height - 1) * width - 1];
        simd.run_widest(
            #[inline(always)]
            || sharpen_inner(source, width, factor, inner),
        );
        for start in (0..plane.len()).step_by(width) {
            plane[start] = source[start];
            plane[start + width - 1] = source[start + width - 1];
        }
    }
}

#[inline(always)]
fn sharpen_inner(source: &[u8], width: usize, factor: f32, out: &mut [u8]) {
    let length = out.len();
    let row = |y: usize| [0, 1, 2].map(|x| &source[y * width + x..][..length]);
    let rows = [row(0), row(1), row(2)];
    for at in 0..length {
        let centre = rows[1][1][at];
        let mut sum = 4 * u16::from(centre) + 6;
        for neighbours in rows.as_flattened() {
            sum += u16::from(neighbours[at]);
        }
        out[at] = blend((sum / 13).into(), centre.into(), factor);
    }
}

/// Returns a Gaussian's weights from the centre outwards, as fractions of 65536, without trailing
/// zeros. The centre's is halved, because `weigh` counts that sample twice.
pub fn gaussian(sigma: f32, radius: usize) -> Vec<u16> {
    let density = |distance: usize| (-0.5 * (distance as f64 / f64::from(sigma)).powi(2)).exp();
    let sides = (1..=radius.min(MAX_BLUR_RADIUS)).map(density);
    let total = 1.0 + 2.0 * sides.clone().sum::<f64>();
    let sides = sides.map(|density| (65536.0 * density / total).round() as u16);
    let mut weights = vec![0];
    weights.extend(sides.take_while(|&weight| weight > 0));
    weights[0] = 32768 - weights.iter().sum::<u16>();
    weights
}

/// Filters each plane along both axes, with reflected edges. Samples are 9.7 fixed point meanwhile.
pub fn blur(simd: Simd, colors: &mut [u8], shape: Shape, weights: &[u16], sums: &mut Vec<u16>) {
    let Shape { width, height, .. } = shape;
    let radius = weights.len() - 1;
    if radius == 0 {
        return;
    }
    let stride = width + 2 * radius;
    // Both passes round their products down. This makes up for that, and rounds the result.
    let bias = 64 + weights.len().min(63) as u16;
    let length = (height * stride + 2 * radius).next_multiple_of(LANES) + LANES;
    let (padded, columns) =
        scratch(sums, 2 * (length + radius * stride)).split_at_mut(length + 2 * radius * stride);
    for plane in colors.chunks_exact_mut(shape.pixels()) {
        simd.run_widest(
            #[inline(always)]
            || {
                pad(plane, shape, radius, padded);
                weigh(padded, stride, weights, columns);
                weigh(
                    columns,
                    1,
                    weights,
                    &mut padded[..height * stride + LANES - 1],
                );
                for (row, sums) in plane.chunks_exact_mut(width).zip(padded.chunks(stride)) {
                    for (sample, &sum) in row.iter_mut().zip(sums) {
                        *sample = ((sum + bias) >> 7) as u8;
                    }
                }
            },
        )
    }
}

/// Copies a plane to fixed point, with `radius` reflected pixels on each side.
#[inline(always)]
fn pad(plane: &[u8], shape: Shape, radius: usize, out: &mut [u16]) {
    let Shape { width, height, .. } = shape;
    let stride = width + 2 * radius;
    for (row, out) in (plane.chunks_exact(width)).zip(out.chunks_exact_mut(stride).skip(radius)) {
        for (out, &sample) in out[radius..].iter_mut().zip(row) {
            *out = u16::from(sample) << 7;
        }
    }
    for distance in 1..=radius {
        let inwards = reflect(distance, width);
        for row in out[radius * stride..][..height * stride].chunks_exact_mut(stride) {
            row[radius - distance] = row[radius + inwards];
            row[radius + width - 1 + distance] = row[radius + width - 1 - inwards];
        }
    }
    for distance in 1..=radius {
        let (inwards, last) = (reflect(distance, height), radius + height - 1);
        for (from, to) in [
            (radius + inwards, radius - distance),
            (last - inwards, last + distance),
        ] {
            out.copy_within(from * stride..(from + 1) * stride, to * stride);
        }
    }
}

/// Returns how far inside an edge the pixel lies that shows at `distance` outside it.
#[inline(always)]
fn reflect(distance: usize, size: usize) -> usize {
    let period = (2 * (size - 1)).max(1);
    (distance % period).min(period - distance % period)
}

/// Fills the whole groups of `LANES` in `out` with weighted sums of samples that lie `step` apart.
#[inline(always)]
fn weigh(samples: &[u16], step: usize, weights: &[u16], out: &mut [u16]) {
    let reach = (weights.len() - 1) * step;
    for (group, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let centre = group * LANES + reach;
        let mut sums = [0; LANES];
        for (distance, &weight) in weights.iter().enumerate() {
            let before = &samples[centre - distance * step..][..LANES];
            let after = &samples[centre + distance * step..][..LANES];
            for lane in 0..LANES {
                // Lanes beyond the plane hold leftovers, whose sums may overflow and are not used.
                let pair = before[lane].wrapping_add(after[lane]);
                sums[lane] = high_product(pair, weight).wrapping_add(sums[lane]);
            }
        }
        *out = sums;
    }
}
