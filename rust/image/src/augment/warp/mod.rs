//! Affine warps, which follow Pillow's: the same cubic, edges and rounding down.
//!
//! Positions are fixed point with 16 fractional bits. Every filter fills the same pixels, so a mask
//! stays aligned with its picture.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod weights;

use std::array::from_fn;
use std::ops::Range;

use super::Shape;
use super::words::{MAX_LANES, Words, with_words};
use crate::simd::{dispatch, scratch};
use crate::{Filter, Simd};
use weights::{CUBIC, LINEAR, Weights};

const ONE: i64 = 1 << 16;
/// The number of repeated pixels around the source, which is as far as the cubic reaches.
const MARGIN: usize = 2;
/// The number of fractional bits in a sample while it is filtered.
const FRACTION: u32 = 6;
/// What eight rounded products can lose. Adding it keeps an even area at its level.
const BIAS: i16 = 3;

/// An x and a y in the source.
type Position = [i64; 2];
/// Up to four channels, in fixed point.
type Pixel = [i16; 4];

pub struct Warp {
    shape: Shape,
    /// The position of the first output pixel, and the steps to the next column and the next row.
    origin: Position,
    across: Position,
    down: Position,
    filter: Filter,
    fill: [u8; 4],
}

impl Warp {
    pub fn new(shape: Shape, matrix: [f64; 6], filter: Filter, fill: [u8; 4]) -> Self {
        let fixed = |value: f64, limit: i64| {
            ((value * ONE as f64 + 0.5).floor() as i64).clamp(-limit * ONE, limit * ONE)
        };
        let [a, b, c, d, e, f] = matrix;
        // The limits keep the positions of any picture that fits in memory within 64 bits.
        Self {
            shape,
            origin: [c + a * 0.5 + b * 0.5, f + d * 0.5 + e * 0.5].map(|at| fixed(at, 1 << 40)),
            across: [a, d].map(|step| fixed(step, 1 << 14)),
            down: [b, e].map(|step| fixed(step, 1 << 14)),
            filter,
            fill,
        }
    }

    /// For each output row, returns the pixels of a plane that show the source, and the first one's
    /// position in it.
    fn rows(&self) -> impl Iterator<Item = (Range<usize>, Position)> {
        (0..self.shape.height).filter_map(|y| self.row(y))
    }

    fn row(&self, y: usize) -> Option<(Range<usize>, Position)> {
        let start = [0, 1].map(|axis| self.origin[axis] + y as i64 * self.down[axis]);
        let (mut first, mut end) = (0, self.shape.width as i64);
        for (axis, size) in [self.shape.width, self.shape.height]
            .into_iter()
            .enumerate()
        {
            let (last, step) = (size as i64 * ONE - 1, self.across[axis]);
            let start = if step < 0 {
                last - start[axis]
            } else {
                start[axis]
            };
            if step != 0 {
                first = first.max(-start.div_euclid(step.abs()));
                end = end.min((last - start).div_euclid(step.abs()) + 1);
            } else if !(0..=last).contains(&start) {
                end = 0;
            }
        }
        if first >= end {
            return None;
        }
        let position = [0, 1].map(|axis| start[axis] + first * self.across[axis]);
        let row = y * self.shape.width;
        Some((row + first as usize..row + end as usize, position))
    }

    /// Whether each output row is a source row that is shifted, and filtered along at most one axis.
    fn shifts_rows(&self) -> bool {
        let on_centres =
            |axis: usize| self.down[axis] % ONE == 0 && split(self.origin[axis]).1 == 0;
        self.across == [ONE, 0] && (on_centres(0) || on_centres(1))
    }

    fn weights(&self) -> &'static Weights {
        match self.filter {
            Filter::Bilinear => &LINEAR,
            _ => &CUBIC,
        }
    }
}

/// Returns the first of the four pixels around a coordinate, counted from the start of the margin,
/// and the distance from the second in 256ths.
#[inline(always)]
fn split(coordinate: i64) -> (usize, usize) {
    let rounded = (coordinate + ONE / 2 + ONE / 512) as usize;
    (rounded >> 16, (rounded >> 8) % 256)
}

/// What a kernel needs to filter one output row.
struct Line<'a> {
    /// The source with its margin, and the length of its rows.
    pixels: &'a [Pixel],
    stride: usize,
    start: Position,
    step: Position,
    weights: &'a Weights,
    /// Whether only the middle two of the four weights are used.
    linear: bool,
}

/// Holds the working memory.
#[derive(Default)]
pub struct Warper {
    pixels: Vec<Pixel>,
    row: Vec<u8>,
}

impl Warper {
    pub fn warp(&mut self, simd: Simd, warp: &Warp, planes: &[u8], out: &mut [u8]) {
        let shape = warp.shape;
        for (plane, fill) in out.chunks_exact_mut(shape.pixels()).zip(warp.fill) {
            plane.fill(fill);
        }
        match (warp.filter, shape.channels) {
            (Filter::Nearest, 1) => pick::<1>(warp, planes, out),
            (Filter::Nearest, 2) => pick::<2>(warp, planes, out),
            (Filter::Nearest, 3) => pick::<3>(warp, planes, out),
            (Filter::Nearest, _) => pick::<4>(warp, planes, out),
            _ if warp.shifts_rows() => {
                for (span, start) in warp.rows() {
                    let outs = out.chunks_exact_mut(shape.pixels());
                    for (plane, out) in planes.chunks_exact(shape.pixels()).zip(outs) {
                        self.shift(simd, warp, plane, start, &mut out[span.clone()]);
                    }
                }
            }
            _ => self.filter(simd, warp, planes, out),
        }
    }

    fn filter(&mut self, simd: Simd, warp: &Warp, planes: &[u8], out: &mut [u8]) {
        let shape = warp.shape;
        simd.run(
            #[inline(always)]
            || interleave(planes, shape, &mut self.pixels),
        );
        for (span, start) in warp.rows() {
            let line = Line {
                pixels: &self.pixels,
                stride: shape.width + 2 * MARGIN,
                start,
                step: warp.across,
                weights: warp.weights(),
                linear: warp.filter == Filter::Bilinear,
            };
            let row = scratch(&mut self.row, 4 * span.len().next_multiple_of(4));
            let row = row.as_chunks_mut::<4>().0;
            dispatch!(simd, sample(&line, row));
            simd.run_widest(
                #[inline(always)]
                || {
                    for (channel, plane) in out.chunks_exact_mut(shape.pixels()).enumerate() {
                        for (sample, &pixel) in plane[span.clone()].iter_mut().zip(&*row) {
                            *sample = (u32::from_le_bytes(pixel) >> (8 * channel)) as u8;
                        }
                    }
                },
            );
        }
    }

    pub fn memory_usage(&self) -> usize {
        size_of_val(&self.pixels[..]) + self.row.len()
    }

    /// Writes one plane's row of a warp that only shifts rows.
    fn shift(&mut self, simd: Simd, warp: &Warp, plane: &[u8], start: Position, out: &mut [u8]) {
        let Shape { width, height, .. } = warp.shape;
        let [(x, x_phase), (y, y_phase)] = start.map(split);
        let row = |tap: usize| (y + tap).saturating_sub(MARGIN).min(height - 1) * width;
        let (source, taps, phase) = if y_phase == 0 {
            let row = &plane[row(1)..][..width];
            let padded = scratch(&mut self.row, width + 2 * MARGIN + MAX_LANES);
            padded[..MARGIN].fill(row[0]);
            padded[MARGIN..][..width].copy_from_slice(row);
            padded[MARGIN + width..][..MARGIN].fill(row[width - 1]);
            (&*padded, [x, x + 1, x + 2, x + 3], x_phase)
        } else {
            let tap = |tap| row(tap) + x + 1 - MARGIN;
            (plane, [tap(0), tap(1), tap(2), tap(3)], y_phase)
        };
        with_words!(simd, weigh(source, taps, &warp.weights()[phase], out));
    }
}

/// Fills `out` with the weighted sum of four rows, which start at `taps` in `source`.
#[inline(always)]
fn weigh<W: Words>(source: &[u8], taps: [usize; 4], weights: &[[i16; 4]; 4], out: &mut [u8]) {
    let last = out.len().saturating_sub(W::LANES);
    for x in (0..out.len()).step_by(W::LANES) {
        // The last vector overlaps the one before, which is faster than storing a part of it.
        let (x, mut sum) = (x.min(last), W::splat(BIAS));
        for tap in 0..4 {
            let samples = W::load_bytes(source, taps[tap] + x).shift_left(FRACTION);
            sum = sum - samples.scale(W::splat(weights[tap][0]));
        }
        sum.shift_right(FRACTION).store_bytes(out, x);
    }
}

/// Copies the nearest pixels.
fn pick<const CHANNELS: usize>(warp: &Warp, planes: &[u8], out: &mut [u8]) {
    let (width, pixels) = (warp.shape.width, warp.shape.pixels());
    let planes: [_; CHANNELS] = from_fn(|channel| &planes[channel * pixels..][..pixels]);
    let index = |x: i64, y: i64| (y >> 16) as usize * width + (x >> 16) as usize;
    for (span, [mut x, mut y]) in warp.rows() {
        let mut outs = out.chunks_exact_mut(pixels);
        let mut rows: [_; CHANNELS] = from_fn(|_| &mut outs.next().unwrap()[span.clone()]);
        if warp.across == [ONE, 0] {
            for (row, plane) in rows.into_iter().zip(planes) {
                row.copy_from_slice(&plane[index(x, y)..][..span.len()]);
            }
            continue;
        }
        for at in 0..span.len() {
            for (row, plane) in rows.iter_mut().zip(planes) {
                row[at] = plane[index(x, y)];
            }
            (x, y) = (x + warp.across[0], y + warp.across[1]);
        }
    }
}

/// Copies planes to pixels with a margin, so that one load gives a filter a row of all channels.
#[inline(always)]
fn interleave(planes: &[u8], shape: Shape, pixels: &mut Vec<Pixel>) {
    let Shape { width, height, .. } = shape;
    let stride = width + 2 * MARGIN;
    let pixels = scratch(pixels, stride * (height + 2 * MARGIN));
    for (y, out) in pixels.chunks_exact_mut(stride).enumerate() {
        let start = y.saturating_sub(MARGIN).min(height - 1) * width;
        let [a, b, c, d] = [0, 1, 2, 3]
            .map(|channel| &planes[channel % shape.channels * shape.pixels() + start..][..width]);
        for (x, out) in out[MARGIN..][..width].iter_mut().enumerate() {
            let fixed = |row: &[u8]| i16::from(row[x]) << FRACTION;
            *out = [fixed(a), fixed(b), fixed(c), fixed(d)];
        }
        let (first, last) = (out[MARGIN], out[MARGIN + width - 1]);
        out[..MARGIN].fill(first);
        out[MARGIN + width..].fill(last);
    }
}
