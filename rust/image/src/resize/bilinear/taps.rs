//! The weights of an antialiased bilinear (triangle) filter, positioned as in Pillow.

use crate::Axis;

/// The sum of the weights of one output pixel.
const UNIT: f32 = 65535.0;

/// Every output pixel has the same number of taps, so that the kernels never branch on it.
#[derive(Default)]
pub struct Taps {
    pub count: usize,
    /// Each output's first source pixel, counted from the start of the axis's span.
    pub first_pixels: Vec<usize>,
    pub weights: Vec<u16>,
}

impl Taps {
    /// Computes the taps of each output pixel, in reverse order if `backwards` is set.
    #[inline(always)]
    pub fn fill(&mut self, axis: &Axis, backwards: bool) {
        let (span, scale) = (axis.span(), axis.scale());
        let radius = scale.max(1.0);
        let count = ((2.0 * radius).ceil() as usize).min(span.len());
        self.count = count;
        self.first_pixels.resize(axis.size, 0);
        self.weights.resize(axis.size * count, 0);
        let origin = axis.start - span.start as f64 + scale / 2.0 - 0.5;
        let max_start = (span.len() - count) as i64;
        let outputs = self
            .first_pixels
            .iter_mut()
            .zip(self.weights.chunks_mut(count));
        for (index, (first, weights)) in outputs.enumerate() {
            let index = if backwards {
                axis.size - 1 - index
            } else {
                index
            };
            let centre = origin + index as i64 as f64 * scale;
            let start = ((centre - radius + 1.0) as i64).clamp(0, max_start);
            *first = start as usize;
            let (offset, radius) = ((start as f64 - centre) as f32, radius as f32);
            let height = |tap: i32| (radius - (offset + tap as f32).abs()).max(0.0);
            let gain = UNIT / (0..count as i32).map(height).sum::<f32>();
            // Rounding the running total, not each weight, keeps the sum exact.
            let (mut total, mut previous_rounded) = (0.0, 0);
            for (tap, weight) in (0..).zip(weights) {
                total += height(tap);
                let rounded_total = (total * gain + 0.5) as u16;
                *weight = rounded_total - previous_rounded;
                previous_rounded = rounded_total;
            }
        }
    }

    /// Returns the first source pixel and the weights of output `index`.
    #[inline(always)]
    pub fn of(&self, index: usize) -> (usize, &[u16]) {
        let weights = &self.weights[index * self.count..][..self.count];
        (self.first_pixels[index], weights)
    }
}
