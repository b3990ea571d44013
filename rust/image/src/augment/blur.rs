//! A Gaussian blur with reflected edges, as torchvision's.
//!
//! The passes treat a padded plane as one long row, so they are equally fast at any width.

use super::words::{MAX_LANES, Words, with_words};
use super::{MAX_BLUR_RADIUS, Shape};
use crate::Simd;
use crate::simd::scratch;

/// The number of fractional bits in a sample between the passes. Two samples then fit in 15 bits.
const FRACTION: u32 = 6;
/// The number of vectors that are summed at once, which share the checks of bounds.
const GROUP: usize = 4;

/// Returns a Gaussian's weights from the centre outwards, as fractions of 32768, without trailing
/// zeros. The centre's is halved, because the passes count that sample twice.
fn gaussian(sigma: f32, radius: usize) -> Vec<i16> {
    let density = |distance: usize| {
        let z = distance as f64 / f64::from(sigma);
        libm::exp(-0.5 * z * z)
    };
    let sides = (1..=radius.min(MAX_BLUR_RADIUS)).map(density);
    let total = 1.0 + 2.0 * sides.clone().sum::<f64>();
    let sides = sides.map(|density| (32768.0 * density / total).round() as i16);
    let mut weights = vec![0];
    weights.extend(sides.take_while(|&weight| weight > 0));
    weights[0] = 16384 - weights.iter().sum::<i16>();
    weights
}

/// Holds the working memory.
#[derive(Default)]
pub struct Blur {
    padded: Vec<u8>,
    sums: Vec<i16>,
}

impl Blur {
    pub fn run(&mut self, simd: Simd, colors: &mut [u8], shape: Shape, sigma: f32, radius: usize) {
        let weights = gaussian(sigma, radius);
        let radius = weights.len() - 1;
        if radius == 0 {
            return;
        }
        let stride = shape.width + 2 * radius;
        let length = (shape.height * stride).next_multiple_of(GROUP * MAX_LANES);
        let padded = scratch(&mut self.padded, length + 2 * radius * stride);
        let sums = scratch(&mut self.sums, length + 2 * radius);
        for plane in colors.chunks_exact_mut(shape.pixels()) {
            pad(plane, shape, radius, padded);
            with_words!(
                simd,
                vertical(padded, stride, &weights, &mut sums[..length])
            );
            with_words!(simd, horizontal(sums, &weights, &mut padded[..length]));
            for (row, blurred) in plane
                .chunks_exact_mut(shape.width)
                .zip(padded.chunks(stride))
            {
                row.copy_from_slice(&blurred[..shape.width]);
            }
        }
    }

    pub fn memory_usage(&self) -> usize {
        self.padded.len() + 2 * self.sums.len()
    }
}

/// Copies a plane, with `radius` reflected pixels on each side.
fn pad(plane: &[u8], shape: Shape, radius: usize, out: &mut [u8]) {
    let Shape { width, height, .. } = shape;
    let stride = width + 2 * radius;
    let out = &mut out[..(height + 2 * radius) * stride];
    for (y, out) in out.chunks_exact_mut(stride).enumerate() {
        let start = reflect(y.abs_diff(radius), height) * width;
        out[radius..][..width].copy_from_slice(&plane[start..][..width]);
    }
    for distance in 1..=radius {
        let inwards = reflect(distance, width);
        for row in out.chunks_exact_mut(stride) {
            row[radius - distance] = row[radius + inwards];
            row[radius + width - 1 + distance] = row[radius + width - 1 - inwards];
        }
    }
}

/// Returns the pixel that shows at `index` when `size` pixels are reflected again and again.
fn reflect(index: usize, size: usize) -> usize {
    if index < size {
        return index;
    }
    let period = (2 * (size - 1)).max(1);
    (index % period).min(period - index % period)
}

#[inline(always)]
fn vertical<W: Words>(samples: &[u8], stride: usize, weights: &[i16], out: &mut [i16]) {
    let (length, reach) = (GROUP * W::LANES, (weights.len() - 1) * stride);
    for (group, out) in out.chunks_exact_mut(length).enumerate() {
        let (centre, mut sums) = (group * length + reach, [W::splat(0); GROUP]);
        for (distance, &weight) in weights.iter().enumerate() {
            let above = &samples[centre - distance * stride..][..length];
            let below = &samples[centre + distance * stride..][..length];
            for (index, sum) in sums.iter_mut().enumerate() {
                let at = index * W::LANES;
                let pair = W::load_bytes(above, at) + W::load_bytes(below, at);
                *sum = *sum + pair.shift_left(FRACTION).scale(W::splat(weight));
            }
        }
        for (index, sum) in sums.iter().enumerate() {
            sum.store(out, index * W::LANES);
        }
    }
}

#[inline(always)]
fn horizontal<W: Words>(samples: &[i16], weights: &[i16], out: &mut [u8]) {
    let (length, reach) = (GROUP * W::LANES, weights.len() - 1);
    for (group, out) in out.chunks_exact_mut(length).enumerate() {
        let half = W::splat(1 << (FRACTION - 1));
        let (centre, mut sums) = (group * length + reach, [half; GROUP]);
        for (distance, &weight) in weights.iter().enumerate() {
            let left = &samples[centre - distance..][..length];
            let right = &samples[centre + distance..][..length];
            for (index, sum) in sums.iter_mut().enumerate() {
                let at = index * W::LANES;
                *sum = *sum + (W::load(left, at) + W::load(right, at)).scale(W::splat(weight));
            }
        }
        for (index, sum) in sums.iter().enumerate() {
            sum.shift_right(FRACTION).store_bytes(out, index * W::LANES);
        }
    }
}
