//! Antialiased bilinear resizing, one band of output rows at a time.
//!
//! Source rows are read into a small ring buffer as they are needed, so an image passes through the
//! CPU cache once. Between the vertical and the horizontal pass, samples are 8.8 fixed point.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod taps;

use std::ops::Range;

use crate::simd::{dispatch, scratch};
use crate::{Simd, Target, View};
use taps::Taps;

/// The number of output rows in a band. One column of a band fills a vector of 16-bit samples.
const BAND: usize = 16;
/// Rows are padded to a multiple of this many pixels, so that kernels need no tail loop.
pub(crate) const PAD: usize = 32;
/// With more taps than this, truncating the products to 16 bits would add up to a visible error.
const MAX_16_BIT_TAPS: usize = 64;

/// An image whose rows can be read on demand, as 8-bit planes.
pub trait RowSource {
    fn planes(&self) -> usize;

    /// Reads `columns` of row `y`. `out` is divided into `planes` equal parts, and each plane is
    /// written to the start of its part. The padding after it, up to a multiple of 32 bytes, may be
    /// overwritten.
    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]);
}

/// Pixels in memory, channels last.
pub struct Interleaved<'a> {
    pub pixels: &'a [u8],
    pub width: usize,
    pub channels: usize,
}

impl RowSource for Interleaved<'_> {
    fn planes(&self) -> usize {
        self.channels
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let channels = self.channels;
        let row = &self.pixels[y * self.width * channels..];
        let row = &row[columns.start * channels..columns.end * channels];
        simd.run(
            #[inline(always)]
            || {
                for (channel, plane) in out.chunks_mut(out.len() / channels).enumerate() {
                    match (channels, channel) {
                        (1, _) => plane[..row.len()].copy_from_slice(row),
                        (3, 0) => extract_channel(row, 3, 0, plane),
                        (3, 1) => extract_channel(row, 3, 1, plane),
                        (3, 2) => extract_channel(row, 3, 2, plane),
                        _ => extract_channel(row, channels, channel, plane),
                    }
                }
            },
        )
    }
}

#[inline(always)]
fn extract_channel(row: &[u8], channels: usize, channel: usize, plane: &mut [u8]) {
    for (sample, pixel) in plane.iter_mut().zip(row.chunks_exact(channels)) {
        *sample = pixel[channel];
    }
}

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

/// Holds the working memory, which is reused from image to image.
#[derive(Default)]
pub struct Resizer {
    vertical: Taps,
    horizontal: Taps,
    ring: Vec<u8>,
    samples: Vec<u16>,
    band: Vec<u8>,
    transpose_buffer: Vec<u8>,
}

impl Resizer {
    /// Writes a view of `source` to `target`. The view must lie inside `source`, and `target` must
    /// have the view's output size.
    ///
    /// A grey source is replicated to three channels. A missing alpha channel is filled as opaque.
    pub fn resize(
        &mut self,
        simd: Simd,
        source: &mut dyn RowSource,
        view: &View,
        target: &mut Target,
    ) {
        let (planes, channels) = (source.planes(), target.channels);
        let width = if view.transposed { view.y } else { view.x }.size;
        let opaque = vec![u8::MAX; if channels == 4 { width } else { 0 }];
        let mut write = |y: usize, row: &[u8], stride: usize| {
            let row: [&[u8]; 4] = std::array::from_fn(|channel| match channel {
                3 if planes < 4 => &opaque,
                _ => &row[channel.min(planes - 1) * stride..][..width],
            });
            target.write(simd, y, &row[..channels]);
        };
        if !view.transposed {
            return self.render(simd, source, view, &mut write);
        }
        let mut buffer = std::mem::take(&mut self.transpose_buffer);
        let transposed_rows = scratch(&mut buffer, view.x.size * planes * width);
        self.render(simd, source, view, &mut |x, column, stride| {
            for (y, row) in transposed_rows.chunks_exact_mut(planes * width).enumerate() {
                for plane in 0..planes {
                    row[plane * width + x] = column[plane * stride + y];
                }
            }
        });
        for (y, row) in transposed_rows.chunks_exact(planes * width).enumerate() {
            write(y, row, width);
        }
        self.transpose_buffer = buffer;
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.ring.len() + 2 * self.samples.len() + self.band.len() + self.transpose_buffer.len()
    }

    /// Calls `emit(y, row, stride)` for each output row, whose planes lie `stride` apart.
    fn render(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        let height = view.y.size;
        let mut emit = |y: usize, row: &[u8], stride: usize| {
            let y = if view.y.reversed { height - 1 - y } else { y };
            emit(y, row, stride)
        };
        if view.x.is_copy() && view.y.is_copy() {
            self.copy(simd, source, view, &mut emit)
        } else {
            self.filter(simd, source, view, &mut emit)
        }
    }

    fn copy(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        let columns = view.x.span();
        let stride = columns.len().next_multiple_of(PAD);
        let row = scratch(&mut self.ring, source.planes() * stride);
        for (index, y) in view.y.span().enumerate() {
            source.read(simd, y, columns.clone(), row);
            if view.x.reversed {
                row.chunks_mut(stride)
                    .for_each(|plane| plane[..columns.len()].reverse());
            }
            emit(index, row, stride);
        }
    }

    fn filter(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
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
        let samples = scratch(&mut self.samples, 2 * BAND * stride);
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
                if vertical.count.max(horizontal.count) > MAX_16_BIT_TAPS {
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

type Emit<'a> = dyn FnMut(usize, &[u8], usize) + 'a;

/// The initial value of a sum of `taps` products. It compensates for rounding each product down.
fn bias(taps: usize) -> u16 {
    taps as u16 / 2 + 1
}
