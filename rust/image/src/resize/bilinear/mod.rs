//! Antialiased bilinear resizing, one band of output rows at a time.
//!
//! Between the vertical and the horizontal pass, samples are 8.8 fixed point.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod taps;

use std::ops::Range;

use super::{Emit, PAD, RowSource};
use crate::simd::{dispatch, scratch};
use crate::{Simd, View};
use taps::Taps;

/// The number of output rows in a band. One column of a band fills a vector of 16-bit samples.
const BAND: usize = 16;
/// With more taps than this, truncating the products to 16 bits would add up to a visible error.
const MAX_16_BIT_TAPS: usize = 64;

/// What a kernel needs to resize one plane of one band.
struct Band<'a> {
    /// The source rows that the band reads, starting at row `top` of the vertical span. All have
    /// the same length.
    rows: &'a [&'a [u8]],
    top: usize,
    /// The band's output rows, at most `BAND`.
    outputs: Range<usize>,
    vertical: &'a Taps,
    horizontal: &'a Taps,
}

#[derive(Default)]
pub struct Bilinear {
    vertical: Taps,
    horizontal: Taps,
    ring: Vec<u8>,
    samples: Vec<u16>,
    band: Vec<u8>,
}

impl Bilinear {
    pub fn memory_usage(&self) -> usize {
        let weights = self.vertical.weights.capacity() + self.horizontal.weights.capacity();
        self.ring.len() + 2 * (self.samples.len() + weights) + self.band.len()
    }

    pub fn resize(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        simd.run(
            #[inline(always)]
            || {
                self.horizontal.fill(&view.x, view.x.reversed);
                self.vertical.fill(&view.y, false);
            },
        );
        let (vertical, horizontal) = (&self.vertical, &self.horizontal);
        let (columns, first_row, planes) = (view.x.span(), view.y.span().start, source.planes());
        let stride = columns.len().next_multiple_of(PAD);
        let out_stride = view.x.size.next_multiple_of(PAD);
        let bands = (0..view.y.size)
            .step_by(BAND)
            .map(|start| start..view.y.size.min(start + BAND));
        let source_rows = |outputs: &Range<usize>| {
            vertical.first_pixels[outputs.start]
                ..vertical.first_pixels[outputs.end - 1] + vertical.count
        };
        let slots = bands
            .clone()
            .map(|band| source_rows(&band).len())
            .fold(1, Ord::max);
        let ring = scratch(&mut self.ring, slots * planes * stride);
        let is_wide = vertical.count.max(horizontal.count) > MAX_16_BIT_TAPS;
        let sample_rows = if is_wide { 1 } else { 2 * BAND };
        let samples = scratch(&mut self.samples, sample_rows * stride);
        let out = scratch(&mut self.band, planes * BAND * out_stride);
        let mut next_row = 0;
        for outputs in bands {
            let needed = source_rows(&outputs);
            for y in next_row.max(needed.start)..needed.end {
                let slot = &mut ring[y % slots * planes * stride..][..planes * stride];
                source.read(simd, first_row + y, columns.clone(), slot);
            }
            next_row = needed.end;
            let mut rows = Vec::with_capacity(needed.len());
            for (plane, out) in out.chunks_mut(BAND * out_stride).enumerate() {
                let row = |y| &ring[(y % slots * planes + plane) * stride..][..stride];
                rows.clear();
                rows.extend(needed.clone().map(row));
                let band = Band {
                    rows: &rows,
                    top: needed.start,
                    outputs: outputs.clone(),
                    vertical,
                    horizontal,
                };
                if is_wide {
                    portable::resize_wide(&band, samples, out);
                } else {
                    dispatch!(simd, resize(&band, samples, out));
                }
            }
            for (index, y) in outputs.enumerate() {
                emit(y, &out[index * out_stride..], BAND * out_stride);
            }
        }
    }
}

/// The initial value of a sum of `taps` products. It compensates for rounding each product down.
fn bias(taps: usize) -> u16 {
    taps as u16 / 2 + 1
}
