//! The weights of the bicubic and Lanczos filters, positioned as in Pillow.
//!
//! A small crop spends much of its time here, so the loops run across `LANES` outputs and use only
//! operations that vectorise.

use std::array::from_fn;
use std::f32::consts::PI;

use super::{BITS, Block, LANES};
use crate::{Axis, Filter};

/// Adding this to a small float leaves the nearest integer in the low bits of the result.
const ROUNDER: f32 = (3 << 22) as f32;
/// Positions are fixed point, with 32 fractional bits.
const PIXEL: f64 = (1u64 << 32) as f64;

/// Every output has the same number of taps. The last output is repeated to fill its block.
#[derive(Default)]
pub struct Taps {
    /// Half the number of taps.
    pub pairs: usize,
    /// Each output's first source pixel, counted from the start of the axis's span.
    pub firsts: Vec<u32>,
    /// For every `LANES` outputs, a block for each pair of taps. Taps beyond the span are zero.
    pub weights: Vec<Block>,
    running_totals: Vec<[f32; LANES]>,
}

impl Taps {
    pub fn memory_usage(&self) -> usize {
        self.firsts.capacity() * size_of::<u32>()
            + self.weights.capacity() * size_of::<Block>()
            + self.running_totals.capacity() * size_of::<[f32; LANES]>()
    }

    /// Returns the weights of the `LANES` outputs from `index * LANES`.
    #[inline(always)]
    pub fn blocks(&self, index: usize) -> &[Block] {
        &self.weights[index * self.pairs..][..self.pairs]
    }

    /// Computes the taps of each output, in reverse order if `backwards` is set. Each output's
    /// first pixel is a multiple of `alignment`, which is 1 or 2.
    #[inline(always)]
    pub fn fill(&mut self, axis: &Axis, backwards: bool, alignment: usize) {
        match axis.filter {
            Filter::Lanczos => self.fill_with(lanczos, axis, backwards, alignment),
            _ => self.fill_with(bicubic, axis, backwards, alignment),
        }
    }

    #[inline(always)]
    fn fill_with(
        &mut self,
        filter: impl Fn(f32) -> f32,
        axis: &Axis,
        backwards: bool,
        alignment: usize,
    ) {
        let (span, scale, radius) = (axis.span(), axis.scale(), axis.radius());
        let count = (2.0 * radius).ceil() as usize + alignment - 1;
        self.pairs = count.min(span.len()).div_ceil(2);
        let blocks = axis.size.div_ceil(LANES);
        self.firsts.resize(blocks * LANES, 0);
        self.weights.resize(blocks * self.pairs, Block::default());
        self.running_totals.resize(2 * self.pairs, [0.0; LANES]);
        // The whole part of an output's position is the first pixel that its filter reaches.
        let origin = axis.start - span.start as f64 + scale / 2.0 + 0.5 - radius;
        let (origin, step) = ((origin * PIXEL) as i64, (scale * PIXEL).round() as i64);
        let (last, length) = (axis.size as i64 - 1, span.len() as i32);
        let (radius, inverse_width) = (radius as f32, 1.0 / scale.max(1.0) as f32);
        let outputs = self.firsts.as_chunks_mut::<LANES>().0.iter_mut();
        for (block, (firsts, weights)) in
            outputs.zip(self.weights.chunks_mut(self.pairs)).enumerate()
        {
            let (mut distances, mut remaining) = ([0.0; LANES], [0; LANES]);
            for lane in 0..LANES {
                let index = last.min((block * LANES + lane) as i64);
                let position = origin + if backwards { last - index } else { index } * step;
                let whole = (position >> 32) as i32;
                let fraction = (position as u32 >> 8) as i32 as f32 / (1 << 24) as f32;
                let first = whole.min(length - 1).max(0) & -(alignment as i32);
                firsts[lane] = first as u32;
                distances[lane] = (first - whole + 1) as f32 - radius - fraction;
                remaining[lane] = length - first;
            }
            let mut totals = [0.0; LANES];
            for (tap, running_totals) in (0..).zip(&mut self.running_totals) {
                for lane in 0..LANES {
                    let height = filter(((distances[lane] + tap as f32) * inverse_width).abs());
                    totals[lane] += if tap < remaining[lane] { height } else { 0.0 };
                }
                *running_totals = totals;
            }
            // Rounding the running total, not each weight, keeps the sum exact.
            let gains: [f32; LANES] = from_fn(|lane| (1 << BITS) as f32 / totals[lane]);
            let mut previous = [ROUNDER.to_bits(); LANES];
            for (weights, [even, odd]) in weights.iter_mut().zip(self.running_totals.as_chunks().0)
            {
                let mut packed = [0u32; LANES];
                for lane in 0..LANES {
                    let even = (even[lane] * gains[lane] + ROUNDER).to_bits();
                    let odd = (odd[lane] * gains[lane] + ROUNDER).to_bits();
                    packed[lane] =
                        even.wrapping_sub(previous[lane]) & 0xFFFF | odd.wrapping_sub(even) << 16;
                    previous[lane] = odd;
                }
                *weights = bytemuck::cast(packed);
            }
        }
    }
}

/// Keys's cubic with a = -0.5, at a distance `x` from the centre.
#[inline(always)]
fn bicubic(x: f32) -> f32 {
    let inner = (1.5 * x - 2.5) * x * x + 1.0;
    let outer = ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0;
    let height = if x < 1.0 { inner } else { outer };
    if x < 2.0 { height } else { 0.0 }
}

/// sinc(x) sinc(x / 3), at a distance `x` from the centre. The C library's sine would be slower,
/// and would differ between platforms.
#[inline(always)]
fn lanczos(x: f32) -> f32 {
    let angle = x * (PI / 3.0);
    let square = angle * angle;
    // This is Taylor's series for sin(angle) / angle.
    let mut window = 1.0;
    for divisor in [
        16 * 17,
        14 * 15,
        12 * 13,
        10 * 11,
        8 * 9,
        6 * 7,
        4 * 5,
        2 * 3,
    ] {
        window = 1.0 - window * (square * (1.0 / divisor as f32));
    }
    // The other factor follows from sin(3a) = 3 sin(a) - 4 sin(a)^3.
    let height = window * window * (1.0 - 4.0 / 3.0 * square * window * window);
    if x < 3.0 { height } else { 0.0 }
}
